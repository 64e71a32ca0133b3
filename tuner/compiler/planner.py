"""Makes a model's plans, and finds the one for the sizes that it is called with."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, Generic
from weakref import WeakValueDictionary

from tuner.compiler.executable import CallType, Executable
from tuner.compiler.extract import needs_kernel, typical_workloads
from tuner.compiler.graph import Graph
from tuner.compiler.inference import find_twins, workloads_at
from tuner.compiler.kernels import KernelBuilder, NodeKernel, nearest
from tuner.compiler.model_inputs import ModelInputs
from tuner.compiler.nodes import Node
from tuner.compiler.plan import make_plan
from tuner.compiler.report import Entry, entries
from tuner.compiler.scheduler import Scheduler
from tuner.compiler.weights import Weights
from tuner.core.errors import ArrayError, ModelError
from tuner.core.forks import delaying_forks
from tuner.core.tensor_type import Sizes
from tuner.ops.workload import Workload

_KEPT_WORKLOADS = 4096

NamedSizes = tuple[tuple[str, int], ...]


@dataclass(eq=False)
class Specialisation:
    """Each node's kernels at the typical batches, for one height and width of each image."""

    kernels: dict[Node, list[NodeKernel]]
    # By what runs each distinct node. One lasts as long as a call that was made from it.
    executables: WeakValueDictionary[Hashable, Executable[Any]] = field(
        default_factory=WeakValueDictionary
    )


class Planner(Generic[CallType]):
    """Builds kernels and plans for one graph, which it owns.

    Those for typical sizes come at once.
    """

    def __init__(
        self,
        graph: Graph,
        model_inputs: ModelInputs,
        scheduler: Scheduler,
        weights: Weights[Any],
        make_executable: Callable[..., Executable[CallType]],
    ) -> None:
        self._graph, self._inputs = graph, model_inputs
        self._weights, self._make_executable = weights, make_executable
        self._twins = find_twins(graph.nodes)
        self._distinct = [node for node in graph.nodes if self._twins[node] is node]
        # From token to token, only the few nodes that see a decoder's cache have new sizes.
        self._workloads = lru_cache(_KEPT_WORKLOADS)(partial(_workloads_of, graph))
        self._builder = KernelBuilder(scheduler, self._weights)
        self._building = threading.Lock()
        # One lasts as long as a plan that was made from it.
        self._specialised: WeakValueDictionary[str, Specialisation] = WeakValueDictionary()
        self._for_any_image: dict[Node, list[NodeKernel]] = {}
        # Holding the first keeps it in `_specialised`.
        self._first, self.report = self._build_typical(model_inputs.typical())

    @delaying_forks()
    def plan(self, named: NamedSizes) -> tuple[CallType, Specialisation]:
        """Return the call for these sizes, compiling any kernels that it lacks.

        The specialisation comes with it, to be kept for as long.
        """
        sizes, workloads = dict(named), dict[Node, Workload]()
        try:
            for node in self._distinct:
                own = tuple((name, sizes[name]) for name in node.all_size_names)
                workloads |= self._workloads(node, own)
        except ModelError as error:
            raise ArrayError(str(error)) from None
        with self._building:
            try:
                specialisation = self._specialise(self._inputs.typical(like=sizes))
            except ModelError:  # sizes may depend on each other in ways that no name shows
                specialisation = self._specialise([sizes])
            built = specialisation.kernels
            choices = {n: self._choice(built.get(n, ()), n, w) for n, w in workloads.items()}
            key = tuple(choices.items())
            if (executable := specialisation.executables.get(key)) is None:
                executable = self._executable(sizes, built, choices)
                specialisation.executables[key] = executable
        twins = self._twins
        return executable.call(sizes, lambda node: workloads[twins[node]]), specialisation

    def _choice(self, kernels: Sequence[NodeKernel], node: Node, workload: Workload) -> Hashable:
        """What runs a node: one of its kernels, by number; one for this workload alone; or none."""
        if not needs_kernel(workload):
            return workload.fields.is_view, workload.is_empty
        if (number := nearest(kernels, workload)) is not None:
            return number
        return workload if self._builder.has_template(node, workload) else None

    def _executable(
        self, sizes: Sizes, built: dict[Node, list[NodeKernel]], choices: Mapping[Node, Hashable]
    ) -> Executable[CallType]:
        graph, chosen, lacking = self._graph, {}, {}
        workloads = workloads_at(graph.nodes, graph.inputs, sizes, self._twins)
        for node in workloads:
            if isinstance(choice := choices[self._twins[node]], int):
                chosen[node] = built[node][choice]
            elif isinstance(choice, Workload):
                lacking[node] = [choice]
        for node, kernels in self._builder.build(lacking).items():
            for kernel in kernels:
                chosen[node] = kernel
                if kernel.is_general:
                    built.setdefault(node, []).append(kernel)
        signatures = {node: kernel.module.signature for node, kernel in chosen.items()}
        plan = make_plan(graph, sizes, workloads, signatures, self._weights.values)
        inputs = [item.value for item in graph.inputs]
        return self._make_executable(plan, inputs, chosen, self._weights)

    def _specialise(self, typical: Sequence[Sizes]) -> Specialisation:
        if (found := self._specialised.get(repr(typical))) is None:
            found = self._build(typical, typical_workloads(self._graph, self._inputs, typical))
        return found

    def _build(
        self, typical: Sequence[Sizes], wanted: dict[Node, list[Workload]]
    ) -> Specialisation:
        wanted = {node: each for node, each in wanted.items() if node not in self._for_any_image}
        sides = self._inputs.image_sides
        last_time = frozenset(
            node
            for node in self._graph.nodes
            if wanted.get(node) and not (node.may_unfuse or node.size_names & sides)
        )
        kernels = self._builder.build(wanted, last_time)
        self._for_any_image |= {node: kernels[node] for node in last_time}
        found = self._specialised[repr(typical)] = Specialisation(kernels | self._for_any_image)
        return found

    def _build_typical(self, typical: Sequence[Sizes]) -> tuple[Specialisation, list[Entry]]:
        """The first specialisation, and the report that describes it."""
        wanted = typical_workloads(self._graph, self._inputs, typical)
        is_deferred = not any(wanted.values()) and not self._inputs.is_static
        first, report = self._build(typical, wanted), []
        for node in wanted:
            kernels = first.kernels[node]
            otherwise = "generated" if kernels else "reference" if wanted[node] else "view"
            tunable = (kernel.schedule for kernel in kernels if kernel.is_tunable)
            report += entries(node, tunable, "deferred" if is_deferred else otherwise)
        return first, report


def _workloads_of(graph: Graph, node: Node, sizes: NamedSizes) -> dict[Node, Workload]:
    return workloads_at([node], graph.inputs, dict(sizes))
