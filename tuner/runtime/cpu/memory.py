"""Memory for kernels."""

import ctypes
import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from tuner.core.op import Array

ALIGNMENT = 64  # a cache line, and the widest vector


def aligned_empty(shape: Sequence[int]) -> Array:
    raw = np.empty(math.prod(shape) * 4 + ALIGNMENT, np.uint8)
    return np.ndarray(tuple(shape), np.float32, raw, -address_of(raw) % ALIGNMENT)


def aligned_copy(array: Array) -> Array:
    copy = aligned_empty(array.shape)
    copy[...] = array
    return copy


def address_of(array: Array) -> int:
    return array.ctypes.data


def return_free_memory() -> None:
    """The C library keeps freed arrays for its own reuse, unless it is asked."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
