"""Tune ops that are written as formulas, and race them against PyTorch and our own templates.

python -m benchmarks.formulas --seconds 20 --threads 1 2
"""

import argparse
import re
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

import tuner
from benchmarks.formula_ops import CASES, Case
from benchmarks.markdown import print_header, print_row
from tuner.benchmarking.race import Runner, race, time_calls
from tuner.cli.output import latency
from tuner.core.plurals import counted
from tuner.measure.oracle import Oracle
from tuner.runtime.cpu.memory import aligned_copy

_WORKLOADS = Path(__file__).with_name("workloads")


def ours(
    label: str, workload: tuner.Workload, target: tuner.Target, db: Path, oracle: Oracle
) -> Runner:
    """Only an input named `weight` is bound, and so packed ahead."""
    arrays = {name: aligned_copy(array) for name, array in oracle.inputs.items()}
    kernel = tuner.build(workload, target, db=db)
    layer = kernel.bind(weight=arrays.pop("weight")) if "weight" in arrays else kernel
    y = layer(*arrays.values())
    oracle.check(dict.fromkeys(oracle.shapes, y))
    return Runner(label, partial(layer, *arrays.values(), out=y))


def peers(case: Case, oracle: Oracle) -> Iterator[Runner]:
    tensors = {name: torch.tensor(array) for name, array in oracle.inputs.items()}
    inputs = [case.prepare(t) if name == "weight" else t for name, t in tensors.items()]
    compiled = torch.compile(case.in_pytorch, dynamic=False)
    (expected,) = case.workload.fields.expected(*oracle.inputs.values())
    for label, function in (("eager", case.in_pytorch), ("Inductor", compiled)):
        error = abs(function(*inputs).numpy() - expected).max() / abs(expected).max()
        assert error < 1e-3, f"{label} computes something else for {case.workload}"
        yield Runner(label, partial(function, *inputs))


def against_pytorch(target: tuner.Target, seconds: float, db: Path, match: str) -> None:
    print_header("op", "ratio", "gain over the default", "tuner", "eager", "Inductor")
    rows = []
    for case in (case for case in CASES if re.search(match, str(case.workload))):
        workload, oracle = case.workload, Oracle(case.workload.fields)
        tuner.tune(workload, target, time_limit=seconds, db=db)
        logs = {"tuner": db, "default": db.with_suffix(".none")}
        runners = [ours(label, workload, target, log, oracle) for label, log in logs.items()]
        times = race([*runners, *peers(case, oracle)], partial(time_calls, target.threads))
        fastest = min(times["eager"], times["Inductor"])
        rows.append([fastest / times["tuner"], times["default"] / times["tuner"]])
        cells = (latency(times[side]) for side in ("tuner", "eager", "Inductor"))
        print_row(workload, *(f"{ratio:.2f}" for ratio in rows[-1]), *cells)
    _print_means(rows, blanks=3)


def against_templates(target: tuner.Target, seconds: float, db: Path, match: str) -> None:
    for family in ("dense", "group_conv2d"):
        print_header(family, "the template's time over the formula's", "formula", "template")
        rows = []
        for layer in tuner.read_workloads(_WORKLOADS / f"{family}.json"):
            if not re.search(match, str(layer)):
                continue
            sides = {"formula": _as_formula(layer)}
            sides["template"] = tuner.Workload.from_dict(layer.to_dict() | {"bias": False})
            runners = []
            for label, workload in sides.items():
                tuner.tune(workload, target, time_limit=seconds, db=db)
                runners.append(ours(label, workload, target, db, Oracle(workload.fields)))
            times = race(runners, partial(time_calls, target.threads))
            rows.append([times["template"] / times["formula"]])
            print_row(layer, f"{rows[-1][0]:.2f}", *map(latency, times.values()))
        _print_means(rows, blanks=2)


def _as_formula(layer: tuner.Workload) -> tuner.Workload:
    shapes = {name: layer.input_types[name].shape for name in ("x", "weight")}
    if layer.op == "dense":
        return tuner.Workload("dense_formula", **shapes)
    return tuner.Workload("conv_formula", **shapes, stride=layer.stride[0])


def _print_means(rows: list[list[float]], blanks: int) -> None:
    means = (f"**{statistics.geometric_mean(column):.2f}**" for column in zip(*rows, strict=True))
    print_row("geometric mean", *means, *[""] * blanks)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=20, help="of tuning each")
    parser.add_argument("--threads", type=int, nargs="+", default=[1])
    parser.add_argument("--match", default="", help="only the names that this pattern finds")
    parser.add_argument("--templates", action="store_true", help="race those, and not PyTorch")
    arguments = parser.parse_args()
    table = against_templates if arguments.templates else against_pytorch
    for threads in arguments.threads:
        torch.set_num_threads(threads)
        torch.compiler.reset()  # Inductor compiles the thread count in
        print(f"{counted(threads, 'thread')}; {arguments.seconds:g} s of tuning each\n")
        with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
            db = Path(folder) / "tuning.db"
            table(tuner.Target("cpu", threads), arguments.seconds, db, arguments.match)


if __name__ == "__main__":
    main()
