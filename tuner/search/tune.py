"""`tuner.tune`."""

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tuner.core.target import TargetLike
from tuner.core.workload import Workload, WorkloadLike, as_workload
from tuner.logs import LogLike, open_log
from tuner.measure.local import LocalMeasurer
from tuner.runtime.devices import resolve
from tuner.search.budget import Budget, check_seconds
from tuner.search.loop import TuningLoop
from tuner.search.result import Result
from tuner.templates.catalog import Catalog


def tune(
    workload: WorkloadLike | Sequence[WorkloadLike],
    target: TargetLike = "cpu",
    *,
    trials: int | None = None,
    time_limit: float | None = None,
    seed: int = 0,
    db: LogLike = None,
    strategy: str = "xgboost",
    timeout: float | None = None,
    cold_cache: bool = False,
    progress: Callable[[Result], None] | None = None,
) -> Any:
    """Search for the fastest kernel, and log every trial.

    Returns a `Result`; or a list of them, in order, for a list of workloads. A workload with a
    run-time size stands for the list of its typical sizes.

    `trials` is for each workload and `time_limit`, in seconds, for the whole call; with neither,
    each workload gets 200 trials. `timeout` is the seconds that one candidate may take. With
    `cold_cache`, the caches (a GPU's L2) are emptied before each timed call.
    `progress` is called with a workload's result whenever that changes.
    """
    budget = Budget.starting_now(trials, time_limit)
    if timeout is not None:
        check_seconds("timeout", timeout)
    is_list = isinstance(workload, Iterable) and not isinstance(workload, Mapping | str)
    items: Any = workload if is_list else [workload]
    given = [as_workload(item) for item in items]
    workloads = [typical for item in given for typical in item.typical()]
    report = progress or (lambda result: None)

    with open_log(db) as log, LocalMeasurer(uuid.uuid4().hex, timeout, cold_cache) as measurer:
        resolved = resolve(target, log)
        loops: dict[Workload, TuningLoop] = {}
        for distinct in dict.fromkeys(workloads):
            catalog = Catalog(distinct, resolved)
            measurer.check(catalog)
            loops[distinct] = TuningLoop(catalog, measurer, log, report, strategy, seed)
        log.add_device(resolved.device)
        for loop in loops.values():
            report(loop.result)
        for done, loop in enumerate(loops.values()):
            loop.run(budget.share(len(loops) - done))

    results = [loops[item].result for item in workloads]
    return results if is_list or given[0].is_dynamic else results[0]
