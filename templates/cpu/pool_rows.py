"""Channels-first adaptive pooling on a CPU, with vectors along the rows.

    for plane, d, h in parallel(batch * channels, depth, height / row_block):
        for columns in width / (vectors * lanes):           # skipped if a window has one row
            line[columns] = combine(x[the window's rows, columns])
        for window in width by unroll:
            y[plane, d, h, window] = finish(combine(line[window]))   # `chains` vectors at a time

Axes that are pooled whole lie in one run of memory, and count as one long row.
"""

from collections.abc import Mapping

from tuner.codegen.builder import Builder
from tuner.codegen.expressions import Expr, Index, equal, shuffle
from tuner.codegen.tensor import Tensor
from tuner.core.space import Config
from tuner.ops.adaptive_pool import POOLED_DTYPES
from tuner.templates.as_floats import as_floats
from tuner.templates.cpu.blocking import Blocks, block_sizes, parallel_blocks
from tuner.templates.cpu.microkernel import reduce_lanes, reduce_tree
from tuner.templates.knob import Knob
from tuner.templates.pooling import Axis, PoolTemplate
from tuner.templates.sizes import at_most, count, even_sizes


class CpuPoolRows(PoolTemplate):
    name = "cpu_pool_rows"
    dtypes = POOLED_DTYPES

    def applies(self) -> bool:
        return not self.op.channels_last

    def knobs(self) -> Mapping[str, Knob]:
        (_, height, width), widest = self.axes(merge=True), self.device.lanes
        vectors = even_sizes(count(width.extent, widest), range(1, 13)) if self._folds() else [1]
        lanes = Knob(
            "values in a vector along a window",
            [1, *(n for n in (4, 8, 16) if n <= widest and n < 2 * width.lengths[-1])],
            default=at_most(width.lengths[0]),
        )
        return {
            "vectors": Knob("vectors in the tile that combines rows", vectors, default=at_most(10)),
            "lanes": lanes,
            "chains": Knob(
                "independent totals along a window",
                [n for n in (1, 2, 4, 8) if n == 1 or 4 * n <= width.lengths[-1]],
                default=at_most(min(width.lengths[0] / lanes.default / 2, 4)),
            ),
            "unroll": Knob(
                "windows in one trip", [u for u in (1, 2, 4) if u <= width.windows], default=1
            ),
            "row_block": Knob(
                "output rows in a block",
                block_sizes(height.windows, self.threads),
                default=at_most(height.windows * self.op.channels / self.threads),
            ),
        }

    def kernel(self, k: Builder, config: Config) -> None:
        depth, height, width = self.axes(merge=True)
        planes = k["x"].shape[0] * self.op.channels
        x = as_floats(k["x"]).reshape(planes, depth.extent, height.extent, width.extent)
        y = as_floats(k["y"]).reshape(planes, depth.windows, height.windows, width.windows)
        lines = k.scratch("line", self.threads, width.extent + 16) if self._folds() else None
        axes = [
            Blocks(planes, 1),
            Blocks(depth.windows, 1),
            Blocks(height.windows, config.row_block),
        ]
        for (plane, _), (d, _), block in parallel_blocks(k, axes):
            front, layers = depth.window(k, d)
            for h, _ in k.tiles(height.windows, 1, block, name="row"):
                top, rows = height.window(k, h)
                if lines:
                    line = lines.part(k.thread)
                    box = x.part(plane).at(front, top, 0)
                    self._fold_rows(k, config, box, layers, rows, line, width.extent)
                else:
                    line = x.part(plane, front, top)
                self._windows(k, config, line, y.part(plane, d, h), width, layers * rows)

    def _folds(self) -> bool:
        depth, height, _ = self.axes(merge=True)
        return depth.lengths[-1] * height.lengths[-1] > 1

    def _fold_rows(
        self,
        k: Builder,
        config: Config,
        x: Tensor,
        layers: Index,
        rows: Index,
        line: Tensor,
        width: int,
    ) -> None:
        lanes = self.device.lanes
        deepest, tallest, _ = (axis.lengths[-1] for axis in self.axes(merge=True))
        for column, columns in k.tiles(width, config.vectors * lanes, name="column"):
            starts = range(0, columns, lanes)
            tile = k.tile(len(starts), fill=self.neutral(lanes))
            summing = self.summing(k, tile.variables, share=deepest * tallest)
            for layer in summing.range(
                layers, name="layer", terms_a_trip=tallest, most_trips=deepest
            ):
                for row in summing.range(rows, name="row", most_trips=tallest):
                    source = x.part(layer, row).at(column)
                    for v, start in enumerate(starts):
                        value = source.load(start, lanes=lanes, active=columns - start)
                        tile[v] = self.combine(tile[v], value)
            summing.finish()
            for v, start in enumerate(starts):
                line.store(column + start, value=tile[v])

    def _windows(
        self, k: Builder, config: Config, line: Tensor, y: Tensor, width: Axis, rows: Index
    ) -> None:
        for w in k.range(width.windows, unroll=config.unroll, name="window"):
            left, columns = width.window(k, w)
            # Windows have at most three lengths, and each gets straight code.
            for length in width.lengths:
                with k.when(equal(columns, length)):
                    total = self._reduce(k, config, line.at(left), length)
                    y[w] = self.finish(k, total, rows * length)

    def _reduce(self, k: Builder, config: Config, run: Tensor, length: int) -> Expr:
        lanes = config.lanes
        if length <= lanes:
            return reduce_lanes(k, run.load(0, lanes=lanes, active=length), length, self.combine)
        chains = min(config.chains, length // lanes)
        totals = k.tile(chains, fill=self.neutral(lanes))
        for chain in range(chains):
            totals[chain] = run.load(chain * lanes, lanes=lanes)
        rest = run.at(chains * lanes)
        summing = self.summing(k, totals.variables, share=count(length, chains * lanes))
        for i, values in summing.tiles(length - chains * lanes, chains * lanes):
            for chain, start in enumerate(range(0, values, lanes)):
                active = values - start
                value = rest.load(i + start, lanes=lanes, active=active)
                pattern = [lane if lane < active else lane + lanes for lane in range(lanes)]
                totals[chain] = self.combine(
                    totals[chain], shuffle(pattern, value, self.neutral(lanes))
                )
        summing.finish()
        total = reduce_tree([totals[chain] for chain in range(chains)], self.combine)
        return reduce_lanes(k, total, lanes, self.combine)
