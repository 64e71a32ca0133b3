"""`tuner jobs`, and the job of `tuner tune --server`."""

import sys
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import tuner
from tuner.cli import options

if TYPE_CHECKING:
    from tuner.client.jobs import JobClient
    from tuner.client.wire import JobModel

app = typer.Typer(help="List, follow and cancel the service's jobs.")

Server = Annotated[
    str, typer.Option("--server", metavar="URL", envvar="TUNER_SERVER", help="The service.")
]
JobId = Annotated[str, typer.Argument(metavar="JOB")]
Limit = Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="Jobs to list.")]
_LOCAL = "http://127.0.0.1:8000"


@app.callback(invoke_without_command=True)
def _list_by_default(
    context: typer.Context, server: Server = _LOCAL, json: options.Json = False
) -> None:
    if context.invoked_subcommand is None:
        list_jobs(server, json=json)
    else:  # the flags may come before the subcommand, too
        context.default_map = {context.invoked_subcommand: {"server": server, "json": json}}


@app.command("list")
def list_jobs(server: Server = _LOCAL, limit: Limit = 20, json: options.Json = False) -> None:
    """List the latest jobs."""
    _print(_client(server).latest(limit), json)


@app.command()
def show(job: JobId, server: Server = _LOCAL, json: options.Json = False) -> None:
    """Show a job and what it has found."""
    found = _client(server).get(job)
    _print([found], json, single=True)
    if not json:
        print()
        _print_results(found)


@app.command()
def watch(job: JobId, server: Server = _LOCAL, json: options.Json = False) -> None:
    """Follow a job to its end."""
    client = _client(server)
    _follow(client, client.get(job), json)


@app.command()
def cancel(job: JobId, server: Server = _LOCAL, json: options.Json = False) -> None:
    """Cancel a job. Its trials stay in the log."""
    _print([_client(server).cancel(job)], json, single=True)


@app.command()
def lock(
    job: JobId,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="[default: print it]")
    ] = None,
    server: Server = _LOCAL,
) -> None:
    """Fetch the lock file of a job that has ended."""
    from json import dumps

    from tuner.text_files import writing

    text = dumps(_client(server).lock(job), indent=1)
    with writing(output) if output else nullcontext(sys.stdout) as file:
        print(text, file=file)


def submit(
    server: str,
    workloads: list["tuner.Workload"],
    target: "tuner.Target",
    search: dict[str, Any],
    detach: bool,
    json: bool,
) -> None:
    listed = [workload.to_dict() for workload in workloads]
    body = {"workloads": listed, "target": _device_name(target), "threads": target.threads}
    _run(_client(server), body | search, detach, json)


def submit_model(
    server: str,
    path: str,
    target: "tuner.Target",
    typical: dict[str, Any],
    search: dict[str, Any],
    detach: bool,
    json: bool,
) -> None:
    """The model is read here, so the service gets its workloads and none of its weights."""
    from tuner.compiler.model_job import model_job
    from tuner.logs import open_log
    from tuner.runtime.devices import resolve

    client = _client(server)
    if _device_name(target) == "cuda":
        target = tuner.Target(client.device("cuda"), target.threads)
    with open_log(server) as log:
        resolved = resolve(target, log)
    body = model_job(path, Path(path).name, resolved, **typical)
    _run(client, body | search, detach, json)


def _device_name(target: "tuner.Target") -> str:
    """`cpu` and `cuda` mean this machine's. With no GPU here, `cuda` is left to the service."""
    from tuner.runtime.devices import resolve

    if target.device == "cpu" or target.isa:
        return resolve(target).device.name
    if str(target.device).partition(":")[0] == "cuda":
        with suppress(tuner.TargetError):
            return resolve(target.device).device.name
    return str(target.device)


def _split(request: dict[str, Any]) -> list[dict[str, Any]]:
    """More workloads than one job may have make several, which share the time by their sizes."""
    from tuner.client.wire import batches

    workloads, limit = request["workloads"], request["time_limit"]
    parts = list(batches(workloads))
    if len(parts) == 1:
        return [request]
    # A part is no whole model, so it has no estimate of one.
    shared = {field: value for field, value in request.items() if field != "model"}
    jobs, start = [], 0
    for part in parts:
        job = shared | {
            "workloads": part,
            "time_limit": limit and limit * len(part) / len(workloads),
        }
        if "uses" in request:
            job["uses"] = request["uses"][start : start + len(part)]
        jobs.append(job)
        start += len(part)
    return jobs


def _run(client: "JobClient", request: dict[str, Any], detach: bool, json: bool) -> None:
    jobs = []
    for body in _split(request):
        jobs.append(job := client.submit(**body))
        if detach:
            print(job.model_dump_json(indent=2) if json else job.id)
        else:
            print(f"job {job.id}; it goes on if you stop watching", file=sys.stderr)
    for job in () if detach else jobs:
        _follow(client, job, json)


def _client(server: str) -> "JobClient":
    from tuner.client.jobs import JobClient

    return JobClient(server)


def _follow(client: "JobClient", job: "JobModel", json: bool) -> None:
    from tuner.cli.progress import Progress

    try:
        with Progress(job.trials, job.time_limit) as progress:
            for job in client.follow(job.id):  # noqa: B020 - the latest is printed however it ends
                progress.show(
                    job.model_dump()["results"], "" if job.state.is_final else job.message
                )
    finally:
        _print([job], json, single=True) if json else _print_results(job)
    if job.state != "done":
        raise tuner.TuningError(f"job {job.id} {job.state}: {job.message}".removesuffix(": "))
    if job.message:
        print(f"warning: {job.message}", file=sys.stderr)


def _print_results(job: "JobModel") -> None:
    from tuner.cli.summary import print_summary

    described, footer = job.model_dump(), f"{job.device}, threads {job.threads}; job {job.id}"
    print_summary(described["results"], footer, estimate=described["estimate"])


def _print(jobs: list["JobModel"], json: bool, single: bool = False) -> None:
    from tuner.cli import output

    if json:
        output.print_json([job.model_dump(mode="json") for job in jobs], single)
        return
    rows = [
        (
            job.id,
            job.state,
            job.name or _workloads_in_brief(job),
            job.device,
            f"{job.progress.trials}/{job.progress.total or '-'}",
            job.message,
        )
        for job in jobs
    ]
    output.print_table(["job", "state", "workloads", "device", ">trials", "note"], rows, "no jobs")


def _workloads_in_brief(job: "JobModel") -> str:
    from tuner.cli.progress import label

    if not job.results:  # its row in the log is damaged
        return ""
    first, others = label(job.results[0].workload), len(job.results) - 1
    return f"{first} and {others} more" if others else first
