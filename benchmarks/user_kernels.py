"""Tune the C example's matrix product beside Kernel Tuner's strategies, in the same wall time.

python -m benchmarks.user_kernels
python -m benchmarks.user_kernels --own-cost      # a trial's cost beyond compiling and running
"""

import argparse
import os
import random
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tuner
from benchmarks.markdown import print_header, print_row
from tuner.benchmarking.race import Runner, race, time_calls

SOURCE = Path(__file__).parent.parent / "examples" / "kernels" / "matmul.c"
KNOBS = {
    "ROWS": [1, 2, 3, 4, 6, 8],
    "VECTORS": [1, 2, 3, 4],
    "LANES": [4, 8, 16],
    "PACK": [0, 1],
    "BLOCK_K": [16, 32, 64, 128, 256],
    "BLOCK_N": [64, 128, 256, 512],
    "UNROLL": [1, 2, 4],
}
STRATEGIES = (
    *("basinhopping", "bayes_opt", "diff_evo", "dual_annealing", "firefly_algorithm"),
    *("genetic_algorithm", "greedy_ils", "greedy_mls", "mls", "ordered_greedy_mls", "pso"),
    *("random_sample", "simulated_annealing", "hybrid_vndx", "adaptive_tabu_greywolf", "minimize"),
)

# Kernel Tuner wants a C function to return its own milliseconds. It would wrap a file in
# extern "C", which C does not have, unless those words are in it.
_TIMED = f"""
/* extern "C" */
#include <time.h>
#include "{SOURCE}"
float timed(float *c, const float *a, const float *b, int n) {{
  struct timespec start, stop;
  clock_gettime(CLOCK_MONOTONIC, &start);
  matmul(c, a, b, n);
  clock_gettime(CLOCK_MONOTONIC, &stop);
  return (stop.tv_sec - start.tv_sec) * 1e3 + (stop.tv_nsec - start.tv_nsec) / 1e6;
}}
"""
# Every call, in whichever process, adds its time to a number in a file.
_COUNTED = """
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
void counted(float *c, const float *a, const float *b, int n) {
  static double *total;
  if (!total) {
    const int file = open(COUNTER, O_RDWR);
    total = mmap(0, sizeof *total, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), close(file);
  }
  *total += timed(c, a, b, n) / 1e3;
}
"""

_RACES = 5

Found = tuple[dict[str, Any], int, float]
"""A search's winner, its trials and its seconds."""


def declare(path: Path = SOURCE, function: str = "matmul", **more: Any) -> tuner.UserKernel:
    return tuner.from_source(
        path, function, KNOBS, outputs=[0], reference=lambda c, a, b, n: a @ b, **more
    )


def ours(arguments: tuple[Any, ...], seconds: float, seed: int) -> Found:
    began = time.monotonic()
    result = declare().tune(*arguments, time_limit=seconds, seed=seed, db=f"{seed}.db")
    return result.config, result.trials, time.monotonic() - began


def kernel_tuners(arguments: tuple[Any, ...], seconds: float, seed: int, strategy: str) -> Found:
    """With the same compiler and flags, and a check of each config, as ours has."""
    from kernel_tuner import tune_kernel

    (_, a, b, _), began = arguments, time.monotonic()
    random.seed(seed)
    np.random.seed(seed)
    results, _ = tune_kernel(
        "timed",
        "timed.c",
        1,
        list(arguments),
        KNOBS,
        lang="C",
        compiler="cc",
        compiler_options=["-O3", "-march=native"],
        answer=[a @ b, None, None, None],
        atol=1e-3,
        strategy=strategy,
        strategy_options={"time_limit": seconds, "max_fevals": 10_000},
        quiet=True,
    )
    timed = [result for result in results if isinstance(result["time"], float)]
    best = min(timed, key=lambda result: result["time"])
    return {knob: best[knob] for knob in KNOBS}, len(timed), time.monotonic() - began


def compare(arguments: tuple[Any, ...], seconds: float, seeds: int, strategies: list[str]) -> None:
    """All the winners are then timed again, taking turns."""
    Path("timed.c").write_text(_TIMED)
    found: dict[str, list[Found]] = defaultdict(list)
    for seed in range(seeds):
        found["tuner"].append(ours(arguments, seconds, seed))
        for strategy in strategies:
            found[strategy].append(kernel_tuners(arguments, seconds, seed, strategy))
    kernel = declare(db="none.db")
    runners = [
        Runner(f"{name} {seed}", partial(kernel, *arguments, **config))
        for name, runs in found.items()
        for seed, (config, _, _) in enumerate(runs)
    ]
    races = [race(runners, partial(time_calls, 1)) for _ in range(_RACES)]
    times = {
        runner.library: statistics.median(r[runner.library] for r in races) for runner in runners
    }
    means = {n: statistics.geometric_mean(times[f"{n} {s}"] for s in range(seeds)) for n in found}
    print_header("search", "its winners' time over ours", "worst seed", "trials", "seconds")
    for name in sorted(found, key=means.__getitem__):
        _, trials, spent = zip(*found[name], strict=True)
        worst = max(times[f"{name} {seed}"] for seed in range(seeds))
        ratios = (f"{each / means['tuner']:.2f}" for each in (means[name], worst))
        print_row(name, *ratios, round(statistics.mean(trials)), f"{statistics.mean(spent):.1f}")


def own_cost(arguments: tuple[Any, ...], trials: int) -> None:
    """On one core, so that nothing overlaps: wall time less the compiler's and the kernel's."""
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    (counter := Path("counter").absolute()).write_bytes(bytes(8))
    (path := Path("counted.c")).write_text(f'{_TIMED}#define COUNTER "{counter}"{_COUNTED}')
    marks = [
        (time.monotonic(), 0.0)
    ]  # at the start, and after each trial: the clock and the counter

    def mark(result: tuner.Result) -> None:
        if result.trials == len(marks):
            marks.append((time.monotonic(), np.fromfile(counter)[0]))

    result = declare(path, "counted").tune(*arguments, trials=trials, db="cost.db", progress=mark)
    with tuner.Log("cost.db") as log:
        later = [trial for trial in log.all_trials() if trial.phase != "final"][1:]
    wall, running = np.subtract(marks[-1], marks[1])
    compiling = sum(trial.report.get("compile_seconds", 0) for trial in later)
    parts = (compiling, running, wall - compiling - running, result.thinking_seconds)
    print_header(
        "until the first trial", "compiling", "running", "tuner's own", "of that, the search"
    )
    print_row(
        f"{marks[1][0] - marks[0][0]:.1f} s",
        *(f"{1e3 * part / len(later):.1f} ms" for part in parts),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=384)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--strategies", nargs="*", default=STRATEGIES)
    parser.add_argument("--own-cost", type=int, nargs="?", const=200, metavar="TRIALS")
    options = parser.parse_args()
    n = options.size
    matrices = np.random.default_rng(0).standard_normal((3, n, n), np.float32)
    warnings.filterwarnings("ignore", module="kernel_tuner|sklearn|scipy")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        if options.own_cost:
            own_cost((*matrices, np.int32(n)), options.own_cost)
        else:
            compare((*matrices, np.int32(n)), options.seconds, options.seeds, options.strategies)


if __name__ == "__main__":
    main()
