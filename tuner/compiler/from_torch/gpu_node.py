"""One node on CUDA tensors, for a strict build whose log has only version 0.1's workloads."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import fx

from tuner.compiler.build import build
from tuner.compiler.from_torch import report
from tuner.compiler.from_torch.operators import aten
from tuner.compiler.from_torch.options import Options
from tuner.compiler.from_torch.translation import arguments, example, hint, memory_order
from tuner.compiler.report import Entry
from tuner.core.errors import WorkloadError
from tuner.core.target import Target
from tuner.ops.adaptive_pool import CHANNELS_LAST
from tuner.ops.workload import Workload
from tuner.runtime.kernel import Kernel

_MOST_SHAPES = 64


class GpuNode:
    def __init__(self, node: fx.Node, weights: Mapping[fx.Node, Any], options: Options) -> None:
        given, self._options = arguments(node), options
        self._node, self._given, self._weights = node, given, weights
        self._x: fx.Node = given.get("input") or given.get("mat1") or given["self"]
        self.inputs, self.outputs = [n for n in node.all_input_nodes if n not in weights], [node]
        rank, order = len(example(self._x).shape), memory_order(self._x)
        self._is_last = rank > 2 and order != sorted(order)
        self._order = [0, *range(2, rank), 1] if self._is_last else list(range(rank))
        self._kernels: dict[Any, tuple[Kernel | None, Workload | None]] = {}
        self.report: list[Entry] = []

    def workloads(self) -> list[tuple[str, Workload]]:
        workload = self.workload(tuple(map(hint, example(self._x).shape)))
        return [(self._node.name, workload)] if workload else []

    def workload(self, shape: tuple[int, ...]) -> Workload | None:
        """Return the node's workload, or None if no kernel fits it, as with a matrix as bias."""
        given, operands = self._given, self._operands(example)
        if "bias" in operands and operands["bias"].ndim != 1:
            return None
        if any(not isinstance(n, int) for tensor in operands.values() for n in tensor.shape):
            return None
        fields: dict[str, Any] = {"input": [shape[axis] for axis in self._order]}
        fields |= {"layout": CHANNELS_LAST[len(shape)]} if self._is_last else {}
        if self._node.target is aten.convolution.default:
            outputs, _, *kernel = operands["weight"].shape
            fields |= {name: (given[name] * 2)[:2] for name in ("stride", "padding", "dilation")}
            fields |= {
                "op": "group_conv2d",
                "out_channels": outputs,
                "kernel": kernel,
                "groups": given["groups"],
            }
        elif operands:
            fields = {"op": "dense", "m": shape[0], "n": len(operands["weight"]), "k": shape[1]}
        else:
            kind = "max" if "max" in str(self._node.target) else "avg"
            fields |= {"op": f"adaptive_{kind}_pool", "output_size": given.get("output_size", 1)}
        with suppress(WorkloadError):
            return Workload.from_dict(fields | ({"bias": True} if "bias" in operands else {}))
        return None

    def build(self, target: Target) -> None:
        self._target = target

    def __call__(self, *tensors: torch.Tensor) -> list[Any]:
        given = dict(zip(self.inputs, tensors, strict=True))
        x = given[self._x]
        if x.shape not in self._kernels:
            if len(self._kernels) >= _MOST_SHAPES:
                self._kernels.clear()
            self._kernels[x.shape] = self._look_up(tuple(x.shape))
        kernel, workload = self._kernels[x.shape]
        if kernel is None or workload is None:
            values: Any = fx.node.map_arg(
                (self._node.args, self._node.kwargs), {**self._weights, **given}.get
            )
            return [self._node.target(*values[0], **values[1])]
        y = x.new_empty(workload.fields.outputs()["y"])
        unbound = map(_plain, self._operands(given.get).values())  # packed by this call
        kernel(_plain(x.permute(self._order)), *unbound, out=y)
        y = y.permute(np.argsort(self._order).tolist())
        if (rank := len(example(self._node).shape)) < y.ndim:  # a mean that keeps no axes
            y = y.flatten(rank - 1)
        order = memory_order(self._node)
        y = y.permute(order).contiguous().permute(np.argsort(order).tolist())
        return [(y, None) if isinstance(self._node.meta["val"], tuple | list) else y]

    def _look_up(self, shape: tuple[int, ...]) -> tuple[Kernel | None, Workload | None]:
        node, options, workload = self._node, self._options, self.workload(shape)
        if workload is None:
            report.note_left(node.name, str(node.target), "no GPU kernel has this form")
            return None, None
        kernel = build(
            workload, self._target, db=options.db, strict=True, record_misses=options.record_misses
        )
        schedule = kernel.schedule
        report.entries.append(Entry(node.name, workload.op, "exact", schedule.reason, schedule))
        bound = {name: _plain(t) for name, t in self._operands(self._weights.get).items()}
        return kernel.bind(**bound), workload

    def _operands(self, value_of: Callable[[fx.Node], Any]) -> dict[str, Any]:
        """The weight and the bias as a kernel takes them, as far as they have a value."""
        given = self._given
        if "mat2" in given:
            nodes = {"weight": given["mat2"], "bias": given["self"] if "mat1" in given else None}
        else:
            nodes = {name: given.get(name) for name in ("weight", "bias")}
        values = {name: value_of(node) for name, node in nodes.items() if node is not None}
        found = {name: value for name, value in values.items() if value is not None}
        if "mat2" in given and "weight" in found:
            found["weight"] = found["weight"].T
        return found


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().resolve_neg().contiguous()
