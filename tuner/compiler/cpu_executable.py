"""Runs a plan on this machine's CPU."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tuner.compiler.executable import Call, Executable, NodeTime, WorkloadOf
from tuner.compiler.kernels import NodeKernel
from tuner.compiler.nodes import Node, Value
from tuner.compiler.plan import (
    IndexCheck,
    KernelStep,
    Output,
    Packed,
    Place,
    Plan,
    Step,
    Temporary,
)
from tuner.compiler.weights import CpuWeights
from tuner.core.dims import Dim, Size, Substitution
from tuner.core.op import Array
from tuner.core.tensor_type import Sizes
from tuner.runtime.cpu.clock import STAMP_BYTES, clock_address, empty_stamps, seconds_between
from tuner.runtime.cpu.memory import address_of, aligned_empty
from tuner.runtime.cpu.openmp import MAY_FORK_THREADS
from tuner.runtime.cpu.sequence import run_sequence

# A slot is an offset from a base that each call supplies: these, the inputs, then the outputs.
_ABSOLUTE, _THREADS, _STAMPS, _ARENA, _ARRAYS = range(5)
_SLOT_BYTES = 8

_Action = Callable[[Sequence[Array]], None]  # of a call's arena, inputs and outputs


class _Slot(NamedTuple):
    base: int
    offset: int = 0
    variable: int = 0  # the number of a level or a size that is added; 0 adds nothing


class _SlotList(NamedTuple):
    bases: Array
    offsets: Array
    variables: Array
    in_python: list[tuple[int, Step]]  # each with the number of slots before it


class CpuExecutable(Executable["CpuCall"]):
    """A plan's kernels as one list of slots, so that a run of them is one native call."""

    def __init__(
        self,
        plan: Plan,
        inputs: Sequence[Value],
        kernels: Mapping[Node, NodeKernel],
        weights: CpuWeights,
    ) -> None:
        super().__init__(plan, inputs, kernels, weights)
        self.threads = max((kernel.module.threads for kernel in kernels.values()), default=1)
        outputs = map(Output, range(len(plan.outputs)))
        self._base_of = {memory: n for n, memory in enumerate([*inputs, *outputs], _ARRAYS)}
        self._sizes: dict[Dim, int] = {}  # the numbers of these variables follow the levels'
        self.plain = self._slot_list(with_clocks=False)

    def call(self, sizes: Sizes, workload_of: WorkloadOf) -> "CpuCall":
        return CpuCall(self, sizes, workload_of)

    @cached_property
    def clocked(self) -> _SlotList:
        return self._slot_list(with_clocks=True)

    def variables(self, at: Substitution) -> Array:
        return np.array([0, *self.plan.arena.offsets(at), *map(at, self._sizes)], np.int64)

    def slot(self, place: Place) -> _Slot:
        memory = place.memory
        if isinstance(memory, Temporary):
            return _Slot(_ARENA, variable=1 + self.plan.arena.level_of[memory])
        if isinstance(memory, Packed):
            packed = self.kernels[memory.node].packed[memory.packer]
            return _Slot(_ABSOLUTE, address_of(packed.array))
        if isinstance(memory, Output) or memory in self._base_of:
            return _Slot(self._base_of[memory])
        return _Slot(_ABSOLUTE, address_of(self.weights.plain(memory)))

    def _slot_list(self, with_clocks: bool) -> _SlotList:
        slots = _clock_slots(0) if with_clocks else []
        in_python: list[tuple[int, Step]] = []
        for number, step in enumerate(self.plan.steps, 1):
            if isinstance(step, KernelStep):
                slots += self._slots(step)
            else:
                in_python.append((len(slots), step))
            if with_clocks:
                slots += _clock_slots(number)
        bases, offsets, variables = np.array(slots, np.int64).reshape(-1, 3).T.copy()
        return _SlotList(bases, offsets, variables, in_python)

    def _slots(self, step: KernelStep) -> list[_Slot]:
        """The entry point, the length of its table, and the table."""
        module = self.kernels[step.node].module
        places = map(step.places.get, module.signature.buffers)
        table = [
            _Slot(_THREADS),
            *(self.slot(place) if place else _Slot(_ABSOLUTE) for place in places),
            *(self._size_slot(step.sizes[name]) for name in module.signature.sizes),
        ]
        address = module.packer_address(step.packer) if step.packer else module.address
        return [_Slot(_ABSOLUTE, address), _Slot(_ABSOLUTE, len(table)), *table]

    def _size_slot(self, size: Size) -> _Slot:
        if isinstance(size, int):
            return _Slot(_ABSOLUTE, size)
        number = self._sizes.setdefault(size, len(self._sizes))
        return _Slot(_ABSOLUTE, variable=1 + len(self.plan.arena.levels) + number)


class CpuCall(Call):
    """Threads may share it, each with its own arena."""

    def __init__(self, executable: CpuExecutable, sizes: Sizes, workload_of: WorkloadOf) -> None:
        super().__init__(executable, sizes, workload_of)
        self.executable, self._variables = executable, executable.variables(self._at)
        self.arena_bytes = int(self._variables[len(executable.plan.arena.levels)])
        self._plain = self._resolve(executable.plain)

    def run(
        self,
        inputs: Sequence[Array],
        arena: Array,
        outputs: Mapping[int, Array],
        times: list[NodeTime] | None = None,
    ) -> list[Array]:
        """Run the plan's steps, and return its outputs.

        `outputs` has the memory for some results. Each node's time is added to `times`.
        """
        results = [
            outputs[number] if number in outputs else aligned_empty(tensor.extents(), tensor.dtype)
            for number, tensor in enumerate(self.outputs)
        ]
        stamps = None if times is None else empty_stamps(len(self.executable.plan.steps) + 1)
        bases, offsets, actions = self._plain if stamps is None else self._clocked
        arrays = [arena, *inputs, *results]
        threads = self.executable.threads if MAY_FORK_THREADS else 1
        clock = 0 if stamps is None else address_of(stamps)
        slots = np.array([0, threads, clock, *map(address_of, arrays)])[bases] + offsets
        start = at = address_of(slots)
        for slots_before, action in actions:
            run_sequence(at, at := start + _SLOT_BYTES * slots_before)
            action(arrays)
        run_sequence(at, start + slots.nbytes)
        if times is not None and stamps is not None:
            times += self._node_times(seconds_between(stamps).tolist())
        return results

    @cached_property
    def _clocked(self) -> tuple[Array, Array, list[tuple[int, _Action]]]:
        return self._resolve(self.executable.clocked)

    def _resolve(self, slots: _SlotList) -> tuple[Array, Array, list[tuple[int, _Action]]]:
        actions = []
        for slots_before, step in slots.in_python:
            if isinstance(step, IndexCheck) and self.executable.is_constant(step.place):
                self._action(step)(())
            else:
                actions.append((slots_before, self._action(step)))
        return slots.bases, slots.offsets + self._variables[slots.variables], actions

    def _action(self, step: Step) -> _Action:
        function, reads, writes = self._on_host(step)
        views = [*map(self._view, reads + writes)]
        return lambda arrays: function(*[view(arrays) for view in views])

    def _view(self, place: Place) -> Callable[[Sequence[Array]], Array]:
        shape, dtype = self._at(place.type.shape), place.type.dtype.numpy
        if isinstance(place.memory, Value) and self.executable.is_constant(place):
            original, constant = self.executable.weights.original, place.memory
            return lambda _: original(constant).reshape(shape)
        base, _, variable = self.executable.slot(place)
        if base == _ARENA:
            offset = int(self._variables[variable])
            return lambda arrays: np.ndarray(shape, dtype, arrays[0], offset)
        return lambda arrays: arrays[base - _ARENA].reshape(shape)


def _clock_slots(stamp: int) -> list[_Slot]:
    table = [_Slot(_ABSOLUTE, 1), _Slot(_STAMPS, STAMP_BYTES * stamp)]
    return [_Slot(_ABSOLUTE, clock_address()), _Slot(_ABSOLUTE, len(table)), *table]
