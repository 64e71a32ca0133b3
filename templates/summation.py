"""Sums of many terms whose rounding error does not grow with their length.

Added one by one, terms of one sign are all rounded the same way: after a million of them, a float32
total is off by about 1%. So a long sum is added in short runs. After each, the running total moves
to a second variable, and what that addition rounded off starts the next run (Kahan's method).
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tuner.codegen.builder import Builder
from tuner.codegen.expressions import Index, Var, absolute, constant, minimum, select
from tuner.templates.sizes import count


class Blocking(NamedTuple):
    """Up to `plain` terms are added one by one, and more than that in runs of `run`."""

    plain: int
    run: int

    def is_long(self, terms: Index) -> bool:
        return not isinstance(terms, int) or terms > self.plain


# Pools and softmax often add equal values, and have time to spare while they wait for memory.
ADDENDS = Blocking(plain=512, run=128)
# Products mostly cancel, and their kernels have no register or cycle to spare.
PRODUCTS = Blocking(plain=3 * 3 * 512, run=512)


class Sum:
    """The running `totals` for sums of `terms` terms. Loop with `range`, and then `finish`.

    For a short sum this writes the builder's plain loops, and nothing else. So it does where the
    terms are divided among lanes or threads, and each total's `share` of them is one run at most.
    """

    def __init__(
        self,
        k: Builder,
        totals: Iterable[Var],
        terms: Index,
        blocking: Blocking,
        share: float = math.inf,
    ) -> None:
        self._k, self._run, self._carries_written = k, blocking.run, 0
        self._carried: dict[Var, Var] = {}
        for total in totals if blocking.is_long(terms) and share > blocking.run else ():
            self._carried[total] = k.variable(total, "carried")
            k.assign(total, constant(0, total.type.lanes))

    def range(
        self,
        *bounds: Index,
        step: int = 1,
        unroll: int = 1,
        name: str = "i",
        terms_a_trip: int = 1,
        most_trips: int | None = None,
    ) -> Iterator[Index]:
        """As `Builder.range`. `most_trips` helps where the bounds are known only at run time."""
        k, (start, stop) = self._k, bounds if len(bounds) == 2 else (0, *bounds)
        if isinstance(start, int) and isinstance(stop, int):
            most_trips = count(stop - start, step)
        fits_a_run = most_trips is not None and most_trips * terms_a_trip <= self._run
        if not self._carried or fits_a_run:
            yield from k.range(start, stop, step=step, unroll=unroll, name=name)
        elif terms_a_trip > self._run:
            for index in k.range(start, stop, step=step, unroll=unroll, name=name):
                before = self._carries_written
                yield index
                if self._carries_written == before:  # no inner loop was long enough to carry
                    self._carry()
        else:
            length = max(self._run // terms_a_trip // unroll, 1) * unroll * step
            stop = k.let(stop, "stop")
            for first in k.range(start, stop, step=length, name="run"):
                last = minimum(first + length, stop)
                yield from k.range(first, last, step=step, unroll=unroll, name=name)
                self._carry()

    def tiles(self, extent: Index, size: int) -> Iterator[tuple[Index, int]]:
        """As `Builder.tiles`, where each tile adds one term to each total."""
        if not self._carried:
            yield from self._k.tiles(extent, size)
            return
        length = self._run * size
        for first in self._k.range(extent, step=length, name="run"):
            yield from self._k.tiles(extent, size, within=(first, length))
            self._carry()

    def finish(self) -> None:
        """Leave the whole sums in the totals."""
        for total, carried in self._carried.items():
            self._k.assign(total, total + carried)

    def _carry(self) -> None:
        k = self._k
        self._carries_written += 1
        for total, carried in self._carried.items():
            both = k.let(carried + total, "both")
            # After an infinity the difference would be NaN.
            k.assign(total, select(absolute(both) < math.inf, (carried - both) + total, 0.0))
            k.assign(carried, both)
