"""The values that fill a kernel's outputs before it is checked, and the guard zones around them.

A float's poison is a NaN that no arithmetic on real data makes. Any integer could be a right
answer, so integers have two poisons: an unwritten element is wrong under at least one.
"""

from typing import Any

import numpy as np

from tuner.core.dtypes import FLOAT32, DType, as_dtype, float_bytes
from tuner.core.op import Array

POISONS = (0, 1)
"""The numbers of the poisons."""

_FLOAT_WORD = 0x7FC0DEAD
_HALF_FLOAT_WORD = 0x7FED7FED  # each half is a NaN in both float16 and bfloat16
_FLOAT_WORDS = {2: _HALF_FLOAT_WORD, 4: _FLOAT_WORD, 8: 0x7FF8DEAD}
_ALL_ONES = 0xFFFFFFFF
_INTEGER_WORDS = (0xA5A5A5A5, 0x5A5A5A5A)  # no byte of them is a boolean


def poison_word(dtype: DType, number: int = 0) -> int:
    """Return the 32 bits that, repeated, poison an array."""
    if dtype.is_float:
        return _FLOAT_WORD if dtype == FLOAT32 else _HALF_FLOAT_WORD
    return _INTEGER_WORDS[number]


def poison_bytes(dtype: np.dtype[Any], number: int = 0) -> Array:
    """Return one poisoned element of any dtype that a user's array may have, as bytes."""
    size = float_bytes(dtype)
    word = _FLOAT_WORDS.get(size, _ALL_ONES) if size else _INTEGER_WORDS[number]
    return np.resize(np.array([word], np.uint32).view(np.uint8), dtype.itemsize)


def poison(array: Array, number: int = 0) -> None:
    bits, poisoned = _bits(array, number)
    bits.fill(poisoned)


def is_poison(array: Array, number: int = 0) -> Array:
    """Return which elements hold the poison."""
    bits, poisoned = _bits(array, number)
    return np.asarray(bits == poisoned)


def _bits(array: Array, number: int) -> tuple[Array, int]:
    """Return an array's elements as unsigned integers, and the poison as one of them."""
    word = poison_word(as_dtype(array.dtype), number)
    return array.view(f"u{array.itemsize}"), (word << 32 | word) % 2 ** (8 * array.itemsize)
