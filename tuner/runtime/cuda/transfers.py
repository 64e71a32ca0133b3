"""Checks the arrays of one call on a GPU, and moves them there and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tuner.core.dtypes import DType, as_dtype
from tuner.core.errors import ArrayError
from tuner.core.op import Array
from tuner.runtime.arguments import as_array, check_output, cuda_interface
from tuner.runtime.cuda import streams
from tuner.runtime.cuda.arrays import ALIGNMENT, GpuArray, GpuView, download
from tuner.runtime.cuda.driver import ordinal_of
from tuner.runtime.cuda.gpu import Gpu


class Transfers:
    """The work is all in the caller's stream.

    NumPy arrays are copied, and GPU arrays are not. The context must be current throughout.
    """

    def __init__(self, gpu: Gpu, stream: object) -> None:
        self._gpu, self.stream_owner = gpu, stream
        self.stream = streams.stream_handle(stream, self._gpu.ordinal)
        self.has_gpu_inputs = False
        self.has_run = False
        self._reads_the_host = False  # whose memory, if it is pinned, is read only later
        self._temporaries: list[GpuArray] = []
        self._joined = {self.stream}  # streams whose work is ordered with ours, before and after

    def end(self) -> None:
        """Order the work before whatever the caller does next."""
        # Freeing a temporary needs its work done; and what is bound must suit any later stream.
        if self._temporaries or self._reads_the_host or not self.has_run:
            streams.synchronize(self.stream)
        else:
            for stream in self._joined - {self.stream}:
                streams.wait_for(self.stream, stream)

    def input(self, name: str, value: Any, dtype: DType) -> GpuView | Array:
        if (interface := cuda_interface(name, value)) is None:
            return as_array(name, value, dtype)
        self.has_gpu_inputs = True
        return self._view(name, interface, dtype)

    def output(
        self, name: str, value: Any, dtype: DType, others: Mapping[str, Any]
    ) -> GpuView | Array:
        if (interface := cuda_interface(name, value)) is None:
            on_host = {key: array for key, array in others.items() if isinstance(array, np.ndarray)}
            return check_output(name, value, dtype, on_host)
        view = self._view(name, interface, dtype)
        if view.is_read_only:
            raise ArrayError(f"{name} is read-only")
        if not view.is_usable:
            raise ArrayError(f"{name} must be contiguous and aligned to {ALIGNMENT} bytes")
        for other, array in others.items():
            span = array.span if isinstance(array, GpuView) else range(0)
            if max(span.start, view.span.start) < min(span.stop, view.span.stop):
                raise ArrayError(f"{name} overlaps {other}")
        return view

    def on_host(self, array: GpuView | Array) -> Array:
        return self._gather(array) if isinstance(array, GpuView) else array

    def empty(self, shape: tuple[int, ...], dtype: DType) -> GpuArray:
        self.refuse_in_a_graph()
        array = GpuArray(self._gpu, shape, dtype, self.stream)
        array.stream_owner = self.stream_owner
        return array

    def readable(self, array: GpuView | Array, keep: bool) -> GpuView | GpuArray:
        if isinstance(array, GpuView) and array.is_usable and not keep:
            return array
        copy = self._temporary(array)
        self.copy_to(copy.address, array)
        return copy

    def copy_to(self, address: int, array: GpuView | Array) -> None:
        """Queue a contiguous copy of an array."""
        if isinstance(array, GpuView) and array.is_contiguous:
            streams.copy("DtoD", address, array.address, len(array.span), self.stream)
        elif 0 not in array.shape:
            self.refuse_in_a_graph()
            self._reads_the_host = True
            host = np.ascontiguousarray(self.on_host(array))
            streams.copy("HtoD", address, host.ctypes.data, host.nbytes, self.stream)

    def copy_from(self, address: int, array: GpuView | Array) -> None:
        """Fill a contiguous array. One on the host is complete on return."""
        if isinstance(array, GpuView):
            streams.copy("DtoD", array.address, address, len(array.span), self.stream)
        else:
            self.download(array, address)

    def writable(self, array: GpuView | Array) -> GpuView | GpuArray:
        return array if isinstance(array, GpuView) else self._temporary(array)

    def result(self, written: GpuView | GpuArray, out: GpuView | Array | None) -> Any:
        if isinstance(out, GpuView) or (out is None and self.has_gpu_inputs):
            return written
        host = np.empty(written.shape, written.dtype) if out is None else out
        self.download(host, written.address)
        return host

    def _view(self, name: str, interface: dict[str, Any], dtype: DType) -> GpuView:
        view = GpuView.of(name, interface, dtype)
        if view.span and (ordinal := ordinal_of(view.address)) not in (None, self._gpu.ordinal):
            raise ArrayError(
                f"{name} is on cuda:{ordinal}, and the kernel on cuda:{self._gpu.ordinal}"
            )
        if view.stream is not None:
            self._join(view.stream or streams.LEGACY_STREAM)
        return view

    def _join(self, stream: int) -> None:
        # What was queued before a capture is no part of the graph, which cannot wait for it.
        if stream not in self._joined and not streams.is_capturing(self.stream):
            streams.wait_for(stream, self.stream)
            self._joined.add(stream)

    def _temporary(self, like: GpuView | Array) -> GpuArray:
        self._temporaries.append(self.empty(like.shape, as_dtype(like.dtype)))
        return self._temporaries[-1]

    def _gather(self, view: GpuView) -> Array:
        """Copy an array to the host, whatever its strides and alignment."""
        if not view.span:
            return np.empty(view.shape, view.dtype)
        memory = np.empty(len(view.span), np.uint8)
        self.download(memory, view.span.start)
        return np.ndarray(
            view.shape, view.dtype, memory, view.address - view.span.start, view.strides
        )

    def download(self, host: Array, address: int) -> None:
        if host.size:
            self.refuse_in_a_graph()
            download(host, address, self.stream)

    def refuse_in_a_graph(self) -> None:
        """Raise if the stream is being captured.

        The driver's own refusal would spoil the capture.
        """
        if streams.is_capturing(self.stream):
            advice = (
                "bind the weights and any indices first, and pass `out` and contiguous GPU arrays"
            )
            raise ArrayError(f"a CUDA graph cannot hold a call that copies or allocates; {advice}")
