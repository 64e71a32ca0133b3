"""The functions that formulas are written with. `tuner.formula` offers them to users."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import and_
from typing import Any

from tuner.core.dtypes import BOOL, DTypeLike, as_dtype
from tuner.core.fields import is_list
from tuner.ops.formulas import building
from tuner.ops.formulas.terms import Apply
from tuner.ops.formulas.values import (
    FormulaError,
    Tensor,
    Value,
    apply,
    as_term,
    common_dtype,
    converted,
)


def tensor(shape: Any, element: Callable[..., Any], name: str = "") -> Tensor:
    """A tensor whose element at (i, j, ...) is `element(i, j, ...)`.

    Its knobs take their names from `name`, or else from the variable that holds it.
    """
    return building.tensor(shape, element, name)


def pad(x: Tensor, widths: Sequence[Any], value: Any = 0) -> Tensor:
    """`x` with a border of `value`. Each axis has a width, or a pair: before and after.

    `value` may be a function of the indices into `x`, which then lie outside it.
    """
    if not is_list(widths) or len(widths) != len(x.shape):
        raise FormulaError(f"give a width, or a pair of them, for each of {len(x.shape)} axes")
    sides = [tuple(width) if is_list(width) else (width, width) for width in widths]
    shape = [n + before + after for n, (before, after) in zip(x.shape, sides, strict=True)]

    def element(*at: Value) -> Any:
        inside, tests = [i - before for i, (before, _) in zip(at, sides, strict=True)], []
        for i, extent, (before, after) in zip(inside, x.shape, sides, strict=True):
            if before > 0:
                tests.append(i >= 0)
            if after > 0:
                tests.append(i < extent)
        if not tests:
            return x[tuple(inside)]
        border = value(*inside) if callable(value) else value
        return where(reduce(and_, tests), x[tuple(inside)], border)

    return building.tensor(shape, element)


# Reductions. Each takes an extent or a tuple of them, and a function of as many indices.


def sum(extents: Any, term: Callable[..., Any]) -> Value:
    """Integers of under 32 bits, and conditions, are summed as int32."""
    return building.reduce("add", extents, term)


def max(extents: Any, term: Callable[..., Any]) -> Value:
    """A NaN among the terms gives NaN."""
    return building.reduce("maximum", extents, term)


def min(extents: Any, term: Callable[..., Any]) -> Value:
    """A NaN among the terms gives NaN."""
    return building.reduce("minimum", extents, term)


# Element-wise functions


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """A side may index outside a tensor wherever the condition rules that side out."""
    if isinstance(condition, bool):
        return if_true if condition else if_false
    dtype = common_dtype([if_true, if_false])
    sides = as_term(if_true, dtype), as_term(if_false, dtype)
    return Value(Apply(dtype, "where", (as_term(condition, BOOL), *sides)))


def cast(x: Any, dtype: DTypeLike) -> Value:
    """A float is truncated to an integer, and saturates. Integers wrap."""
    return Value(converted(as_term(x), as_dtype(dtype)))


def maximum(a: Any, b: Any) -> Value:
    return apply("maximum", a, b)


def minimum(a: Any, b: Any) -> Value:
    return apply("minimum", a, b)


def clip(x: Any, low: Any, high: Any) -> Value:
    return minimum(maximum(x, low), high)


def abs(x: Any) -> Value:
    return apply("abs", x)


def round(x: Any) -> Value:
    """The nearest whole number, as a float. A tie goes to the even one."""
    return apply("round", x)


def sqrt(x: Any) -> Value:
    return apply("sqrt", x)


def exp(x: Any) -> Value:
    return apply("exp", x)


def log(x: Any) -> Value:
    return apply("log", x)


def tanh(x: Any) -> Value:
    return apply("tanh", x)


def erf(x: Any) -> Value:
    return apply("erf", x)


def sigmoid(x: Any) -> Value:
    return apply("sigmoid", x)
