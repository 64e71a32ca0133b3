"""A compiled model: the thing that users call."""

import os
import threading
from typing import Any

from tuner.compiler.extract import needs_kernel, typical_workloads
from tuner.compiler.graph import Graph
from tuner.compiler.kernels import Kernels, NodeKernel
from tuner.compiler.nodes import Node
from tuner.compiler.passes.infer_shapes import workloads_at
from tuner.compiler.plan import Plan
from tuner.compiler.report import Entry, entries
from tuner.compiler.scheduler import Scheduler
from tuner.compiler.signature import Shapes, Signature
from tuner.core.errors import ArrayError, ModelError
from tuner.core.forks import delaying_forks
from tuner.core.op import Array
from tuner.runtime.cpu.memory import aligned_empty

_MOST_SPECIALISATIONS = 8
_MOST_PLANS = 64


class Model:
    """`model(*inputs)` returns a list of arrays. Threads may call one model at the same time."""

    def __init__(self, graph: Graph, signature: Signature, scheduler: Scheduler) -> None:
        self.target = scheduler.target
        self._graph, self._signature, self._kernels = (
            graph,
            signature,
            Kernels(scheduler, signature.is_static),
        )
        self._building = threading.Lock()
        self._specialised: dict[tuple[Shapes, ...], dict[Node, list[NodeKernel]]] = {}
        self._plans: dict[Shapes, tuple[tuple[Shapes, ...], Plan]] = {}
        self._idle_arenas: list[Array] = []
        self._report = self._build_typical(typical := signature.typical())
        if signature.is_static:
            self._plan(*typical)

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the inputs, in order."""
        return self._signature.names

    @property
    def report(self) -> list[Entry]:
        """What runs each node, and where its schedule came from."""
        return list(self._report)

    def write_lock(self, path: str | os.PathLike[str]) -> None:
        """Pin the schedules in `report`."""
        from tuner.compiler.lock import write_lock

        self._signature.require_shapes("a lock file")
        schedules = (entry.schedule for entry in self._report if entry.schedule)
        write_lock(path, self.target, schedules, **self._signature.given)

    def __call__(self, /, *inputs: Any, **named: Any) -> list[Array]:
        arrays = self._signature.read(inputs, named)
        shapes = tuple(array.shape for array in arrays)
        _, plan = self._plans.get(shapes) or self._plan(shapes)
        try:
            arena = self._idle_arenas.pop()
        except IndexError:
            arena = aligned_empty([0])
        if arena.nbytes < plan.arena_bytes:
            arena = aligned_empty([plan.arena_bytes // arena.itemsize])
        try:
            return plan.run(arrays, arena)
        finally:
            self._idle_arenas.append(arena)

    def __repr__(self) -> str:
        return f"<Model({', '.join(self.inputs)}) for {self.target}>"

    @delaying_forks()
    def _plan(self, shapes: Shapes) -> tuple[tuple[Shapes, ...], Plan]:
        """With the specialisation that it belongs to."""
        inputs = self._signature.bind(shapes)
        try:
            workloads = workloads_at(self._graph.nodes, inputs)
        except ModelError as error:
            raise ArrayError(str(error)) from None
        with self._building:
            if shapes in self._plans:
                return self._plans[shapes]
            try:
                built = self._specialise(typical := self._signature.typical(shapes))
            except ModelError:  # unknown sizes may depend on each other in ways that no name shows
                built = self._specialise(typical := (shapes,))
            chosen, lacking = {}, {}
            for node, workload in workloads.items():
                if needs_kernel(workload):
                    own = built.get(node, [])
                    fits = [(d, n) for n, k in enumerate(own) if (d := k.distance(workload))]
                    if fits:
                        chosen[node] = own[min(fits)[1]]
                    else:
                        lacking[node] = [workload]
            chosen |= {node: own[0] for node, own in self._kernels.build(lacking).items() if own}
            planned = self._plans[shapes] = typical, Plan(self._graph, inputs, workloads, chosen)
            _trim(self._plans, _MOST_PLANS)
            return planned

    def _specialise(self, typical: tuple[Shapes, ...]) -> dict[Node, list[NodeKernel]]:
        if typical not in self._specialised:
            wanted = typical_workloads(self._graph, self._signature, typical)
            self._specialised[typical] = self._kernels.build(wanted)
            _trim(self._specialised, _MOST_SPECIALISATIONS)
            plans = self._plans.items()
            self._plans = {shapes: plan for shapes, plan in plans if plan[0] in self._specialised}
        return self._specialised[typical]

    def _build_typical(self, typical: tuple[Shapes, ...]) -> list[Entry]:
        """The first specialisation, which the report describes."""
        wanted = typical_workloads(self._graph, self._signature, typical)
        is_deferred = not any(wanted.values()) and not self._signature.is_static
        report = []
        built = self._specialised[typical] = self._kernels.build(wanted)
        for node, kernels in built.items():
            otherwise = "generated" if kernels else "reference" if wanted[node] else "view"
            tunable = (kernel.schedule for kernel in kernels if kernel.is_tunable)
            report += entries(node, tunable, "deferred" if is_deferred else otherwise)
        return report


def _trim(cache: dict[Any, Any], most: int) -> None:
    """The oldest go first."""
    while len(cache) > most:
        del cache[next(iter(cache))]
