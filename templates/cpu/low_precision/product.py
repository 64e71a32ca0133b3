"""Dense or convolution as a product of words: in 8 bits, or of bfloat16 pairs.

    for block in parallel(groups, rows / row_block, outputs / column_block):   # rows are pixels
        staged[row, term] = each row's inputs, or its window's, in the products' form
        for vectors in the block's outputs, rows in block:
            for word in terms by unroll:
                tile[rows, vectors] += staged[rows, word] . weight[vectors, word]
            y[rows, vectors] = round(activation(tile * scale + bias + residual))

A word is four bytes, or two values of 16 bits if the weights have zero points or the CPU has no
product of bytes.
"""

import math
from collections.abc import Mapping

from tuner.codegen import expressions as e
from tuner.codegen.builder import Builder, Tile
from tuner.codegen.expressions import Index
from tuner.codegen.instructions import DOT_BF16
from tuner.codegen.tensor import Tensor
from tuner.core.space import Config
from tuner.ops.group_conv2d import GroupConv2d
from tuner.ops.low_precision import BYTES, LowPrecisionOp
from tuner.templates.cpu.blocking import Blocks, balance, block_sizes, cache_use, parallel_blocks
from tuner.templates.cpu.low_precision.inputs import Inputs
from tuner.templates.cpu.low_precision.results import Results
from tuner.templates.cpu.low_precision.tiles import (
    add_products,
    new_tile,
    split_knobs,
    tile_violation,
)
from tuner.templates.cpu.low_precision.wide_pairs import WidePairs
from tuner.templates.cpu.low_precision.words import Arithmetic, Panels
from tuner.templates.cpu.streaming import product
from tuner.templates.knob import Knob
from tuner.templates.sizes import at_most, count, even_size, filled, planned, round_up
from tuner.templates.summation import PRODUCTS
from tuner.templates.template import Template

_TALLEST = 12
_SHORT_RUN = 32  # terms, whose copy costs less than a loop around it
_STAGED_BYTES = 2  # for each term, at most


class CpuWordProduct(Template[LowPrecisionOp]):
    name = "tuner.cpu_word_product"
    ops = ("dense", "group_conv2d")
    dtypes = ("float32", "bfloat16", *BYTES)
    low_precision = True
    any_size = True

    def applies(self) -> bool:
        is_short = self.op.terms() <= PRODUCTS.plain
        return self.op.is_integer or (self.op.dtype == "bfloat16" and is_short)

    def preference(self) -> int:
        return 0 if self.op.is_integer else 1 if DOT_BF16.is_native(self.device) else -1

    @property
    def groups(self) -> int:
        return self.op.groups if isinstance(self.op, GroupConv2d) else 1

    @property
    def outputs(self) -> int:
        return self.op.weight_shape()[0] // self.groups

    @property
    def rows(self) -> int:
        batch, *others = self.op.outputs()["y"]
        return planned(batch) * math.prod(map(planned, others)) // self.op.weight_shape()[0]

    def knobs(self) -> Mapping[str, Knob]:
        m, n, threads, device = self.rows, self.outputs, self.threads, self.device
        widest = min(count(n, device.lanes), 8 if m < 3 else 4)
        vectors = min(4 if m < 3 else device.registers // 8, widest)
        if widest == 3 and count(n, device.lanes) == 3:
            vectors = 3
        spare = 2 + Arithmetic.choose(self.op, device, is_guarded=True).can_saturate
        rows = min((device.registers - spare - vectors) // vectors, 6 if vectors > 1 else 8)
        # Threads that divide the outputs each stage all the rows.
        splits_rows = self.groups > 1 or (m >= 12 * threads and (4 * m >= n or threads == 1))
        room = device.l2 / 4 / (self.op.terms() * _STAGED_BYTES)
        return {
            "rows": Knob(
                "rows of the register tile", range(1, min(m, _TALLEST) + 1), even_size(m, rows)
            ),
            "vectors": Knob("vectors across the register tile", range(1, widest + 1), vectors),
            "unroll": Knob("words in one trip", [1, 2, 4], default=2),
            "row_block": Knob(
                "rows in a block",
                [b for b in block_sizes(m, threads, least=6) if b <= max(8 * room, 6)] or [6],
                default=at_most(min(room, 200, count(m, threads) if splits_rows else m)),
            ),
            **split_knobs(n, threads, splits_rows),
        }

    def violation(self, config: Config) -> str | None:
        return tile_violation(config.rows, config.vectors, self.device)

    def features(self, config: Config) -> Mapping[str, float]:
        width, terms = config.vectors * self.device.lanes, self.op.terms()
        blocks = [
            (self.groups, 1),
            (self.rows, round_up(config.row_block, config.rows)),
            (self.outputs, round_up(config.column_block, width)),
        ]
        return {
            "accumulators": config.rows * config.vectors,
            "reuse": config.rows * config.vectors / (config.rows + config.vectors),
            "tile_fill": filled(self.rows, config.rows) * filled(self.outputs, width),
            **cache_use(
                self.device,
                panel=terms * width,
                input_block=config.row_block * terms * _STAGED_BYTES,
            ),
            "balance": balance(blocks, self.threads),
        }

    def kernel(self, k: Builder, config: Config) -> None:
        op, lanes, n = self.op, self.device.lanes, self.outputs
        way = Arithmetic.choose(op, self.device, is_guarded=True)
        panels = Panels(k, op, way, (self.groups, lanes))
        inputs = Inputs(k, op, way, lanes, self.threads)
        results = Results(k, op, way, lanes, self.threads)
        m, width = product(results.y.shape[:-1]), config.vectors * lanes
        y = results.y.reshape(m, self.groups * n)
        axes = [
            Blocks.of_tiles(m, config.row_block, config.rows),
            Blocks(self.groups, 1),
            Blocks.of_tiles(n, config.column_block, width),
        ]
        # An odd number of cache lines keeps a tile's rows in different sets.
        line = 64 // way.x_dtype.itemsize
        pitch = (count(panels.words * way.terms, line) | 1) * line
        scratch = k.scratch("staged", self.threads, axes[0].size, pitch, dtype=way.x_dtype)
        wide = WidePairs(k, panels, scratch) if way.can_saturate else None

        def add_words(tile: Tile, x: Tensor, own: Tensor) -> None:
            height, vectors = tile.shape
            for word in k.range(panels.words, unroll=config.unroll, name="word"):
                xs = [way.spread(x, i, word * way.terms, lanes=lanes) for i in range(height)]
                weights = [results.centred(panels.load(own, v, word), v) for v in range(vectors)]
                add_products(k, way, tile, xs, weights)

        outermost = 2 if config.split == "columns" else 0
        for rows, (group, _), columns in parallel_blocks(k, axes, outermost):
            inputs.open()
            results.open(inputs)
            staged, own_rows = scratch.part(k.thread), k.let(e.minimum(m - rows[0], rows[1]))
            for row in k.range(own_rows, name="row"):
                self._stage(k, inputs, (rows[0] + row, group), staged.part(row))
                inputs.pad(staged.part(row).at(op.terms()), -op.terms() % way.terms)
            if wide:
                wide.open()
            for column, channels in k.tiles(n, width, columns, name="column"):
                own, vectors = panels.at(group, column), range(count(channels, lanes))
                results.begin(group * n + column, channels, panels, own)
                # Each way has a tile of its own, since a shared one would spill in both.
                for guarded in wide.branches(own, len(vectors), own_rows) if wide else [None]:
                    for row, height in k.tiles(m, config.rows, rows, name="row"):
                        tile, first = new_tile(k, results, height, len(vectors)), row - rows[0]
                        if guarded:
                            guarded.add(tile, first, own)
                        else:
                            add_words(tile, staged.at(first, 0), own)
                        for i in range(height):
                            place = y.part(row + i).at(group * n + column)
                            results.store(place, [tile[i, v] for v in vectors], channels)
        results.finish()

    def _stage(self, k: Builder, inputs: Inputs, at: tuple[Index, Index], staged: Tensor) -> None:
        op, x, (row, group) = self.op, inputs.x, at
        channels = op.weight_shape()[1]
        if not isinstance(op, GroupConv2d) or (
            op.span == op.stride == (1, 1) and not any(op.padding)
        ):
            rows = x.reshape(product(x.shape[:-1]), self.groups, channels)
            inputs.copy(rows.part(row, group), staged, channels)
            return
        image, *pixel = k.unravel(row, x.shape[0], *op.out_size)
        top, left = (k.let(pixel[a] * op.stride[a] - op.padding[a], "corner") for a in (0, 1))
        (height, width), taps = op.in_size, op.kernel[1]
        has_runs = op.groups == op.dilation[1] == 1  # a window's row is contiguous
        is_inside = (top >= 0) & (top + op.span[0] <= height) & (left >= 0) & (left + taps <= width)
        with k.when(has_runs and is_inside):
            window, length = x.part(image).at(top, left, 0), taps * channels
            unroll = op.kernel[0] if length <= _SHORT_RUN else 1
            for r in k.range(op.kernel[0], unroll=unroll, name="tap_row"):
                inputs.copy(window.part(r * op.dilation[0], 0), staged.at(r * length), length)
        with k.otherwise():
            for r in k.range(op.kernel[0], name="tap_row"):
                h = k.let(top + r * op.dilation[0], "h")
                for s in k.range(taps, name="tap"):
                    w, place = k.let(left + s * op.dilation[1], "w"), (r * taps + s) * channels
                    with k.when((h >= 0) & (h < height) & (w >= 0) & (w < width)):
                        source = x.part(image, h, w).at(group * channels)
                        inputs.copy(source, staged.at(place), channels)
                    with k.otherwise():
                        inputs.pad(staged.at(place), channels)
