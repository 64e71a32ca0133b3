"""Grouped matrix products with few columns on a CPU: vectors run along the sum.

    for block in parallel(groups, m / row_block):
        for rows in block, columns in n:
            for step in k by lanes:
                tile[rows, columns] += x[rows, step:] * weight[columns, step:]
            y[rows, columns] = activation(the sum of each vector's lanes + bias)

Vectors across one or two columns would be nearly empty. Here every lane works, at the price of
adding the lanes up at the end. The weight is read where it lies.
"""

from collections.abc import Mapping

from tuner.codegen.builder import Builder, Tile
from tuner.codegen.expressions import Index, constant, shuffle
from tuner.codegen.tensor import Tensor
from tuner.core.space import Config
from tuner.templates.cpu.blocking import (
    Blocks,
    balance,
    block_sizes,
    lanes_knob,
    parallel_blocks,
    too_many_registers,
)
from tuner.templates.cpu.matmul import ProductTemplate, Weighted
from tuner.templates.cpu.microkernel import add_dot_products, registers_needed, sum_each
from tuner.templates.epilogue import store_result
from tuner.templates.knob import Knob
from tuner.templates.sizes import at_most, count, even_sizes, filled, round_up

_MOST_COLUMNS = 64  # with more, vectors across the columns are always full enough
_SUMMING_STEPS = 3  # to add up one vector's lanes, counted in multiply-adds


class DotProductsTemplate(ProductTemplate[Weighted]):
    def applies(self) -> bool:
        return self.sizes.n <= _MOST_COLUMNS and self.sizes.k >= 8

    def preference(self) -> int:
        """Whichever form takes fewer vector operations for a row."""
        (_, _, n, depth), lanes = self.sizes, self.device.lanes
        along_the_sum = n * (count(depth, lanes) + _SUMMING_STEPS)
        return 2 if along_the_sum < 0.8 * count(n, lanes) * depth else -2

    def knobs(self) -> Mapping[str, Knob]:
        _, m, n, depth = self.sizes
        return {
            "lanes": lanes_knob(self.device, depth),
            "rows": Knob("rows of the register tile", range(1, min(m, 8) + 1), default=Knob.BEST),
            "columns": Knob(
                "columns of the register tile", even_sizes(n, range(1, 9)), default=Knob.BEST
            ),
            "prefetch": Knob("fetch the next tile's rows of x meanwhile", [False, True]),
            "row_block": Knob(
                "rows in a block",
                block_sizes(m, self.threads),
                default=at_most(min(m / self.threads, 256)),
            ),
        }

    def violation(self, config: Config) -> str | None:
        if config.columns > config.lanes:
            return "a row's results must fit in one vector"
        needed = registers_needed(config.rows * config.columns, config.rows, config.columns)
        return too_many_registers(needed, self.device)

    def estimate(self, config: Config) -> float:
        """Work for each load, while there are few enough rows for the hardware to prefetch."""
        if config.rows > 4:
            return 0.0
        sums = config.rows * config.columns
        reuse = sums / (config.rows + config.columns)
        share = count(self.sizes.m, self.threads)
        return float(reuse * filled(share, config.rows))

    def features(self, config: Config) -> Mapping[str, float]:
        (groups, m, n, _), sums = self.sizes, config.rows * config.columns
        blocks = [(groups, 1), (m, round_up(config.row_block, config.rows))]
        return {
            "accumulators": sums,
            "reuse": sums / (config.rows + config.columns),
            "tile_fill": filled(m, config.rows) * filled(n, config.columns),
            "balance": balance(blocks, self.threads),
        }

    def kernel(self, k: Builder, config: Config) -> None:
        (groups, _, n, depth), m = self.sizes, self.rows(k)
        x, y = k["x"].reshape(m, groups, depth), k["y"].reshape(m, groups * n)
        weight = k["weight"].reshape(groups * n, depth)
        axes = [Blocks.of_tiles(m, config.row_block, config.rows), Blocks(groups, 1)]
        for block, (group, _) in parallel_blocks(k, axes):
            for row, rows in k.tiles(m, config.rows, block, name="row"):
                inputs = x.permute(1, 0, 2).part(group).at(row, 0)
                ahead = [inputs.at(rows + i, 0) for i in range(rows if config.prefetch else 0)]
                for column, columns in k.tiles(n, config.columns, name="column"):
                    first = k.let(group * n + column, "first")
                    tile = k.tile(rows, columns, fill=constant(0, config.lanes))
                    add_dot_products(k, tile, inputs, weight.at(first, 0), depth, ahead)
                    self._store(k, tile, y.at(row, first), first)

    def _store(self, k: Builder, tile: Tile, y: Tensor, first: Index) -> None:
        """Add up the lanes of as many rows at once as one vector has room for."""
        (rows, columns), lanes = tile.shape, tile[0, 0].type.lanes
        width = 1 << (columns - 1).bit_length()
        for top in range(0, rows, lanes // columns):
            together = range(top, min(top + lanes // columns, rows))
            sums = sum_each(k, [tile[i, j] for i in together for j in range(columns)])
            for i in together:
                start = (i - top) * columns
                total = shuffle([start + min(j, columns - 1) for j in range(width)], sums)
                if self.op.bias:
                    total += k["bias"].load(first, lanes=width, active=columns)
                store_result(k, self.op, y, (i, 0), total, columns)
