"""NHWC 3x3 convolution on a CPU by Winograd's F(2x2, 3x3): 16 products in place of 36.

A patch is 4x4 inputs, which give 2x2 outputs.

    for block in parallel(batch, patches / patch_block, groups, outputs / output_block):
        inputs[16, patches, channels] = transform(each patch of the block)
        for panel in the block's outputs:
            for point in 16, `rows` patches at a time:
                sums[point, rows, panel] = inputs[point, rows, :] @ weight[point, :, panel]
            y[patch, panel] = activation(transform back(sums[:, patch]) + bias)

The transforms only add and subtract, so accuracy is that of a plain sum, and a NaN reaches the
same outputs. An infinite input, though, may give NaN where a plain sum gives infinity.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from tuner.codegen.builder import Builder
from tuner.codegen.expressions import Condition, Expr, Index, constant
from tuner.codegen.tensor import Tensor
from tuner.core.fields import known
from tuner.core.space import Config
from tuner.ops.group_conv2d import GroupConv2d
from tuner.templates.activation import activate
from tuner.templates.cpu.blocking import (
    MAX_STAGED_BYTES,
    Block,
    Blocks,
    balance,
    block_sizes,
    lanes_knob,
    narrowest_covering,
    parallel_blocks,
    too_many_registers,
)
from tuner.templates.cpu.microkernel import LINE, multiply_panel, registers_needed
from tuner.templates.registry import register_template
from tuner.templates.sizes import FLOAT_BYTES, count, filled, nearest, round_up
from tuner.templates.template import Knob, Template

Line = Sequence[Expr]
_POINTS = 16
_SPLITS = {"patches": 0, "groups": 2, "outputs": 3}  # the outermost axis of the parallel loop
_NARROWEST = 8  # channels of a group; below that the transforms cost more than they save
_WIDEST = 4096  # so that the smallest block can always be staged


def _weight_line(g: Line) -> Line:
    return g[0], (g[0] + g[2] + g[1]) * 0.5, (g[0] + g[2] - g[1]) * 0.5, g[2]


def _input_line(d: Line) -> Line:
    return d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]


def _output_line(m: Line) -> Line:
    return m[0] + m[1] + m[2], m[1] - m[2] - m[3]


@register_template
class CpuConvWinograd(Template[GroupConv2d]):
    name = "cpu_conv_winograd"
    ops = ("group_conv2d",)
    any_size = True

    def applies(self) -> bool:
        op = self.op
        is_plain = op.kernel == (3, 3) and op.stride == op.dilation == (1, 1) and op.channels_last
        return (
            is_plain and _NARROWEST <= op.group_inputs <= _WIDEST and op.group_outputs >= _NARROWEST
        )

    def preference(self) -> int:
        op = self.op
        return 1 if min(op.group_inputs, op.group_outputs, self._patches) >= 16 else -1

    def knobs(self) -> Mapping[str, Knob]:
        op, lanes = self.op, lanes_knob(self.device, self.op.group_outputs)
        vectors = min(count(op.group_outputs, min(lanes.values)), 4)
        tallest = min(self._patches, 14 if vectors == 1 else self.device.registers // 2 - 2)
        blocks = [size for size in block_sizes(self._patches, self.threads, least=4) if size <= 256]
        return {
            "lanes": lanes,
            "rows": Knob("patches in the register tile", range(min(tallest, 2), tallest + 1)),
            "vectors": Knob("vectors across the register tile", range(1, vectors + 1)),
            "unroll": Knob("input channels in one trip", [2, 4, 8]),
            "prefetch": Knob("input channels that weights are fetched ahead", [0, 32]),
            "patch_block": Knob("patches in a block", blocks),
            "output_block": Knob(
                "a group's outputs in a block", block_sizes(op.group_outputs, self.threads, 64)
            ),
            "split": Knob("the outer loop over blocks, which threads divide", _SPLITS),
        }

    def violation(self, config: Config) -> str | None:
        if self._staged_bytes(config) > MAX_STAGED_BYTES:
            return "the transformed input would not stay in any cache"
        needed = registers_needed(config.rows * config.vectors, config.rows, config.vectors)
        return too_many_registers(needed, self.device)

    def default(self) -> Mapping[str, Any]:
        op, knobs = self.op, self.knobs()
        lanes = narrowest_covering(knobs["lanes"], op.group_outputs)
        vectors = min(count(op.group_outputs, lanes), self.device.registers // 8)
        patch_bytes = _POINTS * (op.group_inputs + vectors * lanes) * FLOAT_BYTES
        patches = max(self.device.l2 / 2 / patch_bytes, 12)
        if op.groups < self.threads:
            patches = min(patches, count(self._patches, self.threads))
        return {
            "lanes": lanes,
            "rows": nearest(knobs["rows"].values, 12 if vectors == 1 else 6),
            "vectors": vectors,
            "unroll": 4,
            "prefetch": 0,
            "patch_block": nearest(knobs["patch_block"].values, patches),
            "output_block": op.group_outputs,
            "split": "groups" if op.groups >= self.threads else "patches",
        }

    def features(self, config: Config) -> Mapping[str, float]:
        op, totals = self.op, config.rows * config.vectors
        blocks = [
            (max(known(op.input)[0], 1) * op.groups, 1),
            (self._patches, round_up(config.patch_block, config.rows)),
            (op.group_outputs, round_up(config.output_block, config.vectors * config.lanes)),
        ]
        return {
            "accumulators": totals,
            "reuse": totals / (config.rows + config.vectors),
            "tile_fill": filled(self._patches, config.rows),
            "input_block_bytes": self._staged_bytes(config),
            "balance": balance(blocks, self.threads),
        }

    def kernel(self, k: Builder, config: Config) -> None:
        op, lanes, width = self.op, config.lanes, config.vectors * config.lanes
        weight, rows = self._pack_weight(k, width), round_up(config.patch_block, config.rows)
        all_inputs = self._scratch(k, "inputs", rows, round_up(op.group_inputs, lanes))
        all_sums = self._scratch(k, "sums", rows, width)
        axes = [
            Blocks(k["x"].shape[0], 1),
            Blocks(self._patches, rows),
            Blocks(op.groups, 1),
            Blocks.of_tiles(op.group_outputs, config.output_block, width),
        ]
        for (image, _), patches, (group, _), outputs in parallel_blocks(
            k, axes, _SPLITS[config.split]
        ):
            # Both are indexed by the patch's number in the image.
            inputs, sums = (
                t.part(k.thread).at(0, 0 - patches[0], 0) for t in (all_inputs, all_sums)
            )
            self._transform_input(
                k, lanes, k["x"].part(image).at(0, 0, group * op.group_inputs), patches, inputs
            )
            for output, channels in k.tiles(op.group_outputs, width, outputs, name="output"):
                for point in k.range(_POINTS, name="point"):
                    panel = weight.part(group, output // width, point)
                    for patch, height in k.tiles(self._patches, config.rows, patches, name="patch"):
                        tile = k.tile(height, count(channels, lanes), fill=constant(0, lanes))
                        x, result = (t.part(point).at(patch, 0) for t in (inputs, sums))
                        multiply_panel(
                            k, tile, x, panel, op.group_inputs, config.unroll, config.prefetch
                        )
                        for i, v in tile:
                            result.store(i, v * lanes, value=tile[i, v])
                first = k.let(group * op.group_outputs + output, "channel")
                self._transform_output(
                    k, lanes, sums, patches, k["y"].part(image), (first, channels)
                )

    def _pack_weight(self, k: Builder, width: int) -> Tensor:
        """packed[group, panel, point, input, output], transformed; zeros past the last output."""
        op, panels = self.op, count(self.op.group_outputs, width)
        weight = k["weight"].reshape(op.groups, op.group_outputs, op.group_inputs, 3, 3)
        with k.packing(weight, op.groups, panels, _POINTS, op.group_inputs, width) as packed:
            for group, panel, channel in k.parallel(op.groups, panels, op.group_inputs):
                for lane in k.range(width, name="lane"):
                    taps = k.tile(3, 3, fill=0.0, name="tap")
                    with k.when(panel * width + lane < op.group_outputs):
                        for row, column in taps:
                            taps[row, column] = weight[
                                group, panel * width + lane, channel, row, column
                            ]
                    points = _transform(
                        k, _weight_line, [[taps[r, c] for c in range(3)] for r in range(3)]
                    )
                    for point, value in enumerate(itertools.chain(*points)):
                        packed[group, panel, point, channel, lane] = value
        return packed

    def _transform_input(
        self, k: Builder, lanes: int, x: Tensor, patches: Block, inputs: Tensor
    ) -> None:
        op, (height, width) = self.op, self.op.in_size
        for patch, _ in k.tiles(self._patches, 1, patches, name="patch"):
            top, left = (
                k.let(2 * i - pad)
                for i, pad in zip(self._place(k, patch), op.padding[:2], strict=True)
            )

            def pixel(
                source: Tensor,
                active: int,
                row: int,
                column: int,
                top: Index = top,
                left: Index = left,
            ) -> Expr:
                value = k.variable(constant(0, lanes), "pixel")
                with k.when(_inside(top + row, height) & _inside(left + column, width)):
                    k.assign(value, source.load(row, column, 0, lanes=lanes, active=active))
                return value

            is_interior = (top >= 0) & (top + 4 <= height) & (left >= 0) & (left + 4 <= width)
            for is_edge in (False, True):
                with k.otherwise() if is_edge else k.when(is_interior):
                    for channel, active in k.tiles(op.group_inputs, lanes, name="input"):
                        source, result = x.at(top, left, channel), inputs.at(0, patch, channel)
                        grid = [
                            [
                                pixel(source, active, r, c)
                                if is_edge
                                else source.load(r, c, 0, lanes=lanes, active=active)
                                for c in range(4)
                            ]
                            for r in range(4)
                        ]
                        for point, value in enumerate(
                            itertools.chain(*_transform(k, _input_line, grid))
                        ):
                            result.store(point, 0, 0, value=value)

    def _transform_output(
        self, k: Builder, lanes: int, sums: Tensor, patches: Block, y: Tensor, channels: Block
    ) -> None:
        op, (height, width) = self.op, self.op.out_size
        for patch, _ in k.tiles(self._patches, 1, patches, name="patch"):
            top, left = (k.let(2 * index) for index in self._place(k, patch))
            for channel, active in k.tiles(channels[1], lanes, name="output"):
                source, first = sums.at(0, patch, channel), channels[0] + channel
                grid = [
                    [source.load(4 * r + c, 0, 0, lanes=lanes) for c in range(4)] for r in range(4)
                ]
                values, result = _transform(k, _output_line, grid), y.at(top, left, first)
                for r, c in itertools.product(range(2), repeat=2):
                    value = values[r][c]
                    if op.bias:
                        value += k["bias"].load(first, lanes=lanes, active=active)
                    has_row = not (r and height % 2) or top + r < height
                    with k.when(has_row & (not (c and width % 2) or left + c < width)):
                        result.store(
                            r, c, 0, value=activate(k, op.activation, value), active=active
                        )

    @cached_property
    def _patches(self) -> int:
        return math.prod(count(extent, 2) for extent in self.op.out_size)

    def _place(self, k: Builder, patch: Index) -> tuple[Index, ...]:
        return k.unravel(patch, *(count(extent, 2) for extent in self.op.out_size))

    def _scratch(self, k: Builder, name: str, patches: int, channels: int) -> Tensor:
        """[thread, point, patch, channel]. Points lie an odd number of cache lines apart, so that
        the 16 which a transform touches fall in different sets."""
        pitch = (count(patches * channels, LINE) | 1) * LINE
        memory = k.scratch(name, self.threads, _POINTS, pitch)
        return memory.strided(
            (self.threads, _POINTS, patches, channels), (_POINTS * pitch, pitch, channels, 1)
        )

    def _staged_bytes(self, config: Config) -> int:
        channels = self.op.group_inputs + config.vectors * config.lanes
        return int(_POINTS * round_up(config.patch_block, config.rows) * channels * FLOAT_BYTES)


def _inside(index: Index, extent: int) -> Condition:
    return (index >= 0) & (index < extent)


def _transform(k: Builder, line: Callable[[Line], Line], grid: Sequence[Line]) -> list[Line]:
    """Apply a transform along the rows of a grid, then along its columns."""
    rows = [[k.let(value) for value in line([k.let(cell) for cell in row])] for row in grid]
    return list(zip(*(line(column) for column in zip(*rows, strict=True)), strict=True))
