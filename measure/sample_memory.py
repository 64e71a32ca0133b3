"""A user's sample arguments in guarded memory, where a candidate can do no harm unseen."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from tuner.core.dtypes import UINT8
from tuner.core.op import Array
from tuner.core.target import ResolvedTarget
from tuner.runtime.backend import GuardedMemory
from tuner.runtime.cpu.guarded import CpuGuardedMemory
from tuner.runtime.cuda import streams
from tuner.runtime.cuda.gpu import gpu_for
from tuner.runtime.cuda.guarded import CudaGuardedMemory
from tuner.runtime.poison import poison_bytes
from tuner.user_code.arrays import on_gpu, on_host, view_of
from tuner.user_code.code import Call
from tuner.user_code.samples import SampleArray, Samples

_ZONE_BYTES = 4096
_ALIGNMENT = 64  # the widest vector

Images = list[Array]
"""The bytes of each block, with its guard zones."""


class SampleMemory:
    """Holds the sample arrays between guard zones.

    Each block is `| poison | the user's bytes | poison |`, aligned as the user's own was.

    On the host, only a block that holds one of the `written` arguments has a whole zone after it.
    The others end within a vector of a page that cannot be read. With `all_on_gpu`, the host's
    arrays are put on the GPU too.
    """

    def __init__(
        self, samples: Samples, target: ResolvedTarget, written: Collection[str], all_on_gpu: bool
    ) -> None:
        self._samples, self._target = samples, target
        self._on_gpu = [block.is_on_gpu or all_on_gpu for block in samples.blocks]
        self._written = {n: a for n, a in enumerate(samples.arrays) if a.arguments & set(written)}
        self._starts: list[int] = []
        self.initial: Images = []
        for number, block in enumerate(samples.blocks):
            own = [array for array in samples.arrays if array.block == number]
            is_moved = self._on_gpu[number] and not block.is_on_gpu
            start = _ZONE_BYTES + (0 if is_moved else block.address % _ALIGNMENT)
            end = start + len(block.content)
            has_zone = any(array.block == number for array in self._written.values())
            zone_bytes = _ZONE_BYTES if has_zone else 0
            image = np.empty(end + -end % _ALIGNMENT + zone_bytes, np.uint8)
            pattern = poison_bytes(own[0].type.dtype)
            image[:] = np.resize(np.roll(pattern, start), len(image))
            image[start:end] = block.content
            self._starts.append(start)
            self.initial.append(image)
        self._blocks = list(map(self._allocate, self.initial, self._on_gpu))
        self._pristine: dict[int, GuardedMemory] = {}

    def call(self) -> Call:
        return self._samples.call(self._array)

    def reset(self, prepare: Callable[[int, Array], None] = lambda *_: None) -> None:
        """Put the samples back. `prepare` may change each `written` array, by its number."""
        images = list(self.initial)
        for number, array in self._written.items():
            if images[array.block] is self.initial[array.block]:
                images[array.block] = images[array.block].copy()
            prepare(number, self.view(images, array))
        for block, image in zip(self._blocks, images, strict=True):
            block.write(image)

    def read(self) -> Images:
        """The next run may change what this returns."""
        return [block.read() for block in self._blocks]

    def view(self, images: Images, array: SampleArray) -> Array:
        return view_of(images[array.block], self._offset(array), array.type)

    def address_of(self, array: SampleArray) -> int:
        return self._blocks[array.block].address + self._offset(array)

    def stray_write(self, after: Images) -> str | None:
        """Return the label of an array beside which, or between whose elements, a byte changed."""
        for number, block in enumerate(self._blocks):
            own = [array for array in self._samples.arrays if array.block == number]
            differs = self.initial[number] != after[number]
            for array in own:
                shape, strides = (
                    (*array.type.shape, array.type.dtype.itemsize),
                    (*array.type.strides, 1),
                )
                np.ndarray(shape, np.bool_, differs, self._offset(array), strides)[...] = False
            if differs.any() or not block.is_intact():
                return own[0].label
        return None

    def restorers(self, blocks: Collection[int]) -> Sequence[Callable[[int], None]]:
        """Return functions that put some blocks back as they were. Each takes a GPU's stream."""
        return [self._restorer(number) for number in blocks]

    def _restorer(self, number: int) -> Callable[[int], None]:
        block, image = self._blocks[number], self.initial[number]
        if not self._on_gpu[number]:
            return lambda stream: block.write(image)
        if number not in self._pristine:
            self._pristine[number] = self._allocate(image, is_on_gpu=True)
            self._pristine[number].write(image)
        source = self._pristine[number].address
        return lambda stream: streams.copy("DtoD", block.address, source, len(image), stream)

    def _allocate(self, image: Array, is_on_gpu: bool) -> GuardedMemory:
        if is_on_gpu:
            return CudaGuardedMemory(gpu_for(self._target), image.shape, UINT8)
        return CpuGuardedMemory(image.shape, UINT8, flush=True)

    def _offset(self, array: SampleArray) -> int:
        return self._starts[array.block] + array.offset

    def _array(self, array: SampleArray) -> Any:
        if self._on_gpu[array.block]:
            return on_gpu(self.address_of(array), array.type)
        return on_host(self._blocks[array.block].read(), self._offset(array), array.type)
