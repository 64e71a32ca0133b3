"""A program loaded into this process as machine code."""

import ctypes
import itertools
import threading
import time
import warnings
import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tuner.codegen.llvm_module import pack_symbol, print_llvm
from tuner.codegen.machine_code import object_code
from tuner.codegen.program import Buffer, Packer, Program
from tuner.core.errors import ArrayError, TargetError, TunerWarning
from tuner.core.op import Array
from tuner.core.target import ResolvedTarget
from tuner.runtime.cpu.call import CpuCall
from tuner.runtime.cpu.host import host_runs
from tuner.runtime.cpu.memory import address_of
from tuner.runtime.cpu.openmp import may_fork_threads, openmp_symbols

NO_OPENMP = "no OpenMP runtime was found (install libgomp or libomp), so kernels run on one thread"

_ENTRY_POINT = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_REPEAT = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
_library_numbers = itertools.count()
_link_lock = threading.Lock()


class CpuModule:
    """It trusts its caller with addresses, and releases the GIL while the code runs."""

    def __init__(self, program: Program, target: ResolvedTarget) -> None:
        device = target.device
        if not host_runs(device.isa):
            raise TargetError(
                f"this machine lacks {device.isa}, so it cannot run {device.name} code"
            )
        openmp = openmp_symbols() if target.threads > 1 else None
        if target.threads > 1 and openmp is None:
            warnings.warn(NO_OPENMP, TunerWarning, stacklevel=2)
        text = print_llvm(program, device.instruction_set, parallel=openmp is not None)

        self.program = program
        self._call = nullcontext(CpuCall(weakref.proxy(self)))
        self._threads = target.threads if openmp else 1
        self._table = ctypes.c_int64 * (1 + len(program.buffers) + len(program.sizes))
        symbols = ["run", "repeat", *map(pack_symbol, program.packers)]
        self._library = _link(object_code(text, device.instruction_set), symbols, openmp or {})
        self._run = _ENTRY_POINT(self._library["run"])
        self._repeat = _REPEAT(self._library["repeat"])

    def call(self, stream: Any) -> AbstractContextManager[CpuCall]:
        if stream is not None:
            raise ArrayError("a stream is for GPU kernels, and this one runs on the CPU")
        return self._call

    def pack(self, packer: Packer, source: Array, packed: Array) -> None:
        table = self._fill({packer.source: source, packer.packed: packed})
        _ENTRY_POINT(self._library[pack_symbol(packer)])(table)

    def run(self, arrays: Mapping[Buffer, Array], size: int = 0) -> None:
        self._run(self._fill(arrays, size))

    def time(self, arrays: Mapping[Buffer, Array], calls: int) -> float:
        """Seconds a call, over a native loop of `calls`."""
        table = self._fill(arrays)
        start = time.perf_counter()
        self._repeat(table, calls)
        return (time.perf_counter() - start) / calls

    def _fill(self, arrays: Mapping[Buffer, Array], size: int = 0) -> Any:
        return self._table(
            self._threads if may_fork_threads() else 1,
            *[address_of(arrays[b]) if b in arrays else 0 for b in self.program.buffers],
            *[size] * len(self.program.sizes),
        )


def _link(code: bytes, exports: list[str], imports: Mapping[str, int]) -> Any:
    """The code stays loaded for as long as the result lives."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    with _link_lock:
        return builder.link(_jit(), f"kernel{next(_library_numbers)}")


@cache
def _jit() -> Any:
    return llvm.create_lljit_compiler()
