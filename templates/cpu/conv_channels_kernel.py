"""The kernel of `conv_channels`, whose docstring shows the loop nest."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tuner.codegen.builder import Builder, Tile
from tuner.codegen.expressions import Expr, Index, broadcast, constant, maximum, minimum, shuffle
from tuner.codegen.tensor import Tensor
from tuner.core.space import Config
from tuner.ops.group_conv2d import GroupConv2d
from tuner.templates.activation import activate
from tuner.templates.cpu.blocking import Block, Blocks, parallel_blocks
from tuner.templates.cpu.conv_tiling import (
    ChannelTiling,
    Columns,
    column_tiles,
    rolled_column_tiles,
    taps_inside,
)
from tuner.templates.cpu.microkernel import (
    LINE,
    Product,
    add_copies,
    copies_of,
    copy_transposed,
    multiply_add,
    sum_in,
    transpose,
)
from tuner.templates.cpu.panels import TileWeights
from tuner.templates.epilogue import store_result
from tuner.templates.sizes import count, round_up

_MOST_LINES = 16  # fetched ahead at once
PREFETCHES = ("none", "input", "weights", "both")
SPLITS = ("batch", "rows", "groups", "outputs")


def staged_shape(op: GroupConv2d, config: Config, tiling: ChannelTiling) -> tuple[int, int, int]:
    rows = min((config.row_block - 1) * op.stride[0] + op.span[0], op.in_size[0])
    return rows, op.in_size[1], min(tiling.groups, op.groups) * op.group_inputs


class _Channels(NamedTuple):
    """The channels of one tile, and the input that they read: x[row, column, channel]."""

    groups: Block
    outputs: Block
    x: Tensor


class ChannelsKernel:
    def __init__(
        self,
        k: Builder,
        op: GroupConv2d,
        config: Config,
        tiling: ChannelTiling,
        weight: Tensor,
        threads: int,
        most_sums: int,
    ) -> None:
        self.k, self.op, self.config, self.tiling = k, op, config, tiling
        self.x, self.y = (k[name].permute(*map(op.layout.index, "NHWC")) for name in "xy")
        self.most_sums = most_sums
        self.weight = weight
        if config.stage:
            self.staged = k.scratch("staged", threads, *staged_shape(op, config, tiling))

    def write(self) -> None:
        k, op, config, tiling = self.k, self.op, self.config, self.tiling
        axes = [
            Blocks(self.x.shape[0], 1),
            Blocks(op.out_size[0], config.row_block),
            Blocks.of_tiles(op.groups, config.group_block, tiling.groups),
            Blocks.of_tiles(op.group_outputs, config.output_block, tiling.outputs),
        ]
        for (image, _), rows, groups, outputs in parallel_blocks(
            k, axes, SPLITS.index(config.split)
        ):
            if config.outer == "channels":
                for channels in self._channels(image, rows, groups, outputs):
                    for row, columns in self._pixels(rows):
                        self._tile(image, row, columns, channels)
            else:
                for row, columns in self._pixels(rows):
                    for channels in self._channels(image, rows, groups, outputs):
                        self._tile(image, row, columns, channels)

    def _pixels(self, rows: Block) -> Iterator[tuple[Index, Columns]]:
        tiles = column_tiles if self.config.taps else rolled_column_tiles
        for row, _ in self.k.tiles(self.op.out_size[0], 1, rows, name="row"):
            yield from ((row, columns) for columns in tiles(self.k, self.op, self.config.pixels))

    def _channels(
        self, image: Index, rows: Block, group_block: Block, output_block: Block
    ) -> Iterator[_Channels]:
        k, op, tiling = self.k, self.op, self.tiling
        for group, groups in k.tiles(op.groups, tiling.groups, group_block, name="group"):
            x = self.x.part(image).at(0, 0, group * op.group_inputs)
            if self.config.stage:
                x = self._stage(x, rows, groups * op.group_inputs)
            for outputs in k.tiles(op.group_outputs, tiling.outputs, output_block, name="output"):
                yield _Channels((group, groups), outputs, x)

    def _stage(self, x: Tensor, rows: Block, channels: int) -> Tensor:
        """Copy what a block reads to where its channels are last and its pixels close together."""
        k, op, lanes = self.k, self.op, self.config.lanes
        first = rows[0] * op.stride[0] - op.padding[0]
        top = k.let(maximum(first, 0), "top")
        bottom = minimum(first + (rows[1] - 1) * op.stride[0] + op.span[0], op.in_size[0])
        staged = self.staged.part(k.thread).at(0 - top, 0, 0)
        for row in k.range(top, bottom, name="row"):
            if not op.channels_last:
                copy_transposed(
                    k, x.part(row).permute(1, 0), staged.part(row), (channels, op.in_size[1]), lanes
                )
                continue
            for column in k.range(op.in_size[1], name="column"):
                source, copy = x.part(row, column), staged.part(row, column)
                for channel, active in k.tiles(channels, lanes):
                    copy.store(
                        channel,
                        value=source.load(channel, lanes=lanes, active=active),
                        active=active,
                    )
        return staged

    def _tile(self, image: Index, row: Index, columns: Columns, channels: _Channels) -> None:
        k, op, tiling, lanes = self.k, self.op, self.tiling, self.config.lanes
        (group, groups), (output, outputs) = channels.groups, channels.outputs
        first = k.let(group * op.group_outputs + output, "channel")
        starts = range(0, groups * outputs, tiling.filled)
        widths = [min(tiling.filled, groups * outputs - start) for start in starts]

        tile = k.tile(columns.pixels, len(widths), fill=constant(0, lanes))
        for p, v in tile if op.bias else ():
            bias = k["bias"].load(first + starts[v], lanes=lanes, active=widths[v])
            tile[p, v] = tile[0, v] if p else bias

        most = min(self.most_sums // math.prod(tile.shape), op.kernel[1] if self.config.taps else 1)
        copies = copies_of(k, tile, most)  # each takes some of the taps
        self.summing = sum_in(k, copies, op.terms())
        top = k.let(row * op.stride[0] - op.padding[0], "top")
        left = k.let(columns.start * op.stride[1] - op.padding[1], "left")
        panel = self._weights(group, output, len(widths))
        for tap_row in self.summing.range(
            *taps_inside(op, 0, top),
            name="tap_row",
            terms_a_trip=op.kernel[1] * op.group_inputs,
            most_trips=op.kernel[0],
        ):
            self._prefetch(image, row, columns, channels, tap_row, panel)
            x = channels.x.part(top + tap_row * op.dilation[0]).at(left, 0)
            self._kernel_row(copies, columns, left, widths, x, panel.part(tap_row))
        self.summing.finish()
        add_copies(copies)

        y = self.y.part(image, row).at(columns.start, first)
        for v, (start, width) in enumerate(zip(starts, widths, strict=True)):
            self._store(y.at(0, start), [tile[p, v] for p in range(columns.pixels)], width)

    def _weights(self, group: Index, output: Index, vectors: int) -> TileWeights:
        """A tile's weights: [kernel row, input, tap, lane]."""
        lanes, width = self.config.lanes, self.config.vectors * self.config.lanes
        first = 0 if self.tiling.span > 1 else output
        leading = (group // self.tiling.groups,)
        return TileWeights.find(self.weight, leading, (first, vectors * lanes), width)

    def _prefetch(
        self,
        image: Index,
        row: Index,
        columns: Columns,
        channels: _Channels,
        tap_row: Index,
        panel: TileWeights,
    ) -> None:
        """Prefetch this step's share of what the next channels will read.

        The hardware cannot: channels last, the next pixel may be pages away.
        """
        k, op, config = self.k, self.op, self.config
        if config.prefetch in ("input", "both") and op.channels_last:
            depth = self.tiling.groups * op.group_inputs
            ahead = channels.groups[0] * op.group_inputs + max(depth, LINE)
            with k.when(
                tap_row >= op.kernel[0] - op.stride[0]
            ):  # the rows that are new to this one
                top = row * op.stride[0] - op.padding[0] + tap_row * op.dilation[0]
                x = self.x.part(image).at(top, columns.start * op.stride[1], ahead)
                for line in k.range(min(depth, _MOST_LINES * LINE), step=LINE, name="line"):
                    for column in range(columns.pixels * min(op.stride[1], op.kernel[1])):
                        x.prefetch(0, column, line)
        if config.prefetch in ("weights", "both"):
            size = op.terms() * panel.strip_width
            steps = config.row_block * count(op.out_size[1], config.pixels) * op.kernel[0]
            share = min(round_up(count(size, steps), LINE), _MOST_LINES * LINE)
            tile = (
                row % config.row_block * count(op.out_size[1], config.pixels)
                + columns.start // config.pixels
            )
            for strip, start in zip(panel.strips, panel.shares_ahead(op.terms()), strict=True):
                turn = tile * op.kernel[0] + tap_row
                following = strip.weights.reshape(size).at(start + turn * share)
                for line in range(0, share, LINE):
                    following.prefetch(line)

    def _kernel_row(
        self,
        copies: Sequence[Tile],
        columns: Columns,
        left: Index,
        widths: list[int],
        x: Tensor,
        weight: TileWeights,
    ) -> None:
        """Add one row of the kernel: x[column, channel] times weight[channel, tap, lane]."""
        op, config = self.op, self.config
        stride, dilation, width = op.stride[1], op.dilation[1], op.kernel[1]
        if not config.taps:
            taps = taps_inside(op, 1, left) if columns.edge else (width,)
            for tap in self.summing.range(
                *taps, name="tap", terms_a_trip=op.group_inputs, most_trips=width
            ):
                reads = [(p, 0, p * stride) for p in range(columns.pixels)]
                self._sum_inputs(
                    copies, [reads], widths, x.at(tap * dilation, 0), weight.at(0, tap, 0)
                )
            return
        runs = [
            [
                (p, tap, column)
                for p in range(columns.pixels)
                for tap in range(first, min(first + config.taps, width))
                for column in [p * stride + tap * dilation]
                if not columns.edge or 0 <= left + column < op.in_size[1]
            ]
            for first in range(0, width, config.taps)
        ]
        self._sum_inputs(copies, runs, widths, x, weight)

    def _sum_inputs(
        self,
        copies: Sequence[Tile],
        runs: Sequence[Sequence[tuple[int, int, int]]],
        widths: list[int],
        x: Tensor,
        weight: TileWeights,
    ) -> None:
        """A run lists (pixel, tap, input column); within one, each operand is loaded once."""
        lanes = self.config.lanes
        for channel, vectors in self._input_steps(len(widths)):
            for reads in runs:
                inputs = {
                    column: self._input(x, column, channel, vectors[0], widths[vectors[0]])
                    for column in sorted({column for _, _, column in reads})
                }
                weights = {
                    (tap, v): weight.vector(channel, tap, number=v, lanes=lanes)
                    for tap in {tap for _, tap, _ in reads}
                    for v in vectors
                }
                products = [
                    Product(copies[tap % len(copies)][p, v], inputs[column], weights[tap, v])
                    for p, tap, column in sorted(reads, key=lambda read: read[2])
                    for v in vectors
                ]
                multiply_add(self.k, products)

    def _input_steps(self, vectors: int) -> Iterator[tuple[Index, range]]:
        """Yield each input channel of a group, with the vectors that share its operand."""
        inputs = self.op.group_inputs
        if self.tiling.span == 1:
            taps = self.op.kernel[1] if self.config.taps else 1
            channels = self.summing.range(
                inputs, unroll=self.config.unroll, name="input", terms_a_trip=taps
            )
            return ((channel, range(vectors)) for channel in channels)
        return ((channel, range(v, v + 1)) for channel in range(inputs) for v in range(vectors))

    def _input(self, x: Tensor, column: int, channel: Index, vector: int, width: int) -> Expr:
        """A vector in which each lane holds the input `channel` of its own group."""
        op, span, lanes = self.op, self.tiling.span, self.config.lanes
        if span == 1:
            return broadcast(x[column, channel], lanes)
        assert isinstance(channel, int)  # a shuffle's pattern is fixed in the code
        inputs, groups = op.group_inputs, count(width, op.group_outputs)
        loaded = x.load(column, vector * span * inputs, lanes=lanes, active=groups * inputs)
        group_of = [min(lane // op.group_outputs, span - 1) for lane in range(lanes)]
        return shuffle([group * inputs + channel for group in group_of], loaded)

    def _store(self, y: Tensor, pixels: list[Expr], channels: int) -> None:
        lanes = self.config.lanes
        if self.op.channels_last:
            for p, pixel in enumerate(pixels):
                store_result(self.k, self.op, y, (p, 0), pixel, channels)
            return
        pixels = [activate(self.k, self.op.activation, pixel) for pixel in pixels]
        for start in range(0, len(pixels), lanes):
            lines = transpose(self.k, pixels[start : start + lanes])
            for channel in range(channels):
                y.store(start, channel, value=lines[channel], active=len(pixels) - start)
