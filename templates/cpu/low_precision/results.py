"""Turns a tile's sums into a layer's result: scales, bias, residual, activation, and rounding."""

from collections.abc import Sequence

from tuner.codegen import expressions as e
from tuner.codegen.builder import Builder
from tuner.codegen.expressions import Expr, Index
from tuner.codegen.tensor import Tensor
from tuner.core.dtypes import FLOAT32, INT16, INT32
from tuner.ops.low_precision import BYTES, LowPrecisionOp
from tuner.ops.quantising import limits_of
from tuner.templates.activation import activate
from tuner.templates.cpu.low_precision.inputs import (
    Inputs,
    at_least,
    clamped,
    copy_images,
    nearest_bits,
)
from tuner.templates.cpu.low_precision.words import Arithmetic, Panels
from tuner.templates.epilogue import residual_beside, store_result
from tuner.templates.sizes import count

_CLAMPS = {"none": (), "relu": (0.0,), "relu6": (0.0, 6.0)}
_MOST_VECTORS = 8


class Results:
    """Scales a tile's sums, applies the epilogue, and stores them.

    `y` has its channels last. Call `open` in each task, and `begin` for each tile's channels.

    What belongs to those channels is then in scratch, which leaves the registers to the sums.
    """

    def __init__(
        self, k: Builder, op: LowPrecisionOp, arithmetic: Arithmetic, lanes: int, threads: int
    ) -> None:
        self._k, self._op, self._arithmetic, self._lanes = k, op, arithmetic, lanes
        self.y = k["y"]
        if not op.channels_last:
            batch, channels, *size = k["y"].shape
            self.y = k.scratch("moved_y", batch, *size, channels, dtype=k["y"].dtype)
        self._floats = k.scratch("factors", threads, 2, _MOST_VECTORS, lanes)
        self._integers = k.scratch("offsets", threads, _MOST_VECTORS, lanes, dtype=INT32)
        self._is_narrow = op.output_format in BYTES
        # Then y's scale joins the others, and the activation the bounds of its dtype.
        self._is_folded = self._is_narrow and op.activation in _CLAMPS

    def open(self, inputs: Inputs) -> None:
        k, op, self._inputs = self._k, self._op, inputs
        if not self._is_narrow:
            return
        self._reciprocal = k.let(1.0 / k["y_scale"][()], "reciprocal")
        unit = self._reciprocal if self._is_folded else e.constant(1)
        self._factor = unit
        if op.residual:
            self._residual_step = k.let(k["residual_scale"][()] * unit, "step")
            zero = e.cast(k["residual_zero"][()], FLOAT32)
            self._residual_offset = k.let(-zero * self._residual_step, "offset")
        if op.round_sums:
            self._factor = k.let(1.0 / k["sums_scale"][()], "reciprocal")
            self._sums_step = k.let(k["sums_scale"][()] * unit, "step")
            self._sums_bounds = self._bounds_around("sums_zero")
        origin = nearest_bits(-e.cast(k["y_zero"][()], FLOAT32))
        self._bits_of_origin = k.let(origin, "origin")
        low, high = self._bounds_around("y_zero")
        # A scale below zero would turn the activation's bounds round.
        ends = [bound * self._reciprocal for bound in _CLAMPS.get(op.activation, ())]
        if ends and self._is_folded:
            far = ends[1] if ends[1:] else self._reciprocal * float("inf")
            low, high = (
                e.maximum(low, e.minimum(ends[0], far)),
                e.minimum(high, e.maximum(ends[0], far)),
            )
        self._bounds = k.let(low, "least"), k.let(high, "most")

    def begin(self, channel: Index, width: int, panels: Panels, own: Tensor) -> None:
        k, op, lanes = self._k, self._op, self._lanes
        floats, integers = self._floats.part(k.thread), self._integers.part(k.thread)
        for v in range(count(width, lanes)):

            def of_channels(name: str, v: int = v) -> Expr:
                return k[name].load(channel + v * lanes, lanes=lanes, active=width - v * lanes)

            if not self._arithmetic.is_centred:
                integers.store(v, 0, value=panels.sums(own, v) * -self._inputs.zero)
            elif op.weight_zeros:
                zeros = e.cast(of_channels("weight_zero"), INT32) & 0xFFFF
                integers.store(v, 0, value=zeros * 0x10001)
            if op.output_format == "int32":
                continue
            factor = self._factor if self._is_narrow else e.constant(1)
            bias = e.cast(of_channels("bias"), FLOAT32) if op.bias else e.constant(0, lanes)
            bias *= factor
            if self._is_narrow and op.residual and not op.round_sums:
                bias += self._residual_offset
            floats.store(1, v, 0, value=bias)
            if op.is_integer:
                floats.store(
                    0, v, 0, value=of_channels("weight_scale") * self._inputs.scale * factor
                )

    def start(self, v: int) -> Expr:
        """What a vector's sums begin at."""
        if self._arithmetic.is_centred:
            return e.constant(0, self._lanes, INT32 if self._op.is_integer else FLOAT32)
        return self._integers.load(self._k.thread, v, 0, lanes=self._lanes)

    def centred(self, weights: Expr, v: Index, is_half_empty: bool = False) -> Expr:
        """Weights less their zero points. The padding in a word's second half must stay zero."""
        if not self._op.weight_zeros:
            return weights
        zeros = self._integers.load(self._k.thread, v, 0, lanes=self._lanes)
        return weights - e.bitcast(zeros & 0xFFFF if is_half_empty else zeros, INT16)

    def store(self, y: Tensor, sums: Sequence[Expr], width: int) -> None:
        """`y` views one row's channels, from the tile's first on."""
        k, op, lanes = self._k, self._op, self._lanes
        if op.output_format == "int32":
            for v, total in enumerate(sums):
                y.store(v * lanes, value=total, active=width - v * lanes)
            return
        if not self._is_narrow:
            for v, total in enumerate(sums):
                store_result(k, op, y, (v * lanes,), self._scaled(total, v), width - v * lanes)
            return
        least, most = limits_of(op.output_format)
        for v in range(0, len(sums), 2):  # two vectors are narrowed for little more than one
            steps = [self._rounded(y, sums[n], n, width) for n in range(v, min(v + 2, len(sums)))]
            joined = e.shuffle(range(len(steps) * lanes), *steps)
            # LLVM turns this clamp into the packs that narrow it.
            value = e.cast(e.minimum(e.maximum(joined, least), most), y.dtype)
            y.store(v * lanes, value=value, active=width - v * lanes)

    def finish(self) -> None:
        """Copy the result to channels first, if the op wants that. Call it after the last stage."""
        if not self._op.channels_last:
            copy_images(self._k, self.y, self._k["y"].permute(0, 2, 3, 1))

    def _scaled(self, total: Expr, v: int) -> Expr:
        scale, bias = (
            self._floats.load(self._k.thread, n, v, 0, lanes=self._lanes) for n in (0, 1)
        )
        return e.fma(e.cast(total, FLOAT32), scale, bias) if self._op.is_integer else total + bias

    def _rounded(self, y: Tensor, total: Expr, v: int, width: int) -> Expr:
        """The result with its zero point. It may still be above the dtype's range."""
        k, op, lanes, value = self._k, self._op, self._lanes, self._scaled(total, v)
        if op.round_sums:
            steps = e.round_to_even(clamped(k, value, *self._sums_bounds))
            value = e.fma(steps, self._sums_step, self._residual_offset)
        if op.residual:
            given = residual_beside(k, y).load(v * lanes, lanes=lanes, active=width - v * lanes)
            value = e.fma(e.cast(e.cast(given, INT32), FLOAT32), self._residual_step, value)
        if not self._is_folded:
            value = activate(k, op.activation, value) * self._reciprocal
        low, high = self._bounds
        is_bounded = self._is_folded and op.activation != "none"
        value = clamped(k, value, low, high) if is_bounded else at_least(k, value, low)
        return k.let(nearest_bits(value) - self._bits_of_origin, "steps")

    def _bounds_around(self, name: str) -> tuple[Expr, Expr]:
        """The steps from a zero point to each end of the dtype."""
        zero, (low, high) = e.cast(self._k[name][()], FLOAT32), limits_of(self._op.output_format)
        return self._k.let(low - zero, "least"), self._k.let(high - zero, "most")
