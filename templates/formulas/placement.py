"""Where a formula's stages are computed: inside their readers, for each tile, or whole.

inline   its expression takes the place of each read of it
tile     each task of its readers computes the part that it needs, in its own scratch
stored   a parallel loop of its own fills all of it first
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from tuner.ops.formulas.indices import Axis, Linear
from tuner.ops.formulas.terms import (
    INSIDE,
    Apply,
    Constant,
    Formula,
    Read,
    Reduce,
    Source,
    Stage,
    Term,
    holds,
    picks_of,
    reads_of,
    reductions_of,
    rewritten,
    with_sources,
)
from tuner.templates.formulas.guards import discardable, has_guarded_reads
from tuner.templates.sizes import count


@dataclass(frozen=True)
class Group:
    """Stages that share one parallel loop over their first `depth` axes. The last one is stored."""

    stages: tuple[Stage, ...]
    depth: int


def inlined(formula: Formula, names: Collection[str]) -> Formula:
    """The formula without the stages of these names, which must hold no reduction."""
    done: dict[Source, Stage] = {}

    def change(term: Term) -> Term:
        if not isinstance(term, Read) or term.source not in done:
            return term
        stage = done[term.source]
        if stage.name not in names:
            return Read(term.dtype, stage, term.at, term.straying)
        body = _straying(stage.body, {stage.axes[place] for place in term.straying})
        return rewritten(body, dict(zip(stage.axes, term.at, strict=True)))

    for stage in formula.stages:
        done[stage] = replace(stage, body=rewritten(stage.body, change=change))
    stages = tuple(stage for stage in done.values() if stage.name not in names)
    return Formula(formula.inputs, stages, tuple(done[output] for output in formula.outputs))


def may_inline(formula: Formula, stage: Stage) -> bool:
    """An index from data must be evaluated as it was checked, so what it indexes is kept."""
    reads = (read for other in formula.stages for read in reads_of(other.body))
    is_gathered = any(read.source is stage and not _is_plain(read) for read in reads)
    return not (stage in formula.outputs or reductions_of(stage.body) or is_gathered)


def splittable_sum(stage: Stage) -> Reduce | None:
    """Return a stage's only reduction, if it has a known length and needs no `where` around it."""
    found = reductions_of(stage.body)
    if len(found) != 1 or not isinstance(found[0].over[0].extent, int):
        return None
    return None if found[0] in discardable(stage.body) and has_guarded_reads(found[0]) else found[0]


def with_split_sums(formula: Formula, parts: Mapping[str, int]) -> Formula:
    """Give each named stage's reduction to a stage before it, in so many parts, for threads."""
    done: dict[Source, Stage] = {}
    stages = []
    for given in formula.stages:
        stage = replace(given, body=with_sources(given.body, done))
        if parts.get(stage.name, 1) > 1 and (whole := splittable_sum(stage)):
            partial, stage = _split(stage, whole, parts[stage.name])
            stages.append(partial)
        done[given] = stage
        stages.append(stage)
    return Formula(formula.inputs, tuple(stages), tuple(done[output] for output in formula.outputs))


def grouped(formula: Formula, for_each_tile: Collection[str]) -> list[Group] | None:
    """Group each stage that is computed `for_each_tile` with its readers.

    Return None if one of them has no leading axis that all its readers simply pass on.
    """
    groups: dict[Stage, Group] = {}  # by their last stage
    roots: dict[Stage, Stage] = {}
    for stage in reversed(formula.stages):
        if stage.name not in for_each_tile:
            groups[stage], roots[stage] = Group((stage,), len(stage.axes)), stage
            continue
        reads = [(s, r) for s in roots for r in reads_of(s.body) if r.source is stage]
        depth = min((_shared_depth(stage, *pair) for pair in reads), default=0)
        if depth == 0 or len({roots[reader] for reader, _ in reads}) > 1:
            return None
        root = roots[stage] = roots[reads[0][0]]
        groups[root] = Group((stage, *groups[root].stages), min(depth, groups[root].depth))
    return [*groups.values()][::-1]


def _shared_depth(stage: Stage, reader: Stage, read: Read) -> int:
    for depth, (own, axis, index) in enumerate(zip(stage.axes, reader.axes, read.at, strict=False)):
        if index.axis is not axis or own.extent != axis.extent:
            return depth
    return min(len(stage.axes), len(reader.axes))


def _split(stage: Stage, whole: Reduce, parts: int) -> tuple[Stage, Stage]:
    """The partial results keep the stage's name, and so its knobs."""
    first, *others = whole.over
    assert isinstance(first.extent, int)
    length = count(first.extent, parts)
    part, step = Axis("part", parts), Axis(first.name, length)
    index = part.index * length + step.index
    body = whole.body
    if first.extent % parts:
        sides = _straying(body, {first}), Constant(whole.dtype, whole.identity)
        is_inside = holds(Linear((), first.extent - 1) - first.index)
        body = Apply(whole.dtype, "where", (is_inside, *sides))
    sums = Reduce(whole.dtype, whole.function, (step, *others), rewritten(body, {first: index}))
    partial = Stage(stage.name, (parts, *stage.shape), whole.dtype, (part, *stage.axes), sums)
    each = Axis("part", parts)
    read = Read(whole.dtype, partial, _indices([each, *stage.axes]), INSIDE)
    total = Reduce(whole.dtype, whole.function, (each,), read)
    joined = rewritten(stage.body, change=lambda term: total if term is whole else term)
    return partial, replace(stage, name=f"{stage.name} from its parts", body=joined)


def _indices(axes: Sequence[Axis]) -> tuple[Linear, ...]:
    return tuple(axis.index for axis in axes)


def _straying(body: Term, axes: Collection[Axis]) -> Term:
    """The body, for where these axes may be given values outside their extents."""

    def change(term: Term) -> Term:
        if not isinstance(term, Read):
            return term
        places = {n for n, index in enumerate(term.at) if not index.axes.isdisjoint(axes)}
        return Read(term.dtype, term.source, term.at, term.straying | places)

    return rewritten(body, change=change) if axes else body


def _is_plain(read: Read) -> bool:
    return next(picks_of(read), None) is None
