"""A compiled model: the thing that users call."""

import os
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from tuner.compiler.executable import NodeTime
from tuner.compiler.gpu.stage import GpuStage, Outputs
from tuner.compiler.graph import Graph
from tuner.compiler.keep_tuned import fuse_chains, keep_strict
from tuner.compiler.model_inputs import ModelInputs
from tuner.compiler.nodes import Defaults
from tuner.compiler.optimise import optimise
from tuner.compiler.passes.fuse_elementwise import fuse_elementwise
from tuner.compiler.pipeline import AnyStage, Pipeline
from tuner.compiler.report import Entry
from tuner.compiler.scheduler import Scheduler
from tuner.compiler.stage import Stage
from tuner.compiler.weights import PackedWeights
from tuner.core.errors import InputError
from tuner.core.forks import delaying_forks
from tuner.core.op import Array
from tuner.core.target import ResolvedTarget
from tuner.runtime.arguments import name_inputs

_KEPT_VARIANTS = 4
_EMPTY_LOG = "sqlite://"  # in memory


class Model:
    """`model(*inputs)` returns a list of arrays. Threads may call one model at the same time.

    On a GPU the results stay there if any input is there.
    """

    def __init__(
        self,
        graph: Graph,
        model_inputs: ModelInputs,
        scheduler: Scheduler,
        shared: PackedWeights,
        keeps_caches: bool = True,
    ) -> None:
        self.target, self._inputs, fallback = scheduler.target, model_inputs, graph.fallback
        self._names = tuple(fallback.inputs if fallback else model_inputs.names)
        self._outputs = tuple(fallback.outputs if fallback else graph.output_names)
        self._defaults = graph.defaults.names if graph.defaults else frozenset()
        if graph.defaults:
            tf32 = any(node.attributes.get("tf32") for node in graph.nodes)
            build = partial(_build_variant, graph.defaults, tf32, scheduler, model_inputs, shared)
            self._variant = lru_cache(_KEPT_VARIANTS)(build)

        def make_stage(part: Graph) -> AnyStage:
            if self.target.device.kind == "cuda":
                return GpuStage(part, model_inputs, scheduler, shared)
            return Stage(part, model_inputs, scheduler, shared, keeps_caches)

        self._runner = (
            Pipeline(graph, fallback, make_stage, self.target.threads)
            if fallback
            else make_stage(graph)
        )

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the inputs, in order."""
        return self._names

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the outputs, in order, if the model came from a file that has them."""
        return self._outputs

    @property
    def report(self) -> list[Entry]:
        """What runs each node, and where its schedule came from."""
        return list(self._runner.report)

    def write_lock(self, path: str | os.PathLike[str]) -> None:
        """Pin the schedules in `report`."""
        from tuner.compiler.lock import write_lock

        self._inputs.require_shapes("a lock file")
        schedules = (entry.schedule for entry in self.report if entry.schedule)
        write_lock(path, self.target, schedules, **self._inputs.given)

    def __call__(self, /, *inputs: Any, **named: Any) -> list[Array]:
        model, given = self._for_inputs(inputs, named)
        return model._runner.run(given, None)

    def enqueue(
        self, inputs: Sequence[Any] | Mapping[str, Any], out: Outputs = None, stream: Any = None
    ) -> list[Any]:
        """Call a GPU's model in a `stream`, as a kernel is called.

        `out` has a GPU array for each result, or makes a new one from its shape and dtype's name.
        """
        by_place, by_name = ((), inputs) if isinstance(inputs, Mapping) else (inputs, {})
        model, given = self._for_inputs(by_place, by_name)
        if not isinstance(model._runner, GpuStage):
            raise InputError("only a model that runs wholly on a GPU can be enqueued")
        return model._runner.run(given, None, out, stream)

    def profile(self, /, *inputs: Any, **named: Any) -> list[NodeTime]:
        """Call the model once, and return the time that each node took inside that call."""
        times: list[NodeTime] = []
        model, given = self._for_inputs(inputs, named)
        model._runner.run(given, times)
        return times

    def _for_inputs(
        self, inputs: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple["Model", dict[str, Any]]:
        """Return this model, or its variant for overridden defaults, and the inputs by name."""
        if overridden := self._defaults.intersection(named):
            given = name_inputs([*self._names, *sorted(overridden)], inputs, named)
            return self._variant(overridden), given
        return self, name_inputs(self._names, inputs, named)

    def __repr__(self) -> str:
        return f"<Model({', '.join(self.inputs)}) for {self.target}>"


def build_model(
    graph: Graph,
    scheduler: Scheduler,
    sizes: Sequence[int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    shared: PackedWeights | None = None,
    keeps_caches: bool = True,
) -> Model:
    """Build a model from an optimised graph, which it consumes.

    Models that are given the same `shared` share their packed weights.
    """
    model_inputs = ModelInputs(graph, *scheduler.typical(sizes, shapes))
    fuse_chains(graph, model_inputs, scheduler)
    if scheduler.strict and not model_inputs.is_static:
        model_inputs = keep_strict(graph, model_inputs, scheduler)
        model_inputs.require_shapes("a strict build")
    fuse_elementwise(graph)
    return Model(graph, model_inputs, scheduler, shared or PackedWeights(), keeps_caches)


def build_untuned(graph: Graph, target: ResolvedTarget, model_inputs: ModelInputs) -> Model:
    """Build what an empty log gives, from an optimised graph, which is left as it was."""
    return build_model(graph.copy(), Scheduler(target, _EMPTY_LOG), **model_inputs.given)


@delaying_forks()
def _build_variant(
    defaults: Defaults,
    tf32: bool,
    scheduler: Scheduler,
    model_inputs: ModelInputs,
    shared: PackedWeights,
    overridden: frozenset[str],
) -> Model:
    """The model with some of its constants as inputs. They may have been folded or packed."""
    graph = optimise(defaults.read(overridden), tf32=tf32)
    graph.defaults = None
    return build_model(graph, scheduler, **model_inputs.given, shared=shared)
