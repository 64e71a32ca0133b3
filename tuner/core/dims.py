"""Symbolic sizes: integer expressions over named sizes, such as `(height + 1) // 2`.

A `Dim` is a polynomial with integer coefficients, whose factors are symbols and applied functions
(`//`, `min` and the like). It is kept in one normal form, so `==` compares expressions: `2 * n` is
equal to `n + n`, and two that are not equal may still have the same value in some call. An
expression that is constant is always a plain `int`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any


@dataclass(frozen=True)
class Symbol:
    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Applied:
    """A function of sizes that is no polynomial. Given integers, `function` returns one."""

    function: Callable[..., Size]
    operands: tuple[Size, ...]

    def __str__(self) -> str:
        if self.function is not floor_divide:
            return f"{self.function.__name__}({', '.join(map(str, self.operands))})"
        return " // ".join(map(_bracketed, self.operands))


Factor = Symbol | Applied
Monomial = frozenset[tuple[Factor, int]]  # each factor with its power
_ONE: Monomial = frozenset()
_LONGEST_TEXT = 200
_NESTS = (tuple, list, dict)


class Dim:
    """A size that is known only at run time. `Dim("batch")` names one; arithmetic makes others."""

    def __init__(self, factor: str | Factor) -> None:
        factor = Symbol(factor) if isinstance(factor, str) else factor
        self.terms: frozenset[tuple[Monomial, int]] = frozenset({(frozenset({(factor, 1)}), 1)})

    @cached_property
    def factors(self) -> frozenset[Factor]:
        """The factors of its own terms, without those inside an applied function."""
        return frozenset(factor for monomial, _ in self.terms for factor, _ in monomial)

    @cached_property
    def names(self) -> frozenset[str]:
        """Every named size that it depends on."""
        own = {factor.name for factor in self.factors if isinstance(factor, Symbol)}
        inner = (names_in(f.operands) for f in self.factors if isinstance(f, Applied))
        return frozenset(own.union(*inner))

    @cached_property
    def functions(self) -> frozenset[Callable[..., Size]]:
        """Every function that is applied in it."""
        applied = [factor for factor in self.factors if isinstance(factor, Applied)]
        inner = (n.functions for each in applied for n in each.operands if isinstance(n, Dim))
        return frozenset(each.function for each in applied).union(*inner)

    @cached_property
    def name(self) -> str | None:
        """Its name, if it is a named size and nothing more."""
        return next((name for name in self.names if self == Dim(name)), None)

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | Dim):
            return NotImplemented
        return _polynomial([*self.terms, *terms_of(other)])

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, int | Dim):
            return NotImplemented
        return _polynomial(
            (frozenset((Counter(dict(left)) + Counter(dict(right))).items()), a * b)
            for left, a in self.terms
            for right, b in terms_of(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: int) -> Size:
        return floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: int) -> Size:
        return other - other // self * self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dim) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        """Cut short if need be: an expression that reuses its parts doubles with each level."""
        text = ""
        for coefficient, factors in ordered_terms(self):
            parts = [str(factor) for factor in factors]
            if abs(coefficient) != 1 or not parts:
                parts.insert(0, str(abs(coefficient)))
            if len(parts) > 1:
                parts = [f"({part})" if " // " in part else part for part in parts]
            text += f" {'-' if coefficient < 0 else '+'} {' * '.join(parts)}"
        text = text[3:] if text.startswith(" +") else f"-{text[3:]}"
        return text if self.name or len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."


Size = int | Dim


def floor_divide(dividend: Size, divisor: Size) -> Size:
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor if divisor else 0  # an empty tensor has no elements to share
    if isinstance(divisor, Dim):
        exact = _exact_quotient(dividend, divisor)
        return Dim(Applied(floor_divide, (dividend, divisor))) if exact is None else exact
    if divisor < 0:
        return floor_divide(-dividend, -divisor)
    whole = _polynomial((monomial, c // divisor) for monomial, c in terms_of(dividend))
    rest = dividend - whole * divisor
    if isinstance(rest, int):
        return whole
    common = math.gcd(divisor, *(c for monomial, c in rest.terms if monomial))
    rest, divisor = _polynomial((m, c // common) for m, c in terms_of(rest)), divisor // common
    offset = dict(terms_of(rest)).get(_ONE, 0)
    match factor_of(rest - offset):
        case Applied(function, (inner, int(first))) if function is floor_divide:
            return whole + (inner + offset * first) // (first * divisor)
    return whole + Dim(Applied(floor_divide, (rest, divisor)))


def minimum(a: Size, b: Size) -> Size:
    if isinstance(difference := a - b, int):
        return a if difference < 0 else b
    return Dim(Applied(minimum, tuple(sorted((a, b), key=str))))


def maximum(a: Size, b: Size) -> Size:
    if isinstance(difference := a - b, int):
        return b if difference < 0 else a
    return Dim(Applied(maximum, tuple(sorted((a, b), key=str))))


def broadcast(*sizes: Size) -> Size:
    """What some extents broadcast to, provided that they do. Each counts once, however nested."""
    parts: set[Size] = set()
    for size in sizes:
        match factor_of(size):
            case Applied(function, operands) if function is broadcast:
                parts.update(operands)
            case _:
                parts.add(size)
    parts.discard(1)
    # A table that is cut to a length, as that of positions is, can only broadcast to that length.
    parts -= {size for size in parts if _before_capping(size) in parts}
    fixed = [size for size in parts if isinstance(size, int)]
    if fixed or len(parts) < 2:
        return max(fixed) if fixed else next(iter(parts), 1)
    return Dim(Applied(broadcast, tuple(sorted(parts, key=str))))


def _before_capping(size: Size) -> Size | None:
    match factor_of(size):
        case Applied(function, (int(cap), whole) | (whole, int(cap))) if function is minimum:
            return whole if cap > 0 else None
    return None


def if_zero(test: Size, then: Size, otherwise: Size) -> Size:
    if isinstance(test, int) or then == otherwise:
        return then if test == 0 else otherwise
    return Dim(Applied(if_zero, (test, then, otherwise)))


def if_negative(test: Size, then: Size, otherwise: Size) -> Size:
    if isinstance(test, int):
        return then if test < 0 else otherwise
    return then if then == otherwise else Dim(Applied(if_negative, (test, then, otherwise)))


class Substitution:
    """Puts values in the place of named sizes. It remembers what it has worked out."""

    def __init__(self, values: Mapping[str, Size] | Mapping[Factor, Size]) -> None:
        self._factors = {Symbol(k) if isinstance(k, str) else k: v for k, v in values.items()}
        self._dims: dict[Dim, Size] = {}

    def __call__(self, item: Any) -> Any:
        """Substitute in a size, or in the sizes in a tuple, list or dictionary.

        Leave anything else.
        """
        if isinstance(item, Dim):
            if item not in self._dims:
                self._dims[item] = sum(
                    coefficient * math.prod(self._factor(f) for f, n in monomial for _ in range(n))
                    for monomial, coefficient in item.terms
                )
            return self._dims[item]
        return map_nested(self, item) if isinstance(item, _NESTS) else item

    def _factor(self, factor: Factor) -> Any:
        if factor not in self._factors:
            self._factors[factor] = (
                factor.function(*map(self, factor.operands))
                if isinstance(factor, Applied)
                else Dim(factor)
            )
        return self._factors[factor]


def map_nested(function: Callable[[Any], Any], item: Any) -> Any:
    """Apply a function to each leaf of nested tuples, lists and dictionaries."""
    if isinstance(item, dict):
        return {key: map_nested(function, value) for key, value in item.items()}
    if isinstance(item, _NESTS):
        mapped = [map_nested(function, part) for part in item]
        return mapped if isinstance(item, list) else tuple(mapped)
    return function(item)


def names_in(item: Any) -> set[str]:
    """The named sizes in a size, or in nested tuples, lists and dictionaries of them."""
    names: set[str] = set()
    map_nested(lambda leaf: names.update(leaf.names if isinstance(leaf, Dim) else ()), item)
    return names


def is_known(shape: Iterable[Size]) -> bool:
    return Dim not in map(type, shape)


def terms_of(size: Size) -> frozenset[tuple[Monomial, int]]:
    return size.terms if isinstance(size, Dim) else frozenset({(_ONE, size)} if size else ())


def ordered_terms(dim: Dim) -> list[tuple[int, list[Factor]]]:
    """Return each coefficient with its factors, in an order that is the same in every process."""
    terms = (
        (coefficient, sorted((f for f, power in monomial for _ in range(power)), key=str))
        for monomial, coefficient in dim.terms
    )
    return sorted(terms, key=lambda term: (term[0] < 0, -len(term[1]), [*map(str, term[1])]))


def factor_of(size: Size) -> Factor | None:
    """The one factor that a size consists of, if it is nothing more."""
    factors = size.factors if isinstance(size, Dim) else ()
    return next((factor for factor in factors if Dim(factor) == size), None)


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Size:
    sums: Counter[Monomial] = Counter()
    for monomial, coefficient in terms:
        sums[monomial] += coefficient
    if not any(monomial and coefficient for monomial, coefficient in sums.items()):
        return sums[_ONE]
    dim = object.__new__(Dim)
    dim.terms = frozenset(term for term in sums.items() if term[1])
    return dim


def _exact_quotient(dividend: Size, divisor: Dim) -> Size | None:
    """Long division of polynomials. None if it leaves a remainder."""
    factors = list(divisor.factors | (dividend.factors if isinstance(dividend, Dim) else set()))

    def leading(size: Size) -> tuple[list[int], int]:
        return max(([dict(m).get(f, 0) for f in factors], c) for m, c in terms_of(size))

    quotient: Size = 0
    divisor_powers, divisor_coefficient = leading(divisor)
    while dividend != 0:
        powers, coefficient = leading(dividend)
        left = {f: a - b for f, a, b in zip(factors, powers, divisor_powers, strict=True) if a != b}
        if coefficient % divisor_coefficient or min(left.values(), default=0) < 0:
            return None
        step = _polynomial([(frozenset(left.items()), coefficient // divisor_coefficient)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def _bracketed(size: Size) -> str:
    return str(size) if isinstance(size, int) or size.name else f"({size})"
