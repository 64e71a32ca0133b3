"""/v1/schedules, /v1/ops and /v1/misses"""

from dataclasses import asdict
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Path, Response

from tuner.client import wire
from tuner.compiler.lookup import choose
from tuner.core.errors import InputError
from tuner.core.space import Config
from tuner.core.target import ResolvedTarget
from tuner.db.browse import ScheduleOrder
from tuner.log_protocol import Answer
from tuner.ops.workload import Workload
from tuner.schedule import Schedule
from tuner.search.insight import explain
from tuner.server.context import Cursor, OptionalName, PageSize, SearchTerms, Shared, read_workloads
from tuner.server.examples import examples
from tuner.server.metrics import LOOKUPS
from tuner.server.problems import AsciiJson, RefusalError
from tuner.server.schedule_view import describe_listing, describe_schedule
from tuner.templates.transfer import cached_catalog

router = APIRouter(prefix="/v1", tags=["schedules"])
Key = Annotated[str, Path(pattern=r"^[\w-]+$", max_length=64)]


@router.post("/schedules/lookup", response_model=wire.Schedules)
def lookup(request: wire.LookupRequest, context: Shared) -> Response:
    """A schedule for each workload, in order; for a run-time size, its first typical one's."""
    workloads = [workload.typical()[0] for workload in read_workloads(request)]
    target, schedules = context.target(request), []
    for number, answer in enumerate(context.log.find(workloads, target)):
        try:
            schedule = _choose(workloads[number], target, answer)
        except InputError as error:
            raise RefusalError(f"workloads[{number}]", error) from None
        LOOKUPS.labels(schedule.source).inc()
        stored = {
            "workload": workloads[number].to_dict(),
            "record": answer.record and vars(answer.record),
            "nearest": list(map(vars, answer.nearest)),
            "warning": answer.warning,
        }
        schedules.append(schedule.to_dict() | stored)
    return AsciiJson({"schedules": schedules})


@router.get("/schedules", response_model=wire.Records)
def list_schedules(
    context: Shared,
    terms: SearchTerms,
    op: OptionalName = None,
    device: OptionalName = None,
    sort: ScheduleOrder = "op",
    limit: PageSize = 100,
    cursor: Cursor = None,
) -> Response:
    start = cursor or 0
    page, total = context.log.browser.schedules(terms, sort, limit, start, op=op, device=device)
    following = start + limit if start + limit < total else None
    return AsciiJson(
        {"schedules": [*map(describe_listing, page)], "next": following, "total": total}
    )


@router.get("/schedules/{key}", response_model=wire.ScheduleDetails)
def get_schedule(key: Key, context: Shared) -> Response:
    """A schedule, with the default config and what each knob means."""
    for listing in context.log.browser.listings([key]):
        return AsciiJson(describe_schedule(listing, context))
    raise RefusalError(None, f"there is no schedule {key}", 404)


@router.get("/schedules/{key}/insight", response_model=wire.InsightModel)
def insight(key: Key, context: Shared) -> Response:
    """Which of the stored winner's knobs mattered, and how well times can be predicted."""
    if not (trials := context.log.trials(key)):
        raise RefusalError(None, f"the log has no trials under {key}", 404)
    winner = next((listing.record.trial for listing in context.log.browser.listings([key])), None)
    return AsciiJson(asdict(explain(trials, winner)))


@router.get("/ops", response_model=wire.Ops)
def list_ops(context: Shared) -> Response:
    """An example of each op that is worth a job."""
    ops = [{"name": name, "example": example} for name, example in examples().items()]
    return AsciiJson({"ops": ops, "tuned": context.log.browser.tuned_ops()})


@router.post("/misses")
def add_misses(request: wire.LookupRequest, context: Shared) -> wire.Accepted:
    """Note workloads that a build wanted and did not find."""
    workloads = [typical for workload in read_workloads(request) for typical in workload.typical()]
    context.log.misses.add(workloads, context.target(request))
    return wire.Accepted(accepted=len(workloads))


@router.get("/misses", response_model=wire.Misses)
def list_misses(
    context: Shared,
    device: OptionalName = None,
    limit: PageSize = 1000,
    cursor: Cursor = None,
) -> Response:
    """Those not tuned since, the most asked for first."""
    misses, has_more = context.log.misses.page(limit, device, offset=cursor or 0)
    page = [miss | {"last_asked": miss["last_asked"].isoformat()} for miss in misses]
    return AsciiJson({"misses": page, "next": (cursor or 0) + limit if has_more else None})


def _choose(workload: Workload, target: ResolvedTarget, answer: Answer) -> Schedule:
    """Of a user's kernel whose code is not here, the service can give only what is stored."""
    try:
        return choose(cached_catalog(workload, target), answer)
    except InputError:
        if not workload.is_users_kernel:
            raise
    schedule = partial(Schedule, workload=workload, target=target)
    if (record := answer.record) is None:
        return schedule(config=Config(), source="default", reason=answer.miss)
    reason, latency = f"trial {record.trial} won", record.latency
    return schedule(
        config=record.config, source="exact", reason=reason, latency=latency, trial=record.trial
    )
