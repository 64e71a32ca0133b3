"""The steps that CUDA templates share."""

import math
from collections.abc import Callable, Iterator, Sequence

from tuner.codegen.builder import Builder
from tuner.codegen.expressions import (
    Condition,
    Expr,
    Index,
    ceil_div,
    constant,
    from_lane_above,
    shuffle,
)
from tuner.codegen.tensor import Tensor
from tuner.core.device import WARP
from tuner.ops.weighted import WeightedOp
from tuner.templates.as_floats import as_floats
from tuner.templates.epilogue import store_result

_MOST_UNROLLED_COPIES = 8


def each_element(k: Builder, *extents: Index, block: int = 256) -> Iterator[tuple[Index, ...]]:
    """A stage with a thread for each element. Neighbours in the last axis are in one warp."""
    total: Index = 1
    for extent in extents:
        total = total * extent
    for (number,) in k.parallel(ceil_div(total, block), block=block):
        element = k.let(number * block + k.thread, "element")
        with k.when(below(element, total, block)):
            yield k.unravel(element, *extents)


def together(k: Builder, threads: int, *extents: int) -> Iterator[tuple[Index, ...]]:
    """A block's threads divide the elements of a small grid among themselves."""
    total = math.prod(extents)
    for first in k.range(total, step=threads, unroll=_MOST_UNROLLED_COPIES, name="first"):
        element = k.let(first + k.thread, "element")
        with k.when(below(element, total, threads)):
            yield k.unravel(element, *extents)


def below(index: Index, extent: Index, tile: int) -> Condition:
    """Return the test `index < extent`, or True where tiles cover the extent exactly."""
    return True if isinstance(extent, int) and extent % tile == 0 else index < extent


def load_if(k: Builder, condition: Condition, value: Expr) -> Expr:
    """A load, or zero where the condition fails."""
    if condition is True:
        return k.let(value, "loaded")
    loaded = k.variable(constant(0, value.type.lanes, value.type.dtype), "loaded")
    with k.when(condition):
        k.assign(loaded, value)
    return loaded


def lanes_of(vector: Expr) -> list[Expr]:
    return [shuffle([lane], vector) for lane in range(vector.type.lanes)]


def vector_widths(*extents: int) -> list[int]:
    """The widths whose loads stay aligned along axes of these extents."""
    return [lanes for lanes in (1, 2, 4) if all(extent % lanes == 0 for extent in extents)]


def finish(k: Builder, op: WeightedOp, y: Tensor, at: Sequence[Index], total: Expr) -> None:
    """Store a sum in a view of the output, whose second axis is the channels."""
    if op.bias:
        total = total + as_floats(k["bias"]).load(at[1], lanes=total.type.lanes)
    store_result(k, op, y, at, total)


def reduce_in_warp(
    k: Builder, value: Expr, team: int, combine: Callable[[Expr, Expr], Expr]
) -> Expr:
    """Combine the values of `team` neighbouring threads. The first of them gets the result."""
    assert team <= WARP
    for shift in reversed(range(team.bit_length() - 1)):
        value = k.let(value, "total")
        value = combine(value, k.let(from_lane_above(value, 1 << shift), "other"))
    return k.let(value, "total")


def in_order(tensor: Tensor, layout: str, order: str) -> Tensor:
    """A view whose axes, named as in `layout`, come in `order`."""
    return tensor.permute(*map(layout.index, order))
