"""Where a strided array's elements lie. Strides and offsets are in bytes."""

import math
from collections.abc import Sequence


def row_major(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_row_major(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    axes = zip(shape, strides, row_major(shape, itemsize), strict=True)
    return all(extent == 1 or stride == wanted for extent, stride, wanted in axes)


def byte_span(shape: Sequence[int], strides: Sequence[int], itemsize: int, start: int = 0) -> range:
    """Return the addresses from its first byte to its last, if its first element is at `start`."""
    if 0 in shape:
        return range(0)
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    before, after = sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches)
    return range(start + before, start + after + itemsize)
