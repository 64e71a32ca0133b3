"""`tuner build`."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

import tuner
from tuner.cli import options

if TYPE_CHECKING:
    from tuner.compiler.report import Entry


def build(
    workload: options.Workloads,
    target: options.Target = "cpu",
    threads: options.Threads = None,
    isa: options.Isa = None,
    strict: options.Strict = False,
    record_misses: options.RecordMisses = False,
    lock: Annotated[
        str | None, typer.Option(metavar="FILE", help="Take the schedules from here, and no log.")
    ] = None,
    write_lock: Annotated[
        str | None, typer.Option(metavar="FILE", help="Pin this build's schedules.")
    ] = None,
    sizes: options.Sizes = None,
    shape: options.Shapes = None,
    plugin: options.Plugins = None,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Build a model or some workloads, and say where each schedule came from."""
    from tuner.cli import output
    from tuner.cli.workloads import names_model, parse_typical, read_workloads
    from tuner.compiler import lock as locks
    from tuner.compiler.report import Entry
    from tuner.compiler.scheduler import Scheduler
    from tuner.templates.catalog import Catalog

    where, typical = tuner.Target(target, threads, isa=isa), parse_typical(sizes, shape)
    if len(workload) == 1 and names_model(workload[0]):
        model = tuner.compile(
            workload[0],
            where,
            db=db,
            lock=lock,
            strict=strict,
            record_misses=record_misses,
            **typical,
        )
        resolved, report = model.target, model.report
        if write_lock:
            model.write_lock(write_lock)
    else:
        scheduler = Scheduler(where, db, lock, strict, record_misses)
        resolved, report = scheduler.target, []
        listed = read_workloads(workload, resolved, **typical)
        catalogs = [Catalog(w, resolved) for item in listed for w in item.typical()]
        for catalog, schedule in scheduler.choose(c.workload for c in catalogs).values():
            catalog.program(schedule.config)
            name = str(catalog.workload)
            report.append(
                Entry(name, catalog.workload.op, schedule.source, schedule.reason, schedule)
            )
        if write_lock:
            locks.write_lock(write_lock, resolved, (e.schedule for e in report if e.schedule))
    if json:
        output.print_json([entry.to_dict() for entry in report])
    else:
        _print_report(report, resolved)


def _print_report(report: list["Entry"], target: "tuner.Target") -> None:
    from tuner.cli import output

    rows = [
        (
            e.node,
            e.op,
            e.source,
            output.latency(e.schedule.latency if e.schedule else None),
            e.reason,
        )
        for e in report
        if e.source != "view"
    ]
    output.print_table(["node", "op", "source", ">latency", "reason"], rows, "nothing to compute")
    counts = ", ".join(
        f"{count} {source}" for source, count in Counter(row[2] for row in rows).items()
    )
    output.console().print(output.plain(f"{target}: {counts}"), soft_wrap=True)
