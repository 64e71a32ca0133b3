"""Places tensors in one arena, so that those which are never alive together share memory."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

from tuner.runtime.cpu.memory import ALIGNMENT
from tuner.templates.sizes import round_up

Key = TypeVar("Key", bound=Hashable)


class Lifetime(NamedTuple):
    """From the step that writes it to the last that reads it."""

    size: int  # bytes
    first: int
    last: int


def plan_memory(tensors: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """Each one's offset, and the arena's size. The largest goes first, into the lowest gap."""
    placed: dict[Key, tuple[int, int]] = {}
    for key, own in sorted(tensors.items(), key=lambda item: -item[1].size):
        size, offset = round_up(own.size, ALIGNMENT), 0
        alive = (k for k in placed if tensors[k].first <= own.last and own.first <= tensors[k].last)
        for start, stop in sorted(placed[other] for other in alive):
            if offset + size <= start:
                break
            offset = max(offset, stop)
        placed[key] = offset, offset + size
    offsets = {key: start for key, (start, _) in placed.items()}
    return offsets, max((stop for _, stop in placed.values()), default=0)
