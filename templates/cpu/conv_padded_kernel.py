"""The kernel of `conv_padded`, whose docstring shows the loop nest."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tuner.codegen.builder import Builder, Tile
from tuner.codegen.expressions import Index, ceil_div, constant, equal, maximum, minimum
from tuner.codegen.tensor import Tensor
from tuner.core.space import Config
from tuner.ops.group_conv2d import GroupConv2d
from tuner.templates.activation import activate
from tuner.templates.cpu.blocking import Block, Blocks, parallel_blocks
from tuner.templates.cpu.conv_tiling import taps_inside
from tuner.templates.cpu.microkernel import Fetch, multiply_panel
from tuner.templates.cpu.panels import TileWeights
from tuner.templates.cpu.staging import (
    copy_matrix,
    lengthwise,
    lengthwise_view,
    lengthwise_weight,
)
from tuner.templates.epilogue import store_result
from tuner.templates.sizes import count, round_up

SPLITS = {"pixels": 0, "outputs": 4}  # the outermost axis of the parallel loop


def staged_shape(op: GroupConv2d, rows: int, columns: int, lanes: int) -> tuple[int, int, int]:
    """Return the shape of the staged input for a block of outputs.

    Rows of padding are skipped, and so not stored.
    """
    height = min((rows - 1) * op.stride[0] + op.span[0], op.in_size[0])
    if columns >= op.out_size[1]:
        return height, op.padded_size[1], op.group_inputs
    return height, (columns - 1) * op.stride[1] + op.span[1] + 2 * lanes, op.group_inputs


class _Slab(NamedTuple):
    """A rectangle of the kernel's taps. `rows` and `taps` (its columns) are each (start, stop)."""

    number: Index
    rows: tuple[Index, Index]
    taps: tuple[Index, Index]


class PaddedKernel:
    def __init__(
        self, k: Builder, given: GroupConv2d, config: Config, panel_width: int, threads: int
    ) -> None:
        self.k, self.config, op = k, config, lengthwise(given)
        self.op, self.lanes, self.width = op, config.lanes, config.vectors * config.lanes
        self.x, self.y = (lengthwise_view(given, k[name]) for name in "xy")
        self.columns = round_up(config.column_block, config.pixels)
        self.has_whole_rows = self.columns >= op.out_size[1]
        is_whole_kernel = config.tap_block == math.prod(op.kernel)
        self.slabs = 1 if is_whole_kernel else op.kernel[0] * count(op.kernel[1], config.tap_block)
        self.weight = self._pack_weight(lengthwise_weight(given, k["weight"]), panel_width)
        shape = staged_shape(op, config.row_block, self.columns, self.lanes)
        self.staged = k.scratch("staged", threads, *shape)
        if self.slabs > 1 or not op.channels_last:
            self.sums = k.scratch("sums", threads, config.row_block, self.columns, self.width)

    def write(self) -> None:
        k, op, config = self.k, self.op, self.config
        axes = [
            Blocks(self.x.shape[0], 1),
            Blocks(op.groups, 1),
            Blocks(op.out_size[0], config.row_block),
            Blocks(op.out_size[1], self.columns),
            Blocks.of_tiles(op.group_outputs, config.output_block, self.width),
        ]
        for (image, _), (group, _), rows, columns, outputs in parallel_blocks(
            k, axes, SPLITS[config.split]
        ):
            x = self._stage(self.x.part(image).at(0, 0, group * op.group_inputs), rows, columns)
            for output, channels in k.tiles(op.group_outputs, self.width, outputs, name="output"):
                weight = TileWeights.find(self.weight, (group,), (output, channels), self.width)
                first = k.let(group * op.group_outputs + output, "channel")
                y = self.y.part(image).at(0, 0, first)
                self._panel(x, weight, y, (rows, columns), (first, channels))

    def _pack_weight(self, weight: Tensor, width: int) -> Tensor:
        """packed[group, panel, tap row, tap and input, output], with zeros past the last output."""
        k, op, (height, taps) = self.k, self.op, self.op.kernel
        panels, inputs = count(op.group_outputs, width), op.group_inputs
        with k.packing(weight, op.groups, panels, height, taps * inputs, width) as packed:
            for group, panel in k.parallel(op.groups, panels):
                first = k.let(group * op.group_outputs + panel * width, "first")
                outputs = k.let(minimum(op.group_outputs - panel * width, width), "outputs")
                for term in k.range(op.terms(), name="term"):
                    channel, row, tap = k.unravel(term, inputs, height, taps)
                    line = packed.part(group, panel, row, tap * inputs + channel)
                    for output in k.range(outputs, name="output"):
                        line[output] = weight[first + output, channel, row, tap]
                    for output in k.range(outputs, width, name="output"):
                        line[output] = 0.0
        return packed

    def _stage(self, x: Tensor, rows: Block, columns: Block) -> Tensor:
        """Copy a block's input to scratch memory, with padding.

        The copy is indexed as the image is: the padding is at columns outside it.
        """
        k, op, lanes, (height, width) = self.k, self.op, self.lanes, self.op.in_size
        first = rows[0] * op.stride[0] - op.padding[0]
        top = k.let(maximum(first, 0), "top")
        bottom = minimum(first + (rows[1] - 1) * op.stride[0] + op.span[0], height)
        left = k.let(columns[0] * op.stride[1] - op.padding[1], "left")
        right = left + (self.columns - 1) * op.stride[1] + op.span[1]
        margin = lanes  # for what is copied beyond the block, in whole vectors
        if self.has_whole_rows:
            right, margin = width + op.padding[3], 0
        staged = self.staged.part(k.thread).at(0 - top, margin - left, 0)
        inside = minimum(maximum(left, 0), width), maximum(minimum(right, width), 0)
        padding = []
        if op.padding[1] > 0:
            padding.append((left, minimum(right, 0)))
        if op.padding[3] > 0:
            padding.append((maximum(left, width), right))
        for row in k.range(top, bottom, name="row"):
            line = staged.part(row)
            with k.when(inside[0] < inside[1]):
                copy_matrix(k, x.part(row), line, (width, op.group_inputs), lanes, inside)
            for start, stop in padding:
                for column in k.range(start, stop, name="column"):
                    for channel, active in k.tiles(op.group_inputs, lanes):
                        line.store(column, channel, value=constant(0, lanes), active=active)
        return staged

    def _panel(
        self, x: Tensor, weight: TileWeights, y: Tensor, block: tuple[Block, Block], outputs: Block
    ) -> None:
        """One panel of a block's outputs. NCHW's go by way of the scratch, to be transposed."""
        k, op, config, (rows, columns) = self.k, self.op, self.config, block
        vectors, across = count(outputs[1], self.lanes), count(self.columns, config.pixels)
        for slab in self._slabs():
            for row, _ in k.tiles(op.out_size[0], 1, rows, name="row"):
                for column, pixels in k.tiles(op.out_size[1], config.pixels, columns):
                    tile = k.tile(pixels, vectors, fill=constant(0, self.lanes))
                    number = (row - rows[0]) * across + (column - columns[0]) // config.pixels
                    self._multiply(tile, x, weight, slab, (row, column), number)
                    self._finish(tile, slab, y, block, (row, column), outputs)
        if op.channels_last:
            return
        stop = minimum(columns[0] + columns[1], op.out_size[1])
        for row, _ in k.tiles(op.out_size[0], 1, rows, name="row"):
            sums = self.sums.part(k.thread, row - rows[0])
            if self.has_whole_rows:
                copy_matrix(k, sums, y.part(row), (op.out_size[1], outputs[1]), self.lanes)
                continue
            for length in {self.columns, op.out_size[1] % self.columns} - {0}:
                with k.when(equal(stop - columns[0], length)):
                    line = y.part(row).at(columns[0], 0)
                    copy_matrix(k, sums, line, (length, outputs[1]), self.lanes)

    def _slabs(self) -> Iterator[_Slab]:
        (height, width), size = self.op.kernel, self.config.tap_block
        if self.slabs == 1:
            yield _Slab(0, (0, height), (0, width))
            return
        for number in self.k.range(self.slabs, name="slab"):
            row, part = self.k.unravel(number, height, count(width, size))
            yield _Slab(number, (row, row + 1), (part * size, minimum(part * size + size, width)))

    def _multiply(
        self,
        tile: Tile,
        x: Tensor,
        weight: TileWeights,
        slab: _Slab,
        at: tuple[Index, Index],
        number: Index,
    ) -> None:
        """Add a slab's taps to the tile of this `number` in its block."""
        k, op, config, inputs = self.k, self.op, self.config, self.op.group_inputs
        top, left = (k.let(at[axis] * op.stride[axis] - op.padding[axis]) for axis in (0, 1))
        (first_row, last_row), (start, stop) = taps_inside(op, 0, top), slab.taps
        reach, dilation = (tile.shape[0] - 1) * op.stride[1], op.dilation[1]
        if max(op.padding[1::2]) > reach:  # some taps may meet nothing but padding in a whole tile
            start = maximum(start, ceil_div(maximum(0 - left - reach, 0), dilation))
            stop = minimum(stop, ceil_div(maximum(op.in_size[1] - left, 0), dilation))
        start, stop = k.let(start, "start"), k.let(stop, "stop")
        rows = maximum(slab.rows[0], first_row), minimum(slab.rows[1], last_row)
        for tap_row in k.range(*rows, name="tap_row"):
            line = x.part(top + tap_row * op.dilation[0])
            for tap in [start] if dilation == 1 else k.range(start, stop, name="tap"):
                depth = (stop - start) * inputs if dilation == 1 else inputs
                windows = line.at(left + tap * dilation, 0).strided(
                    (tile.shape[0], depth), (op.stride[1] * inputs, 1)
                )
                panel = weight.part(tap_row).at(tap * inputs, 0)
                fetch = self._fetch(panel, number)
                multiply_panel(k, tile, windows, panel, depth, config.unroll, fetch, op.terms())

    def _fetch(self, panel: TileWeights, tile: Index) -> Fetch:
        """Return the prefetch for a tile: its share of the next slab."""
        op, config = self.op, self.config
        if not config.prefetch:
            return Fetch.steps_ahead(panel, 0)
        tiles = config.row_block * count(self.columns, config.pixels)
        return Fetch.next_slab(panel, config.tap_block * op.group_inputs, tile, tiles)

    def _finish(
        self,
        tile: Tile,
        slab: _Slab,
        y: Tensor,
        block: tuple[Block, Block],
        at: tuple[Index, Index],
        outputs: Block,
    ) -> None:
        k, op, lanes, (first, channels) = self.k, self.op, self.lanes, outputs
        if self.slabs > 1 or not op.channels_last:
            sums = self.sums.part(k.thread, at[0] - block[0][0]).at(at[1] - block[1][0], 0)
        if self.slabs > 1:
            with k.when(slab.number > 0):
                for p, v in tile:
                    tile[p, v] += sums.load(p, v * lanes, lanes=lanes)
        with k.when(equal(slab.number, self.slabs - 1)):
            result = y.part(at[0]).at(at[1], 0)
            for p, v in tile:
                active = channels - v * lanes
                if op.bias:
                    tile[p, v] += k["bias"].load(first + v * lanes, lanes=lanes, active=active)
                if op.channels_last:
                    store_result(k, op, result, (p, v * lanes), tile[p, v], active)
                else:
                    sums.store(p, v * lanes, value=activate(k, op.activation, tile[p, v]))
        with k.otherwise():
            for p, v in tile if self.slabs > 1 else ():
                sums.store(p, v * lanes, value=tile[p, v])
