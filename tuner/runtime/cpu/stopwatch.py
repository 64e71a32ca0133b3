"""Times kernels on this machine's CPU."""

from collections.abc import Collection, Mapping
from statistics import fmean
from weakref import WeakKeyDictionary

from tuner.codegen.buffer import Buffer
from tuner.core.op import Array
from tuner.core.target import ResolvedTarget
from tuner.core.tensor_type import Sizes
from tuner.core.trial import Cold
from tuner.runtime.backend import GuardedMemory, Stopwatch, Timer
from tuner.runtime.cpu.eviction import evictor
from tuner.runtime.cpu.memory import aligned_copy
from tuner.runtime.cpu.module import CpuModule
from tuner.runtime.cpu.weight_ring import WeightRing

_MAX_COLD_CALLS, _MAX_RING_CALLS = 2, 1000


class CpuStopwatch(Stopwatch[CpuModule]):
    """Times a CPU kernel on ordinary memory, as a bound kernel has, and not on guarded pages."""

    max_calls = 1_000_000

    def __init__(self, target: ResolvedTarget, cold_cache: Cold) -> None:
        self._ring = WeightRing(target.device) if cold_cache == "weights" else None
        self._evict = evictor(target) if cold_cache and not self._ring else None
        # Candidates that were checked on the same memory share its copy too.
        self._copies: WeakKeyDictionary[GuardedMemory, Array] = WeakKeyDictionary()

    def timer(
        self,
        module: CpuModule,
        memory: Mapping[Buffer, GuardedMemory],
        sizes: Sizes,
        weights: Collection[Buffer],
    ) -> Timer:
        arrays = {buffer: self._copy(memory[buffer]) for buffer in module.signature.run_buffers}

        def time(calls: int) -> float:
            if self._ring:
                return self._ring.time(module, arrays, sizes, weights, min(calls, _MAX_RING_CALLS))
            if not self._evict:
                return module.time(arrays, calls, sizes)
            seconds = []
            for _ in range(min(calls, _MAX_COLD_CALLS)):
                self._evict()
                seconds.append(module.time(arrays, 1, sizes))
            return fmean(seconds)

        return time

    def _copy(self, guarded: GuardedMemory) -> Array:
        if guarded not in self._copies:
            self._copies[guarded] = aligned_copy(guarded.read())
        return self._copies[guarded]
