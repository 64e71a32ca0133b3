"""Writes a formula's terms in the kernel IR.

A register tile is a list of terms, one for each cell. Terms are interned, so what two cells share
is computed once, and their reductions run in one loop with a running total each.
"""

import operator
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tuner.codegen import expressions as e
from tuner.codegen.builder import Builder
from tuner.codegen.expressions import Expr, Index, Var
from tuner.codegen.tensor import Tensor
from tuner.core.dtypes import DTYPES
from tuner.ops.activations import ACTIVATIONS
from tuner.ops.formulas.indices import Axis, Linear
from tuner.ops.formulas.terms import (
    Apply,
    Constant,
    Position,
    Read,
    Reduce,
    Source,
    Term,
    picks_of,
    rewritten,
)
from tuner.templates.activation import activate
from tuner.templates.formulas.operands import Lanes, Operands
from tuner.templates.functions import FUNCTIONS

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **FUNCTIONS,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "invert": operator.invert,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": e.equal,
    "not_equal": e.not_equal,
    "round": e.round_to_even,
    "where": e.select,
    "quotient": operator.truediv,
    "flushed_exp": e.flushed_exp,
}

WriteReductions = Callable[["Emitter", Sequence[Reduce]], Sequence[Expr]]
"""Writes the loops of some reductions over the same axes, and returns their results."""


class Emitter:
    def __init__(
        self, k: Builder, tensors: dict[Source, Tensor], reductions: WriteReductions
    ) -> None:
        self.k, self.tensors, self.reductions = k, tensors, reductions
        self.bound: dict[Axis, Index] = {}
        self._lanes: dict[Axis, Lanes] = {}
        self._values: ChainMap[Term, Expr] = ChainMap()
        self.operands = Operands(k, tensors, self.bound, self.value)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Open a scope for a loop's body: values computed inside are forgotten after it."""
        self._values = self._values.new_child()
        yield
        self._values = self._values.parents

    def variable(self, axis: Axis, value: Index, multiple: int = 1, length: int = 1) -> Linear:
        """What stands for an axis where a loop has reached a tile of this `length` on it."""
        if isinstance(value, int):
            return Linear((), value)
        own = Axis(axis.name, axis.extent - length + 1, multiple)
        self.bound[own] = value
        return own.index

    def vectors(self, start: Linear, length: int, width: int) -> list[tuple[Linear, Lanes | None]]:
        """The index of each vector that covers so many elements from `start`, and its lanes."""
        if width == 1:
            return [(start + offset, None) for offset in range(length)]
        found: dict[int, Lanes] = {}
        cells: list[tuple[Linear, Lanes | None]] = []
        for offset in range(0, length, width):
            active = min(width, length - offset)
            lanes = found.setdefault(active, Lanes(Axis("lane", active), width))
            self._lanes[lanes.axis] = lanes
            cells.append((start + offset + lanes.axis.index, lanes))
        return cells

    def give(self, term: Term, value: Expr) -> None:
        """Use a value that the caller has computed for a term."""
        self._values[term] = self.k.let(value, "t")

    def lanes_of(self, term: Term) -> Lanes | None:
        return next((self._lanes[axis] for axis in term.axes if axis in self._lanes), None)

    def hoist(self, terms: Iterable[Term]) -> None:
        """Compute now whatever parts of these terms the loops to come leave unchanged."""
        ready: dict[Term, None] = {}
        for term in self._outermost(terms, self._is_ready):
            if not isinstance(term, Constant | Read):  # to read again is as cheap as to reload
                ready[term] = None
        self.reduce(ready)
        for term in ready:
            self.value(term)

    def reduce(self, terms: Iterable[Term]) -> None:
        """Compute the reductions in these terms, those over the same axes in one loop."""
        together: dict[tuple[Axis, ...], list[Reduce]] = {}
        for term in self._outermost(terms, lambda term: isinstance(term, Reduce)):
            assert isinstance(term, Reduce)
            together.setdefault(term.over, []).append(term)
        for reductions in together.values():
            self.hoist(reduction.body for reduction in reductions)
            results = self.reductions(self, reductions)
            self._values.update(zip(reductions, results, strict=True))

    def value(self, term: Term) -> Expr:
        """Return a term's value, emitting it if need be.

        It is a scalar if all lanes would agree.
        """
        if term not in self._values:
            if isinstance(term, Reduce):
                self.reduce([term])
            else:
                self._values[term] = self.k.let(self._compute(term), "t")
        return self._values[term]

    def accumulate(self, total: Var, function: str, term: Term, lanes: Lanes | None = None) -> None:
        """Fold a term into a running total. Of `lanes`, only the active ones are changed."""
        if function == "add" and (factors := self._factors(term)):
            new = e.fma(*factors, total)
        else:
            new = _FUNCTIONS[function](total, self.value(term))
        if lanes and lanes.active < lanes.width:
            kept = [
                lane if lane < lanes.active else lane + lanes.width for lane in range(lanes.width)
            ]
            new = e.shuffle(kept, new, total)
        self.k.assign(total, new)

    def _compute(self, term: Term) -> Expr:
        lanes = self.lanes_of(term)
        if isinstance(term, Constant):
            return e.constant(term.value, dtype=term.dtype)
        if isinstance(term, Apply):
            return self._apply(term)
        if isinstance(term, Position):
            whole = self.operands.position(term, lanes)
        else:
            assert isinstance(term, Read)
            whole = self.operands.read(term, lanes)
        if whole is not None:
            return whole
        assert lanes
        places = (min(lane, lanes.active - 1) for lane in range(lanes.width))
        each = (rewritten(term, {lanes.axis: Linear((), place)}) for place in places)
        return e.vector([*map(self.value, each)])

    def _apply(self, term: Apply) -> Expr:
        if term.function == "add":
            for product, addend in (term.arguments, term.arguments[::-1]):
                if factors := self._factors(product):
                    return e.fma(*factors, self.value(addend))
        arguments = [*map(self.value, term.arguments)]
        if term.function in DTYPES:
            return e.cast(e.cast(arguments[0], term.function), term.dtype)
        if term.function in ACTIVATIONS:
            return activate(self.k, term.function, *arguments)
        width = max(argument.type.lanes for argument in arguments)
        result: Expr = _FUNCTIONS[term.function](*(e.broadcast(a, width) for a in arguments))
        return result

    def _factors(self, term: Term) -> tuple[Expr, Expr] | None:
        """Return a term's two factors, if it is a product of floats that is not yet computed."""
        is_product = isinstance(term, Apply) and term.function == "multiply"
        if not is_product or not term.dtype.is_float or term in self._values:
            return None
        return self.value(term.operands[0]), self.value(term.operands[1])

    def _is_ready(self, term: Term) -> bool:
        return all(axis in self.bound or axis in self._lanes for axis in term.axes)

    def _outermost(self, terms: Iterable[Term], is_wanted: Callable[[Term], bool]) -> list[Term]:
        """The largest wanted parts of these terms, other than those already computed."""
        seen, found = set[Term](), []

        def visit(term: Term) -> None:
            if term in seen or term in self._values:
                return
            seen.add(term)
            if is_wanted(term):
                found.append(term)
                return
            for part in (*term.operands, *(pick.term for pick in picks_of(term))):
                if not (self.lanes_of(part) and part not in term.operands):
                    visit(part)

        for term in terms:
            visit(term)
        return found
