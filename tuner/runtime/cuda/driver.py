"""Starts the NVIDIA driver through PyCUDA, or says in one line what to do about it."""

import ctypes
import uuid
from functools import cache
from typing import Any

from tuner.core.errors import TargetError

_OUT_OF_MEMORY = 2
_POINTER_DEVICE_ORDINAL = 9
_OneInt = ctypes.c_int * 1  # which ctypes passes quicker than a reference


class DriverError(Exception):
    """`Gpu.current` turns it into one of tuner's."""

    def __init__(self, function: str, status: int) -> None:
        library().cuGetErrorString(status, ctypes.byref(text := ctypes.c_char_p()))
        super().__init__(f"{function} failed: {text.value.decode() if text.value else status}")
        self.is_out_of_memory = status == _OUT_OF_MEMORY


@cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        advice = "install it, or give this container a GPU"
        raise TargetError(f"no NVIDIA driver was found (libcuda.so.1); {advice}") from None


@cache
def pycuda() -> Any:
    """The module `pycuda.driver`, initialised."""
    library()
    try:
        import pycuda.driver as cuda
    except ModuleNotFoundError:
        advice = "in tuner's folder, run `make cuda`, or see docs/gpus.md"
        raise TargetError(f"PyCUDA is not installed; {advice}") from None
    except ImportError as error:
        advice = "rebuild it with scripts/install-pycuda"
        raise TargetError(f"PyCUDA does not fit this driver ({error}); {advice}") from None
    try:
        cuda.init()
    except cuda.Error as error:
        advice = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
        raise TargetError(f"the NVIDIA driver did not start ({error}); {advice}") from None
    return cuda


def cuda_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    major, rest = divmod(pycuda().get_driver_version(), 1000)
    return major, rest // 10


def call(function: str, *arguments: Any) -> None:
    """Call a function of the driver directly, for what PyCUDA does not offer."""
    if status := getattr(library(), function)(*arguments):
        raise DriverError(function, status)


def uuid_of(ordinal: int) -> str:
    """Return a GPU's UUID. Each MIG instance of a card has its own."""
    call("cuDeviceGet", ctypes.byref(device := ctypes.c_int()), ordinal)
    call("cuDeviceGetUuid_v2", identity := ctypes.create_string_buffer(16), device)
    return str(uuid.UUID(bytes=identity.raw))


def ordinal_of(address: int) -> int | None:
    """The GPU that holds an address, if the driver knows."""
    ordinal, query = _OneInt(), library().cuPointerGetAttribute
    return None if query(ordinal, _POINTER_DEVICE_ORDINAL, ctypes.c_void_p(address)) else ordinal[0]
