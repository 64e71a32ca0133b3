"""The loop nest that both GEMM templates share. They differ in how a block multiplies its slabs.

for part, block in grid(split, rows / height, groups, outputs / width):
    start to copy the first `stages - 1` slabs of x and the weight into shared memory
    for slab in the part's share of the terms by depth:
        wait for this slab, and start to copy the one `stages - 1` ahead
        tile[height, width] += x[height, depth] @ weight[width, depth].T
    y[height, width] = activation(tile + bias)    # with a split, a second stage sums the parts
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple, Protocol

from tuner.codegen.builder import Builder
from tuner.codegen.expressions import Expr, Index, Var, ceil_div, minimum, select, vector
from tuner.codegen.gpu_operations import await_copies, commit_copies
from tuner.codegen.tensor import Tensor
from tuner.core.dtypes import DType
from tuner.core.space import Config
from tuner.ops.conv1d import Conv1d
from tuner.ops.weighted import WeightedOp
from tuner.templates.cuda.gemm.layer import Layer, pixel_grid
from tuner.templates.cuda.gemm.slabs import CHUNK_BYTES, Slabs
from tuner.templates.cuda.parts import below, each_element, finish
from tuner.templates.cuda.resources import Resources
from tuner.templates.knob import Knob
from tuner.templates.sizes import FLOAT_BYTES, at_most, count, filled, powers_of_two, round_up
from tuner.templates.summation import PRODUCTS, Blocking, Sum
from tuner.templates.template import Template

_LINE_BYTES = 128  # at most: one word in each bank
_MOST_COPIES = 32  # by a thread for each slab, all of which are written out
# A result that is rounded to 16 bits does not show the drift of a far longer sum.
_PRODUCTS_OF_HALVES = Blocking(plain=2**15, run=PRODUCTS.run)

Fetch = Callable[[Index, Index], None]
"""Starts to copy the slab that begins at a term into a stage."""


class Block(NamedTuple):
    """A block's tile. `across` threads share each row, and each has `columns` of its sums."""

    threads: int
    height: int
    across: int
    columns: int

    @property
    def width(self) -> int:
        return self.across * self.columns


class ThreadTile(Protocol):
    """One thread's sums. It is the `place`th of those across the block."""

    place: Index
    totals: list[Var]

    def owner(self, line: Index) -> tuple[Index, Index]:
        """Whose sum a line of the weight's slab goes to: a place, and a column of that thread's."""

    def multiply(self, x: Slabs, weight: Slabs, stage: Index) -> None: ...

    def rows(self) -> Iterator[tuple[Index, list[Expr]]]:
        """Yield each of this thread's rows in the block, with the sums of its columns."""


class GemmTemplate(Template[WeightedOp]):
    low_precision = True
    any_size = True

    @abstractmethod
    def block(self, config: Config) -> Block: ...

    @abstractmethod
    def thread_tile(self, k: Builder, config: Config) -> ThreadTile: ...

    @abstractmethod
    def operand_registers(self, config: Config) -> int: ...

    @abstractmethod
    def reads(self, config: Config) -> float:
        """The time to read operands from shared memory, as a share of that of the arithmetic."""

    @cached_property
    def layer(self) -> Layer:
        return Layer.of(self.op)

    @cached_property
    def formats(self) -> tuple[DType, DType, DType]:
        """The dtypes of x, the weight and y."""
        types = self.op.input_types() | self.op.output_types()
        return types["x"].dtype, types["weight"].dtype, types["y"].dtype

    def pipeline_knobs(self, least_depth: int, usual_depth: int) -> dict[str, Knob]:
        terms, widest = self.layer.terms, max(dtype.itemsize for dtype in self.formats[:2])
        depths = powers_of_two(least_depth, min(terms, _LINE_BYTES // widest))
        splits = powers_of_two(1, min(terms // 128, 16))
        return {
            "depth": Knob("terms in a slab", depths, default=at_most(usual_depth)),
            "stages": Knob("slabs in shared memory at once", [2, 3, 4], default=3),
            "split": Knob("blocks that share a sum", splits, default=Knob.BEST),
        }

    def violation(self, config: Config) -> str | None:
        if self._copies(config) > _MOST_COPIES:
            return "too few threads would copy each slab"
        return self._resources(config).violation(self.device)

    def features(self, config: Config) -> Mapping[str, float]:
        own = {"estimate": self.estimate(config), "copies": self._copies(config)}
        return self._resources(config).features(self.device) | own

    def estimate(self, config: Config) -> float:
        """A rough share of the peak: much arithmetic for each copy and barrier, on a busy GPU."""
        layer, block, resources = self.layer, self.block(config), self._resources(config)
        products = block.height * block.width * config.depth / block.threads
        # In instructions for each product: a copy also waits for L2, and a part goes through it.
        others = (32 * self._copies(config) + 24) / products + 96 * (config.split - 1) / layer.terms
        overhead = self.reads(config) + self.issue_cost * others
        used = filled(layer.rows, block.height) * filled(layer.outputs, block.width)
        hiding = min(resources.resident_warps(self.device) / 8, 1) ** 0.5
        return float(resources.busy(self.device) * used * hiding / (1 + overhead))

    @property
    def issue_cost(self) -> float:
        """The products that a thread could do in the time of one plain instruction."""
        return 1

    def kernel(self, k: Builder, config: Config) -> None:
        layer, block, stages = self.layer, self.block(config), config.stages
        x, weight, y = layer.as_images(self._input(k)), self._weight(k), layer.as_images(k["y"])
        parts = k.scratch("parts", config.split, *k["y"].shape) if config.split > 1 else None
        rows, slabs = math.prod(pixel_grid(y)), count(layer.terms, config.depth)
        grid = ceil_div(rows, block.height), layer.groups, count(layer.outputs, block.width)

        for part, down, group, across in k.parallel(config.split, *grid, block=block.threads):
            top, left = k.let(down * block.height, "top"), k.let(across * block.width, "left")
            tile = self.thread_tile(k, config)
            x_slabs = Slabs(k, "x_slabs", (stages, block.height, config.depth), x.dtype)
            weight_slabs = Slabs(k, "weights", (stages, block.width, config.depth), weight.dtype)
            fetches = (
                self._x_fetch(k, config, x_slabs, x, group, top),
                self._weight_fetch(k, config, weight_slabs, weight.part(group), tile, left),
            )
            first, last = (k.let((part + end) * slabs // config.split, "slab") for end in (0, 1))

            for ahead in k.range(stages - 1, name="ahead"):
                _start_copies(k, config, fetches, first + ahead, last)
            summing = Sum(k, tile.totals, count(layer.terms, config.split), self._blocking)
            for slab in summing.range(first, last, name="slab", terms_a_trip=config.depth):
                await_copies(k, pending=stages - 2)
                # After this, every thread has also left the stage that is filled next.
                k.barrier()
                _start_copies(k, config, fetches, slab + (stages - 1), last)
                tile.multiply(x_slabs, weight_slabs, k.let(slab % stages, "stage"))
            summing.finish()

            own = None if parts is None else layer.as_images(parts.part(part))
            self._store(k, block, tile, (top, group, left), own)
        if parts is not None:
            self._sum_parts(k, config, parts)

    def _input(self, k: Builder) -> Tensor:
        """An asynchronous copy cannot change what it moves, so a leaky ReLU of x comes first."""
        if not isinstance(self.op, Conv1d) or self.op.input_slope == 1:
            return k["x"]
        leaked, size = k.scratch("leaked", *k["x"].shape), math.prod(k["x"].shape)
        for (at,) in each_element(k, size):
            value = k.let(k["x"].reshape(size)[at], "value")
            leaked.reshape(size)[at] = select(value < 0.0, value * self.op.input_slope, value)
        return leaked

    def _weight(self, k: Builder) -> Tensor:
        """[group, output, term], in whole chunks. It is read in place if it already is that."""
        layer, given = self.layer, k["weight"]
        terms = round_up(layer.terms, CHUNK_BYTES // given.dtype.itemsize)
        if terms == layer.terms and (not layer.channels_last or 1 in (layer.taps, layer.inputs)):
            return given.reshape(layer.groups, layer.outputs, terms)
        outputs = layer.groups * layer.outputs
        source = given.reshape(outputs, layer.inputs, *(axis.taps for axis in layer.axes))
        with k.packing(given, outputs, terms) as packed:
            for output, term in each_element(k, outputs, terms):
                value = source[(output, *layer.split_term(k, minimum(term, layer.terms - 1)))]
                packed[output, term] = select(term < layer.terms, value, 0.0)
        return packed.reshape(layer.groups, layer.outputs, terms)

    def _x_fetch(
        self, k: Builder, config: Config, slabs: Slabs, x: Tensor, group: Index, top: Index
    ) -> Fetch:
        layer, pixels = self.layer, pixel_grid(self.layer.as_images(k["y"]))
        shares = slabs.shares(self.block(config).threads, self._x_lanes, layer.channels_last)
        # Rows past the end repeat the last, as columns do, and are not stored.
        rows = (k.let(minimum(top + line, math.prod(pixels) - 1)) for line, _ in shares.lines)
        windows = [layer.window(k, x, group, k.unravel(row, *pixels)) for row in rows]

        def fetch(first: Index, stage: Index) -> None:
            for term in shares.terms:
                tap = layer.split_term(k, k.let(first + term, "term"))
                is_term = below(first + term, layer.terms, config.depth)
                for (line, is_line), window in zip(shares.lines, windows, strict=True):
                    with k.when(is_line):
                        source, is_inside = layer.element(window, tap)
                        slabs.fill((stage, line, term), source, shares.lanes, is_term & is_inside)

        return fetch

    def _weight_fetch(
        self,
        k: Builder,
        config: Config,
        slabs: Slabs,
        weight: Tensor,
        tile: ThreadTile,
        left: Index,
    ) -> Fetch:
        block, last = self.block(config), self.layer.outputs - 1
        shares = slabs.shares(block.threads, slabs.chunk)
        columns = (self._column(block, *tile.owner(line)) for line, _ in shares.lines)
        sources = [weight.part(minimum(left + column, last)) for column in columns]

        def fetch(first: Index, stage: Index) -> None:
            for term in shares.terms:
                is_term = below(first + term, weight.shape[1], config.depth)
                for (line, is_line), source in zip(shares.lines, sources, strict=True):
                    with k.when(is_line):
                        place = stage, line, term
                        slabs.fill(place, source.at(first + term), shares.lanes, is_term)

        return fetch

    def _store(
        self,
        k: Builder,
        block: Block,
        tile: ThreadTile,
        corner: tuple[Index, Index, Index],
        part: Tensor | None,
    ) -> None:
        layer, (top, group, left), run = self.layer, corner, self._run(block)
        y = layer.as_images(k["y"])
        for row, sums in tile.rows():
            with k.when(below(top + row, math.prod(pixel_grid(y)), block.height)):
                image, *pixel = k.unravel(top + row, *pixel_grid(y))
                for first in range(0, block.columns, run):
                    column = left + self._column(block, tile.place, first)
                    at = image, group * layer.outputs + column, *pixel
                    with k.when(below(column, layer.outputs, block.width)):
                        if part is None:
                            finish(k, self.op, y, at, vector(sums[first : first + run]))
                        else:
                            part[at] = vector(sums[first : first + run])

    def _sum_parts(self, k: Builder, config: Config, parts: Tensor) -> None:
        y = self.layer.as_images(k["y"])
        order = (0, 2, 3, 1) if self.layer.channels_last else (0, 1, 2, 3)
        for place in each_element(k, *(y.shape[axis] for axis in order)):
            at, total = tuple(place[order.index(a)] for a in range(4)), k.variable(0.0, "total")
            for part in k.range(config.split, unroll=config.split, name="part"):
                k.assign(total, total + self.layer.as_images(parts.part(part))[at])
            finish(k, self.op, y, at, total)

    def _column(self, block: Block, place: Index, column: Index) -> Index:
        """Where a thread's column lies in the block. Any line of the slab may hold any output, so
        a thread's come in runs that it stores as vectors, beside those of its neighbours."""
        run = self._run(block)
        return (column // run * block.across + place) * run + column % run

    def _run(self, block: Block) -> int:
        most = math.gcd(block.columns, self.layer.outputs, CHUNK_BYTES // self.formats[2].itemsize)
        return most if self.layer.channels_last else 1

    @property
    def _x_lanes(self) -> int:
        most = CHUNK_BYTES // self.formats[0].itemsize
        return math.gcd(self.layer.inputs, most) if self.layer.channels_last else 1

    @property
    def _blocking(self) -> Blocking:
        return PRODUCTS if self.formats[2].itemsize == FLOAT_BYTES else _PRODUCTS_OF_HALVES

    def _copies(self, config: Config) -> int:
        block, chunk = self.block(config), CHUNK_BYTES // self.formats[1].itemsize
        pieces = block.height * config.depth // self._x_lanes, block.width * config.depth // chunk
        return sum(count(each, block.threads) for each in pieces)

    def _resources(self, config: Config) -> Resources:
        layer, block, (x, weight, _) = self.layer, self.block(config), self.formats
        sums = block.height * block.width // block.threads
        if self._blocking.is_long(count(layer.terms, config.split)):
            sums *= 2
        line_bytes = block.height * x.itemsize + block.width * weight.itemsize
        tiles = count(layer.rows, block.height) * count(layer.outputs, block.width)
        return Resources(
            blocks=config.split * layer.groups * tiles,
            threads=block.threads,
            values=sums + self.operand_registers(config) + 2 * self._copies(config),
            shared=config.stages * config.depth * line_bytes // FLOAT_BYTES,
            run=min(config.depth, layer.inputs) if layer.channels_last else 8,
            has_dynamic_shared=True,
        )


def _start_copies(
    k: Builder, config: Config, fetches: tuple[Fetch, ...], slab: Index, last: Index
) -> None:
    """A group is made even past the last slab, so that each wait has the same number to leave."""
    with k.when(slab < last):
        first, stage = k.let(slab * config.depth, "first"), k.let(slab % config.stages, "stage")
        for fetch in fetches:
            fetch(first, stage)
    commit_copies(k)
