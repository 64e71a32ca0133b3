"""Notices when a module's weights have changed since they were packed."""

import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tuner.runtime.cpu.digest import Digest

_CALM_CALLS = 32  # after which a weight that kept changing is packed again


class State(NamedTuple):
    versions: list[int]
    digest: bytes


class Watch:
    """Watches some `places` of a module's tensors, which are keyed as a call's arguments are.

    PyTorch counts changes in place, but not those through `.data`, NumPy or a fused optimiser, nor
    any to a tensor made in inference mode. So only those that are `promised` to change in no such
    way are followed by that count. Every byte of the others is hashed.
    """

    def __init__(
        self,
        tensors: Mapping[int, torch.Tensor],
        places: Collection[int],
        promised: Collection[int],
        threads: int,
    ) -> None:
        self.places, watched = set(places), sorted(places)
        self._tensors = [(weakref.ref(tensor), tensor.data_ptr()) for tensor in tensors.values()]
        # The digest reads them, and no other tensor may come to lie at their addresses.
        self._storages = [tensors[n].untyped_storage() for n in watched]
        self._counted = [n for n in watched if n in promised and not tensors[n].is_inference()]
        self._hashed = [n for n in watched if n not in promised]
        self._digest = Digest([_span(tensors[n]) for n in self._hashed], threads)

    def read(self, arguments: Sequence[Any]) -> State:
        """Return the weights' present state, for a call whose tensors lie at the same addresses."""
        return State([arguments[place]._version for place in self._counted], self._digest.read())

    def changed(self, before: State, after: State) -> set[int]:
        """The places of the tensors that differ."""
        counts = zip(self._counted, before.versions, after.versions, strict=True)
        hashed = self._digest.changed(before.digest, after.digest)
        return {place for place, old, new in counts if old != new} | {
            self._hashed[n] for n in hashed
        }

    @property
    def is_abandoned(self) -> bool:
        """Whether any of the module's tensors has gone, or has moved to other memory."""
        pairs = ((reference(), address) for reference, address in self._tensors)
        return any(tensor is None or tensor.data_ptr() != address for tensor, address in pairs)


@dataclass(frozen=True)
class Changes:
    """Finds the `restless` weights: those that change between all calls, and so are state."""

    restless: frozenset[int] = frozenset()
    latest: frozenset[int] = frozenset()
    calm_calls: int = 0

    @property
    def are_settled(self) -> bool:
        return not (self.restless or self.latest)

    def after(self, changed: set[int]) -> "Changes":
        """Given the places that have changed since the call before."""
        calm_calls = 0 if changed else self.calm_calls + 1
        if calm_calls >= _CALM_CALLS:
            return Changes()
        return Changes(self.restless | (self.latest & changed), frozenset(changed), calm_calls)


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The address and the length of the memory from its first element to its last."""
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (last + 1) * tensor.element_size() if tensor.numel() else 0
