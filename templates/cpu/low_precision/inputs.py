"""Reads a layer's x in the form that its products take, quantising it on the way if need be."""

from collections.abc import Iterator

from tuner.codegen import expressions as e
from tuner.codegen.builder import Builder
from tuner.codegen.expressions import Expr, Index
from tuner.codegen.tensor import Tensor
from tuner.core.dtypes import FLOAT32, INT8, INT16, INT32, UINT8
from tuner.ops.low_precision import LowPrecisionOp
from tuner.templates.cpu.low_precision.words import Arithmetic
from tuner.templates.cpu.streaming import product

_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in a float32's low bits
_CHAINS = 4


def at_least(k: Builder, value: Expr, low: Expr | float) -> Expr:
    """Return the maximum of `value` and `low`, in one instruction. NaN gives `low`."""
    value = k.let(value, "value")
    return k.let(e.select(value > low, value, low), "value")


def clamped(k: Builder, value: Expr, low: Expr | float, high: Expr | float) -> Expr:
    value = at_least(k, value, low)
    return e.select(value < high, value, high)


def nearest_bits(value: Expr) -> Expr:
    """The nearest integer, plus a constant whose low 16 bits are zero. Beyond 2 ** 22 it no longer
    counts in ones, but still grows."""
    return e.bitcast(value + _ROUNDER, INT32)


def pieces(k: Builder, length: int, widest: int) -> Iterator[tuple[Index, int]]:
    """Cover a run in powers of two. AVX2 has no masks for bytes."""
    whole = length // widest * widest
    for start in k.range(whole, step=widest, name="at"):
        yield start, widest
    for bit in reversed(range(widest.bit_length() - 1)):
        if length >> bit & 1:
            yield length >> bit + 1 << bit + 1, 1 << bit


class Inputs:
    """Reads a layer's input, and converts it for the products.

    `x` has its channels last. After `open`, in each task, `scale` and `zero` are x's own.
    """

    def __init__(
        self, k: Builder, op: LowPrecisionOp, arithmetic: Arithmetic, lanes: int, threads: int
    ) -> None:
        self._k, self._op, self._arithmetic, self._threads = k, op, arithmetic, threads
        self._widest = lanes * arithmetic.terms
        self.x = k["x"] if op.channels_last else _with_channels_last(k)
        self._is_dynamic = op.quantize_input == "tensor"
        self._is_widened = arithmetic.x_dtype == INT16 and not self._is_dynamic
        if self._is_dynamic:
            self._ranges = _find_ranges(k, lanes, threads)

    def open(self) -> None:
        k = self._k
        if not self._op.is_integer:
            return
        if self._is_dynamic:
            self._open_range()
        else:
            self.scale = scale[()] if (scale := k.get("x_scale")) else e.constant(1)
            self._own_zero = k.let(e.cast(k["x_zero"][()], INT32), "zero")
        own, staged = UINT8 if self._is_dynamic else self.x.dtype, self._arithmetic.x_dtype
        # Between signed and unsigned bytes, flipping the top bit moves every value by 128.
        self._shift = {(INT8, UINT8): 128, (UINT8, INT8): -128}.get((own, staged), 0)
        self.zero = k.let(self._own_zero + self._shift, "zero")

    def load(self, x: Tensor, *at: Index, lanes: int) -> Expr:
        return self.centred(self.load_uncentred(x, *at, lanes=lanes))

    def load_uncentred(self, x: Tensor, *at: Index, lanes: int, active: int | None = None) -> Expr:
        value, dtype = x.load(*at, lanes=lanes, active=active), self._arithmetic.x_dtype
        if self._is_dynamic:
            steps = nearest_bits(clamped(self._k, value / self.scale, *self._bounds))
            return e.cast(steps if dtype == INT16 else steps + self.zero, dtype)
        if self._op.is_integer and self._shift:
            return e.bitcast(e.bitcast(value, UINT8) ^ 0x80, dtype)
        return e.cast(value, dtype)

    def centred(self, values: Expr) -> Expr:
        """Less x's zero point, if the products have room for that."""
        return values - e.cast(self.zero, INT16) if self._is_widened else values

    def padding(self, lanes: int, is_uncentred: bool = False) -> Expr:
        """What stands for zero."""
        if self._arithmetic.is_centred and not (is_uncentred and self._is_widened):
            return e.constant(0, lanes, self._arithmetic.x_dtype)
        return e.broadcast(e.cast(self.zero, self._arithmetic.x_dtype), lanes)

    def copy(self, source: Tensor, staged: Tensor, length: int) -> None:
        for at, lanes in pieces(self._k, length, self._widest):
            staged.store(at, value=self.load(source, at, lanes=lanes))

    def pad(self, staged: Tensor, length: int) -> None:
        for at, lanes in pieces(self._k, length, self._widest):
            staged.store(at, value=self.padding(lanes))

    def _open_range(self) -> None:
        k, (low, high) = self._k, (self._k.variable(0.0, name) for name in ("low", "high"))
        for part in k.range(self._threads, name="part"):
            k.assign(low, e.minimum(low, self._ranges[part, 0]))
            k.assign(high, e.maximum(high, self._ranges[part, 1]))
        self.scale = k.let(e.select(e.equal(high, low), 1.0, high - low) / 255.0, "scale")
        zero = k.let(e.round_to_even(clamped(k, -low / self.scale, 0.0, 255.0)), "zero")
        self._bounds = k.let(-zero, "least"), k.let(255.0 - zero, "most")
        self._own_zero = k.let(e.cast(zero, INT32), "zero")


def _find_ranges(k: Builder, lanes: int, threads: int) -> Tensor:
    """A stage that leaves the least and the greatest of each thread's share of x, and of zero."""
    size, width = product(k["x"].shape), _CHAINS * lanes
    x, ranges = k["x"].reshape(size), k.scratch("ranges", threads, 16, dtype=FLOAT32)
    for (part,) in k.parallel(threads):
        share = k.let(e.ceil_div(size, threads * width) * width, "share")
        low, high = (k.variable(e.constant(0, width), name) for name in ("low", "high"))
        for at, active in k.tiles(size, width, (part * share, share)):
            value = k.let(x.load(at, lanes=width, active=active), "value")
            k.assign(low, e.select(value < low, value, low))
            k.assign(high, e.select(value > high, value, high))
        ranges[part, 0], ranges[part, 1] = e.reduce_min(low), e.reduce_max(high)
    return ranges


def _with_channels_last(k: Builder) -> Tensor:
    batch, channels, height, width = k["x"].shape
    moved = k.scratch("moved_x", batch, height, width, channels, dtype=k["x"].dtype)
    copy_images(k, k["x"].permute(0, 2, 3, 1), moved)
    return moved


def copy_images(k: Builder, source: Tensor, copy: Tensor) -> None:
    """A stage that copies between two views of [image, row, column, channel]."""
    for image, row in k.parallel(*source.shape[:2]):
        for channel in k.range(source.shape[3], name="channel"):
            for column in k.range(source.shape[2], name="column"):
                copy[image, row, column, channel] = source[image, row, column, channel]
