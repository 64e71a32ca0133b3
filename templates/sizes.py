"""Arithmetic for choosing tile and block sizes."""

from collections.abc import Callable, Iterable
from functools import partial

from tuner.core.fields import SizeField, known

FLOAT_BYTES = 4


def count(extent: int, size: int) -> int:
    """How many pieces of `size` cover an extent."""
    return -(-extent // size)


def round_up(extent: int, multiple: int) -> int:
    return count(extent, multiple) * multiple


def even_size(extent: int, largest: int) -> int:
    """The size that cuts an extent into as few pieces as `largest` does, but most evenly."""
    return count(extent, count(extent, max(largest, 1)))


def even_sizes(extent: int, candidates: Iterable[int]) -> list[int]:
    return sorted({even_size(extent, candidate) for candidate in candidates})


def powers_of_two(least: int, most: int) -> list[int]:
    """Return the powers of two from `least`, itself one, up to the first that reaches `most`."""
    sizes = [least]
    while sizes[-1] < most:
        sizes.append(2 * sizes[-1])
    return sizes


def nearest(values: Iterable[int], wanted: float) -> int:
    """The largest value that is at most `wanted`, or else the smallest."""
    ordered = sorted(values)
    return max((value for value in ordered if value <= wanted), default=ordered[0])


def at_most(wanted: float) -> Callable[[Iterable[int]], int]:
    """A knob's default: its `nearest` value."""
    return partial(nearest, wanted=wanted)


def filled(extent: int, size: int) -> float:
    """The share of whole pieces of `size` that an extent fills."""
    return extent / round_up(extent, size)


def planned(size: SizeField) -> int:
    """A batch size to plan for, where it may be empty."""
    return max(known((size,))[0], 1)
