"""A plan's steps at some sizes, as work for a stream."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tuner.compiler.executable import Executable, HostStep
from tuner.compiler.gpu.weights import GpuWeights
from tuner.compiler.nodes import Value
from tuner.compiler.plan import Copy, KernelStep, Output, Packed, Place, Step, Temporary
from tuner.core.dims import Substitution
from tuner.core.op import Array
from tuner.core.tensor_type import TensorType
from tuner.runtime.cuda import streams
from tuner.runtime.cuda.arrays import GpuArray, download
from tuner.runtime.cuda.module import PreparedCall

Action = Callable[[int], None]
"""Does a part of a step in a stream. Most are a `PreparedLaunch`."""

# An address is an offset from a base: these, the inputs, then the outputs.
_ABSOLUTE, _ARENA, _ARRAYS = range(3)


class Steps:
    """The actions that queue a plan's steps in a stream.

    `actions` has those of each step. They run on the memory that was last given to `place`.

    `input_checks` read only what a call is given, and come before all of it.
    """

    def __init__(
        self,
        executable: Executable[Any],
        at: Substitution,
        on_host: Callable[[Step], HostStep],
    ) -> None:
        self._executable, self._at = executable, at
        assert isinstance(executable.weights, GpuWeights)
        self._weights, plan = executable.weights, executable.plan
        arrays = [*executable.inputs, *map(Output, range(len(plan.outputs)))]
        self._base_of = {memory: number for number, memory in enumerate(arrays, _ARRAYS)}
        self._levels = plan.arena.offsets(at)
        self.arena_bytes = self._levels[-1] if self._levels else 0
        self._bases = [0] * (_ARRAYS + len(arrays))
        self._arguments: list[tuple[Any, int, int, int]] = []
        self._made_once: list[GpuArray] = []
        self.input_checks: list[HostStep] = []
        self.waits = False  # whether a step waits for the stream, and then runs on the host
        self.actions = [self._actions(step, on_host) for step in plan.steps]

    def place(self, arena: int, arrays: Sequence[int]) -> None:
        """Give the addresses of the arena, and of the inputs and then the outputs."""
        if self._bases[_ARENA:] == [arena, *arrays]:
            return
        self._bases[_ARENA:] = arena, *arrays
        for arguments, number, base, offset in self._arguments:
            arguments[number] = self._bases[base] + offset

    def check_inputs(self, input_on_host: Callable[[int], Array]) -> None:
        for check in self.input_checks:
            check.function(*(self._given(place, input_on_host) for place in check.reads))

    def _given(self, place: Place, input_on_host: Callable[[int], Array]) -> Array:
        if self._executable.is_constant(place):
            return self._constant(place)
        array = input_on_host(self._base_of[place.memory] - _ARRAYS)
        return array.reshape(self._at(place.type.shape))

    def _actions(self, step: Step, on_host: Callable[[Step], HostStep]) -> Sequence[Action]:
        if isinstance(step, KernelStep):
            return self._launches(step)
        if isinstance(step, Copy):
            return [self._copy(self._slot(step.source), step.destination)]
        host = on_host(step)
        if all(map(self._executable.is_constant, host.reads)):
            return self._once(host)
        if not host.writes and all(isinstance(place.memory, Value) for place in host.reads):
            self.input_checks.append(host)
            return []
        self.waits = True
        return [self._by_way_of_the_host(host)]

    def _launches(self, step: KernelStep) -> Sequence[Action]:
        slots = {buffer: self._slot(place) for buffer, place in step.places.items()}
        module = self._executable.kernels[step.node].module
        sizes = {name: self._at(size) for name, size in step.sizes.items()}
        call = PreparedCall(module, {b: at for b, (_, at) in slots.items()}, sizes, step.packer)
        self._arguments += [
            (launch.arguments, number, base, offset)
            for buffer, (base, offset) in slots.items()
            if base != _ABSOLUTE
            for launch, number in call.places(buffer)
        ]
        return call.launches

    def _copy(self, source: tuple[int, int], destination: Place) -> Action:
        bases, slots = self._bases, (self._slot(destination), source)
        nbytes = self._type(destination).nbytes()

        def copy(stream: int) -> None:
            to, start = (bases[base] + offset for base, offset in slots)
            streams.copy("DtoD", to, start, nbytes, stream)

        return copy

    def _once(self, step: HostStep) -> list[Action]:
        """A step that depends on the sizes alone is done now, and its results are copied in."""
        results = [_blank(self._type(place)) for place in step.writes]
        step.function(*map(self._constant, step.reads), *results)
        uploaded = [*map(self._weights.upload, results)]
        self._made_once += uploaded
        slots = ((_ABSOLUTE, array.address) for array in uploaded)
        return [*map(self._copy, slots, step.writes)]

    def _by_way_of_the_host(self, step: HostStep) -> Action:
        bases, is_constant = self._bases, self._executable.is_constant
        constants = {n: self._constant(p) for n, p in enumerate(step.reads) if is_constant(p)}
        places = dict(enumerate(step.reads + step.writes))
        slots = {n: self._slot(place) for n, place in places.items() if n not in constants}
        types = [self._type(place) for place in places.values()]

        def run(stream: int) -> None:
            addresses = {n: bases[base] + offset for n, (base, offset) in slots.items()}
            arrays = [constants[n] if n in constants else _blank(types[n]) for n in places]
            for n in (n for n in addresses if n < len(step.reads)):
                download(arrays[n], addresses[n], stream)
            step.function(*arrays)
            for n in range(len(step.reads), len(arrays)):
                streams.copy("HtoD", addresses[n], arrays[n].ctypes.data, arrays[n].nbytes, stream)

        return run

    def _slot(self, place: Place) -> tuple[int, int]:
        memory, executable = place.memory, self._executable
        if isinstance(memory, Temporary):
            return _ARENA, self._levels[executable.plan.arena.level_of[memory]]
        if isinstance(memory, Packed):
            return _ABSOLUTE, executable.kernels[memory.node].packed[memory.packer].array.address
        if isinstance(memory, Output) or memory in self._base_of:
            return self._base_of[memory], 0
        return _ABSOLUTE, self._weights.plain(memory).address

    def _constant(self, place: Place) -> Array:
        assert isinstance(place.memory, Value)
        return self._weights.original(place.memory).reshape(self._at(place.type.shape))

    def _type(self, place: Place) -> TensorType:
        return TensorType(self._at(place.type.shape), place.type.dtype)


def in_turn(actions: Sequence[Action], stream: int) -> None:
    for action in actions:
        action(stream)


def _blank(tensor: TensorType) -> Array:
    return np.empty(tensor.extents(), tensor.dtype.numpy)
