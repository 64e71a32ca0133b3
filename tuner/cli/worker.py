"""`tuner worker`."""

import os
import re
from typing import Annotated

import typer

import tuner
from tuner.cli import options
from tuner.core.errors import InputError
from tuner.core.extras import require_extra


def worker(
    broker: options.Broker = None,
    target: Annotated[str, typer.Option(metavar="DEVICE", help="`cpu` or `cuda:N`.")] = "cpu",
    cpus: Annotated[
        str | None, typer.Option(metavar="LIST", help="Stay on these, as in 0-3,8.")
    ] = None,
    isa: options.Isa = None,
    broker_ca: options.BrokerCa = None,
    plugin: options.Plugins = None,
) -> None:
    """Measure for a service, on this machine's CPU or one of its GPUs."""
    require_extra("worker", "celery")
    if not broker:
        raise InputError("a worker needs --broker, or TUNER_BROKER")
    if cpus is not None:
        os.sched_setaffinity(0, parse_cpus(cpus))  # before any library starts a thread
    from tuner.measure.fitness import check_target
    from tuner.measure.journal import start_journal
    from tuner.measure.rpc import celery_app, check_broker
    from tuner.measure.worker import Worker
    from tuner.runtime.devices import resolve

    app, resolved = celery_app(broker, broker_ca), resolve(tuner.Target(target, isa=isa))
    check_target(resolved)
    check_broker(app)
    start_journal()
    Worker(app, resolved).run()


def parse_cpus(text: str) -> set[int]:
    spans = [
        re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", part.strip()) for part in text.split(",")
    ]
    ranges = [
        range(int(span[1]), int(span[2] or span[1]) + 1) if span else range(0) for span in spans
    ]
    if not all(ranges):
        raise InputError(f"--cpus must be a list such as 0-3,8, not {text!r}")
    cpus = {cpu for span in ranges for cpu in span}
    if missing := cpus - os.sched_getaffinity(0):
        raise InputError(f"--cpus names CPU {min(missing)}, which this process cannot use")
    return cpus
