"""Tune lists of workloads on the CPU, check each kernel, and race it against its peers.

python -m benchmarks.kernels benchmarks/workloads/dense.json --match '^bert-' --threads 1
"""

import math
import time
from functools import partial
from pathlib import Path

import tuner
from benchmarks.peers import Runner, cpu_peers
from benchmarks.race import Row, options, print_tables, race
from tuner.cli.output import latency
from tuner.measure.oracle import Oracle
from tuner.runtime.cpu.memory import aligned_copy

_PEERS = ("oneDNN", "ONNX Runtime", "PyTorch")
_PAUSE_SECONDS = 0.1  # for the last runner's threads to stop spinning


def time_calls(threads: int, runner: Runner, calls: int) -> float:
    time.sleep(_PAUSE_SECONDS if threads > 1 else 0)
    call = runner.call
    for _ in range(calls // 2):
        call()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls


def measure(target: tuner.Target, trials: int, workload: tuner.Workload, db: Path) -> Row:
    result = tuner.tune(workload, target, trials=trials, db=db)
    oracle, threads = Oracle(workload.fields, seed=1), result.target.threads
    constants = {name: array for name, array in oracle.inputs.items() if name != "x"}
    layer = tuner.build(workload, target, db=db, strict=True).bind(**constants)
    x = aligned_copy(oracle.inputs["x"])
    y = layer(x)

    runners = [
        Runner("tuner", lambda: layer(x, out=y)),
        *cpu_peers(workload, oracle.inputs, threads),
    ]
    for runner in runners:
        oracle.check({"y": runner.result(runner.call())})
    seconds = race(runners, partial(time_calls, threads))
    ratio = min(seconds.get(peer, math.inf) for peer in _PEERS) / seconds["tuner"]
    pace = (result.trials - result.failures.total()) / result.seconds
    return ratio, [*(latency(seconds.get(name)) for name in ("tuner", *_PEERS)), f"{pace:.1f}"]


def main() -> None:
    parser = options(__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    target = tuner.Target("cpu", arguments.threads)
    print(f"{tuner.devices()[0].name}, {target.threads} threads, {arguments.trials} trials\n")
    print_tables(
        arguments, ["tuner", *_PEERS, "trials/s"], partial(measure, target, arguments.trials)
    )


if __name__ == "__main__":
    main()
