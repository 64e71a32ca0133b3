"""The systems that tuner runs on."""

import platform
import sys

from tuner.core.device import INSTRUCTION_SETS
from tuner.core.errors import TunerError

_OTHER_NAMES = {"amd64": "x86_64", "arm64": "aarch64"}


def architecture() -> str:
    machine = platform.machine().lower()
    return _OTHER_NAMES.get(machine, machine)


def require_supported_system() -> None:
    """Elsewhere, importing the rest would fail on one missing call or another."""
    has_kernels = any(isa.architecture == architecture() for isa in INSTRUCTION_SETS.values())
    if sys.platform not in ("linux", "darwin") or not has_kernels:
        found = f"{sys.platform} on {platform.machine()}"
        hint = "; on Windows, use WSL" if sys.platform in ("win32", "cygwin") else ""
        raise TunerError(f"tuner needs Linux on x86-64 or AArch64, and this is {found}{hint}")
