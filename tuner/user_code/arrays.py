"""Reads the arrays of NumPy, PyTorch, CuPy and Numba, and makes theirs over memory of ours."""

import ctypes
import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tuner.core.blame import is_users
from tuner.core.errors import ArrayError
from tuner.core.op import Array
from tuner.runtime.arguments import cuda_interface
from tuner.runtime.cpu.memory import address_of
from tuner.runtime.cuda.driver import ordinal_of
from tuner.runtime.cuda.gpu import gpu_number
from tuner.runtime.strides import byte_span, is_row_major, row_major

LONGEST_LIST = 16
"""Of a longer one, only the length is part of a key."""


class ArrayType(NamedTuple):
    """What an array is, apart from its place and its values. Strides are in bytes."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    library: str
    is_on_gpu: bool
    is_read_only: bool
    needs_gradient: bool = False

    @property
    def reach(self) -> range:
        """The offsets of its first byte and past its last, from its first element."""
        return byte_span(self.shape, self.strides, self.dtype.itemsize)

    @property
    def is_contiguous(self) -> bool:
        return 0 in self.shape or is_row_major(self.shape, self.strides, self.dtype.itemsize)


@dataclass(frozen=True)
class StandIn:
    """An array without its values: what `valid`, `grid` and `block` are given in its place."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]


class GpuMemory:
    """An array at an address on a GPU, for any library to take without a copy."""

    def __init__(self, address: int, shape: tuple[int, ...], dtype: Any, **more: Any) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)
        described = {"shape": shape, "typestr": self.dtype.str, "data": (address, False)}
        self.__cuda_array_interface__ = {"version": 3, **described, **more}


def array_type(value: Any) -> ArrayType | None:
    """Return an array's type, or None for anything that is not an array of plain values."""
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject or type(value) not in (np.ndarray, np.memmap):
            return None
        is_read_only = not value.flags.writeable
        return ArrayType(value.shape, value.dtype, value.strides, "numpy", False, is_read_only)
    if _is_tensor(value):
        dtype = _numpy_dtype(str(value.dtype).removeprefix("torch."))
        strides = tuple(stride * dtype.itemsize for stride in value.stride())
        shape, needs_gradient = tuple(value.shape), value.requires_grad
        return ArrayType(shape, dtype, strides, "torch", value.is_cuda, False, needs_gradient)
    if interface := cuda_interface("an argument", value):
        shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
        strides = tuple(interface.get("strides") or row_major(shape, dtype.itemsize))
        library = type(value).__module__.partition(".")[0]
        return ArrayType(shape, dtype, strides, library, True, interface["data"][1])
    return None


def address(array: Any) -> int:
    """Return where an array's first element is."""
    if isinstance(array, np.ndarray):
        return address_of(array)
    return int(array.data_ptr() if _is_tensor(array) else array.__cuda_array_interface__["data"][0])


def arrays_in(
    value: Any, label: str = "", seen: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any, ArrayType]]:
    """Yield each array in nested containers and users' objects, with a label such as `pair[1]`."""
    if found := array_type(value):
        yield label, value, found
        return
    if is_long_data(value):
        return
    if isinstance(value, Mapping):
        parts = {f"{label}[{key!r}]" if label else str(key): item for key, item in value.items()}
    elif isinstance(value, list | tuple):
        parts = {f"{label}[{number}]": item for number, item in enumerate(value)}
    else:
        parts = {f"{label}.{name}": item for name, item in attributes_of(value).items()}
    for own_label, item in parts.items() if id(value) not in seen else ():
        yield from arrays_in(item, own_label, (*seen, id(value)))


def is_long_data(value: Any) -> bool:
    """Whether it is a long list of numbers or text, which is not worth looking through."""
    is_long = isinstance(value, list | tuple) and len(value) > LONGEST_LIST
    return is_long and isinstance(value[0], int | float | str)


def attributes_of(value: Any) -> dict[str, Any]:
    """Return the contents of a dataclass, a namespace, or an object of a user's class."""
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    if not hasattr(value, "__dict__") or isinstance(value, type):
        return {}
    is_own = is_users(getattr(sys.modules.get(type(value).__module__), "__dict__", {}))
    return vars(value) if is_own or isinstance(value, SimpleNamespace) else {}


def stand_in(value: Any) -> Any:
    """Return a value with a `StandIn` for each array in it."""
    if type(value) in (list, tuple) and not is_long_data(value):
        return type(value)(map(stand_in, value))
    if type(value) is dict:
        return {key: stand_in(item) for key, item in value.items()}
    found = array_type(value)
    return StandIn(found.shape, found.dtype) if found else value


def gpu_holding(array: Any) -> int:
    """Return the ordinal of a GPU array's device."""
    gpu_number(0)  # starts the driver
    return ordinal_of(address(array)) or 0


def read_bytes(start: int, count: int, is_on_gpu: bool) -> Array:
    """Return a copy of some memory. On a GPU, all the work that is queued there ends first."""
    content = np.empty(count, np.uint8)
    if count and is_on_gpu:
        gpu_number(0)
        with gpu_number(ordinal_of(start) or 0).current() as cuda:
            cuda.Context.synchronize()
            cuda.memcpy_dtoh(content, start)
    elif count:
        ctypes.memmove(address_of(content), start, count)
    return content


def to_numpy(array: Any, like: ArrayType) -> Array:
    """Return a copy of any library's array."""
    content = read_bytes(address(array) + like.reach.start, len(like.reach), like.is_on_gpu)
    return view_of(content, -like.reach.start, like)


def view_of(content: Array, offset: int, like: ArrayType) -> Array:
    return np.ndarray(like.shape, like.dtype, content, offset, like.strides)


def on_host(content: Array, offset: int, like: ArrayType) -> Any:
    """Return an array of the same library as `like`, over these bytes."""
    if like.library == "torch":
        import torch

        return _as_tensor(torch.from_numpy(content[offset : offset + len(like.reach)]), like)
    view = view_of(content, offset, like)
    view.flags.writeable = not like.is_read_only
    return view


def on_gpu(start: int, like: ArrayType) -> Any:
    """Return a GPU array of the same library as `like`, at this address."""
    if like.is_on_gpu and like.library == "torch":
        import torch

        memory = GpuMemory(start, (len(like.reach),), np.uint8)
        return _as_tensor(torch.as_tensor(memory, device=f"cuda:{gpu_holding(memory)}"), like)
    memory = GpuMemory(start, like.shape, like.dtype, strides=like.strides)
    if like.library == "cupy":
        import cupy

        return cupy.asarray(memory)
    if like.library in ("numba", "numba_cuda"):
        from numba import cuda

        return cuda.as_cuda_array(memory)
    return memory


def _as_tensor(content: Any, like: ArrayType) -> Any:
    strides = [stride // like.dtype.itemsize for stride in like.strides]
    dtype = getattr(sys.modules["torch"], like.dtype.name)
    return content.view(dtype).as_strided(like.shape, strides).requires_grad_(like.needs_gradient)


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(value, torch.Tensor) and value.layout == torch.strided)


def _numpy_dtype(name: str) -> np.dtype[Any]:
    import ml_dtypes  # slow to import, and only PyTorch's arrays need it

    try:
        return np.dtype(getattr(ml_dtypes, name, name))
    except TypeError:
        raise ArrayError(f"tensors of dtype {name} are not supported") from None
