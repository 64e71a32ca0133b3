"""Checks a request for a job, and queues it."""

from collections import Counter
from collections.abc import Sequence

from tuner.client import wire
from tuner.core.errors import TuningError, WorkloadError, suggest
from tuner.core.job import Job
from tuner.core.target import ResolvedTarget
from tuner.db.jobs import QueueFullError
from tuner.formats import MAX_LABEL
from tuner.ops.workload import Workload
from tuner.schedule import key_for
from tuner.search.budget import DEFAULT_TRIALS
from tuner.search.result import Result
from tuner.search.strategies import STRATEGIES
from tuner.server.context import Context, read_workloads
from tuner.server.problems import RefusalError
from tuner.server.settings import MAX_QUEUED_JOBS, MAX_TENSOR_BYTES
from tuner.templates.catalog import Catalog
from tuner.user_code.template import user_template

_PASSED_ON = {"name", "time_limit", "priority", "strategy", "seed", "cold_cache", "remeasure"}


def job_target(settings: wire.JobSettings, context: Context) -> ResolvedTarget:
    """Return where a job is to run, or refuse its settings."""
    if settings.strategy not in STRATEGIES:
        raise RefusalError("strategy", f"is unknown; {suggest(settings.strategy, STRATEGIES)}")
    target = context.target(settings)
    if target.threads > target.device.cores:
        raise RefusalError("threads", f"{target.device.name} has only {target.device.cores} cores")
    return target


def queue_job(request: wire.JobRequest, context: Context, idempotency_key: str | None) -> Job:
    """Return the new job, or the one that the same key and request made before."""
    given, target = read_workloads(request), job_target(request, context)
    uses = _count_uses(given, request.uses, target)
    if request.model:
        _check_calls(request.model, given, len(uses))
    job = Job(
        workloads=[workload.to_dict() for workload in uses],
        device=target.device.name,
        threads=target.threads,
        trials=request.trials or (None if request.time_limit else DEFAULT_TRIALS),
        results=[Result(workload, target, count).to_dict() for workload, count in uses.items()],
        **request.model_dump(mode="json", include={*_PASSED_ON, "model"}),
    )
    names = [
        (key_for(typical, target), name[:MAX_LABEL])
        for workload in given
        for typical in workload.typical()
        for name in (typical.name or "", job.name)
    ]
    try:
        stored = context.log.jobs.add(job, idempotency_key, MAX_QUEUED_JOBS, names)
    except QueueFullError:
        problem = f"{MAX_QUEUED_JOBS} jobs are queued already; try later"
        raise RefusalError(None, problem, 429) from None
    if _as_asked(job) != _as_asked(stored):
        raise RefusalError("Idempotency-Key", f"was used for another request, job {stored.id}", 409)
    return stored


def _as_asked(job: Job) -> tuple[object, ...]:
    """What a job's request decided, without what has become of it since."""
    outcome = ("id", "state", "message", "results", "created")
    asked = [value for field, value in vars(job).items() if field not in outcome]
    return *asked, [result.get("uses", 1) for result in job.results]


def _count_uses(
    given: Sequence[Workload], uses: Sequence[int] | None, target: ResolvedTarget
) -> Counter[Workload]:
    if uses is not None and len(uses) != len(given):
        raise RefusalError("uses", f"has {len(uses)} counts for {len(given)} workloads")
    counts: Counter[Workload] = Counter()
    for number, workload in enumerate(given):
        for typical in workload.typical():
            if typical not in counts:
                _check_tunable(f"workloads[{number}]", typical, target)
            counts[typical] += uses[number] if uses else 1
    return counts


def _check_tunable(field: str, workload: Workload, target: ResolvedTarget) -> None:
    tensors = workload.fields.input_types() | workload.fields.output_types()
    if sum(tensor.nbytes() for tensor in tensors.values()) > MAX_TENSOR_BYTES:
        raise RefusalError(field, f"its tensors are over {MAX_TENSOR_BYTES} bytes ({workload})")
    try:
        if template := user_template(Catalog(workload, target)):
            template.check_source()
    except WorkloadError as error:
        raise RefusalError(f"{field}.op", error.problem) from None
    except TuningError as error:
        raise RefusalError(f"{field}.source", str(error)) from None


def _check_calls(model: wire.ModelSummary, given: Sequence[Workload], distinct: int) -> None:
    """A call's counts go with the job's results by their places."""
    if distinct != len(given) or any(workload.is_dynamic for workload in given):
        raise RefusalError("workloads", "a model's must be listed once each, with known sizes")
    for number, call in enumerate(model.calls):
        if len(call.uses) != distinct:
            problem = f"has {len(call.uses)} counts for {distinct} workloads"
            raise RefusalError(f"model.calls[{number}].uses", problem)
