"""A kernel loaded onto a GPU."""

import threading
from collections.abc import Mapping

from tuner.codegen.artifact import Artifact, Binary
from tuner.codegen.buffer import Buffer
from tuner.codegen.cuda_c import MAX_BLOCKS
from tuner.codegen.signature import PackerSignature
from tuner.core.errors import ArrayError
from tuner.core.tensor_type import Sizes
from tuner.runtime.compilation import compile
from tuner.runtime.cuda.gpu import Gpu
from tuner.runtime.cuda.launches import Code, PreparedLaunch
from tuner.runtime.cuda.scratch import ALIGNMENT, Scratch
from tuner.runtime.cuda.streams import LEGACY_STREAM


class CudaModule:
    """A `Module` whose launches are queued in a stream."""

    def __init__(self, artifact: Artifact, gpu: Gpu, binary: Binary | None = None) -> None:
        self.signature, self.launches = artifact.signature, artifact.launches
        self.gpu, self.scratch = gpu, Scratch(gpu)
        self.lock = threading.Lock()  # so that two threads' stages cannot mix in one stream
        launches = {launch.name: launch for group in self.launches.values() for launch in group}
        if launches:
            self.code = Code(gpu, (binary or compile(artifact)).image, [*launches])
        for name, launch in launches.items():
            if launch.dynamic_shared:
                with gpu.current():
                    self.code.allow_shared(name, launch.dynamic_shared)

    def launch(
        self,
        addresses: Mapping[Buffer, int],
        sizes: Mapping[str, int] = {},
        packer: PackerSignature | None = None,
    ) -> None:
        with self.gpu.current():
            PreparedCall(self, addresses, sizes, packer).enqueue(LEGACY_STREAM)


class PreparedCall:
    """A kernel's launches, or a packer's, at some sizes.

    It supplies the scratch buffers that `addresses` lacks. Others may be given later, at their
    `places`, under the module's lock.
    """

    def __init__(
        self,
        module: CudaModule,
        addresses: Mapping[Buffer, int],
        sizes: Sizes,
        packer: PackerSignature | None = None,
    ) -> None:
        self._launches: list[tuple[PreparedLaunch, tuple[Buffer, ...]]] = []
        for launch in module.launches[packer.source if packer else None]:
            if (blocks := launch.blocks(sizes)) > MAX_BLOCKS:
                raise ArrayError(f"this size needs {blocks} blocks, more than one grid holds")
            if blocks:
                arguments = [addresses.get(buffer, 0) for buffer in launch.buffers]
                arguments += [sizes.get(name, 0) for name in launch.sizes]
                grid, shared = (blocks, launch.stage.block), launch.dynamic_shared
                prepared = PreparedLaunch(module.code, launch.name, grid, arguments, shared)
                self._launches.append((prepared, tuple(launch.buffers)))
        self._scratch, self._scratch_bytes, self._offsets = module.scratch, 0, []
        for buffer in module.signature.scratch:
            if buffer not in addresses and (places := self.places(buffer)):
                self._offsets += [(*place, self._scratch_bytes) for place in places]
                lines = -(-buffer.type.nbytes(sizes) // ALIGNMENT)
                self._scratch_bytes += lines * ALIGNMENT

    @property
    def launches(self) -> list[PreparedLaunch]:
        """The prepared launches. They can run alone if `addresses` had the scratch buffers too."""
        return [launch for launch, _ in self._launches]

    def places(self, buffer: Buffer) -> list[tuple[PreparedLaunch, int]]:
        """Each launch that takes a buffer, with the number of that argument."""
        return [(launch, own.index(buffer)) for launch, own in self._launches if buffer in own]

    def enqueue(self, stream: int) -> None:
        """The context must be current."""
        if self._scratch_bytes:
            self._scratch.lend(stream, self._scratch_bytes, self._enqueue_with)
        else:
            for launch, _ in self._launches:
                launch(stream)

    def _enqueue_with(self, stream: int, scratch: int) -> None:
        for launch, number, offset in self._offsets:
            launch.arguments[number] = scratch + offset
        for launch, _ in self._launches:
            launch(stream)
