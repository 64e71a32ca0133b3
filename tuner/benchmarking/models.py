"""Benchmarks a whole model, and each node inside it."""

import os
import statistics
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tuner.benchmarking.outputs import differences
from tuner.benchmarking.peers.common import Arrays, OnnxModel
from tuner.benchmarking.peers.lineup import PEERS, Lineup
from tuner.benchmarking.race import Runner, race, time_calls, wait_for_quiet
from tuner.benchmarking.result import LOW_PRECISION_TOLERANCE, TOLERANCE, Benchmark, NodeResult
from tuner.benchmarking.roofs import Roof, Roofs
from tuner.compiler.examples import example_inputs
from tuner.compiler.executable import NodeTime
from tuner.compiler.graph import Graph
from tuner.compiler.keep_tuned import tuned_form
from tuner.compiler.model import Model, build_model, build_untuned
from tuner.compiler.model_inputs import ModelInputs, read_input
from tuner.compiler.nodes import Input
from tuner.compiler.optimise import ModelLike, optimise
from tuner.compiler.passes.rewriting import FORMATTED
from tuner.compiler.scheduler import Scheduler
from tuner.core.dtypes import FLOAT32
from tuner.core.errors import InputError
from tuner.core.tensor_type import solve_sizes
from tuner.measure.in_process import timing_here
from tuner.ops.low_precision import HALVES
from tuner.runtime.arguments import name_inputs

_TURN_SECONDS, _MOST_SECONDS = 0.1, 20.0
_KEPT_PROFILES = 1000


def bench_model(
    model: ModelLike,
    scheduler: Scheduler,
    lineup: Lineup,
    sizes: Sequence[int] | None,
    shapes: Mapping[str, Sequence[int]] | None,
    inputs: Mapping[str, Any] | None,
    fallback: str | None,
    weights: str | None,
) -> list[Benchmark]:
    """Return a result for each of the `sizes`; without any, for the first typical size."""
    read = partial(optimise, model, fallback, weights=weights)
    graph, target = read(), scheduler.target
    if inputs is not None:
        if sizes or shapes:
            raise InputError("the inputs have their own shapes, so they cannot go with others")
        feeds = [_read(graph, inputs)]
        shapes = None if scheduler.lock else {n: array.shape for n, array in feeds[0].items()}
    graph = tuned_form(graph, partial(read, as_released=True), scheduler, sizes, shapes)
    model_inputs = ModelInputs(graph, *scheduler.typical(sizes, shapes))
    expected = {item.value.name: item.value.shape for item in _own_inputs(graph)}
    if inputs is None:
        model_inputs.require_shapes("a benchmark")
        examples = example_inputs(graph, model_inputs)[: None if sizes else 1]
        feeds = [{name: example[name] for name in expected} for example in examples]
    tolerance = LOW_PRECISION_TOLERANCE if _rounds(graph) else TOLERANCE
    builds = {
        "tuned": build_model(graph.copy(), scheduler, **model_inputs.given),
        "untuned": build_untuned(graph, target, model_inputs),
    }
    if weights:
        original = optimise(model, fallback)
        typical = ModelInputs(original, **model_inputs.given)
        builds["original"] = build_untuned(original, target, typical)
    results = []
    for feed in feeds:
        run_time_sizes = solve_sizes(expected, {name: array.shape for name, array in feed.items()})
        peers, skipped = lineup.for_model(_onnx_form(model), feed, run_time_sizes, target.threads)
        result = _race(_name_of(model), builds, feed, peers, skipped)
        results.append(replace(result, tolerance=tolerance))
    return results


def _rounds(graph: Graph) -> bool:
    """Whether it has tensors of few bits, where one step's difference grows from layer to layer."""
    return any(
        node.op in ("tuner.quantize", "tuner.fake_quantize")
        or node.output.dtype.name in HALVES
        or (node.op in FORMATTED and node.inputs[1].dtype != FLOAT32)
        for node in graph.nodes
    )


class _Profiler:
    """Takes its turns in a race, so that the nodes are timed under the same conditions."""

    def __init__(self, model: Model, feed: Arrays) -> None:
        self._profiles: deque[list[NodeTime]] = deque(maxlen=_KEPT_PROFILES)
        self.runner = Runner("profile", lambda: self._profiles.append(model.profile(**feed)))

    def medians(self) -> list[NodeTime]:
        return [
            times[0]._replace(seconds=statistics.median(time.seconds for time in times))
            for times in zip(*self._profiles, strict=True)
        ]


def _race(
    name: str,
    builds: Mapping[str, Model],
    feed: Arrays,
    peers: Sequence[Runner],
    skipped: dict[str, str],
) -> Benchmark:
    target = builds["tuned"].target
    runners = [Runner(side, partial(builds[side], *feed.values()), list) for side in builds]
    runners += peers
    differing = differences(runners[0], runners[1:])
    profilers = [_Profiler(builds[side], feed) for side in ("tuned", "untuned")]
    with timing_here(target):
        seconds = race(
            [*runners, *(profiler.runner for profiler in profilers)],
            partial(time_calls, target.threads),
            turn_seconds=_TURN_SECONDS,
            most_seconds=_MOST_SECONDS,
        )
        wait_for_quiet()
        nodes = _nodes(profilers[0].medians(), profilers[1].medians(), Roofs(target))
    return Benchmark(
        name=name,
        target=target,
        shapes={name: array.shape for name, array in feed.items()},
        tuned=seconds["tuned"],
        untuned=seconds["untuned"],
        original=seconds.get("original"),
        peers={name: seconds[name] for name in seconds if name in PEERS},
        skipped=skipped,
        differences=differing,
        nodes=nodes,
    )


def _nodes(tuned: list[NodeTime], untuned: Iterable[NodeTime], roofs: Roofs) -> list[NodeResult]:
    before = {(time.node, time.workload): time.seconds for time in untuned}
    total, nodes = sum(time.seconds for time in tuned), []
    for time in tuned:
        roof = roofs.of(time.workload) if time.workload else Roof(0.0, "memory")
        nodes.append(
            NodeResult(
                node=time.node,
                workload=time.workload,
                source=time.source,
                seconds=time.seconds,
                share=time.seconds / total,
                untuned=before.get((time.node, time.workload)),
                limit=roof.kind,
                limit_seconds=roof.seconds,
            )
        )
    return nodes


def _read(graph: Graph, inputs: Mapping[str, Any]) -> Arrays:
    if not isinstance(inputs, Mapping):
        raise InputError(f"inputs must map names to arrays, and not be a {type(inputs).__name__}")
    items = {item.value.name: item for item in _own_inputs(graph)}
    given = name_inputs([*items], (), inputs)
    return {name: np.asarray(read_input(items[name], given[name]), order="C") for name in items}


def _own_inputs(graph: Graph) -> list[Input]:
    """Return the model's own inputs, without those that a fallback computes."""
    return [i for i in graph.inputs if not graph.fallback or i.value.name in graph.fallback.inputs]


def _onnx_form(model: Any) -> OnnxModel | None:
    if isinstance(model, Graph):
        return None
    return str(model) if isinstance(model, str | os.PathLike) else bytes(model.SerializeToString())


def _name_of(model: ModelLike) -> str:
    return str(model) if isinstance(model, str | os.PathLike) else "the model"
