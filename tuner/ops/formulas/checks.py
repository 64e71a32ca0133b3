"""Proves that a formula's indices stay inside their tensors, and that its sizes agree."""

from collections.abc import Iterator
from functools import cache

from tuner.core.dims import Size
from tuner.core.errors import WorkloadError
from tuner.ops.formulas.indices import Interval, Linear, Picked, interval, is_at_most
from tuner.ops.formulas.terms import (
    Apply,
    Constant,
    Formula,
    Position,
    Read,
    Reduce,
    Stage,
    Term,
    picks_of,
    walk,
)
from tuner.ops.formulas.values import Notes, is_inside

Facts = tuple[Linear, ...]  # each is at least 0


def check_stage(stage: Stage, notes: Notes) -> None:
    """Raise `WorkloadError`, with the line of the read that is at fault."""

    @cache
    def visit(term: Term, facts: Facts) -> None:
        if isinstance(term, Apply) and term.function == "where":
            condition, *sides = term.arguments
            visit(condition, facts)
            for side, is_true in zip(sides, (True, False), strict=True):
                visit(side, (*facts, *_facts(condition, is_true)))
            return
        if isinstance(term, Reduce) and any(axis.extent == 0 for axis in term.over):
            return
        for operand in (*term.operands, *(pick.term for pick in picks_of(term))):
            visit(operand, facts)
        if isinstance(term, Read) and (problem := _problem(term, facts, notes)):
            field = "op" if isinstance(term.source, Stage) else term.source.name
            raise WorkloadError(field, f"{problem} ({notes.lines[term]})")

    if 0 not in stage.shape:
        visit(stage.body, ())


def index_extents(formula: Formula) -> Iterator[tuple[str, Size]]:
    """Each input whose elements are indices, with the extent of an axis that they index."""
    for term in walk(*(stage.body for stage in formula.stages)):
        for pick in picks_of(term):
            if _is_input(pick.term):
                yield pick.term.source.name, pick.extent


def _problem(read: Read, facts: Facts, notes: Notes) -> str | None:
    name = read.source.name or "a tensor"
    for number, (index, extent) in enumerate(zip(read.at, read.source.shape, strict=True)):
        size = f"axis {number} of {name} has size {extent}"
        if index.axis in notes.origins and index.axis and index.axis.extent != extent:
            other = f"{index.axis.name} runs over {index.axis.extent}"
            return f"sizes disagree: {size}, but {other}, a size of {notes.origins[index.axis]}"
        if not is_inside(index, extent, facts):
            low, high = interval(index, facts)
            advice = "guard it with `f.where`, or use `f.pad`"
            size += "" if isinstance(extent, int) else ", which may be 0"
            return f"the index {index} can be {low} to {high}, but {size}; {advice}"
    for pick in picks_of(read):
        if _is_input(pick.term) or _is_clipped(pick):
            continue
        if not isinstance(pick.extent, int):
            return f"a computed index may leave {name}, whose size {pick.extent} may be 0"
        return f"a computed index may leave {name}; hold it inside with `f.clip`"
    return None


def _is_input(term: Term) -> bool:
    """Whether a term reads an input. Indices that come from one are checked at each call."""
    return isinstance(term, Read) and not isinstance(term.source, Stage)


def _is_clipped(pick: Picked) -> bool:
    low, high = _limits(pick.term)
    if low is None or high is None:
        return False
    return is_at_most(0, low) and is_at_most(high, pick.extent - 1)


def _limits(term: Term) -> Interval | tuple[Size | None, Size | None]:
    """Bounds on an integer, as far as constants, indices, `minimum` and `maximum` give any."""
    if isinstance(term, Constant):
        return int(term.value), int(term.value)
    if isinstance(term, Position):
        return interval(term.index)
    if isinstance(term, Read) and isinstance(term.source, Stage):
        return _limits(term.source.body)
    if isinstance(term, Apply) and term.function == "remainder":
        divisor = term.arguments[1]
        if isinstance(divisor, Constant) and divisor.value > 0:
            return 0, int(divisor.value) - 1
    if not isinstance(term, Apply) or term.function not in ("minimum", "maximum"):
        return None, None
    lows, highs = zip(*map(_limits, term.arguments), strict=True)
    if term.function == "maximum":
        return _either(lows, is_larger=True), _both(highs, is_larger=True)
    return _both(lows, is_larger=False), _either(highs, is_larger=False)


def _both(bounds: tuple[Size | None, ...], is_larger: bool) -> Size | None:
    """The larger or the smaller of two bounds, if both are known and can be ordered."""
    a, b = bounds
    if a is None or b is None:
        return None
    for low, high in ((a, b), (b, a)):
        if is_at_most(low, high):
            return high if is_larger else low
    return None


def _either(bounds: tuple[Size | None, ...], is_larger: bool) -> Size | None:
    """As `_both`, where each bound holds by itself."""
    known = (bound for bound in (_both(bounds, is_larger), *bounds[::-1]) if bound is not None)
    return next(known, None)


def _facts(condition: Term, is_true: bool) -> Facts:
    if isinstance(condition, Position):
        return (condition.index if is_true else condition.index * -1 - 1,)
    if isinstance(condition, Apply) and condition.function == "invert":
        return _facts(condition.arguments[0], not is_true)
    if isinstance(condition, Apply) and condition.function == ("and" if is_true else "or"):
        return tuple(fact for part in condition.arguments for fact in _facts(part, is_true))
    return ()
