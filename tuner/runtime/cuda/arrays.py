"""Arrays in GPU memory: our own, and views of other libraries'."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tuner.core.dtypes import BFLOAT16, FLOAT32, DType
from tuner.core.errors import ArrayError
from tuner.core.op import Array
from tuner.runtime.arguments import check_dtype
from tuner.runtime.cuda.gpu import Gpu
from tuner.runtime.cuda.streams import LEGACY_STREAM, copy, synchronize
from tuner.runtime.strides import byte_span, is_row_major, row_major

ALIGNMENT = 16  # of the widest load


def as_bytes(array: Array) -> Array:
    """Return a contiguous array's own memory, which PyCUDA can copy whatever the dtype."""
    return array.reshape(-1).view(np.uint8)


def download(host: Array, address: int, stream: int) -> None:
    """Fill a contiguous array, once the stream's work is done. The context must be current."""
    copy("DtoH", host.ctypes.data, address, host.nbytes, stream)
    synchronize(stream)


class GpuArray:
    """An array on a GPU. PyTorch and CuPy take it without a copy; `numpy()` copies it."""

    def __init__(
        self, gpu: Gpu, shape: Sequence[int], dtype: DType = FLOAT32, stream: int = LEGACY_STREAM
    ) -> None:
        self.dtype = dtype.numpy
        self.shape = tuple(shape)
        self.nbytes = math.prod(shape) * self.dtype.itemsize
        self.address = 0
        self._gpu = gpu
        self._stream = stream
        self.stream_owner: object = None  # keeps that handle valid
        if self.nbytes:
            with gpu.current() as cuda:
                allocation = cuda.mem_alloc(self.nbytes)
            self.address = int(allocation)
            gpu.when_dropped(self, [allocation].clear)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self.address, False)
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": data,
            "stream": self._stream,
        }

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a GPU array cannot be seen from the host without a copy")
        return np.asarray(self.numpy(), dtype)

    def numpy(self) -> Array:
        host = np.empty(self.shape, self.dtype)
        if self.nbytes:
            with self._gpu.current():
                download(host, self.address, self._stream)
        return host


@dataclass(frozen=True)
class GpuView:
    """What `__cuda_array_interface__` says of a caller's array."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    is_read_only: bool
    stream: int | None  # on which it is being written

    @classmethod
    def of(cls, name: str, interface: dict[str, Any], wanted: DType) -> "GpuView":
        # The interface has no name for bfloat16. PyTorch and ml_dtypes give it as two raw bytes.
        dtype = np.dtype(interface["typestr"])
        dtype = BFLOAT16.numpy if dtype == np.dtype("V2") else dtype
        check_dtype(name, dtype, wanted)
        if interface.get("mask") is not None:
            raise ArrayError(f"{name} is masked, which kernels do not support")
        shape, (address, is_read_only) = tuple(interface["shape"]), interface["data"]
        if not address and 0 not in shape:
            raise ArrayError(f"{name} has a null address")
        strides = tuple(interface.get("strides") or row_major(shape, dtype.itemsize))
        return cls(address, shape, dtype, strides, is_read_only, interface.get("stream"))

    @property
    def is_usable(self) -> bool:
        """Whether a kernel can take it as it is."""
        return not self.span or (self.is_contiguous and self.address % ALIGNMENT == 0)

    @property
    def is_contiguous(self) -> bool:
        return is_row_major(self.shape, self.strides, self.dtype.itemsize)

    @property
    def span(self) -> range:
        """The addresses from its first byte to its last."""
        return byte_span(self.shape, self.strides, self.dtype.itemsize, self.address)
