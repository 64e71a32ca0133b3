"""What the passes share."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tuner.compiler.graph import Graph
from tuner.compiler.nodes import Node, Value
from tuner.core.dtypes import FLOAT32, DType
from tuner.ops.low_precision import LowPrecisionOp
from tuner.ops.registry import find_op

FORMATTED = ("dense", "group_conv2d")  # the layers that take other formats than float32
WEIGHTED = (*FORMATTED, "conv3d", "tuner.conv1d")


class Operands(NamedTuple):
    """A layer's inputs."""

    x: Value
    weight: Value
    parameters: tuple[Value, ...]  # scales and zero points
    addends: tuple[Value, ...]  # a bias, a residual and an epilogue's operands, or some of them


def operands_of(layer: Node) -> Operands:
    x, weight, *others = layer.inputs
    shapes, formats = [value.shape for value in layer.inputs], {"weight_dtype": weight.dtype.name}
    count = LowPrecisionOp.parameter_count(shapes, formats | layer.attributes)
    return Operands(x, weight, tuple(others[:count]), tuple(others[count:]))


def constant(name: str, data: Any, dtype: DType = FLOAT32) -> Value:
    return Value.constant(name, np.asarray(data).astype(dtype.numpy, copy=False))


def attribute(node: Node, name: str) -> Any:
    """As given, or the op's default."""
    return node.attributes.get(name, find_op(node.op).model_fields[name].default)


def permutation(node: Node) -> list[int]:
    """Return the permutation of a transpose node."""
    axes = attribute(node, "axes")
    return [*range(len(node.output.shape))][::-1] if axes is None else [*axes]


def channel_axis(node: Node) -> int:
    """Return the channel axis of a weighted op's output."""
    return (find_op(node.op).channel_axis(**node.attributes) or 0) % len(node.output.shape)


def is_linear(node: Node) -> bool:
    """Whether it is a weighted op with a float32 result, and so far no residual or activation."""
    if node.op not in WEIGHTED or str(attribute(node, "activation")).lower() != "none":
        return False
    is_plain = node.output.dtype == FLOAT32 and not node.attributes.get("epilogue")
    return is_plain and all(len(value.shape) == 1 for value in operands_of(node).addends)


def fuse(graph: Graph, merge: Callable[[Node, Node], Node | None]) -> None:
    """Offer `merge` each node, and a later one that is the only user of its one output.

    What it returns stands for both, in the later one's place and with its outputs.
    """
    uses, makers = graph.uses(), dict[Value, Node]()
    kept: dict[Node, None] = {}
    graph.nodes.reverse()
    while graph.nodes:  # taken one by one, so that weights which are replaced are freed at once
        node = graph.nodes.pop()
        for value in node.inputs:
            if value in makers and uses[value] == 1 and (merged := merge(makers[value], node)):
                del kept[makers.pop(value)]
                node = replace(merged, outputs=node.outputs)
                break
        kept[node] = None
        if len(node.outputs) == 1:
            makers[node.output] = node
    graph.nodes = list(kept)


def other_operand(node: Node, value: Value) -> Value:
    return node.inputs[node.inputs[0] is value]
