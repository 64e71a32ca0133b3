"""How a model runs at one set of input shapes: where each tensor lies, and each step's table."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tuner.compiler.graph import Graph
from tuner.compiler.kernels import NodeKernel, shapes_of
from tuner.compiler.nodes import Node, Value
from tuner.compiler.passes.plan_memory import Lifetime, plan_memory
from tuner.core.errors import CompileError
from tuner.core.fields import Dims
from tuner.core.op import Array, Op
from tuner.core.workload import Workload
from tuner.runtime.cpu.memory import address_of, aligned_empty
from tuner.runtime.cpu.openmp import MAY_FORK_THREADS
from tuner.runtime.cpu.sequence import run_sequence

# A slot is an offset from a base that each call supplies: these, the inputs, then the outputs.
_ABSOLUTE, _THREADS, _ARENA, _ARRAYS = range(4)
_FLOAT_BYTES, _SLOT_BYTES = 4, 8


class _Place(NamedTuple):
    base: int
    offset: int
    shape: Dims = ()
    data: Array | None = None  # of a constant


class _Reference(NamedTuple):
    """A node that runs in NumPy, after the native steps that end at the slot `after`."""

    after: int
    op: Op
    inputs: list[_Place]
    outputs: list[_Place]


class Plan:
    """Nothing in it changes once it is made, so threads may share it, each with its own arena."""

    def __init__(
        self,
        graph: Graph,
        inputs: Mapping[Value, Dims],
        workloads: Mapping[Node, Workload],
        kernels: Mapping[Node, NodeKernel],
    ) -> None:
        self._kernels = list(kernels.values())  # it holds their addresses
        self._threads = max((kernel.module.threads for kernel in self._kernels), default=1)
        self._references: list[_Reference] = []
        self._slots: list[tuple[int, int]] = []
        layout = _Layout(graph, inputs, workloads, kernels)
        self.arena_bytes, self._owned = layout.arena_bytes, layout.owned
        self._outputs = [layout.place(value) for value in graph.outputs]
        for node, workload in workloads.items():
            if node in kernels:
                self._add_kernel(node, kernels[node], workload, layout)
            elif not (workload.fields.is_view or workload.is_empty):
                sides = (list(map(layout.place, side)) for side in (node.inputs, node.outputs))
                self._references.append(_Reference(len(self._slots), workload.fields, *sides))
        self._bases, self._offsets = np.array(self._slots, np.int64).reshape(-1, 2).T.copy()
        del self._slots

    def run(self, inputs: Sequence[Array], arena: Array) -> list[Array]:
        arrays = [arena, *inputs, *map(aligned_empty, self._owned)]
        bases = np.array([0, self._threads if MAY_FORK_THREADS else 1, *map(address_of, arrays)])
        slots = bases[self._bases] + self._offsets
        start = at = address_of(slots)
        for step in self._references:
            run_sequence(at, at := start + _SLOT_BYTES * step.after)
            results = step.op.expected(*(_view(place, arrays) for place in step.inputs))
            given, wanted = ([item.shape for item in side] for side in (results, step.outputs))
            if given != wanted:
                problem = f"gives shapes {given}, and its shape function {wanted}"
                raise CompileError(f"the reference of {step.op.name} {problem}")
            for place, result in zip(step.outputs, results, strict=True):
                _view(place, arrays)[...] = result
        run_sequence(at, start + slots.nbytes)

        # An output that is an input, a constant or another output must not share their memory.
        outputs, own = [], set(range(_ARRAYS + len(inputs), _ARENA + len(arrays)))
        for place in self._outputs:
            outputs.append(
                _view(place, arrays) if place.base in own else _view(place, arrays).copy()
            )
            own.discard(place.base)
        return outputs

    def _add_kernel(
        self, node: Node, kernel: NodeKernel, workload: Workload, layout: "_Layout"
    ) -> None:
        module, program = kernel.module, kernel.module.program
        table, sizes = [(_THREADS, 0)], _sizes(kernel, workload)
        values = dict(zip(kernel.tensors, (*node.inputs, *node.outputs), strict=True))
        for buffer in program.buffers:
            if buffer in kernel.constants:
                table.append((_ABSOLUTE, address_of(kernel.constants[buffer])))
            elif buffer not in values:
                table.append((_ARENA, layout.offsets[node, buffer]))
            elif values[buffer].data is None:
                table.append(layout.place(values[buffer])[:2])
            else:  # it has been packed
                table.append((_ABSOLUTE, 0))
        table += [(_ABSOLUTE, sizes[size]) for size in program.sizes]
        packers = (packer for packer in program.packers if packer.packed not in kernel.constants)
        for address in (*map(module.packer_address, packers), module.address):
            self._slots += [(_ABSOLUTE, address), (_ABSOLUTE, len(table)), *table]


class _Layout:
    """A view lies where its source does. An output has an array of its own, and the rest, with
    the kernels' working memory, share the arena."""

    def __init__(
        self,
        graph: Graph,
        inputs: Mapping[Value, Dims],
        workloads: Mapping[Node, Workload],
        kernels: Mapping[Node, NodeKernel],
    ) -> None:
        self._shapes: dict[Value, Any] = dict(inputs)
        self._roots: dict[Value, Value] = {}
        lifetimes: dict[Hashable, Lifetime] = {}
        for step, (node, workload) in enumerate(workloads.items()):
            self._shapes.update(zip(node.outputs, workload.fields.outputs().values(), strict=True))
            if workload.fields.is_view:
                self._roots[node.output] = self._root(node.inputs[0])
                continue
            for root in map(self._root, node.inputs):
                if root in lifetimes:
                    lifetimes[root] = lifetimes[root]._replace(last=step)
            born: dict[Hashable, Sequence[int]] = {v: self._shapes[v] for v in node.outputs}
            if kernel := kernels.get(node):
                sizes = _sizes(kernel, workload)
                for buffer in kernel.module.program.buffers:
                    if buffer.role in ("scratch", "packed") and buffer not in kernel.constants:
                        born[node, buffer] = [sizes.get(extent, extent) for extent in buffer.shape]
            for key, shape in born.items():
                lifetimes[key] = Lifetime(_FLOAT_BYTES * math.prod(shape), step, step)

        owned = [root for root in map(self._root, graph.outputs) if lifetimes.pop(root, None)]
        self.owned: list[Dims] = [self._shapes[root] for root in owned]
        self._bases = {value: base for base, value in enumerate([*inputs, *owned], start=_ARRAYS)}
        self.offsets, self.arena_bytes = plan_memory(lifetimes)

    def place(self, value: Value) -> _Place:
        root, shape = self._root(value), self._shapes.get(value, value.shape)
        if root.data is not None:
            return _Place(_ABSOLUTE, address_of(root.data), shape, root.data)
        if root in self._bases:
            return _Place(self._bases[root], 0, shape)
        return _Place(_ARENA, self.offsets[root], shape)

    def _root(self, value: Value) -> Value:
        return self._roots.get(value, value)


def _sizes(kernel: NodeKernel, workload: Workload) -> dict[Any, Any]:
    """The value of each of a kernel's run-time sizes."""
    return {
        buffer.shape[0]: shape[0]
        for buffer, shape in zip(kernel.tensors, shapes_of(workload), strict=True)
        if buffer.shape and not isinstance(buffer.shape[0], int)
    }


def _view(place: _Place, arrays: Sequence[Array]) -> Array:
    if place.data is not None:
        return place.data.reshape(place.shape)
    if place.base == _ARENA:
        return np.ndarray(place.shape, np.float32, arrays[0], place.offset)
    return arrays[place.base - _ARENA].reshape(place.shape)
