"""Finds the OpenMP runtime that parallel kernels fork on."""

import ctypes
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from tuner.codegen.llvm_module import OPENMP_SYMBOLS

_SYSTEM_LIBRARIES = ("libgomp.so.1", "libomp.so.5", "libomp.so", "libiomp5.so", "libomp.dylib")
_LOADED_LIBRARY = re.compile(r"/.*/lib(?:gomp|omp|iomp5)[-.][^/\n]*$", re.MULTILINE)

_is_safe = True


@cache
def openmp_symbols() -> dict[str, int] | None:
    """The entry points' addresses, or None with no runtime.

    One that the process already has comes first: a second thread pool beside PyTorch's would
    fight it for the cores.
    """
    for name in (*_loaded_libraries(), *_SYSTEM_LIBRARIES):
        with suppress(OSError, AttributeError):
            library = ctypes.CDLL(name)
            addresses = (ctypes.cast(library[symbol], ctypes.c_void_p) for symbol in OPENMP_SYMBOLS)
            return {
                s: address.value or 0 for s, address in zip(OPENMP_SYMBOLS, addresses, strict=True)
            }
    return None


def may_fork_threads() -> bool:
    """False in a forked child: GNU OpenMP would wait for good on threads that it no longer has."""
    return _is_safe


def _loaded_libraries() -> list[str]:
    try:
        paths = _LOADED_LIBRARY.findall(Path("/proc/self/maps").read_text())
    except OSError:
        return []
    # XGBoost's private copy is idle whenever kernels run, so it comes last.
    return sorted(dict.fromkeys(paths), key=lambda path: "xgboost" in path)


def _after_fork() -> None:
    global _is_safe
    _is_safe = not _loaded_libraries()


os.register_at_fork(after_in_child=_after_fork)
