"""Finds the OpenMP runtime that parallel kernels fork on."""

import ctypes
import os
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from tuner.codegen.llvm_module import OPENMP_SYMBOLS
from tuner.runtime.cpu.linker import addresses_in

_SYSTEM_LIBRARIES = ("libgomp.so.1", "libomp.so.5", "libomp.so", "libiomp5.so", "libomp.dylib")
_LOADED_LIBRARY = re.compile(r"/.*/lib(?:gomp|omp|iomp5)[-.][^/\n]*$", re.MULTILINE)

# False in a forked child: GNU OpenMP would wait for good on threads that it no longer has.
MAY_FORK_THREADS = ctypes.c_bool(True)


@cache
def openmp_symbols() -> dict[str, int] | None:
    """The entry points' addresses, or None with no runtime.

    One that the process already has comes first: a second thread pool beside PyTorch's would
    fight it for the cores.
    """
    for name in (*_loaded_libraries(), *_installed_libraries()):
        with suppress(OSError, AttributeError):
            return addresses_in(ctypes.CDLL(name), OPENMP_SYMBOLS)
    return None


def _installed_libraries() -> list[str]:
    """The system's, and failing those the copy that XGBoost's wheel brings."""
    bundled = (path for entry in sys.path for path in Path(entry).glob("xgboost*.libs/libgomp*"))
    return [*_SYSTEM_LIBRARIES, *map(str, bundled)]


def _loaded_libraries() -> list[str]:
    try:
        paths = _LOADED_LIBRARY.findall(Path("/proc/self/maps").read_text())
    except OSError:
        return []
    # XGBoost's private copy is idle whenever kernels run, so it comes last.
    return sorted(dict.fromkeys(paths), key=lambda path: "xgboost" in path)


def _after_fork() -> None:
    MAY_FORK_THREADS.value = not _loaded_libraries()


os.register_at_fork(after_in_child=_after_fork)
