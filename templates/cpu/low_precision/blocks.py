"""Dense with a float32 x and 4- or 8-bit weights, which stay in their own size until a register.

for block in parallel(m / row_block, n / column_block):
    staged[row, :] = x, as floats or quantised by chunk      # a chunk is 16 or 32 inputs
    for vectors in the block's outputs, rows in block:
        for chunk in k:
            sums[rows, vectors] = staged[rows, chunk] . weight[vectors, chunk]
            totals[rows, vectors] += (sums - zero * the chunk's sum of x) * scale
        y[rows, vectors] = activation(totals + bias)
"""

from collections.abc import Mapping

from tuner.codegen import expressions as e
from tuner.codegen.builder import Builder
from tuner.codegen.expressions import Index
from tuner.codegen.tensor import Tensor
from tuner.core.dtypes import FLOAT32, INT32
from tuner.core.space import Config
from tuner.ops.dense import Dense
from tuner.templates.cpu.blocking import (
    Block,
    Blocks,
    balance,
    block_sizes,
    parallel_blocks,
)
from tuner.templates.cpu.low_precision.block_panels import BlockPanels
from tuner.templates.cpu.low_precision.chunks import ByteChunks, FloatChunks
from tuner.templates.cpu.low_precision.tiles import split_knobs, tile_violation
from tuner.templates.epilogue import store_result
from tuner.templates.knob import Knob
from tuner.templates.sizes import at_most, count, even_size, filled, planned, round_up
from tuner.templates.template import Template

_SPARE_REGISTERS = 3  # for x, a mask and a scale
_FEW_ROWS = 3  # which wait for their weights
_LINE_WORDS = 16


def _prefetch(panels: BlockPanels, vectors: int, words: Block, block: Index) -> None:
    """A chunk's share of the next tile, in the order of memory. A panel is too short for the CPU
    to see a stream in it."""
    lanes, (first, length) = panels.words.shape[2], words
    assert isinstance(lanes, int)
    for word in range(0, vectors * length, max(_LINE_WORDS // lanes, 1)):
        panels.words.prefetch(vectors, vectors * first + word, 0)
    for own in range(0, vectors, max(_LINE_WORDS // lanes, 1)):
        panels.scales.prefetch(vectors, vectors * block + own, 0)


class CpuDenseBlocks(Template[Dense]):
    name = "tuner.cpu_dense_blocks"
    ops = ("dense",)
    low_precision = True
    any_size = True

    def applies(self) -> bool:
        return "int" in self.op.weight_format and not self.op.is_integer

    def knobs(self) -> Mapping[str, Knob]:
        m, n, threads, device = planned(self.op.m), self.op.n, self.threads, self.device
        widest = min(count(n, device.lanes), 8 if m < 3 else 4)
        has_floats = self.op.quantize_input == "none"  # whose longer chunks hide totals in memory
        usual = device.registers // 8 if has_floats else 2
        vectors = min(1 if m < 3 else usual, widest)  # one is a single stream
        rows = min((device.registers - _SPARE_REGISTERS - vectors) // vectors, 6)
        splits_rows = m >= 8 * threads and (8 * m >= n or threads == 1)
        room = device.l2 / 4 / (self.op.k * (4 if has_floats else 1))
        return {
            "rows": Knob("rows of the register tile", range(1, min(m, 8) + 1), even_size(m, rows)),
            "vectors": Knob("vectors across the register tile", range(1, widest + 1), vectors),
            "row_block": Knob(
                "rows in a block",
                block_sizes(m, threads, least=4),
                default=at_most(min(room, 128, count(m, threads) if splits_rows else m)),
            ),
            **split_knobs(n, threads, splits_rows),
        }

    def violation(self, config: Config) -> str | None:
        return tile_violation(config.rows, config.vectors, self.device)

    def features(self, config: Config) -> Mapping[str, float]:
        m, n, width = planned(self.op.m), self.op.n, config.vectors * self.device.lanes
        blocks = [
            (m, round_up(config.row_block, config.rows)),
            (n, round_up(config.column_block, width)),
        ]
        return {
            "accumulators": config.rows * config.vectors,
            "tile_fill": filled(m, config.rows) * filled(n, width),
            "balance": balance(blocks, self.threads),
        }

    def kernel(self, k: Builder, config: Config) -> None:
        op, lanes, m = self.op, self.device.lanes, k["x"].shape[0]
        width = config.vectors * lanes
        axes = [
            Blocks.of_tiles(m, config.row_block, config.rows),
            Blocks.of_tiles(op.n, config.column_block, width),
        ]
        kind = FloatChunks if op.quantize_input == "none" else ByteChunks
        chunks = kind(k, op, self.device, (self.threads, axes[0].size))
        packed = BlockPanels.pack(k, chunks.count * chunks.words, lanes)
        totals = k.scratch("totals", self.threads, config.rows, width)
        for rows, columns in parallel_blocks(k, axes, int(config.split == "columns")):
            for row in k.range(e.minimum(m - rows[0], rows[1]), name="row"):
                chunks.stage(k["x"].part(rows[0] + row), row)
            for column, channels in k.tiles(op.n, width, columns, name="column"):
                panels = packed.at(column // lanes)
                for row, height in k.tiles(m, config.rows, rows, name="row"):
                    tile = (row - rows[0], height), count(channels, lanes)
                    self._sum(k, chunks, panels, tile, totals.part(k.thread))
                    self._store(k, totals.part(k.thread), (row, height), (column, channels))

    def _sum(
        self,
        k: Builder,
        chunks: FloatChunks | ByteChunks,
        panels: BlockPanels,
        tile: tuple[Block, int],
        totals: Tensor,
    ) -> None:
        """Leave a tile's whole sums in `totals`."""
        op, lanes, ((row, height), vectors) = self.op, self.device.lanes, tile
        # The totals stay in registers if they fit beside the sums and the weights.
        is_held = (2 * height + 1) * vectors + _SPARE_REGISTERS <= self.device.registers
        held = k.tile(height, vectors, fill=e.constant(0, lanes))
        for i, v in () if is_held else held:
            totals.store(i, v * lanes, value=e.constant(0, lanes))
        for chunk in k.range(chunks.count, name="chunk"):
            block = k.let(chunk // (op.block // chunks.size), "block") if op.block else 0
            if height <= _FEW_ROWS:
                _prefetch(panels, vectors, (chunk * chunks.words, chunks.words), block)
            sums = chunks.multiply(panels.words, chunk, (row, height), vectors)
            for v in range(vectors):
                scale = k.let(
                    e.cast(panels.scales.load(v, block, 0, lanes=lanes), FLOAT32), "scale"
                )
                zero = None
                if panels.zeros:
                    stored = panels.zeros.load(v, block, 0, lanes=lanes)
                    zero = k.let(e.cast(e.cast(stored, INT32), FLOAT32), "zero")
                for i in range(height):
                    value, factor = chunks.finish(sums[i, v], row + i, chunk, scale, zero)
                    if is_held:
                        held[i, v] = e.fma(value, factor, held[i, v])
                    else:
                        former = totals.load(i, v * lanes, lanes=lanes)
                        totals.store(i, v * lanes, value=e.fma(value, factor, former))
        for i, v in held if is_held else ():
            totals.store(i, v * lanes, value=held[i, v])

    def _store(self, k: Builder, totals: Tensor, rows: Block, columns: Block) -> None:
        lanes, (column, channels) = self.device.lanes, columns
        for i in k.range(rows[1], name="row"):
            for start in range(0, channels, lanes):
                total, active = totals.load(i, start, lanes=lanes), channels - start
                if self.op.bias:
                    total += k["bias"].load(column + start, lanes=lanes, active=active)
                store_result(k, self.op, k["y"], (rows[0] + i, column + start), total, active)
