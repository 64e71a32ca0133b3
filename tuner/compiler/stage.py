"""Runs a graph on a CPU: a whole model's, or the part between two pieces of its fallback."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tuner.compiler import caches
from tuner.compiler.cpu_executable import CpuCall, CpuExecutable
from tuner.compiler.executable import NodeTime
from tuner.compiler.graph import Graph
from tuner.compiler.model_inputs import ModelInputs
from tuner.compiler.passes.keep_caches import keep_caches
from tuner.compiler.planner import Planner, Specialisation
from tuner.compiler.scheduler import Scheduler
from tuner.compiler.weights import CpuWeights, PackedWeights
from tuner.core.dtypes import UINT8
from tuner.core.op import Array
from tuner.core.tensor_type import Sizes
from tuner.runtime.cpu.memory import aligned_empty

KEPT_CALLS = 64


class Stage:
    """Runs one graph on a CPU, and owns that graph.

    Without `keeps_caches`, every result is a plain array.
    """

    def __init__(
        self,
        graph: Graph,
        model_inputs: ModelInputs,
        scheduler: Scheduler,
        shared: PackedWeights,
        keeps_caches: bool,
    ) -> None:
        self._caches = keep_caches(graph) if keeps_caches else {}
        weights = CpuWeights(graph, shared)
        self.planner = Planner(graph, model_inputs, scheduler, weights, CpuExecutable)
        self._model_inputs, self.report = model_inputs, self.planner.report
        self._call = lru_cache(KEPT_CALLS)(self.planner.plan)
        self._idle_arenas: list[Array] = []
        if model_inputs.is_static:
            self._call(())

    def call_at(self, sizes: Sizes) -> tuple[CpuCall, Specialisation]:
        return self._call(tuple(sizes.items()))

    def run(self, given: Mapping[str, Any], times: list[NodeTime] | None) -> list[Array]:
        """As a whole model, on its inputs by name."""
        arrays = self._model_inputs.read(given)
        sizes = self._model_inputs.solve(tuple(array.shape for array in arrays))
        return self.run_at(sizes, arrays, times)

    def run_at(
        self, sizes: Sizes, arrays: Sequence[Array], times: list[NodeTime] | None
    ) -> list[Array]:
        call, _ = self.call_at(sizes)
        try:
            arena = self._idle_arenas.pop()
        except IndexError:
            arena = aligned_empty([0], UINT8)
        if arena.nbytes < call.arena_bytes:
            arena = aligned_empty([call.arena_bytes], UINT8)
        try:
            if not self._caches:
                return call.run([*map(_contiguous, arrays)], arena, {}, times)
            try:
                return self._run_with_caches(call, arrays, arena, times, may_share=True)
            except caches.OverwriteError:
                return self._run_with_caches(call, arrays, arena, times, may_share=False)
        finally:
            self._idle_arenas.append(arena)

    def _run_with_caches(
        self,
        call: CpuCall,
        arrays: Sequence[Array],
        arena: Array,
        times: list[NodeTime] | None,
        may_share: bool,
    ) -> list[Array]:
        pasts, presents = self._caches.keys(), self._caches.values()
        shapes = [call.outputs[number].extents() for number in presents]
        held = caches.Caches([arrays[number] for number in pasts], shapes, may_share)
        inputs = dict(enumerate(arrays)) | dict(zip(pasts, held.stored, strict=True))
        caches.is_shared.set(held.are_shared)
        stored = dict(zip(presents, held.stored, strict=True))
        results = call.run([*map(_contiguous, inputs.values())], arena, stored, times)
        for number, present in zip(presents, held.presents(), strict=True):
            results[number] = present
        return results


def _contiguous(array: Array) -> Array:
    """Kernels need no alignment, and a weight that is mapped from its file often has none."""
    return np.asarray(array, order="C")
