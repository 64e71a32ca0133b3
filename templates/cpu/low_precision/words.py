"""Products of narrow values, a 32-bit word of them in each lane, and weights packed for those.

    packed[group, panel, word, lane and term]       # a panel is one vector of output channels

The layout depends on no knob, so the kernels for all of a model's sizes share one copy.
"""

from dataclasses import dataclass
from functools import reduce

from tuner.codegen import expressions as e
from tuner.codegen.builder import Builder
from tuner.codegen.expressions import Condition, Expr, Index
from tuner.codegen.instructions import (
    DOT_BF16,
    DOT_S8,
    DOT_U8_S8,
    PAIR_DOT_S16,
    PAIR_DOT_U8_S8_SATURATING,
    Instruction,
)
from tuner.codegen.tensor import Tensor
from tuner.core.device import Device
from tuner.core.dtypes import BFLOAT16, INT8, INT16, INT32, UINT8, DType
from tuner.ops.low_precision import LowPrecisionOp
from tuner.templates.sizes import count

WORD_BYTES = 4
_LARGEST_PAIR = 128  # times 255, it fits in 16 bits


@dataclass(frozen=True)
class Arithmetic:
    """x is staged in `x_dtype`. Only a template that `is_guarded` gets a way that can saturate."""

    instruction: Instruction
    x_dtype: DType

    @classmethod
    def choose(cls, op: LowPrecisionOp, device: Device, is_guarded: bool = False) -> "Arithmetic":
        if not op.is_integer:
            return cls(DOT_BF16, BFLOAT16)
        if op.weight_format == "int8" and not op.weight_zeros:
            ways = [cls(DOT_U8_S8, UINT8), cls(DOT_S8, INT8)]
            if is_guarded:
                ways.append(cls(PAIR_DOT_U8_S8_SATURATING, UINT8))
            for way in ways:
                if way.instruction.is_native(device):
                    return way
        return IN_16_BITS

    @property
    def terms(self) -> int:
        """The number of terms in a word."""
        return WORD_BYTES // self.x_dtype.itemsize

    @property
    def is_centred(self) -> bool:
        """Whether the operands have room for their zero points to be taken off beforehand."""
        return self.terms == 2

    @property
    def can_saturate(self) -> bool:
        return self.instruction is PAIR_DOT_U8_S8_SATURATING

    def spread(self, staged: Tensor, *at: Index, lanes: int) -> Expr:
        """One word of x, in every lane."""
        word = e.bitcast(staged.load(*at, lanes=self.terms), INT32)
        return e.bitcast(e.broadcast(word, lanes), self.x_dtype)

    def add(self, sums: Expr, x: Expr, weights: Expr) -> Expr:
        if self.instruction is PAIR_DOT_S16:
            return sums + PAIR_DOT_S16(x, weights)
        if self.can_saturate:
            pairs = self.instruction(x, weights)
            return sums + PAIR_DOT_S16(pairs, e.constant(1, pairs.type.lanes, INT16))
        return self.instruction(sums, x, weights)


IN_16_BITS = Arithmetic(PAIR_DOT_S16, INT16)


class Panels:
    """A layer's packed weights. Their terms run along the kernel's rows, then columns, then inputs.

    With `pads_rows`, each row of the kernel begins a word. A last word has each channel's sum of
    weights, by which x's zero point is taken off afterwards. If the products can saturate, one more
    marks the channels on which they would.
    """

    def __init__(
        self,
        k: Builder,
        op: LowPrecisionOp,
        arithmetic: Arithmetic,
        shape: tuple[int, int],
        pads_rows: bool = False,
    ) -> None:
        """Pack a layer's weight into panels of words.

        `shape` is the groups that begin a panel, and the lanes.
        """
        channels, inputs, height, width = (*op.weight_shape(), 1, 1)[:4]
        (groups, self.lanes), terms = shape, arithmetic.terms
        row = count(width * inputs, terms) * terms if pads_rows else width * inputs
        self.words, self._arithmetic = count(height * row, terms), arithmetic
        outputs, size = channels // groups, self.lanes * terms
        weight = k["weight"].reshape(groups, outputs, inputs, height, width)
        extra = 0 if arithmetic.is_centred else 1 + arithmetic.can_saturate
        panels = count(outputs, self.lanes)
        with k.packing(k["weight"], groups, panels, self.words + extra, size) as self.packed:
            for group, panel in k.parallel(groups, panels):
                own = self.packed.part(group, panel)
                for word in k.range(self.words + extra, name="word"):
                    own.store(word, 0, value=e.constant(0, size, weight.dtype))
                for lane in k.range(e.minimum(outputs - panel * self.lanes, self.lanes)):
                    source = weight.part(group, panel * self.lanes + lane)
                    total = k.variable(e.constant(0, dtype=INT32), "total")
                    for tap in k.range(height * width, name="tap"):
                        r, s = k.unravel(tap, height, width)
                        for channel in k.range(inputs, name="channel"):
                            term = k.let(r * row + s * inputs + channel, "term")
                            value = k.let(source[channel, r, s], "weight")
                            own[term // terms, lane * terms + term % terms] = value
                            if extra:
                                k.assign(total, total + e.cast(value, INT32))
                    if extra:
                        own.store(self.words, lane * terms, value=e.bitcast(total, INT8))
                if arithmetic.can_saturate:
                    self._mark_wide_pairs(k, own)

    def _mark_wide_pairs(self, k: Builder, panel: Tensor) -> None:
        size = self.lanes * WORD_BYTES
        marks = k.variable(e.constant(0, size // 2, INT16), "marks")
        for word in k.range(self.words, name="word"):
            pairs = k.let(e.bitcast(panel.load(word, 0, lanes=size), INT16), "pairs")
            first, second = k.let(pairs << 8 >> 8, "first"), k.let(pairs >> 8, "second")
            # One weight alone always fits, and so does a pair of opposite signs.
            total = k.let(first + second, "total")
            excess = e.maximum(e.maximum(total, -total) - _LARGEST_PAIR, 0)
            k.assign(marks, e.maximum(marks, excess))
        panel.store(self.words + 1, 0, value=e.bitcast(marks, INT8))

    def has_wide_pairs(self, panels: Tensor, vectors: int) -> Condition:
        marks = (e.bitcast(self.load(panels, v, self.words + 1), INT32) for v in range(vectors))
        return e.reduce_max(reduce(e.maximum, marks)) > 0

    def at(self, group: Index, channel: Index) -> Tensor:
        """[vector, word, lane and term], from a channel that begins a panel."""
        return self.packed.part(group).at(channel // self.lanes, 0, 0)

    def load(self, panels: Tensor, vector: Index, word: Index) -> Expr:
        loaded = panels.load(vector, word, 0, lanes=self.lanes * self._arithmetic.terms)
        return e.cast(loaded, INT16) if self._arithmetic.x_dtype == INT16 else loaded

    def sums(self, panels: Tensor, vector: int) -> Expr:
        return e.bitcast(self.load(panels, vector, self.words), INT32)
