"""A plan that is ready to run, as far as that is the same on every device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from tuner.compiler.caches import check_starts
from tuner.compiler.kernels import NodeKernel
from tuner.compiler.nodes import Node, Value
from tuner.compiler.plan import (
    Copy,
    IndexCheck,
    KernelStep,
    Place,
    Plan,
    ReferenceStep,
    StartsCheck,
    Step,
    ValueCheck,
)
from tuner.compiler.scheduler import tuned_as
from tuner.compiler.weights import Weights
from tuner.core.dims import Substitution
from tuner.core.errors import CompileError
from tuner.core.op import Array, Op
from tuner.core.tensor_type import Sizes, TensorType
from tuner.ops.workload import Workload
from tuner.runtime.arguments import check_indices
from tuner.schedule import Schedule

WorkloadOf = Callable[[Node], Workload]
CallType = TypeVar("CallType", bound="Call")


class NodeTime(NamedTuple):
    """What one node took in one call of a model. `source` is as in the model's report.

    A layer's `workload` lacks any epilogue, as its schedule's does. A fallback's piece has none.
    """

    node: str
    workload: Workload | None
    source: str
    schedule: Schedule | None  # of a tunable kernel
    seconds: float


class HostStep(NamedTuple):
    """A step that runs in Python: a function of the arrays that it reads, and then writes."""

    function: Callable[..., None]
    reads: list[Place]
    writes: list[Place]


class Executable(ABC, Generic[CallType]):
    """A plan with its kernels. It serves all the sizes at which those are the chosen ones."""

    def __init__(
        self,
        plan: Plan,
        inputs: Sequence[Value],
        kernels: Mapping[Node, NodeKernel],
        weights: Weights[Any],
    ) -> None:
        self.plan, self.inputs, self.kernels, self.weights = plan, inputs, kernels, weights
        # A decoder has scores of outputs, of two types. Each kind is a place among those.
        firsts = {value.type: value for value in reversed(plan.outputs)}
        self.distinct_outputs = [*firsts.values()]
        self.output_kinds = [[*firsts].index(value.type) for value in plan.outputs]

    @abstractmethod
    def call(self, sizes: Sizes, workload_of: WorkloadOf) -> CallType: ...

    def is_constant(self, place: Place) -> bool:
        return place.memory in self.weights.values


class Call:
    """An executable at one value of each size."""

    def __init__(self, executable: Executable[Any], sizes: Sizes, workload_of: WorkloadOf) -> None:
        self._plan, self._kernels = executable.plan, executable.kernels
        self._at, self._workload_of = Substitution(sizes), workload_of
        types = [*map(self._output_type, executable.distinct_outputs)]
        self.outputs = [types[number] for number in executable.output_kinds]

    def _on_host(self, step: Step) -> HostStep:
        match step:
            case IndexCheck(name, place, node, operand):
                allowed = self._workload_of(node).fields.index_ranges()[operand]
                return HostStep(partial(check_indices, name, allowed=allowed), [place], [])
            case StartsCheck(place, past):
                return HostStep(partial(check_starts, past=self._at(past)), [place], [])
            case ValueCheck(node, places):
                return HostStep(self._workload_of(node).fields.value_check() or _accept, places, [])
            case Copy(source, destination):
                return HostStep(_copy, [source], [destination])
        assert isinstance(step, ReferenceStep)
        workload = self._workload_of(step.node)
        real = map(Place, (place.memory for place in step.outputs), workload.output_types.values())
        return HostStep(partial(_compute, workload.fields, len(step.inputs)), step.inputs, [*real])

    def _output_type(self, value: Value) -> TensorType:
        """Tracing does not follow empty inputs, so an empty result's shape is its workload's."""
        shape = self._at(value.shape)
        if 0 in shape and (node := self._plan.makers.get(value)):
            return [*self._workload_of(node).output_types.values()][node.outputs.index(value)]
        return TensorType(shape, value.dtype)

    def _node_times(self, seconds: Sequence[float]) -> list[NodeTime]:
        """Return each node's time, given the time of each step."""
        by_node: dict[Node, float] = {}
        for step, own in zip(self._plan.steps, seconds, strict=True):
            if isinstance(step, KernelStep | ReferenceStep):
                by_node[step.node] = by_node.get(step.node, 0.0) + own
        return [self._node_time(node, own) for node, own in by_node.items()]

    def _node_time(self, node: Node, seconds: float) -> NodeTime:
        kernel = self._kernels.get(node)
        schedule = kernel.schedule if kernel and kernel.is_tunable else None
        source = schedule.source if schedule else "generated" if kernel else "reference"
        return NodeTime(node.name, tuned_as(self._workload_of(node)), source, schedule, seconds)


def _accept(*inputs: Array) -> None:
    """The check of an op that has none at these sizes."""


def _copy(source: Array, destination: Array) -> None:
    np.copyto(destination, source)


def _compute(op: Op, inputs: int, *arrays: Array) -> None:
    results, outputs = op.expected(*arrays[:inputs]), arrays[inputs:]
    given, wanted = [*map(np.shape, results)], [output.shape for output in outputs]
    if given != wanted:
        problem = f"gives shapes {given}, and its shape function {wanted}"
        raise CompileError(f"the reference of {op.name} {problem}")
    for output, result in zip(outputs, results, strict=True):
        output[...] = result
