"""Operators on integers that have scales and zero points.

Most are written as `dequantize`, a float op and `quantize`, just as a QDQ file has them. The passes
then make integer layers of both kinds of file.
"""

import copy
import math
import string
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tuner.compiler.from_onnx.operators import elementwise, matrices, windows
from tuner.compiler.from_onnx.site import (
    Converter,
    Site,
    Tensor,
    UnsupportedError,
    dtype_of,
)
from tuner.compiler.nodes import Value
from tuner.core.dims import is_known
from tuner.core.dtypes import FLOAT32, INT32, UINT8, DType
from tuner.core.fields import axis_of
from tuner.ops.quantising import as_signed, dynamic_range

_UNDER_A_BYTE = ("int2", "uint2", "int4", "uint4")


def _with_inputs(s: Site, inputs: Sequence[Tensor | None]) -> Site:
    """Return a copy of a site with other inputs, for another operator's converter."""
    other = copy.copy(s)
    other.inputs = inputs
    return other


def in_whole_bytes(s: Site) -> Site:
    """A graph has no narrower dtype."""
    return _with_inputs(
        s,
        [
            x.astype(np.int8) if isinstance(x, np.ndarray) and x.dtype.name in _UNDER_A_BYTE else x
            for x in s.inputs
        ],
    )


def _zero(s: Site, number: int, dtype: DType) -> Value:
    return s[number] if s.has(number) else Value.constant("zero", np.zeros((), dtype.numpy))


def _along(s: Site, parameter: Value, x: Value, axis: int) -> Value:
    """A scale or a zero point, for the tensor or for each place on an axis, ready to broadcast."""
    if math.prod(parameter.shape) == 1:
        return s.view(parameter)
    if len(parameter.shape) > 1:
        return parameter
    axis = axis_of(x.shape, axis)
    if is_known([x.shape[axis]]) and parameter.shape != (x.shape[axis],):
        problem = f"a scale or zero point has {parameter.shape[0]} values"
        raise ValueError(f"{problem}, but axis {axis} of {x.name} has {x.shape[axis]}")
    return s.view(parameter, -1, *[1] * (len(x.shape) - 1 - axis))


def by_block(s: Site, op: str, operands: Sequence[Value], axis: int, block: int) -> Any:
    """Apply a quantising or dequantising `op` in blocks along an axis.

    `operands` are x, a scale and a zero point. Those two have a value for each block.
    """
    x, *parameters = operands
    axis = axis_of(x.shape, axis)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if not isinstance(length, int):
        raise UnsupportedError("blocks along an axis of unknown size")
    blocks = -(-length // block)
    for given in (p for p in parameters if p.shape):
        if len(given.shape) != len(x.shape):
            wanted = *before, blocks, *after
            raise ValueError(f"a scale or zero point must have shape {wanted}, not {given.shape}")
        if given.shape[axis] != blocks:
            problem = f"{length} values are {blocks} blocks of {block}"
            raise ValueError(f"{problem}, but a scale or zero point has {given.shape[axis]}")
    if length % block:
        owners = Value.constant("blocks", np.arange(length) // block)
        spread = (
            s.apply("tuner.gather", p, owners, axis=axis) if p.shape else p for p in parameters
        )
        return s.apply(op, x, *spread)
    each = (s.view(p, *before, blocks, 1, *after) if p.shape else p for p in parameters)
    return s.view(s.apply(op, s.view(x, *before, blocks, block, *after), *each), *x.shape)


def _affine(s: Site, op: str, x: Value, zero: Value) -> Any:
    scale, axis = s.cast(s[1], FLOAT32), s.get("axis", 1)
    if s.get("block_size"):
        return by_block(s, op, [x, scale, zero], axis, s.get("block_size"))
    return s.apply(op, x, *(_along(s, parameter, x, axis) for parameter in (scale, zero)))


def _quantize(s: Site) -> Any:
    dtype = dtype_of(s.get("output_dtype")) if s.get("output_dtype") else UINT8
    return _affine(s, "tuner.quantize", s.cast(s[0], FLOAT32), _zero(s, 2, dtype))


def _dequantize(s: Site) -> Any:
    s = in_whole_bytes(s)
    y = _affine(s, "tuner.dequantize", s[0], _zero(s, 2, s[0].dtype))
    return s.cast(y, dtype_of(s.get("output_dtype"))) if s.get("output_dtype") else y


def _dynamic_quantize(s: Site) -> Any:
    scale, zero = dynamic_range(s.apply, s[0])
    return s.apply("tuner.quantize", s[0], scale, zero), scale, zero


def _real(s: Site, numbers: Sequence[int], axis: int = 1) -> Any:
    """Given the places of a tensor, its scale and its zero point."""
    x = s[numbers[0]]
    parameters = s[numbers[1]], _zero(s, numbers[2], x.dtype)
    return s.apply("tuner.dequantize", x, *(_along(s, p, x, axis) for p in parameters))


def _rounded(s: Site, y: Value, number: int, dtype: DType) -> Any:
    """Quantise a result, with the scale at input `number` and the zero point that follows it."""
    return s.apply("tuner.quantize", y, s.view(s[number]), s.view(_zero(s, number + 1, dtype)))


def _real_bias(s: Site, number: int) -> Any:
    """Return the bias as floats. Its unit is the product of the scales of x and the weight."""
    if not s.has(number):
        return None
    scale = s.apply("multiply", s.view(s[1], -1), s.view(s[4], -1))
    return s.apply("multiply", s.cast(s[number], FLOAT32), scale)


def _linear_conv(s: Site) -> Any:
    operands = _real(s, (0, 1, 2)), _real(s, (3, 4, 5), axis=0), _real_bias(s, 8)
    return _rounded(s, windows.OPERATORS["Conv"](_with_inputs(s, operands)), 6, s[0].dtype)


def _product(s: Site, x: Value, weight: Value, bias: Value | None = None) -> Any:
    y = matrices.matmul(s, x, weight)
    return y if bias is None else s.apply("add", y, bias)


def _linear_matmul(s: Site) -> Any:
    y = _product(s, _real(s, (0, 1, 2), axis=-2), _real(s, (3, 4, 5), axis=-1))
    return _rounded(s, y, 6, s[0].dtype)


def _linear_gemm(s: Site) -> Any:
    weight = _real(s, (3, 4, 5), axis=0 if s.get("transB") else 1)
    bias = _real_bias(s, 6)
    bias = s.apply("multiply", bias, s.get("alpha")) if bias and s.get("alpha", 1) != 1 else bias
    y = matrices.OPERATORS["Gemm"](_with_inputs(s, [_real(s, (0, 1, 2)), weight, bias]))
    return _rounded(s, y, 7, s[0].dtype) if s.has(7) else y


def _linear(converter: Converter, count: int, s: Site) -> Any:
    """Convert a QLinear operator: dequantise `count` inputs, apply `converter`, and quantise."""
    operands = [_real(s, range(3 * n, 3 * n + 3)) for n in range(count)]
    if s.get("channels_last"):
        last = len(s[0].shape) - 1
        x = s.transpose(operands[0], [0, last, *range(1, last)])
        y = s.transpose(converter(_with_inputs(s, [x])), [0, *range(2, last + 1), 1])
    else:
        y = converter(_with_inputs(s, operands))
    return _rounded(s, y, 3 * count, s[0].dtype)


def _softmax(s: Site) -> Any:
    """Convert the softmax inside QLinearSoftmax, whose default axis is the last in any opset."""
    x, axis = s[0], axis_of(s[0].shape, s.get("axis", -1))
    if s.get("opset", 13) >= 13:
        return s.apply("softmax", x, axis=axis)
    rows = s.reshape(x, [range(axis), range(axis, len(x.shape))])
    return s.view(s.apply("softmax", rows, axis=1), *x.shape)


def _linear_concat(s: Site) -> Any:
    parts = (_real(s, range(n, n + 3)) for n in range(2, len(s.inputs), 3))
    return _rounded(s, s.apply("concatenate", *parts, axis=s.get("axis")), 0, s[2].dtype)


def _dynamic_matmul(s: Site) -> Any:
    x = s.apply("tuner.dequantize", *_dynamic_quantize(s))
    return _product(s, x, _real(s, (1, 2, 3), axis=-1), s.optional(4))


def _matmul_to_float(s: Site) -> Any:
    return _product(s, _real(s, (0, 2, 4), axis=-1), _real(s, (1, 3, 5), axis=-1), s.optional(6))


def _integer_layer(s: Site, op: str, x: Value, weight: Value, **geometry: Any) -> Any:
    """The node's zero points follow x and the weight."""
    zero = _zero(s, 3, weight.dtype)
    if is_known(zero.shape) and math.prod(zero.shape) not in (1, weight.shape[0]):
        problem = f"the weight's zero point has shape {zero.shape}"
        raise ValueError(f"{problem}, but there are {weight.shape[0]} outputs")
    if weight.data is not None and zero.data is not None:
        signed, zeros = as_signed(weight.data), as_signed(zero.data)
        weight, zero = Value.constant(weight.name, signed), Value.constant(zero.name, zeros)
    has_zeros = bool(zero.data is None or zero.data.any())
    each = [s.apply("broadcast", s.view(zero, -1), to=weight.shape[:1])] if has_zeros else []
    formats = {
        "weight_dtype": weight.dtype.name,
        "output_dtype": "int32",
        "weight_zeros": has_zeros,
    }
    return s.apply(op, x, weight, *each, s.view(_zero(s, 2, x.dtype)), **formats, **geometry)


def _matmul_integer(s: Site) -> Any:
    x, weight = s[0], s[1]
    is_layer = len(weight.shape) == 2 and is_known([*weight.shape, x.shape[-1]])
    if is_layer and 0 not in weight.shape and math.prod(_zero(s, 2, x.dtype).shape) == 1:
        rows = s.reshape(x, [range(len(x.shape) - 1), [len(x.shape) - 1]])
        y = _integer_layer(s, "dense", rows, matrices.transposed(s, weight))
        return s.view(y, *x.shape[:-1], weight.shape[1])
    left, right = (
        s.apply("subtract", *(s.cast(v, INT32) for v in (m, _along(s, zero, m, axis))))
        for m, number, axis in ((x, 2, -2), (weight, 3, -1))
        for zero in [_zero(s, number, m.dtype)]
    )
    return _integer_product(s, left, right)


def _integer_product(s: Site, left: Value, right: Value) -> Any:
    """NumPy's matmul as an einsum, since `matmul` takes only floats."""
    batch = string.ascii_uppercase[: max(len(left.shape), len(right.shape), 2) - 2]
    rows, columns = "m" if left.shape[1:] else "", "n" if right.shape[1:] else ""
    first, second = (
        dict(zip((batch + own)[-len(m.shape) :], m.shape, strict=True))
        for m, own in ((left, rows + "k"), (right, "k" + columns))
    )
    for letter in (c for c in batch if c in first and c in second):
        if 1 in (first[letter], second[letter]):  # an axis that broadcasts is left out
            del (first if first[letter] == 1 else second)[letter]
    for letter in (c for c in first if c in second):
        s.require(first[letter], second[letter])
        s.require(second[letter], first[letter])
    operands = s.view(left, *first.values()), s.view(right, *second.values())
    equation = f"{''.join(first)},{''.join(second)}->{batch}{rows}{columns}"
    return s.apply("tuner.einsum", *operands, equation=equation)


def _conv_integer(s: Site) -> Any:
    x, weight, groups = s[0], s[1], s.get("group", 1)
    s.require(x.shape[1], weight.shape[1] * groups)
    stride, dilation, padding = s.get("strides"), s.get("dilations"), windows.padding_of(s)
    if len(x.shape) > 4:
        raise UnsupportedError("three dimensions")
    if is_line := len(x.shape) == 3:
        x, weight = (s.view(value, *value.shape[:2], 1, value.shape[2]) for value in (x, weight))
        stride, dilation = [1, *(stride or [1])], [1, *(dilation or [1])]
        padding = [0, padding[0], 0, padding[1]] if isinstance(padding, list) else padding
    geometry = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    y = _integer_layer(s, "group_conv2d", x, weight, **geometry)
    return s.reshape(y, [[0], [1], [3]]) if is_line else y


_OF_BOTH_DOMAINS: dict[str, Converter] = {
    "DequantizeLinear": _dequantize,
    "QuantizeLinear": _quantize,
}
_MICROSOFT: dict[str, Converter] = {
    **_OF_BOTH_DOMAINS,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "MatMulIntegerToFloat": _matmul_to_float,
    "QGemm": _linear_gemm,
    "QLinearAdd": partial(_linear, elementwise.OPERATORS["Add"], 2),
    "QLinearAveragePool": partial(_linear, windows.OPERATORS["AveragePool"], 1),
    "QLinearConcat": _linear_concat,
    "QLinearGlobalAveragePool": partial(_linear, windows.OPERATORS["GlobalAveragePool"], 1),
    "QLinearLeakyRelu": partial(_linear, elementwise.OPERATORS["LeakyRelu"], 1),
    "QLinearMul": partial(_linear, elementwise.OPERATORS["Mul"], 2),
    "QLinearSigmoid": partial(_linear, elementwise.OPERATORS["Sigmoid"], 1),
    "QLinearSoftmax": partial(_linear, _softmax, 1),
}
OPERATORS: dict[str, Converter] = {
    **_OF_BOTH_DOMAINS,
    **{f"com.microsoft.{name}": converter for name, converter in _MICROSOFT.items()},
    "ConvInteger": _conv_integer,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "MatMulInteger": _matmul_integer,
    "QLinearConv": _linear_conv,
    "QLinearMatMul": _linear_matmul,
}
