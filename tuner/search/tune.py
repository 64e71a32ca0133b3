"""Tunes workloads on this machine."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import islice
from typing import Any

from tuner.core.errors import TunerWarning
from tuner.core.target import TargetLike
from tuner.logs import LogLike, open_log
from tuner.measure.local import LocalMeasurer
from tuner.ops.workload import Workload
from tuner.runtime.devices import resolve
from tuner.search.allocation import spend
from tuner.search.budget import Budget
from tuner.search.loop import Options, TuningLoop
from tuner.search.result import Result, untuned
from tuner.search.shared_model import SharedModel
from tuner.templates.catalog import Catalog
from tuner.templates.template import Template

_DEFAULTS_BUILT_AHEAD = 100

Progress = Callable[[Result], None]


def tune_workloads(
    workloads: Sequence[Workload],
    target: TargetLike,
    db: LogLike,
    budget: Budget,
    measurer: LocalMeasurer,
    options: Options,
    progress: Progress | None = None,
    offered: Sequence[type[Template[Any]]] = (),
) -> dict[Workload, Result]:
    """Tune some workloads within one budget, and return each one's result.

    A workload has as many uses as it is listed. All are checked before the log is made.

    Any templates that are `offered` stand in for the registered ones.
    """
    report = progress or (lambda result: None)

    def measuring(catalog: Catalog) -> nullcontext[LocalMeasurer]:
        # Each workload has overtime of its own, so that a short limit still tunes every small one.
        measurer.watchdog.arm(budget.deadline)
        return nullcontext(measurer)

    def warn(problem: str) -> None:
        warnings.warn(problem, TunerWarning, stacklevel=2)

    with open_log(db) as log, measurer:
        measurer.start()
        resolved, model, loops = resolve(target, log), SharedModel(), {}
        for workload, uses in Counter(workloads).items():
            catalog = Catalog(workload, resolved, offered)
            measurer.check(catalog)
            loops[workload] = TuningLoop(catalog, measuring, log, report, options, uses, model)
        log.add_device(resolved.device)
        for loop in loops.values():
            report(loop.result)
        if budget.has_deadline:  # for the helpers to build whenever they have nothing better
            for loop in islice(loops.values(), _DEFAULTS_BUILT_AHEAD):
                if not loop.is_exhausted:
                    measurer.build_ahead(loop.catalog, [loop.catalog.default])
        spend(list(loops.values()), budget, warn)
    if problem := untuned([loop.result.to_dict() for loop in loops.values()]):
        warnings.warn(problem, TunerWarning, stacklevel=3)
    return {workload: loop.result for workload, loop in loops.items()}
