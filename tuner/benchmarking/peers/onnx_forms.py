"""Writes a workload as ONNX models, for the peers that take those."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tuner.benchmarking.peers.common import (
    Arrays,
    UnsupportedError,
    is_channels_last,
    require_known_op,
)
from tuner.benchmarking.peers.quantised_forms import Spelling, spellings
from tuner.core.op import Array
from tuner.ops.workload import Workload
from tuner.runtime.cpu.memory import aligned_copy

_CONSTANTS = {"zero": 0.0, "half": 0.5, "one": 1.0, "six": 6.0, "root_two": 2**0.5}
# From "sums" to "result", as exporters spell them, since those are the patterns that get fused.
_ACTIVATIONS = {
    "relu": [("Relu", ["sums"], "result")],
    "relu6": [("Clip", ["sums", "zero", "six"], "result")],
    "silu": [("Sigmoid", ["sums"], "gate"), ("Mul", ["sums", "gate"], "result")],
    "gelu": [
        ("Div", ["sums", "root_two"], "scaled"),
        ("Erf", ["scaled"], "erf"),
        ("Add", ["erf", "one"], "gate"),
        ("Mul", ["sums", "gate"], "gated"),
        ("Mul", ["gated", "half"], "result"),
    ],
}


class OnnxForm(NamedTuple):
    """A serialised model with one output, and its inputs, aligned as ours are."""

    model: bytes
    feed: Arrays
    has_moved_channels: bool = False  # from last to first

    @property
    def is_only_for_onnx_runtime(self) -> bool:
        """Whether it is an integer layer's second spelling, after the one that all peers take."""
        nodes = onnx.ModelProto.FromString(self.model).graph.node
        return any(node.op_type in ("QGemm", "QLinearConv") for node in nodes)

    def in_own_layout(self, y: Array) -> Array:
        return np.moveaxis(y, 1, -1) if self.has_moved_channels else y


def onnx_forms(workload: Workload, inputs: Arrays) -> Iterator[OnnxForm]:
    """ONNX has only channels first, so a workload with channels last has two forms: on ONNX's
    own layout, and between transposes that a peer may fold into its reordering."""
    require_known_op(workload, takes_integers=True)
    feed: Arrays = {
        name: aligned_copy(inputs[name]) for name in inputs if name in ("x", "residual")
    }
    weights = {name: array for name, array in inputs.items() if name not in feed}
    dtype = workload.output_types["y"].dtype.numpy
    for nodes, constants in _spellings(workload, weights):
        write = partial(_model, constants, dtype)
        if not is_channels_last(workload):
            yield OnnxForm(write(nodes, feed, "result"), feed)
            continue
        moved = {name: aligned_copy(np.moveaxis(array, -1, 1)) for name, array in feed.items()}
        yield OnnxForm(write(nodes, moved, "result"), moved, has_moved_channels=True)
        rank = feed["x"].ndim
        to_first, to_last = [0, rank - 1, *range(1, rank - 1)], [0, *range(2, rank), 1]
        between = [
            *(helper.make_node("Transpose", [f"{n}_last"], [n], perm=to_first) for n in feed),
            *nodes,
            helper.make_node("Transpose", ["result"], ["y"], perm=to_last),
        ]
        last = {f"{name}_last": array for name, array in feed.items()}
        yield OnnxForm(write(between, last, "y"), last)


def _spellings(workload: Workload, weights: Arrays) -> Iterator[Spelling]:
    """Yield each way to write a workload as ONNX nodes. Its output is named "result"."""
    kind, attributes = operator = _operator(workload)
    is_float = workload.output_types["y"].dtype.is_float
    activation = _ACTIVATIONS.get(getattr(workload, "activation", "none"), []) if is_float else []
    first = sums = "sums" if activation else "result"
    steps = list(activation)
    if getattr(workload, "residual", False):
        steps.insert(0, ("Add", [first := "layer", "residual"], sums))
    later = [helper.make_node(step, operands, [result]) for step, operands, result in steps]
    op: Any = workload.fields
    if not op.is_low_precision:
        yield [helper.make_node(kind, ["x", *weights], [first], **attributes), *later], weights
        return
    for nodes, constants in spellings(op, weights, operator, first):
        yield [*nodes, *later], constants


def _operator(workload: Workload) -> tuple[str, dict[str, Any]]:
    if workload.op == "dense":
        return "Gemm", {"transB": 1}
    if workload.op == "group_conv2d":
        attributes = {"strides": workload.stride, "pads": workload.padding}
        return "Conv", attributes | {"dilations": workload.dilation, "group": workload.groups}
    kind = "MaxPool" if "max" in workload.op else "AveragePool"
    if set(workload.output_size) == {1}:
        return f"Global{kind}", {}
    pool: Any = workload.fields
    windows = list(map(_regular_windows, pool.in_size, pool.output_size))
    if None in windows:
        raise UnsupportedError("ONNX has no pool with these windows")
    lengths, strides = zip(*filter(None, windows), strict=True)
    return kind, {"kernel_shape": lengths, "strides": strides}


def _regular_windows(size: int, windows: int) -> tuple[int, int] | None:
    """The length and stride of an ordinary pool with the same windows, if there is one."""
    stride = size // windows
    length = size - (windows - 1) * stride
    spans = [(i * size // windows, -(-(i + 1) * size // windows)) for i in range(windows)]
    is_regular = spans == [(i * stride, i * stride + length) for i in range(windows)]
    return (length, stride) if stride and is_regular else None


def _model(weights: Arrays, dtype: Any, nodes: list[Any], feed: Arrays, output: str) -> bytes:
    read, number_of = (
        {name for node in nodes for name in node.input},
        helper.np_dtype_to_tensor_dtype,
    )
    constants = weights | {name: np.array(_CONSTANTS[name], np.float32) for name in _CONSTANTS}
    graph = helper.make_graph(
        nodes,
        "peer",
        [helper.make_tensor_value_info(n, number_of(a.dtype), a.shape) for n, a in feed.items()],
        [helper.make_tensor_value_info(output, number_of(dtype), None)],
        [numpy_helper.from_array(constants[name], name) for name in constants if name in read],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return bytes(helper.make_model(graph, ir_version=8, opset_imports=opsets).SerializeToString())
