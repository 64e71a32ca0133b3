"""`tuner.tune`, for workloads and for whole models."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec

from tuner.compiler.extract import workloads
from tuner.compiler.optimise import is_model
from tuner.search import tune as search

Arguments = ParamSpec("Arguments")


def _taking_models(
    tune: Callable[Concatenate[Any, Arguments], Any],
) -> Callable[Concatenate[Any, Arguments], Any]:
    @wraps(tune)
    def tune_any(workload: Any, /, *arguments: Any, **options: Any) -> Any:
        if not is_model(workload):
            return tune(workload, *arguments, **options)
        target = arguments[0] if arguments else options.get("target", "cpu")
        options.setdefault("cold_cache", "weights")
        results = tune(workloads(workload, target, db=options.get("db")), *arguments, **options)
        return list({result.workload: result for result in results}.values())

    return tune_any


tune = _taking_models(search.tune)
