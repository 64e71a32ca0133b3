"""Tune lists of workloads on the CPU, check each kernel, and race it against its peers.

python -m benchmarks.kernels benchmarks/workloads/*.json --chart docs/performance.png
"""

from functools import partial
from pathlib import Path
from typing import Any

import tuner
from benchmarks.chart import draw
from benchmarks.kernel_lists import Row, options, print_tables
from tuner.benchmarking.peers.lineup import PEERS
from tuner.cli.output import latency
from tuner.core.plurals import counted
from tuner.core.target import ResolvedTarget
from tuner.runtime.devices import resolve


def measure(
    target: ResolvedTarget,
    budget: dict[str, Any],
    peers: list[str],
    workload: tuner.Workload,
    db: Path,
) -> Row:
    tuning = tuner.tune(workload, target, db=db, **budget)
    result = tuner.bench(workload, target, db=db, strict=True)
    times = {name: result.peers[name] for name in peers if name in result.peers}
    if result.disagreement or not times:
        raise SystemExit(result.disagreement or f"no peer can run {workload}: {result.skipped}")
    (node,) = result.nodes
    cells = [
        *map(latency, (result.tuned, *map(times.get, peers))),
        f"{node.share_of_limit:.0%} {node.limit}",
        f"{(tuning.trials - tuning.failures.total()) / tuning.seconds:.0f}",
    ]
    return Row(min(times.values()) / result.tuned, result.tuned / result.untuned, cells)


def main() -> None:
    parser = options(__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, nargs="+", help="by default one, then all cores")
    parser.add_argument("--chart", type=Path, help="draw the ratios in this file")
    parser.add_argument("--seconds", type=float, help="of tuning each, in place of --trials")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS, help="that count")
    arguments, runs = parser.parse_args(), {}
    seconds, peers = arguments.seconds, list(arguments.peers)
    budget = {"time_limit": seconds} if seconds else {"trials": arguments.trials}
    for threads in arguments.threads or sorted({1, resolve("cpu").threads}):
        target = resolve(tuner.Target("cpu", threads))
        print(f"{target}; {f'{seconds:g} s' if seconds else f'{arguments.trials} trials'}\n")
        columns = ["tuner", *(PEERS[name].title for name in peers), "share of peak", "trials/s"]
        label = counted(threads, "thread")
        runs[label] = print_tables(arguments, columns, partial(measure, target, budget, peers))
    if arguments.chart:
        draw(runs, tuner.devices()[0].name, arguments.chart)


if __name__ == "__main__":
    main()
