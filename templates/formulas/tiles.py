"""The register tile of one stage on a CPU, and an estimate of what it costs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tuner.core.dtypes import BOOL, FLOAT32
from tuner.core.fields import known
from tuner.ops.formulas.indices import Axis, Quotient, Remainder
from tuner.ops.formulas.terms import (
    Apply,
    Constant,
    Read,
    Reduce,
    Stage,
    Term,
    reads_of,
    reductions_of,
    volume,
)
from tuner.templates.formulas.reductions import SHORT_LOOP, contiguous_axis, inner_axis
from tuner.templates.sizes import count

_LATENCY = 4  # cycles from one addition to a total until the next
# For a vector. Other functions take half a cycle.
_CYCLES = {"divide": 6, "quotient": 6, "sqrt": 8, "exp": 8, "flushed_exp": 7, "log": 12, "log2": 12}
_CYCLES |= {"sigmoid": 13, "silu": 13, "tanh": 20, "erf": 25, "gelu": 10}
_PACKING_CYCLES, _FOLDING_CYCLES = 6, 5  # to copy a vector to a panel, and to add up its lanes
_WAYS, _WAY_BYTES, _CONFLICT_COST = 8, 4096, 4  # of L1, and what a load then costs in proportion
_MOST_PANEL_VALUES = 1 << 19


class Cost(NamedTuple):
    cycles: float  # for the whole stage
    registers: int


@dataclass(frozen=True)
class Tile:
    """`rows` cells down one axis, by `columns` across another.

    The cells are vectors of `lanes` across, or with one lane scalars, whose reductions then run
    vectors along their own axes.
    """

    stage: Stage
    row_axis: Axis | None
    rows: int
    column_axis: Axis | None
    columns: int
    lanes: int
    packs: bool
    inner: str = ""  # the axis of a reduction whose loop is innermost

    def size(self, axis: Axis) -> int:
        """Return the tile's extent along one of the stage's axes."""
        if axis is self.column_axis:
            return self.columns * self.lanes
        return self.rows if axis is self.row_axis else 1

    @cached_property
    def packed_read(self) -> Read | None:
        """The operand that is copied into panels: a vector that every row of the tile shares."""
        if not self.packs or self.lanes == 1:
            return None
        reads = (read for whole in reductions_of(self.stage.body) for read in reads_of(whole.body))
        return next(filter(self._is_packable, reads), None)

    def summed_axes(self, read: Read) -> list[Axis]:
        """Return a read's axes that reductions run over, outermost first."""
        return sorted(read.axes - set(self.stage.axes), key=lambda axis: axis.serial)

    def cost(self, device_lanes: int) -> Cost:
        """A rough model of one core: each loop is bound by its loads, its arithmetic or latency."""
        stage, reductions = self.stage, reductions_of(self.stage.body)
        tiles = math.prod(count(max(volume([axis]), 1), self.size(axis)) for axis in stage.axes)
        is_scattered = self._vector_axis not in (None, *stage.axes[-1:])
        stores = self.rows * self.columns * (self.lanes if is_scattered else 1)
        cycles = self._cycles(stage.body, self._vector_axis, self.lanes) + stores
        cycles += sum(self._reduction_cycles(whole, device_lanes) for whole in reductions)
        if (read := self.packed_read) and self.row_axis and not read.source.is_constant:
            uses = max(count(volume([self.row_axis]), self.rows), 1)
            cycles += volume(self.summed_axes(read)) * self.columns * _PACKING_CYCLES / uses
        totals = max(map(self._copies, reductions), default=0)
        is_sliding = any(self._share(r, w) < 1 for w in reductions for r in reads_of(w.body))
        held = SHORT_LOOP if is_sliding else min(self.rows, self.columns)
        return Cost(tiles * cycles, totals + held + 1)

    @property
    def _vector_axis(self) -> Axis | None:
        return self.column_axis if self.lanes > 1 else None

    def _reduction_cycles(self, whole: Reduce, device_lanes: int) -> float:
        trips = volume({*whole.over, *whole.axes} - set(self.stage.axes))
        if self._vector_axis in whole.axes:
            trip = self._cycles(whole.body, self._vector_axis, self.lanes, whole)
            return trips * max(trip, _LATENCY / 2)
        along = contiguous_axis(whole)
        length, trip = max(volume([along]), 1), self._cycles(whole.body, along, device_lanes, whole)
        vectors = trips / length * count(length, device_lanes)
        return vectors * max(trip, _LATENCY / 2) + _FOLDING_CYCLES * self._copies(whole)

    def _is_packable(self, read: Read) -> bool:
        is_plain = all(index.is_affine for index in read.at) and not read.may_stray
        is_shared = self.column_axis in read.axes and self.row_axis not in read.axes
        is_known = all(
            isinstance(n, int) for n in (*read.source.shape, *(a.extent for a in read.axes))
        )
        if not (is_plain and is_shared and is_known and read.source.dtype == FLOAT32):
            return False
        summed = self.summed_axes(read)
        is_small = 0 < volume(summed) * self.columns * self.lanes <= _MOST_PANEL_VALUES
        is_compact = volume(read.axes) <= math.prod(known(read.source.shape))
        return bool(self.row_axis and summed and is_small and is_compact)

    def _copies(self, term: Term) -> int:
        rows = self.rows if self.row_axis in term.axes else 1
        return rows * (self.columns if self.column_axis in term.axes else 1)

    def _share(self, read: Read, within: Reduce | None) -> float:
        """Return the fraction of a read's loads that are distinct.

        A sliding window's rows overlap.
        """
        if not within or not self.row_axis or self._vector_axis not in within.axes:
            return 1
        inner = inner_axis(within, self.inner)
        steps, users = volume([inner]), [i for i in read.at if i.axes & {inner, self.row_axis}]
        if len(users) != 1 or not isinstance(inner.extent, int) or not 0 < steps <= SHORT_LOOP:
            return 1
        down, along = (users[0].factor_of(axis) for axis in (self.row_axis, inner))
        places = {down * row + along * step for row in range(self.rows) for step in range(steps)}
        return len(places) / (self.rows * steps) if down and along else 1

    def _overfills_a_set(self, read: Read) -> bool:
        """Whether its rows lie so far apart that they evict each other from L1."""
        if self.rows <= _WAYS or not self.row_axis or read is self.packed_read:
            return False
        stride = 0
        for index, extent in zip(read.at, known(read.source.shape), strict=True):
            stride = stride * extent + index.factor_of(self.row_axis)
        sets = _WAY_BYTES // math.gcd(stride * read.source.dtype.itemsize, _WAY_BYTES)
        return bool(stride) and self.rows > _WAYS * sets

    def _cycles(
        self, body: Term, axis: Axis | None, lanes: int, within: Reduce | None = None
    ) -> float:
        """Estimate the cycles of one trip of the loop that computes a body.

        Loop invariants are free.
        """
        loads = arithmetic = 0.0
        for term in _own_terms(body):
            if within and term.axes.isdisjoint(within.over):
                continue
            if isinstance(term, Read):
                each = 0.5 if term is self.packed_read else _load_cycles(term, axis, lanes)
                each *= _CONFLICT_COST if within and self._overfills_a_set(term) else 1
                loads += self._copies(term) * self._share(term, within) * each
            elif not (isinstance(term, Constant) or _is_guard(term)):
                function = term.function if isinstance(term, Apply) else ""
                arithmetic += self._copies(term) * _CYCLES.get(function, 0.5)
        if within and not (isinstance(body, Apply) and body.function == "multiply"):
            arithmetic += self._copies(within) / 2
        # They overlap, but never perfectly.
        return max(loads, arithmetic) + 0.3 * min(loads, arithmetic) + 0.5


def _own_terms(body: Term) -> Iterator[Term]:
    """Yield a body's terms that lie outside any reduction within it."""
    inner = {term for whole in reductions_of(body) for term in (*whole.parts, whole)}
    return (term for term in (*body.parts, body) if term not in inner)


def _is_guard(term: Term) -> bool:
    """Tests of indices, and the choices that they make, cost nothing inside the border."""
    is_choice = isinstance(term, Apply) and term.function == "where"
    test = term.operands[0] if is_choice else term
    return test.dtype == BOOL and not reads_of(test)


def _load_cycles(read: Read, axis: Axis | None, lanes: int) -> float:
    guard = 0.5 if read.may_stray else 0.0
    if axis is None or axis not in read.axes:
        return 0.5 + guard
    *leading, last = read.at
    if any(axis in index.axes for index in leading):
        return lanes * (1 + guard)
    if last.is_affine:
        stride = abs(last.factor_of(axis))
        return guard + (0.75 if stride == 1 else min(1.5 * stride, lanes))
    divisors = [a.divisor for a, _ in last.terms if isinstance(a, Quotient | Remainder)]
    if divisors and all(divisor % lanes == 0 for divisor in divisors):
        return 0.75 + guard
    return (
        2 + guard if divisors and all(lanes % divisor == 0 for divisor in divisors) else 2 * lanes
    )
