"""A plan as a library has it: its arguments, and the address of each tensor among them."""

import math
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from tuner.codegen.builder import Builder
from tuner.codegen.program import Packer, Program
from tuner.codegen.signature import Signature
from tuner.compiler.export.names import Names
from tuner.compiler.export.sizes import ADVICE
from tuner.compiler.extract import needs_kernel
from tuner.compiler.graph import Graph
from tuner.compiler.inference import workload_of, workloads_at
from tuner.compiler.kernels import kernel_types
from tuner.compiler.nodes import Node, Value
from tuner.compiler.plan import (
    Copy,
    IndexCheck,
    KernelStep,
    Memory,
    Output,
    Packed,
    Place,
    Step,
    ValueCheck,
    make_plan,
)
from tuner.compiler.report import Entry, entries
from tuner.compiler.scheduler import Scheduler
from tuner.core.dims import Size, Substitution, is_known, names_in
from tuner.core.dtypes import FLOAT32, INT64
from tuner.core.errors import ModelError
from tuner.core.tensor_type import Sizes, TensorType
from tuner.ops.registry import find_op
from tuner.ops.workload import Workload
from tuner.runtime.cpu.memory import ALIGNMENT
from tuner.templates.sizes import round_up

PACKED, WORKSPACE, WEIGHTS = "packed", "workspace", "weights"


_SIZES = "tuner.sizes"
_LARGE = 240  # a size at which nothing that depends on it is a view, or empty


class Address(NamedTuple):
    """An offset in bytes into an argument. With run-time sizes, the workspace has a `level`."""

    argument: str
    offset: int = 0
    level: int | None = None


class Argument(NamedTuple):
    name: str  # by its place, such as input0
    label: str  # the model's own
    type: TensorType
    parameter: str  # the label, as a C name


class Source(NamedTuple):
    """What a library is made of. `typical` has a value for each run-time size."""

    graph: Graph
    typical: Sizes
    conditions: list[Size]  # that those sizes must meet
    bound: frozenset[Value]  # the inputs that are constants
    name: str


class Assembly:
    """The two functions of a library: `pack`, which takes the `constants`, and `run`.

    The constants are the graph's inputs that are `bound`, then its `weights` in one piece.
    """

    def __init__(self, source: Source, scheduler: Scheduler) -> None:
        graph, typical, self.conditions, bound, _ = source
        self.inputs, self.outputs, self.constants, self.sizes = (list[Argument]() for _ in range(4))
        self.weights: dict[Value, int] = {}  # each one's offset in their file
        self.kernels: dict[str, Program] = {}
        self.kernel_of: dict[Node, str] = {}
        self.report: list[Entry] = []
        self.packed_bytes = self.weight_bytes = 0
        self._names = Names()

        workloads = _general_workloads(graph, typical)
        self._write_kernels(workloads, scheduler)
        signatures = {name: Signature.of(program) for name, program in self.kernels.items()}
        kernels = {node: signatures[name] for node, name in self.kernel_of.items()}
        values = [*(value for node in workloads for value in node.inputs), *graph.outputs]
        constants = bound.union(value for value in values if value.data is not None)
        plan = make_plan(graph, typical, workloads, kernels, constants)
        self.arena = plan.arena
        self.shapes = [*dict.fromkeys(v.shape for v in values if not is_known(v.shape))]
        self.nonempty = [*dict.fromkeys(filter(None, map(_counts, self.kernel_of)))]

        offsets = plan.arena.offsets(Substitution(typical))
        self.workspace_bytes = offsets[-1]  # at the typical sizes
        self._addresses: dict[Memory, Address] = {
            memory: Address(WORKSPACE, offsets[level], level if typical else None)
            for memory, level in plan.arena.level_of.items()
        }
        self._originals: dict[Value, Address] = {}
        self._packings: dict[tuple[Value, str], Address] = {}  # which tied layers share
        self._declare_arguments(graph, bound)
        # Only Python can run a check of values, and a kernel is safe without it.
        run = [step for step in plan.steps if not isinstance(step, ValueCheck)]
        self.steps: dict[str, list[Step]] = {"pack": [*plan.packing], "run": [*run]}
        for place in (place for step in plan.steps for place in _places(step)):
            if place.memory not in self._addresses:
                self._keep_packed(place)
        if self.weights:
            whole = TensorType([self.weight_bytes // FLOAT32.itemsize])
            self.constants.append(Argument(WEIGHTS, WEIGHTS, whole, WEIGHTS))

    def packer_of(self, step: KernelStep) -> Packer | None:
        packers = self.kernels[self.kernel_of[step.node]].packers
        return next((p for p in packers if step.packer and p.source is step.packer.source), None)

    def address(self, place: Place) -> Address:
        return self._addresses[place.memory]

    def source(self, function: str, place: Place) -> Address:
        """Return the address that a step of `pack` or `run` reads.

        `pack` reads constants as they were given.
        """
        if function == "pack" and isinstance(place.memory, Value):
            return self._originals[place.memory]
        return self.address(place)

    def _declare_arguments(self, graph: Graph, bound: frozenset[Value]) -> None:
        inputs = [item.value for item in graph.inputs]
        for value in inputs:
            if value in bound:
                self._originals[value] = self._declare(self.constants, "constant", value)
            else:
                self._addresses[value] = self._declare(self.inputs, "input", value)
        for number, value in enumerate(graph.outputs):
            label = graph.output_names[number] if graph.output_names else value.name
            self._addresses[Output(number)] = self._declare(self.outputs, "output", value, label)
        extents = (extent for value in inputs for extent in value.shape)
        for name in dict.fromkeys(name for extent in extents for name in sorted(names_in(extent))):
            self._declare(self.sizes, "size", Value(name, TensorType((), INT64)))

    def _declare(self, side: list[Argument], stem: str, value: Value, label: str = "") -> Address:
        name, label = f"{stem}{len(side)}", label or value.name
        side.append(Argument(name, label, value.type, self._names.add(label, name)))
        return Address(name)

    def _write_kernels(self, workloads: Mapping[Node, Workload], scheduler: Scheduler) -> None:
        computing = {
            node: workload
            for node, workload in workloads.items()
            if not (workload.fields.is_view or workload.is_empty or node.op == _SIZES)
        }
        choices = scheduler.choose_for_nodes(filter(needs_kernel, computing.values()))
        if lacking := [str(node) for node in computing if computing[node] not in choices]:
            problem = "a library needs a generated kernel for each node"
            raise ModelError(f"{problem}: {', '.join(lacking)}")
        names: dict[Hashable, str] = {}
        for node, workload in computing.items():
            catalog, schedule = choices[workload]
            inputs, outputs, is_general = kernel_types(node, catalog, schedule)
            if not is_general:
                sizes = " and ".join(sorted(node.size_names))
                raise ModelError(f"the kernel of {node} has {sizes} compiled in; {ADVICE}")
            key = workload, *inputs.values(), *outputs.values()
            name = self.kernel_of[node] = names.setdefault(key, f"kernel{len(names)}")
            if name not in self.kernels:
                self.kernels[name] = catalog.write(Builder(inputs, outputs), schedule.config)
            self.report += entries(node, [schedule] if catalog.space.size > 1 else [], "generated")

    def _keep_packed(self, place: Place) -> None:
        """Reserve the packed memory for a constant, which `pack` either packs or copies there."""
        free = address = Address(PACKED, self.packed_bytes)
        if isinstance(place.memory, Packed):
            node, packer = place.memory
            inputs = [*self.kernels[self.kernel_of[node]].inputs.values()]
            self._add_weight(weight := node.inputs[inputs.index(packer.source)])
            address = self._packings.setdefault((weight, packer.digest), free)
        elif isinstance(place.memory, Value):
            self._add_weight(place.memory)
            self.steps["pack"].append(Copy(place, place))
        self._addresses[place.memory] = address
        if address is free:
            self.packed_bytes += round_up(place.type.nbytes(), ALIGNMENT)

    def _add_weight(self, value: Value) -> None:
        if value not in self._originals:
            offset = self.weights[value] = round_up(self.weight_bytes, value.dtype.itemsize)
            self._originals[value] = Address(WEIGHTS, offset)
            self.weight_bytes = round_up(offset + value.type.nbytes(), FLOAT32.itemsize)


def _general_workloads(graph: Graph, typical: Sizes) -> dict[Node, Workload]:
    """Return each node's workload at typical sizes, or at large ones if it is empty there."""
    workloads = workloads_at(graph.nodes, graph.inputs, typical)
    large = Substitution(dict.fromkeys(typical, _LARGE))
    return {
        node: workload
        if needs_kernel(workload) or node.op == "reshape" or not node.size_names
        else workload_of(node, large)
        for node, workload in workloads.items()
    }


def _counts(node: Node) -> tuple[tuple[Size, ...], Size] | None:
    """The elements of the inputs that a kernel needs some of, and of its outputs together."""
    inputs, outputs = ([math.prod(v.shape) for v in side] for side in (node.inputs, node.outputs))
    needed = tuple(count for count in inputs if not isinstance(count, int))
    return (needed, sum(outputs)) if needed and not find_op(node.op).takes_empty_inputs else None


def _places(step: Step) -> Iterator[Place]:
    if isinstance(step, KernelStep):
        yield from step.places.values()
    elif isinstance(step, IndexCheck):
        yield step.place
    elif isinstance(step, Copy):
        yield step.source
