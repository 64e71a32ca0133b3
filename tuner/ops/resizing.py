"""Ops that repeat, pad or cut a tensor."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np

from tuner.core import dims
from tuner.core.bounds import MAX_EXTENT
from tuner.core.dims import Size
from tuner.core.dtypes import as_dtype
from tuner.core.fields import Dims, axis_of, one_of
from tuner.core.op import Array
from tuner.ops.formulas import functions as f
from tuner.ops.formulas.broadcasting import broadcast_read, clamped
from tuner.ops.formulas.defined import DefinedOp
from tuner.ops.formulas.values import Tensor, Value, as_extent, as_size
from tuner.ops.rearranging import ToShapeOp
from tuner.ops.registry import register_op
from tuner.ops.shaped import MovingOp, OneInputOp, broadcast_shapes


@register_op
class Broadcast(ToShapeOp, DefinedOp):
    """In a graph, `to` is by default the second input's shape."""

    name: ClassVar[str] = "broadcast"
    takes_output_shape: ClassVar[bool] = True

    def shape(self) -> Sequence[int]:
        wanted = self._wanted()
        if any(extent < 0 for extent in wanted):
            raise ValueError(f"{tuple(wanted)} is not a shape")
        return broadcast_shapes(self.shapes[0], wanted)

    def reference(self, x: Array, *lenders: Array) -> Array:
        return np.broadcast_to(x, self.shape())

    def define(self, shape: Sequence[Any], x: Tensor, *lenders: Tensor) -> Tensor:
        return f.tensor(shape, lambda *at: broadcast_read(x, at, shape))

    @classmethod
    def compiled_in(cls, attributes: Mapping[str, Any]) -> Any:
        return ()

    @classmethod
    def infer(cls, *shapes: Dims, **attributes: Any) -> dict[str, Any]:
        return {"shapes": shapes, "to": shapes[-1]} | attributes


@register_op
class Repeat(MovingOp, OneInputOp, DefinedOp):
    """Each element along `axis`, so many times, as NumPy's `repeat`. With no axis, the whole
    tensor so many times along each, as PyTorch's."""

    name: ClassVar[str] = "repeat"

    repeats: Dims
    axis: int | None = None

    def shape(self) -> Sequence[int]:
        if self.axis is not None:
            if len(self.repeats) != 1:
                raise ValueError("along one axis, `repeats` is one number")
            axis = axis_of(self.input, self.axis)
            return [n * self.repeats[0] if a == axis else n for a, n in enumerate(self.input)]
        if len(self.repeats) < len(self.input):
            raise ValueError("give an `axis`, or `repeats` for every one")
        extents = (*[1] * (len(self.repeats) - len(self.input)), *self.input)
        return [extent * times for extent, times in zip(extents, self.repeats, strict=True)]

    def reference(self, x: Array) -> Array:
        if self.axis is None:
            return np.tile(x, self.repeats)
        return np.repeat(x, self.repeats[0], self.axis)

    def define(self, x: Tensor) -> Tensor:
        """The copies have axes of their own, so that no index is divided."""
        if self.axis is not None:
            after = axis_of(self.input, self.axis) + 1
            shape = [*x.shape[:after], self.repeats[0], *x.shape[after:]]
            return f.tensor(shape, lambda *at: x[(*at[:after], *at[after + 1 :])])
        added = len(self.repeats) - len(x.shape)
        pairs = zip(self.repeats, (*[1] * added, *x.shape), strict=True)
        return f.tensor([n for pair in pairs for n in pair], lambda *at: x[at[1::2][added:]])


@register_op
class Pad(MovingOp, OneInputOp, DefinedOp):
    name: ClassVar[str] = "pad"

    before: Dims
    after: Dims
    mode: Annotated[str, one_of("constant", "edge", "reflect", "wrap")] = "constant"
    value: float = 0.0

    def shape(self) -> Sequence[int]:
        if not len(self.before) == len(self.after) == len(self.input):
            raise ValueError("`before` and `after` need a number for each axis")
        return list(map(sum, zip(self.before, self.input, self.after, strict=True)))

    def reference(self, x: Array) -> Array:
        options: Any = {"constant_values": self.value} if self.mode == "constant" else {}
        widths = list(zip(self.before, self.after, strict=True))
        return np.asarray(np.pad(x, widths, **{"mode": self.mode, **options}))

    def define(self, x: Tensor) -> Tensor:
        widths = list(zip(self.before, self.after, strict=True))
        if self.mode == "constant":
            return f.pad(x, widths, np.array(self.value).astype(as_dtype(self.dtype).numpy).item())

        def border(*at: Value) -> Value:
            sides = zip(at, x.shape, widths, strict=True)
            return x[tuple(self._source(i, n) if any(pair) else i for i, n, pair in sides)]

        return f.pad(x, widths, border)

    def _source(self, index: Value, extent: Any) -> Value:
        """The element that the border repeats at an index outside the tensor."""
        if self.mode != "reflect":
            return clamped(index if self.mode == "edge" else index % extent)
        period = as_extent(dims.maximum(2 * as_size(extent) - 2, 1))
        return f.minimum(index % period, period - index % period)


@register_op
class Slice(MovingOp, OneInputOp, DefinedOp):
    """`slices` has Python's (start, stop, step) for each of the first axes.

    Going backwards from before the first element, Python takes nothing. With `clamp_start` such a
    slice starts at the first element, as in ONNX.
    """

    name: ClassVar[str] = "slice"
    takes_output_shape: ClassVar[bool] = True

    slices: tuple[tuple[int | None, int | None, int | None], ...]
    clamp_start: bool = False

    def shape(self) -> Sequence[int]:
        if len(self.slices) > len(self.input):
            raise ValueError("there are more slices than axes")
        cut = map(_slice_length, self.input, self._slices())
        return *cut, *self.input[len(self.slices) :]

    def reference(self, x: Array) -> Array:
        return x[self._slices()]

    def define(self, shape: Sequence[Any], x: Tensor) -> Tensor:
        def element(*at: Value) -> Value:
            cut = map(_sliced_index, at, map(as_size, x.shape), self.slices)
            return x[(*cut, *at[len(self.slices) :])]

        return f.tensor(shape, element)

    @classmethod
    def compiled_in(cls, attributes: Mapping[str, Any]) -> Any:
        return [(start, step) for start, _, step in attributes["slices"]]

    def _slices(self) -> tuple[slice, ...]:
        return tuple(
            slice(max(start, -extent) if start and self.clamp_start else start, stop, step)
            for extent, (start, stop, step) in zip(self.input, self.slices, strict=False)
        )


def _sliced_index(index: Value, extent: Size, cut: tuple[int | None, ...]) -> Any:
    """Return the input's index for an index into a slice, which must not be empty."""
    start, _, step = (n and min(max(n, -MAX_EXTENT), MAX_EXTENT) for n in cut)
    step = step or 1
    if start is None:
        first = 0 if step > 0 else extent - 1
    elif start < 0:
        first = dims.maximum(extent + start, 0)
    else:
        first = start if step > 0 else dims.minimum(start, extent - 1)
    return index * step + as_extent(first)


def _slice_length(extent: int, cut: slice) -> int:
    """`len(range(extent)[cut])`, in arithmetic that can be traced."""
    step = 1 if cut.step is None else cut.step
    if step == 0:
        raise ValueError("a slice's step cannot be zero")
    first, last = (0, extent) if step > 0 else (extent - 1, -1)
    low, high = (first, last) if step > 0 else (last, first)

    def position(index: int | None, default: int) -> int:
        if index is None:
            return default
        return max(index + extent, low) if index < 0 else min(index, high)

    start, stop = position(cut.start, first), position(cut.stop, last)
    return max((stop - start + step - (1 if step > 0 else -1)) // step, 0)
