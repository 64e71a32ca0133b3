"""Check the PyTorch back end, and race it against eager PyTorch and Inductor with frozen weights.

python -m benchmarks.torch_backend
"""

import argparse
import copy
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.markdown import print_header, print_row
from benchmarks.torch_networks import CASES, Case, load
from tuner.benchmarking.race import Runner, race, time_calls
from tuner.cli.output import latency

_TURN_SECONDS = 0.2
_SIDES = ("default", "frozen", "untuned", "eager", "Inductor")
_OURS_TO_RUN = ("addmm", "mm", "mean", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d")


def left_to_pytorch(call: Callable[[], Any]) -> set[str]:
    """The convolutions, linear layers and adaptive pools that PyTorch runs in a call."""
    with torch.profiler.profile(record_shapes=True) as profile:
        call()
    return {
        event.name
        for event in profile.events()
        if event.name.removeprefix("aten::") in _OURS_TO_RUN
        or (event.name == "aten::convolution" and len(event.input_shapes[0]) >= 4)
    }


def check(case: Case, compiled: Callable[..., Any]) -> None:
    for x in case.calls:
        for ours, theirs in zip(compiled(x), case.module(x), strict=True):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=5e-4 * float(theirs.abs().max()))


def measure(case: Case, seconds: float, db: Path) -> dict[str, float]:
    torch.compiler.reset()
    options = {"db": db, "tune": seconds / 2 or None}  # both of ours tune, into one log
    ours, x = torch.compile(case.module, backend="tuner", options=options), case.calls[0]
    frozen = torch.compile(case.module, backend="tuner", options=options | {"frozen": True})
    untuned = torch.compile(case.module, backend="tuner", options={"db": db.with_name("empty.db")})
    inductor = torch.compile(copy.deepcopy(case.module), dynamic=False)
    with torch._inductor.config.patch(freezing=True):
        inductor(x)
    for model in (frozen, ours, untuned):
        check(case._replace(calls=[x]), model)
    sides = dict(zip(_SIDES, (ours, frozen, untuned, case.module, inductor), strict=True))
    runners = [Runner(name, partial(module, x)) for name, module in sides.items()]
    times = race(runners, partial(time_calls, torch.get_num_threads()), turn_seconds=_TURN_SECONDS)

    torch.compiler.reset()  # the other shapes are checked without more tuning, and with no race
    unraced = torch.compile(case.module, backend="tuner", options={"db": db})
    check(case, unraced)
    assert not any(left_to_pytorch(partial(unraced, x)) for x in case.calls)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=CASES, help=", ".join(CASES))
    parser.add_argument("--seconds", type=float, default=180, help="of tuning each; 0 for none")
    arguments = parser.parse_args()
    print(f"{torch.get_num_threads()} threads; {arguments.seconds:.0f} s of tuning each\n")
    pairs = [(peer, ours) for ours in _SIDES[:3] for peer in ("eager", "Inductor")]
    print_header("model", *(f"{peer} over {ours}" for peer, ours in pairs), *_SIDES)

    def add_row(name: str, case: Case) -> list[float]:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            seconds = measure(case, arguments.seconds, Path(folder) / "log.db")
        row = [seconds[peer] / seconds[ours] for peer, ours in pairs]
        print_row(name, *(f"{r:.2f}" for r in row), *(latency(seconds[side]) for side in _SIDES))
        return row

    ratios = [add_row(name, load(name)) for name in arguments.models]
    means = (statistics.geometric_mean(column) for column in zip(*ratios, strict=True))
    print_row("geometric mean", *(f"**{mean:.2f}**" for mean in means), *[""] * len(_SIDES))
    if "BERT" in arguments.models:  # with so few rows, reading the weights is all the work
        case = load("BERT")
        add_row("BERT, 4 tokens", case._replace(calls=[case.calls[0][:, :4]]))


if __name__ == "__main__":
    main()
