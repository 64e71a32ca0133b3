"""Turns some nodes of an ATen graph into a `Graph`, whose tensors lie as PyTorch's do."""

import operator
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from tuner.compiler.from_torch.operators import EMBEDDING, LINEAR, LeftError, Operators, aten
from tuner.compiler.from_torch.sizes import Symbols
from tuner.compiler.from_torch.views import RESHAPES, VIEWS
from tuner.compiler.graph import Graph
from tuner.compiler.nodes import Value
from tuner.core.dims import Dim, names_in
from tuner.core.dtypes import BFLOAT16, as_dtype
from tuner.core.fields import Dims


def example(node: fx.Node) -> Any:
    """The tensor, with no data, that tracing saw. Of several results, the first."""
    value = node.meta.get("val")
    return value[0] if isinstance(value, tuple | list) and value else value


def hint(size: Any) -> int:
    """What a size was in the call that was traced. Unlike `int`, it adds no guard."""
    return size if isinstance(size, int) else int(size.node.hint or 1)


def memory_of(node: fx.Node) -> object:
    """Equal for nodes whose tensors are views of the same memory."""
    tensor = example(node)
    is_plain = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    return StorageWeakRef(tensor.untyped_storage()) if is_plain else node


def memory_order(node: fx.Node) -> list[int]:
    """Return a node's axes, the slowest first. Later nodes were traced with these strides."""
    strides = list(map(hint, example(node).stride()))
    sizes = list(map(hint, example(node).shape))
    # An axis of one element may lie anywhere, and stays where it is.
    moved = iter(sorted((a for a, n in enumerate(sizes) if n != 1), key=lambda a: -strides[a]))
    return [axis if size == 1 else next(moved) for axis, size in enumerate(sizes)]


def typical_shape(node: fx.Node) -> Dims:
    return tuple(hint(example(node).shape[axis]) for axis in memory_order(node))


def arguments(node: Any) -> dict[str, Any]:
    """Return a node's arguments by their names in the operator's schema, with its defaults."""
    schema = node.target._schema.arguments
    given = dict(zip((item.name for item in schema), node.args, strict=False)) | dict(node.kwargs)
    return {item.name: given.get(item.name, item.default_value) for item in schema}


def tensor_inputs(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """Return the tensors that some nodes read, and do not make."""
    read = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
    made = set(nodes)
    return [n for n in read if n not in made and isinstance(example(n), torch.Tensor)]


def size_inputs(nodes: Sequence[fx.Node], weights: Collection[fx.Node]) -> list[fx.Node]:
    """The symbols that the nodes depend on, and that no input has as an extent."""
    symbols, sources = Symbols(nodes[0].graph), tensor_inputs(nodes)
    shapes = [symbols.shape(example(source).shape) for source in sources if source not in weights]
    given = [symbols.size(example(source)) for node in nodes for source in node.all_input_nodes]
    alone = {size.name for shape in shapes for size in shape if isinstance(size, Dim)}
    return [
        node for name, node in symbols.nodes.items() if name in names_in([shapes, given]) - alone
    ]


def translate(
    nodes: Sequence[fx.Node],
    outputs: Sequence[fx.Node],
    weights: Mapping[fx.Node, Any],
    operators: Operators,
) -> Graph:
    """Return a `Graph` that computes some nodes' `outputs`.

    Its inputs are the `tensor_inputs` that are not weights, each in its `memory_order`; and then
    for each of the `size_inputs` an empty matrix with so many rows.
    """
    graph, values, symbols = Graph(), dict[fx.Node, Any](), Symbols(nodes[0].graph)
    for source in tensor_inputs(nodes):
        if source in weights:
            values[source] = Value.constant(source.name, weights[source])
            continue
        order, shape = memory_order(source), symbols.shape(example(source).shape)
        value = graph.input(source.name, [shape[axis] for axis in order], dtype=dtype_of(source))
        values[source] = _transposed(graph, value, np.argsort(order).tolist())
    for source in size_inputs(nodes, weights):
        graph.input(source.name, [*symbols.shape([example(source)]), 0])

    widened: dict[fx.Node, Value] = {}

    def argument(node: fx.Node, source: fx.Node) -> Any:
        value = values[source] if source in values else symbols.size(example(source))
        takes_sizes = node.target in VIEWS or node.target is aten.native_group_norm.default
        if source not in values and not (node.target in RESHAPES or (value and takes_sizes)):
            raise LeftError("an argument is known only at run time")
        if not isinstance(value, Value) or value.dtype != BFLOAT16 or _reads_halves(node, source):
            return value
        if source not in widened:
            widened[source] = _cast(graph, value, "float32")
        return widened[source]

    for node in nodes:
        if node.target is operator.getitem:
            results = values[node.all_input_nodes[0]]
            values[node] = results[node.args[1]] if isinstance(results, tuple) else results
            continue
        given: Any = fx.node.map_arg(arguments(node), partial(argument, node))
        given = {
            name: list(value) if isinstance(value, list) else value for name, value in given.items()
        }
        values[node] = operators[node.target](partial(graph.apply, name=node.name), **given)
    for node in outputs:
        y = _transposed(graph, values[node], memory_order(node))
        graph.output(_cast(graph, y, dtype_of(node)))
    return graph


def _reads_halves(node: fx.Node, source: fx.Node) -> bool:
    """Every other operand is widened to float32, and a result is rounded only as it leaves."""
    if node.target in LINEAR:
        return source is node.args[-1] and source is not node.args[-2]
    return node.target is EMBEDDING or node.target in VIEWS


def _cast(graph: Graph, value: Value, dtype: str) -> Any:
    if value.dtype.name == dtype:
        return value
    if value.data is not None:
        return Value.constant(value.name, value.data.astype(as_dtype(dtype).numpy))
    return graph.apply("tuner.cast", value, to=dtype, name=value.name)


def dtype_of(node: fx.Node) -> str:
    return str(example(node).dtype).removeprefix("torch.")


def _transposed(graph: Graph, value: Value, axes: list[int]) -> Any:
    if axes == sorted(axes):
        return value
    return graph.apply("transpose", value, axes=axes, name=value.name)
