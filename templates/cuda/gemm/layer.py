"""A layer as the matrix product `y[row, output] = sum(x[row, term] * weight[output, term])`.

A row is an output pixel, and its terms are its window. Each group is a product of its own. Dense
is the convolution of images of one pixel, and a signal is an image of one row.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from tuner.codegen.builder import Builder
from tuner.codegen.expressions import Condition, Index
from tuner.codegen.tensor import Tensor
from tuner.ops.conv1d import Conv1d
from tuner.ops.group_conv2d import GroupConv2d
from tuner.ops.weighted import WeightedOp
from tuner.templates.sizes import planned


class WindowAxis(NamedTuple):
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # of padding
    after: int = 0


class Window(NamedTuple):
    """Where a row's terms start in x, which may be in the padding."""

    corner: Tensor  # [channel, down, across]
    starts: tuple[Index, ...]


@dataclass(frozen=True)
class Layer:
    """The sizes of a layer, seen as a matrix product.

    `inputs` and `outputs` are the channels of one group, and `rows` are the typical ones.
    """

    rows: int
    groups: int
    inputs: int
    outputs: int
    axes: tuple[WindowAxis, WindowAxis]
    channels_last: bool

    @classmethod
    def of(cls, op: WeightedOp) -> "Layer":
        outputs, inputs, *_ = map(planned, op.inputs()["weight"])
        groups, axes = 1, [WindowAxis(), WindowAxis()]
        if isinstance(op, GroupConv2d):
            sides = op.padding[:2], op.padding[2:]
            groups, axes = op.groups, [*map(WindowAxis, op.kernel, op.stride, op.dilation, *sides)]
        elif isinstance(op, Conv1d):
            groups, axes[1] = op.groups, WindowAxis(op.kernel, op.stride, op.dilation, *op.sides)
        rows = math.prod(map(planned, op.outputs()["y"])) // outputs
        return cls(rows, groups, inputs, outputs // groups, (axes[0], axes[1]), op.channels_last)

    @property
    def taps(self) -> int:
        return self.axes[0].taps * self.axes[1].taps

    @property
    def terms(self) -> int:
        return self.inputs * self.taps

    def as_images(self, tensor: Tensor) -> Tensor:
        """An input or a result as [image, channel, down, across]."""
        if not self.channels_last:
            return tensor.reshape(*tensor.shape[:2], *(1, *tensor.shape[2:])[-2:])
        *pixels, channels = tensor.shape
        if all(axis == WindowAxis() for axis in self.axes):  # no row then needs a division
            pixels = [math.prod(pixels)]
        shape: Any = (pixels[0], *(1, 1, *pixels[1:])[-2:], channels)
        return tensor.reshape(*shape).permute(0, 3, 1, 2)

    def split_term(self, k: Builder, term: Index) -> tuple[Index, ...]:
        """A term's channel and its two taps. Terms run in the order of x's memory."""
        taps = [axis.taps for axis in self.axes]
        if not self.channels_last:
            return k.unravel(term, self.inputs, *taps, name="tap")
        down, across, channel = k.unravel(term, *taps, self.inputs, name="tap")
        return channel, down, across

    def window(self, k: Builder, x: Tensor, group: Index, pixel: tuple[Index, ...]) -> Window:
        """Return the window of x that one output pixel reads.

        `x` is as images, and `pixel` is the image, row and column of an output.
        """
        image, *place = pixel
        axes = zip(place, self.axes, strict=True)
        starts = tuple(k.let(at * axis.stride - axis.before, "start") for at, axis in axes)
        return Window(x.at(image, group * self.inputs, *starts).part(0), starts)

    def element(self, window: Window, term: tuple[Index, ...]) -> tuple[Tensor, Condition]:
        """The place of a window's term, and whether that misses the padding."""
        channel, *taps = term
        steps = [tap * axis.dilation for tap, axis in zip(taps, self.axes, strict=True)]
        is_inside: Condition = True
        for axis, start, step, extent in zip(
            self.axes, window.starts, steps, window.corner.shape[1:], strict=True
        ):
            is_inside &= not axis.before or start + step >= 0
            is_inside &= not axis.after or start + step < extent
        return window.corner.at(channel, *steps), is_inside


def pixel_grid(images: Tensor) -> tuple[Index, ...]:
    """The extents that rows run over."""
    return images.shape[0], *images.shape[2:]
