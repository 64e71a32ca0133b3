"""The closing table of a tuning run, from results in their JSON form."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tuner.cli import output
from tuner.cli.output import gain, latency
from tuner.cli.progress import Results, failures, label
from tuner.ops.workload import Workload, spell_value

_LONGEST_LIST = 3  # of workloads that one note names; the table marks them all
_CONVOLUTIONS = {"group_conv2d": "conv", "tuner.conv_chain": "chain"}
_FIELDS_IN_BRIEF = {"kernel": "k", "stride": "s", "dilation": "d", "groups": "g", "padding": "p"}


def print_summary(
    results: Results,
    footer: str,
    model: Mapping[str, Any] | None = None,
    estimate: Mapping[str, Any] | None = None,
) -> None:
    """Print default against tuned times, for each workload that has a result.

    Then come those of the whole `model`, or a job's `estimate` of them.
    """
    shown = [result for result in results if result["latency"] or result["state"] == "done"]
    if not shown:
        return
    notes: dict[str, list[Mapping[str, Any]]] = defaultdict(list)
    for result in results:
        if result.get("note"):
            notes[result["note"]].append(result)
    shared = [note for note, each in notes.items() if len(each) > _LONGEST_LIST]
    marks = {note: f"[{number}]" for number, note in enumerate(shared, 1)}
    rows = [
        (
            f"{_brief_label(result['workload'])} {marks.get(result.get('note', ''), '')}".strip(),
            latency(result["default_latency"]),
            latency(result["latency"]),
            gain(result["default_latency"], result["latency"]),
            _gigaflops(_flops(result), result["latency"]),
            result.get("uses", 1),
            result["trials"],
            sum(result["failures"].values()),
        )
        for result in shown
    ]
    headers = ["workload", ">default", ">tuned", ">gain", ">GFLOP/s", ">uses", ">trials", ">failed"]
    output.print_narrow_table(headers, rows, _total(shown))
    if failed := sum((Counter(result["failures"]) for result in shown), Counter[str]()):
        output.print_lines(f"failed trials: {failures({'failures': failed})}")
    for note, each in notes.items():
        names = ", ".join(label(result["workload"]) for result in each)
        subject = f"{marks[note]} {len(each)} workloads" if note in marks else names
        output.print_lines(f"{subject}: {note}")
    lines = [footer]
    if model:
        lines += [model["note"], *_time_lines("whole model", model["times"])]
    if estimate:
        kind = "provisional estimate" if estimate["provisional"] else "estimate"
        lines += _time_lines(f"{kind} from the model's layers", estimate["times"])
    for line in filter(None, lines):
        output.print_lines(line)


def _total(results: Results) -> tuple[object, ...]:
    """Each time counts as often as its workload is used. Those with no time are left out."""
    timed = [(r, r.get("uses", 1)) for r in results if r["latency"]]
    tuned = sum(uses * r["latency"] for r, uses in timed) or None
    has_defaults = all(r["default_latency"] for r, _ in timed)
    default = sum(uses * r["default_latency"] for r, uses in timed) if has_defaults else None
    return (
        "total, by uses",
        latency(default or None),
        latency(tuned),
        gain(default, tuned),
        _gigaflops(sum(uses * _flops(r) for r, uses in timed), tuned),
        sum(result.get("uses", 1) for result in results),
        sum(result["trials"] for result in results),
        sum(sum(result["failures"].values()) for result in results),
    )


def _time_lines(subject: str, times: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    for time in times:
        shapes = " ".join(f"{name}={spell_value(shape)}" for name, shape in time["shapes"].items())
        before, after = time["untuned"], time["tuned"]
        where = f" at {shapes}" if len(times) > 1 else ""
        figures = f"{latency(before)} untuned, {latency(after)} tuned ({gain(before, after)})"
        yield f"{subject}{where}: {figures}"


def _brief_label(workload: Mapping[str, Any]) -> str:
    """A convolution has too many fields for one line, so it is written by its geometry."""
    if workload.get("name") or workload["op"] not in _CONVOLUTIONS:
        return label(workload)
    shape = "x".join(map(str, workload["input"]))
    channels = (str(workload[f]) for f in ("channels", "out_channels") if f in workload)
    words = [_CONVOLUTIONS[workload["op"]], ">".join([shape, *channels])]
    for field, letter in _FIELDS_IN_BRIEF.items():
        if field in workload:
            values = workload[field] if isinstance(workload[field], list) else [workload[field]]
            words.append(
                letter + ",".join(map(str, values if len(set(values)) > 1 else values[:1]))
            )
    extras = [workload.get("residual") and "+res", workload.get("activation")]
    return " ".join([*words, *filter(None, extras)])


def _flops(result: Mapping[str, Any]) -> int:
    return Workload.from_dict(result["workload"]).fields.flops()


def _gigaflops(flops: float, seconds: float | None) -> str:
    return f"{flops / seconds / 1e9:.1f}" if seconds else "-"
