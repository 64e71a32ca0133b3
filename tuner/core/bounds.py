"""The least and the greatest value that a symbolic size can take."""

import math
from functools import lru_cache
from typing import NamedTuple

from tuner.core import dims
from tuner.core.dims import Applied, Factor, Size, Symbol

MAX_EXTENT = 2**31 - 1  # so that the product of two fits a 64-bit index


class Bounds(NamedTuple):
    low: float
    high: float


_UNBOUNDED = Bounds(-math.inf, math.inf)


@lru_cache(maxsize=4096)
def bounds_of(size: Size, least: int = 0) -> Bounds:
    """Return bounds on a symbolic size.

    For named sizes from `least` to `MAX_EXTENT`. The bounds hold, but need not be reached.
    """
    low: float = 0
    high: float = 0
    for monomial, coefficient in dims.terms_of(size):
        factors = [_of_factor(f, least) for f, power in monomial for _ in range(power)]
        if any(factor.low < 0 for factor in factors):
            return _UNBOUNDED
        ends = [coefficient * math.prod(factor[end] for factor in factors) for end in (0, 1)]
        low, high = low + min(ends), high + max(ends)
    return Bounds(low, high)


def _of_factor(factor: Factor, least: int) -> Bounds:
    if isinstance(factor, Symbol):
        return Bounds(least, MAX_EXTENT)
    operands = [bounds_of(operand, least) for operand in factor.operands]
    match factor:
        case Applied(dims.floor_divide):
            dividend, divisor = operands
            if dividend.low < 0 or divisor.low < 0 or math.isinf(dividend.high + divisor.high):
                return _UNBOUNDED
            return Bounds(
                dividend.low // max(divisor.high, 1), dividend.high // max(divisor.low, 1)
            )
        case Applied(dims.minimum):
            return Bounds(*map(min, *operands))
        case Applied(dims.maximum):
            return Bounds(*map(max, *operands))
        case Applied(dims.broadcast):
            return Bounds(min(own.low for own in operands), max(own.high for own in operands))
        case Applied(dims.if_zero | dims.if_negative):
            _, then, otherwise = operands
            return Bounds(min(then.low, otherwise.low), max(then.high, otherwise.high))
    return Bounds(0, MAX_EXTENT)  # an extent that only an op's shape function can give
