"""Takes the tests of indices out of the tiles that lie well inside a padded tensor."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tuner.core.dtypes import BOOL
from tuner.ops.formulas.indices import Axis, Linear, interval
from tuner.ops.formulas.terms import INSIDE, Apply, Constant, Position, Read, Term, rewritten, walk


def has_guarded_reads(term: Term) -> bool:
    return any(isinstance(part, Read) and part.may_stray for part in walk(term))


def discardable(body: Term) -> set[Term]:
    """The terms on either side of a `where`."""
    choices = (term for term in walk(body) if isinstance(term, Apply) and term.function == "where")
    return set(walk(*(side for choice in choices for side in choice.arguments[1:])))


def interior(terms: Iterable[Term], bound: Mapping[Axis, Any]) -> tuple[set[Term], list[Linear]]:
    """The tests of where a tile lies, and indices that are all at least 0 where they all hold."""
    tests, least = set[Term](), dict[Any, Linear]()
    for term in walk(*terms):
        if not (isinstance(term, Position) and term.dtype == BOOL and term.index.is_affine):
            continue
        index = term.index
        outer = tuple(pair for pair in index.terms if pair[0] in bound)
        inner = Linear(tuple(pair for pair in index.terms if pair not in outer), index.constant)
        low = interval(inner).low
        if outer or not isinstance(low, int):
            tests.add(term)
            key = outer, None if isinstance(low, int) else low
            if key not in least or (isinstance(low, int) and low < least[key].constant):  # type: ignore[operator]
                least[key] = Linear(outer, low)
    return tests, [*least.values()]


def folded(root: Term, true: Collection[Term] = ()) -> Term:
    """Return a term with its known conditions folded away, given that these tests are `true`."""

    def fold(term: Term) -> Term:
        if term in true:
            return Constant(BOOL, True)
        if isinstance(term, Position) and term.dtype == BOOL and term.index.is_affine:
            low, high = interval(term.index)
            if isinstance(low, int) and isinstance(high, int) and (low >= 0 or high < 0):
                return Constant(BOOL, low >= 0)
        if not isinstance(term, Apply):
            return term
        first, *others = term.arguments
        if term.function == "where" and isinstance(first, Constant):
            return others[0 if first.value else 1]
        if term.function == "and" and term.dtype == BOOL:
            for known, other in (term.arguments, term.arguments[::-1]):
                if isinstance(known, Constant):
                    return other if known.value else known
        return term

    return rewritten(root, change=fold)


def settled(body: Term, true: Collection[Term] = ()) -> Term:
    """As `folded`, for a stage's whole body. A read that no choice then discards needs no guard."""
    body = folded(body, true)
    guarded = discardable(body)

    def unguard(term: Term) -> Term:
        if isinstance(term, Read) and term not in guarded:
            return Read(term.dtype, term.source, term.at, INSIDE)
        return term

    return rewritten(body, change=unguard)
