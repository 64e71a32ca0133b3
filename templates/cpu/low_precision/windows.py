"""Convolution in 8 bits straight from staged rows of the image: depthwise, grouped or plain.

    for block in parallel(batch, height / row_block, channels / channel_block):
        for vectors of output channels in block:
            staged[row, column, word] = the inputs that they read, with the padding
            for row, pixels in block:
                for tap_row in kernel, word in that row:
                    tile[pixels, vectors] += staged[row + tap_row, pixels, word] . weight[word]
                y[row, pixels, vectors] = round(activation(tile * scale + bias + residual))

What a staged word holds depends on the groups:

    a vector's width or more    a few input channels, which all lanes share
    narrower                    for each lane, a few input channels of its own group
    depthwise                   for each lane, its own channel at a few neighbouring columns
"""

import itertools
import math
from collections.abc import Mapping

from tuner.codegen import expressions as e
from tuner.codegen.builder import Builder, Tile
from tuner.codegen.expressions import Expr, Index
from tuner.codegen.tensor import Tensor
from tuner.core.dtypes import INT32, UINT8, UINT16, UINT32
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
from tuner.templates.cpu.low_precision.inputs import Inputs
from tuner.templates.cpu.low_precision.results import Results
from tuner.templates.cpu.low_precision.tiles import add_products, new_tile, tile_violation
from tuner.templates.cpu.low_precision.words import WORD_BYTES, Arithmetic, Panels
from tuner.templates.knob import Knob
from tuner.templates.sizes import at_most, count, even_sizes, filled, planned, round_up
from tuner.templates.template import Template

_WIDEST_KERNEL = 11  # whose columns are unrolled


class CpuWordWindows(Template[GroupConv2d]):
    name = "tuner.cpu_word_windows"
    ops = ("group_conv2d",)
    dtypes = ("float32", *BYTES)
    low_precision = True
    any_size = True

    def applies(self) -> bool:
        op, lanes = self.op, self.device.lanes
        inputs, outputs = op.group_inputs, op.group_outputs
        is_narrow = lanes % outputs == 0 and inputs in (4, 8, 16) and op.out_channels % lanes == 0
        is_wide = outputs % lanes == 0 and inputs % WORD_BYTES == 0
        fits = op.kernel[1] <= _WIDEST_KERNEL and self._staged_bytes(1, 1) <= MAX_STAGED_BYTES
        return op.is_integer and fits and (inputs == outputs == 1 or is_narrow or is_wide)

    def preference(self) -> int:
        return 1 if self.op.groups > 1 and self.op.kernel != (1, 1) else -1

    @property
    def _is_shared(self) -> bool:
        return self.op.group_outputs % self.device.lanes == 0

    def knobs(self) -> Mapping[str, Knob]:
        op, device, (height, width) = self.op, self.device, self.op.out_size
        across = count(op.group_outputs if self._is_shared else op.out_channels, device.lanes)
        widths = [
            n for n in (1, 2, 3, 4) if across % n == 0 or (not self._is_shared and n < across)
        ]
        vectors = max(n for n in widths if n <= (device.registers // 8 if self._is_shared else 2))
        tallest = (device.registers - 2 - vectors) // vectors
        band = count(height, max(self.threads // planned(op.input[0]), 1))
        bands = [n for n in block_sizes(height, self.threads) if n <= band]
        fitting = [n for n in bands if self._staged_bytes(n, vectors) <= device.l2 / 8]
        return {
            "pixels": Knob(
                "output columns in the register tile",
                even_sizes(width, range(1, 15)),
                default=at_most(tallest),
            ),
            "vectors": Knob("vectors of channels in the register tile", widths, default=vectors),
            "row_block": Knob(
                "output rows in a block", block_sizes(height, self.threads), max(fitting, default=1)
            ),
            "channel_block": Knob(
                "output channels in a block",
                block_sizes(op.out_channels, self.threads, 64),
                default=max,
            ),
            "split": Knob("the outer loop over blocks, which threads divide", ["rows", "channels"]),
        }

    def violation(self, config: Config) -> str | None:
        if self._staged_bytes(config.row_block, config.vectors) > 4 * MAX_STAGED_BYTES:
            return "the staged input would not stay in any cache"
        return tile_violation(config.pixels, config.vectors, self.device)

    def features(self, config: Config) -> Mapping[str, float]:
        op, width = self.op, config.vectors * self.device.lanes
        blocks = [
            (planned(op.input[0]), 1),
            (op.out_size[0], config.row_block),
            (op.out_channels, round_up(config.channel_block, width)),
        ]
        return {
            "accumulators": config.pixels * config.vectors,
            "tile_fill": filled(op.out_size[1], config.pixels) * filled(op.out_channels, width),
            **cache_use(self.device, staged=self._staged_bytes(config.row_block, config.vectors)),
            "balance": balance(blocks, self.threads),
        }

    def _staged_bytes(self, rows: int, vectors: int) -> int:
        """Return an upper bound on the staged input's bytes, taking two terms to a word."""
        op = self.op
        words = count(op.group_inputs, 2) * (1 if self._is_shared else vectors * self.device.lanes)
        return ((rows - 1) * op.stride[0] + op.span[0]) * op.padded_size[1] * words * WORD_BYTES

    def kernel(self, k: Builder, config: Config) -> None:
        _Kernel(k, self, config).write()


class _Kernel:
    def __init__(self, k: Builder, template: CpuWordWindows, config: Config) -> None:
        op, lanes, threads = template.op, template.device.lanes, template.threads
        self.k, self.op, self.config, self.lanes = k, op, config, lanes
        self.way = way = Arithmetic.choose(op, template.device)
        self.is_shared, self.is_depthwise = op.group_outputs % lanes == 0, op.group_inputs == 1
        self.panels = Panels(k, op, way, (1, lanes), pads_rows=True)
        self.inputs = Inputs(k, op, way, lanes, threads)
        self.results = Results(k, op, way, lanes, threads)
        self.words = count(op.group_inputs, way.terms)  # of one pixel
        each = op.group_inputs if self.is_shared else config.vectors * self.words * self.vector
        rows = (config.row_block - 1) * op.stride[0] + op.span[0]
        # With a stride, a depthwise window's words begin only at every so many columns.
        is_sparse = self.is_depthwise and op.dilation[1] == 1
        self.spacing = math.gcd(op.stride[1], way.terms) if is_sparse else 1
        self.columns = count(op.padded_size[1], self.spacing)
        self.scratch = k.scratch("staged", threads, rows, self.columns, each, dtype=way.x_dtype)

    @property
    def vector(self) -> int:
        """The terms in a vector of words."""
        return self.lanes * self.way.terms

    def write(self) -> None:
        k, op, config, lanes = self.k, self.op, self.config, self.lanes
        width = config.vectors * lanes
        axes = [
            Blocks(k["x"].shape[0], 1),
            Blocks(op.out_size[0], config.row_block),
            Blocks.of_tiles(op.out_channels, config.channel_block, width),
        ]
        outermost = 2 if config.split == "channels" else 0
        for (image, _), rows, block in parallel_blocks(k, axes, outermost):
            self.inputs.open()
            self.results.open(self.inputs)
            height = k.let(e.minimum(op.out_size[0] - rows[0], rows[1]), "rows")
            for channel, channels in k.tiles(op.out_channels, width, block, name="channel"):
                # A wide group's next tile reads what this one has staged.
                is_new = e.equal(channel % op.group_outputs, 0) | e.equal(channel, block[0])
                with k.when(is_new if self.is_shared else True):
                    self._stage(self.inputs.x.part(image), (rows[0], height), (channel, channels))
                own = self.panels.at(0, channel)
                self.results.begin(channel, channels, self.panels, own)
                for row in k.range(height, name="row"):
                    y = self.results.y.part(image, rows[0] + row).at(0, channel)
                    for pixels in k.tiles(op.out_size[1], config.pixels, name="column"):
                        self._tile(own, y, row, pixels, channels)
        self.results.finish()

    def _tile(self, own: Tensor, y: Tensor, row: Index, pixels: Block, channels: int) -> None:
        k, op, (column, height), vectors = self.k, self.op, pixels, count(channels, self.lanes)
        tile, in_row = new_tile(k, self.results, height, vectors), self.panels.words // op.kernel[0]
        for r in k.range(op.kernel[0], name="tap_row"):
            line = self.scratch.part(k.thread, row * op.stride[0] + r * op.dilation[0])
            x, weights = (
                line.at(column * (op.stride[1] // self.spacing), 0),
                own.at(0, r * in_row, 0),
            )
            for word, tap in enumerate(
                range(0, op.kernel[1], self.way.terms if self.is_depthwise else 1)
            ):
                window = x.at(tap * op.dilation[1] // self.spacing, 0)
                is_last = self.is_depthwise and tap + 1 == op.kernel[1]
                self._add_tap(tile, window, weights.at(0, word * self.words, 0), is_last)
        for i in range(height):
            self.results.store(y.part(column + i), [tile[i, v] for v in range(vectors)], channels)

    def _add_tap(self, tile: Tile, x: Tensor, own: Tensor, is_half_empty: bool) -> None:
        k, way, (height, vectors) = self.k, self.way, tile.shape
        step = self.op.stride[1] // self.spacing
        for word in k.range(self.words, unroll=min(self.words, 2), name="word"):
            weights = [
                self.results.centred(self.panels.load(own, v, word), v, is_half_empty)
                for v in range(vectors)
            ]
            if self.is_shared:
                at = word * way.terms
                xs = [way.spread(x, i * step, at, lanes=self.lanes) for i in range(height)]
                add_products(k, way, tile, xs, weights)
                continue
            for v in range(vectors):
                held, at = k.let(weights[v], "weights"), (v * self.words + word) * self.vector
                for i in range(height):
                    tile[i, v] = way.add(tile[i, v], x.load(i * step, at, lanes=self.vector), held)

    def _stage(self, x: Tensor, rows: tuple[Index, Index], channels: Block) -> None:
        k, op, (top, left, _, right) = self.k, self.op, self.op.padding
        first, (height, width) = channels[0] // op.group_outputs * op.group_inputs, op.in_size
        for row in k.range((rows[1] - 1) * op.stride[0] + op.span[0], name="row"):
            h, line = (
                k.let(rows[0] * op.stride[0] + row - top, "h"),
                self.scratch.part(k.thread, row),
            )
            each = self.scratch.shape[-1]
            assert isinstance(each, int)
            with k.when((h >= 0) & (h < height)):
                source = x.part(h).at(0, first)
                if self.is_depthwise:
                    self._stage_neighbours(source, line, channels[1])
                else:
                    self.inputs.pad(line.part(0), left * each)
                    for w in k.range(width, name="w"):
                        self._stage_pixel(source.part(w), line.part(left + w), channels[1])
                    self.inputs.pad(line.part(left + width), right * each)
            with k.otherwise():
                self.inputs.pad(line.part(0), self.columns * each)

    def _stage_pixel(self, x: Tensor, staged: Tensor, channels: int) -> None:
        op, lanes = self.op, self.lanes
        if self.is_shared:
            self.inputs.copy(x, staged, op.group_inputs)
            return
        read = lanes // op.group_outputs * op.group_inputs  # by one vector of outputs
        for v in range(channels // lanes):
            words = self.k.let(e.bitcast(self.inputs.load(x, v * read, lanes=read), INT32), "words")
            for word in range(self.words):
                own = [lane // op.group_outputs * self.words + word for lane in range(lanes)]
                value = e.bitcast(e.shuffle(own, words), self.way.x_dtype)
                staged.store((v * self.words + word) * self.vector, value=value)

    def _stage_neighbours(self, x: Tensor, line: Tensor, channels: int) -> None:
        """Stage a row as words that each hold neighbouring columns.

        From the right, each word is the one before it with a new column shifted in.
        """
        k, op, lanes, bits = self.k, self.op, self.lanes, 32 // self.way.terms
        (_, left, _, right), width, step = op.padding, op.in_size[1], op.dilation[1]
        inputs, spacing = self.inputs, self.spacing

        def widened(values: Expr) -> Expr:
            return e.cast(e.bitcast(values, UINT16 if bits == 16 else UINT8), UINT32)

        def shift_in(words: Tile, columns: range, back: Index) -> None:
            """The columns that lie `back` staged places to the left of these."""
            source, staged = x.at(back * -spacing, 0), line.at(back * -1, 0)
            for w, (v,) in itertools.product(columns, words):
                if 0 <= w < width:
                    active = min(channels - v * lanes, lanes)
                    new = inputs.load_uncentred(source, w, v * lanes, lanes=lanes, active=active)
                else:
                    new = inputs.padding(lanes, is_uncentred=True)
                words[v] = words[v] << bits | widened(new)
                if (left + w) % spacing == 0:
                    value = inputs.centred(e.bitcast(words[v], self.way.x_dtype))
                    staged.store((left + w) // spacing, v * self.vector, value=value)

        for phase in range(step):
            words = k.tile(count(channels, lanes), fill=e.constant(0, lanes, UINT32))
            for start, stop in ((width, width + right), (0, width), (-left, 0)):
                columns = range(start + (phase - start) % step, stop, step)[::-1]
                trips = len(columns) // spacing
                for back in k.range(trips * step, step=step, name="back"):
                    shift_in(words, columns[:spacing], back)
                shift_in(words, columns[trips * spacing :], 0)
