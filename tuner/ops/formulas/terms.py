"""The expressions of a formula, and the tensors that they read and define.

Terms are interned: two that are written alike are one object, so sharing is found by identity.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np

from tuner.core.dims import Size
from tuner.core.dtypes import BOOL, FLOAT32, INT64, DType
from tuner.core.fields import known
from tuner.ops.formulas.indices import Axis, Linear, Picked, Quotient, Remainder


@dataclass(frozen=True, eq=False)
class Source:
    """What terms can read: an input, or a `Stage`. One that `is_constant` may be packed."""

    name: str
    shape: tuple[Size, ...]
    dtype: DType
    is_constant: bool = field(default=False, kw_only=True)


@dataclass(frozen=True, eq=False)
class Stage(Source):
    """A tensor whose element at `axes` is `body`."""

    axes: tuple[Axis, ...]
    body: Term


class _Interned(type):
    _terms: ClassVar[WeakValueDictionary[Any, Any]] = WeakValueDictionary()
    _lock = threading.RLock()

    def __call__(cls, *fields: Any) -> Any:
        # By its spelling, a float is told from the other zero, and NaN equals itself.
        key = (cls, *(repr(own) if isinstance(own, float) else own for own in fields))
        with cls._lock:
            if (term := cls._terms.get(key)) is None:
                term = cls._terms[key] = super().__call__(*fields)
        return term


@dataclass(frozen=True, eq=False)
class Term(metaclass=_Interned):
    """Floats are all float32 here: a half is widened as it is read, and rounded as it is stored."""

    dtype: DType

    @property
    def operands(self) -> tuple[Term, ...]:
        return ()

    @property
    def indices(self) -> tuple[Linear, ...]:
        return ()

    @cached_property
    def axes(self) -> frozenset[Axis]:
        """The axes that its value depends on."""
        parts: list[Term | Linear] = [*self.operands, *self.indices]
        return frozenset().union(*(part.axes for part in parts))

    @cached_property
    def parts(self) -> tuple[Term, ...]:
        """Every term within it, as `walk` orders them."""
        return tuple(walk(self)[:-1])


@dataclass(frozen=True, eq=False)
class Constant(Term):
    value: float


@dataclass(frozen=True, eq=False)
class Position(Term):
    """An index as a value: an int64, or with the dtype bool, whether it is at least 0."""

    index: Linear

    @property
    def indices(self) -> tuple[Linear, ...]:
        return (self.index,)


@dataclass(frozen=True, eq=False)
class Read(Term):
    """A read of one element of a tensor.

    It can leave its tensor along the `straying` axes, but only where its value is discarded.
    """

    source: Source
    at: tuple[Linear, ...]
    straying: frozenset[int]

    @property
    def may_stray(self) -> bool:
        return bool(self.straying)

    @property
    def indices(self) -> tuple[Linear, ...]:
        return self.at


@dataclass(frozen=True, eq=False)
class Apply(Term):
    """An element-wise function. A cast is named for the dtype that it rounds to."""

    function: str
    arguments: tuple[Term, ...]

    @property
    def operands(self) -> tuple[Term, ...]:
        return self.arguments


@dataclass(frozen=True, eq=False)
class Reduce(Term):
    """A reduction of a body over some axes. `function` is add, maximum or minimum."""

    function: str
    over: tuple[Axis, ...]
    body: Term

    @property
    def operands(self) -> tuple[Term, ...]:
        return (self.body,)

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return self.body.axes - set(self.over)

    @property
    def identity(self) -> float:
        """The result over no terms."""
        if self.function == "add":
            return 0
        if self.dtype == BOOL:
            return self.function == "minimum"
        if self.dtype.is_float:
            return math.inf if self.function == "minimum" else -math.inf
        limits = np.iinfo(self.dtype.numpy)
        return int(limits.max if self.function == "minimum" else limits.min)


@dataclass(frozen=True, eq=False)
class Formula:
    """An op as a list of `stages`, each of which reads only inputs and earlier stages."""

    inputs: tuple[Source, ...]
    stages: tuple[Stage, ...]
    outputs: tuple[Stage, ...]


INSIDE = frozenset[int]()
"""The `straying` of a read that stays inside its tensor."""


def computed_as(dtype: DType) -> DType:
    return FLOAT32 if dtype.is_float else dtype


def holds(index: Linear) -> Term:
    return Position(BOOL, index)


def position(index: Linear) -> Term:
    return Position(INT64, index)


def volume(axes: Iterable[Axis]) -> int:
    """The points of some axes, with a run-time extent counted as one."""
    return math.prod(known([axis.extent for axis in axes]))


def walk(*roots: Term) -> list[Term]:
    """Every term once, operands first. Those that give an index from data are included."""
    seen: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in seen:
            for operand in (*term.operands, *(pick.term for pick in picks_of(term))):
                visit(operand)
            seen[term] = None

    for root in roots:
        visit(root)
    return list(seen)


def reads_of(term: Term) -> list[Read]:
    return [part for part in (*term.parts, term) if isinstance(part, Read)]


def reductions_of(term: Term) -> list[Reduce]:
    return [part for part in (*term.parts, term) if isinstance(part, Reduce)]


def picks_of(term: Term) -> Iterator[Picked]:
    """The indices from data in the term's own index expressions."""
    waiting = list(term.indices)
    while waiting:
        for atom, _ in waiting.pop().terms:
            if isinstance(atom, Picked):
                yield atom
            elif isinstance(atom, Quotient | Remainder):
                waiting.append(atom.dividend)


def rewritten(
    root: Term,
    values: Mapping[Axis, Linear] = {},
    change: Callable[[Term], Term] | None = None,
) -> Term:
    """Put `values` in place of axes, and then pass each term, operands first, through `change`."""
    done: dict[Term, Term] = {}

    def index(linear: Linear) -> Linear:
        return linear.substituted(values, visit)

    def visit(term: Term) -> Term:
        if change is None and term.axes.isdisjoint(values):
            return term
        if term not in done:
            new = term
            match term:
                case Position():
                    new = Position(term.dtype, index(term.index))
                case Read():
                    new = Read(term.dtype, term.source, (*map(index, term.at),), term.straying)
                case Apply():
                    new = Apply(term.dtype, term.function, (*map(visit, term.arguments),))
                case Reduce():
                    new = Reduce(term.dtype, term.function, term.over, visit(term.body))
            done[term] = change(new) if change else new
        return done[term]

    return visit(root)


def with_sources(root: Term, sources: Mapping[Source, Source]) -> Term:
    """Read other tensors in place of some."""

    def change(term: Term) -> Term:
        if isinstance(term, Read) and term.source in sources:
            return Read(term.dtype, sources[term.source], term.at, term.straying)
        return term

    return rewritten(root, change=change)
