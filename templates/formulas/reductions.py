"""The loops of a formula's reductions, on a CPU and on a GPU."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from tuner.codegen import expressions as e
from tuner.codegen.expressions import Expr, Var
from tuner.core.device import WARP
from tuner.ops.formulas.indices import Axis, Linear
from tuner.ops.formulas.terms import Reduce, Term, reads_of, rewritten, volume
from tuner.templates.cuda.parts import reduce_in_warp
from tuner.templates.formulas.emitter import Emitter
from tuner.templates.formulas.guards import folded, has_guarded_reads
from tuner.templates.formulas.operands import Lanes
from tuner.templates.summation import ADDENDS, PRODUCTS, Blocking, Sum

SHORT_LOOP = 7  # steps, which are unrolled whole
_IN_FLIGHT = 8  # running totals that keep a CPU's adders busy
_COMBINE: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": operator.add,
    "maximum": e.maximum,
    "minimum": e.minimum,
}
_ACROSS_LANES = {"add": e.reduce_sum, "maximum": e.reduce_max, "minimum": e.reduce_min}


def contiguous_axis(reduction: Reduce) -> Axis:
    """The one of its axes along which most of its reads run through memory; else the longest."""
    lasts = [read.at[-1] for read in reads_of(reduction.body) if read.at]

    def merit(axis: Axis) -> tuple[bool, int, float]:
        extent = axis.extent if isinstance(axis.extent, int) else math.inf
        return extent >= 4, sum(index.factor_of(axis) == 1 for index in lasts), extent

    return max(reversed(reduction.over), key=merit)


def inner_axis(reduction: Reduce, name: str) -> Axis:
    return next((axis for axis in reduction.over if axis.name == name), reduction.over[-1])


def _picks_lanes(reduction: Reduce, axis: Axis, lanes: Lanes) -> bool:
    """Whether a short axis moves within groups of a vector, which a fixed shuffle does best."""
    lasts = (read.at[-1] for read in reads_of(reduction.body) if read.at)
    is_grouped = any({axis, lanes.axis} <= index.axes and not index.is_affine for index in lasts)
    return is_grouped and isinstance(axis.extent, int) and 0 < axis.extent < lanes.width


@dataclass(frozen=True)
class CpuReductions:
    """A reduction of vectors stays one. That of a scalar runs vectors along one of its axes.

    `inner` names the axis whose loop is innermost, in a reduction of vectors that has it.
    """

    lanes: int
    unroll: int
    inner: str = ""

    def __call__(self, emitter: Emitter, reductions: Sequence[Reduce]) -> list[Expr]:
        along = contiguous_axis(reductions[0])
        is_short = isinstance(along.extent, int) and along.extent < 4
        if emitter.lanes_of(reductions[0]) or is_short:
            return self._across(emitter, reductions)
        return self._along(emitter, reductions, along)

    def _across(self, emitter: Emitter, reductions: Sequence[Reduce]) -> list[Expr]:
        last, lanes = inner_axis(reductions[0], self.inner), emitter.lanes_of(reductions[0])
        extent = emitter.k.index_of(last.extent)
        steps = extent if isinstance(extent, int) and 0 < extent <= SHORT_LOOP else 0
        copies = min(steps or self.unroll, max(_IN_FLIGHT // len(reductions), 1))
        loops = Loops(emitter, reductions, lanes.width if lanes else 1, copies, PRODUCTS)
        outer = [axis for axis in reductions[0].over if axis is not last]
        fixed: list[dict[Axis, Linear]] = [{}]
        if steps and outer and lanes and _picks_lanes(reductions[0], outer[-1], lanes):
            axis = outer.pop()
            fixed = [{axis: Linear((), step)} for step in range(volume([axis]))]
        inner = [axis for axis in reductions[0].over if axis not in outer]
        for bodies in loops.outer(outer, inner):
            # The steps of a short loop share what they read, as those of a sliding window can.
            for values, step in itertools.product(fixed, range(steps)):
                own = [rewritten(body, values) for body in bodies]
                loops.add(step % copies, own, last, Linear((), step))
            trips = () if steps else loops.sum.range(extent, unroll=self.unroll, name=last.name)
            for trip, index in enumerate(trips):
                with emitter.scope():
                    loops.add(trip % copies, bodies, last, emitter.variable(last, index))
        return loops.results()

    def _along(self, emitter: Emitter, reductions: Sequence[Reduce], along: Axis) -> list[Expr]:
        extent, width = emitter.k.index_of(along.extent), self.lanes
        while isinstance(extent, int) and width // 2 >= extent:
            width //= 2
        copies = min(self.unroll, max(_IN_FLIGHT // len(reductions), 1))
        loops = Loops(emitter, reductions, width, copies, ADDENDS, spread=width * copies)
        for bodies in loops.outer([a for a in reductions[0].over if a is not along], [along]):
            for start, length in loops.sum.tiles(extent, width * copies):
                with emitter.scope():
                    first = emitter.variable(along, start, width if isinstance(extent, int) else 1)
                    for copy, (index, lanes) in enumerate(emitter.vectors(first, length, width)):
                        loops.add(copy, bodies, along, index, lanes)
        across_lanes = _ACROSS_LANES[reductions[0].function]
        return [emitter.k.let(across_lanes(total), "total") for total in loops.results()]


@dataclass(frozen=True)
class GpuReductions:
    """Emits the loops of reductions on a GPU.

    With a `team` of 32, a warp shares each reduction, and its first thread gets the result.
    """

    unroll: int
    team: int = 1

    def __call__(self, emitter: Emitter, reductions: Sequence[Reduce]) -> list[Expr]:
        k, over = emitter.k, reductions[0].over
        last = contiguous_axis(reductions[0]) if self.team > 1 else over[-1]
        loops = Loops(emitter, reductions, 1, 1, ADDENDS if self.team > 1 else PRODUCTS, self.team)
        bounds = k.thread % WARP if self.team > 1 else 0, k.index_of(last.extent)
        for bodies in loops.outer([axis for axis in over if axis is not last], [last]):
            for step in loops.sum.range(*bounds, step=self.team, unroll=self.unroll):
                with emitter.scope():
                    loops.add(0, bodies, last, emitter.variable(last, step))
        combine = _COMBINE[reductions[0].function]
        return [reduce_in_warp(k, total, self.team, combine) for total in loops.results()]


class Loops:
    """Running totals for some reductions, in so many copies, and their outer loops.

    `spread` is the number of lanes, copies or threads among which each one's terms are divided.
    """

    def __init__(
        self,
        emitter: Emitter,
        reductions: Sequence[Reduce],
        width: int,
        copies: int,
        blocking: Blocking,
        spread: int = 1,
    ) -> None:
        k, first = emitter.k, reductions[0]
        self._emitter, self._function, self._spread = emitter, first.function, spread
        self._bodies = [reduction.body for reduction in reductions]
        self._blocking, self._has_guards = blocking, any(map(has_guarded_reads, self._bodies))
        start = e.constant(first.identity, width, first.dtype)
        self._totals = [[k.variable(start, "total") for _ in reductions] for _ in range(copies)]
        terms = self._terms(first.over) if first.function == "add" and first.dtype.is_float else 0
        totals: list[Var] = [total for copy in self._totals for total in copy]
        self.sum = Sum(k, totals, terms, blocking)

    def outer(
        self, axes: Sequence[Axis], inner: Sequence[Axis], also: Sequence[Term] = ()
    ) -> Iterator[list[Term]]:
        """Loop over `axes`, and yield the reductions' bodies there, and then the terms `also`."""
        return self._nest([*self._bodies, *also], axes, inner)

    def add(
        self,
        copy: int,
        bodies: Sequence[Term],
        axis: Axis,
        index: Linear,
        lanes: Lanes | None = None,
    ) -> None:
        terms = [rewritten(body, {axis: index}) for body in bodies]
        terms = [*map(folded, terms)] if self._has_guards else terms
        self._emitter.reduce(terms)
        for total, term in zip(self._totals[copy], terms, strict=True):
            self._emitter.accumulate(total, self._function, term, lanes)

    def results(self) -> list[Expr]:
        self.sum.finish()
        combine, let = _COMBINE[self._function], self._emitter.k.let
        return [let(reduce(combine, each), "total") for each in zip(*self._totals, strict=True)]

    def _nest(
        self, bodies: list[Term], axes: Sequence[Axis], inner: Sequence[Axis]
    ) -> Iterator[list[Term]]:
        if not axes:
            yield bodies
            return
        (axis, *later), emitter = axes, self._emitter
        extent = emitter.k.index_of(axis.extent)
        terms = self._terms([*later, *inner])
        for step in self.sum.range(extent, name=axis.name, terms_a_trip=terms):
            with emitter.scope():
                index = emitter.variable(axis, step)
                own = [rewritten(body, {axis: index}) for body in bodies]
                emitter.hoist(own)
                yield from self._nest(own, later, inner)

    def _terms(self, axes: Sequence[Axis]) -> int:
        """Return how many terms each total gets from these loops.

        A run-time extent counts as long.
        """
        long = self._spread * (self._blocking.plain + 1)
        extents = (axis.extent if isinstance(axis.extent, int) else long for axis in axes)
        return max(math.prod(extents) // self._spread, 1)
