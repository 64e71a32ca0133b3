"""Times kernels on one of this machine's GPUs."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from statistics import fmean

from tuner.codegen.artifact import Artifact
from tuner.codegen.buffer import Buffer
from tuner.core.errors import DeviceError
from tuner.core.tensor_type import Sizes
from tuner.core.trial import Cold
from tuner.runtime.backend import GuardedMemory, Stopwatch, Timer
from tuner.runtime.compilation import compile
from tuner.runtime.cuda.arrays import GpuArray
from tuner.runtime.cuda.compiler import CudaCompiler
from tuner.runtime.cuda.gpu import Gpu
from tuner.runtime.cuda.launches import Code, PreparedLaunch
from tuner.runtime.cuda.module import CudaModule, PreparedCall
from tuner.runtime.cuda.streams import LEGACY_STREAM

Work = Callable[[int], None]
"""Queues something in a stream."""

_MAX_COLD_CALLS = 8
_CYCLES_A_SECOND = 2.5e9  # only a first guess, since the gate is checked
_MAX_HOLD_SECONDS = 0.1
_SECTOR_BYTES, _TOUCHING_THREADS = 32, 256
_HELPERS = (
    f"enum {{ SECTOR_BYTES = {_SECTOR_BYTES}, THREADS = {_TOUCHING_THREADS} }};"
    + """
extern "C" __global__ void hold(long long cycles) {
  const long long start = clock64();
  while (clock64() - start < cycles) {}
}
extern "C" __global__ void touch(const volatile char* memory, long long bytes) {
  const long long at = ((long long)blockIdx.x * THREADS + threadIdx.x) * SECTOR_BYTES;
  if (at < bytes) { const char read = memory[at]; (void)read; }
}
"""
)


class CudaStopwatch(Stopwatch[CudaModule]):
    """Times a GPU kernel between two events.

    For a `cold_cache` it reads twice the L2 before each call, which leaves no dirty line to be
    written back. If only the weights are to be cold, it then reads the other tensors back in.
    """

    max_calls = 200  # so that a sample's launches fit the driver's queue

    def __init__(self, gpu: Gpu, cold_cache: Cold) -> None:
        self._gpu, self._cold_cache = gpu, cold_cache
        self._ballast = GpuArray(gpu, [gpu.device.l2 // 2 if cold_cache else 0])
        self._launch_seconds = 1e-5
        helpers = compile(Artifact(_HELPERS, CudaCompiler(gpu.device.isa)))
        self._code = Code(gpu, helpers.image, ["hold", "touch"])
        self._hold = PreparedLaunch(self._code, "hold", (1, 1), [0])
        with gpu.current() as cuda:
            self._start, self._stop = cuda.Event(), cuda.Event()

    def timer(
        self,
        module: CudaModule,
        memory: Mapping[Buffer, GuardedMemory],
        sizes: Sizes,
        weights: Collection[Buffer],
    ) -> Timer:
        spans = []
        if self._cold_cache == "weights":
            warm = (b for b in module.signature.run_buffers if b in memory and b not in weights)
            spans += [(memory[buffer].address, buffer.type.nbytes(sizes)) for buffer in warm]
        steps = [*self.eviction(), *(self._touch(*span) for span in spans if span[1])]
        call = PreparedCall(module, {buffer: memory[buffer].address for buffer in memory}, sizes)
        return partial(self.time, call.enqueue, steps, held=memory)

    def eviction(self) -> list[PreparedLaunch]:
        """Return what empties the L2, for a `cold_cache`."""
        ballast = self._ballast
        return [self._touch(ballast.address, ballast.nbytes)] if ballast.nbytes else []

    def time(self, call: Work, steps: Sequence[Work], calls: int, held: object = None) -> float:
        """Return the seconds a call. `steps` come before each, untimed; `held` is kept alive."""
        with self._gpu.current():
            if not steps:
                return self._behind_the_gate(call, (), calls)
            count = min(calls, _MAX_COLD_CALLS)
            return fmean(self._behind_the_gate(call, steps, 1) for _ in range(count))

    def _touch(self, address: int, nbytes: int) -> PreparedLaunch:
        grid = -(-nbytes // (_SECTOR_BYTES * _TOUCHING_THREADS)), _TOUCHING_THREADS
        return PreparedLaunch(self._code, "touch", grid, [address, nbytes])

    def _behind_the_gate(self, call: Work, steps: Sequence[Work], calls: int) -> float:
        """Return the seconds a call, as the GPU sees them.

        Python launches more slowly than a small kernel runs. So a first kernel holds the GPU until
        all are queued. A sample counts only if the first event had not been reached by then.
        """
        held = min(2 * (calls + 2) * self._launch_seconds, _MAX_HOLD_SECONDS)
        while True:
            for step in steps:
                step(LEGACY_STREAM)
            self._hold.arguments[0] = int(held * _CYCLES_A_SECOND)
            self._hold(LEGACY_STREAM)
            began = time.perf_counter()
            self._start.record()
            for _ in range(calls):
                call(LEGACY_STREAM)
            self._stop.record()
            has_held, queueing = not self._start.query(), time.perf_counter() - began
            self._stop.synchronize()
            if has_held:
                self._launch_seconds = max(queueing / (calls + 2), self._launch_seconds / 2)
                return max(float(self._stop.time_since(self._start)) / 1e3 / calls, 1e-9)
            if held < _MAX_HOLD_SECONDS:
                held = min(2 * max(held, queueing), _MAX_HOLD_SECONDS)
            elif calls > 1:  # the driver's queue is full
                calls //= 2
            else:
                advice = "run without a profiler or a debugger"
                raise DeviceError(
                    f"launches wait for their kernels, so none can be timed; {advice}"
                )
