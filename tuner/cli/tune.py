"""`tuner tune`."""

import warnings
from time import monotonic
from typing import Annotated, Any

import typer

import tuner
from tuner.cli import jobs, options
from tuner.core.durations import parse_duration

_MOST_FOR_STARTING = 0.1  # of the time limit


def tune(
    workload: options.OptionalWorkloads = None,
    missed: Annotated[
        bool, typer.Option("--missed", help="Tune what builds have asked for in vain.")
    ] = False,
    target: options.Target = "cpu",
    threads: options.Threads = None,
    isa: options.Isa = None,
    trials: Annotated[
        int | None,
        typer.Option(metavar="N", help="Trials for each workload.  [default: 200, without --time]"),
    ] = None,
    time: Annotated[
        str | None, typer.Option("--time", metavar="TIME", help="Wall time in all: 30s, 2m, 1h.")
    ] = None,
    strategy: Annotated[
        str, typer.Option(metavar="NAME", help="xgboost, random or grid.")
    ] = "xgboost",
    seed: Annotated[int, typer.Option(metavar="N", help="Seeds the search.")] = 0,
    timeout: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="Time for one candidate.  [default: 10s, more for big work]"
        ),
    ] = None,
    cold_cache: Annotated[
        bool, typer.Option("--cold-cache", help="Empty the caches before each timed call.")
    ] = False,
    cold_weights: Annotated[
        bool | None,
        typer.Option(
            "--cold-weights/--warm-weights",
            help="Keep only the weights out of them.  [default: cold, for a model or --missed]",
        ),
    ] = None,
    remeasure: Annotated[
        bool, typer.Option("--remeasure", help="Doubt the log's times, and take them again.")
    ] = False,
    server: Annotated[
        str | None, typer.Option(metavar="URL", help="Submit a job to this service, and follow it.")
    ] = None,
    priority: Annotated[int, typer.Option(metavar="N", help="Of that job; higher runs first.")] = 0,
    detach: Annotated[
        bool, typer.Option("--detach", help="Print the job's id; do not follow it.")
    ] = False,
    sizes: options.Sizes = None,
    shape: options.Shapes = None,
    fallback: options.Fallback = None,
    weights: options.Weights = None,
    tf32: options.Tf32 = False,
    plugin: options.Plugins = None,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Search for the fastest kernels, and log every trial."""
    began = monotonic()
    from tuner.cli.workloads import is_single, names_model, workloads_from
    from tuner.files.values import parse_typical
    from tuner.search.budget import Budget

    if bool(workload) == missed:
        raise tuner.InputError("give either a WORKLOAD or --missed")
    if server is None and (priority or detach):
        raise tuner.InputError("--priority and --detach need --server")
    if server is not None and (db or timeout):
        raise tuner.InputError("with --server, the service has the log and sets the time-out")
    where, time_limit = (
        tuner.Target(target, threads, isa=isa),
        parse_duration("--time", time),
    )
    typical, lists = parse_typical(sizes, shape, fallback, weights), dict[tuner.Target, Any]()
    typical["tf32"] = tf32
    is_model = bool(workload and len(workload) == 1 and names_model(workload[0]))
    if workload and is_model:
        lists[where] = workload[0]
    elif workload:
        lists[where] = workloads_from(workload, where, server or db, **typical)
    elif not (lists := _missed(where, server or db)):
        print("[]" if json else "no build has missed a schedule for this target")
        return
    if cold_weights is None:
        cold_weights = missed or any(map(names_model, workload or ()))
    search = {
        "trials": Budget.starting_now(trials, time_limit).trials,
        "time_limit": time_limit and time_limit / len(lists),
        "strategy": strategy,
        "seed": seed,
        "cold_cache": cold_cache or ("weights" if cold_weights else False),
        "remeasure": remeasure,
    }
    if server is None:
        search["timeout"] = parse_duration("--timeout", timeout)
        single = bool(workload and not is_model and is_single(workload, lists[where][0].typical()))
        _tune_here(lists, search | (typical if is_model else {}), db, json, single, began)
        return
    search["priority"] = priority
    for each, workloads in lists.items():
        if is_model:
            jobs.submit_model(server, workloads, each, typical, search, detach, json)
        else:
            jobs.submit(server, workloads, each, search, detach, json)


def _missed(target: "tuner.Target", db: str | None) -> dict["tuner.Target", list["tuner.Workload"]]:
    """For each thread count that was asked for, unless the target names one."""
    from tuner.logs import open_log
    from tuner.runtime.devices import resolve

    lists: dict[tuner.Target, list[tuner.Workload]] = {}
    with open_log(db) as log:
        for workload, threads in log.missed(resolve(target, log).device.name):
            if target.threads in (None, threads):
                own = tuner.Target(target.device, threads, isa=target.isa)
                try:
                    known = tuner.Workload.from_dict(workload)
                except tuner.WorkloadError as error:
                    problem = f"passed over a miss of {workload['op']}, which may need --plugin"
                    warnings.warn(f"{problem}: {error}", tuner.TunerWarning, stacklevel=1)
                else:
                    lists.setdefault(own, []).append(known)
    return lists


def _tune_here(
    lists: dict["tuner.Target", Any],
    search: dict[str, Any],
    db: str | None,
    json: bool,
    single: bool,
    began: float,
) -> None:
    """`lists` holds each target's workloads, or the path of a model."""
    from tuner.cli import output
    from tuner.cli.progress import Progress
    from tuner.cli.summary import print_summary
    from tuner.compiler.tune import tune
    from tuner.logs import open_log

    if limit := search["time_limit"]:
        starting = (monotonic() - began) / len(lists)  # imports, and reading any files
        search["time_limit"] -= min(starting, _MOST_FOR_STARTING * limit)
    results: dict[object, dict[str, Any]] = {}
    model: dict[str, Any] | None = None
    is_model = any(isinstance(given, str) for given in lists.values())
    progress, footer = (
        Progress(search["trials"], search["time_limit"] and search["time_limit"] * len(lists)),
        "",
    )

    def report(result: tuner.Result) -> None:
        nonlocal footer
        results[result.workload, result.target] = result.to_dict()
        footer = f"{result.target}; logged in {log.location}"
        has_last_round = is_model and result.target.device.kind == "cpu"
        is_closing = has_last_round and all(r["state"] == "done" for r in results.values())
        progress.show(list(results.values()), "timing the whole model" if is_closing else "")

    try:
        with open_log(db) as log, progress:
            for target, workloads in lists.items():
                found = tune(workloads, target, db=log, progress=report, **search)
                if isinstance(found, tuner.ModelResults):
                    if not found:
                        raise tuner.InputError(f"{workloads} has nothing that can be tuned")
                    model = found.summary()
    finally:
        # After Ctrl-C or an error too: what was found is in the log, and worth showing.
        if json and results:
            whole = {"model": model} if model else {}
            output.print_json([result | whole for result in results.values()], single)
        elif results:
            print_summary(list(results.values()), footer, model)
