"""Tune lists of workloads, check each kernel, and race it against its peers in one run.

python -m benchmarks.kernels benchmarks/workloads/dense.json --match '^bert-' --threads 1
"""

import argparse
import math
import re
import statistics
import tempfile
import time
from pathlib import Path

import torch

import tuner
from benchmarks.peers import Runner, peers
from tuner.cli.output import latency
from tuner.cli.workloads import read_file
from tuner.measure.oracle import Oracle
from tuner.runtime.memory import aligned_copy

_LIBRARIES = ("oneDNN", "ONNX Runtime", "PyTorch")
_TURNS = 15
_TURN_SECONDS = 0.02
_PAUSE_SECONDS = 0.1  # for the last runner's threads to stop spinning


def race(runners: list[Runner], threads: int) -> dict[str, float]:
    """Each library's median seconds a call, in its fastest set-up. The runners take turns."""
    calls = [max(int(_TURN_SECONDS / min(_time(r, 2) for _ in range(3))), 2) for r in runners]
    samples: list[list[float]] = [[] for _ in runners]
    for _ in range(_TURNS):
        for runner, count, seconds in zip(runners, calls, samples, strict=True):
            time.sleep(_PAUSE_SECONDS if threads > 1 else 0)
            _time(runner, count // 2)
            seconds.append(_time(runner, count))
    fastest: dict[str, float] = {}
    for runner, seconds in zip(runners, samples, strict=True):
        fastest[runner.library] = min(
            statistics.median(seconds), fastest.get(runner.library, math.inf)
        )
    return fastest


def _time(runner: Runner, calls: int) -> float:
    call, start = runner.call, time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls


def ours(name: str, kernel: tuner.Kernel, inputs: dict) -> Runner:
    layer = kernel.bind(**{name: array for name, array in inputs.items() if name != "x"})
    x = aligned_copy(inputs["x"])
    y = layer(x)
    return Runner(name, lambda: layer(x, out=y))


def benchmark(workload: tuner.Workload, target: tuner.Target, trials: int, db: Path) -> float:
    """Print a workload's row, and return the fastest peer's time over ours."""
    result = tuner.tune(workload, target, trials=trials, db=db)
    oracle = Oracle(workload.fields, seed=1)
    kernel = tuner.build(workload, target, db=db, strict=True)
    runners = [
        ours("tuner", kernel, oracle.inputs),
        *peers(workload, oracle.inputs, result.target.threads),
    ]
    for runner in runners:
        oracle.check({"y": runner.result(runner.call())})
    seconds = race(runners, result.target.threads)
    ratio = min(seconds.get(library, math.inf) for library in _LIBRARIES) / seconds["tuner"]
    pace = (result.trials - result.failures.total()) / result.seconds
    times = (latency(seconds.get(library)) for library in ("tuner", *_LIBRARIES))
    _row(workload, *times, f"{ratio:.2f}", f"{pace:.1f}")
    return ratio


def _row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("lists", nargs="+", type=Path, help="JSON files of workloads")
    parser.add_argument("--match", default="", help="only the names that this pattern finds")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--trials", type=int, default=200)
    arguments = parser.parse_args()
    target = tuner.Target("cpu", arguments.threads)
    print(f"{tuner.devices()[0].name}, {target.threads} threads, {arguments.trials} trials\n")

    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        for path in arguments.lists:
            workloads = [w for w in read_file(path) if re.search(arguments.match, str(w))]
            if not workloads:
                continue
            _row(path.stem, "tuner", *_LIBRARIES, "ratio", "trials/s")
            _row("---", *["---:"] * 6)
            db = Path(folder) / "benchmark.db"
            ratios = [benchmark(workload, target, arguments.trials, db) for workload in workloads]
            _row("geometric mean", *[""] * 4, f"**{statistics.geometric_mean(ratios):.2f}**", "")
            print()


if __name__ == "__main__":
    main()
