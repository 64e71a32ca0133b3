"""The register-level steps that CPU templates share."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tuner.codegen.builder import Builder, Tile
from tuner.codegen.expressions import Expr, Index, Var, broadcast, constant, fma, shuffle
from tuner.codegen.tensor import Tensor
from tuner.templates.cpu.panels import TileWeights
from tuner.templates.sizes import count
from tuner.templates.summation import PRODUCTS, Sum

LINE = 16  # values in a cache line
_IN_FLIGHT = 8  # multiply-adds: two a cycle, of four cycles each
_FEWEST_REGISTERS = 12  # for sums, on any CPU


class Product(NamedTuple):
    """`total += left * right`. An operand that several products share is one object."""

    total: Var
    left: Expr
    right: Expr


def multiply_add(k: Builder, products: Sequence[Product]) -> None:
    """Load each operand once: the side with fewer stays in registers as the other streams by."""
    if len({product.left for product in products}) < len({product.right for product in products}):
        products = [Product(total, right, left) for total, left, right in products]
    held = {right: k.let(right, "held") for right in dict.fromkeys(p.right for p in products)}
    uses: dict[Expr, list[Product]] = {}
    for product in products:
        uses.setdefault(product.left, []).append(product)
    for left, group in uses.items():
        streamed = k.let(left, "streamed")
        for total, _, right in group:
            k.assign(total, fma(streamed, held[right], total))


class Fetch(NamedTuple):
    """A pattern for prefetching weights.

    At each step, each strip fetches `width` weights, `start + step * pace` past its own.
    """

    starts: Sequence[Index]
    pace: int
    width: int

    @classmethod
    def steps_ahead(cls, weights: TileWeights, steps: int) -> "Fetch":
        """What this tile will itself read so many steps later. Zero steps fetch nothing."""
        starts = [steps * weights.panel_width] * len(weights.strips)
        return cls(starts, weights.panel_width, weights.strip_width if steps else 0)

    @classmethod
    def next_panel(cls, weights: TileWeights, depth: int, tile: Index, tiles: int) -> "Fetch":
        """Prefetch this `tile`'s share of the next panel.

        Weights that come from memory stall the first of the `tiles` that use them, while the others
        leave the bus idle. Fetching the next panel throughout keeps both at work.
        """
        share = count(weights.strip_width, tiles)
        starts = [start + tile * depth * share for start in weights.shares_ahead(depth)]
        return cls(starts, share, share)

    @classmethod
    def next_rows(cls, weights: TileWeights, depth: int, tile: Index, tiles: int) -> "Fetch":
        """As `next_panel`, where the next `depth` rows of the same columns are what comes next."""
        pitch, strips = weights.panel_width, len(weights.strips)
        if weights.strip_width < pitch:  # only whole rows can be shared out by their addresses
            return cls.steps_ahead(weights, depth)
        share = count(pitch, tiles)
        return cls([depth * pitch + tile * depth * share] * strips, share, share)

    @classmethod
    def next_slab(cls, weights: TileWeights, depth: int, tile: Index, tiles: int) -> "Fetch":
        """As `next_rows`, where a slab's `depth` rows are read in several runs, or only in part.

        Each tile fetches one cache line of the row that lies a slab past the one that it reads.
        """
        pitch = weights.panel_width
        lines = count(weights.strip_width, LINE)
        start = depth * pitch + tile % lines * LINE
        return cls([start] * len(weights.strips), pitch, LINE if tiles >= lines else lines * LINE)


def multiply_panel(
    k: Builder,
    tile: Tile,
    x: Tensor,
    panel: TileWeights,
    depth: Index,
    unroll: int,
    fetch: Fetch,
    terms: int,
) -> None:
    """tile[row, vector] += x[row, :depth] @ panel[:depth, vector], part of a sum of `terms`."""
    lanes, (rows, vectors) = tile[0, 0].type.lanes, tile.shape
    copies = copies_of(k, tile, most=min(unroll, _FEWEST_REGISTERS // (rows * vectors)))
    summing = sum_in(k, copies, terms)
    ahead = [s.weights.at(0, start) for s, start in zip(panel.strips, fetch.starts, strict=True)]
    every = min(max(LINE // fetch.pace, 1), unroll)
    for trip, step in enumerate(summing.range(depth, unroll=unroll, name="step")):
        if trip % every == 0:
            for strip, offset in itertools.product(ahead, range(0, fetch.width, LINE)):
                strip.prefetch(0, step * fetch.pace + offset)
        inputs = [broadcast(x[i, step], lanes) for i in range(rows)]
        weights = [panel.vector(step, number=v, lanes=lanes) for v in range(vectors)]
        sums = copies[trip % len(copies)]
        multiply_add(k, [Product(sums[i, v], inputs[i], weights[v]) for i, v in tile])
    summing.finish()
    add_copies(copies)


def add_dot_products(
    k: Builder, tile: Tile, x: Tensor, weight: Tensor, depth: int, ahead: Sequence[Tensor]
) -> None:
    """The lanes of tile[i, j] gain x[i, :depth] * weight[j, :depth] between them.

    The first row of each tensor `ahead` is fetched meanwhile.
    """
    lanes, (rows, columns) = tile[0, 0].type.lanes, tile.shape
    summing = Sum(k, tile.variables, depth, PRODUCTS, share=count(depth, lanes))
    for step, active in summing.tiles(depth, lanes):
        for following in ahead:
            following.prefetch(0, step)
        left = [x.load(i, step, lanes=lanes, active=active) for i in range(rows)]
        right = [weight.load(j, step, lanes=lanes, active=active) for j in range(columns)]
        multiply_add(k, [Product(tile[i, j], left[i], right[j]) for i, j in tile])
    summing.finish()


def sum_in(k: Builder, copies: Sequence[Tile], terms: int) -> Sum:
    """A sum of products that is spread over the copies of a tile."""
    return Sum(k, [total for copy in copies for total in copy.variables], terms, PRODUCTS)


def copies_of(k: Builder, tile: Tile, most: int) -> list[Tile]:
    """A tile, and zeroed ones for it to take turns with if it has too few sums to hide latency."""
    wanted = min(-(-_IN_FLIGHT // math.prod(tile.shape)), most)
    zero = constant(0, tile[next(iter(tile))].type.lanes)
    return [tile, *(k.tile(*tile.shape, fill=zero) for _ in range(1, wanted))]


def add_copies(copies: Sequence[Tile]) -> None:
    for copy in copies[1:]:
        for cell in copy:
            copies[0][cell] += copy[cell]


def registers_needed(totals: int, lefts: int, rights: int) -> int:
    """What `multiply_add` keeps live."""
    return totals + min(lefts, rights) + 1


def transpose(k: Builder, rows: Sequence[Expr]) -> list[Expr]:
    """The columns of up to `lanes` vectors. Lanes past the rows given hold no meaning."""
    lanes = rows[0].type.lanes
    vectors = {number: k.let(row, "row") for number, row in enumerate(rows)}
    distance = 1
    while distance < lanes:
        upper, lower = _block_swap(lanes, distance)
        for top in [number for number in vectors if not number & distance]:
            pair = vectors[top], vectors.get(top + distance, vectors[top])
            vectors[top] = k.let(shuffle(upper, *pair), "row")
            vectors[top + distance] = k.let(shuffle(lower, *pair), "row")
        distance *= 2
    return [vectors[number] for number in range(lanes)]


def sum_each(k: Builder, vectors: Sequence[Expr]) -> Expr:
    """Lane i is the sum of the lanes of vector i, for up to `lanes` vectors.

    It is a transposition that adds as it goes, and so takes three steps a vector at any width.
    """
    lanes = vectors[0].type.lanes
    for distance in (1 << shift for shift in range(lanes.bit_length() - 1)):
        upper, lower = _block_swap(lanes, distance)
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [k.let(shuffle(upper, *pair) + shuffle(lower, *pair), "sums") for pair in pairs]
    return vectors[0]


def _block_swap(lanes: int, distance: int) -> tuple[list[int], list[int]]:
    """Shuffles that swap the off-diagonal blocks of each square of twice this side."""
    upper = [lane + lanes - distance if lane & distance else lane for lane in range(lanes)]
    return upper, [lane + distance for lane in upper]


def copy_transposed(
    k: Builder, source: Tensor, copy: Tensor, shape: tuple[int, int], lanes: int
) -> None:
    """copy[j, i] = source[i, j], for a source of `shape`. Both run along their last axis."""
    for j, width in k.tiles(shape[1], lanes, name="j"):
        for i, height in k.tiles(shape[0], lanes):
            copy_square(k, source.at(i, j), copy.at(j, i), (height, width), lanes)


def copy_square(
    k: Builder, source: Tensor, copy: Tensor, shape: tuple[int, int], lanes: int
) -> None:
    """Copy a block of at most `lanes` by `lanes`, transposed in registers."""
    height, width = shape
    lines = transpose(k, [source.load(row, 0, lanes=lanes, active=width) for row in range(height)])
    for row in range(width):
        copy.store(row, 0, value=lines[row], active=height)


def reduce_lanes(
    k: Builder, vector: Expr, active: int, combine: Callable[[Expr, Expr], Expr]
) -> Expr:
    """Combine a vector's first `active` lanes into a scalar, by halves."""
    vector = k.let(vector, "lanes")
    if active == 1:
        return shuffle([0], vector)
    half = 1 << ((active - 1).bit_length() - 1)
    low, high = shuffle(range(half), vector), shuffle(range(half, 2 * half), vector)
    # Where the upper half runs out, the lower one passes through unchanged.
    pattern = [lane if half + lane < active else half + lane for lane in range(half)]
    return reduce_lanes(k, shuffle(pattern, combine(low, high), low), half, combine)


def reduce_tree(values: Sequence[Expr], combine: Callable[[Expr, Expr], Expr]) -> Expr:
    if len(values) == 1:
        return values[0]
    middle = len(values) // 2
    return combine(reduce_tree(values[:middle], combine), reduce_tree(values[middle:], combine))
