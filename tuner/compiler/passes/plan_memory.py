"""Places tensors in one arena, so that those which are never alive together share memory."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from tuner.core.dims import Size, Substitution
from tuner.runtime.cpu.memory import ALIGNMENT
from tuner.templates.sizes import round_up

Key = TypeVar("Key", bound=Hashable)


class Lifetime(NamedTuple):
    """A tensor's size, the step that writes it, and the last step that reads it."""

    size: int  # bytes
    first: int
    last: int


def plan_memory(tensors: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """Return each tensor's offset, and the arena's size.

    The largest goes first, in the lowest gap.
    """
    offsets, arena_bytes = {}, 0
    taken: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)  # spans, at each step
    for key, own in sorted(tensors.items(), key=lambda item: -item[1].size):
        size, offset = round_up(own.size, ALIGNMENT), 0
        steps = range(own.first, own.last + 1)
        for start, stop in sorted({span for step in steps for span in taken[step]}):
            if offset + size <= start:
                break
            offset = max(offset, stop)
        for step in steps:
            taken[step].append((offset, offset + size))
        offsets[key], arena_bytes = offset, max(arena_bytes, offset + size)
    return offsets, arena_bytes


@dataclass(frozen=True)
class Arena(Generic[Key]):
    """A layout that holds at all sizes: each tensor lies on top of those that are alive with it.

    A level is an offset. It is the highest end among some tensors, each given by its own, earlier
    level and its bytes. A model's layers repeat, so there are few levels. The last is the top.
    """

    levels: list[tuple[tuple[int, Size], ...]]
    level_of: dict[Key, int]

    def offsets(self, at: Substitution) -> list[int]:
        offsets: list[int] = []
        for below in self.levels:
            ends = (offsets[level] + round_up(at(size), ALIGNMENT) for level, size in below)
            offsets.append(max(ends, default=0))
        return offsets


def stack_memory(tensors: Mapping[Key, Lifetime], sizes: Mapping[Key, Size]) -> Arena[Key]:
    """Return a layout of the arena that holds at all values of the symbolic `sizes`.

    The tensors are stacked in the order that is best for `tensors`, which are at one such value.
    """
    offsets, _ = plan_memory(tensors)
    numbers: dict[tuple[tuple[int, Size], ...], int] = {}
    tops: dict[int, tuple[int, Size]] = {}  # the highest tensor so far, at each step
    level_of = {}
    for key in sorted(tensors, key=offsets.__getitem__):
        steps = range(tensors[key].first, tensors[key].last + 1)
        below = tuple(sorted({tops[step] for step in steps if step in tops}, key=repr))
        level_of[key] = numbers.setdefault(below, len(numbers))
        tops.update(dict.fromkeys(steps, (level_of[key], sizes[key])))
    return Arena([*numbers, tuple(dict.fromkeys(tops.values()))], level_of)
