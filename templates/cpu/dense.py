"""Dense on a CPU: a register tile of `rows` x `vectors`, fed from packed weight panels.

for block in parallel(m / row_block, n / column_block):   # `split` is outermost
    for slab in k / depth_block:                          # y holds the sums between slabs
        for panel, rows in block:                         # `outer` is outermost
            for step in slab by unroll:
                tile[rows, vectors] += broadcast(x[rows, step]) * weight[panel, step]
            y[rows, panel] = activation(tile + bias)      # the last rows and panel may be partial
"""

from collections.abc import Iterator, Mapping
from typing import Any

from tuner.codegen.builder import Builder
from tuner.codegen.expressions import Index, broadcast, constant, equal, minimum
from tuner.codegen.tensor import Tensor
from tuner.core.fields import known
from tuner.core.space import Config
from tuner.ops.dense import Dense
from tuner.templates.activation import activate
from tuner.templates.cpu.blocking import (
    Block,
    Blocks,
    balance,
    block_sizes,
    lanes_knob,
    narrowest_covering,
    parallel_blocks,
    too_many_registers,
)
from tuner.templates.cpu.microkernel import Product, multiply_add, registers_needed
from tuner.templates.registry import register_template
from tuner.templates.sizes import FLOAT_BYTES, count, filled, nearest, round_up
from tuner.templates.template import Knob, Template

_LINE = 16  # values in a cache line


@register_template
class CpuDense(Template[Dense]):
    name = "cpu_dense"
    ops = ("dense",)
    any_size = True

    @property
    def m(self) -> int:
        return max(known((self.op.m,))[0], 1)

    def knobs(self) -> Mapping[str, Knob]:
        n, depth, tallest = self.op.n, self.op.k, self.device.registers // 2 - 2
        lanes = lanes_knob(self.device, n)
        widest = min(count(n, min(lanes.values)), 4 if self.m > 3 else 8)
        return {
            "lanes": lanes,
            "rows": Knob("rows of the register tile", range(1, min(self.m, max(tallest, 8)) + 1)),
            "vectors": Knob("vectors across the register tile", range(1, widest + 1)),
            "unroll": Knob("steps of k in one trip", [u for u in (1, 2, 4, 8) if u <= depth]),
            "prefetch": Knob("steps of k that weights are fetched ahead", [0, 16, 64]),
            "depth_block": Knob("steps of k in a slab", block_sizes(depth, 1, least=96)),
            "row_block": Knob("rows in a block", block_sizes(self.m, self.threads, least=16)),
            "column_block": Knob("columns in a block", block_sizes(n, self.threads, least=32)),
            "outer": Knob("the outer loop within a block", ["columns", "rows"]),
            "split": Knob("the outer loop over blocks, which threads divide", ["columns", "rows"]),
        }

    def violation(self, config: Config) -> str | None:
        needed = registers_needed(config.rows * config.vectors, config.rows, config.vectors)
        return too_many_registers(needed, self.device)

    def default(self) -> Mapping[str, Any]:
        knobs = self.knobs()
        lanes = narrowest_covering(knobs["lanes"], self.op.n)
        rows, vectors = min(self.m, 6), self.device.registers // 8
        if rows <= 3:
            vectors = 4 if rows > 1 else 8
        return {
            "lanes": lanes,
            "rows": rows,
            "vectors": nearest(knobs["vectors"].values, min(vectors, count(self.op.n, lanes))),
            "unroll": nearest(knobs["unroll"].values, 4),
            "prefetch": 0,
            "depth_block": nearest(knobs["depth_block"].values, 768 if self.m > 8 else self.op.k),
            "row_block": nearest(knobs["row_block"].values, 128),
            "column_block": nearest(knobs["column_block"].values, self.op.n / self.threads / 2),
            "outer": "columns",
            "split": "columns",
        }

    def features(self, config: Config) -> Mapping[str, float]:
        width, totals = config.vectors * config.lanes, config.rows * config.vectors
        blocks = [
            (self.m, round_up(config.row_block, config.rows)),
            (self.op.n, round_up(config.column_block, width)),
        ]
        return {
            "accumulators": totals,
            "reuse": totals / (config.rows + config.vectors),
            "tile_fill": filled(self.m, config.rows) * filled(self.op.n, width),
            "panel_bytes": config.depth_block * width * FLOAT_BYTES,
            "input_block_bytes": config.depth_block * config.row_block * FLOAT_BYTES,
            "weight_block_bytes": config.depth_block * config.column_block * FLOAT_BYTES,
            "balance": balance(blocks, self.threads),
        }

    def kernel(self, k: Builder, config: Config) -> None:
        width = config.vectors * config.lanes
        panels = self._pack_weight(k, width)
        axes = [
            Blocks.of_tiles(k["x"].shape[0], config.row_block, config.rows),
            Blocks.of_tiles(self.op.n, config.column_block, width),
        ]
        for row_block, column_block in parallel_blocks(k, axes, int(config.split == "columns")):
            for slab in k.range(self.op.k, step=config.depth_block, name="slab"):
                for rows, columns in self._tiles(k, config, row_block, column_block):
                    self._tile(k, config, panels, slab, rows, columns)

    def _pack_weight(self, k: Builder, width: int) -> Tensor:
        """panels[panel, step, column], with zeros past the last column."""
        weight, n = k["weight"], self.op.n
        with k.packing(weight, count(n, width), self.op.k, width) as panels:
            for (panel,) in k.parallel(count(n, width)):
                columns = k.let(minimum(n - panel * width, width), "columns")
                for step in k.range(self.op.k, name="step"):
                    for column in k.range(columns, name="column"):
                        panels[panel, step, column] = weight[panel * width + column, step]
                    for column in k.range(columns, width, name="column"):
                        panels[panel, step, column] = 0.0
        return panels

    def _tiles(
        self, k: Builder, config: Config, row_block: Block, column_block: Block
    ) -> Iterator[tuple[Block, Block]]:
        def rows() -> Iterator[Block]:
            return k.tiles(k["x"].shape[0], config.rows, row_block, name="row")

        def columns() -> Iterator[Block]:
            return k.tiles(self.op.n, config.vectors * config.lanes, column_block, name="column")

        if config.outer == "rows":
            return ((row, column) for row in rows() for column in columns())
        return ((row, column) for column in columns() for row in rows())

    def _tile(
        self, k: Builder, config: Config, panels: Tensor, slab: Index, rows: Block, columns: Block
    ) -> None:
        (row, height), (column, width), lanes = rows, columns, config.lanes
        x, y, bias = k["x"].at(row, slab), k["y"].at(row, column), k.get("bias")
        panel = panels.part(column // (config.vectors * lanes)).at(slab, 0)
        vectors = range(count(width, lanes))
        tile = k.tile(height, len(vectors), fill=constant(0, lanes))

        with k.when(equal(slab, 0)):
            for i, v in tile if bias else ():
                tile[i, v] = k["bias"].load(
                    column + v * lanes, lanes=lanes, active=width - v * lanes
                )
        with k.otherwise():
            for i, v in tile:
                tile[i, v] = y.load(i, v * lanes, lanes=lanes, active=width - v * lanes)

        is_even = self.op.k % config.depth_block == 0
        depth = config.depth_block if is_even else minimum(self.op.k - slab, config.depth_block)
        for step in k.range(depth, unroll=config.unroll, name="step"):
            for offset in range(0, width, _LINE) if config.prefetch else ():
                panel.prefetch(step + config.prefetch, offset)
            inputs = [broadcast(x[i, step], lanes) for i in range(height)]
            weights = [panel.load(step, v * lanes, lanes=lanes) for v in vectors]
            multiply_add(k, [Product(tile[i, v], inputs[i], weights[v]) for i, v in tile])

        with k.when(slab + config.depth_block >= self.op.k):
            for i, v in tile:
                tile[i, v] = activate(k, self.op.activation, tile[i, v])
        for i, v in tile:
            y.store(i, v * lanes, value=tile[i, v], active=width - v * lanes)
