"""Notices when a module's weights have changed since they were packed."""

import ctypes
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

_SAMPLE_BYTES = 32
_SAMPLES, _SAMPLES_IF_UNCOUNTED = 3, 64


def addresses(tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    return tuple(map(torch.Tensor.data_ptr, tensors))


class Watch:
    """PyTorch counts each change in place, except through `.data`, NumPy or a fused optimiser, and
    in tensors made in inference mode. For those, samples of each tensor on the CPU are compared."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = [weakref.ref(tensor) for tensor in tensors]
        self._addresses = addresses(tensors)
        self._storages = [tensor.untyped_storage() for tensor in tensors]  # the samples lie in them
        self._counted = [n for n, tensor in enumerate(tensors) if not tensor.is_inference()]
        self._samples = [sample for tensor in tensors for sample in _samples(tensor)]
        self._state = self._state_of(tensors)

    def is_current(self, tensors: Sequence[torch.Tensor]) -> bool:
        """For tensors at the same addresses."""
        return self._state_of(tensors) == self._state

    @property
    def is_abandoned(self) -> bool:
        """Whether a tensor has gone, or has moved to other memory."""
        pairs = zip((reference() for reference in self._tensors), self._addresses, strict=True)
        return any(tensor is None or tensor.data_ptr() != address for tensor, address in pairs)

    def _state_of(self, tensors: Sequence[torch.Tensor]) -> tuple[list[int], bytes]:
        return [tensors[n]._version for n in self._counted], b"".join(self._samples)


def _samples(tensor: torch.Tensor) -> Iterator[Any]:
    """Spread evenly, from its first bytes to its last."""
    if tensor.is_cpu and tensor.numel():
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        length = min(span := (last + 1) * tensor.element_size(), _SAMPLE_BYTES)
        count = _SAMPLES_IF_UNCOUNTED if tensor.is_inference() else _SAMPLES
        for start in {(span - length) * n // (count - 1) for n in range(count)}:
            yield (ctypes.c_char * length).from_address(tensor.data_ptr() + start)
