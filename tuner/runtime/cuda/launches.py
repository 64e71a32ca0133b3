"""Loads code, and launches it in any stream, through the driver itself."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_uint, c_void_p

from tuner.runtime.cuda.driver import DriverError, call, library
from tuner.runtime.cuda.gpu import Gpu

_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0  # the keys of cuLaunchKernel's `extra`
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # a function's attribute


class KernelNode(ctypes.Structure):
    """The driver's CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("func", c_void_p),
        *((f"{shape}Dim{axis}", c_uint) for shape in ("grid", "block") for axis in "XYZ"),
        ("sharedMemBytes", c_uint),
        *((name, c_void_p) for name in ("kernelParams", "extra", "kern", "ctx")),
    )


class Code:
    """A cubin on a GPU, for as long as this lives."""

    def __init__(self, gpu: Gpu, image: bytes, names: Sequence[str]) -> None:
        self.functions = {name: c_void_p() for name in names}
        with gpu.current():
            call("cuModuleLoadData", byref(module := c_void_p()), image)
            gpu.when_dropped(self, lambda: call("cuModuleUnload", module))
            for name, function in self.functions.items():
                call("cuModuleGetFunction", byref(function), module, name.encode())

    def allow_shared(self, name: str, nbytes: int) -> None:
        """Let a kernel's launches ask for so much shared memory. The context must be current."""
        call("cuFuncSetAttribute", self.functions[name], _MAX_DYNAMIC_SHARED_SIZE_BYTES, nbytes)


class PreparedLaunch:
    """All that a launch needs but its stream. Its `arguments`, of 8 bytes each, may be changed.

    The driver has copied them when the call returns. The context must be current.
    """

    def __init__(
        self,
        code: Code,
        name: str,
        grid: tuple[int, int],
        arguments: Sequence[int],
        shared: int = 0,
    ) -> None:
        """Prepare one launch.

        `grid` is the blocks, and the threads in each. `shared` is in bytes.
        """
        self.arguments = (ctypes.c_uint64 * len(arguments))(*arguments)
        self._code, self._size = code, ctypes.c_size_t(ctypes.sizeof(self.arguments))
        values, size = map(ctypes.addressof, (self.arguments, self._size))
        self._extra = (c_void_p * 5)(_BUFFER_POINTER, values, _BUFFER_SIZE, size, _END)
        self._leading = code.functions[name], c_uint(grid[0]), 1, 1, grid[1], 1, 1, shared
        self._launch = library().cuLaunchKernel

    def as_node(self) -> KernelNode:
        return KernelNode(*self._leading, None, ctypes.addressof(self._extra))

    def __call__(self, stream: int) -> None:
        if status := self._launch(*self._leading, c_void_p(stream), None, self._extra):
            raise DriverError("cuLaunchKernel", status)
