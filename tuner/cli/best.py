"""`tuner best`."""

from typing import TYPE_CHECKING, Annotated

import typer

import tuner
from tuner.cli import options

if TYPE_CHECKING:
    from tuner.schedule import Schedule


def best(
    workload: options.Workloads,
    target: options.Target = "cpu",
    threads: options.Threads = None,
    isa: options.Isa = None,
    strict: options.Strict = False,
    record_misses: options.RecordMisses = False,
    header: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Write the macros of your own C or CUDA kernel here."),
    ] = None,
    plugin: options.Plugins = None,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Look schedules up in the log, without measuring."""
    from tuner.cli import output
    from tuner.cli.workloads import is_single

    schedules = look_up_all(
        workload, tuner.Target(target, threads, isa=isa), db, strict, record_misses
    )
    if header is not None:
        _write_header(header, schedules)
    if json:
        output.print_json(
            [schedule.to_dict() for schedule in schedules], is_single(workload, schedules)
        )
        return
    for number, schedule in enumerate(schedules):
        if number:
            print()
        print_schedule(schedule)
        output.print_fields({"config": output.settings(schedule.config)})


def _write_header(path: str, schedules: list["Schedule"]) -> None:
    from tuner.compiler.user_kernels.header import write_header
    from tuner.templates.catalog import Catalog

    if len(schedules) != 1:
        raise tuner.InputError("a header holds the config of one workload")
    write_header(path, Catalog(schedules[0].workload, schedules[0].target), schedules[0])


def look_up_all(
    words: list[str],
    target: "tuner.Target",
    db: str | None,
    strict: bool = False,
    record_misses: bool = False,
) -> list["Schedule"]:
    from tuner.cli.workloads import workloads_from
    from tuner.compiler.lookup import look_up
    from tuner.logs import open_log
    from tuner.runtime.devices import resolve
    from tuner.templates.catalog import Catalog

    listed = workloads_from(words, target, db)
    workloads = [typical for given in listed for typical in given.typical()]
    with open_log(db) as log:
        resolved = resolve(target, log)
        return look_up(
            [Catalog(workload, resolved) for workload in workloads], log, strict, record_misses
        )


def print_schedule(schedule: "Schedule") -> None:
    from tuner.cli import output

    output.print_fields(
        {
            "workload": schedule.workload,
            "target": schedule.target,
            "source": f"{schedule.source}: {schedule.reason}",
            "latency": output.latency(schedule.latency),
        }
    )
