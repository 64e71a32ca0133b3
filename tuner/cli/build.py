"""`tuner build`."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

import tuner
from tuner.cli import options

if TYPE_CHECKING:
    from tuner.compiler.report import Entry
    from tuner.core.target import ResolvedTarget


def build(
    workload: options.Workloads,
    folder: Annotated[
        str | None, typer.Option("--output", "-o", metavar="DIR", help="Write a C library here.")
    ] = None,
    prefix: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Of its files and symbols.  [default: its name]"),
    ] = None,
    cc: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="Links it, or `none`.  [default: $CC, else cc]"),
    ] = None,
    dynamic: Annotated[
        bool, typer.Option("--dynamic", help="The library takes other sizes than --shape's too.")
    ] = False,
    target: options.LockedTarget = None,
    threads: options.Threads = None,
    isa: options.Isa = None,
    strict: options.Strict = False,
    record_misses: options.RecordMisses = False,
    lock: options.Lock = None,
    write_lock: Annotated[
        str | None, typer.Option(metavar="FILE", help="Pin this build's schedules.")
    ] = None,
    sizes: options.Sizes = None,
    shape: options.Shapes = None,
    fallback: options.Fallback = None,
    weights: options.Weights = None,
    tf32: options.Tf32 = False,
    plugin: options.Plugins = None,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Build a model or some workloads, and say where each schedule came from."""
    from tuner.cli import output
    from tuner.cli.workloads import names_model, workloads_from
    from tuner.compiler import lock as locks
    from tuner.files.values import parse_typical

    where, typical = (
        tuner.Target(options.target_or_locked(target, lock), threads, isa=isa),
        parse_typical(sizes, shape, fallback, weights),
    )
    sources: dict[str, Any] = {
        "db": db,
        "lock": lock,
        "strict": strict,
        "record_misses": record_misses,
    }
    is_model, files = len(workload) == 1 and names_model(workload[0]), []
    if folder is None and (prefix or cc or dynamic):
        raise tuner.InputError("--dynamic, --prefix and --cc need -o")
    if folder is not None and fallback:
        raise tuner.InputError("a library runs by itself, so it can have no fallback")
    if tf32 and (folder is not None or not is_model):
        raise tuner.InputError("--tf32 is for a model on a GPU, which cannot be a library")
    if folder is not None:
        given: list[Any] = workload if is_model else workloads_from(workload, **typical)
        source, *others = given
        if others:
            raise tuner.InputError("a library holds one workload or one model")
        del typical["fallback"]
        library = tuner.export(
            source, folder, where, prefix=prefix, cc=cc, dynamic=dynamic, **typical, **sources
        )
        resolved, report, files = library.target, library.report, library.files
    elif is_model:
        model = tuner.compile(workload[0], where, **sources, **typical, tf32=tf32)
        resolved, report = model.target, model.report
    else:
        resolved, report = _build_workloads(workloads_from(workload, **typical), where, sources)

    if write_lock and is_model and folder is None:
        model.write_lock(write_lock)
    elif write_lock:
        locks.write_lock(write_lock, resolved, (e.schedule for e in report if e.schedule))
    if json:
        output.print_json([entry.to_dict() for entry in report])
        return
    _print_report(report, resolved)
    for path in files:
        output.console().print(output.plain(f"wrote {path}"), soft_wrap=True)


def _build_workloads(
    workloads: list["tuner.Workload"], target: "tuner.Target", sources: dict[str, Any]
) -> tuple["ResolvedTarget", list["Entry"]]:
    from tuner.compiler.report import Entry
    from tuner.compiler.scheduler import Scheduler
    from tuner.templates.catalog import Catalog

    scheduler, report = Scheduler(target, **sources), []
    catalogs = [Catalog(w, scheduler.target) for item in workloads for w in item.typical()]
    for workload, (catalog, s) in scheduler.choose(c.workload for c in catalogs).items():
        catalog.program(s.config)
        report.append(Entry(str(workload), workload.op, s.source, s.reason, s))
    return scheduler.target, report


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
