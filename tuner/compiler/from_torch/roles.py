"""Decides which of a module's own tensors are built into kernels, and which are read on each call.

A weight is packed or folded, and then has to be watched for changes. State, such as a cache or a
recurrent layer's last output, is an input like any other.
"""

from collections.abc import Collection, Iterable

import torch
from torch import fx

from tuner.compiler.from_torch.operators import ARITHMETIC, BATCH_NORM, LINEAR, aten
from tuner.compiler.from_torch.translation import example, hint, memory_of
from tuner.templates.cpu.dense_in_place import LONGEST_SUM

# Up to so many rows, reading a weight in place is quicker than checking it and reading its packed
# copy. A small weight is checked in no time, so it keeps its tuned kernel.
_FEW_ROWS = 24
_FEW_ROWS_OF_SUMS = 8  # for a weight (k, n), whose kernel keeps its sums in memory
_LARGE_WEIGHT = 1 << 16  # elements


def derived_from(graph: fx.Graph, tensors: Collection[fx.Node]) -> set[fx.Node]:
    """Return some inputs and the nodes computed from them alone, such as a batch norm's scale."""
    found = set(tensors)
    for node in graph.nodes:
        sources = node.all_input_nodes
        if (
            node.op == "call_function"
            and sources
            and found.issuperset(sources)
            and not node.is_impure()
        ):
            found.add(node)
    return {node for node in found if _has_fixed_shape(node)}


def ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes, and all that they are computed from."""
    found, pending = set[fx.Node](), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def weight_like(
    graph: fx.Graph, parameters: Collection[fx.Node], buffers: Collection[fx.Node], is_frozen: bool
) -> set[fx.Node]:
    """The buffers that are used as weights are. The rest are taken for state."""
    own, found = derived_from(graph, {*parameters, *buffers}), set[fx.Node]()
    for node in (node for node in graph.nodes if node not in own):
        is_layer = node.target in (aten.convolution.default, BATCH_NORM)
        if is_layer or (is_frozen and node.target in LINEAR):
            found |= ancestors(own.intersection(node.all_input_nodes)).intersection(buffers)
        # A batch norm that is spelt out has a scale and a shift that several buffers make up.
        elif len(sources := ancestors(_channel_terms(node, own)).intersection(buffers)) > 1:
            found |= sources
    return found


def is_read_in_place(layer: fx.Node) -> bool:
    """Whether a linear layer is one that the kernel which packs nothing is good for."""
    (rows, terms), matrix = example(_operand(layer, -2)).shape, example(second_matrix(layer))
    if matrix.dtype != torch.float32:
        return False
    if matrix.T.is_contiguous():
        return hint(rows) <= _FEW_ROWS
    has_few_rows = isinstance(rows, int) and rows <= _FEW_ROWS_OF_SUMS
    return has_few_rows and bool(matrix.is_contiguous() and terms <= LONGEST_SUM)


def better_left_in_place(graph: fx.Graph, weights: Collection[fx.Node]) -> set[fx.Node]:
    """The weights of linear layers that would cost more to watch than packing them gains."""
    stored = {memory_of(node) for node in weights if node.op == "placeholder"}
    return {
        matrix
        for layer in graph.nodes
        if layer.target in LINEAR and layer not in weights
        for matrix in [second_matrix(layer)]
        if matrix in weights and memory_of(matrix) in stored
        if example(matrix).numel() >= _LARGE_WEIGHT and is_read_in_place(layer)
    }


def second_matrix(layer: fx.Node) -> fx.Node:
    return _operand(layer, -1)


def _operand(layer: fx.Node, place: int) -> fx.Node:
    operand = layer.args[place]
    assert isinstance(operand, fx.Node)
    return operand


def _channel_terms(node: fx.Node, own: Collection[fx.Node]) -> list[fx.Node]:
    """What scales or shifts each channel on the way from a convolution to this node."""
    terms = list[fx.Node]()
    while node.target in ARITHMETIC:
        terms += [n for n in node.all_input_nodes if n in own and _is_per_channel(n, node)]
        if not (others := [n for n in node.all_input_nodes if n not in own]):
            break
        node = others[0]
    return terms if node.target is aten.convolution.default else []


def _is_per_channel(term: fx.Node, result: fx.Node) -> bool:
    pixel_axes, shape = example(result).ndim - 2, getattr(example(term), "shape", ())
    return all(size == 1 for size in shape[-pixel_axes:])


def _has_fixed_shape(node: fx.Node) -> bool:
    value = example(node)
    return not isinstance(value, torch.Tensor) or all(isinstance(n, int) for n in value.shape)
