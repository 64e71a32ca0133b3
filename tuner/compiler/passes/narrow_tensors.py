"""Keeps tensors in their narrow formats between layers.

max_pool(dequantize(x))                     ->   dequantize(max_pool(x)), and other moves
quantize(dequantize(x))                     ->   x
quantize(layer)                             ->   the layer, with an 8-bit result
quantize(layer + dequantize(residual))      ->   likewise, with that residual
dequantize(quantize(x))                     ->   fake_quantize(x), which fuses with its like
"""

from dataclasses import replace

import numpy as np

from tuner.compiler.nodes import Node, Value
from tuner.compiler.passes.rewriter import Rewriter, scalar_of
from tuner.compiler.passes.rewriting import (
    FORMATTED,
    attribute,
    channel_axis,
    constant,
    operands_of,
)
from tuner.core.dtypes import FLOAT32
from tuner.core.tensor_type import TensorType
from tuner.ops.low_precision import BYTES, HALVES

_MOVES = ("reshape", "transpose", "slice", "shuffle_channels", "concatenate")
_MAXIMA = ("max_pool", "adaptive_max_pool")


def is_for_the_tensor(node: Node) -> bool:
    """Whether a node converts to or from 8 bits, with one scale and one zero point."""
    x, scale, zero = node.inputs
    has_one = {*scale.shape, *zero.shape} <= {1} and x.shape == node.output.shape
    return has_one and zero.dtype.name in BYTES


def _agree(first: Node, second: Node) -> bool:
    """Whether two nodes have the same scales and zero points."""
    return all(
        a is b or (a.dtype == b.dtype and scalar_of(a) is not None and scalar_of(a) == scalar_of(b))
        for a, b in zip(first.inputs[1:], second.inputs[1:], strict=True)
    )


def _scalars(r: Rewriter, node: Node) -> list[Value]:
    return [r.view(parameter, ()) for parameter in node.inputs[1:]]


def _on(r: Rewriter, node: Node, *inputs: Value) -> Value:
    """The same node on other inputs, whose dtype its result has."""
    y = Value(node.output.name, TensorType(node.output.shape, inputs[0].dtype))
    return r.add(replace(node, inputs=inputs, outputs=(y,))).output


def move_while_narrow(r: Rewriter, node: Node) -> Value | None:
    if node.op == "tuner.gather":
        return _gather_while_narrow(r, node)
    if node.op not in (*_MOVES, *_MAXIMA):
        return None
    moved = node.inputs if node.op == "concatenate" else node.inputs[:1]
    sources = [*filter(None, (r.maker(value, "tuner.dequantize") for value in moved))]
    if len(sources) < len(moved) or sources[0].inputs[0].data is not None:
        return None
    if not all(is_for_the_tensor(source) and _agree(source, sources[0]) for source in sources):
        return None
    if node.op in _MAXIMA and not (scalar_of(sources[0].inputs[1]) or 0) > 0:
        return None
    y = _on(r, node, *(source.inputs[0] for source in sources), *node.inputs[len(moved) :])
    return r.apply("tuner.dequantize", y, *_scalars(r, sources[0]))


def _gather_while_narrow(r: Rewriter, node: Node) -> Value | None:
    """Move a gather before the widening of its table, so that only its rows are widened."""
    table, indices = r.unviewed(node.inputs[0]), node.inputs[1]  # blocks have an axis of their own
    source = r.maker(table, "tuner.dequantize", "tuner.cast")
    if not source or attribute(node, "axis") != 0 or source.inputs[0].shape != table.shape:
        return None
    if table.shape[:1] != node.inputs[0].shape[:1]:
        return None
    if source.inputs[0].dtype.name not in (*BYTES, *HALVES) or table.dtype != FLOAT32:
        return None

    def looked_up(value: Value) -> Value:
        if len(value.shape) < len(table.shape):
            return value
        if value.shape[0] != table.shape[0]:
            return r.view(value, value.shape[1:])
        return r.apply("tuner.gather", value, indices, **node.attributes)

    return r.apply(source.op, *map(looked_up, source.inputs), **source.attributes)


def cancel_rounding(r: Rewriter, node: Node) -> Value | None:
    source = r.maker(node.inputs[0], "tuner.dequantize") if node.op == "tuner.quantize" else None
    if not source or not (is_for_the_tensor(node) and is_for_the_tensor(source)):
        return None
    return source.inputs[0] if _agree(node, source) and scalar_of(node.inputs[1]) else None


def absorb_rounding(r: Rewriter, node: Node) -> Value | None:
    if node.op != "tuner.quantize" or not is_for_the_tensor(node):
        return None
    if layer := _integer_layer(r, node.inputs[0]):
        x, weight, parameters, bias = operands_of(layer)
        inputs = x, weight, *parameters, *_scalars(r, node), *bias
        return _with_result(r, layer, node, inputs, {})
    total = r.unviewed(node.inputs[0], private=True)
    if (addition := r.maker(total)) is None or addition.op != "add" or r.uses(total) > 1:
        return None
    for sums, residual in (addition.inputs, addition.inputs[::-1]):
        if y := _with_residual(r, node, sums, residual, attribute(addition, "activation")):
            return y
    return None


def _integer_layer(r: Rewriter, value: Value, has_floats: bool = True) -> Node | None:
    """The one that computes a value for a single reader, if it has no residual yet."""
    value = r.unviewed(value, private=True)
    layer = r.maker(value)
    if not layer or layer.op not in FORMATTED or r.uses(value) > 1 or attribute(layer, "epilogue"):
        return None
    is_integer = layer.inputs[0].dtype.is_integer or attribute(layer, "quantize_input") == "tensor"
    is_plain = all(len(addend.shape) == 1 for addend in operands_of(layer).addends)
    return layer if is_integer and is_plain and value.dtype.is_float == has_floats else None


def _with_residual(
    r: Rewriter, rounding: Node, sums: Value, residual: Value, activation: str
) -> Value | None:
    """The sums may have been rounded before the addition, as in a QDQ file."""
    other, own = (r.maker(value, "tuner.dequantize") for value in (residual, sums))
    layer = _integer_layer(r, own.inputs[0] if own else sums, has_floats=not own)
    if not (layer and other) or r.uses(sums) > 1 or sums.shape != residual.shape:
        return None
    for source in filter(None, (own, other)):
        if not is_for_the_tensor(source) or source.inputs[0].dtype != rounding.output.dtype:
            return None
    shape = layer.output.shape
    if attribute(layer, "activation") != "none" or channel_axis(layer) != len(shape) - 1:
        return None
    x, weight, parameters, bias = operands_of(layer)
    if own and not _agree(own, replace(own, inputs=(x, *parameters[-2:]))):
        return None
    earlier, of_sums = (parameters[:-2], parameters[-2:]) if own else (parameters, ())
    later = *_scalars(r, rounding), *_scalars(r, other), *of_sums
    inputs = x, weight, *earlier, *later, *bias, r.view(other.inputs[0], shape)
    changes = {"residual": True, "round_sums": bool(own), "activation": activation}
    return _with_result(r, layer, rounding, inputs, changes)


def _with_result(
    r: Rewriter, layer: Node, rounding: Node, inputs: tuple[Value, ...], changes: dict[str, object]
) -> Value:
    dtype = rounding.output.dtype
    y = Value(layer.output.name, TensorType(layer.output.shape, dtype))
    attributes = layer.attributes | changes | {"output_dtype": dtype.name}
    return r.add(Node(layer.op, inputs, (y,), attributes, layer.name)).output


def join_rounding(r: Rewriter, node: Node) -> Value | None:
    source = r.maker(node.inputs[0], "tuner.quantize") if node.op == "tuner.dequantize" else None
    if not source or not _agree(source, node) or r.uses(node.inputs[0]) > 1:
        return None
    x, scale, zero = source.inputs
    if zero.data is None:
        return None
    real_zero = constant(zero.name, np.asarray(zero.data))
    return r.apply("tuner.fake_quantize", x, scale, real_zero, to=zero.dtype.name)
