"""Index expressions, in a normal form: a sum of multiples of atoms, plus a constant."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

from tuner.core.bounds import bounds_of
from tuner.core.dims import Applied, Dim, Size, floor_divide, terms_of

_serials = count()


@dataclass(frozen=True, eq=False)
class Axis:
    """A loop variable, from 0 to below `extent`. Its values are all multiples of `multiple`."""

    name: str
    extent: Size
    multiple: int = 1
    serial: int = field(default_factory=lambda: next(_serials), repr=False)

    @property
    def index(self) -> Linear:
        return Linear(((self, 1),), 0)


@dataclass(frozen=True)
class Quotient:
    dividend: Linear
    divisor: int


@dataclass(frozen=True)
class Remainder:
    dividend: Linear
    divisor: int


@dataclass(frozen=True)
class Picked:
    """An integer from data, which is held to an axis of this `extent`."""

    term: Any
    extent: Size


Atom = Axis | Quotient | Remainder | Picked


@dataclass(frozen=True)
class Linear:
    """Equal expressions are written alike, as far as their atoms are."""

    terms: tuple[tuple[Atom, int], ...] = ()
    constant: Size = 0

    @classmethod
    def of(cls, terms: Iterable[tuple[Atom, int]], constant: Size = 0) -> Linear:
        merged: dict[Atom, int] = {}
        for atom, factor in terms:
            merged[atom] = merged.get(atom, 0) + factor
        kept = sorted((item for item in merged.items() if item[1]), key=lambda i: _rank(i[0]))
        return cls(tuple(kept), constant)

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*(_axes_of(atom) for atom, _ in self.terms))

    @property
    def axis(self) -> Axis | None:
        """The axis that it is, if it is nothing more."""
        if len(self.terms) == 1 and self.constant == 0 and self.terms[0][1] == 1:
            return atom if isinstance(atom := self.terms[0][0], Axis) else None
        return None

    @property
    def is_affine(self) -> bool:
        return all(isinstance(atom, Axis) for atom, _ in self.terms)

    def factor_of(self, axis: Axis) -> int:
        return next((factor for atom, factor in self.terms if atom is axis), 0)

    def __add__(self, other: Linear | Size) -> Linear:
        if not isinstance(other, Linear):
            return Linear(self.terms, self.constant + other)
        return Linear.of(self.terms + other.terms, self.constant + other.constant)

    def __sub__(self, other: Linear | Size) -> Linear:
        return self + other * -1

    def __mul__(self, factor: int) -> Linear:
        return Linear.of(((atom, own * factor) for atom, own in self.terms), self.constant * factor)

    def __floordiv__(self, divisor: int) -> Linear:
        whole, rest, _ = self._divided(divisor)
        return whole + Linear(((Quotient(rest, divisor), 1),)) if rest.terms else whole

    def __mod__(self, divisor: int) -> Linear:
        _, rest, small = self._divided(divisor)
        if rest.terms and _step(rest) % divisor:
            return Linear(((Remainder(rest, divisor), 1),), small)
        return Linear((), small)

    def _divided(self, divisor: int) -> tuple[Linear, Linear, Size]:
        """Split it as `whole * divisor + rest + small`, where `small` cannot carry."""
        rest = Linear(tuple(item for item in self.terms if item[1] % divisor))
        even = tuple((atom, own // divisor) for atom, own in self.terms if not own % divisor)
        if rest.terms and not isinstance(self.constant, int):
            return Linear(even), rest + self.constant, 0
        quotient, left = self.constant // divisor, self.constant % divisor
        small = left % math.gcd(_step(rest), divisor)
        return Linear(even, quotient), rest + (left - small), small

    def substituted(self, values: Mapping[Axis, Linear], in_term: Callable[[Any], Any]) -> Linear:
        """`in_term` does the same for an integer from data."""
        if self.is_affine and self.axes.isdisjoint(values):
            return self
        total = Linear((), self.constant)
        for atom, factor in self.terms:
            match atom:
                case Axis():
                    value = values.get(atom) or atom.index
                case Quotient(dividend, divisor):
                    value = dividend.substituted(values, in_term) // divisor
                case Remainder(dividend, divisor):
                    value = dividend.substituted(values, in_term) % divisor
                case Picked(term, extent):
                    value = Linear(((Picked(in_term(term), extent), 1),))
            total += value * factor
        return total

    def __str__(self) -> str:
        parts = [
            f"{factor} * {_spell(a)}" if factor != 1 else _spell(a) for a, factor in self.terms
        ]
        parts += [str(self.constant)] if self.constant != 0 or not parts else []
        return " + ".join(parts).replace("+ -1 * ", "- ").replace("+ -", "- ")


class Interval(NamedTuple):
    low: Size
    high: Size


def interval(index: Linear, facts: Sequence[Linear] = ()) -> Interval:
    """Bounds on an index, where each of the `facts` is known to be at least 0."""
    low = high = index.constant
    for atom, factor in index.terms:
        ends = _narrowed(Linear(((atom, 1),)), _atom_interval(atom, facts), facts)
        least, most = ends if factor > 0 else ends[::-1]
        low, high = low + least * factor, high + most * factor
    return _narrowed(index, Interval(low, high), facts)


def is_at_most(a: Size, b: Size) -> bool:
    """Whether it is so for every value of the run-time sizes."""
    if bounds_of(gap := b - a).low >= 0:
        return True
    for monomial, factor in terms_of(gap):
        match [*monomial]:
            case [(Applied(function, (dividend, int(divisor))) as quotient, 1)] if (
                function is floor_divide
            ):
                # `divisor * quotient` lies from `dividend - divisor + 1` to `dividend`.
                worst = dividend - (divisor - 1) if factor > 0 else dividend
                rest = (gap - Dim(quotient) * factor) * divisor
                if is_at_most(1 - divisor, rest + worst * factor):
                    return True
    return False


def _atom_interval(atom: Atom, facts: Sequence[Linear]) -> Interval:
    match atom:
        case Axis(extent=extent) | Picked(extent=extent):
            return Interval(0, extent - 1)
        case Quotient(dividend, divisor):
            low, high = interval(dividend, facts)
            return Interval(low // divisor, high // divisor)
        case Remainder(dividend, divisor):
            low, high = interval(dividend, facts)
            if is_at_most(0, low) and is_at_most(high, divisor - 1):
                return Interval(low, high)
            return Interval(0, divisor - math.gcd(_step(dividend), divisor))


def _narrowed(index: Linear, bounds: Interval, facts: Sequence[Linear]) -> Interval:
    low, high = bounds
    for fact in facts:
        if not (above := index - fact).terms and not is_at_most(above.constant, low):
            low = above.constant
        if not (below := index + fact).terms and not is_at_most(high, below.constant):
            high = below.constant
    return Interval(low, high)


def _step(index: Linear) -> int:
    """What its value is always a multiple of."""
    steps = (own * (atom.multiple if isinstance(atom, Axis) else 1) for atom, own in index.terms)
    return math.gcd(*steps, index.constant if isinstance(index.constant, int) else 1)


def _axes_of(atom: Atom) -> frozenset[Axis]:
    if isinstance(atom, Axis):
        return frozenset([atom])
    return frozenset(atom.term.axes if isinstance(atom, Picked) else atom.dividend.axes)


def _rank(atom: Atom) -> tuple[Any, ...]:
    """An order that is the same in every process, so that the generated code is too."""
    serials = sorted(axis.serial for axis in _axes_of(atom))
    return serials, "" if isinstance(atom, Axis) else _spell(atom)


def _spell(atom: Atom) -> str:
    if isinstance(atom, Axis):
        return atom.name
    if isinstance(atom, Picked):
        return "an index from data"
    dividend = str(atom.dividend) if atom.dividend.axis else f"({atom.dividend})"
    return f"({dividend} {'//' if isinstance(atom, Quotient) else '%'} {atom.divisor})"
