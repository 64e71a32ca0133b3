"""`tuner.tune`, for workloads and for whole models."""

import os
import uuid
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from tuner.compiler.optimise import is_model, optimise
from tuner.compiler.passes.allow_tf32 import check_tf32
from tuner.compiler.tune_model import tune_model
from tuner.core.errors import InputError
from tuner.core.target import TargetLike
from tuner.core.trial import Cold
from tuner.files.workload_list import read_workloads
from tuner.logs import LogLike, open_log
from tuner.measure.local import LocalMeasurer
from tuner.ops.workload import as_workload
from tuner.runtime.devices import resolve
from tuner.search.budget import Budget, check_seconds
from tuner.search.loop import Options
from tuner.search.tune import Progress, tune_workloads


def tune(
    workload: Any,
    target: TargetLike = "cpu",
    *,
    trials: int | None = None,
    time_limit: float | None = None,
    seed: int = Options.seed,
    db: LogLike = None,
    strategy: str = Options.strategy,
    timeout: float | None = None,
    cold_cache: Cold | None = None,
    remeasure: bool = Options.remeasure,
    progress: Progress | None = None,
    sizes: Sequence[int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    fallback: str | None = None,
    weights: str | None = None,
    tf32: bool = False,
) -> Any:
    """Search for the fastest kernel, and log every trial.

    Returns a `Result`; or a list of them, in order, for a list of workloads or a file of them.
    A workload with a run-time size stands for the list of its typical sizes. A `Graph` or an ONNX
    model stands for its `tuner.workloads` at `sizes` and `shapes`, and gives one result for each
    distinct one. It ends with a last round inside the model, and the list is a `ModelResults`,
    whose `untuned` and `tuned` are the whole model's seconds a call. With a `fallback`, as for
    `compile`, they leave out what runs there. `weights` and `tf32` are as for `compile` too.

    `trials` is for each workload and `time_limit`, in seconds, for the whole call; with neither,
    each workload gets 200 trials. Time goes where latency times uses can still fall most, and a
    workload has as many uses as it is listed. `timeout` is the seconds that one candidate may take.
    With `cold_cache`, the caches (a GPU's L2) are emptied before each timed call; with
    `cold_cache="weights"`, a model's default, only the weights are out of them. With `remeasure`,
    the log's times for these workloads are doubted, and its fastest configs are timed again.
    `progress` is called with a workload's result whenever that changes.
    """
    budget, is_whole = Budget.starting_now(trials, time_limit), is_model(workload)
    if not is_whole and fallback:
        raise InputError("a fallback is for a model")
    if not is_whole and weights:
        raise InputError("weights is for a model; a workload has its own `weight_dtype`")
    if not is_whole and tf32:
        raise InputError("tf32 is for a model; a workload has its own field `tf32`")
    if not is_whole and (sizes or shapes):
        raise InputError("sizes and shapes are for a model; a workload has its own `sizes`")
    if tf32:
        with open_log(db) as log:
            check_tf32(tf32, resolve(target, log))
    if timeout is not None:
        check_seconds("timeout", timeout)
    if cold_cache not in (None, False, True, "weights"):
        raise InputError(f'cold_cache must be True, False or "weights", not {cold_cache!r}')
    if cold_cache is None:
        cold_cache = "weights" if is_whole else False
    measurer = LocalMeasurer(uuid.uuid4().hex, timeout, cold_cache)
    options = Options(strategy, seed, remeasure)
    if is_whole:
        read = partial(optimise, workload, fallback, weights=weights, tf32=tf32)
        return tune_model(read, target, db, budget, measurer, options, progress, sizes, shapes)
    if isinstance(workload, str | os.PathLike):
        workload = read_workloads(workload)
    is_list = isinstance(workload, Iterable) and not isinstance(workload, Mapping)
    given = [as_workload(item) for item in (workload if is_list else [workload])]
    listed = [typical for item in given for typical in item.typical()]
    results = tune_workloads(listed, target, db, budget, measurer, options, progress)
    return (
        [results[item] for item in listed] if is_list or given[0].is_dynamic else results[listed[0]]
    )
