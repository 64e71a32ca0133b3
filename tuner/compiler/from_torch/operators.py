"""The ATen operators that tuner takes, each as the ops that compute it.

A converter gets `Graph.apply`, then the node's arguments by their names in its schema.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from tuner.compiler.from_torch.views import VIEWS
from tuner.compiler.nodes import Value
from tuner.core.dims import Dim

aten = torch.ops.aten
Apply = Callable[..., Any]
Operators = Mapping[Any, Callable[..., Any]]


class LeftError(Exception):
    """A node stays with PyTorch, for the reason given."""


def _convolution(
    apply: Apply, *, input: Any, weight: Any, bias: Any, transposed: bool, **rest: Any
) -> Any:
    axes = len(weight.shape) - 2
    if transposed:
        raise LeftError("it is transposed")
    if axes == 3 and isinstance(input.shape[-3], Dim):
        raise LeftError("its depth is dynamic")
    geometry = {name: (rest[name] * axes)[:axes] for name in ("stride", "padding", "dilation")}
    if axes == 1:
        geometry = {name: value for name, (value,) in geometry.items()}
    op = {1: "tuner.conv1d", 2: "group_conv2d", 3: "conv3d"}[axes]
    return apply(op, input, weight, *filter(None, [bias]), groups=rest["groups"], **geometry)


def _linear(apply: Apply, x: Any, weight: Any) -> Any:
    if weight.data is None:
        return apply("tuner.dense_in_place", x, weight)
    return apply("dense", x, Value.constant(weight.name, weight.data.T))


def _gpu_linear(apply: Apply, x: Any, weight: Any) -> Any:
    """A GPU's dense kernels also serve a weight that may differ on every call."""
    if weight.data is None:
        return apply("dense", x, apply("transpose", weight, axes=[1, 0]))
    return _linear(apply, x, weight)


def _addmm(linear: Apply, apply: Apply, *, self: Any, mat1: Any, mat2: Any, **scales: float) -> Any:
    if (scales["alpha"], scales["beta"]) != (1, 1):
        raise LeftError("it is scaled")
    return apply("add", linear(apply, mat1, mat2), self)


def _batch_norm(
    apply: Apply, *, input: Any, weight: Any, bias: Any, eps: float, **rest: Any
) -> Any:
    statistics = rest["running_mean"], rest["running_var"]
    if any(value is not None and value.data is None for value in (weight, bias, *statistics)):
        raise LeftError("its statistics are not weights")
    (channels,) = statistics[0].shape
    affine = weight or [1] * channels, bias or [0] * channels
    return apply("batch_norm", input, *affine, *statistics, epsilon=eps)


def _gpu_batch_norm(
    apply: Apply, *, input: Any, weight: Any, bias: Any, eps: float, **rest: Any
) -> Any:
    """Convert a batch norm on a GPU.

    Nothing watches a GPU's buffers, so its scale and its shift are computed on each call.
    """
    deviation = apply("sqrt", apply("add", rest["running_var"], eps))
    scale = apply("divide", 1 if weight is None else weight, deviation)
    centre = apply("multiply", rest["running_mean"], scale)
    shift = apply("subtract", 0 if bias is None else bias, centre)
    each = (-1, *[1] * (len(input.shape) - 2))
    return _affine(apply, input, *(apply("reshape", term, to=each) for term in (scale, shift)))


def _arithmetic(op: str, apply: Apply, *, self: Any, other: Any, alpha: float = 1) -> Any:
    return apply(op, self, other if alpha == 1 else apply("multiply", other, alpha))


def _clip(apply: Apply, self: Any, low: float | None, high: float | None) -> Any:
    if low == math.inf or high == -math.inf:
        raise LeftError("it leaves nothing finite")
    low, high = (None if bound is None or math.isinf(bound) else bound for bound in (low, high))
    return apply("clip", self, min=low, max=high)


def _gelu(apply: Apply, *, self: Any, approximate: str) -> Any:
    return apply("gelu" if approximate == "none" else "tuner.gelu_tanh", self)


def _power(apply: Apply, *, self: Any, exponent: float) -> Any:
    if exponent not in (2, 3, 4):
        raise LeftError("its exponent is not a small whole number")
    return apply("tuner.power", self, exponent)


def _pool(op: str, apply: Apply, *, self: Any, kernel_size: Any, stride: Any, **rest: Any) -> Any:
    if len(self.shape) != 4 or rest.get("divisor_override"):
        raise LeftError("it has no batch, or a divisor of its own")
    options = {
        "padding": rest["padding"],
        "dilation": rest.get("dilation", 1),
        "ceil": rest["ceil_mode"],
    }
    options |= {"count_padding": rest["count_include_pad"]} if op == "avg_pool" else {}
    return apply(op, self, kernel=kernel_size, stride=stride or kernel_size, **options)


def _adaptive(op: str, apply: Apply, *, self: Any, output_size: list[int]) -> Any:
    if len(self.shape) != len(output_size) + 2:
        raise LeftError("it has no batch")
    return apply(op, self, output_size=output_size)


def is_pool(rank: int, axes: list[int]) -> bool:
    return rank >= 4 and sorted(axis % rank for axis in axes) == list(range(2, rank))


def _mean(apply: Apply, *, self: Any, dim: list[int] | None, keepdim: bool, dtype: Any) -> Any:
    """An adaptive pool to one element reaches the back end as a mean."""
    if not dim:
        raise LeftError("it is over all axes")
    if not is_pool(len(self.shape), dim):
        return apply("mean", self, axes=dim, keep=keepdim)
    y = apply("adaptive_avg_pool", self, output_size=1)
    return y if keepdim else apply("reshape", y, to=[[(0, 0)], [(0, 1)]])


def _pad(apply: Apply, *, self: Any, pad: list[int], value: float) -> Any:
    sides = [*pad, *[0] * (2 * len(self.shape) - len(pad))]
    return apply("pad", self, before=sides[-2::-2], after=sides[::-2], value=value)


def _attention(
    apply: Apply, *, query: Any, key: Any, value: Any, attn_mask: Any, **rest: Any
) -> Any:
    if rest["dropout_p"]:
        raise LeftError("it has dropout")
    masks = [
        apply("reshape", mask, to=(*[1] * (4 - len(mask.shape)), *mask.shape))
        for mask in filter(None, [attn_mask])
    ]
    options = {"causal": True, "align": "start"} if rest["is_causal"] else {}
    return apply("tuner.attention", query, key, value, *masks, scale=rest["scale"], **options)


def _affine(apply: Apply, y: Any, weight: Any, bias: Any) -> Any:
    y = y if weight is None else apply("multiply", y, weight)
    return y if bias is None else apply("add", y, bias)


def _layer_norm(apply: Apply, *, input: Any, weight: Any, bias: Any, **rest: Any) -> Any:
    y = apply("tuner.layer_norm", input, axis=-len(rest["normalized_shape"]), epsilon=rest["eps"])
    return _affine(apply, y, weight, bias)


def _group_norm(apply: Apply, *, input: Any, weight: Any, bias: Any, **rest: Any) -> Any:
    (batch, channels, *size), groups = input.shape, rest["group"]
    parts = apply("reshape", input, to=(batch, groups, channels // groups, *size))
    y = apply("tuner.layer_norm", parts, axis=2, epsilon=rest["eps"])
    each = (groups, -1, *[1] * len(size))
    y = _affine(apply, y, *(term and apply("reshape", term, to=each) for term in (weight, bias)))
    return apply("reshape", y, to=input.shape)


def _embedding(apply: Apply, *, weight: Any, indices: Any, **rest: Any) -> Any:
    return apply("tuner.gather", weight, indices, wraps=False)


def _to_copy(apply: Apply, *, self: Any, dtype: Any, memory_format: Any, **rest: Any) -> Any:
    return self if dtype != torch.bfloat16 else apply("tuner.cast", self, to="bfloat16")


def _unary(op: str, apply: Apply, *, self: Any) -> Any:
    return apply(op, self)


_UNARY = ("abs", "erf", "exp", "log", "log2", "relu", "sigmoid", "silu", "sqrt", "tanh")
_ARITHMETIC = {"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide"}

TUNED: dict[Any, Callable[..., Any]] = {
    aten.convolution.default: _convolution,
    aten.addmm.default: partial(_addmm, _linear),
    aten.mm.default: lambda apply, self, mat2: _linear(apply, self, mat2),
    aten.mean.dim: _mean,
    aten._adaptive_avg_pool2d.default: partial(_adaptive, "adaptive_avg_pool"),
    aten._adaptive_avg_pool3d.default: partial(_adaptive, "adaptive_avg_pool"),
    aten.adaptive_max_pool2d.default: partial(_adaptive, "adaptive_max_pool"),
    aten.adaptive_max_pool3d.default: partial(_adaptive, "adaptive_max_pool"),
}
"""The three families that version 0.1 tuned."""

ARITHMETIC = {getattr(aten, name).Tensor: op for name, op in _ARITHMETIC.items()}
BATCH_NORM = aten._native_batch_norm_legit_no_training.default
LINEAR = (aten.addmm.default, aten.mm.default)
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
GPU_ATTENTION = aten._scaled_dot_product_efficient_attention.default
EMBEDDING = aten.embedding.default

_OF_TRANSFORMERS: dict[Any, Callable[..., Any]] = {
    ATTENTION: _attention,
    EMBEDDING: _embedding,
    aten.native_group_norm.default: _group_norm,
    aten.native_layer_norm.default: _layer_norm,
}
ANCHORS = {*TUNED, *_OF_TRANSFORMERS, GPU_ATTENTION}
"""A piece of a graph is worth taking only if it has one of these."""

OPERATORS: dict[Any, Callable[..., Any]] = {
    **TUNED,
    **_OF_TRANSFORMERS,
    **VIEWS,
    **{getattr(aten, op).default: partial(_unary, op) for op in _UNARY},
    **{target: partial(_arithmetic, op) for target, op in ARITHMETIC.items()},
    **{getattr(aten, name).Scalar: partial(_arithmetic, op) for name, op in _ARITHMETIC.items()},
    BATCH_NORM: _batch_norm,
    aten._to_copy.default: _to_copy,
    aten.bmm.default: lambda apply, self, mat2: apply("matmul", self, mat2),
    aten.neg.default: partial(_unary, "negative"),
    aten.pow.Tensor_Scalar: _power,
    aten.rsqrt.default: lambda apply, self: apply("divide", 1, apply("sqrt", self)),
    aten._softmax.default: lambda apply, self, dim, half_to_float: apply("softmax", self, axis=dim),
    aten.avg_pool2d.default: partial(_pool, "avg_pool"),
    aten.cat.default: lambda apply, tensors, dim: apply("concatenate", *tensors, axis=dim),
    aten.clamp.default: lambda apply, self, min, max: _clip(apply, self, min, max),
    aten.clone.default: lambda apply, self, memory_format: self,
    aten.constant_pad_nd.default: _pad,
    aten.gelu.default: _gelu,
    aten.hardsigmoid.default: partial(_unary, "hard_sigmoid"),
    aten.hardswish.default: lambda apply, self: apply(
        "multiply", self, apply("hard_sigmoid", self)
    ),
    aten.hardtanh.default: lambda apply, self, min_val, max_val: _clip(
        apply, self, min_val, max_val
    ),
    aten.leaky_relu.default: lambda apply, self, negative_slope: apply(
        "leaky_relu", self, alpha=negative_slope
    ),
    aten.max_pool2d_with_indices.default: partial(_pool, "max_pool"),
}

GPU_OPERATORS: Operators = {
    **OPERATORS,
    aten.addmm.default: partial(_addmm, _gpu_linear),
    aten.mm.default: lambda apply, self, mat2: _gpu_linear(apply, self, mat2),
    BATCH_NORM: _gpu_batch_norm,
    GPU_ATTENTION: lambda apply, attn_bias, **rest: _attention(apply, attn_mask=attn_bias, **rest),
}
