"""`tuner tune`."""

from typing import Annotated, Any

import typer

import tuner
from tuner.cli import jobs, options


def tune(
    workload: options.Workloads,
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
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Search for the fastest kernels, and log every trial."""
    from tuner.cli.workloads import is_single, read_workloads
    from tuner.search.budget import Budget

    workloads, where = read_workloads(workload), tuner.Target(target, threads, isa=isa)
    time_limit = options.parse_duration("--time", time)
    search = {
        "trials": Budget.starting_now(trials, time_limit).trials,
        "time_limit": time_limit,
        "strategy": strategy,
        "seed": seed,
        "cold_cache": cold_cache,
        "remeasure": remeasure,
    }
    if server is None:
        if priority or detach:
            raise tuner.InputError("--priority and --detach need --server")
        search["timeout"] = options.parse_duration("--timeout", timeout)
        single = is_single(workload, workloads[0].typical())
        _tune_here(workloads, where, search, db, json, single)
    elif db or timeout:
        raise tuner.InputError("with --server, the service has the log and sets the time-out")
    else:
        jobs.submit(server, workloads, where, search | {"priority": priority}, detach, json)


def _tune_here(
    workloads: list["tuner.Workload"],
    target: "tuner.Target",
    search: dict[str, Any],
    db: str | None,
    json: bool,
    single: bool,
) -> None:
    from tuner.cli import output
    from tuner.cli.progress import Progress, print_summary
    from tuner.logs import open_log

    results: dict[tuner.Workload, dict[str, Any]] = {}
    progress, footer = Progress(search["trials"], search["time_limit"]), ""

    def report(result: tuner.Result) -> None:
        nonlocal footer
        results[result.workload] = result.to_dict()
        footer = f"{result.target}; logged in {log.location}"
        progress.show(list(results.values()))

    try:
        with open_log(db) as log, progress:
            tuner.tune(workloads, target, db=log, progress=report, **search)
    finally:
        # After Ctrl-C or an error too: what was found is in the log, and worth showing.
        if json and results:
            output.print_json(list(results.values()), single)
        elif results:
            print_summary(list(results.values()), footer)
