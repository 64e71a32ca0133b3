"""`exp`, `erfc` and `log2` in plain arithmetic, which vectorises on a CPU and needs no libm."""

import math
from collections.abc import Callable, Sequence

from tuner.codegen import expressions
from tuner.codegen.expressions import absolute, bitcast, cast, fma, select
from tuner.codegen.values import Expr, coerce
from tuner.core.dtypes import FLOAT32, INT32, UINT32

Let = Callable[[Expr], Expr]

_ROUNDER = 1.5 * 2**23  # adding this leaves a float32 no bits for a fraction
_LN2_HIGH = 355 / 512  # short enough that its product with an exponent is exact
_EXP_SERIES = [1 / math.factorial(power) for power in range(8)]
# Abramowitz and Stegun, formula 7.1.26: the absolute error is under 1.5e-7.
_ERFC_SCALE = 0.3275911
_ERFC_SERIES = (0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def exp(let: Let, x: Expr) -> Expr:
    """e^x = 2^n * e^r, with |r| <= ln(2) / 2.

    Near overflow, and for subnormal results, 2^n is no normal float32, so it comes in two factors.
    At the lower clamp the second is zero, and no slow subnormal arithmetic is done.
    """
    n, r = _reduce_range(let, _clamp(let, x, -174.5, 89.0))
    most = let(_clamp(let, n, -125.0, 127.0))
    return polynomial(r, _EXP_SERIES) * _power_of_two(most) * _power_of_two(n - most)


def flushed_exp(let: Let, x: Expr) -> Expr:
    """e^x = 2^(n - 1) * 2e^r, which reaches overflow in one factor, and is zero at the clamp."""
    n, r = _reduce_range(let, _clamp(let, x, -87.5, 89.0))
    return polynomial(r, [2 * term for term in _EXP_SERIES]) * _power_of_two(n - 1.0)


def _reduce_range(let: Let, x: Expr) -> tuple[Expr, Expr]:
    """The whole n and the small r for which x = n * ln(2) + r."""
    x = let(x)
    n = let(fma(x, 1 / math.log(2), _ROUNDER) - _ROUNDER)
    return n, let(fma(n, _LN2_HIGH - math.log(2), fma(n, -_LN2_HIGH, x)))


def _clamp(let: Let, x: Expr, low: float, high: float) -> Expr:
    """A NaN passes through."""
    above = let(select(x < low, low, x))
    return select(above > high, high, above)


def _power_of_two(exponent: Expr) -> Expr:
    """Return 2 ** exponent, for a whole exponent from -126 to 127; -127 gives zero."""
    # Adding 2^23 + 127 leaves the biased exponent in the low bits, with no conversion.
    return bitcast(bitcast(exponent + (2**23 + 127), INT32) << 23, FLOAT32)


def _exponent(x: Expr) -> Expr:
    """The whole n for which a positive, normal x is `_mantissa(x)` * 2^n."""
    return cast(bitcast(bitcast(x, UINT32) >> 23, INT32) - 127, FLOAT32)


def _mantissa(x: Expr) -> Expr:
    return bitcast(bitcast(x, INT32) & (2**23 - 1) | (127 << 23), FLOAT32)


def erfc(let: Let, x: Expr) -> Expr:
    t = let(1.0 / fma(absolute(x), _ERFC_SCALE, 1.0))
    tail = let(polynomial(t, _ERFC_SERIES) * expressions.flushed_exp(-x * x))
    return select(x < 0.0, 2.0 - tail, tail)


def log2(let: Let, x: Expr) -> Expr:
    """x = 2^n * m, with m within a factor of sqrt(2) of 1. It is exact for a power of two."""
    is_tiny = let(x < 2.0**-100)
    normal = let(select(is_tiny, x * 2.0**64, x))
    fraction = let(_mantissa(normal))
    is_high = let(fraction > math.sqrt(2))
    m = let(select(is_high, fraction * 0.5, fraction))
    n = let(_exponent(normal))
    n = let(select(is_high, n + 1.0, n))
    t = let((m - 1.0) / (m + 1.0))  # ln(m) = 2 * atanh(t)
    series = polynomial(let(t * t), [2 / math.log(2) / odd for odd in range(1, 11, 2)])
    result = fma(t, series, select(is_tiny, n - 64.0, n))
    special = select(x < 0.0, math.nan, select(x <= 0.0, -math.inf, x))
    return select((x > 0.0) & (x < math.inf), result, special)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = coerce(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result
