"""How busy one job keeps a fleet of workers, whose stand-in device sleeps through each trial.

python -m benchmarks.fleet [--workers 32] [--trials 3000]
"""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack

import httpx

import tuner
from benchmarks.memory import peak_bytes
from scripts.cluster.postgres import Postgres
from scripts.cluster.rabbitmq import RabbitMq
from scripts.cluster.service import Server, Worker, scratch_folder
from tuner.core.space import is_amount
from tuner.core.target import ResolvedTarget
from tuner.core.trial import Phase
from tuner.measure import rpc, worker
from tuner.measure.local import LocalMeasurer
from tuner.templates.catalog import Catalog

_SECONDS = 0.2
_DEVICE = tuner.Device("cpu", "Stand-in", "avx2", 1, 32 << 10, 512 << 10)
_WORKLOAD = {"op": "dense", "m": 128, "n": 768, "k": 768}


class Sleeper(LocalMeasurer):
    """Its made-up times follow the knobs, so that the cost model has its usual work."""

    def check(self, catalog: Catalog) -> None:
        pass

    def measure(
        self, catalog: Catalog, config: tuner.Config, cutoff: float | None = None
    ) -> tuner.Trial:
        time.sleep(_SECONDS)
        return self._made_up(catalog, config, Phase.SEARCH)

    def compare(
        self, catalog: Catalog, configs: Sequence[tuner.Config], seconds: float
    ) -> list[tuner.Trial]:
        time.sleep(_SECONDS)
        return [self._made_up(catalog, config, Phase.FINAL) for config in configs]

    def _made_up(self, catalog: Catalog, config: tuner.Config, phase: Phase) -> tuner.Trial:
        latency = 1 + sum(value % 7 for value in filter(is_amount, config.values()))
        return self._trial(catalog, config, [latency], phase)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("role", nargs="?", choices=["worker"], help=argparse.SUPPRESS)
    parser.add_argument("--workers", type=int, default=32)
    parser.add_argument("--trials", type=int, default=3000)
    arguments = parser.parse_args()
    if arguments.role:
        app = rpc.celery_app(os.environ["TUNER_BROKER"])
        worker.Worker(app, ResolvedTarget(_DEVICE), Sleeper).run()
        return

    with ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        database = stack.enter_context(Postgres(folder)).new_database()
        broker = {"TUNER_BROKER": stack.enter_context(RabbitMq(folder)).url}
        server = stack.enter_context(Server(folder, broker | {"TUNER_DB": database}))
        command = (sys.executable, "-m", "benchmarks.fleet")
        for _ in range(arguments.workers):
            stack.callback(Worker(folder, broker, command=command).start().kill)
        client = stack.enter_context(httpx.Client(base_url=server.url, timeout=60))
        while len(client.get("/v1/workers").json()["workers"]) < arguments.workers:
            time.sleep(1)

        start = time.monotonic()
        request = {"workloads": [_WORKLOAD], "trials": arguments.trials}
        path = client.post("/v1/jobs", json=request).headers["Location"]
        while (job := client.get(path).json())["state"] in ("queued", "running"):
            time.sleep(0.25)
        seconds, trials = time.monotonic() - start, job["progress"]["trials"]
        busy = trials * _SECONDS / (arguments.workers * seconds)
        print(f"The job is {job['state']}: {trials} trials in {seconds:.1f} s, from submission.")
        print(f"{arguments.workers} workers were busy {busy:.0%} of that time.")
        print(
            f"The server and its children peaked at {peak_bytes(server.process.pid) / 1e6:.0f} MB."
        )


if __name__ == "__main__":
    main()
