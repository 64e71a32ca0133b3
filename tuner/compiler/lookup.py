"""`tuner.best`: the schedule for a workload, and the reason for it."""

from functools import partial

from tuner.compiler.nearest import explain_miss
from tuner.core.errors import ConfigError, NoScheduleError
from tuner.core.schedule import Schedule, key_for
from tuner.core.store import Store
from tuner.core.target import TargetLike
from tuner.core.workload import WorkloadLike, as_workload
from tuner.db.log import LogLike, open_log
from tuner.runtime.devices import resolve
from tuner.templates.catalog import Catalog


def best(
    workload: WorkloadLike, target: TargetLike = "cpu", *, db: LogLike = None, strict: bool = False
) -> Schedule:
    """The log's best schedule, else the default. It never measures.

    With `strict`, anything but an exact schedule raises `NoScheduleError`. A workload with a
    run-time size is answered for its first typical size; `workload.typical()` lists them all.
    """
    typical = as_workload(workload).typical()
    with open_log(db) as log:
        resolved = resolve(target, log)
        schedules = [look_up(Catalog(item, resolved), log, strict) for item in typical]
    return schedules[0]


def look_up(catalog: Catalog, log: Store, strict: bool) -> Schedule:
    schedule = _choose(catalog, log)
    if strict and schedule.source != "exact":
        raise NoScheduleError(f"no exact schedule for {catalog.workload}: {schedule.reason}")
    return schedule


def _choose(catalog: Catalog, log: Store) -> Schedule:
    workload, target = catalog.workload, catalog.target
    schedule = partial(Schedule, workload=workload, target=target)
    if workload.is_empty:
        return schedule(
            config=catalog.default, source="exact", reason="there is nothing to compute"
        )
    record = log.record(key_for(workload, target))
    if record is None:
        reason = explain_miss(workload, target, log)
        return schedule(config=catalog.default, source="default", reason=reason)

    origin = f"version {record.template_version} of {record.config['template']}"
    try:
        config = catalog.carry_over(record.config)
    except ConfigError as error:
        reason = f"the config tuned with {origin} no longer applies: {error}"
        return schedule(config=catalog.default, source="default", reason=reason)
    if config != record.config or catalog.version(config) != record.template_version:
        reason = f"trial {record.trial} won with {origin}, which is now {catalog.version(config)}"
        return schedule(config=config, source="transferred", reason=reason, trial=record.trial)
    how = "won the latest final round" if record.settled else "leads a run that has not finished"
    return schedule(
        config=config,
        source="exact",
        reason=f"trial {record.trial} {how}",
        latency=record.latency,
        trial=record.trial,
    )
