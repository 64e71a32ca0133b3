"""A piece of a PyTorch graph, as a compiled model."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import fx

from tuner.compiler.extract import typical_workloads
from tuner.compiler.from_torch.operators import GPU_OPERATORS, OPERATORS, Operators
from tuner.compiler.from_torch.options import Options
from tuner.compiler.from_torch.translation import (
    example,
    hint,
    memory_order,
    size_inputs,
    tensor_inputs,
    translate,
    typical_shape,
)
from tuner.compiler.graph import Graph
from tuner.compiler.kernels import is_left_to_numpy
from tuner.compiler.model import build_model
from tuner.compiler.model_inputs import ModelInputs
from tuner.compiler.nodes import Node
from tuner.compiler.optimise import optimise
from tuner.compiler.scheduler import Scheduler
from tuner.compiler.weights import PackedWeights
from tuner.core.dtypes import BFLOAT16
from tuner.core.op import Array
from tuner.core.target import ResolvedTarget, Target
from tuner.ops.workload import Workload
from tuner.templates.catalog import Catalog

_TUNED_OPS = (
    "dense",
    "group_conv2d",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "tuner.attention",
    "tuner.conv1d",
)
# By device. PyTorch makes many graphs of one module: for new shapes, and at each graph break.
_PACKED_WEIGHTS = defaultdict[object, PackedWeights](PackedWeights)


class Piece(ABC):
    """Tensors cross as views of the same memory, in both directions."""

    operators: ClassVar[Operators]

    def __init__(
        self,
        nodes: Sequence[fx.Node],
        weights: Mapping[fx.Node, Any],
        options: Options,
        as_released: bool,
    ) -> None:
        self._options = options
        self._nodes, members, sources = nodes, set(nodes), tensor_inputs(nodes)
        tensors = [node for node in sources if node not in weights]
        sizes = size_inputs(nodes, weights)
        self.inputs, self._as_released = [*tensors, *sizes], as_released
        self.outputs = [node for node in nodes if not members.issuperset(node.users)]
        self._weights = {n: weights[n] for n in sources if n in weights}
        self._shapes = {node.name: typical_shape(node) for node in tensors}
        self._shapes |= {node.name: (hint(example(node)), 0) for node in sizes}
        self._input_orders = [memory_order(node) for node in tensors]
        self._output_orders = [np.argsort(memory_order(node)).tolist() for node in self.outputs]

    def workloads(self) -> list[tuple[str, Workload]]:
        """Return the workloads that can be tuned, each with its node's name."""
        return [(node.name, w) for node, w in self._typical_workloads() if w.op in _TUNED_OPS]

    def without_kernels(self, target: ResolvedTarget) -> set[str]:
        """The names of the nodes that would run in NumPy."""
        return {
            node.name
            for node, workload in self._typical_workloads()
            if is_left_to_numpy(node) or not Catalog.if_any(workload, target)
        }

    def build(self, target: Target) -> None:
        options, shared = self._options, _PACKED_WEIGHTS[target.device]
        scheduler = Scheduler(target, options.db, None, options.strict, options.record_misses)
        self._model = build_model(
            self._graph(), scheduler, None, self._shapes, shared, keeps_caches=False
        )
        self.report, self._weights = self._model.report, {}

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        sizes = (np.empty((size, 0), np.float32) for size in inputs[len(self._input_orders) :])
        return self._run(inputs[: len(self._input_orders)], [*sizes])

    @abstractmethod
    def _run(self, tensors: Sequence[torch.Tensor], sizes: list[Array]) -> list[torch.Tensor]: ...

    def _typical_workloads(self) -> list[tuple[Node, Workload]]:
        graph = self._graph()
        model_inputs = ModelInputs(graph, shapes=self._shapes)
        found = typical_workloads(graph, model_inputs, model_inputs.typical())
        return [(node, workload) for node in found for workload in found[node]]

    def _graph(self) -> Graph:
        arrays = {n: _as_array(t) for n, t in self._weights.items()}
        tf32 = self._options.tf32 and isinstance(self, GpuPiece)
        graph = translate(self._nodes, self.outputs, arrays, self.operators)
        return optimise(graph, as_released=self._as_released, has_caches=False, tf32=tf32)


class CpuPiece(Piece):
    operators = OPERATORS

    def _run(self, tensors: Sequence[torch.Tensor], sizes: list[Array]) -> list[torch.Tensor]:
        given = zip(tensors, self._input_orders, strict=True)
        arrays = self._model(*(_as_array(x).transpose(order) for x, order in given), *sizes)
        results = zip(arrays, self._output_orders, strict=True)
        return [_as_tensor(array.transpose(order)) for array, order in results]


class GpuPiece(Piece):
    """A piece on a GPU. It works in PyTorch's current stream, and PyTorch allocates its results."""

    operators = GPU_OPERATORS

    def _run(self, tensors: Sequence[torch.Tensor], sizes: list[Array]) -> list[torch.Tensor]:
        def empty(shape: tuple[int, ...], dtype: str) -> torch.Tensor:
            return tensors[0].new_empty(shape, dtype=getattr(torch, dtype))

        given = zip(tensors, self._input_orders, strict=True)
        inputs = (x.detach().resolve_neg().permute(order).contiguous() for x, order in given)
        results = self._model.enqueue([*inputs, *sizes], empty)
        return [y.permute(order) for y, order in zip(results, self._output_orders, strict=True)]


def _as_array(tensor: torch.Tensor) -> Array:
    """PyTorch does not know NumPy's bfloat16, so such a tensor crosses as its bits."""
    if tensor.dtype != torch.bfloat16:
        return np.asarray(tensor.numpy(force=True))
    return np.asarray(tensor.detach().view(torch.int16).numpy()).view(BFLOAT16.numpy)


def _as_tensor(array: Array) -> torch.Tensor:
    if array.dtype != BFLOAT16.numpy:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
