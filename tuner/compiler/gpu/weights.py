"""A model's constants on a GPU."""

from typing import cast

from tuner.codegen.signature import PackerSignature
from tuner.compiler.graph import Graph
from tuner.compiler.nodes import Value
from tuner.compiler.weights import PackedWeights, Weights
from tuner.core.op import Array
from tuner.runtime.cuda.arrays import GpuArray
from tuner.runtime.cuda.gpu import Gpu
from tuner.runtime.cuda.invocation import CudaInvocation
from tuner.runtime.cuda.module import CudaModule
from tuner.runtime.cuda.transfers import Transfers


class GpuWeights(Weights[GpuArray]):
    """Uploads and packs constants. Each is complete when returned, so any stream may read it."""

    def __init__(self, graph: Graph, shared: PackedWeights, gpu: Gpu) -> None:
        super().__init__(graph, shared)
        self.gpu, self._uploaded = gpu, dict[Value, GpuArray]()

    def plain(self, value: Value) -> GpuArray:
        if value not in self._uploaded:
            self._uploaded[value] = self.upload(self.original(value))
        return self._uploaded[value]

    def upload(self, array: Array) -> GpuArray:
        with self.gpu.current():
            transfers = Transfers(self.gpu, None)
            copy = transfers.readable(array, keep=True)
            transfers.end()
        return cast("GpuArray", copy)

    def _pack(self, module: CudaModule, packer: PackerSignature, source: Array) -> GpuArray:
        with self.gpu.current():
            call = CudaInvocation(module, None)
            packed = call.empty(packer.packed.type.extents(), packer.packed.type.dtype)
            call.pack(packer, call.readable(source, keep=False), packed, {})
            call.end()
        return packed
