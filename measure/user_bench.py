"""Verifies and times the configs of a user's kernel, on the user's own samples."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from threadpoolctl import threadpool_limits

from tuner.codegen.artifact import Binary
from tuner.core.errors import TuningError
from tuner.core.space import Config
from tuner.core.trial import Cold
from tuner.measure.sample_memory import SampleMemory
from tuner.measure.user_oracle import UserOracle
from tuner.measure.user_runs import Run, call_users, runner
from tuner.runtime.backend import Timer
from tuner.runtime.cpu.eviction import evictor
from tuner.runtime.cuda.gpu import gpu_for
from tuner.runtime.cuda.stopwatch import CudaStopwatch, Work
from tuner.runtime.cuda.streams import LEGACY_STREAM
from tuner.user_code.code import Call, Loaded
from tuner.user_code.declaration import selected
from tuner.user_code.template import UserTemplate

_MAX_PREPARED_CALLS = 8  # in a sample, where each needs steps before it


class UserBench:
    """Takes the place of `Bench` in the measuring process, for a user's kernel."""

    def __init__(self, template: UserTemplate, cold_cache: Cold) -> None:
        self._target = template.target
        self._code, self._check = template.declaration.code, template.declaration.check
        self._samples = template.samples
        self._gpu = gpu_for(self._target) if template.kind == "cuda" else None
        # The environment held BLAS to one thread, and OpenMP may have counted other cores.
        threadpool_limits(self._target.threads)
        check, names = self._check, self._samples.names
        self._written = selected("outputs", check.outputs, names) + selected(
            "scratch", check.scratch, names
        )
        self._memory = self._new_memory(all_on_gpu=self._code.kind == "cuda")
        self._stopwatch = self._gpu and CudaStopwatch(self._gpu, cold_cache is True)
        self._cooling: Sequence[Work] = ()
        if self._stopwatch:
            self._cooling = self._stopwatch.eviction()
        elif cold_cache is True:
            evict = evictor(self._target)
            self._cooling = [lambda stream: evict()]
        self.max_calls = CudaStopwatch.max_calls if self._gpu else 100_000
        self._oracle: UserOracle | None = None
        if reference := check.reference:
            memory = self._new_memory(all_on_gpu=False)
            self._learn(
                self._runner(memory, lambda call: partial(reference, *call.args, **call.kwargs))
            )

    def adopt(self, config: Config, binary: Binary) -> None:
        """Take a config's results as the right ones, unless some are known already."""
        if self._oracle is None:
            self._learn(self._runner(self._memory, self._load(config, binary).bind))

    def verify(self, config: Config, binary: Binary) -> Timer:
        """Load and verify a config, or raise. Any JIT has then done its work."""
        loaded = self._load(config, binary)
        if self._oracle is None:
            raise TuningError("there is neither a reference nor a sound first config")
        updated = self._oracle.verify(self._runner(self._memory, loaded.bind))
        blocks = {self._samples.arrays[number].block for number in updated}
        steps = [*self._memory.restorers(blocks), *self._cooling]
        self._memory.reset()
        function: Callable[..., Any] = loaded.bind(self._memory.call())
        if self._stopwatch and self._code.kind == "cuda":
            return partial(self._stopwatch.time, function, steps)
        return lambda calls: call_users(partial(self._time, function, steps, calls))

    def _load(self, config: Config, binary: Binary) -> Loaded:
        return self._code.load(binary, config, self._memory.call(), self._target)

    def _learn(self, truth: Run) -> None:
        initial = [self._memory.view(self._memory.initial, array) for array in self._samples.arrays]
        self._oracle = UserOracle(self._samples, initial, self._check, truth)

    def _new_memory(self, all_on_gpu: bool) -> SampleMemory:
        return SampleMemory(self._samples, self._target, self._written, all_on_gpu)

    def _runner(self, memory: SampleMemory, bind: Callable[[Call], Callable[[], Any]]) -> Run:
        return runner(self._samples, memory, lambda call: partial(self._finished, bind(call)))

    def _finished(self, function: Callable[[], Any]) -> Any:
        """Call it, and wait for whatever it has queued on the GPU, in any stream."""
        if self._gpu is None:
            return function()
        with self._gpu.current() as cuda:
            cuda.Context.synchronize()
            result = function()
            cuda.Context.synchronize()
            return result

    def _time(self, function: Callable[[], Any], steps: Sequence[Work], calls: int) -> float:
        """Return the seconds a call by the host's clock, which includes the cost of launching."""
        rounds, repeats = (min(calls, _MAX_PREPARED_CALLS), 1) if steps else (1, calls)

        def prepare() -> None:
            for step in steps:
                step(LEGACY_STREAM)

        def repeat() -> float:
            began = time.perf_counter()
            for _ in range(repeats):
                function()
            return began

        seconds = 0.0
        for _ in range(rounds):
            self._finished(prepare)
            began = self._finished(repeat)
            seconds += time.perf_counter() - began
        return max(seconds / (rounds * repeats), 1e-9)
