"""`tuner.tune`."""

import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from tuner.core.errors import InputError
from tuner.core.target import TargetLike
from tuner.core.trial import Cold
from tuner.core.workload import Workload, WorkloadLike, as_workload
from tuner.logs import LogLike, open_log
from tuner.measure.local import LocalMeasurer
from tuner.runtime.devices import resolve
from tuner.search.allocation import spend
from tuner.search.budget import Budget, check_seconds
from tuner.search.loop import Options, TuningLoop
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
    cold_cache: Cold = False,
    remeasure: bool = False,
    progress: Callable[[Result], None] | None = None,
) -> Any:
    """Search for the fastest kernel, and log every trial.

    Returns a `Result`; or a list of them, in order, for a list of workloads. A workload with a
    run-time size stands for the list of its typical sizes. A `Graph` or an ONNX model stands for
    its `tuner.workloads`, and gives one result for each distinct one.

    `trials` is for each workload and `time_limit`, in seconds, for the whole call; with neither,
    each workload gets 200 trials. Time goes where latency times uses can still fall most, and a
    workload has as many uses as it is listed. `timeout` is the seconds that one candidate may take.
    With `cold_cache`, the caches (a GPU's L2) are emptied before each timed call; with
    `cold_cache="weights"`, a model's default, only the weights are out of them. With `remeasure`,
    the log's times for these workloads are doubted, and its fastest configs are timed again.
    `progress` is called with a workload's result whenever that changes.
    """
    budget = Budget.starting_now(trials, time_limit)
    if timeout is not None:
        check_seconds("timeout", timeout)
    if cold_cache not in (False, True, "weights"):
        raise InputError(f'cold_cache must be True, False or "weights", not {cold_cache!r}')
    is_list = isinstance(workload, Iterable) and not isinstance(workload, Mapping | str)
    items: Any = workload if is_list else [workload]
    given = [as_workload(item) for item in items]
    workloads = [typical for item in given for typical in item.typical()]
    report, options = progress or (lambda result: None), Options(strategy, seed, remeasure)

    with open_log(db) as log, LocalMeasurer(uuid.uuid4().hex, timeout, cold_cache) as measurer:
        resolved = resolve(target, log)
        loops: dict[Workload, TuningLoop] = {}
        for distinct, uses in Counter(workloads).items():
            catalog = Catalog(distinct, resolved)
            measurer.check(catalog)
            loops[distinct] = TuningLoop(
                catalog, lambda _: nullcontext(measurer), log, report, options, uses
            )
        log.add_device(resolved.device)
        for loop in loops.values():
            report(loop.result)
        spend(list(loops.values()), budget)

    results = [loops[item].result for item in workloads]
    return results if is_list or given[0].is_dynamic else results[0]
