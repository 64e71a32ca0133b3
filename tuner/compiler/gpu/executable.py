"""Runs a plan on a GPU: launch by launch the first time at some sizes, and then as a CUDA graph.

A graph's addresses are fixed. An array that lies at the same one in every call, as a weight does,
is used there. Any other gets a place after the arena, and is copied to or from that. Where
those copies would cost more than the graph saves, there is none.
"""

import warnings
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import accumulate, groupby
from typing import Any

from tuner.compiler.executable import Call, Executable, NodeTime, WorkloadOf
from tuner.compiler.gpu.steps import Action, Steps, in_turn
from tuner.compiler.gpu.weights import GpuWeights
from tuner.compiler.kernels import NodeKernel
from tuner.compiler.nodes import Node, Value
from tuner.compiler.plan import Plan, ReferenceStep
from tuner.core.errors import ArrayError, TunerWarning
from tuner.core.op import Array
from tuner.core.tensor_type import Sizes, TensorType
from tuner.ops.registry import short_name
from tuner.runtime.cuda import streams
from tuner.runtime.cuda.arrays import GpuView
from tuner.runtime.cuda.graphs import CudaGraph
from tuner.runtime.cuda.launches import PreparedLaunch
from tuner.runtime.cuda.scratch import ALIGNMENT, Scratch
from tuner.runtime.cuda.transfers import Transfers
from tuner.templates.sizes import round_up

Operand = GpuView | Array

_BYTES_A_LAUNCH = 1 << 20  # that a GPU copies in about the time that Python takes to launch


class GpuExecutable(Executable["GpuCall"]):
    def __init__(
        self,
        plan: Plan,
        inputs: Sequence[Value],
        kernels: Mapping[Node, NodeKernel],
        weights: GpuWeights,
    ) -> None:
        super().__init__(plan, inputs, kernels, weights)
        self.gpu = weights.gpu
        on_host = {
            short_name(step.node.op)
            for step in plan.steps
            if isinstance(step, ReferenceStep) and not all(map(self.is_constant, step.inputs))
        }
        if on_host:
            problem = f"no GPU kernel computes {', '.join(sorted(on_host))} at these shapes"
            advice = "those nodes of the model run in NumPy, on the host"
            warnings.warn(f"{problem}; {advice}", TunerWarning, stacklevel=2)

    def call(self, sizes: Sizes, workload_of: WorkloadOf) -> "GpuCall":
        return GpuCall(self, sizes, workload_of)


class GpuCall(Call):
    """A plan at given sizes on a GPU. Its caller must hold a lock, and make the context current."""

    def __init__(self, executable: GpuExecutable, sizes: Sizes, workload_of: WorkloadOf) -> None:
        super().__init__(executable, sizes, workload_of)
        self._gpu, self._steps = executable.gpu, Steps(executable, self._at, self._on_host)
        inputs = [TensorType(self._at(value.shape), value.dtype) for value in executable.inputs]
        self._bytes = [tensor.nbytes() for tensor in (*inputs, *self.outputs)]
        self._actions = [action for each in self._steps.actions for action in each]
        self._steady: list[int | None] | None = None  # each array's address, if it has had but one
        self._graphs: dict[int, tuple[list[int], list[Action]]] = {}  # by stream, with addresses

    def run(
        self,
        inputs: Sequence[Operand],
        outputs: Sequence[Operand],
        transfers: Transfers,
        arenas: Scratch,
        times: list[NodeTime] | None,
    ) -> None:
        is_captured = streams.is_capturing(transfers.stream)
        if is_captured and (self._steps.input_checks or self._steps.waits):
            raise ArrayError("a CUDA graph cannot hold a model that checks indices or uses NumPy")
        self._steps.check_inputs(lambda number: transfers.on_host(inputs[number]))
        own = [*map(_usable_address, (*inputs, *outputs))]
        in_a_graph = None if is_captured or times is not None else self._addresses_in_a_graph(own)
        own = in_a_graph or own
        staged = [number for number, address in enumerate(own) if address is None]
        *starts, nbytes = self._layout(staged)

        def enqueue(stream: int, arena: int) -> None:
            offsets = dict(zip(staged, starts, strict=True))
            addresses = [arena + offsets[n] if at is None else at for n, at in enumerate(own)]
            for number in (number for number in staged if number < len(inputs)):
                transfers.copy_to(addresses[number], inputs[number])
            self._steps.place(arena, addresses)
            if times is not None:
                steps = [partial(in_turn, each) for each in self._steps.actions]
                times.extend(self._node_times(streams.time_each(steps, stream)))
            elif in_a_graph:
                in_turn(self._as_graphs(stream, [arena, *addresses]), stream)
            else:
                in_turn(self._actions, stream)
            for number in (number for number in staged if number >= len(inputs)):
                transfers.copy_from(addresses[number], outputs[number - len(inputs)])

        arenas.lend(transfers.stream, max(nbytes, ALIGNMENT), enqueue)

    def _layout(self, staged: Collection[int]) -> list[int]:
        """The offset of each staged array, and then the size of the whole."""
        sizes = self._steps.arena_bytes, *(self._bytes[number] for number in staged)
        return [*accumulate(round_up(size, ALIGNMENT) for size in sizes)]

    def _addresses_in_a_graph(self, own: list[int | None]) -> list[int | None] | None:
        """A call's own, less those that have ever moved. None if it should use no graph."""
        is_first, pairs = self._steady is None, zip(own, self._steady or own, strict=True)
        self._steady = [now if now == before else None for now, before in pairs]
        sides = zip(self._bytes, own, self._steady, strict=True)
        moved = sum(size for size, now, steady in sides if now != steady)
        return None if is_first or moved > _BYTES_A_LAUNCH * len(self._actions) else self._steady

    def _as_graphs(self, stream: int, addresses: list[int]) -> list[Action]:
        """The actions, with a graph for each run of launches."""
        built_for, actions = self._graphs.get(stream, ([], []))
        if built_for != addresses:
            actions = []
            for kind, group in groupby(self._actions, type):
                run: list[Any] = [*group]
                actions += [CudaGraph(self._gpu, run)] if kind is PreparedLaunch else run
            self._graphs[stream] = addresses, actions
        return actions


def _usable_address(array: Operand) -> int | None:
    return array.address if isinstance(array, GpuView) and array.is_usable else None
