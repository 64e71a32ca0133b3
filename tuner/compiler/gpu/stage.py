"""Runs a graph on a GPU: a whole model's, or the part between two pieces of its fallback."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tuner.compiler.executable import NodeTime
from tuner.compiler.gpu.executable import GpuCall, GpuExecutable, Operand
from tuner.compiler.gpu.weights import GpuWeights
from tuner.compiler.graph import Graph
from tuner.compiler.model_inputs import ModelInputs, read_input
from tuner.compiler.planner import NamedSizes, Planner, Specialisation
from tuner.compiler.scheduler import Scheduler
from tuner.compiler.stage import KEPT_CALLS
from tuner.compiler.weights import PackedWeights
from tuner.core.errors import ArrayError
from tuner.core.op import Array
from tuner.core.tensor_type import Sizes, TensorType, solve_sizes
from tuner.runtime.arguments import cuda_interface
from tuner.runtime.cuda.gpu import gpu_for
from tuner.runtime.cuda.pool import ArrayPool
from tuner.runtime.cuda.scratch import Scratch
from tuner.runtime.cuda.streams import is_capturing
from tuner.runtime.cuda.transfers import Transfers

Outputs = Sequence[Any] | Callable[[tuple[int, ...], str], Any] | None
"""An array for each result, or what makes a new one from its shape and its dtype's name."""


class GpuStage:
    """Runs one graph on a GPU, and owns that graph. Each stream has one arena for all sizes."""

    def __init__(
        self, graph: Graph, model_inputs: ModelInputs, scheduler: Scheduler, shared: PackedWeights
    ) -> None:
        self._gpu, self._model_inputs = gpu_for(scheduler.target), model_inputs
        self._inputs, weights = list(graph.inputs), GpuWeights(graph, shared, self._gpu)
        self._planner = Planner(graph, model_inputs, scheduler, weights, GpuExecutable)
        self.report = self._planner.report
        self._arenas, self._results = Scratch(self._gpu), ArrayPool(2 * len(graph.outputs))
        self._calls: dict[NamedSizes, tuple[GpuCall, Specialisation]] = {}  # the latest last
        self._captured = set[tuple[GpuCall, Specialisation]]()  # whose memory a caller's graph uses
        self._lock = threading.Lock()
        if model_inputs.is_static:
            self._calls[()] = self._planner.plan(())

    def run(
        self,
        given: Mapping[str, Any],
        times: list[NodeTime] | None,
        out: Outputs = None,
        stream: Any = None,
    ) -> list[Any]:
        """As a whole model, on its inputs by name."""
        with self._gpu.current():
            transfers, inputs = Transfers(self._gpu, stream), {}
            for item in self._inputs:
                name, value = item.value.name, given[item.value.name]
                value = value if cuda_interface(name, value) else read_input(item, value)
                inputs[name] = transfers.input(name, value, item.value.dtype)
            sizes = self._model_inputs.solve(tuple(array.shape for array in inputs.values()))
            return self._run(sizes, inputs, transfers, times, out)

    def run_at(
        self, sizes: Sizes, arrays: Sequence[Array], times: list[NodeTime] | None
    ) -> list[Array]:
        inputs = {item.value.name: a for item, a in zip(self._inputs, arrays, strict=True)}
        with self._gpu.current():
            return self._run(sizes, inputs, Transfers(self._gpu, None), times, None)

    def _run(
        self,
        sizes: Sizes,
        inputs: Mapping[str, Operand],
        transfers: Transfers,
        times: list[NodeTime] | None,
        out: Outputs,
    ) -> list[Any]:
        with self._lock:
            call = self._call(tuple(sizes.items()), transfers.stream)
            results, operands = self._outputs(call.outputs, transfers, out), dict(inputs)
            outputs = []
            for number, (result, tensor) in enumerate(zip(results, call.outputs, strict=True)):
                name = f"out[{number}]"
                others = {} if out is None or callable(out) else operands
                outputs.append(transfers.output(name, result, tensor.dtype, others))
                solve_sizes({name: tensor.shape}, {name: outputs[-1].shape})
                operands[name] = outputs[-1]
            call.run([*inputs.values()], outputs, transfers, self._arenas, times)
        transfers.has_run = True
        transfers.end()
        return results

    def _call(self, sizes: NamedSizes, stream: int) -> GpuCall:
        if is_capturing(stream):
            if sizes not in self._calls:
                raise ArrayError("call the model at these shapes once, before a graph captures it")
            self._captured.add(self._calls[sizes])
        planned = self._calls.pop(sizes) if sizes in self._calls else self._planner.plan(sizes)
        self._calls[sizes] = planned
        if len(self._calls) > KEPT_CALLS:
            del self._calls[next(iter(self._calls))]
        return planned[0]

    def _outputs(self, types: list[TensorType], transfers: Transfers, out: Outputs) -> list[Any]:
        if callable(out):
            return [out(tensor.extents(), tensor.dtype.name) for tensor in types]
        if out is not None:
            if not isinstance(out, list | tuple) or len(out) != len(types):
                raise ArrayError(f"out must be a list of {len(types)} arrays")
            return list(out)
        if transfers.has_gpu_inputs:
            return [self._results.take(tensor, transfers) for tensor in types]
        return [np.empty(tensor.extents(), tensor.dtype.numpy) for tensor in types]
