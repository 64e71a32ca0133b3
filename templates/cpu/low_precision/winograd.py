"""A 3 x 3 convolution in 8 bits by Winograd's F(2x2, 3x3), exactly, with products of 16 bits.

    for block in parallel(patches / patch_block, outputs / column_block):   # a patch is 2 x 2
        staged[point, patch, channel] = B' (the patch's 4 x 4 inputs) B
        for vectors in the block's outputs:
            filters[point, word, vectors] = 2G (3 x 3 weights) 2G'
            for point in 16, patches in block, word in channels by unroll:
                sums[point, patches, vectors] += staged[point, patches, word] . filters[point, word]
            y[patch, vectors] = round(activation(A' sums A / 4 * scale + bias + residual))

Doubling G keeps every value whole. The sums at a point may wrap, and four times the result may not.
The weights are transformed on each call, so that they stay in their own size.
"""

import math
from collections.abc import Callable, Mapping, Sequence

from tuner.codegen import expressions as e
from tuner.codegen.builder import Builder
from tuner.codegen.expressions import Expr, Index
from tuner.codegen.tensor import Tensor
from tuner.core.dtypes import INT16, INT32
from tuner.core.space import Config
from tuner.ops.group_conv2d import GroupConv2d
from tuner.ops.low_precision import BYTES
from tuner.templates.cpu.blocking import (
    MAX_STAGED_BYTES,
    Block,
    Blocks,
    balance,
    block_sizes,
    cache_use,
    parallel_blocks,
)
from tuner.templates.cpu.low_precision.inputs import Inputs, pieces
from tuner.templates.cpu.low_precision.results import Results
from tuner.templates.cpu.low_precision.tiles import add_products, split_knobs, tile_violation
from tuner.templates.cpu.low_precision.words import IN_16_BITS, Arithmetic, Panels
from tuner.templates.knob import Knob
from tuner.templates.sizes import at_most, count, even_size, filled, planned, round_up
from tuner.templates.template import Template

_POINTS = 16
_TALLEST = 12
# What each transform costs, as so many more outputs, inputs and patches of the products.
_INPUT_COST, _OUTPUT_COST, _FILTER_COST = 5, 5, 7
_WORTHWHILE = 0.75  # of the plain convolution's products

_Grid = list[list[Expr]]


class CpuWordWinograd(Template[GroupConv2d]):
    name = "tuner.cpu_word_winograd"
    ops = ("group_conv2d",)
    dtypes = ("float32", *BYTES)
    low_precision = True
    any_size = True

    def applies(self) -> bool:
        op = self.op
        is_plain = op.kernel == (3, 3) and op.stride == op.dilation == (1, 1) and op.groups == 1
        fits = op.is_integer and 4 * op.largest_sum() < 2**31
        return is_plain and fits and op.group_inputs % IN_16_BITS.terms == 0

    def preference(self) -> int:
        """A dot product of bytes is over twice as fast as these products."""
        op = self.op
        transforms = _INPUT_COST / op.out_channels + _OUTPUT_COST / op.group_inputs
        products = _POINTS * (self.patches * (1 + transforms) + _FILTER_COST)
        saves = products < _WORTHWHILE * 9 * planned(op.input[0]) * math.prod(op.out_size)
        return 1 if saves and Arithmetic.choose(op, self.device) == IN_16_BITS else -1

    @property
    def patches(self) -> int:
        return planned(self.op.input[0]) * math.prod(count(side, 2) for side in self.op.out_size)

    def knobs(self) -> Mapping[str, Knob]:
        m, n, threads, device = self.patches, self.op.out_channels, self.threads, self.device
        widest = min(count(n, device.lanes), 4)
        vectors = min(device.registers // 8, widest)
        tallest = min((device.registers - 2 - vectors) // vectors, 6)
        # Threads that divide the patches each transform all the weights, and the other way round.
        splits_patches = m * _INPUT_COST >= n * _FILTER_COST
        most = max(MAX_STAGED_BYTES // self._staged_bytes(1), 4)
        usual = max(device.l2 / 2 / self._staged_bytes(1), 8 * _FILTER_COST)
        return {
            "patches": Knob(
                "patches in the register tile",
                range(1, min(m, _TALLEST) + 1),
                even_size(m, tallest),
            ),
            "vectors": Knob("vectors across the register tile", range(1, widest + 1), vectors),
            "unroll": Knob("words in one trip", [1, 2], default=1),
            "patch_block": Knob(
                "patches in a block",
                [size for size in block_sizes(m, threads, least=4) if size <= most],
                default=at_most(min(usual, count(m, threads) if splits_patches else m)),
            ),
            **split_knobs(n, threads, splits_patches, rows="patches"),
        }

    def violation(self, config: Config) -> str | None:
        return tile_violation(config.patches, config.vectors, self.device)

    def features(self, config: Config) -> Mapping[str, float]:
        n, width = self.op.out_channels, config.vectors * self.device.lanes
        blocks = [
            (self.patches, round_up(config.patch_block, config.patches)),
            (n, round_up(config.column_block, width)),
        ]
        return {
            "accumulators": config.patches * config.vectors,
            "tile_fill": filled(self.patches, config.patches) * filled(n, width),
            **cache_use(self.device, input_block=self._staged_bytes(config.patch_block)),
            "balance": balance(blocks, self.threads),
        }

    def _staged_bytes(self, patches: int) -> int:
        return _POINTS * patches * self.op.group_inputs * INT16.itemsize

    def kernel(self, k: Builder, config: Config) -> None:
        _Kernel(k, self, config).write()


class _Kernel:
    def __init__(self, k: Builder, template: CpuWordWinograd, config: Config) -> None:
        op, lanes, threads = template.op, template.device.lanes, template.threads
        self.k, self.op, self.config, self.lanes = k, op, config, lanes
        self.panels = Panels(k, op, IN_16_BITS, (1, lanes))
        self.inputs = Inputs(k, op, IN_16_BITS, lanes, threads)
        self.results = Results(k, op, IN_16_BITS, lanes, threads)
        self.words = op.group_inputs // IN_16_BITS.terms
        self.grid = k["x"].shape[0], *(count(side, 2) for side in op.out_size)
        self.patches = Blocks.of_tiles(math.prod(self.grid), config.patch_block, config.patches)
        # Odd extents keep the 16 points, which a transform touches at once, in different sets.
        rows, line, vectors = self.patches.size | 1, 64 // INT16.itemsize, config.vectors
        pitch = (count(op.group_inputs, line) | 1) * line
        self.staged = k.scratch("staged", threads, _POINTS, rows, pitch, dtype=INT16)
        filters = threads, _POINTS, self.words | 1, vectors, 2 * lanes
        self.filters = k.scratch("filters", *filters, dtype=INT16)
        self.sums = k.scratch("sums", threads, _POINTS, rows, vectors, lanes, dtype=INT32)

    def write(self) -> None:
        k, n, config = self.k, self.op.out_channels, self.config
        width = config.vectors * self.lanes
        axes = [self.patches, Blocks.of_tiles(n, config.column_block, width)]
        for patches, columns in parallel_blocks(k, axes, int(config.split == "columns")):
            self.inputs.open()
            self.results.open(self.inputs)
            own_patches = k.let(e.minimum(self.patches.extent - patches[0], patches[1]))
            for patch in k.range(own_patches, name="patch"):
                self._transform_inputs(patch, self._corner(patches[0] + patch))
            for column, channels in k.tiles(n, width, columns, name="column"):
                own, vectors = self.panels.at(0, column), count(channels, self.lanes)
                self.results.begin(column, channels, self.panels, own)
                self._transform_weights(own, vectors)
                for point in k.range(_POINTS, name="point"):
                    for first, height in k.tiles(self.patches.extent, config.patches, patches):
                        self._multiply(point, (first - patches[0], height), vectors)
                for patch in k.range(own_patches, name="patch"):
                    self._store(patch, self._corner(patches[0] + patch), (column, channels))
        self.results.finish()

    def _corner(self, patch: Index) -> tuple[Index, Index, Index]:
        image, row, column = self.k.unravel(patch, *self.grid)
        return image, 2 * row, 2 * column

    def _transform_inputs(self, patch: Index, corner: tuple[Index, Index, Index]) -> None:
        k, op, x = self.k, self.op, self.inputs.x.part(corner[0])
        rows, columns = (
            [self._clamped(corner[1 + a] + n - op.padding[a], op.in_size[a]) for n in range(4)]
            for a in (0, 1)
        )
        for at, lanes in pieces(k, op.group_inputs, 2 * self.lanes):
            pixels = [
                [self.inputs.load(x, h, w, at, lanes=lanes) & (in_h & in_w) for w, in_w in columns]
                for h, in_h in rows
            ]
            for point, value in enumerate(_both_ways(k, _of_inputs, pixels)):
                self.staged.store(k.thread, point, patch, at, value=value)

    def _clamped(self, place: Index, extent: int) -> tuple[Index, Expr]:
        """The nearest place in the image, and a mask that is zero in the padding."""
        nearest = self.k.let(e.maximum(e.minimum(place, extent - 1), 0), "nearest")
        ones, zeros = (e.constant(bits, dtype=INT16) for bits in (-1, 0))
        return nearest, self.k.let(e.select(e.equal(nearest, place), ones, zeros), "mask")

    def _transform_weights(self, own: Tensor, vectors: int) -> None:
        k, words = self.k, self.words
        for v in k.range(vectors, name="vector"):
            for word in k.range(words, name="word"):
                loaded = (self.panels.load(own, v, tap * words + word) for tap in range(9))
                taps = [self.results.centred(tap, v) for tap in loaded]
                points = _both_ways(k, _of_weights, [taps[:3], taps[3:6], taps[6:]])
                for point, value in enumerate(points):
                    self.filters.store(k.thread, point, word, v, 0, value=value)

    def _multiply(self, point: Index, patches: Block, vectors: int) -> None:
        k, lanes, (first, height) = self.k, self.lanes, patches
        x = self.staged.part(k.thread, point).at(first, 0)
        filters = self.filters.part(k.thread, point)
        tile = k.tile(height, vectors, fill=self.results.start(0))
        for word in k.range(self.words, unroll=self.config.unroll, name="word"):
            xs = [IN_16_BITS.spread(x, i, 2 * word, lanes=lanes) for i in range(height)]
            weights = [filters.load(word, v, 0, lanes=2 * lanes) for v in range(vectors)]
            add_products(k, IN_16_BITS, tile, xs, weights)
        for i, v in tile:
            self.sums.store(k.thread, point, first + i, v, 0, value=tile[i, v])

    def _store(self, patch: Index, corner: tuple[Index, Index, Index], columns: Block) -> None:
        k, lanes, (image, top, left), (column, channels) = self.k, self.lanes, corner, columns
        sums, (height, width) = self.sums.part(k.thread), self.op.out_size
        pixels = []
        for v in range(count(channels, lanes)):
            points = [
                [sums.load(4 * i + j, patch, v, 0, lanes=lanes) for j in range(4)] for i in range(4)
            ]
            pixels.append([k.let(total >> 2) for total in _both_ways(k, _of_sums, points)])
        for number, totals in enumerate(zip(*pixels, strict=True)):
            down, across = divmod(number, 2)
            has_row = not (down and height % 2) or top + down < height
            has_column = not (across and width % 2) or left + across < width
            with k.when(has_row & has_column):
                y = self.results.y.part(image, top + down, left + across).at(column)
                self.results.store(y, totals, channels)


def _both_ways(k: Builder, transform: Callable[..., Sequence[Expr]], grid: _Grid) -> list[Expr]:
    """A transform along each row of a grid, and then down each column. The result is by rows."""
    for _ in range(2):
        lines = [[*map(k.let, transform(*map(k.let, line)))] for line in grid]
        grid = [list(line) for line in zip(*lines, strict=True)]
    return [value for line in grid for value in line]


def _of_inputs(a: Expr, b: Expr, c: Expr, d: Expr) -> list[Expr]:
    return [a - c, b + c, c - b, b - d]


def _of_weights(a: Expr, b: Expr, c: Expr) -> list[Expr]:
    return [a + a, a + c + b, a + c - b, c + c]


def _of_sums(a: Expr, b: Expr, c: Expr, d: Expr) -> list[Expr]:
    return [a + b + c, b - c - d]
