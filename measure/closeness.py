"""Compares an array of any dtype with the right one."""

from collections.abc import Iterable

import numpy as np

from tuner.core.dtypes import float_bytes
from tuner.core.op import Array

# By a number's bytes. Each leaves room for a sum of some thousands of terms in another order.
_RELATIVE_TOLERANCES = {1: 2e-1, 2: 2e-2, 4: 1e-4, 8: 1e-10}


class RightAnswer:
    """A float may be off by `atol + rtol * abs(right)`. Anything else must be exact.

    By default `rtol` follows the precision, and `atol` is `rtol` times the median magnitude: a sum
    that happens to be near zero is as far off as the others.
    """

    def __init__(self, values: Array, rtol: float | None, atol: float | None) -> None:
        self.values, self._rtol, self._atol = values, rtol, atol
        self._tolerances: dict[int, Array] = {}

    def wrong(self, actual: Array, precision: int) -> Array:
        """Return which elements are wrong. `precision` is a float's size, in bytes."""
        if actual.dtype.names:
            wrong = np.zeros(actual.shape, bool)
            for name in actual.dtype.names:
                part = RightAnswer(self.values[name], self._rtol, self._atol)
                own = float_bytes(actual[name].dtype)
                wrong |= part.wrong(actual[name], own).reshape(*actual.shape, -1).any(axis=-1)
            return wrong
        if actual.dtype == np.bool_:
            return np.asarray(actual.view(np.uint8) != self.values)
        if not float_bytes(actual.dtype):
            return np.asarray(actual != self.values)
        found, right = _computable(actual), _computable(self.values)
        with np.errstate(all="ignore"):
            wrong = np.asarray(~(np.abs(found - right) <= self._tolerance(precision)))
            if wrong.any():
                is_same = (found == right) | (np.isnan(found) & np.isnan(right))
                wrong &= ~is_same
        return wrong

    def _tolerance(self, precision: int) -> Array:
        if precision not in self._tolerances:
            sizes = np.nan_to_num(np.abs(_computable(self.values)), nan=0, posinf=0)
            rtol = _RELATIVE_TOLERANCES[min(precision, 8)] if self._rtol is None else self._rtol
            typical = np.median(sizes[sizes > 0]) if sizes.any() else 0
            atol = rtol * typical if self._atol is None else self._atol
            self._tolerances[precision] = np.asarray(atol + rtol * sizes)
        return self._tolerances[precision]


def precision_of(actual: Array, right: Array, arguments: Iterable[Array]) -> int:
    """Return the bytes of the floats that a result is held to.

    That is float32 if any argument is as narrow, and half precision only where the result and
    something else are. So a candidate cannot loosen its own check by returning fewer bits.
    """
    others = [size for a in (right, *arguments) if (size := float_bytes(a.dtype))]
    own = float_bytes(actual.dtype) or 8
    return own if own in others and own < 4 else max(min(others, default=own), 4)


def same_bits(a: Array, b: Array) -> Array:
    """Return which elements are identical."""
    if a.itemsize in (1, 2, 4, 8):
        return np.asarray(a.view(f"u{a.itemsize}") == b.view(f"u{a.itemsize}"))
    return np.asarray(a.view(f"V{a.itemsize}") == b.view(f"V{a.itemsize}"))


def _computable(array: Array) -> Array:
    is_wide = array.dtype.kind in "fc" and array.itemsize >= 4
    return array if is_wide else array.astype(np.float64)
