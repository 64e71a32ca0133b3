"""Starts the NVIDIA driver through PyCUDA, or says in one line what to do about it."""

import ctypes
from functools import cache
from typing import Any

from tuner.core.errors import DeviceError, TargetError

_DISABLE_TIMING = 2
_POINTER_DEVICE_ORDINAL = 9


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


def wait_for(producer: int, consumer: int) -> None:
    """Make one stream's later work wait for another's so far, without blocking the host.

    PyCUDA cannot wrap a stream that another library made, so this goes to the driver itself.
    """
    driver, event = library(), ctypes.c_void_p()
    status = driver.cuEventCreate(ctypes.byref(event), _DISABLE_TIMING)
    if not status:
        status = driver.cuEventRecord(event, ctypes.c_void_p(producer))
        status = status or driver.cuStreamWaitEvent(ctypes.c_void_p(consumer), event, 0)
        driver.cuEventDestroy_v2(event)
    if status:
        raise DeviceError(
            f"cannot order streams {producer:#x} and {consumer:#x}: CUDA error {status}"
        )


def ordinal_of(address: int) -> int | None:
    """The GPU that holds an address, if the driver knows."""
    ordinal, query = ctypes.c_int(), library().cuPointerGetAttribute
    failed = query(ctypes.byref(ordinal), _POINTER_DEVICE_ORDINAL, ctypes.c_uint64(address))
    return None if failed else ordinal.value
