"""Attention on a CPU, with vectors along the queries and a running softmax.

    for block in parallel(batch, heads, queries / query_block):
        q[panel, step, query] = the block's queries, transposed and scaled
        for keys in those that the block sees, by key_block:     # `stage` copies keys and values
            for panel in block:                                  # `vectors` wide
                scores[key, query] = key[key, :] @ q[panel]      # `key_rows` keys at a time
                largest = max(largest, scores + mask)
                weights = exp(scores - largest)
                sums[panel] = sums[panel] * exp(former - largest) + value.T @ weights
        y[block] = the sums over the weights' total, transposed

So only a block of scores ever exists. Keys and values are read where they lie, one value at a time,
and the softmax needs no step across a vector's lanes.
"""

import math
from collections.abc import Iterator, Mapping

from tuner.codegen import expressions as e
from tuner.codegen.builder import Builder, Tile
from tuner.codegen.expressions import Expr, Index
from tuner.codegen.tensor import Tensor
from tuner.core.space import Config
from tuner.ops.attention import Attention
from tuner.templates import attention_parts as parts
from tuner.templates.attention_parts import LOWEST, AttentionTemplate, Head, Operands
from tuner.templates.cpu.blocking import (
    Block,
    balance,
    cache_use,
    lanes_knob,
    too_many_registers,
)
from tuner.templates.cpu.microkernel import Product, multiply_add, registers_needed, transpose
from tuner.templates.cpu.streaming import copy_vectors
from tuner.templates.knob import Knob
from tuner.templates.sizes import FLOAT_BYTES, at_most, count, even_sizes, filled

_TALLEST = 12  # rows of a register tile


class CpuAttention(AttentionTemplate):
    name = "tuner.cpu_attention"

    def knobs(self) -> Mapping[str, Knob]:
        sizes, registers = self.sizes, self.device.registers
        lanes = lanes_knob(self.device, sizes.queries)
        vectors = min(count(sizes.queries, lanes.default), 4 if registers > 16 else 2)
        rows = min((registers - 1 - vectors) // vectors, 8 if vectors < 3 else 6)
        panels = count(sizes.queries, vectors * lanes.default)
        tasks = count(4 * self.threads, sizes.batch * sizes.heads) if self.threads > 1 else 1
        return {
            "lanes": lanes,
            "vectors": Knob("vectors of queries in a panel", range(1, 5), default=vectors),
            "key_rows": Knob("keys in the scores' register tile", range(2, _TALLEST + 1), rows),
            "value_rows": Knob(
                "values in the sums' register tile",
                even_sizes(sizes.value_size, range(2, _TALLEST + 1)),
                default=at_most(rows),
            ),
            "unroll": Knob("steps of a product in one trip", [1, 2, 4], default=4),
            "key_block": Knob("keys in a block", [24, 48, 72, 96, 144, 240, 480], default=96),
            "query_block": Knob(
                "panels in a block", [1, 2, 3, 4, 6, 8], default=at_most(min(8, panels / tasks))
            ),
            "stage": Knob(
                "copy a block's keys and values to a compact buffer first", [False, True]
            ),
        }

    def violation(self, config: Config) -> str | None:
        rows = max(config.key_rows, config.value_rows)
        needed = registers_needed(rows * config.vectors, rows, config.vectors)
        return too_many_registers(needed, self.device)

    def features(self, config: Config) -> Mapping[str, float]:
        sizes, width = self.sizes, config.vectors * config.lanes
        blocks = [(sizes.batch * sizes.heads, 1), (sizes.queries, config.query_block * width)]
        return {
            "accumulators": min(config.key_rows, config.value_rows) * config.vectors,
            "reuse": config.key_rows * config.vectors / (config.key_rows + config.vectors),
            "tile_fill": filled(sizes.queries, width) * filled(config.key_block, config.key_rows),
            **cache_use(
                self.device,
                panel=max(config.key_block, sizes.head_size) * width * FLOAT_BYTES,
                input_block=2 * config.query_block * width * sizes.head_size * FLOAT_BYTES,
            ),
            "balance": balance(blocks, self.threads),
        }

    def kernel(self, k: Builder, config: Config) -> None:
        _Kernel(k, self.op, config, self.threads).write()


class _Kernel:
    def __init__(self, k: Builder, op: Attention, config: Config, threads: int) -> None:
        self.k, self.op, self.config, self.operands = k, op, config, Operands(k, op)
        self.sizes, self.lanes = self.operands.sizes, config.lanes
        self.width, panels = config.vectors * config.lanes, config.query_block
        self.q = k.scratch("queries", threads, panels, self.sizes.head_size, self.width)
        self.sums = k.scratch("sums", threads, panels, self.sizes.value_size, self.width)
        self.largest = k.scratch("largest", threads, panels, self.width)
        self.total = k.scratch("total", threads, panels, self.width)
        self.scores = k.scratch("scores", threads, config.key_block, self.width)
        if config.stage:
            self.keys = k.scratch("keys", threads, config.key_block, self.sizes.head_size)
            self.values = k.scratch("values", threads, config.key_block, self.sizes.value_size)

    def write(self) -> None:
        k, sizes, config = self.k, self.sizes, self.config
        size = config.query_block * self.width
        for b, number, block in k.parallel(
            sizes.batch, sizes.heads, e.ceil_div(sizes.queries, size)
        ):
            head, first = self.operands.head(b, number), k.let(block * size, "first")
            queries = k.let(e.minimum(sizes.queries - first, size), "queries")
            vectors = k.let(e.ceil_div(queries, self.lanes), "vectors")
            self._begin(head, first, vectors)
            start, stop = self.operands.visible(b, first, first + queries - 1)
            for key in k.range(start, stop, step=config.key_block, name="key"):
                keys = key, k.let(e.minimum(stop - key, config.key_block), "keys")
                own = self._from_key(head, keys)
                for vector, width in k.tiles(vectors, config.vectors, name="vector"):
                    self._panel(own, b, first, (vector, width), keys)
            self._finish(head, first, vectors)

    def _at(self, scratch: Tensor, vector: Index) -> Tensor:
        """A thread's scratch, from the block's vector of this number on."""
        panel = scratch.part(self.k.thread, vector // self.config.vectors)
        return panel.at(*[0] * (len(panel.shape) - 1), vector % self.config.vectors * self.lanes)

    def _rows(self, tensor: Tensor, first: Index) -> list[Tensor]:
        """Return a tensor's rows for a vector of queries.

        The last query stands in for any past it.
        """
        return [
            tensor.part(e.minimum(first + n, self.sizes.queries - 1)) for n in range(self.lanes)
        ]

    def _begin(self, head: Head, first: Index, vectors: Index) -> None:
        k, lanes = self.k, self.lanes
        for vector in k.range(vectors, name="vector"):
            rows, q = self._rows(head.query, first + vector * lanes), self._at(self.q, vector)
            for step, steps in k.tiles(self.sizes.head_size, lanes, name="step"):
                lines = transpose(k, [row.load(step, lanes=lanes, active=steps) for row in rows])
                for line in range(steps):
                    q.store(step + line, 0, value=lines[line] * self.op.factor)
            sums = self._at(self.sums, vector)
            for step in k.range(self.sizes.value_size, name="step"):
                sums.store(step, 0, value=e.constant(0, lanes))
            self._at(self.largest, vector).store(0, value=e.constant(LOWEST, lanes))
            self._at(self.total, vector).store(0, value=e.constant(0, lanes))

    def _from_key(self, head: Head, keys: tuple[Index, Index]) -> Head:
        """The head, with its keys, values and mask beginning at a block's first key."""
        k, key, value = self.k, head.key.at(keys[0], 0), head.value.at(keys[0], 0)
        if self.config.stage:
            copies = self.keys.part(k.thread), self.values.part(k.thread)
            for row in k.range(keys[1], name="row"):
                for source, copy in zip((key, value), copies, strict=True):
                    whole = k.tiles(source.shape[1], self.lanes)
                    copy_vectors(source.part(row), copy.part(row), whole, self.lanes)
            key, value = copies
        return head._replace(key=key, value=value, mask=head.mask and head.mask.at(0, keys[0]))

    def _panel(
        self, head: Head, b: Index, first: Index, panel: Block, keys: tuple[Index, Index]
    ) -> None:
        k, lanes, (vector, width), length = self.k, self.lanes, panel, keys[1]
        query = k.let(first + vector * lanes, "query")
        position = k.let(self.operands.position(b, query) - keys[0], "position")
        if self.op.causal:
            length = k.let(e.maximum(e.minimum(position + width * lanes, length), 0), "seen")
        scores, q = self.scores.part(k.thread), self._at(self.q, vector)
        for row, rows in k.tiles(length, self.config.key_rows, name="row"):
            tile = self._product(head.key.at(row, 0), q, (rows, width), self.sizes.head_size)
            for i, v in tile:
                scores.store(row + i, v * lanes, value=tile[i, v])
        if self.op.softcap:
            for row, v, score in self._each_score(0, length, width):
                scores.store(row, v * lanes, value=parts.capped(k, self.op, score))
        if head.mask:
            self._apply_mask(head.mask, query, length, width)
        self._hide_by_position(position, length, width)
        corrections, sums = self._softmax(vector, width, length), self._at(self.sums, vector)
        for row, rows in k.tiles(self.sizes.value_size, self.config.value_rows, name="row"):
            tile = self._product(head.value.permute(1, 0).at(row, 0), scores, (rows, width), length)
            for i, v in tile:
                former = sums.load(row + i, v * lanes, lanes=lanes)
                sums.store(row + i, v * lanes, value=e.fma(former, corrections[v], tile[i, v]))

    def _product(self, left: Tensor, right: Tensor, shape: tuple[int, int], depth: Index) -> Tile:
        k, lanes, (rows, width) = self.k, self.lanes, shape
        tile = k.tile(rows, width, fill=e.constant(0, lanes))
        for step in k.range(depth, unroll=self.config.unroll, name="step"):
            lefts = [e.broadcast(left[i, step], lanes) for i in range(rows)]
            rights = [right.load(step, v * lanes, lanes=lanes) for v in range(width)]
            multiply_add(k, [Product(tile[i, v], lefts[i], rights[v]) for i, v in tile])
        return tile

    def _each_score(
        self, start: Index, stop: Index, width: int
    ) -> Iterator[tuple[Index, int, Expr]]:
        """A loop over some keys, with each vector of their scores."""
        scores = self.scores.part(self.k.thread)
        for row in self.k.range(start, stop, name="row"):
            for v in range(width):
                yield (
                    row,
                    v,
                    self.k.let(scores.load(row, v * self.lanes, lanes=self.lanes), "score"),
                )

    def _apply_mask(self, mask: Tensor, query: Index, length: Index, width: int) -> None:
        k, lanes, scores = self.k, self.lanes, self.scores.part(self.k.thread)
        with k.when(e.equal(mask.shape[0], 1)):
            for row, v, score in self._each_score(0, length, width):
                scores.store(row, v * lanes, value=parts.masked(self.op, score, mask[0, row]))
        with k.otherwise():
            whole = k.let(length // lanes * lanes * mask.strides[1], "whole")
            for column in k.range(width * lanes, step=lanes, name="column"):
                rows = self._rows(mask, query + column)
                for key in k.range(whole, step=lanes, name="key"):
                    lines = transpose(k, [row.load(key, lanes=lanes) for row in rows])
                    for number, line in enumerate(lines):
                        score = scores.load(key + number, column, lanes=lanes)
                        scores.store(key + number, column, value=parts.masked(self.op, score, line))
                for key in k.range(whole, length, name="key"):
                    score = scores.load(key, column, lanes=lanes)
                    line = e.vector([row[key] for row in rows])
                    scores.store(key, column, value=parts.masked(self.op, score, line))

    def _hide_by_position(self, position: Index, length: Index, width: int) -> None:
        """Apply the causal mask and the sliding window to a block's scores.

        `position` is the first query's, counted from the block's first key.
        """
        lanes, scores = self.lanes, self.scores.part(self.k.thread)
        lane = e.vector([e.constant(number, dtype="int32") for number in range(lanes)])
        if self.op.causal:
            for row, v, score in self._each_score(e.maximum(position + 1, 0), length, width):
                is_seen = lane >= e.cast(row - position - v * lanes, "int32")
                scores.store(row, v * lanes, value=e.select(is_seen, score, -math.inf))
        if self.op.window:
            oldest = position - self.op.window + 1
            for row, v, score in self._each_score(
                0, e.minimum(oldest + width * lanes, length), width
            ):
                is_seen = lane <= e.cast(row - oldest - v * lanes, "int32")
                scores.store(row, v * lanes, value=e.select(is_seen, score, -math.inf))

    def _softmax(self, vector: Index, width: int, length: Index) -> Tile:
        """Turn the scores into weights. Return what the sums so far must be multiplied by."""
        k, lanes, scores = self.k, self.lanes, self.scores.part(self.k.thread)
        stored, totals = self._at(self.largest, vector), self._at(self.total, vector)
        largest, total, corrections = (k.tile(width, fill=e.constant(0, lanes)) for _ in range(3))
        for v in range(width):
            largest[v] = stored.load(v * lanes, lanes=lanes)
        for _, v, score in self._each_score(0, length, width):
            largest[v] = parts.larger(score, largest[v])
        for row, v, score in self._each_score(0, length, width):
            weight = k.let(parts.weight_of(k, score - largest[v]), "weight")
            scores.store(row, v * lanes, value=weight)
            total[v] += weight
        for v in range(width):
            corrections[v] = parts.weight_of(k, stored.load(v * lanes, lanes=lanes) - largest[v])
            stored.store(v * lanes, value=largest[v])
            former = totals.load(v * lanes, lanes=lanes)
            totals.store(v * lanes, value=e.fma(former, corrections[v], total[v]))
        return corrections

    def _finish(self, head: Head, first: Index, vectors: Index) -> None:
        k, lanes = self.k, self.lanes
        for vector in k.range(vectors, name="vector"):
            sums, rows = self._at(self.sums, vector), self._rows(head.y, first + vector * lanes)
            total = k.let(self._at(self.total, vector).load(0, lanes=lanes), "total")
            reciprocal = k.let(1.0 / total, "reciprocal")
            for step, steps in k.tiles(self.sizes.value_size, lanes, name="step"):
                loaded = (sums.load(step + n, 0, lanes=lanes) for n in range(steps))
                lines = transpose(
                    k, [parts.normalised(self.op, s, total, reciprocal) for s in loaded]
                )
                # The last query's own lane is stored last, over those that stood in for it.
                for row, line in reversed([*zip(rows, lines, strict=True)]):
                    row.store(step, value=line, active=steps)
