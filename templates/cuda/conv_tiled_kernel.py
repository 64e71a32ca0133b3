"""The kernel of `conv_tiled`, whose docstring shows the loop nest."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tuner.codegen.builder import Builder, Tile
from tuner.codegen.expressions import Condition, Index, ceil_div, fma
from tuner.codegen.tensor import Tensor
from tuner.core.device import WARP
from tuner.core.space import Config
from tuner.ops.group_conv2d import GroupConv2d
from tuner.templates.cuda.banks import spread_over_banks
from tuner.templates.cuda.parts import below, each_element, finish, in_order, load_if, together
from tuner.templates.sizes import FLOAT_BYTES, count, round_up
from tuner.templates.summation import PRODUCTS, Sum

AXES = ("batch", "group", "output", "y", "x")


@dataclass(frozen=True)
class Split:
    """One axis of a block: so many threads, each with so many values."""

    threads: int
    tile: int
    is_strided: bool

    @property
    def size(self) -> int:
        return self.threads * self.tile

    @property
    def spacing(self) -> int:
        """The distance from one thread's first value to the next thread's."""
        return 1 if self.is_strided else self.tile

    def positions(self, place: Index) -> list[Index]:
        if self.is_strided:
            return [place + i * self.threads for i in range(self.tile)]
        return [place * self.tile + i for i in range(self.tile)]


class Tiling:
    """The shapes that a config gives a block."""

    def __init__(self, op: GroupConv2d, config: Config) -> None:
        self.splits = [
            Split(config[f"{axis}_threads"], config[f"{axis}_tile"], config.strided)
            for axis in AXES
        ]
        self.threads = math.prod(split.threads for split in self.splits)
        self.steps = config.input_step, config.tap_row_step, config.tap_step
        images, groups, outputs, *pixels = (split.size for split in self.splits)
        height, width = (
            (pixels[axis] - 1) * op.stride[axis]
            + (self.steps[1 + axis] - 1) * op.dilation[axis]
            + 1
            for axis in range(2)
        )
        # The patch is N, G, C, H, W; copying and storing it follow the order of x in memory.
        self.patch = dict(zip("NGCHW", (images, groups, self.steps[0], height, width), strict=True))
        self.order = "NHWGC" if op.channels_last else "NGCHW"
        # An odd innermost extent spreads neighbouring threads over the banks.
        *outer, inner = (self.patch[axis] for axis in self.order)
        self.shared_input = (*outer, inner | 1)
        self.shared_weight = (*self.steps, groups, outputs)


class TiledKernel:
    def __init__(self, k: Builder, op: GroupConv2d, config: Config, most_shared: int) -> None:
        self._most_shared = most_shared
        self.k, self.op, self.config, self.tiling = k, op, config, Tiling(op, config)
        self.x, self.y = (in_order(k[name], op.layout, "NCHW") for name in "xy")
        self.extents = (self.x.shape[0], op.groups, op.group_outputs, *op.out_size)

    def write(self) -> None:
        k, op, tiling, splits = self.k, self.op, self.tiling, self.tiling.splits
        weight = self._pack_weight()
        grid = [ceil_div(extent, s.size) for extent, s in zip(self.extents, splits, strict=True)]
        for block in k.parallel(*grid, block=tiling.threads):
            corner = [
                k.let(i * s.size, f"first_{a}") for i, s, a in zip(block, splits, AXES, strict=True)
            ]
            positions = self._thread_positions()
            patch, weights = self._shared_memory()
            tile = k.tile(*(split.tile for split in splits), fill=0.0)

            summing = Sum(k, tile.variables, op.terms(), PRODUCTS)
            for channel, tap_row, tap in self._stages(summing):
                self._stage_input(patch, corner, channel, tap_row, tap)
                self._stage_weight(weights, weight.at(0, tap_row, tap, 0, 0), corner, channel)
                k.barrier()
                self._multiply(tile, positions, patch, weights)
                k.barrier()
            summing.finish()
            self._store(tile, corner, positions)

    def _shared_memory(self) -> tuple[Tensor, Tensor]:
        """The patch, and the weights. Both are padded against bank conflicts.

        The patch is [image, group, channel, row, its phase, column, its phase]. A pixel's phase is
        its remainder by the stride. Each phase is stored apart, so that threads with neighbouring
        outputs read neighbouring words.
        """
        k, tiling, (down, across) = self.k, self.tiling, self.op.stride
        extents = tiling.patch | {
            "H": count(tiling.patch["H"], down),
            "h": min(tiling.patch["H"], down),
            "W": count(tiling.patch["W"], across),
            "w": min(tiling.patch["W"], across),
        }
        order, read = tiling.order.replace("H", "hH").replace("W", "wW"), self._first_reads()
        strides, size = spread_over_banks(
            [extents[axis] for axis in order], [read.get(axis, 0) for axis in order]
        )
        weight_strides, weight_size = spread_over_banks(
            tiling.shared_weight,
            [0, 0, 0, read["G"], read["O"]],
            lanes=math.gcd(tiling.shared_weight[-1], 4),  # which the compiler reads at once
        )
        if (round_up(size, WARP) + round_up(weight_size, WARP)) * FLOAT_BYTES > self._most_shared:
            return self._plain_patch(), k.shared("weights", *tiling.shared_weight)
        shape, steps = zip(*((extents[a], strides[order.index(a)]) for a in "NGCHhWw"), strict=True)
        return (
            k.shared("patch", size).strided(shape, steps),
            k.shared("weights", weight_size).strided(tiling.shared_weight, weight_strides),
        )

    def _first_reads(self) -> dict[str, Any]:
        """Along each of `AXES`, where the first value of each thread of the first warp lies."""
        places = np.unravel_index(range(min(self.tiling.threads, WARP)), self._thread_grid)
        return {
            axis: places[self._thread_order.index(number)] * self.tiling.splits[number].spacing
            for number, axis in enumerate("NGOHW")
        }

    def _plain_patch(self) -> Tensor:
        """The shared input patch in x's own order, for a config that leaves no room for padding."""
        tiling, (down, across) = self.tiling, self.op.stride
        plain = in_order(self.k.shared("patch", *tiling.shared_input), tiling.order, "NGCHW")
        *outer, row, column = plain.strides
        shape = (*plain.shape[:4], down, plain.shape[4], across)
        return plain.strided(shape, (*outer, row * down, row, column * across, column))

    def _by_phase(self, row: Index, column: Index) -> tuple[Index, ...]:
        down, across = self.op.stride
        return row // down, row % down, column // across, column % across

    @property
    def _thread_order(self) -> Sequence[int]:
        """The order of `AXES` among the threads, such that a warp runs along y's memory."""
        return (0, 3, 4, 1, 2) if self.op.channels_last else range(5)

    @property
    def _thread_grid(self) -> list[int]:
        return [self.tiling.splits[axis].threads for axis in self._thread_order]

    def _stages(self, summing: Sum) -> Iterator[tuple[Index, Index, Index]]:
        """The first input channel, kernel row and tap of each part of the sum that is staged."""
        (inputs, rows, taps), (height, width) = self.tiling.steps, self.op.kernel
        for channel in summing.range(
            self.op.group_inputs, step=inputs, name="input", terms_a_trip=inputs * height * width
        ):
            for tap_row in summing.range(
                height, step=rows, name="tap_row", terms_a_trip=inputs * rows * width
            ):
                for tap in summing.range(
                    width, step=taps, name="tap", terms_a_trip=inputs * rows * taps
                ):
                    yield channel, tap_row, tap

    def _pack_weight(self) -> Tensor:
        """packed[input, tap_row, tap, group, output]: the order in which a block stages it."""
        k, op = self.k, self.op
        shape = (op.group_inputs, *op.kernel, op.groups, op.group_outputs)
        with k.packing(k["weight"], *shape) as packed:
            for channel, row, tap, group, output in each_element(k, *shape):
                value = k["weight"][group * op.group_outputs + output, channel, row, tap]
                packed[channel, row, tap, group, output] = value
        return packed

    def _thread_positions(self) -> list[list[Index]]:
        """Where this thread's values lie along each axis."""
        order, splits = self._thread_order, self.tiling.splits
        places = self.k.unravel(self.k.thread, *self._thread_grid, name="place")
        return [splits[axis].positions(places[order.index(axis)]) for axis in range(5)]

    def _stage_input(
        self, patch: Tensor, corner: list[Index], channel: Index, tap_row: Index, tap: Index
    ) -> None:
        k, op, tiling = self.k, self.op, self.tiling
        top = corner[3] * op.stride[0] + tap_row * op.dilation[0] - op.padding[0]
        left = corner[4] * op.stride[1] + tap * op.dilation[1] - op.padding[1]
        for element in together(k, tiling.threads, *(tiling.patch[axis] for axis in tiling.order)):
            n, g, c, h, w = (element[tiling.order.index(axis)] for axis in "NGCHW")
            row, column = k.let(top + h, "row"), k.let(left + w, "column")
            is_inside = self._is_inside(0, corner[0] + n) & self._is_inside(1, corner[1] + g)
            is_inside &= below(channel + c, op.group_inputs, tiling.steps[0])
            is_inside &= (
                (row >= 0) & (row < op.in_size[0]) & (column >= 0) & (column < op.in_size[1])
            )
            value = self.x[
                corner[0] + n, (corner[1] + g) * op.group_inputs + channel + c, row, column
            ]
            patch[(n, g, c, *self._by_phase(h, w))] = load_if(k, is_inside, value)

    def _stage_weight(
        self, weights: Tensor, packed: Tensor, corner: list[Index], channel: Index
    ) -> None:
        k, tiling = self.k, self.tiling
        for c, r, t, g, o in together(k, tiling.threads, *tiling.shared_weight):
            is_inside = self._is_inside(1, corner[1] + g) & self._is_inside(2, corner[2] + o)
            is_inside &= below(channel + c, self.op.group_inputs, tiling.steps[0])
            value = packed[channel + c, r, t, corner[1] + g, corner[2] + o]
            weights[c, r, t, g, o] = load_if(k, is_inside, value)

    def _multiply(
        self, tile: Tile, positions: list[list[Index]], patch: Tensor, weights: Tensor
    ) -> None:
        k, op, steps, levels = self.k, self.op, self.tiling.steps, self.config.unroll
        images, groups, outputs, rows, columns = (list(enumerate(axis)) for axis in positions)
        for c in k.range(steps[0], unroll=steps[0] if levels > 2 else 1, name="c"):
            for r in k.range(steps[1], unroll=steps[1] if levels > 1 else 1, name="r"):
                for t in k.range(steps[2], unroll=steps[2] if levels > 0 else 1, name="t"):
                    tap = self._by_phase(r * op.dilation[0], t * op.dilation[1])
                    window = patch.at(0, 0, c, *tap)
                    factors = {
                        (g, o): k.let(weights[c, r, t, group, output], "factor")
                        for (g, group), (o, output) in itertools.product(groups, outputs)
                    }
                    for (n, image), (g, group), (y, row), (x, column) in itertools.product(
                        images, groups, rows, columns
                    ):
                        value = k.let(window[image, group, 0, row, 0, column, 0], "value")
                        for o, _ in outputs:
                            tile[n, g, o, y, x] = fma(value, factors[g, o], tile[n, g, o, y, x])

    def _store(self, tile: Tile, corner: list[Index], positions: list[list[Index]]) -> None:
        for cell in tile:
            place = [corner[axis] + positions[axis][i] for axis, i in enumerate(cell)]
            is_inside: Condition = True
            for axis, index in enumerate(place):
                is_inside &= self._is_inside(axis, index)
            image, group, output, row, column = place
            channel = group * self.op.group_outputs + output
            with self.k.when(is_inside):
                finish(self.k, self.op, self.y, (image, channel, row, column), tile[cell])

    def _is_inside(self, axis: int, index: Index) -> Condition:
        return below(index, self.extents[axis], self.tiling.splits[axis].size)
