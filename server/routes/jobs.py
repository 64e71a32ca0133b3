"""/v1/jobs"""

from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Header, Path, Query, Request, Response
from fastapi.responses import StreamingResponse

from tuner.client import wire
from tuner.core.job import Job, JobState
from tuner.db.browse import JobOrder
from tuner.server.context import (
    Context,
    Cursor,
    OptionalName,
    PageSize,
    SearchTerms,
    Shared,
    split_page,
)
from tuner.server.job_form import form_schema
from tuner.server.job_lock import job_lock
from tuner.server.job_view import describe_job, lock_name
from tuner.server.problems import AsciiJson, RefusalError
from tuner.server.submission import queue_job

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])
JobId = Annotated[str, Path(pattern=r"^[\w-]+$", max_length=64)]
IdempotencyKey = Annotated[str | None, Header(pattern=r"^[ -~]{1,200}$")]


@router.post(
    "",
    status_code=202,
    response_model=wire.JobModel,
    openapi_extra={"requestBody": {"content": {"multipart/form-data": {"schema": form_schema()}}}},
)
def submit(
    request: wire.JobRequest, context: Shared, idempotency_key: IdempotencyKey = None
) -> Response:
    """Queue a job. The same `Idempotency-Key` with the same request gives the same job.

    As a form, it takes an ONNX `model` or a file of `workloads`.
    """
    job = queue_job(request, context, idempotency_key)
    return AsciiJson(describe_job(job), 202, {"Location": f"/v1/jobs/{job.id}"})


@router.get("", response_model=wire.Jobs)
def list_jobs(
    context: Shared,
    terms: SearchTerms,
    state: JobState | None = None,
    device: OptionalName = None,
    sort: JobOrder = "newest",
    running_first: bool = False,
    results: Annotated[int | None, Query(ge=0, description="At most so many of each job.")] = None,
    limit: PageSize = 50,
    cursor: Cursor = None,
) -> Response:
    found = context.log.browser.jobs(
        terms, sort, running_first, limit + 1, cursor, state=state and state.value, device=device
    )
    jobs, following = split_page(found, limit)
    return AsciiJson({"jobs": [describe_job(job, results) for job in jobs], "next": following})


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
    headers = {"X-Accel-Buffering": "no"}
    stream = request.app.state.job_events.stream(_find(context, id))
    return StreamingResponse(stream, headers=headers, media_type="text/event-stream")


@router.get("/{id}/lock", response_model=dict[str, Any])
def lock(id: JobId, context: Shared) -> Response:
    """A lock file with the schedules that a job has found, once it has ended."""
    job = _find(context, id)
    if not job.state.is_final:
        raise RefusalError(None, f"job {id} is {job.state}; it has a lock file once it ends", 409)
    saved_as = f"attachment; filename*=UTF-8''{quote(lock_name(job), safe='')}"
    text = job_lock(job, context)
    return Response(text, headers={"Content-Disposition": saved_as}, media_type="application/json")


def _find(context: Context, id: str) -> Job:
    if job := context.log.jobs.get(id):
        return job
    raise RefusalError(None, f"there is no job {id}", 404)
