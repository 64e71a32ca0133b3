"""Gives a formula the axes that suit vectors: as few as it can have, so that they are long.

Axes of one element are dropped. Two neighbours merge where they only ever index neighbouring axes
of tensors, whole and in order; those tensors are then viewed with one axis for the two. An output's
axis is cut in two where it is divided into groups that vectors would straddle.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

from tuner.core.dims import Size
from tuner.ops.formulas.indices import Atom, Axis, Linear, Quotient, Remainder
from tuner.ops.formulas.terms import (
    Formula,
    Read,
    Reduce,
    Source,
    Stage,
    Term,
    reads_of,
    rewritten,
    walk,
)

_WIDEST = 16  # lanes
_Seam = Axis | tuple[Source, int]
"""Where an axis meets the next: one of a loop nest, or one of an input, by its number."""


def reshaped(formula: Formula) -> Formula:
    formula = _folded(formula, lambda seam, extent: extent == 1)
    open_seams = _open_seams(formula)
    formula = _folded(formula, lambda seam, extent: seam in open_seams)
    read = {read.source for stage in formula.stages for read in reads_of(stage.body)}
    cut = {stage: stage if stage in read else _in_groups(stage) for stage in formula.stages}
    return Formula(formula.inputs, tuple(cut.values()), tuple(cut[s] for s in formula.outputs))


def _in_groups(stage: Stage) -> Stage:
    if not stage.axes or not isinstance(extent := stage.shape[-1], int):
        return stage
    *others, last = stage.axes
    atoms = (atom for term in walk(stage.body) for i in term.indices for atom, _ in i.terms)
    for size in (a.divisor for a in atoms if isinstance(a, Quotient) and a.dividend.axis is last):
        if extent % size == 0 and size > _WIDEST // 2 and size % _WIDEST:
            group, own = Axis(f"{last.name}_group", extent // size), Axis(last.name, size)
            body = rewritten(stage.body, {last: group.index * size + own.index})
            body = rewritten(body, change=partial(_without_carry, own, size))
            shape = *stage.shape[:-1], extent // size, size
            return replace(stage, shape=shape, axes=(*others, group, own), body=body)
    return stage


def _without_carry(axis: Axis, size: int, term: Term) -> Term:
    """Simplify `axis // size` to 0 and `axis % size` to the axis, for an axis of this size."""
    simpler: dict[Atom, Linear] = {
        Quotient(axis.index, size): Linear(),
        Remainder(axis.index, size): axis.index,
    }

    def plain(index: Linear) -> Linear:
        parts = (simpler.get(atom, Linear(((atom, 1),))) * factor for atom, factor in index.terms)
        return sum(parts, Linear((), index.constant))

    if isinstance(term, Read):
        return Read(term.dtype, term.source, tuple(map(plain, term.at)), term.straying)
    return term


def _open_seams(formula: Formula) -> set[_Seam]:
    terms = walk(*(stage.body for stage in formula.stages))
    nests = [s.axes for s in formula.stages] + [t.over for t in terms if isinstance(t, Reduce)]
    following = {axis: later for nest in nests for axis, later in pairwise(nest)}
    preceding = {later: axis for axis, later in following.items()}
    seams: set[_Seam] = {*following}
    seams |= {(source, n) for source in formula.inputs for n in range(len(source.shape) - 1)}
    links: list[tuple[_Seam, _Seam]] = []  # which merge both, or neither
    for term in terms:
        whole: list[Axis | None] = [None] * len(term.indices)
        if isinstance(term, Read):
            places = zip(term.at, term.source.shape, strict=True)
            whole = [i.axis if i.axis and i.axis.extent == n else None for i, n in places]
        for place, (index, axis) in enumerate(zip(term.indices, whole, strict=True)):
            before, after = [None, *whole][place], [*whole, None][place + 1]
            is_joined = axis is not None and after is not None and following.get(axis) is after
            seams -= {
                preceding.get(a) for a in index.axes if not axis or preceding.get(a) != before
            }
            if not is_joined:
                seams -= index.axes
            if isinstance(term, Read):
                if is_joined and axis:
                    links.append((axis, _seam(term.source, place)))
                else:
                    seams.discard(_seam(term.source, place))
    while closed := [pair for pair in links if (pair[0] in seams) != (pair[1] in seams)]:
        seams.difference_update(*closed)
    return seams


def _seam(source: Source, place: int) -> _Seam:
    return source.axes[place] if isinstance(source, Stage) else (source, place)


def _folded(formula: Formula, folds: Callable[[_Seam, Size], bool]) -> Formula:
    """Merge each axis that `folds` accepts into the next one."""
    values: dict[Axis, Linear] = {}
    nests: dict[tuple[Axis, ...], tuple[Axis, ...]] = {}
    sources: dict[Source, Source] = {}

    def kept(seams: Sequence[_Seam], extents: Sequence[Any]) -> dict[int, Size]:
        places = [n for n, seam in enumerate(seams) if not folds(seam, extents[n])]
        return {n: math.prod(extents[last + 1 : n + 1]) for last, n in pairwise([-1, *places])}

    def kept_of(source: Source) -> dict[int, Size]:
        return kept([_seam(source, n) for n in range(len(source.shape))], source.shape)

    def change(term: Term) -> Term:
        if isinstance(term, Read):
            places = [*kept_of(term.source)]
            straying = frozenset(n for n, place in enumerate(places) if place in term.straying)
            at = tuple(term.at[place] for place in places)
            return Read(term.dtype, sources[term.source], at, straying)
        if isinstance(term, Reduce):
            over = nests[term.over]
            return Reduce(term.dtype, term.function, over, term.body) if over else term.body
        return term

    for source in formula.inputs:
        sources[source] = replace(source, shape=tuple(kept_of(source).values()))
    stages: dict[Stage, Stage] = {}
    for stage in formula.stages:
        for nest in (stage.axes, *(t.over for t in walk(stage.body) if isinstance(t, Reduce))):
            if nest not in nests:
                extents = kept(nest, [axis.extent for axis in nest])
                merged = {nest[n]: Axis(nest[n].name, extent) for n, extent in extents.items()}
                values |= {
                    axis: merged[axis].index if axis in merged else Linear() for axis in nest
                }
                nests[nest] = tuple(merged.values())
        axes, body = nests[stage.axes], rewritten(stage.body, values, change)
        shape = tuple(axis.extent for axis in axes)
        sources[stage] = stages[stage] = replace(stage, shape=shape, axes=axes, body=body)
    inputs, outputs = map(sources.__getitem__, formula.inputs), map(stages.get, formula.outputs)
    return Formula(tuple(inputs), tuple(stages.values()), tuple(filter(None, outputs)))
