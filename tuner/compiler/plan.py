"""The one lowering of a graph: to steps, and to a place in memory for each tensor.

A plan is plain data, with symbolic sizes. It holds for all those at which the same nodes compute,
with the same kernels. `executable` runs it, and `export` writes it as a library.
"""

import math
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from tuner.codegen.buffer import Buffer
from tuner.codegen.signature import PackerSignature, Signature
from tuner.compiler.graph import Graph
from tuner.compiler.nodes import Node, Value
from tuner.compiler.passes.plan_memory import Arena, Lifetime, stack_memory
from tuner.core.dims import Dim, Size, Substitution
from tuner.core.tensor_type import Sizes, TensorType, solve_sizes
from tuner.ops.workload import Workload


class Output(NamedTuple):
    """The memory of one of the graph's results, which the caller gets."""

    number: int


class Packed(NamedTuple):
    """The memory of a constant, in the form that a node's kernel reads."""

    node: Node
    packer: PackerSignature


class Temporary(NamedTuple):
    """Memory in the arena: an intermediate tensor's, or what one kernel works in."""

    owner: Hashable


Memory = Value | Output | Packed | Temporary
"""A `Value` stands for the memory of an input or a constant."""


class Place(NamedTuple):
    memory: Memory
    type: TensorType


class KernelStep(NamedTuple):
    """Run a node's kernel, or one of its packers."""

    node: Node
    packer: PackerSignature | None
    places: Mapping[Buffer, Place]
    sizes: Mapping[str, Size]


class ReferenceStep(NamedTuple):
    """Compute a node that has no kernel, in NumPy."""

    node: Node
    inputs: list[Place]
    outputs: list[Place]


class IndexCheck(NamedTuple):
    """Stop, unless each element of a tensor is an index that a node allows as this `operand`."""

    name: str
    place: Place
    node: Node
    operand: str


class StartsCheck(NamedTuple):
    """Stop, if an append in place would start within the `past` positions that a caller holds."""

    place: Place
    past: Size


class ValueCheck(NamedTuple):
    """Call an op's `value_check` on a node's inputs."""

    node: Node
    inputs: list[Place]


class Copy(NamedTuple):
    source: Place
    destination: Place


Step = KernelStep | ReferenceStep | IndexCheck | StartsCheck | ValueCheck | Copy


@dataclass
class Plan:
    """`packing` runs once, on the constants, and `steps` on each call."""

    outputs: list[Value]
    makers: Mapping[Value, Node]
    packing: list[KernelStep]
    steps: list[Step]
    arena: Arena[Temporary]


def make_plan(
    graph: Graph,
    sizes: Sizes,
    workloads: Mapping[Node, Workload],
    kernels: Mapping[Node, Signature],
    constants: Collection[Value],
) -> Plan:
    """Lower a graph to a plan.

    `workloads` are the nodes' at these sizes, in order. A node with no kernel runs in NumPy.
    """
    lowering = _Lowering(graph, sizes, workloads, constants)
    for node, workload in workloads.items():
        if not (workload.fields.is_view or workload.is_empty):
            lowering.add(node, workload, kernels.get(node))
    return lowering.finish()


def kernel_sizes(kernel: Signature, workload: Workload) -> Sizes:
    """The run-time sizes with which a kernel computes a workload. `ArrayError` if none do."""
    buffers = [*kernel.inputs.values(), *kernel.outputs.values()]
    tensors = [*workload.input_types.values(), *workload.output_types.values()]
    return solve_sizes(
        {buffer.name: buffer.type.shape for buffer in buffers},
        {buffer.name: tensor.extents() for buffer, tensor in zip(buffers, tensors, strict=True)},
    )


def bytes_of(tensor: TensorType) -> Size:
    return math.prod(tensor.shape, start=tensor.dtype.itemsize)


class _Lowering:
    def __init__(
        self,
        graph: Graph,
        sizes: Sizes,
        workloads: Mapping[Node, Workload],
        constants: Collection[Value],
    ) -> None:
        self._outputs, self._constants, self._at = graph.outputs, constants, Substitution(sizes)
        self._makers = {value: node for node in workloads for value in node.outputs}
        self._packing, self._steps = list[KernelStep](), list[Step]()
        self._checked: set[Hashable] = set()
        self._lifetimes: dict[Temporary, Lifetime] = {}
        self._bytes: dict[Temporary, Size] = {}
        self._bytes_of = cache(bytes_of)  # a model's layers repeat
        self._viewed: dict[Value, Value] = {}  # a view lies in the memory of what it views
        self._memory: dict[Value, Memory] = {}
        for node, workload in workloads.items():
            if workload.fields.is_view:
                self._viewed[node.output] = self._root(node.inputs[0])
            else:
                self._memory.update((value, Temporary(value)) for value in node.outputs)
        # A result is computed in the caller's memory, unless an earlier one has the same.
        for number, root in enumerate(map(self._root, graph.outputs)):
            if isinstance(self._memory.get(root), Temporary):
                self._memory[root] = Output(number)

    def add(self, node: Node, workload: Workload, kernel: Signature | None) -> None:
        inputs, outputs = ([*map(self._place, side)] for side in (node.inputs, node.outputs))
        self._add_checks(node, workload, inputs)
        if kernel is None:
            self._append(ReferenceStep(node, inputs, outputs), inputs + outputs)
            return
        if workload.fields.value_check():
            self._append(ValueCheck(node, inputs), inputs)
        tensors = [*kernel.inputs.values(), *kernel.outputs.values()]
        places = dict(zip(tensors, inputs + outputs, strict=True))
        sizes = {
            own.name: size
            for buffer, place in places.items()
            for own, size in zip(buffer.type.shape, place.type.shape, strict=True)
            if isinstance(own, Dim) and own.name
        }
        for buffer in kernel.scratch:
            tensor = TensorType(Substitution(sizes)(buffer.type.shape), buffer.type.dtype)
            places[buffer] = Place(Temporary((node, buffer)), tensor)
        for packer in kernel.packers:
            is_constant = node.inputs[tensors.index(packer.source)] in self._constants
            memory = Packed(node, packer) if is_constant else Temporary((node, packer))
            places[packer.packed] = Place(memory, packer.packed.type)
            pair = {packer.source: places.pop(packer.source), packer.packed: places[packer.packed]}
            if is_constant:
                self._packing.append(KernelStep(node, packer, pair, sizes))
            else:
                self._append(KernelStep(node, packer, pair, sizes), pair.values())
        self._append(KernelStep(node, None, places, sizes), places.values())

    def finish(self) -> Plan:
        for number, place in enumerate(map(self._place, self._outputs)):
            if place.memory != Output(number) and self._bytes_of(place.type) != 0:
                self._append(Copy(place, Place(Output(number), place.type)), [place])
        arena = stack_memory(self._lifetimes, self._bytes)
        return Plan(self._outputs, self._makers, self._packing, self._steps, arena)

    def _add_checks(self, node: Node, workload: Workload, inputs: list[Place]) -> None:
        """Add checks of a node's indices, each once though every layer of a decoder asks for it."""
        ranges, types = workload.fields.index_ranges(), tuple(place.type for place in inputs)
        for name, value, place in zip(workload.input_types, node.inputs, inputs, strict=True):
            key = workload, name, place, types, node.output.type
            if name not in ranges or key in self._checked:
                continue
            self._checked.add(key)
            self._append(IndexCheck(value.name, place, node, name), [place])
            if node.op == "tuner.append" and node.attributes.get("in_place"):
                self._append(StartsCheck(place, node.inputs[0].shape[0]), [place])

    def _append(self, step: Step, places: Collection[Place]) -> None:
        now = len(self._steps)
        self._steps.append(step)
        for memory, tensor in places:
            if isinstance(memory, Temporary):
                size = self._bytes.setdefault(memory, self._bytes_of(tensor))
                first = self._lifetimes[memory].first if memory in self._lifetimes else now
                self._lifetimes[memory] = Lifetime(self._at(size), first, now)

    def _place(self, value: Value) -> Place:
        root = self._root(value)
        return Place(self._memory.get(root, root), value.type)

    def _root(self, value: Value) -> Value:
        return self._viewed.get(value, value)
