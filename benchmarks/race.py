"""What the kernel benchmarks share: their options, the race, and the tables."""

import argparse
import math
import re
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

import tuner
from benchmarks.peers import Runner
from tuner.cli.workloads import read_file

Row = tuple[float, Sequence[str]]
"""The fastest peer's time over ours, and the cells to print."""

_TURNS = 15
_TURN_SECONDS = 0.02


def race(
    runners: Sequence[Runner], time: Callable[[Runner, int], float], most_calls: int = 10**6
) -> dict[str, float]:
    """Each library's median seconds a call, in its fastest set-up. The runners take turns."""
    calls = [
        min(max(int(_TURN_SECONDS / min(time(r, 2) for _ in range(3))), 2), most_calls)
        for r in runners
    ]
    samples: list[list[float]] = [[] for _ in runners]
    for _ in range(_TURNS):
        for runner, count, seconds in zip(runners, calls, samples, strict=True):
            seconds.append(time(runner, count))
    fastest: dict[str, float] = {}
    for runner, seconds in zip(runners, samples, strict=True):
        fastest[runner.library] = min(
            statistics.median(seconds), fastest.get(runner.library, math.inf)
        )
    return fastest


def options(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("lists", nargs="+", type=Path, help="JSON files of workloads")
    parser.add_argument("--match", default="", help="only the names that this pattern finds")
    parser.add_argument("--trials", type=int, default=200)
    return parser


def print_tables(
    arguments: argparse.Namespace,
    columns: Sequence[str],
    measure: Callable[[tuner.Workload, Path], Row],
) -> None:
    """A Markdown table for each list. `measure` gets a workload, and a log that starts empty."""
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        for path in arguments.lists:
            workloads = [w for w in read_file(path) if re.search(arguments.match, str(w))]
            if not workloads:
                continue
            _print_row(path.stem, "ratio", *columns)
            _print_row("---", *["---:"] * (1 + len(columns)))
            ratios = []
            for workload in workloads:
                ratio, cells = measure(workload, Path(folder) / "benchmark.db")
                ratios.append(ratio)
                _print_row(workload, f"{ratio:.2f}", *cells)
            mean = statistics.geometric_mean(ratios)
            _print_row("geometric mean", f"**{mean:.2f}**", *[""] * len(columns))
            print()


def _print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
