"""Memory that catches a kernel which strays."""

import ctypes
import math
import mmap
from collections.abc import Sequence

import numpy as np

from tuner.core.op import Array
from tuner.runtime.cpu.memory import address_of

POISON = 0x7FC0DEAD  # a NaN that no arithmetic on real data makes

_PAGE = mmap.PAGESIZE
_NO_ACCESS = 0
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class Guarded:
    """A poisoned array: `| no access | guard zone | array | guard zone | no access |`.

    A stray write shows in a guard zone, or crashes. With `flush` the array ends at the edge, so
    that even a stray read whose value is thrown away crashes.
    """

    def __init__(self, shape: Sequence[int], flush: bool = False) -> None:
        elements = math.prod(shape)
        pages = -(-elements * 4 // _PAGE) + 2
        memory = mmap.mmap(-1, (pages + 2) * _PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        whole = np.frombuffer(memory, np.uint32)
        page = _PAGE // 4
        _protect(whole[:page], _NO_ACCESS)
        _protect(whole[-page:], _NO_ACCESS)

        self._accessible = whole[page:-page]
        self._accessible.fill(POISON)
        start = len(self._accessible) - elements if flush else page
        self._zones = self._accessible[:start], self._accessible[start + elements :]
        self.array = self._accessible[start : start + elements].view(np.float32).reshape(shape)

    def make_read_only(self) -> None:
        _protect(self._accessible, mmap.PROT_READ)

    def is_intact(self) -> bool:
        return all((zone == POISON).all() for zone in self._zones)


def poison(array: Array) -> None:
    array.view(np.uint32).fill(POISON)


def _protect(pages: Array, access: int) -> None:
    if _libc.mprotect(address_of(pages), pages.nbytes, access):
        raise OSError(ctypes.get_errno(), "cannot protect a guard page")
