"""Grouped matrix products on a CPU: a register tile of `rows` x `vectors`, fed from packed panels.

    for block in parallel(groups, m / row_block, n / column_block):   # `split` is outermost
        for slab in k / depth_block:                    # y holds the sums between slabs
            for panel, rows in block:                   # `outer` is outermost
                for step in slab by unroll:
                    tile[rows, vectors] += broadcast(x[rows, step]) * weight[panel, step]
                y[rows, panel] = activation(tile + bias)    # the last of each may be partial

With few rows the weights are read once, and the widest tiles stream them. With many, the blocks
keep a panel in L1 and a block of x in L2. Dense and 1x1 convolution are both such products.
"""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

from tuner.codegen.builder import Builder
from tuner.codegen.expressions import Index, constant, equal, minimum
from tuner.codegen.tensor import Tensor
from tuner.core.dtypes import FLOAT32
from tuner.core.space import Config
from tuner.ops.weighted import WeightedOp
from tuner.templates.as_floats import as_floats
from tuner.templates.cpu.blocking import (
    Block,
    Blocks,
    balance,
    block_sizes,
    cache_use,
    lanes_knob,
    parallel_blocks,
    too_many_registers,
)
from tuner.templates.cpu.microkernel import LINE, Fetch, multiply_panel, registers_needed
from tuner.templates.cpu.panels import Packing, PanelTemplate, TileWeights, pack_matrix
from tuner.templates.cpu.streaming import copy_vectors, row_vectors
from tuner.templates.epilogue import residual_beside, store_result
from tuner.templates.knob import Knob
from tuner.templates.sizes import FLOAT_BYTES, at_most, count, even_size, filled, round_up
from tuner.templates.summation import PRODUCTS
from tuner.templates.template import Template

Weighted = TypeVar("Weighted", bound=WeightedOp)

_STREAMING_ROWS = 4  # with so few, reading the weights is all the work


class MatmulSizes(NamedTuple):
    """y[m, groups, n] from x[m, groups, k] and weight[groups, n, k]."""

    groups: int
    m: int
    n: int
    k: int


class _Operands(NamedTuple):
    """One group's."""

    x: Tensor
    panels: Tensor
    bias: Tensor | None
    y: Tensor


class ProductTemplate(Template[Weighted]):
    """A template for an op that is a grouped matrix product."""

    any_size = True

    @abstractmethod
    def product(self) -> MatmulSizes:
        """The typical sizes; `m` is at least 1."""

    @abstractmethod
    def rows(self, k: Builder) -> Index:
        """Return the number of rows, `m`, which may be known only at run time."""

    @cached_property
    def sizes(self) -> MatmulSizes:
        return self.product()


class MatmulTemplate(ProductTemplate[Weighted], PanelTemplate[Weighted]):
    def knobs(self) -> Mapping[str, Knob]:
        (groups, m, n, depth), threads = self.sizes, self.threads
        lanes = lanes_knob(self.device, n)
        tallest = min(m, max(self.device.registers // 2 - 2, 8))
        widest = min(count(n, min(lanes.values)), 4 if m > 3 else 8)
        rows, vectors = self._usual_tile()
        splits_rows, y_bytes = self._splits_rows, groups * m * n * FLOAT_BYTES
        streams = Knob(
            "panels that a tile reads side by side, as one core fetches several runs faster",
            [1, 2, 4],
            default=4,
            formerly=1,
        )
        return {
            "lanes": lanes,
            "rows": Knob("rows of the register tile", range(1, tallest + 1), default=rows),
            "vectors": Knob(
                "vectors across the register tile",
                range(1, widest + 1),
                default=at_most(min(vectors, count(n, lanes.default))),
            ),
            "unroll": Knob(
                "steps of k in one trip",
                [u for u in (1, 2, 4, 8) if u <= depth],
                default=at_most(4),
            ),
            "prefetch": Knob(
                "steps of k that weights are fetched ahead; or the next panel",
                [0, 16, 64, "panel"],
                default="panel" if 8 < m < 4 * n else 0,
            ),
            "prefetch_y": Knob(
                "fetch a tile's part of y, and of the residual, while it is summed",
                [False, True],
                default=depth >= 32 and m > 8 and (self.op.residual or y_bytes > self.device.l2),
                formerly=False,
            ),
            "depth_block": Knob(
                "steps of k in a slab",
                block_sizes(depth, 1, least=96),
                default=at_most(768 if m > 8 else depth),
            ),
            "row_block": Knob(
                "rows in a block",
                sorted({*block_sizes(m, threads, least=16), count(m, threads)}),
                default=at_most(min(count(m, threads), 128) if splits_rows else 128),
            ),
            "column_block": Knob(
                "columns in a block",
                block_sizes(n, threads, least=32),
                default=at_most(n if splits_rows or threads == 1 else n * groups / threads / 4),
            ),
            "outer": Knob("the outer loop within a block", ["columns", "rows"], default="columns"),
            "split": Knob(
                "the outer loop over blocks, which threads divide",
                ["columns", "rows"],
                default="rows" if splits_rows else "columns",
            ),
            **({"streams": streams} if m <= _STREAMING_ROWS else {}),
        }

    def violation(self, config: Config) -> str | None:
        return too_many_registers(self._registers(config), self.device)

    def features(self, config: Config) -> Mapping[str, float]:
        (groups, m, n, _), width = self.sizes, config.vectors * config.lanes
        totals = config.rows * config.vectors
        blocks = [
            (m, round_up(config.row_block, config.rows)),
            (n, round_up(config.column_block, width)),
        ]
        return {
            "accumulators": totals,
            "reuse": totals / (config.rows + config.vectors),
            "tile_fill": filled(m, config.rows) * filled(n, width),
            "register_use": self._registers(config) / self.device.registers,
            **cache_use(
                self.device,
                panel=config.depth_block * width * FLOAT_BYTES,
                input_block=config.depth_block * config.row_block * FLOAT_BYTES,
                weight_block=config.depth_block * config.column_block * FLOAT_BYTES,
            ),
            "balance": balance([(groups, 1), *blocks], self.threads),
        }

    def own_packing(self, config: Config) -> Packing:
        streams = math.gcd(config.vectors, config.get("streams", 1))
        return Packing("matrix", config.vectors // streams * config.lanes)

    def weight_uses(self) -> int:
        return self.sizes.m

    def packers(self) -> Sequence[str]:
        return ("matrix",)

    def pack_weight(self, k: Builder, packing: Packing) -> Tensor:
        """panels[group, panel, step, column]."""
        groups, _, n, depth = self.sizes
        return pack_matrix(k, k["weight"], groups, n, depth, packing.width)

    def kernel(self, k: Builder, config: Config) -> None:
        (groups, _, n, depth), m, width = self.sizes, self.rows(k), config.vectors * config.lanes
        # The slabs' sums are added one by one, so there must not be too many.
        config = Config(config, depth_block=max(config.depth_block, count(depth, PRODUCTS.run)))
        if k["y"].dtype != FLOAT32:  # which would round the sums between slabs
            config = Config(config, depth_block=depth)
        x = self._float_input(k).reshape(m, groups, depth).permute(1, 0, 2)
        y = k["y"].reshape(m, groups, n).permute(1, 0, 2)
        panels = self.pack_weight(k, self.packing_to_read(config))
        axes = [
            Blocks(groups, 1),
            Blocks.of_tiles(n, config.column_block, width),
            Blocks.of_tiles(m, config.row_block, config.rows),
        ]
        outermost = 2 if config.split == "rows" else 0
        for (group, _), column_block, row_block in parallel_blocks(k, axes, outermost):
            bias = as_floats(k["bias"]).at(group * n) if self.op.bias else None
            operands = _Operands(x.part(group), panels.part(group), bias, y.part(group))
            for slab in k.range(depth, step=config.depth_block, name="slab"):
                for rows, columns in self._tiles(k, config, row_block, column_block):
                    self._tile(k, config, operands, slab, rows, columns)

    def _float_input(self, k: Builder) -> Tensor:
        """A half-size x is widened once, and not in every tile."""
        if k["x"].dtype == FLOAT32:
            return k["x"]
        wide, lanes = k.scratch("wide", *k["x"].shape), self.device.lanes
        for (row,), vectors in row_vectors(k, wide.shape[:1], wide.shape[1], lanes):
            copy_vectors(as_floats(k["x"]).part(row), wide.part(row), vectors, lanes)
        return wide

    def _usual_tile(self) -> tuple[int, int]:
        """Rows and vectors that keep the multipliers busy, and fit in the registers."""
        m, registers = self.sizes.m, self.device.registers
        if m <= 3:
            return m, 4 if m > 1 else 8
        if 6 < m <= 8:
            return (m, 3) if registers > 16 else (4, 3)
        if self.threads > 1 and self._splits_rows and registers > 16:
            return even_size(count(m, self.threads), 6), registers // 8
        return min(m, 6), registers // 8

    @cached_property
    def _splits_rows(self) -> bool:
        """Whether threads divide the rows, as a model's next layer most likely does too.

        Each then reads all the weights, so those must be the smaller operand, or fit in L2.
        """
        (groups, m, n, depth), threads = self.sizes, self.threads
        if threads == 1:
            return m > n and m >= 48
        has_few_panels = groups * count(n, 4 * self.device.lanes) < 2 * threads
        has_small_weights = m > n or groups * n * depth * FLOAT_BYTES <= self.device.l2 / 2
        return m >= 4 * threads if has_few_panels else m >= 24 * threads and has_small_weights

    def _registers(self, config: Config) -> int:
        return registers_needed(config.rows * config.vectors, config.rows, config.vectors)

    def _tiles(
        self, k: Builder, config: Config, row_block: Block, column_block: Block
    ) -> Iterator[tuple[Block, Block]]:
        def rows() -> Iterator[Block]:
            return k.tiles(self.rows(k), config.rows, row_block, name="row")

        def columns() -> Iterator[Block]:
            return k.tiles(self.sizes.n, config.vectors * config.lanes, column_block, name="column")

        if config.outer == "rows":
            return ((row, column) for row in rows() for column in columns())
        return ((row, column) for column in columns() for row in rows())

    def _tile(
        self,
        k: Builder,
        config: Config,
        operands: _Operands,
        slab: Index,
        rows: Block,
        columns: Block,
    ) -> None:
        (row, height), (column, width), lanes, depth = rows, columns, config.lanes, self.sizes.k
        x, y, bias = operands.x.at(row, slab), as_floats(operands.y).at(row, column), operands.bias
        panel = TileWeights.find(operands.panels, (), columns, config.vectors * lanes).at(slab, 0)
        tile = k.tile(height, count(width, lanes), fill=constant(0, lanes))

        with k.when(equal(slab, 0)):
            if bias:
                for i, v in tile:
                    tile[i, v] = bias.load(
                        column + v * lanes, lanes=lanes, active=width - v * lanes
                    )
        with k.otherwise():
            for i, v in tile:
                tile[i, v] = y.load(i, v * lanes, lanes=lanes, active=width - v * lanes)

        if config.prefetch_y:
            for tensor in [y, residual_beside(k, y)] if self.op.residual else [y]:
                for i, start in itertools.product(range(height), range(0, width, LINE)):
                    tensor.prefetch(i, start)

        is_even = depth % config.depth_block == 0
        steps = config.depth_block if is_even else minimum(depth - slab, config.depth_block)
        if config.prefetch == "panel":
            tiles = count(min(config.row_block, self.sizes.m), config.rows)
            fetch = Fetch.next_panel(panel, config.depth_block, row // config.rows % tiles, tiles)
        else:
            fetch = Fetch.steps_ahead(panel, config.prefetch)
        multiply_panel(k, tile, x, panel, steps, config.unroll, fetch, terms=depth)

        with k.when(slab + config.depth_block >= depth):
            for i, v in tile:
                store_result(k, self.op, y, (i, v * lanes), tile[i, v], width - v * lanes)
        with k.otherwise():
            for i, v in tile:
                y.store(i, v * lanes, value=tile[i, v], active=width - v * lanes)
