"""What every pooling template shares: the windows of an axis, and the reduction."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from tuner.codegen.builder import Builder
from tuner.codegen.expressions import Expr, Index, Var, ceil_div, constant, maximum, to_float
from tuner.ops.adaptive_pool import AdaptiveMaxPool, AdaptivePool, longest_window
from tuner.templates.sizes import count
from tuner.templates.summation import ADDENDS, Sum
from tuner.templates.template import Template


class Axis(NamedTuple):
    """`size` steps of `unit` elements each, pooled into `windows`."""

    size: int
    windows: int
    unit: int = 1

    @property
    def extent(self) -> int:
        return self.size * self.unit

    @property
    def lengths(self) -> range:
        """The lengths that a window may have, in elements."""
        shortest, longest = count(self.size, self.windows), longest_window(self.size, self.windows)
        return range(shortest * self.unit, longest * self.unit + 1, self.unit)

    def window(self, k: Builder, number: Index) -> tuple[Index, Index]:
        """A window's first element and its length, which is a constant if all have the same."""
        if self.size % self.windows == 0:
            return k.let(number * self.lengths[0], "first"), self.lengths[0]
        start = k.let(number * self.size // self.windows * self.unit, "first")
        if len(self.lengths) == 1:
            return start, self.lengths[0]
        stop = ceil_div((number + 1) * self.size, self.windows) * self.unit
        return start, k.let(stop - start, "length")


class PoolTemplate(Template[AdaptivePool]):
    """Sees every pool as three-dimensional: depth, height and width."""

    ops = ("adaptive_avg_pool", "adaptive_max_pool")
    any_size = True

    def axes(self, merge: bool = False) -> list[Axis]:
        """Return the three spatial axes, padded with axes of one element.

        With `merge`, innermost axes that are pooled whole join the one before them.
        """
        axes = list(map(Axis, self.op.in_size, self.op.output_size))
        while merge and len(axes) > 1 and axes[-1].windows == 1:
            whole = axes.pop()
            axes[-1] = axes[-1]._replace(unit=whole.extent)
        return [Axis(1, 1)] * (3 - len(axes)) + axes

    @property
    def is_max(self) -> bool:
        return isinstance(self.op, AdaptiveMaxPool)

    def neutral(self, lanes: int = 1) -> Expr:
        return constant(-math.inf if self.is_max else 0, lanes)

    def combine(self, total: Expr, value: Expr) -> Expr:
        return maximum(total, value) if self.is_max else total + value

    def summing(self, k: Builder, totals: Iterable[Var], share: int) -> Sum:
        """Return the `Sum` for the loops over a window. A maximum is exact, and needs no blocks."""
        return Sum(k, [] if self.is_max else totals, self.op.terms(), ADDENDS, share)

    def finish(self, k: Builder, total: Expr, elements: Index) -> Expr:
        if self.is_max:
            return total
        return total * (1 / elements if isinstance(elements, int) else 1.0 / to_float(elements))
