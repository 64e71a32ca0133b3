"""/v1/jobs"""

from collections import Counter
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Header, Path, Request, Response
from fastapi.responses import StreamingResponse

from tuner.client import wire
from tuner.core.errors import TuningError, WorkloadError, suggest
from tuner.core.job import Job, JobState
from tuner.db.jobs import QueueFullError
from tuner.ops.workload import Workload
from tuner.search.budget import DEFAULT_TRIALS
from tuner.search.result import Result
from tuner.search.strategies import STRATEGIES
from tuner.server.context import Context, Cursor, PageSize, Shared, read_workloads, split_page
from tuner.server.job_events import describe_job
from tuner.server.problems import AsciiJson, RefusalError
from tuner.server.settings import MAX_QUEUED_JOBS, MAX_TENSOR_BYTES
from tuner.templates.catalog import Catalog
from tuner.user_code.template import user_template

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])
JobId = Annotated[str, Path(pattern=r"^[\w-]+$", max_length=64)]


@router.post("", status_code=202, response_model=wire.JobModel)
def submit(
    request: wire.JobRequest,
    context: Shared,
    idempotency_key: Annotated[str | None, Header(pattern=r"^[ -~]{1,200}$")] = None,
) -> Response:
    """Queue a job. The same `Idempotency-Key` with the same request gives the same job."""
    job = _new_job(request, context)
    try:
        stored = context.log.jobs.add(job, idempotency_key, MAX_QUEUED_JOBS)
    except QueueFullError:
        problem = f"{MAX_QUEUED_JOBS} jobs are queued already; try later"
        raise RefusalError(None, problem, 429) from None
    own = {name: getattr(stored, name) for name in ("id", "state", "message", "results", "created")}
    if replace(job, **own) != stored:
        raise RefusalError("Idempotency-Key", f"was used for another request, job {stored.id}", 409)
    return AsciiJson(describe_job(stored), 202, {"Location": f"/v1/jobs/{stored.id}"})


@router.get("", response_model=wire.Jobs)
def list_jobs(
    context: Shared, state: JobState | None = None, limit: PageSize = 50, cursor: Cursor = None
) -> Response:
    """Newest first."""
    jobs, following = split_page(context.log.jobs.page(limit + 1, cursor, state), limit)
    return AsciiJson({"jobs": list(map(describe_job, jobs)), "next": following})


@router.get("/{id}", response_model=wire.JobModel)
def get_job(id: JobId, context: Shared) -> Response:
    return AsciiJson(describe_job(_find(context, id)))


@router.post("/{id}/cancel", response_model=wire.JobModel)
def cancel(id: JobId, context: Shared) -> Response:
    """Its trials stay in the log. A job that has ended stays as it is."""
    context.log.jobs.update(id, state=JobState.CANCELLED.value, message="")
    return get_job(id, context)


@router.get("/{id}/trials", response_model=wire.Trials)
def job_trials(
    id: JobId, context: Shared, limit: PageSize = 100, cursor: Cursor = None
) -> Response:
    """Oldest first."""
    page = context.log.trial_page(limit + 1, cursor, job=_find(context, id).id)
    trials, following = split_page(page, limit)
    return AsciiJson({"trials": [trial.to_dict() for trial in trials], "next": following})


@router.get(
    "/{id}/events",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/event-stream": {}}}},
)
def events(id: JobId, context: Shared, request: Request) -> Response:
    """Server-sent events: the job, whenever it changes, until it ends."""
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    stream = request.app.state.job_events.stream(_find(context, id))
    return StreamingResponse(stream, headers=headers, media_type="text/event-stream")


def _new_job(request: wire.JobRequest, context: Context) -> Job:
    if request.strategy not in STRATEGIES:
        raise RefusalError("strategy", f"is unknown; {suggest(request.strategy, STRATEGIES)}")
    given, target = read_workloads(request), context.target(request)
    if target.threads > target.device.cores:
        raise RefusalError("threads", f"{target.device.name} has only {target.device.cores} cores")
    workloads: Counter[Workload] = Counter()
    for number, typical in (
        (n, typical) for n, item in enumerate(given) for typical in item.typical()
    ):
        tensors = typical.fields.input_types() | typical.fields.output_types()
        if sum(tensor.nbytes() for tensor in tensors.values()) > MAX_TENSOR_BYTES:
            raise RefusalError(
                f"workloads[{number}]", f"its tensors are over {MAX_TENSOR_BYTES} bytes"
            )
        try:
            if template := user_template(Catalog(typical, target)):
                template.check_source()
        except WorkloadError as error:
            raise RefusalError(f"workloads[{number}].op", error.problem) from None
        except TuningError as error:
            raise RefusalError(f"workloads[{number}].source", str(error)) from None
        workloads[typical] += 1
    return Job(
        workloads=[workload.to_dict() for workload in workloads],
        device=target.device.name,
        threads=target.threads,
        trials=request.trials or (None if request.time_limit else DEFAULT_TRIALS),
        results=[Result(workload, target, uses).to_dict() for workload, uses in workloads.items()],
        **request.model_dump(
            include={"time_limit", "priority", "strategy", "seed", "cold_cache", "remeasure"}
        ),
    )


def _find(context: Context, id: str) -> Job:
    if job := context.log.jobs.get(id):
        return job
    raise RefusalError(None, f"there is no job {id}", 404)
