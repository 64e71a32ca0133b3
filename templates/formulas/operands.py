"""A formula's indices and reads in the kernel IR, for one lane or for a vector of them."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from tuner.codegen import expressions as e
from tuner.codegen.builder import Builder
from tuner.codegen.expressions import Expr, Index
from tuner.codegen.tensor import Tensor
from tuner.core.dims import is_known
from tuner.core.dtypes import BOOL, INT32, INT64
from tuner.core.fields import known
from tuner.ops.formulas.indices import Axis, Linear, Picked, Quotient, Remainder, interval
from tuner.ops.formulas.terms import Position, Read, Source, Term
from tuner.ops.formulas.values import is_inside

_FAR = 1 << 30  # beyond any lane's offset, and within an int32
_MOST_SHUFFLED = 4  # vectors, from which one is put together


class Lanes(NamedTuple):
    """The lanes of a vector as an axis, whose extent is the number that are active."""

    axis: Axis
    width: int

    @property
    def active(self) -> int:
        assert isinstance(self.axis.extent, int)
        return self.axis.extent


class Operands:
    """Emits a formula's indices and reads.

    `bound` gives each loop variable its value, and `value` evaluates an index from data.
    """

    def __init__(
        self,
        k: Builder,
        tensors: Mapping[Source, Tensor],
        bound: Mapping[Axis, Index],
        value: Callable[[Term], Expr],
    ) -> None:
        self._k, self._tensors, self._bound, self._value = k, tensors, bound, value

    def index(self, linear: Linear) -> Index:
        total: Index = 0
        for atom, factor in linear.terms:
            match atom:
                case Axis():
                    value = self._bound[atom]
                case Quotient(dividend, divisor):
                    lifted, lift = self._not_negative(dividend, divisor)
                    value = lifted // divisor - lift
                case Remainder(dividend, divisor):
                    value = self._not_negative(dividend, divisor)[0] % divisor
                case Picked(term, extent):
                    value = e.clamp_index(self._value(term), self._k.index_of(extent))
            total = total + value * factor
        return total + self._k.index_of(linear.constant)

    def position(self, term: Position, lanes: Lanes | None) -> Expr | None:
        """Return an index as a value, or None unless the lanes lie at fixed distances."""
        first, offsets = (term.index, [0]) if lanes is None else _spread(term.index, lanes)
        if offsets is None:
            return None
        start = self.index(first)
        if term.dtype == BOOL and not any(offsets):
            return e.constant(start >= 0, dtype=BOOL) if isinstance(start, int) else start >= 0
        is_near = term.dtype == BOOL and max(map(abs, offsets)) < _FAR
        dtype = INT32 if is_near else INT64
        start = e.maximum(e.minimum(start, _FAR), -_FAR) if is_near else start
        value = e.cast(start, dtype)
        if lanes:
            steps = [*offsets, *[0] * (lanes.width - lanes.active)]
            value = e.vector([e.constant(step, dtype=dtype) for step in steps]) + value
        return value >= 0 if term.dtype == BOOL else value

    def read(self, term: Read, lanes: Lanes | None) -> Expr | None:
        """Return a read as one load, or None where the elements must be read lane by lane."""
        tensor, firsts, offsets = (
            self._tensors[term.source],
            [],
            [0] * (lanes.active if lanes else 1),
        )
        for index, stride in zip(term.at, tensor.strides, strict=True):
            first, own = _spread(index, lanes) if lanes else (index, [0])
            if own is None or (any(own) and not isinstance(stride, int)):
                return None
            firsts.append(first)
            if isinstance(stride, int):
                offsets = [total + step * stride for total, step in zip(offsets, own, strict=True)]
        width, low = lanes.width if lanes and any(offsets) else 1, min(offsets)
        span = max(offsets) - low + 1
        if span > _MOST_SHUFFLED * width:
            return None
        if len({*offsets}) < len(offsets) and width > 1 and not low:
            low -= _misalignment(firsts[-1], width, span)
        memory, places = _flat(self._k, tensor), [offset - low for offset in offsets]
        at, shape = [*map(self.index, firsts)], term.source.shape
        straying = [n for n in sorted(term.straying) if not is_inside(term.at[n], shape[n])]
        is_crossed = lanes and any(lanes.axis in term.at[n].axes for n in straying)
        if straying and (is_crossed or not is_known(shape) or 0 in shape):
            start = self._k.let(tensor.offset(*at) + low, "start")
            return e.cast(self._guarded_load(memory, start, places, width), term.dtype)
        for n in straying:  # the value is discarded there, so any place inside serves
            at[n] = e.maximum(e.minimum(at[n], self._k.index_of(shape[n]) - 1), 0)
        return e.cast(_load(memory, tensor.offset(*at) + low, places, width), term.dtype)

    def _guarded_load(self, memory: Tensor, start: Index, places: list[int], width: int) -> Expr:
        """A lane that leaves its axis may read anything, as long as that is inside the buffer."""
        k, (size,) = self._k, memory.shape
        value = k.variable(e.constant(0, width, memory.dtype), "guarded")
        is_whole = width > 1 and (start >= 0) & (start + max(places) < size)
        with k.when(is_whole):
            k.assign(value, _load(memory, start, places, width))
        with k.otherwise(), k.when(size > 0):
            lanes = [*places, *[0] * (width - len(places))][:width]
            nearest = (e.maximum(e.minimum(start + place, size - 1), 0) for place in lanes)
            k.assign(value, e.vector([memory[at] for at in nearest]))
        return value

    def _not_negative(self, dividend: Linear, divisor: int) -> tuple[Index, int]:
        """The IR divides only what is not negative, so this adds some multiple of the divisor."""
        is_positive = all(
            factor > 0 and isinstance(low := interval(Linear(((atom, 1),))).low, int) and low >= 0
            for atom, factor in dividend.terms
        )
        is_safe = is_positive and isinstance(dividend.constant, int) and dividend.constant >= 0
        lift = 0 if is_safe else (1 << 52) // divisor
        return self.index(dividend) + lift * divisor, lift


@lru_cache(maxsize=1024)  # a tile's cells mostly share the index that lanes run along
def _spread(index: Linear, lanes: Lanes) -> tuple[Linear, list[int] | None]:
    """The first lane's index, and how far each lane's lies from it, if that is fixed."""
    if lanes.axis not in index.axes:
        return index, [0] * lanes.active
    if index.is_affine:
        step = index.factor_of(lanes.axis)
        return index - lanes.axis.index * step, [step * lane for lane in range(lanes.active)]

    def at(lane: int) -> Linear:
        return index.substituted({lanes.axis: Linear((), lane)}, lambda term: term)

    first = at(0)
    distances = [at(lane) - first for lane in range(lanes.active)]
    if lanes.axis in first.axes or any(
        d.terms or not isinstance(d.constant, int) for d in distances
    ):
        return first, None
    return first, [*known([distance.constant for distance in distances])]


def _misalignment(index: Linear, width: int, span: int) -> int:
    """How much earlier a load that is shuffled anyway should start, to stay in one cache line."""
    low = interval(index).low
    shift = index.constant % width if isinstance(index.constant, int) else 0
    return shift if shift + span <= width and isinstance(low, int) and low >= shift else 0


def _flat(k: Builder, tensor: Tensor) -> Tensor:
    whole = Tensor.whole(k, tensor.buffer)
    return whole.reshape(math.prod(whole.shape))


def _load(memory: Tensor, start: Index, places: Sequence[int], width: int) -> Expr:
    """Lane i is the element `places[i]` past `start`. Nothing past the last of them is touched."""
    span = max(places) + 1
    if width == 1 or list(places) == list(range(span)):
        return memory.load(start, lanes=width, active=span)
    value = e.constant(0, width, memory.dtype)
    for first in range(0, span, width):
        pattern = list(range(width))
        for lane, place in enumerate(places):
            if 0 <= place - first < width:
                pattern[lane] = width + place - first
        part = memory.load(start + first, lanes=width, active=span - first)
        value = e.shuffle(pattern, value, part)
    return value
