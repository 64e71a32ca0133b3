"""The kernel of `conv_winograd`, whose docstring shows the loop nest."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tuner.codegen.builder import Builder
from tuner.codegen.expressions import (
    Expr,
    Index,
    absolute,
    constant,
    fma,
    logical_not,
    minimum,
    reduce_sum,
)
from tuner.codegen.tensor import Tensor
from tuner.core.space import Config
from tuner.ops.group_conv2d import GroupConv2d
from tuner.templates.cpu.blocking import Block, Blocks, parallel_blocks
from tuner.templates.cpu.microkernel import (
    LINE,
    Fetch,
    copy_transposed,
    multiply_panel,
    reduce_tree,
)
from tuner.templates.cpu.panels import TileWeights
from tuner.templates.cpu.winograd_transforms import Algorithm, Line, Transform
from tuner.templates.epilogue import store_result
from tuner.templates.sizes import count, round_up

SPLITS = {"patches": 0, "groups": 2, "outputs": 3}  # the outermost axis of the parallel loop


def patch_grid(op: GroupConv2d, algorithm: Algorithm) -> list[int]:
    return [count(extent, algorithm.outputs) for extent in op.out_size]


class _Panel(NamedTuple):
    """A panel of output channels, and its group's input: x[row, column, channel]."""

    x: Tensor
    group: Index
    output: Index  # its first channel, within the group
    first: Index  # and among all
    channels: int


class WinogradKernel:
    def __init__(
        self,
        k: Builder,
        op: GroupConv2d,
        algorithm: Algorithm,
        config: Config,
        panel_width: int,
        threads: int,
    ) -> None:
        self.k, self.op, self.config, self.threads = k, op, config, threads
        self.algorithm, self.grid = algorithm, patch_grid(op, algorithm)
        self.lanes, self.width = config.lanes, config.vectors * config.lanes
        self.patches, self.block = math.prod(self.grid), round_up(config.patch_block, config.rows)
        self.weight = self._pack_weight(panel_width)
        self.inputs = self._scratch("inputs", round_up(op.group_inputs, self.lanes))
        self.sums = self._scratch("sums", self.width)
        if not op.channels_last:
            self.staged_x = k.scratch("staged_x", threads, math.prod(op.in_size), op.group_inputs)
            self.staged_y = k.scratch("staged_y", threads, math.prod(op.out_size), self.width)

    def write(self) -> None:
        k, op = self.k, self.op
        axes = [
            Blocks(k["x"].shape[0], 1),
            Blocks(self.patches, self.block),
            Blocks(op.groups, 1),
            Blocks.of_tiles(op.group_outputs, self.config.output_block, self.width),
        ]
        for (image, _), patches, (group, _), outputs in parallel_blocks(
            k, axes, SPLITS[self.config.split]
        ):
            # Both are indexed by the patch's number in the image.
            inputs, sums = (
                t.part(k.thread).at(0, 0 - patches[0], 0) for t in (self.inputs, self.sums)
            )
            x = self._channels_last_x(image, group)
            self._transform_input(x, patches, inputs)
            for output, channels in k.tiles(op.group_outputs, self.width, outputs, name="output"):
                weight = TileWeights.find(self.weight, (group,), (output, channels), self.width)
                self._multiply(inputs, weight, sums, patches, channels)
                first = k.let(group * op.group_outputs + output, "channel")
                panel = _Panel(x, group, output, first, channels)
                if op.channels_last:
                    self._transform_output(sums, patches, k["y"].part(image).at(0, 0, first), panel)
                    continue
                staged, pixels = self.staged_y.part(k.thread), math.prod(op.out_size)
                self._transform_output(
                    sums, patches, staged.reshape(*op.out_size, self.width), panel
                )
                planes = k["y"].part(image, first).reshape(channels, pixels)
                copy_transposed(k, staged, planes, (pixels, channels), self.lanes)

    def _pack_weight(self, width: int) -> Tensor:
        """packed[group, panel, point, input, output], transformed; zeros past the last output."""
        k, op, side = self.k, self.op, self.algorithm.side
        panels = count(op.group_outputs, width)
        weight = k["weight"].reshape(op.groups, op.group_outputs, op.group_inputs, 3, 3)
        with k.packing(weight, op.groups, panels, side * side, op.group_inputs, width) as packed:
            for group, panel, channel in k.parallel(op.groups, panels, op.group_inputs):
                for lane in k.range(width, name="lane"):
                    taps, output = k.tile(3, 3, fill=0.0, name="tap"), panel * width + lane
                    with k.when(output < op.group_outputs):
                        for row, column in taps:
                            taps[row, column] = weight[group, output, channel, row, column]
                    for r, c, value in self._transform(self.algorithm.weights, taps.variables):
                        packed[group, panel, r * side + c, channel, lane] = value
        return packed

    def _channels_last_x(self, image: Index, group: Index) -> Tensor:
        k, op, first = self.k, self.op, group * self.op.group_inputs
        if op.channels_last:
            return k["x"].part(image).at(0, 0, first)
        staged, shape = self.staged_x.part(k.thread), (op.group_inputs, math.prod(op.in_size))
        copy_transposed(k, k["x"].part(image, first).reshape(*shape), staged, shape, self.lanes)
        return staged.reshape(*op.in_size, op.group_inputs)

    def _transform_input(self, x: Tensor, patches: Block, inputs: Tensor) -> None:
        k, (height, width), side = self.k, self.op.in_size, self.algorithm.side
        for patch, row, column in self._each_patch(patches):
            top = row * self.algorithm.stride - self.op.padding[0]
            left = column * self.algorithm.stride - self.op.padding[1]
            result = inputs.at(0, patch, 0)
            with k.when((top >= 0) & (top + side <= height) & (left >= 0) & (left + side <= width)):
                self._transform_patch(x, top, left, result, is_interior=True)
            with k.otherwise():
                self._transform_patch(x, top, left, result, is_interior=False)

    def _transform_patch(
        self, x: Tensor, top: Index, left: Index, result: Tensor, is_interior: bool
    ) -> None:
        k, (height, width), side = self.k, self.op.in_size, self.algorithm.side
        for channel, active in k.tiles(self.op.group_inputs, self.lanes, name="input"):
            source = x.at(top, left, channel)
            pixels = k.tile(side, side, fill=constant(0, self.lanes))
            for r, c in pixels:
                is_inside = (
                    (top + r >= 0) & (top + r < height) & (left + c >= 0) & (left + c < width)
                )
                with k.when(is_interior or is_inside):
                    pixels[r, c] = source.load(r, c, 0, lanes=self.lanes, active=active)
            for r, c, value in self._transform(self.algorithm.inputs, pixels.variables):
                result.store(r * side + c, 0, channel, value=value)

    def _multiply(
        self, inputs: Tensor, weight: TileWeights, sums: Tensor, patches: Block, channels: int
    ) -> None:
        k, config = self.k, self.config
        for point in k.range(self.algorithm.points, name="point"):
            for patch, rows in k.tiles(self.patches, config.rows, patches, name="patch"):
                tile = k.tile(rows, count(channels, self.lanes), fill=constant(0, self.lanes))
                x, result = (tensor.part(point).at(patch, 0) for tensor in (inputs, sums))
                panel, depth = weight.part(point), self.op.group_inputs
                fetch = self._fetch(panel, (patch - patches[0]) // config.rows)
                multiply_panel(k, tile, x, panel, depth, config.unroll, fetch, self.op.terms())
                for i, v in tile:
                    result.store(i, v * self.lanes, value=tile[i, v])

    def _fetch(self, panel: TileWeights, tile: Index) -> Fetch:
        if self.config.prefetch != "panel":
            return Fetch.steps_ahead(panel, self.config.prefetch)
        depth, tiles = self.op.group_inputs, count(min(self.block, self.patches), self.config.rows)
        return Fetch.next_rows(panel, depth, tile, tiles)

    def _transform_output(self, sums: Tensor, patches: Block, y: Tensor, panel: _Panel) -> None:
        k, op, algorithm, lanes = self.k, self.op, self.algorithm, self.lanes
        (height, width), side = op.out_size, algorithm.outputs
        for patch, top, left in self._each_patch(patches):
            for channel, active in k.tiles(panel.channels, lanes, name="output"):
                source, result = sums.at(0, patch, channel), y.at(top, left, channel)
                points = [source.load(at, 0, 0, lanes=lanes) for at in range(algorithm.points)]
                corners = []
                for r, c, value in self._transform(algorithm.back, points):
                    if algorithm.taps and {r, c} <= {0, side - 1}:
                        corners.append(value := k.let(value, "corner"))
                    has_row = r <= (height - 1) % side or top + r < height
                    with k.when(has_row & (c <= (width - 1) % side or left + c < width)):
                        self._store(result, (r, c, 0), value, panel.first + channel, active)
                if algorithm.taps:
                    # Between them, the corners have met every input of the patch.
                    total = reduce_sum(reduce_tree(corners, operator.add))
                    with k.when(logical_not(absolute(total) < math.inf)):
                        self._sum_plainly(algorithm.taps, y, (top, left), panel, (channel, active))

    def _sum_plainly(
        self, to_taps: Transform, y: Tensor, at: Sequence[Index], panel: _Panel, channels: Block
    ) -> None:
        """Compute a patch again, so that an infinity or a NaN spoils no further outputs."""
        k, op, lanes, (channel, active) = self.k, self.op, self.lanes, channels
        (height, width), side = op.in_size, self.algorithm.outputs
        weight = TileWeights.find(
            self.weight, (panel.group,), (panel.output + channel, lanes), lanes
        )
        for row in k.range(at[0], minimum(at[0] + side, op.out_size[0]), name="row"):
            for column in k.range(at[1], minimum(at[1] + side, op.out_size[1]), name="column"):
                total = k.variable(constant(0, lanes), "sum")
                for step in k.range(op.group_inputs, name="input"):
                    points = [
                        weight.vector(point, step, number=0, lanes=lanes)
                        for point in range(self.algorithm.points)
                    ]
                    for r, c, tap in self._transform(to_taps, points):
                        i, j = row + r - op.padding[0], column + c - op.padding[1]
                        with k.when((i >= 0) & (i < height) & (j >= 0) & (j < width)):
                            k.assign(total, fma(tap, panel.x[i, j, step], total))
                self._store(y, (row, column, channel), total, panel.first + channel, active)

    def _store(
        self, y: Tensor, at: Sequence[Index], total: Expr, channel: Index, active: int
    ) -> None:
        if self.op.bias:
            total += self.k["bias"].load(channel, lanes=self.lanes, active=active)
        store_result(self.k, self.op, y, at, total, active)

    def _each_patch(self, patches: Block) -> Iterator[tuple[Index, Index, Index]]:
        """Loop over a block's patches.

        Yield each one's number, and its first output row and column.
        """
        for patch, _ in self.k.tiles(self.patches, 1, patches, name="patch"):
            row, column = self.k.unravel(patch, *self.grid)
            yield patch, self.algorithm.outputs * row, self.algorithm.outputs * column

    def _transform(self, line: Transform, square: Line) -> Iterator[tuple[int, int, Expr]]:
        """Apply a transform along the rows of a flat square, then along its columns.

        It yields (row, column, value) a column at a time, which frees registers soonest.
        """
        side, let = math.isqrt(len(square)), self.k.let
        rows = [
            list(map(let, line(list(map(let, square[start : start + side])))))
            for start in range(0, len(square), side)
        ]
        for c, column in enumerate(zip(*rows, strict=True)):
            yield from ((r, c, value) for r, value in enumerate(line(column)))

    def _scratch(self, name: str, channels: int) -> Tensor:
        """[thread, point, patch, channel]. Points lie an odd number of cache lines apart, so that
        those which a transform touches fall in different sets."""
        points = self.algorithm.points
        pitch = (count(self.block * channels, LINE) | 1) * LINE
        memory = self.k.scratch(name, self.threads, points, pitch)
        return memory.strided(
            (self.threads, points, self.block, channels), (points * pitch, pitch, channels, 1)
        )
