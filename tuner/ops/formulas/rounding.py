"""A formula's element-wise functions in NumPy, each with a bound on a float32 kernel's error."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tuner.core.dtypes import BOOL, FLOAT32, DType
from tuner.core.op import EPSILON, Array
from tuner.ops.activations import ACTIVATIONS

_LARGEST, _SMALLEST = float(np.finfo(np.float32).max), float(np.finfo(np.float32).tiny)
_HALF_STEPS = {"float16": (2.0**-10, 2.0**-24), "bfloat16": (2.0**-7, 0.0)}  # relative, least


class Estimate(NamedTuple):
    """A value, and how far a kernel's may lie from it. A condition in doubt has an error of 1.

    With an infinite error, a kernel may rightly give anything, even NaN.
    """

    value: Array
    error: Array


def _shift(function: np.ufunc) -> Callable[[Array, Array], Array]:
    def shifted(value: Array, count: Array) -> Array:
        bits = 8 * value.dtype.itemsize
        return np.asarray(function(value, np.where(count < 0, bits, count).astype(value.dtype)))

    return shifted


_IN_NUMPY = (
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "negative", "abs"),
    *("maximum", "minimum", "exp", "log", "log2", "sqrt", "tanh"),
    *("less", "less_equal", "equal", "not_equal", "invert", "where"),
)
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in _IN_NUMPY},
    **ACTIVATIONS,
    "quotient": np.divide,
    "flushed_exp": np.exp,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_left": _shift(np.left_shift),
    "shift_right": _shift(np.right_shift),
    "round": np.rint,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
}


def estimate_of(function: str | DType, operands: Sequence[Estimate]) -> Estimate:
    """A dtype stands for the cast to it."""
    if isinstance(function, DType):
        return _cast(operands[0], function)
    value = np.asarray(_FUNCTIONS[function](*(operand.value for operand in operands)))
    if function == "where":
        condition, a, b = operands
        error = np.where(condition.value, a.error, b.error)
        if condition.error.any():
            either = abs(a.value.astype(float) - b.value) + a.error + b.error
            error = np.where(condition.error > 0, either, error)
        return Estimate(value, error)
    if value.dtype != np.float64:
        doubt = np.asarray(sum(operand.error for operand in operands))
        if value.dtype == np.bool_ and len(operands) == 2 and operands[0].value.dtype != np.bool_:
            doubt = (doubt > 0) & (abs(operands[0].value - operands[1].value) <= doubt)
        return Estimate(value, doubt.astype(float))
    if function in ("exp", "multiply", "divide", "quotient"):
        value = np.where(abs(value) > _LARGEST, value * np.inf, value)
    error = np.where(np.isinf(value), 0, _error(function, value, *operands))
    if function in ("sqrt", "log", "log2"):  # rounding may take it either way out of its domain
        error = np.where(abs(operands[0].value) < operands[0].error, np.inf, error)
    for operand in operands:
        error = np.where(np.isinf(operand.error), np.inf, error)
    return Estimate(value, error)


def _error(function: str, value: Array, a: Estimate, *others: Estimate) -> Array:
    """What the operands' errors become, and the function's own rounding."""
    b, rounding = (others[0] if others else a), EPSILON * abs(value) + _SMALLEST
    match function:
        case "negative" | "abs" | "maximum" | "minimum" | "relu" | "relu6":
            return np.maximum(a.error, b.error)
        case "add" | "subtract":
            return np.asarray(a.error + b.error + rounding)
        case "multiply":
            return np.asarray(
                abs(a.value) * b.error + (abs(b.value) + b.error) * a.error + rounding
            )
        case "divide" | "quotient":
            least = np.maximum(abs(b.value) - b.error, 0)
            return np.asarray((a.error + abs(value) * b.error) / least + 2 * rounding)
        case "exp" | "flushed_exp":
            return np.asarray(value * np.expm1(a.error) + 4 * rounding)
        case "log" | "log2":
            slope = 1.5 / np.maximum(a.value - a.error, 0)
            return np.asarray(slope * a.error + 4 * (rounding + EPSILON))
        case "gelu" | "silu":
            return np.asarray(1.2 * a.error + 16 * rounding + 2 * EPSILON)
        case "sqrt":
            return np.asarray(np.fmin(a.error / value, np.sqrt(a.error)) + rounding)
        case "round":
            return np.asarray(np.rint(a.value + a.error) - np.rint(a.value - a.error))
    return np.asarray(1.2 * a.error + 16 * rounding)  # tanh, erf and sigmoid


def _cast(operand: Estimate, dtype: DType) -> Estimate:
    value, error = operand
    if dtype == BOOL:
        return Estimate(value != 0, np.asarray((error > 0) & (abs(value) <= error), float))
    if dtype == FLOAT32:
        return Estimate(value.astype(float), error + EPSILON * abs(value.astype(float)))
    if dtype.is_float:
        rounded = value.astype(np.float32).astype(dtype.numpy).astype(float)
        relative, least = _HALF_STEPS[dtype.name]
        return Estimate(rounded, np.where(error > 0, error + relative * abs(rounded) + least, 0))
    if value.dtype != np.float64:
        return Estimate(value.astype(dtype.numpy), error)
    limits = np.iinfo(dtype.numpy)
    whole = np.clip(np.trunc(np.nan_to_num(value)), limits.min, limits.max)
    saturated = np.where(whole >= limits.max, limits.max, whole.astype(dtype.numpy))
    return Estimate(
        saturated.astype(dtype.numpy), np.trunc(value + error) - np.trunc(value - error)
    )
