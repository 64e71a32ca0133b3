"""`tuner tune`."""

from typing import TYPE_CHECKING, Annotated

import typer

import tuner
from tuner.cli import options

if TYPE_CHECKING:
    from tuner.search.result import Result


def tune(
    workload: options.Workloads,
    target: options.Target = "cpu",
    threads: options.Threads = None,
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
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Search for the fastest kernels, and log every trial."""
    from tuner.cli import output
    from tuner.cli.progress import Progress
    from tuner.cli.workloads import is_single, read_workloads
    from tuner.search.budget import Budget

    workloads = read_workloads(workload)
    time_limit = options.parse_duration("--time", time)
    progress = Progress(Budget.starting_now(trials, time_limit))
    with tuner.Log(db) as log:
        try:
            with progress:
                tuner.tune(
                    workloads,
                    tuner.Target(target, threads),
                    trials=trials,
                    time_limit=time_limit,
                    seed=seed,
                    db=log,
                    strategy=strategy,
                    timeout=options.parse_duration("--timeout", timeout),
                    cold_cache=cold_cache,
                    progress=progress,
                )
        finally:
            # After Ctrl-C or an error too: what was found is in the log, and worth showing.
            results = [r for r in progress.results if r.best or r.state == "done"]
            if results and json:
                single = is_single(workload, progress.results)
                output.print_json([result.to_dict() for result in results], single)
            elif results:
                _print_summary(results, log.location)


def _print_summary(results: list["Result"], location: str) -> None:
    from tuner.cli import output
    from tuner.cli.progress import failures

    rows = (
        (
            result.workload,
            output.latency(result.default_latency),
            output.latency(result.latency),
            output.gain(result.default_latency, result.latency),
            f"{result.workload.fields.flops() / result.latency / 1e9:.1f}"
            if result.latency
            else "-",
            result.trials,
            failures(result) or "none",
        )
        for result in results
    )
    headers = ["workload", ">default", ">tuned", ">gain", ">GFLOP/s", ">trials", "failures"]
    output.console().print(output.table(headers, rows))
    output.console().print(
        output.plain(f"{results[0].target}; logged in {location}"), soft_wrap=True
    )
