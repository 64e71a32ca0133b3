"""conv1x1(depthwise(conv1x1(x)))   ->   conv_chain(x), which keeps the wide tensors in cache.

Whether that pays depends on the caches and the threads, so this runs once the target is known.
"""

import copy
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tuner.compiler.graph import Graph
from tuner.compiler.nodes import Node, Value
from tuner.compiler.passes.rewriting import attribute, constant
from tuner.core.dims import names_in
from tuner.core.dtypes import FLOAT32
from tuner.core.target import ResolvedTarget
from tuner.ops.conv_chain import ConvChain
from tuner.ops.group_conv2d import GroupConv2d
from tuner.templates.registry import find_templates
from tuner.templates.sizes import FLOAT_BYTES

_MOST_REPEATED = 0.17  # of the input rows, which are expanded twice where threads' bands meet
_NARROWEST = 14  # columns; the 1x1 layers are computed a row at a time


class Chain(NamedTuple):
    """Three layers of a graph, and the node that can stand for them."""

    parts: tuple[Node, ...]
    fused: Node


def find_chains(graph: Graph, target: ResolvedTarget) -> list[Chain]:
    """Return the chains of layers that are faster fused. No two share a layer."""
    if not find_templates(ConvChain.name, target.device.kind):
        return []
    uses, makers = graph.uses(), {value: node for node in graph.nodes for value in node.outputs}
    chains, taken = [], set[Node]()
    for last in graph.nodes:
        parts = [last]
        while len(parts) < 3 and _is_convolution(parts[0]) and uses[x := parts[0].inputs[0]] == 1:
            if x not in makers or makers[x] in taken:
                break
            parts.insert(0, makers[x])
        layers = [*filter(None, map(_layer, parts))]
        if len(layers) == 3 and _is_chain(*layers) and _pays(layers, target):
            chains.append(Chain(tuple(parts), _fused(parts, layers)))
            taken.update(parts)
    return chains


def with_chains(graph: Graph, chains: Iterable[Chain]) -> Graph:
    """The graph itself is left as it was."""
    replaced: dict[Node, Node | None] = {}
    for (*earlier, last), fused in chains:
        replaced |= dict.fromkeys(earlier) | {last: fused}
    other = copy.copy(graph)
    other.nodes = [*filter(None, (replaced.get(node, node) for node in graph.nodes))]
    return other


def _is_convolution(node: Node) -> bool:
    is_float = all(value.dtype == FLOAT32 for value in node.inputs)
    return node.op == "group_conv2d" and attribute(node, "layout") == "NHWC" and is_float


def _layer(node: Node) -> GroupConv2d | None:
    """A convolution at a batch of one, provided that no other size is left for run time."""
    if not _is_convolution(node) or node.may_unfuse or attribute(node, "epilogue"):
        return None
    x, *operands = node.inputs
    shapes: list[Any] = [(1, *x.shape[1:]), *(value.shape for value in operands)]
    if attribute(node, "residual"):
        shapes[-1] = (1, *shapes[-1][1:])
    if names_in([shapes, node.attributes]) or any(0 in shape for shape in shapes):
        return None
    return GroupConv2d(**GroupConv2d.infer(*shapes, **node.attributes))


def _is_chain(expand: GroupConv2d, depthwise: GroupConv2d, project: GroupConv2d) -> bool:
    are_pointwise = all(
        layer.kernel == layer.stride == (1, 1) and layer.groups == 1 and not any(layer.padding)
        for layer in (expand, project)
    )
    is_depthwise = depthwise.groups == depthwise.in_channels == depthwise.out_channels
    is_plain = depthwise.dilation == (1, 1) and not (expand.residual or depthwise.residual)
    return are_pointwise and is_depthwise and is_plain


def _pays(layers: list[GroupConv2d], target: ResolvedTarget) -> bool:
    """The wide tensor must overflow L2, while the weights, read again for each row, stay in it."""
    (expand, depthwise, project), l2 = layers, target.device.l2
    wide = math.prod(depthwise.in_size) * depthwise.in_channels * FLOAT_BYTES
    weights = (expand.in_channels + project.out_channels) * expand.out_channels * FLOAT_BYTES
    shared_rows = (depthwise.kernel[0] - depthwise.stride[0]) * (target.threads - 1)
    has_room = depthwise.out_size[1] >= _NARROWEST and depthwise.out_size[0] >= 2 * target.threads
    repeats_little = 0 <= shared_rows <= _MOST_REPEATED * depthwise.in_size[0]
    return wide > l2 / 2 and weights <= l2 / 4 and has_room and repeats_little


def _fused(parts: list[Node], layers: list[GroupConv2d]) -> Node:
    operands: list[Value] = [parts[0].inputs[0]]
    for node, layer in zip(parts, layers, strict=True):
        _, weight, *addends = node.inputs
        zeros = [] if layer.bias else [constant(f"{node.name}.bias", np.zeros(layer.out_channels))]
        operands += [weight, *zeros, *addends]
    attributes = {
        "stride": layers[1].stride,
        "padding": layers[1].padding,
        "activations": tuple(layer.activation for layer in layers),
    }
    return Node("tuner.conv_chain", tuple(operands), parts[-1].outputs, attributes, parts[-1].name)
