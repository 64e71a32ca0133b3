"""Compiles CUDA C to a cubin with NVRTC, which needs no GPU.

It is called through ctypes so that one installation serves CUDA 12 and CUDA 13 drivers alike.
"""

import ctypes
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from tuner.codegen.artifact import Binary
from tuner.core.errors import CompileError, TargetError

_EXTRAS = {13: "cuda", 12: "cuda12"}
_KERNEL_REPORT = re.compile(
    r"Compiling entry function '(\w+)'(.*?Used \d+ registers[^\n]*)", re.DOTALL
)
_COUNTS = {"registers": "registers", "shared": "bytes smem", "spills": "bytes spill stores"}


class Nvrtc:
    """Several threads may compile at once, and release the GIL as they do."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        self.version = f"NVRTC {major.value}.{minor.value}"
        # Beside a driver these versions cache, and a hit comes without the report.
        self._flags = ["--no-cache"] if (major.value, minor.value) >= (12, 9) else []
        library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        numbers = (ctypes.c_int * count.value)()
        library.nvrtcGetSupportedArchs(numbers)
        self._architectures = sorted(numbers)

    def check_supports(self, isa: str) -> None:
        number, oldest = int(isa.removeprefix("sm_")), self._architectures[0]
        if number < oldest:
            advice = f"use an sm_{oldest} GPU or newer, or NVRTC 12: `make cuda NVRTC=cuda12`"
            raise TargetError(f"an {isa} GPU is too old for {self.version}; {advice}")
        if number not in self._architectures:
            raise TargetError(f"{self.version} does not know {isa} GPUs; install a newer NVRTC")

    def compile(
        self, source: str, isa: str, flags: Sequence[str] = (), expressions: Sequence[str] = ()
    ) -> Binary:
        """Return a cubin, each kernel's registers and its bytes shared and spilled, and the mangled
        name of the kernel that each of the `expressions` means."""
        self.check_supports(isa)
        library, program = self._library, ctypes.c_void_p()
        flags = [f"--gpu-architecture={isa}", "--ptxas-options=-v", *self._flags, *flags]
        options = (ctypes.c_char_p * len(flags))(*map(os.fsencode, flags))
        if library.nvrtcCreateProgram(
            ctypes.byref(program), os.fsencode(source), b"kernel.cu", 0, None, None
        ):
            raise MemoryError("NVRTC could not take the source")
        try:
            for expression in expressions:
                library.nvrtcAddNameExpression(program, expression.encode())
            has_failed = library.nvrtcCompileProgram(program, len(flags), options)
            log = self._fetch("ProgramLog", program).decode(errors="replace").strip("\0\n")
            if has_failed:
                errors = [line.strip() for line in log.splitlines() if "error" in line]
                raise CompileError.of(errors or [log], "NVRTC rejected the kernel: ")
            reports = {name: _counts(text) for name, text in _KERNEL_REPORT.findall(log)}
            names = tuple(self._mangled(expression, program) for expression in expressions)
            return Binary(self._fetch("CUBIN", program), reports, names)
        finally:
            library.nvrtcDestroyProgram(ctypes.byref(program))

    def _mangled(self, expression: str, program: Any) -> str:
        name = ctypes.c_char_p()
        self._library.nvrtcGetLoweredName(program, expression.encode(), ctypes.byref(name))
        return (name.value or b"").decode()

    def _fetch(self, what: str, program: Any) -> bytes:
        size = ctypes.c_size_t()
        getattr(self._library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        getattr(self._library, f"nvrtcGet{what}")(program, content)
        return content.raw


@cache
def find_nvrtc(driver_major: int = max(_EXTRAS), isa: str = "sm_90") -> Nvrtc:
    """The newest NVRTC that a driver can load the output of, and that knows the GPU."""
    if chosen := os.environ.get("TUNER_NVRTC"):
        try:
            return Nvrtc(ctypes.CDLL(chosen))
        except (OSError, AttributeError) as error:
            raise TargetError(f"TUNER_NVRTC does not name NVRTC: {error}") from None
    majors = [major for major in _EXTRAS if major <= driver_major]
    if not majors:
        raise TargetError(
            f"the NVIDIA driver is for CUDA {driver_major}; upgrade it to 12 or later"
        )
    found = [nvrtc for major in majors if (nvrtc := _load(major))]
    if not found:
        install = f"`pip install '.[{_EXTRAS[majors[0]]}]'`"
        raise TargetError(f"NVRTC {majors[0]} is not installed; in tuner's folder, run {install}")
    for nvrtc in found:
        with suppress(TargetError):
            nvrtc.check_supports(isa)
            return nvrtc
    return found[0]


def library_paths(major: int) -> list[Path]:
    """Where NVIDIA's wheels and its toolkit put NVRTC."""
    name = f"libnvrtc.so.{major}"
    wheels = [path for entry in sys.path for path in Path(entry, "nvidia").glob(f"*/lib/{name}")]
    return [*wheels, *Path("/usr/local").glob(f"cuda*/lib64/{name}"), Path(name)]


def include_folders() -> list[Path]:
    """Where headers such as `cuda_fp16.h` are: beside NVRTC, or in a toolkit."""
    libraries = (path for major in _EXTRAS for path in library_paths(major) if path.is_absolute())
    folders = [path.parent.with_name("include") for path in libraries]
    folders.append(Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "include"))
    return [folder for folder in dict.fromkeys(folders) if folder.is_dir()]


def _load(major: int) -> Nvrtc | None:
    for path in library_paths(major):
        with suppress(OSError):
            # NVRTC opens its built-ins by name, which finds them only once they are loaded.
            for built_ins in (
                path.parent.glob(f"libnvrtc-builtins.so.{major}*") if path.is_absolute() else ()
            ):
                ctypes.CDLL(str(built_ins))
            return Nvrtc(ctypes.CDLL(str(path)))
    return None


def _counts(report: str) -> dict[str, int]:
    found = {name: re.search(rf"(\d+) {unit}", report) for name, unit in _COUNTS.items()}
    return {name: int(match[1]) if match else 0 for name, match in found.items()}
