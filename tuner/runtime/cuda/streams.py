"""Streams, by the driver's handles. PyCUDA cannot wrap one that another library made."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from ctypes import byref, c_void_p
from itertools import pairwise
from typing import Any

from tuner.core.errors import ArrayError
from tuner.runtime.cuda.driver import call

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2  # as the array interface and the driver both name them
_DISABLE_TIMING = 2


def stream_handle(stream: Any, ordinal: int) -> int:
    """Return the driver's handle for a stream from PyTorch, CuPy or PyCUDA, or a plain number.

    None is PyTorch's current stream if that uses the GPU, since its tensors declare no stream.
    """
    if stream is None:
        torch = sys.modules.get("torch")
        if torch is None or not torch.cuda.is_initialized():
            return LEGACY_STREAM
        # As Inductor and Triton do: the public call makes an object, at several times the cost.
        return int(torch._C._cuda_getCurrentRawStream(ordinal)) or LEGACY_STREAM
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    for attribute in ("cuda_stream", "ptr", "handle"):
        stream = getattr(stream, attribute, stream)
    if not isinstance(stream, int) or isinstance(stream, bool) or stream < 0:
        raise ArrayError(f"stream must be a CUDA stream or its handle, not {stream!r}")
    return stream or LEGACY_STREAM


def synchronize(stream: int) -> None:
    call("cuStreamSynchronize", c_void_p(stream))


def is_capturing(stream: int) -> bool:
    """Whether its work goes into a CUDA graph, as the legacy stream's never can."""
    if stream == LEGACY_STREAM:
        return False
    call("cuStreamIsCapturing", c_void_p(stream), byref(status := ctypes.c_int()))
    return bool(status.value)


def wait_for(producer: int, consumer: int) -> None:
    """Make one stream's later work wait for another's so far, without blocking the host."""
    call("cuEventCreate", byref(event := c_void_p()), _DISABLE_TIMING)
    try:
        call("cuEventRecord", event, c_void_p(producer))
        call("cuStreamWaitEvent", c_void_p(consumer), event, 0)
    finally:
        call("cuEventDestroy_v2", event)


def time_each(actions: Sequence[Callable[[int], None]], stream: int) -> list[float]:
    """Give the stream to each action in turn, and return the seconds that each took in it."""
    events = [c_void_p() for _ in range(len(actions) + 1)]
    with ExitStack() as cleanup:
        for event in events:
            call("cuEventCreate", byref(event), 0)
            cleanup.callback(call, "cuEventDestroy_v2", event)
        call("cuEventRecord", events[0], c_void_p(stream))
        for action, event in zip(actions, events[1:], strict=True):
            action(stream)
            call("cuEventRecord", event, c_void_p(stream))
        synchronize(stream)
        seconds = []
        for start, stop in pairwise(events):
            call("cuEventElapsedTime", byref(milliseconds := ctypes.c_float()), start, stop)
            seconds.append(milliseconds.value / 1e3)
        return seconds


def copy(direction: str, destination: int, source: int, nbytes: int, stream: int) -> None:
    """Queue a copy between two addresses. The direction is HtoD, DtoH or DtoD."""
    if not nbytes:  # an empty array has no address
        return
    addresses = map(ctypes.c_uint64, (destination, source))
    call(f"cuMemcpy{direction}Async_v2", *addresses, ctypes.c_size_t(nbytes), c_void_p(stream))
