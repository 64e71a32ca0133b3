"""Attention on a GPU, with a running softmax, so that the scores never reach global memory.

for block in grid(batch, heads, queries / (warps * rows)):
    shared queries = the block's
    for step in the visible keys by 32:
        shared keys, values = the step's
        scores[rows] = queries[rows] . keys[lane]           # a warp has `rows` queries
        rescale the sums to the largest score so far, and share the scores' weights
        sums[rows, the lane's columns] += weights[rows, :] @ values[:, the lane's columns]
    y[rows] = sums / the total of the weights
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from tuner.codegen import expressions as e
from tuner.codegen.builder import Builder, Tile
from tuner.codegen.expressions import Condition, Expr, Index
from tuner.codegen.tensor import Tensor
from tuner.core.device import WARP
from tuner.core.space import Config
from tuner.templates.attention_parts import (
    LOWEST,
    AttentionTemplate,
    Head,
    Operands,
    capped,
    larger,
    masked,
    normalised,
)
from tuner.templates.cuda.parts import lanes_of, load_if, reduce_in_warp, together
from tuner.templates.cuda.resources import Resources
from tuner.templates.knob import Knob
from tuner.templates.sizes import count, filled, powers_of_two, round_up

_LANES = 4  # of a read from shared memory


class _Shared(NamedTuple):
    queries: Tensor
    keys: Tensor
    values: Tensor
    weights: Tensor  # [query, key]
    largest: Tensor  # [query]


class CudaAttention(AttentionTemplate):
    name = "tuner.cuda_attention"
    kind = "cuda"

    def applies(self) -> bool:
        return super().applies() and not self.violation(Config(warps=1, rows=1))

    def knobs(self) -> Mapping[str, Knob]:
        rows = powers_of_two(1, min(self.sizes.queries, 8))
        return {
            "warps": Knob("warps in a block", [1, 2, 4, 8], default=Knob.BEST),
            "rows": Knob("queries of a warp", rows, default=Knob.BEST),
        }

    def violation(self, config: Config) -> str | None:
        return self._resources(config).violation(self.device)

    def features(self, config: Config) -> Mapping[str, float]:
        return self._resources(config).features(self.device) | {"estimate": self.estimate(config)}

    def estimate(self, config: Config) -> float:
        """A rough share of the peak: many products for each key that is read, on a busy GPU."""
        height = config.warps * config.rows
        used = filled(self.sizes.queries, height) / (1 + 2 / config.rows + 8 / height)
        return float(self._resources(config).busy(self.device) * used)

    def kernel(self, k: Builder, config: Config) -> None:
        operands, threads, rows = Operands(k, self.op), config.warps * WARP, config.rows
        sizes, height = operands.sizes, config.warps * rows
        grid = sizes.batch, sizes.heads, e.ceil_div(sizes.queries, height)
        for b, number, block in k.parallel(*grid, block=threads):
            head, top = operands.head(b, number), k.let(block * height, "top")
            warp, lane = k.unravel(k.thread, config.warps, WARP, name="place")
            shapes = zip(_Shared._fields, self._shared_shapes(config), strict=True)
            shared = _Shared(*(k.shared(name, *shape) for name, shape in shapes))
            own = [warp * rows + i for i in range(rows)]
            _stage(k, threads, shared.queries, head.query, top, sizes.queries)

            largest, totals = k.tile(rows, fill=LOWEST, name="largest"), k.tile(rows, fill=0.0)
            sums = k.tile(rows, self._columns, fill=0.0)
            start, stop = operands.visible(b, top, e.minimum(top + height, sizes.queries) - 1)
            for first in k.range(start, stop, step=WARP, name="first"):
                _stage(k, threads, shared.keys, head.key, first, stop)
                _stage(k, threads, shared.values, head.value, first, stop)
                k.barrier()
                scores = self._products(k, shared, own, lane)
                for i, row in enumerate(own):
                    # Queries past the end repeat the last, so that every thread stays in step.
                    query = k.let(e.minimum(top + row, sizes.queries - 1), "query")
                    ahead = k.let(first + lane - operands.position(b, query), "ahead")
                    at = query, e.minimum(first + lane, stop - 1)
                    is_visible = (first + lane < stop) & self._is_in_view(ahead)
                    scores[i] = e.select(is_visible, self._score(k, head, scores[i], at), -math.inf)
                    best = reduce_in_warp(k, scores[i], WARP, larger)
                    with k.when(e.equal(lane, 0)):
                        shared.largest[row] = larger(best, largest[i])
                k.barrier()
                for i, row in enumerate(own):
                    latest = k.let(shared.largest[row], "latest")
                    shared.weights[row, lane] = e.flushed_exp(scores[i] - latest)
                    decay = k.let(e.flushed_exp(largest[i] - latest), "decay")
                    largest[i], totals[i] = latest, totals[i] * decay
                    for j in range(self._columns):
                        sums[i, j] = sums[i, j] * decay
                k.barrier()
                self._add_values(k, shared, own, lane, (sums, totals))
                k.barrier()

            for i, j in sums:
                row, column = top + own[i], lane + j * WARP
                with k.when((row < sizes.queries) & (column < sizes.value_size)):
                    head.y[row, column] = normalised(self.op, sums[i, j], totals[i], 1 / totals[i])

    def _products(self, k: Builder, shared: _Shared, own: list[Index], lane: Index) -> Tile:
        scores = k.tile(len(own), fill=0.0, name="score")
        for at in k.range(self._depth, step=_LANES, unroll=4, name="at"):
            key = _read(k, shared.keys, lane, at)
            for i, row in enumerate(own):
                for a, b in zip(_read(k, shared.queries, row, at), key, strict=True):
                    scores[i] = e.fma(a, b, scores[i])
        return scores

    def _score(self, k: Builder, head: Head, product: Expr, at: tuple[Index, Index]) -> Expr:
        score = k.let(capped(k, self.op, product * self.op.factor), "score")
        return score if head.mask is None else masked(self.op, score, head.mask[at])

    def _is_in_view(self, ahead: Index) -> Condition:
        """Whether a query may attend to the key that lies `ahead` positions after it."""
        window = self.op.window
        return (not self.op.causal or ahead <= 0) & (not window or ahead > -window)

    def _add_values(
        self, k: Builder, shared: _Shared, own: list[Index], lane: Index, tiles: tuple[Tile, Tile]
    ) -> None:
        """A step is summed apart, which keeps the rounding of a long row small."""
        sums, totals = (k.tile(*tile.shape, fill=0.0, name="step") for tile in tiles)
        for at in k.range(WARP, step=_LANES, unroll=2, name="at"):
            weights = [_read(k, shared.weights, row, at) for row in own]
            for key in range(_LANES):
                for j in range(self._columns):
                    value = k.let(shared.values[at + key, lane + j * WARP], "value")
                    for i, each in enumerate(weights):
                        sums[i, j] = e.fma(each[key], value, sums[i, j])
                for i, each in enumerate(weights):
                    totals[i] = totals[i] + each[key]
        for whole, step in zip(tiles, (sums, totals), strict=True):
            for cell in whole:
                whole[cell] = whole[cell] + step[cell]

    @property
    def _depth(self) -> int:
        return round_up(self.sizes.head_size, _LANES)

    @property
    def _columns(self) -> int:
        return count(self.sizes.value_size, WARP)

    def _shared_shapes(self, config: Config) -> list[tuple[int, ...]]:
        height = config.warps * config.rows
        # With an odd number of vectors in a row, eight keys cover the banks.
        keys = WARP, (self._depth // _LANES | 1) * _LANES
        values = WARP, self._columns * WARP
        return [(height, self._depth), keys, values, (height, WARP), (round_up(height, WARP),)]

    def _resources(self, config: Config) -> Resources:
        sizes, shapes = self.sizes, self._shared_shapes(config)
        return Resources(
            blocks=sizes.batch * sizes.heads * count(sizes.queries, config.warps * config.rows),
            threads=config.warps * WARP,
            values=config.rows * (2 * self._columns + _LANES + 4) + 16,
            shared=sum(round_up(math.prod(shape), WARP) for shape in shapes),
            has_dynamic_shared=True,
        )


def _stage(
    k: Builder, threads: int, shared: Tensor, source: Tensor, first: Index, stop: Index
) -> None:
    """Copy rows from `first` on. Zeros stand for those from `stop` on, and for further columns."""
    for row, column in together(k, threads, *shared.buffer.type.extents()):
        is_inside = (first + row < stop) & (column < source.shape[1])
        shared[row, column] = load_if(k, is_inside, source[first + row, column])


def _read(k: Builder, shared: Tensor, row: Index, at: Index) -> list[Expr]:
    return lanes_of(k.let(shared.load(row, at, lanes=_LANES), "operand"))
