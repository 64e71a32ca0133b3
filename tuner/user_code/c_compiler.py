"""Compiles C and C++ with the system's compiler, and loads the result."""

import ctypes
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from tuner.codegen.artifact import Binary
from tuner.core.errors import CompileError, TargetError

SCRATCH_VARIABLE = "TUNER_SCRATCH_DIR"
"""Names a folder that whoever started this process removes, even if it kills the process."""

# Hidden symbols keep a function named as one of the C library's from being bound to that.
_LIBRARY_FLAGS = ("-shared", "-fPIC", "-fvisibility=hidden", "-pipe")
_ERROR = re.compile(r"\berror\b|undefined reference|cannot find", re.IGNORECASE)
_ENVIRONMENT_BYTES = 256  # more than any system's `fenv_t`


@dataclass(frozen=True)
class CCompiler:
    """A compiler that builds shared libraries. `command` takes the flags of GCC and Clang."""

    command: tuple[str, ...]
    language: str  # as `-x` names it

    @property
    def version(self) -> str:
        if not shutil.which(self.command[0]):
            language, variable = ("C", "CC") if self.language == "c" else ("C++", "CXX")
            advice = f"install a {language} compiler, or name one in {variable}"
            raise TargetError(f"the compiler {self.command[0]} was not found; {advice}")
        return _version(self.command)

    def compile(self, source: str, flags: Sequence[str]) -> Binary:
        with _scratch_folder() as folder:
            library = Path(folder, "kernel.so")
            command = [*self.command, *_LIBRARY_FLAGS, "-x", self.language, "-", "-x", "none"]
            result = subprocess.run(
                [*command, *flags, "-lm", "-Wl,--no-undefined", "-o", library],
                input=os.fsencode(source),
                capture_output=True,
                env=os.environ | {"LC_ALL": "C", "TMPDIR": folder},
            )
            if result.returncode or not library.exists():
                lines = result.stderr.decode(errors="replace").splitlines()
                # The source lines that a message quotes are indented.
                errors = [line for line in lines if _ERROR.search(line) and line[0] != " "]
                ending = f"{self.command[0]} exited with status {result.returncode}"
                raise CompileError.of(errors or lines or [ending])
            return Binary(library.read_bytes())


@lru_cache(maxsize=256)
def load_library(image: bytes) -> ctypes.CDLL:
    """Load a shared library, and keep this thread's floating-point modes as they are.

    One built with `-ffast-math` may flush subnormals to zero from then on, for all other code too.
    """
    libm, modes = ctypes.CDLL(None), ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    with _scratch_folder() as folder:
        (path := Path(folder, "kernel.so")).write_bytes(image)
        libm.fegetenv(modes)
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            raise CompileError(f"the compiled kernel cannot be loaded: {error}") from None
        finally:
            libm.fesetenv(modes)


def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    if parent := os.environ.get(SCRATCH_VARIABLE):
        Path(parent).mkdir(mode=0o700, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=parent)


@cache
def _version(command: tuple[str, ...]) -> str:
    answer = subprocess.run([*command, "--version"], capture_output=True).stdout
    return answer.decode(errors="replace").partition("\n")[0]
