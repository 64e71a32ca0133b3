"""Notices when a module's weights have changed since they were packed."""

import ctypes
from collections.abc import Sequence

import torch

_SAMPLE_BYTES = 32


class Watch:
    """PyTorch counts each change in place, except through `.data` or NumPy. For those, the first
    few values of each tensor on the CPU are compared too."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._storages = [tensor.untyped_storage() for tensor in tensors]  # the samples lie in them
        self._counted = [not tensor.is_inference() for tensor in tensors]
        self._samples = [
            (ctypes.c_char * (t.element_size() * _run(t))).from_address(t.data_ptr())
            for t in tensors
            if t.is_cpu and t.numel()
        ]
        self._state = self._state_of(tensors)

    def is_current(self, tensors: Sequence[torch.Tensor]) -> bool:
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        return addresses == self._state[0] and self._state_of(tensors, addresses) == self._state

    def is_of(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether these are the same tensors, changed or not."""
        return list(map(torch.Tensor.data_ptr, tensors)) == self._state[0]

    def _state_of(
        self, tensors: Sequence[torch.Tensor], addresses: list[int] | None = None
    ) -> tuple[list[int], list[int], bytes]:
        versions = [
            t._version for t, is_counted in zip(tensors, self._counted, strict=True) if is_counted
        ]
        addresses = addresses or list(map(torch.Tensor.data_ptr, tensors))
        return addresses, versions, b"".join(self._samples)


def _run(tensor: torch.Tensor) -> int:
    """How many elements to compare, which must all lie in its memory."""
    left = tensor.untyped_storage().nbytes() // tensor.element_size() - int(tensor.storage_offset())
    return int(min(left, tensor.numel(), _SAMPLE_BYTES // tensor.element_size()))
