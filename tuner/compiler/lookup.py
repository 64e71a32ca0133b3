"""`tuner.best`: the schedule for a workload, and the reason for it."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from tuner.core.errors import ConfigError, LogError, NoScheduleError, ServiceDownError, TunerWarning
from tuner.core.forks import delaying_forks
from tuner.core.target import TargetLike
from tuner.log_protocol import Answer, LogProtocol
from tuner.logs import LogLike, open_log
from tuner.ops.workload import WorkloadLike, as_workload, spell
from tuner.runtime.devices import resolve
from tuner.schedule import Record, Schedule
from tuner.templates.catalog import Catalog
from tuner.templates.transfer import transfer, transfer_if_faster


def best(
    workload: WorkloadLike,
    target: TargetLike = "cpu",
    *,
    db: LogLike = None,
    strict: bool = False,
    record_misses: bool = False,
) -> Schedule:
    """The log's schedule, else a near one's if it is likely to be faster, else the default.

    It never measures. With `strict`, anything but an exact schedule raises `NoScheduleError`; with
    `record_misses`, it is noted in the log for `tuner tune --missed`. A workload with a run-time
    size is answered for its first typical size; `workload.typical()` lists them all.
    """
    typical = as_workload(workload).typical()
    with delaying_forks(), open_log(db) as log:
        resolved = resolve(target, log)
        return look_up([Catalog(item, resolved) for item in typical], log, strict, record_misses)[0]


def look_up(
    catalogs: Sequence[Catalog], log: LogProtocol, strict: bool, record_misses: bool = False
) -> list[Schedule]:
    """One batched look-up, for catalogs of one target."""
    answers = log.find([catalog.workload for catalog in catalogs], catalogs[0].target)
    schedules = []
    for catalog, answer in zip(catalogs, answers, strict=True):
        schedule = choose(catalog, answer)
        if strict and schedule.source != "exact" and answer.record is None:
            schedule = former_schedule(catalog) or schedule
        if warning := answer.warning or _refusal(answer, catalog, schedule):
            warnings.warn(f"{catalog.workload}: {warning}", TunerWarning, stacklevel=3)
        if answer.outage:
            if strict:
                raise ServiceDownError(f"{answer.outage}, and strict accepts no substitute")
            substitute = "the cached schedule" if answer.record else "the default"
            reason = f"{answer.outage}; using {substitute}"
            warnings.warn(f"{reason} for {catalog.workload}", TunerWarning, stacklevel=3)
            schedule = replace(schedule, reason=reason)
        schedules.append(schedule)
    if record_misses and (missed := [s.workload for s in schedules if s.source != "exact"]):
        try:
            log.add_misses(missed, catalogs[0].target)
        except LogError as error:  # a log that cannot be written still answers
            warnings.warn(f"misses are not recorded: {error}", TunerWarning, stacklevel=3)
    insist(schedules if strict else ())
    return schedules


def insist(schedules: Iterable[Schedule]) -> None:
    """Raise unless every one is exact."""
    if missed := [schedule for schedule in schedules if schedule.source != "exact"]:
        others = f", nor for {len(missed) - 1} more" if len(missed) > 1 else ""
        raise NoScheduleError(
            f"no exact schedule for {missed[0].workload}{others}: {missed[0].reason}"
        )


def choose(catalog: Catalog, answer: Answer) -> Schedule:
    """What a log's answer means with the templates that are installed here."""
    record, schedule = (
        answer.record,
        partial(Schedule, workload=catalog.workload, target=catalog.target),
    )
    if catalog.workload.is_empty:
        return schedule(
            config=catalog.default, source="exact", reason="there is nothing to compute"
        )
    if record and catalog.workload.is_users_kernel and not transfer(catalog, [record]):
        # Calls that share a key may differ in what is valid.
        miss = f"the config of trial {record.trial} is not valid here"
        return choose(catalog, replace(answer, record=None, miss=miss))
    if record is None and catalog.space.size == 1:
        return schedule(config=catalog.default, source="exact", reason="there is only one kernel")
    if record is None:
        if transferred := transfer_if_faster(catalog, answer.nearest):
            config, near = transferred
            reason = f"not tuned; adapted from {_describe(near, catalog)}"
            return schedule(
                config=config, source="transferred", reason=reason, trial=near.trial, origin=near
            )
        return schedule(config=catalog.default, source="default", reason=answer.miss)

    origin = f"version {record.template_version} of {record.config['template']}"
    try:
        config = catalog.carry_over(record.config)
    except ConfigError as error:
        reason = f"the config tuned with {origin} no longer applies: {error}"
        return schedule(config=catalog.default, source="default", reason=reason)
    if not catalog.is_exact(record.config, record.template_version):
        reason = f"trial {record.trial} won with {origin}, which is now {catalog.version(config)}"
        if catalog.needs_trial(config):
            return schedule(config=catalog.default, source="default", reason=reason)
        return schedule(
            config=config, source="transferred", reason=reason, trial=record.trial, origin=record
        )
    how = "won the latest final round" if record.settled else "leads a run that has not finished"
    return schedule(
        config=config,
        source="exact",
        reason=f"trial {record.trial} {how}",
        latency=record.latency,
        trial=record.trial,
    )


def former_schedule(catalog: Catalog) -> Schedule | None:
    """What a strict build got while its template had nothing to tune, so that it still passes."""
    if (config := catalog.former_kernel) is None:
        return None
    return Schedule(
        workload=catalog.workload,
        target=catalog.target,
        config=config,
        source="exact",
        reason="not tuned, but there was nothing to tune until its template gained knobs",
    )


def _refusal(answer: Answer, catalog: Catalog, schedule: Schedule) -> str:
    """Why the very template version that a record names cannot take its config, if it cannot."""
    record = answer.record
    if record is None or schedule.source != "default" or catalog.workload.is_users_kernel:
        return ""
    return schedule.reason if catalog.version(record.config) == record.template_version else ""


def _describe(record: Record, catalog: Catalog) -> str:
    """Name a record's workload, and its device and threads where they are not the catalog's."""
    description = spell(record.workload)
    if record.device != catalog.target.device.name:
        description += f" on {record.device}"
    if record.threads != catalog.target.threads:
        description += f" with threads={record.threads}"
    return description
