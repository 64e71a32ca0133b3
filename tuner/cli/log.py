"""`tuner log`."""

from typing import TYPE_CHECKING, Annotated

import typer

from tuner.cli import options
from tuner.core.errors import InputError

if TYPE_CHECKING:
    from tuner.core.store import Store

app = typer.Typer(help="Look into the log, and look after it.", no_args_is_help=True)


@app.command("list")
def list_log(
    trials: Annotated[
        bool, typer.Option("--trials", help="List the latest trials instead.")
    ] = False,
    failed: Annotated[
        bool, typer.Option("--failed", help="List the latest failed trials.")
    ] = False,
    limit: Annotated[int, typer.Option(min=1, max=10**9, metavar="N", help="Trials to list.")] = 20,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """List the best schedules, or the latest trials."""
    from tuner.logs import open_log

    with open_log(db) as log:
        if trials or failed:
            _list_trials(log, limit, failed, json)
        else:
            _list_schedules(log, json)


@app.command()
def invalidate(
    job: Annotated[str | None, typer.Option(metavar="ID", help="The trials of this job.")] = None,
    worker: Annotated[
        str | None, typer.Option(metavar="NAME", help="The trials of this worker, or host.")
    ] = None,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Stop trusting some trials. What they won passes to the best of the rest."""
    from tuner.cli import output
    from tuner.logs import open_log

    with open_log(db) as log:
        if not (count := log.invalidate(job, worker)):
            hint = "`tuner log list --trials --json` shows each trial's job and worker"
            raise InputError(f"{log.location} has no such trials that still count; {hint}")
    if json:
        output.print_json([{"invalidated": count}], single=True)
    else:
        print(f"invalidated {count} trial{'s' * (count > 1)}")


def _list_schedules(log: "Store", json: bool) -> None:
    from tuner.cli import output
    from tuner.core.workload import spell

    records = log.records()
    if json:
        output.print_json(list(map(vars, records)))
        return
    rows = [
        (
            spell(record.workload),
            record.device,
            record.threads,
            output.latency(record.latency),
            output.gain(record.default_latency, record.latency),
        )
        for record in records
    ]
    headers = ["workload", "device", ">threads", ">latency", ">gain"]
    output.print_table(headers, rows, empty=f"{log.location} has no schedules")


def _list_trials(log: "Store", limit: int, failed: bool, json: bool) -> None:
    from tuner.cli import output
    from tuner.core.workload import spell

    trials = log.latest_trials(limit, failed=failed)
    if json:
        output.print_json([trial.to_dict() for trial in trials])
        return
    rows = [
        (
            trial.id[:8],
            spell(trial.workload),
            trial.phase,
            "invalidated" if trial.invalidated else trial.status,
            output.latency(trial.latency),
            trial.message or output.settings(trial.config),
        )
        for trial in trials
    ]
    headers = ["trial", "workload", "phase", "status", ">latency", "config or cause"]
    output.print_table(headers, rows, empty=f"{log.location} has no such trials")
