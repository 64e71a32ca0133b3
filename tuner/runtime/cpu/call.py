"""One call of a kernel on a CPU."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tuner.codegen.program import Buffer, Packer
from tuner.core.op import Array
from tuner.runtime.arguments import as_array, check_output
from tuner.runtime.cpu.memory import aligned_copy, aligned_empty

if TYPE_CHECKING:
    from tuner.runtime.cpu.module import CpuModule


class CpuCall:
    """A `Call` on NumPy arrays. Threads may use one at the same time."""

    def __init__(self, module: "CpuModule") -> None:
        self._module = module
        # Each run takes its own scratch memory from here, with the size that it is good for.
        self._idle_scratch: list[tuple[int, dict[Buffer, Array]]] = []

    input = staticmethod(as_array)
    output = staticmethod(check_output)

    def empty(self, shape: Sequence[int]) -> Array:
        return aligned_empty(shape)

    def readable(self, array: Array, keep: bool) -> Array:
        is_usable = array.flags.c_contiguous and array.flags.aligned
        return array if is_usable and not keep else aligned_copy(array)

    def writable(self, array: Array) -> Array:
        return array

    def pack(self, packer: Packer, source: Array, packed: Array) -> None:
        self._module.pack(packer, source, packed)

    def run(self, arrays: Mapping[Buffer, Array], size: int) -> None:
        try:
            largest, scratch = self._idle_scratch.pop()
        except IndexError:
            largest, scratch = -1, {}
        if largest < size:
            buffers = self._module.program.scratch
            largest, scratch = size, {b: aligned_empty(b.extents(size)) for b in buffers}
        self._module.run({**arrays, **scratch}, size)
        self._idle_scratch.append((largest, scratch))

    def result(self, written: Array, out: Any) -> Array:
        return written
