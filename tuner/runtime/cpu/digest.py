"""Tells whether stretches of memory have changed, by hashing every byte of them."""

import ctypes
import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from tuner.codegen.digest_module import BLOCK_BYTES, print_digest
from tuner.core.op import Array
from tuner.runtime.cpu.helpers import load_helper
from tuner.runtime.cpu.memory import address_of, aligned_copy
from tuner.runtime.cpu.openmp import MAY_FORK_THREADS, openmp_symbols

_CHUNK_BYTES = 8 << 10  # the key is as long, and stays in L1
_MIN_PARALLEL_CHUNKS = 16
# Random, so that no pattern of changes is likelier to be missed than another.
_KEY = aligned_copy(np.frombuffer(os.urandom(_CHUNK_BYTES + BLOCK_BYTES), np.float32))


class Digest:
    """Hashes some spans of memory.

    `spans` are addresses and lengths in bytes, of memory that the caller keeps alive.
    """

    def __init__(self, spans: Sequence[tuple[int, int]], threads: int) -> None:
        addresses, lengths = np.array(spans, np.int64).reshape(-1, 2).T
        counts = -(-lengths // _CHUNK_BYTES)
        self._owners = np.repeat(np.arange(len(spans)), counts)
        firsts = np.cumsum(counts) - counts
        offsets = (np.arange(counts.sum()) - firsts[self._owners]) * _CHUNK_BYTES
        sizes = np.minimum(lengths[self._owners] - offsets, _CHUNK_BYTES)
        self._chunks = np.stack([addresses[self._owners] + offsets, sizes], axis=1)
        openmp = openmp_symbols() if threads > 1 and len(sizes) >= _MIN_PARALLEL_CHUNKS else None
        self._threads = threads if openmp else 1
        self._hash = _native(tuple((openmp or {}).items()))
        self._slots = address_of(self._chunks), len(self._chunks), address_of(_KEY)

    def read(self) -> bytes:
        """The memory's state now. Two are equal if nothing has changed in between."""
        if not len(self._chunks):
            return b""
        sums = ctypes.create_string_buffer(self._chunks.nbytes)
        threads = self._threads if MAY_FORK_THREADS else 1
        self._hash((ctypes.c_int64 * 5)(threads, *self._slots, ctypes.addressof(sums)))
        return sums.raw

    def changed(self, before: bytes, after: bytes) -> set[int]:
        """The numbers of the spans that differ between two states."""
        old, new = (_sums(state) for state in (before, after))
        return set(self._owners[(old != new).any(axis=1)].tolist())


def _sums(state: bytes) -> Array:
    return np.frombuffer(state, np.uint64).reshape(-1, 2)


@cache
def _native(openmp: tuple[tuple[str, int], ...]) -> Any:
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    return load_helper(print_digest(parallel=bool(openmp)), "digest", prototype, dict(openmp))
