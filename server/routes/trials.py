"""/v1/trials"""

from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Query, Response

from tuner.client import wire
from tuner.core.errors import InputError
from tuner.core.schedule import key_of
from tuner.core.trial import Trial
from tuner.server.context import Context, Cursor, PageSize, Shared, read_workload, split_page
from tuner.server.problems import AsciiJson, RefusalError

router = APIRouter(prefix="/v1/trials", tags=["trials"])


@router.post("")
def add_trials(request: wire.TrialsRequest, context: Shared) -> wire.Accepted:
    """Add trials that were measured elsewhere. Sending one twice is harmless."""
    device = request.device.to_device() if request.device else None
    trials = [
        _read(context, model, f"trials[{number}]", device.name if device else None)
        for number, model in enumerate(request.trials)
    ]
    default = next((trial for trial in trials if trial.id == request.default), None)
    keys = set(map(key_of, trials))
    if request.default is not None and (default is None or len(keys) > 1):
        raise RefusalError("default", "must be one of the trials, all of one workload and target")

    if device:
        context.log.add_device(device)
    if default:
        context.log.settle(trials, default)
    else:
        context.log.add_trials(trials)
    return wire.Accepted(accepted=len(trials))


@router.post("/invalidate")
def invalidate(request: wire.InvalidateRequest, context: Shared) -> wire.Accepted:
    """Disown a job's or a worker's trials. What they won passes to the best of the rest."""
    try:
        return wire.Accepted(accepted=context.log.invalidate(request.job, request.worker))
    except InputError as error:
        raise RefusalError("job", error) from None


@router.get("", response_model=wire.Trials)
def list_trials(
    context: Shared,
    key: Annotated[wire.Identifier | None, Query()] = None,
    newest: bool = False,
    failed: bool = False,
    limit: PageSize = 100,
    cursor: Cursor = None,
) -> Response:
    """From the oldest, or the newest."""
    trials, following = split_page(
        context.log.trial_page(limit + 1, cursor, newest, failed, key=key), limit
    )
    return AsciiJson({"trials": [trial.to_dict() for trial in trials], "next": following})


def _read(context: Context, model: wire.TrialModel, field: str, new_device: str | None) -> Trial:
    workload = read_workload(model.workload, f"{field}.workload")
    if workload.is_dynamic:
        raise RefusalError(f"{field}.workload", "a trial's sizes must all be known")
    device = (
        new_device
        if model.device == new_device
        else context.device(model.device, f"{field}.device").name
    )
    return replace(model.to_trial(), workload=workload.identity(), device=device)
