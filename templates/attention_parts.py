"""What the attention templates share: views of the operands, and the running softmax's steps."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tuner.codegen import expressions as e
from tuner.codegen.approximations import polynomial
from tuner.codegen.builder import Builder
from tuner.codegen.expressions import Expr, Index
from tuner.codegen.tensor import Tensor
from tuner.core.fields import known
from tuner.core.tensor_type import TensorType
from tuner.ops.attention import OPERANDS, Attention, AttentionSizes, order_of
from tuner.templates.functions import FUNCTIONS
from tuner.templates.template import Template

LOWEST = float(np.finfo(np.float32).min)
"""Where a running maximum starts. Unlike -inf, it can be taken from a masked score."""

_ROUNDER = 1.5 * 2**23 + 127  # adding this leaves a power's biased exponent in the low bits
_LEAST_POWER = -127 * math.log(2)  # whose biased exponent is that of zero
# 2^r for |r| <= 1/2, with a relative error about 1e-7.
_EXP2 = (1.0, 0.69314700, 0.24022242, 0.05550734, 0.00967151, 0.00132647)


class AttentionTemplate(Template[Attention]):
    ops = ("tuner.attention",)
    any_shape = True

    def takes_sizes(self, inputs: Mapping[str, TensorType]) -> bool:
        return all(isinstance(inputs[name].shape[3], int) for name in OPERANDS)

    def applies(self) -> bool:
        return 0 not in known(self.op.sizes())[1:]

    @cached_property
    def sizes(self) -> AttentionSizes:
        """The typical ones."""
        return AttentionSizes(*(max(size, 1) for size in known(self.op.sizes())))


class Head(NamedTuple):
    """One head of one sequence. Each tensor is [position, value], and the mask [query, key]."""

    query: Tensor
    key: Tensor
    value: Tensor
    y: Tensor
    mask: Tensor | None


class Operands:
    """A kernel's tensors, whatever their layouts, and its `sizes` as indices."""

    def __init__(self, k: Builder, op: Attention) -> None:
        self._k, self._op = k, op
        names = zip((*OPERANDS, "y"), op.layout, strict=True)
        query, key, value, y = self._views = [k[n].permute(*order_of(own)) for n, own in names]
        heads, kv_heads = op.heads or (query.shape[1], key.shape[1])
        self.sizes = AttentionSizes(
            y.shape[0], heads, kv_heads, query.shape[2], key.shape[2], key.shape[3], value.shape[3]
        )

    def head(self, b: Index, head: Index) -> Head:
        own = self._k.let(head * self.sizes.kv_heads // self.sizes.heads, "kv_head")
        heads = zip((head, own, own, head), (*self._op.first_heads, 0), strict=True)
        query, key, value, y = (
            view.part(b, number + first)
            for view, (number, first) in zip(self._views, heads, strict=True)
        )
        if not self._op.mask:
            return Head(query, key, value, y, None)
        mask = self._k["mask"]
        strides = map(self._unless_repeated, mask.shape, mask.strides)
        return Head(query, key, value, y, mask.strided(mask.shape, [*strides]).part(b, head))

    def visible(self, b: Index, first: Index, last: Index) -> tuple[Index, Index]:
        """The keys that some query from `first` to `last` may see, as (start, stop)."""
        k, op, stop = self._k, self._op, self._length(b)
        if op.causal:
            stop = e.maximum(e.minimum(self.position(b, last) + 1, stop), 0)
        start = e.maximum(self.position(b, first) - op.window + 1, 0) if op.window else 0
        return k.let(start, "first_key"), k.let(stop, "last_key")

    def position(self, b: Index, query: Index) -> Index:
        """Return a query's position among the keys, which may be negative."""
        if self._op.starts:
            return query + e.clamp_index(self._k["starts"][b], self.sizes.keys + 1)
        return query + (self._length(b) - self.sizes.queries if self._op.align == "end" else 0)

    def _length(self, b: Index) -> Index:
        keys: Index = self.sizes.keys
        return e.clamp_index(self._k["lengths"][b], keys + 1) if self._op.lengths else keys

    def _unless_repeated(self, extent: Index, stride: Index) -> Index:
        if isinstance(extent, int):
            return 0 if extent == 1 else stride
        return self._k.let(e.minimum(extent - 1, 1) * stride, "mask_stride")


def capped(k: Builder, op: Attention, score: Expr) -> Expr:
    if not op.softcap:
        return score
    return FUNCTIONS["tanh"](k.let(score * (1 / op.softcap), "score")) * op.softcap


def masked(op: Attention, score: Expr, mask: Expr) -> Expr:
    return e.select(mask, score, op.fill) if mask.type.kind == "bool" else score + mask


def larger(a: Expr, b: Expr) -> Expr:
    """One instruction, unlike `maximum`. A NaN score still reaches the sum of the weights."""
    return e.select(a > b, a, b)


def weight_of(k: Builder, below_largest: Expr) -> Expr:
    """e to a power that is not positive. It is exactly 1 at 0, and exactly 0 at -inf."""
    x = k.let(below_largest, "power")
    x = k.let(e.select(x < _LEAST_POWER, _LEAST_POWER, x), "power")
    biased = k.let(e.fma(x, 1 / math.log(2), _ROUNDER), "biased")
    fraction = k.let(e.fma(x, 1 / math.log(2), _ROUNDER - biased), "fraction")
    return polynomial(fraction, _EXP2) * e.bitcast(e.bitcast(biased, "int32") << 23, "float32")


def normalised(op: Attention, sums: Expr, total: Expr, reciprocal: Expr) -> Expr:
    """A row's result, from its weighted sums and the `total` of its weights."""
    if op.zero_rows == "none":
        return sums * reciprocal
    is_zero = e.equal(total, 0.0) if op.zero_rows == "masked" else ~(total > 0.0)
    return e.select(is_zero, e.constant(0, sums.type.lanes), sums * reciprocal)
