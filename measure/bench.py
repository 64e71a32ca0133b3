"""Compiles, verifies and times the kernels of one workload, on any kind of device."""

from typing import Any

from tuner.codegen.artifact import Artifact, Binary
from tuner.codegen.buffer import Buffer
from tuner.codegen.program import Program
from tuner.codegen.signature import Signature
from tuner.core.target import ResolvedTarget
from tuner.core.trial import Cold
from tuner.measure.check import Check
from tuner.measure.oracle import Oracle
from tuner.runtime.backend import Stopwatch, Timer
from tuner.runtime.backends import backend_of
from tuner.runtime.poison import POISONS


class Bench:
    """Verifies and times one workload's kernels, in the measuring process.

    With `cold_cache`, each timed call finds the caches empty.

    Workloads may share a `stopwatch`, which holds as much memory as the caches do.
    """

    def __init__(
        self,
        oracle: Oracle,
        target: ResolvedTarget,
        cold_cache: Cold = False,
        stopwatch: Stopwatch[Any] | None = None,
    ) -> None:
        self._oracle, self._target, self._backend = oracle, target, backend_of(target.device)
        self._stopwatch = stopwatch or self._backend.stopwatch(target, cold_cache)
        self._check, *self._further_checks = (Check(judge, target) for judge in oracle.panel())
        self.max_calls = self._stopwatch.max_calls

    def load(self, program: Program) -> Timer:
        """Compile and verify a kernel, or raise."""
        return self.verify(self._backend.artifact(program, self._target))

    def verify(self, artifact: Artifact, binary: Binary | None = None) -> Timer:
        """Load and verify a kernel, or raise. It is compiled now, unless `binary` is given."""
        module = self._backend.load(artifact, self._target, binary)
        memory = self._check.verify(module, POISONS)
        for check in self._further_checks:
            check.verify(module, POISONS[:1])
        sizes, weights = self._check.sizes(artifact.signature), self._weights(artifact.signature)
        return self._stopwatch.timer(module, memory, sizes, weights)

    def _weights(self, signature: Signature) -> set[Buffer]:
        """Return the buffers that a model would read from memory, and whose values do not matter
        to the timing: what is packed, and the input `weight`. Indices must keep their values."""
        packed = {packer.source: packer.packed for packer in signature.packers}
        return {
            packed.get(buffer, buffer)
            for name, buffer in signature.inputs.items()
            if (buffer in packed or name == "weight") and name not in self._oracle.index_inputs
        }
