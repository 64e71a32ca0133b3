"""One-dimensional convolution on a CPU, channels last, for a signal of any length.

    for block in parallel(batch, groups, length / row_block, outputs / column_block):
        staged[position, channel] = the block's input, with zeros for the padding
        for panel in the block's outputs, rows in block:
            for tap in kernel:                      # with no dilation, the taps make one long sum
                tile[rows, vectors] += staged[rows' positions + tap, :] @ weight[tap, panel]
            y[rows, panel] = activation(tile + bias)

Vectors run across a group's outputs. Groups of one channel have `CpuConv1dDepthwise`, and layers
with very few outputs `CpuConv1dDots`.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tuner.codegen import expressions as e
from tuner.codegen.builder import Builder
from tuner.codegen.expressions import Expr, Index
from tuner.codegen.tensor import Tensor
from tuner.core.space import Config
from tuner.ops.conv1d import Conv1d
from tuner.templates.cpu.blocking import (
    MAX_STAGED_BYTES,
    Block,
    Blocks,
    balance,
    block_sizes,
    cache_use,
    lanes_knob,
    parallel_blocks,
    too_many_registers,
)
from tuner.templates.cpu.microkernel import (
    Fetch,
    add_dot_products,
    multiply_panel,
    registers_needed,
    sum_each,
)
from tuner.templates.cpu.panels import Packing, PanelTemplate, TileWeights
from tuner.templates.epilogue import store_result
from tuner.templates.knob import Knob
from tuner.templates.sizes import FLOAT_BYTES, at_most, count, filled, planned, round_up
from tuner.templates.template import Template

_TALLEST = 14  # rows of the register tile
_FEW_OUTPUTS = 4
_PLAIN_BLOCK = 64  # positions, where the block has no knob


class _Signal(NamedTuple):
    """A task's part of the tensors, for one group."""

    staged: Tensor  # [position, channel], from where the block's first window begins
    y: Tensor  # [position, the group's outputs]
    first: Index  # the group's first output


class _Conv1dTemplate(Template[Conv1d]):
    ops = ("tuner.conv1d",)
    any_shape = True

    def applies(self) -> bool:
        """With a stride, padding by name would depend on the length."""
        op = self.op
        is_fixed = op.stride == 1 or not isinstance(op.padding, str)
        return op.channels_last and is_fixed and self._staged_bytes(_TALLEST) <= MAX_STAGED_BYTES

    @property
    def inputs(self) -> int:
        """The channels that one task stages."""
        return self.op.in_channels // self.op.groups

    @property
    def outputs(self) -> int:
        return self.op.out_channels // self.op.groups

    def _staged_rows(self, rows: int) -> int:
        return (rows - 1) * self.op.stride + self.op.span

    def _staged_bytes(self, rows: int) -> int:
        return self._staged_rows(rows) * self.inputs * FLOAT_BYTES

    def _blocks(
        self, k: Builder, rows: int, columns: int, lanes: int, outermost: int = 0
    ) -> Iterator[tuple[_Signal, Block, Block]]:
        """The parallel loop, with each block's input staged."""
        x, y = k["x"], k["y"]
        scratch = k.scratch("staged", self.threads, self._staged_rows(rows), self.inputs)
        axes = [
            Blocks(x.shape[0], 1),
            Blocks(self.op.in_channels // self.inputs, 1),
            Blocks(y.shape[1], rows),
            Blocks(self.outputs, columns),
        ]
        for (b, _), (group, _), row_block, column_block in parallel_blocks(k, axes, outermost):
            staged, first = scratch.part(k.thread), k.let(group * self.outputs, "first")
            positions = e.minimum(y.shape[1] - row_block[0], rows)
            self._stage(
                k, x.part(b).at(0, group * self.inputs), staged, (row_block[0], positions), lanes
            )
            yield _Signal(staged, y.part(b).at(0, first), first), row_block, column_block

    def _stage(
        self, k: Builder, x: Tensor, staged: Tensor, outputs: tuple[Index, Index], lanes: int
    ) -> None:
        op, start = self.op, k.let(outputs[0] * self.op.stride - self.op.sides[0], "start")
        for row in k.range((outputs[1] - 1) * op.stride + op.span, name="row"):
            with k.when((start + row >= 0) & (start + row < x.shape[0])):
                for channel, active in k.tiles(self.inputs, lanes, name="channel"):
                    value = k.let(x.load(start + row, channel, lanes=lanes, active=active))
                    if op.input_slope != 1:
                        value = e.select(value < 0.0, value * op.input_slope, value)
                    staged.store(row, channel, value=value, active=active)
            with k.otherwise():
                for channel, active in k.tiles(self.inputs, lanes, name="channel"):
                    staged.store(row, channel, value=e.constant(0, lanes), active=active)

    def _windows(
        self, k: Builder, staged: Tensor, row: Index
    ) -> Iterator[tuple[Index, Tensor, int]]:
        """Yield each contiguous run of terms: its first term, x[rows, term], and its length."""
        op, taps = self.op, self.op.kernel if self.op.dilation == 1 else 1
        for tap in k.range(op.kernel, step=taps, name="tap"):
            windows = staged.at(row * op.stride + tap * op.dilation, 0)
            strided = windows.strided(windows.shape, (op.stride * self.inputs, 1))
            yield tap * self.inputs, strided, taps * self.inputs

    def _store(
        self, k: Builder, signal: _Signal, at: tuple[Index, Index], total: Expr, active: int
    ) -> None:
        if self.op.bias:
            total += k["bias"].load(signal.first + at[1], lanes=total.type.lanes, active=active)
        store_result(k, self.op, signal.y, at, total, active)


class CpuConv1d(_Conv1dTemplate, PanelTemplate[Conv1d]):
    name = "tuner.cpu_conv1d"

    def knobs(self) -> Mapping[str, Knob]:
        op, lanes, registers = self.op, lanes_knob(self.device, self.outputs), self.device.registers
        vectors = min(count(self.outputs, lanes.default), registers // 8)
        rows = min((registers - 1 - vectors) // vectors, 12 if vectors < 3 else 6)
        splits_outputs = self.threads > 1 and op.out_length < 24 * self.threads
        room = self.device.l2 / 4 / (self.inputs * op.stride * FLOAT_BYTES)
        share = op.out_length if splits_outputs else op.out_length / self.threads
        return {
            "lanes": lanes,
            "rows": Knob("positions in the register tile", range(2, _TALLEST + 1), default=rows),
            "vectors": Knob(
                "vectors across the register tile",
                range(1, min(count(self.outputs, min(lanes.values)), 4) + 1),
                default=vectors,
            ),
            "unroll": Knob("terms of the sum in one trip", [1, 2, 4], default=4),
            "prefetch": Knob("fetch the next panel meanwhile", [False, True], default=True),
            "row_block": Knob(
                "positions in a block",
                [12, 24, 48, 72, 96, 144, 192, 288],
                default=at_most(min(room, share * 1.2, 144)),
            ),
            "column_block": Knob(
                "a group's outputs in a block",
                block_sizes(self.outputs, self.threads, 32),
                default=at_most(self.outputs / self.threads if splits_outputs else self.outputs),
            ),
            "split": Knob(
                "the outer loop over blocks, which threads divide",
                ["rows", "columns"],
                default="columns" if splits_outputs else "rows",
            ),
        }

    def violation(self, config: Config) -> str | None:
        if self._staged_bytes(round_up(config.row_block, config.rows)) > MAX_STAGED_BYTES:
            return "the staged input would not stay in any cache"
        needed = registers_needed(config.rows * config.vectors, config.rows, config.vectors)
        return too_many_registers(needed, self.device)

    def features(self, config: Config) -> Mapping[str, float]:
        op, width = self.op, config.vectors * config.lanes
        blocks = [
            (planned(op.input[0]) * op.groups, 1),
            (op.out_length, round_up(config.row_block, config.rows)),
            (self.outputs, round_up(config.column_block, width)),
        ]
        return {
            "accumulators": config.rows * config.vectors,
            "reuse": config.rows * config.vectors / (config.rows + config.vectors),
            "tile_fill": filled(op.out_length, config.rows) * filled(self.outputs, width),
            **cache_use(
                self.device,
                panel=op.terms() * width * FLOAT_BYTES,
                input_block=self._staged_bytes(config.row_block),
            ),
            "balance": balance(blocks, self.threads),
        }

    def own_packing(self, config: Config) -> Packing:
        return Packing("signal", config.vectors * config.lanes)

    def packers(self) -> Sequence[str]:
        return ("signal",)

    def weight_uses(self) -> int:
        return planned(self.op.input[0]) * self.op.out_length

    def kernel(self, k: Builder, config: Config) -> None:
        op, lanes, width = self.op, config.lanes, config.vectors * config.lanes
        packed = self._pack(k, self.packing_to_read(config).width)
        block = round_up(config.row_block, config.rows), round_up(config.column_block, width)
        outermost = 3 if config.split == "columns" else 0
        for signal, rows, columns in self._blocks(k, *block, lanes, outermost):
            for column, channels in k.tiles(self.outputs, width, columns, name="column"):
                group = signal.first // self.outputs
                weights = TileWeights.find(packed, (group,), (column, channels), width)
                for row, height in k.tiles(signal.y.shape[0], config.rows, rows, name="row"):
                    tile = k.tile(height, count(channels, lanes), fill=e.constant(0, lanes))
                    for term, x, depth in self._windows(k, signal.staged, row - rows[0]):
                        panel = weights.at(term, 0)
                        fetch = self._fetch(config, panel, (row - rows[0]) // config.rows)
                        multiply_panel(k, tile, x, panel, depth, config.unroll, fetch, op.terms())
                    for i, v in tile:
                        at = row + i, column + v * lanes
                        self._store(k, signal, at, tile[i, v], channels - v * lanes)

    def _fetch(self, config: Config, panel: TileWeights, tile: Index) -> Fetch:
        """Weights that stay in L2 from block to block need none."""
        is_large = self.op.out_channels * self.op.terms() * FLOAT_BYTES > self.device.l2 / 2
        if not (config.prefetch and is_large):
            return Fetch.steps_ahead(panel, 0)
        return Fetch.next_slab(panel, self.op.terms(), tile, count(config.row_block, config.rows))

    def _pack(self, k: Builder, width: int) -> Tensor:
        """packed[group, panel, tap and input, output], with zeros past the last output."""
        op, weight, panels = self.op, k["weight"], count(self.outputs, width)
        with k.packing(weight, op.groups, panels, op.terms(), width) as packed:
            for group, panel in k.parallel(op.groups, panels):
                first = k.let(group * self.outputs + panel * width, "first")
                outputs = k.let(e.minimum(self.outputs - panel * width, width), "outputs")
                for term in k.range(op.terms(), name="term"):
                    tap, channel = k.unravel(term, op.kernel, self.inputs)
                    for output in k.range(outputs, name="output"):
                        packed[group, panel, term, output] = weight[first + output, channel, tap]
                    for output in k.range(outputs, width, name="output"):
                        packed[group, panel, term, output] = 0.0
        return packed


class CpuConv1dDepthwise(_Conv1dTemplate):
    """Vectors run across the channels, each of which is a group."""

    name = "tuner.cpu_conv1d_depthwise"

    def applies(self) -> bool:
        return self.op.groups == self.op.in_channels == self.op.out_channels and super().applies()

    def preference(self) -> int:
        return 2

    @property
    def inputs(self) -> int:
        return self.op.in_channels

    @property
    def outputs(self) -> int:
        return self.op.out_channels

    def kernel(self, k: Builder, config: Config) -> None:
        op, lanes, weight = self.op, self.device.lanes, k["weight"]
        with k.packing(weight, op.kernel, self.outputs) as packed:
            for tap, channel in k.parallel(op.kernel, self.outputs):
                packed[tap, channel] = weight[channel, 0, tap]
        for signal, rows, _ in self._blocks(k, _PLAIN_BLOCK, self.outputs, lanes):
            for row, height in k.tiles(signal.y.shape[0], 4, rows, name="row"):
                for channel, active in k.tiles(self.outputs, lanes, name="channel"):
                    tile = k.tile(height, fill=e.constant(0, lanes))
                    for tap in k.range(op.kernel, name="tap"):
                        factor = k.let(packed.load(tap, channel, lanes=lanes, active=active))
                        for (i,) in tile:
                            at = (row - rows[0] + i) * op.stride + tap * op.dilation
                            value = signal.staged.load(at, channel, lanes=lanes, active=active)
                            tile[i] = e.fma(value, factor, tile[i])
                    for (i,) in tile:
                        self._store(k, signal, (row + i, channel), tile[i], active)


class CpuConv1dDots(_Conv1dTemplate):
    """Vectors run along each output's sum, as in `dot_products`."""

    name = "tuner.cpu_conv1d_dots"

    def applies(self) -> bool:
        return self.outputs <= _FEW_OUTPUTS and self.inputs >= 8 and super().applies()

    def preference(self) -> int:
        return 1 if self.outputs * 4 <= self.device.lanes else -1

    def kernel(self, k: Builder, config: Config) -> None:
        op, lanes, weight = self.op, self.device.lanes, k["weight"]
        with k.packing(weight, op.out_channels, op.terms()) as packed:
            for output, tap, channel in k.parallel(op.out_channels, op.kernel, self.inputs):
                packed[output, tap * self.inputs + channel] = weight[output, channel, tap]
        for signal, rows, _ in self._blocks(k, _PLAIN_BLOCK, self.outputs, lanes):
            for row, height in k.tiles(signal.y.shape[0], min(lanes, 8), rows, name="row"):
                for output in k.range(self.outputs, name="output"):
                    tile = k.tile(height, 1, fill=e.constant(0, lanes))
                    for term, x, depth in self._windows(k, signal.staged, row - rows[0]):
                        add_dot_products(
                            k, tile, x, packed.at(signal.first + output, term), depth, []
                        )
                    sums = sum_each(k, tile.variables)
                    for i in range(height):
                        self._store(k, signal, (row + i, output), e.shuffle([i], sums), 1)
