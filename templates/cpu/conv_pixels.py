"""NCHW convolution on a CPU with vectors along the output rows: for narrow groups on wide images.

for image, group, block in parallel(batch, groups, height / row_block):
    staged = the block's input, padded, its columns sorted by their phase of the stride
    for outputs, rows, vectors in block:
        for input, tap_row, tap in the group's channels and the kernel:   # `unroll` the taps
            tile[outputs, rows, vectors] += staged[input, row, column] * broadcast(weight)
        y[outputs, rows, vectors] = activation(tile + bias)
"""

import math
from collections.abc import Iterator, Mapping

from tuner.codegen.builder import Builder, Tile
from tuner.codegen.expressions import Expr, Index, broadcast, constant, shuffle
from tuner.codegen.tensor import Tensor
from tuner.core.space import Config
from tuner.ops.group_conv2d import GroupConv2d
from tuner.templates.activation import activate
from tuner.templates.cpu.blocking import (
    MAX_STAGED_BYTES,
    Blocks,
    balance,
    block_sizes,
    cache_use,
    lanes_knob,
    parallel_blocks,
    too_many_registers,
)
from tuner.templates.cpu.microkernel import Product, multiply_add, registers_needed, sum_in
from tuner.templates.knob import Knob
from tuner.templates.sizes import (
    FLOAT_BYTES,
    at_most,
    count,
    even_sizes,
    filled,
    planned,
    round_up,
)
from tuner.templates.template import Template

_SPLITS = ("batch", "groups", "rows")
_LARGEST_STRIDE = 4  # each phase has its own copying code


class CpuConvPixels(Template[GroupConv2d]):
    name = "cpu_conv_pixels"
    ops = ("group_conv2d",)
    any_size = True

    def applies(self) -> bool:
        return not self.op.channels_last and self._can_stage()

    def preference(self) -> int:
        lanes, op = self.device.lanes, self.op
        has_few_outputs = op.group_outputs < lanes and op.out_size[1] > lanes // 2
        # A short sum does not repay transposing its results.
        has_short_sums = op.terms() <= 100 and filled(op.out_size[1], lanes) > 0.85
        return 1 if has_few_outputs or has_short_sums else -1

    def knobs(self) -> Mapping[str, Knob]:
        op, (height, width) = self.op, self.op.out_size
        lanes = lanes_knob(self.device, width)
        outputs = even_sizes(op.group_outputs, range(1, 9))
        rows = even_sizes(height, range(1, 8))
        vectors = even_sizes(count(width, lanes.values[-1]), range(1, 9))
        row_bytes = op.group_inputs * op.stride[0] * op.padded_size[1] * FLOAT_BYTES
        band = min(self.device.l2 / 8 / row_bytes, height * op.groups / self.threads)
        return {
            "lanes": lanes,
            "outputs": Knob("channels in the register tile", outputs, default=Knob.BEST),
            "rows": Knob("rows in the register tile", rows, default=Knob.BEST),
            "vectors": Knob("vectors across the register tile", vectors, default=Knob.BEST),
            "unroll": Knob(
                "unroll the kernel's columns",
                [False, True] if op.kernel[1] <= 11 else [False],
                default=max,
            ),
            "row_block": Knob(
                "output rows in a block", block_sizes(height, self.threads), default=at_most(band)
            ),
            "split": Knob(
                "the outer loop over blocks, which threads divide",
                ["batch", "rows"],
                default="batch",
            ),
        }

    def violation(self, config: Config) -> str | None:
        if self._staged_bytes(config) > MAX_STAGED_BYTES:
            return "the staged input would not stay in any cache"
        inputs = config.rows * config.vectors
        needed = registers_needed(inputs * config.outputs, inputs, config.outputs)
        return too_many_registers(needed, self.device)

    def features(self, config: Config) -> Mapping[str, float]:
        op = self.op
        images = planned(op.input[0]) * op.groups
        blocks = [(images, 1), (op.out_size[0], round_up(config.row_block, config.rows))]
        return {
            "accumulators": config.outputs * config.rows * config.vectors,
            "estimate": self.estimate(config),
            **cache_use(self.device, input_block=self._staged_bytes(config)),
            "balance": balance(blocks, self.threads),
        }

    def kernel(self, k: Builder, config: Config) -> None:
        op, (height, width) = self.op, self.op.out_size
        tensors = self._tensors(k, config)
        slabs = k.scratch("staged", self.threads, *self._staged_shape(config))
        axes = [
            Blocks(k["x"].shape[0], 1),
            Blocks(op.groups, 1),
            Blocks.of_tiles(height, config.row_block, config.rows),
        ]
        for (image, _), (group, _), block in parallel_blocks(k, axes, _SPLITS.index(config.split)):
            staged = slabs.part(k.thread)
            x = tensors["x"].part(image).at(group * op.group_inputs, 0, 0)
            self._stage(k, config.lanes, x, block[0] * op.stride[0] - op.padding[0], staged)
            for output, outputs in k.tiles(op.group_outputs, config.outputs, name="output"):
                first = k.let(group * op.group_outputs + output, "channel")
                for row, rows in k.tiles(height, config.rows, block, name="row"):
                    for column, columns in k.tiles(width, config.vectors * config.lanes):
                        source = staged.at(0, (row - block[0]) * op.stride[0], 0, column)
                        y = tensors["y"].part(image).at(first, row, column)
                        shape = outputs, rows, count(columns, config.lanes)
                        tile = self._tile(k, config, source, tensors["weight"], first, shape)
                        self._store(k, tile, y, columns)

    def _can_stage(self) -> bool:
        smallest = Config(lanes=self.device.lanes, rows=1, row_block=1)
        fits = self._staged_bytes(smallest) <= MAX_STAGED_BYTES
        return fits and self.op.stride[1] <= _LARGEST_STRIDE

    def _tensors(self, k: Builder, config: Config) -> Mapping[str, Tensor]:
        """x, weight and y, with their axes in the order NCHW."""
        return {name: k[name] for name in ("x", "weight", "y")}

    def _stage(self, k: Builder, lanes: int, x: Tensor, top: Index, staged: Tensor) -> None:
        """staged[channel, row, phase, i] is column i * stride + phase of the padded input."""
        op, (_, rows, _, length) = self.op, staged.shape
        assert isinstance(length, int)

        def zero(line: Tensor, start: int, stop: int) -> None:
            for i, active in k.tiles(stop - start, lanes):
                line.store(start + i, value=constant(0, lanes), active=active)

        for row in k.range(rows, name="row"):
            lines = staged.permute(1, 0, 2, 3).part(row)
            with k.when((top + row >= 0) & (top + row < op.in_size[0])):
                for channel in k.range(op.group_inputs, name="input"):
                    for phase, start, stop in self._phases(lines):
                        zero(lines.part(channel, phase), 0, start)
                        zero(lines.part(channel, phase), stop, length)
                self._stage_row(k, lanes, x.permute(1, 0, 2).part(top + row), lines)
            with k.otherwise():
                for channel in k.range(op.group_inputs, name="input"):
                    for phase, _, _ in self._phases(lines):
                        zero(lines.part(channel, phase), 0, length)

    def _phases(self, staged: Tensor) -> Iterator[tuple[int, int, int]]:
        """Yield each phase of a staged row, and where its unpadded part starts and stops."""
        *_, phases, length = staged.shape
        assert isinstance(phases, int) and isinstance(length, int)  # noqa: PT018
        stride, left, width = self.op.stride[1], self.op.padding[1], self.op.in_size[1]
        for phase in range(phases):
            start = min(count(max(left - phase, 0), stride), length)
            yield phase, start, max(min(count(left + width - phase, stride), length), start)

    def _stage_row(self, k: Builder, lanes: int, x: Tensor, staged: Tensor) -> None:
        """Copy x[channel, column] to staged[channel, phase, i]."""
        stride, left = self.op.stride[1], self.op.padding[1]
        for channel in k.range(self.op.group_inputs, name="input"):
            for phase, start, stop in self._phases(staged):
                source, line = x.part(channel), staged.part(channel, phase)
                for i, active in k.tiles(stop - start, lanes):
                    value = _every(
                        stride, source.at((start + i) * stride + phase - left), lanes, active
                    )
                    line.store(start + i, value=value, active=active)

    def _tile(
        self,
        k: Builder,
        config: Config,
        x: Tensor,
        weight: Tensor,
        first: Index,
        shape: tuple[int, int, int],
    ) -> Tile:
        """The sums of [outputs, rows, vectors], from the channel `first` on."""
        op, lanes, (outputs, rows, vectors) = self.op, config.lanes, shape
        stride_y, stride_x = op.stride
        tile = k.tile(*shape, fill=constant(0, lanes))
        for o, r, v in tile if op.bias else ():
            tile[o, r, v] = k["bias"][first + o]

        summing, (height, width) = sum_in(k, [tile], op.terms()), op.kernel
        for channel in summing.range(op.group_inputs, name="input", terms_a_trip=height * width):
            for tap_row in summing.range(height, name="tap_row", terms_a_trip=width):
                line = x.at(channel, tap_row * op.dilation[0], 0, 0)
                taps = weight.at(first, channel, tap_row, 0)
                for tap in range(width) if config.unroll else summing.range(width):
                    shift = tap * op.dilation[1]
                    window = line.at(0, 0, shift % stride_x, shift // stride_x)
                    inputs = {
                        (r, v): window.load(0, r * stride_y, 0, v * lanes, lanes=lanes)
                        for r in range(rows)
                        for v in range(vectors)
                    }
                    weights = [broadcast(taps[o, 0, 0, tap], lanes) for o in range(outputs)]
                    multiply_add(
                        k, [Product(tile[o, r, v], inputs[r, v], weights[o]) for o, r, v in tile]
                    )
        summing.finish()
        return tile

    def _store(self, k: Builder, tile: Tile, y: Tensor, columns: int) -> None:
        for o, r, v in tile:
            value = activate(k, self.op.activation, tile[o, r, v])
            lanes = value.type.lanes
            y.store(o, r, v * lanes, value=value, active=columns - v * lanes)

    def _staged_shape(self, config: Config) -> tuple[int, int, int, int]:
        op, (stride_y, stride_x) = self.op, self.op.stride
        rows = min(round_up(config.row_block, config.rows), op.out_size[0])
        length = round_up(op.out_size[1], config.lanes) + (op.span[1] - 1) // stride_x
        return (
            op.group_inputs,
            (rows - 1) * stride_y + op.span[0],
            min(stride_x, op.span[1]),
            length,
        )

    def _staged_bytes(self, config: Config) -> int:
        return math.prod(self._staged_shape(config)) * FLOAT_BYTES

    def estimate(self, config: Config) -> float:
        """A rough share of the FMA peak. Shifted inputs are unaligned, so they count double."""
        op, inputs = self.op, config.rows * config.vectors
        reuse = inputs * config.outputs / (2 * inputs + config.outputs)
        tiles = filled(op.out_size[0], config.rows) * filled(op.group_outputs, config.outputs)
        tiles *= filled(op.out_size[1], config.vectors * config.lanes)
        return float(reuse / (reuse + 0.4) * min(inputs * config.outputs / 10, 1) * tiles**0.5)


def _every(stride: int, source: Tensor, lanes: int, active: int) -> Expr:
    """A vector of every `stride`th element, reading nothing past the last one wanted."""
    reach = (active - 1) * stride + 1
    vector = constant(0, lanes)
    for start in range(0, reach, lanes):
        places = [lane * stride - start for lane in range(lanes)]
        pattern = [lanes + place if 0 <= place < lanes else i for i, place in enumerate(places)]
        vector = shuffle(pattern, vector, source.load(start, lanes=lanes, active=reach - start))
    return vector
