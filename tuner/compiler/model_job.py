"""Turns a model into the body of a job for the service, which needs only its workloads."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tuner.compiler.extract import tunable_at
from tuner.compiler.model_inputs import ModelInputs
from tuner.compiler.optimise import ModelLike, optimise
from tuner.compiler.passes.allow_tf32 import check_tf32
from tuner.core.dims import Substitution
from tuner.core.errors import ModelError
from tuner.core.target import ResolvedTarget
from tuner.formats import MAX_LABEL, storable


def model_job(
    model: ModelLike,
    name: str,
    target: ResolvedTarget,
    *,
    sizes: Sequence[int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    fallback: str | None = None,
    weights: str | None = None,
    tf32: bool = False,
) -> dict[str, Any]:
    """Return a body for `POST /v1/jobs`, with no budget. The options are as for `workloads`."""
    check_tf32(tf32, target)
    graph = optimise(model, fallback, weights=weights, tf32=tf32)
    model_inputs = ModelInputs(graph, sizes, shapes)
    typical = model_inputs.typical()
    counts = [*map(Counter, tunable_at(graph, model_inputs, target, [[each] for each in typical]))]
    if not (uses := sum(counts, Counter[Any]())):
        raise ModelError(f"{name} has nothing that can be tuned")
    # What the fallback computes is an input of the graph too, but not of the model.
    own = graph.fallback.inputs if graph.fallback else model_inputs.names
    inputs = {item.value.name: item.value.shape for item in graph.inputs if item.value.name in own}
    calls = [
        {"shapes": Substitution(each)(inputs), "uses": [count[workload] for workload in uses]}
        for each, count in zip(typical, counts, strict=True)
        if count
    ]
    label = storable(name)[-MAX_LABEL:]
    options = {"fallback": fallback, "weights": weights, "tf32": tf32}
    return {
        "name": label,
        "workloads": [workload.to_dict() for workload in uses],
        "uses": list(uses.values()),
        "target": target.device.name,
        "threads": target.threads if target.device.has_threads else None,
        "cold_cache": "weights",
        "model": {"file": label, "calls": calls, **model_inputs.given, **options},
    }
