"""`tuner log`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

import tuner
from tuner.cli import options
from tuner.core.durations import parse_duration
from tuner.core.errors import InputError
from tuner.core.plurals import counted

if TYPE_CHECKING:
    from tuner.log_protocol import LogProtocol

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
def export(
    file: Annotated[str, typer.Argument(metavar="FILE", help="`-` is standard output.")] = "-",
    format: Annotated[
        str | None, typer.Option(metavar="NAME", help="jsonl or csv.  [default: by FILE's suffix]")
    ] = None,
    db: options.Db = None,
) -> None:
    """Write every trial and schedule as JSON Lines, or as CSV for a spreadsheet."""
    count = tuner.export_log(sys.stdout if file == "-" else file, db=db, format=format)
    print(f"exported {counted(count, 'trial')}", file=sys.stderr)


@app.command("import")
def import_log(
    file: Annotated[str, typer.Argument(metavar="FILE", help="`-` is standard input.")],
    plugin: options.Plugins = None,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Merge an export into the log. Trials that it has already are passed over."""
    from tuner.cli import output

    merged = tuner.import_log("/dev/stdin" if file == "-" else file, db=db)
    if json:
        output.print_json([vars(merged)], single=True)
    else:
        added = f"{counted(merged.new, 'new trial')} and {counted(merged.schedules, 'schedule')}"
        print(f"imported {added}; the log had {merged.known} of the trials already")


@app.command()
def prune(
    keep: Annotated[
        int, typer.Option(min=0, metavar="N", help="The fastest trials of each workload to keep.")
    ] = 50,
    older_than: Annotated[
        str | None, typer.Option(metavar="TIME", help="Keep younger trials too: 12h, 30d.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count them.")] = False,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Delete slow and failed trials. Every best schedule stays."""
    from tuner.cli import output
    from tuner.logs import open_sql_log

    with open_sql_log(db, "prune") as log:
        if not log.devices():
            raise InputError(f"{log.location} is empty or is not there: nothing to prune")
        count = log.prune(keep, parse_duration("--older-than", older_than), dry_run)
    if json:
        output.print_json([{"pruned": count}], single=True)
    else:
        print(f"{'would prune' if dry_run else 'pruned'} {counted(count, 'trial')}")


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
        print(f"invalidated {counted(count, 'trial')}")


def _list_schedules(log: "LogProtocol", json: bool) -> None:
    from tuner.cli import output
    from tuner.ops.workload import spell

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


def _list_trials(log: "LogProtocol", limit: int, failed: bool, json: bool) -> None:
    from tuner.cli import output
    from tuner.ops.workload import spell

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
