"""Evaluates a formula with NumPy, in float64, and bounds the error of doing so in float32.

Each loop variable is an array along a dimension of its own, and terms broadcast. Loops are cut
into pieces, so that no temporary array has more than `_MOST_ELEMENTS`.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tuner.core.dtypes import DTYPES, DType
from tuner.core.fields import known
from tuner.core.op import EPSILON, Array
from tuner.ops.formulas.indices import Axis, Linear, Picked, Quotient, Remainder
from tuner.ops.formulas.rounding import Estimate, estimate_of
from tuner.ops.formulas.terms import Apply, Constant, Formula, Position, Read, Reduce, Source, Term

_ANY_NUMBER = float(np.finfo(np.float32).max)  # as a tolerance
_MOST_ELEMENTS = 1 << 20
_LONGEST_PLAIN_SUM = 4608  # terms; kernels add more than that in runs
_COMBINE: dict[str, np.ufunc] = {"add": np.add, "maximum": np.maximum, "minimum": np.minimum}

Ranges = Mapping[Axis, range]


class Result(NamedTuple):
    values: Array
    errors: Array

    @property
    def tolerance(self) -> Array:
        return np.asarray(np.where(np.isnan(self.errors), _ANY_NUMBER, 2 * self.errors))


def evaluate(formula: Formula, inputs: Sequence[Array | Estimate]) -> list[Result]:
    """An input that is an `Estimate` has an error of its own."""
    tensors = {}
    for source, given in zip(formula.inputs, inputs, strict=True):
        array, error = given if isinstance(given, Estimate) else (given, np.zeros(()))
        tensors[source] = Estimate(np.asarray(array, _wide(source.dtype)), error)
    with np.errstate(all="ignore"):
        for stage in formula.stages:
            shape = known(stage.shape)
            values, errors = np.empty(shape, _wide(stage.dtype)), np.empty(shape)
            for piece in _pieces(stage.axes, lambda ranges: math.prod(map(len, ranges.values()))):
                place = tuple(slice(piece[axis].start, piece[axis].stop) for axis in stage.axes)
                values[place], errors[place] = _Scope(tensors, piece).value(stage.body)
            tensors[stage] = Estimate(values, errors)
    return [Result(*tensors[stage]) for stage in formula.outputs]


def _wide(dtype: DType) -> Any:
    """Integers keep their own width, so that they wrap as they will in a kernel."""
    return np.float64 if dtype.is_float else dtype.numpy


def _pieces(axes: Sequence[Axis], size: Callable[[Ranges], int]) -> Iterator[Ranges]:
    """Halve the longest range until each piece is small enough."""
    waiting = [{axis: range(*known([axis.extent])) for axis in axes}]
    while waiting:
        piece = waiting.pop()
        if not all(piece.values()):
            continue
        longest = max(axes, key=lambda axis: len(piece[axis]), default=None)
        if longest is None or len(span := piece[longest]) == 1 or size(piece) <= _MOST_ELEMENTS:
            yield piece
        else:
            waiting += [
                piece | {longest: half} for half in (span[len(span) // 2 :], span[: len(span) // 2])
            ]


class _Scope:
    """The values of terms over some ranges. The last axis of `ranges` is the last dimension."""

    def __init__(self, tensors: Mapping[Source, Estimate], ranges: Ranges) -> None:
        self._tensors, self._ranges = tensors, ranges
        self._values: dict[Term, Estimate] = {}
        self._axes = {
            axis: np.arange(span.start, span.stop).reshape(-1, *[1] * later)
            for later, (axis, span) in enumerate(reversed(list(ranges.items())))
        }

    def value(self, term: Term) -> Estimate:
        if term not in self._values:
            self._values[term] = self._compute(term)
        return self._values[term]

    def _compute(self, term: Term) -> Estimate:
        exact = np.zeros(())
        match term:
            case Constant():
                return Estimate(np.asarray(term.value, _wide(term.dtype)), exact)
            case Position():
                index = self._index(term.index)
                return Estimate(index >= 0 if term.dtype.kind == "bool" else index, exact)
            case Read():
                values, errors = self._tensors[term.source]
                if not values.size:
                    return Estimate(np.zeros((), values.dtype), exact)
                limits = zip(term.at, values.shape, strict=True)
                at = tuple(np.clip(self._index(index), 0, extent - 1) for index, extent in limits)
                return Estimate(values[at], errors[at] if errors.ndim == values.ndim else exact)
            case Apply():
                operands = [self.value(argument) for argument in term.arguments]
                return estimate_of(DTYPES.get(term.function) or term.function, operands)
        assert isinstance(term, Reduce)
        return self._reduce(term)

    def _index(self, index: Linear) -> Array:
        total = np.asarray(index.constant, np.int64)
        for atom, factor in index.terms:
            match atom:
                case Axis():
                    value = self._axes[atom]
                case Quotient(dividend, divisor):
                    value = self._index(dividend) // divisor
                case Remainder(dividend, divisor):
                    value = self._index(dividend) % divisor
                case Picked(term):
                    value = np.asarray(self.value(term).value, np.int64)
            total = total + factor * value
        return total

    def _reduce(self, term: Reduce) -> Estimate:
        body, is_float_sum = term.body, term.function == "add" and term.dtype.is_float
        is_product = is_float_sum and isinstance(body, Apply) and body.function == "multiply"
        factors = body.operands if is_product else (body,)

        def size(piece: Ranges) -> int:
            ranges = {**self._ranges, **piece}
            return max(math.prod(len(ranges[axis]) for axis in part.axes) for part in factors)

        total, error = np.asarray(term.identity, _wide(term.dtype)), np.zeros(())
        combine, leading = _COMBINE[term.function], tuple(range(len(term.over)))
        for piece in _pieces(term.over, size):
            scope = _Scope(self._tensors, {**piece, **self._ranges})
            parts = [scope.value(factor) for factor in factors]
            spread = _Spread([len(span) for span in piece.values()], len(self._ranges))
            if is_product:
                (a, a_error), (b, b_error) = parts
                own = spread.dot(a, b)
                own_error = spread.dot(abs(a), b_error + 4 * EPSILON * abs(b))
                if a_error.any():
                    own_error = own_error + spread.dot(a_error, abs(b) + b_error)
            else:
                ((values, errors),) = parts
                own = combine.reduce(spread(values), leading, dtype=total.dtype)
                if is_float_sum:
                    own_error = spread(errors + 4 * EPSILON * abs(values)).sum(leading)
                else:
                    own_error = spread(errors).max(leading)
            total = combine(total, own)
            error = error + own_error if is_float_sum else np.maximum(error, own_error)
        if is_float_sum:
            # Terms of one sign make partial sums that grow, and each is rounded.
            terms = min(math.prod(known([axis.extent for axis in term.over])), _LONGEST_PLAIN_SUM)
            error = error + 2 * EPSILON * math.sqrt(terms) * abs(total)
            error = np.where(np.isinf(total), 0, error)
        return Estimate(total, error)


class _Spread:
    """Arrays whose leading dimensions are a reduction's, with so many `others` after them."""

    def __init__(self, lengths: Sequence[int], others: int) -> None:
        self._lengths, self._rank = lengths, len(lengths) + others

    def __call__(self, array: Array) -> Array:
        """Broadcast an array to its full length along each of the reduction's dimensions."""
        array = self._at_full_rank(array)
        return np.broadcast_to(array, (*self._lengths, *array.shape[len(self._lengths) :]))

    def dot(self, a: Array, b: Array) -> Array:
        """The sum of products, which is never held whole."""
        a, b, count = self._at_full_rank(a), self._at_full_rank(b), len(self._lengths)
        shape = np.broadcast_shapes(a.shape, b.shape)
        a_axes, b_axes = ([d for d in range(self._rank) if x.shape[d] > 1] for x in (a, b))
        kept = [d for d in range(count, self._rank) if shape[d] > 1]
        sums = np.einsum(a.squeeze(), a_axes, b.squeeze(), b_axes, kept, optimize=True)
        repeats = math.prod(self._lengths) // math.prod(shape[:count])
        return np.reshape(sums * repeats, shape[count:])

    def _at_full_rank(self, array: Array) -> Array:
        return np.reshape(array, (*[1] * (self._rank - np.ndim(array)), *np.shape(array)))
