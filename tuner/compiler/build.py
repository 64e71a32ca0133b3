"""`tuner.build`: the kernel for a workload."""

from collections.abc import Hashable, Mapping
from typing import Any

from tuner.compiler.lookup import look_up
from tuner.core.errors import InputError
from tuner.core.schedule import Schedule
from tuner.core.space import config_key
from tuner.core.target import TargetLike
from tuner.core.workload import WorkloadLike, as_workload
from tuner.db.log import LogLike, open_log
from tuner.runtime.devices import load, resolve
from tuner.runtime.kernel import Kernel, Variant
from tuner.runtime.module import Module
from tuner.templates.catalog import Catalog


def build(
    workload: WorkloadLike,
    target: TargetLike = "cpu",
    *,
    db: LogLike = None,
    config: Mapping[str, Any] | None = None,
    strict: bool = False,
) -> Kernel:
    """Compile the schedule that `best` gives, or the `config` given.

    With a run-time size, each typical size brings its schedule and a call takes the nearest; a
    `config` is one from the space of the largest.
    """
    workload = as_workload(workload)
    if config is not None and strict:
        raise InputError("strict accepts only the log's schedule, so it cannot go with config")
    sizes = list(zip(workload.sizes or (0,), workload.typical(), strict=True))
    modules: dict[Hashable, Module] = {}
    variants = []
    with open_log(db) as log:
        resolved = resolve(target, log)
        for size, typical in sizes if config is None else sizes[-1:]:
            catalog = Catalog(typical, resolved)
            schedule = look_up(catalog, log, strict) if config is None else forced(catalog, config)
            key = config_key(schedule.config)
            if key not in modules:
                modules[key] = load(catalog.program(schedule.config, workload), resolved)
            variants.append(Variant(size, schedule, modules[key]))
    return Kernel(workload, variants)


def forced(catalog: Catalog, config: Mapping[str, Any]) -> Schedule:
    return Schedule(
        workload=catalog.workload,
        target=catalog.target,
        config=catalog.check(config),
        source="forced",
        reason="the caller gave the config",
    )
