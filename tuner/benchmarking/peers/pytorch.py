"""PyTorch as a peer: its eager calls, and its oneDNN kernels with packed weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from tuner.benchmarking.peers.common import (
    Arrays,
    UnsupportedError,
    is_channels_last,
    require_known_op,
)
from tuner.benchmarking.race import Runner
from tuner.core.op import Array
from tuner.ops.workload import Workload

_FLOAT32 = {"dtype": "float32"}
_ACTIVATIONS = {
    "relu": torch.relu_,
    "relu6": partial(functional.relu6, inplace=True),
    "gelu": functional.gelu,
    "silu": partial(functional.silu, inplace=True),
}
_ONE_DNN_EPILOGUES: dict[str, tuple[str, list[float], str]] = {
    "none": ("none", [], ""),
    "relu": ("relu", [], ""),
    "relu6": ("hardtanh", [0.0, 6.0], ""),
    "gelu": ("gelu", [], "none"),
    "silu": ("swish", [], ""),
}


@contextmanager
def settings(threads: int) -> Iterator[None]:
    """Run PyTorch on so many threads, and without autograd."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.inference_mode():
            yield
    finally:
        torch.set_num_threads(before)


def eager(workload: Workload, inputs: Arrays, device: str = "cpu") -> Iterator[Runner]:
    """Eager calls, which on a GPU are cuDNN, cuBLAS and PyTorch's own pooling."""
    tensors = _tensors(workload, inputs, device)
    residual = tensors.get("residual")
    activation = _ACTIVATIONS.get(getattr(workload, "activation", "none"))

    def with_epilogue(layer: Callable[[], Any]) -> Any:
        y = layer() if residual is None else layer().add_(residual)
        return activation(y) if activation else y

    for layer in _layers(workload, tensors):
        call = partial(with_epilogue, layer) if activation or residual is not None else layer
        yield Runner("pytorch", call, partial(_array, workload))


def one_dnn(workload: Workload, inputs: Arrays) -> Iterator[Runner]:
    """Yield runners for oneDNN's kernels, with packed weights and the activation fused."""
    x, weight, bias = map(_tensors(workload, inputs, "cpu").get, ("x", "weight", "bias"))
    if x is None or weight is None or workload.residual:
        raise UnsupportedError("it is set up only for dense and convolution, with no residual")
    mkldnn, epilogue = torch.ops.mkldnn, _ONE_DNN_EPILOGUES[workload.activation]
    result = partial(_array, workload)
    if workload.op == "dense":
        packed = mkldnn._reorder_linear_weight(weight, workload.m)
        linear = mkldnn._linear_pointwise.default
        yield Runner("onednn", lambda: linear(x, packed, bias, *epilogue), result)
        return
    geometry = (_even_padding(workload), workload.stride, workload.dilation, workload.groups)
    packed = mkldnn._reorder_convolution_weight(weight, *geometry, x.shape)
    convolve = partial(mkldnn._convolution_pointwise.default, x, packed, bias, *geometry, *epilogue)
    # Packed weights make it answer in channels last, and NCHW must come back as NCHW.
    call = convolve if is_channels_last(workload) else lambda: convolve().contiguous()
    yield Runner("onednn", call, result)


def _layers(workload: Workload, tensors: dict[str, Any]) -> Iterator[Callable[[], Any]]:
    """Each way to compute a workload, up to its residual and activation."""
    x, weight, bias = tensors["x"], tensors.get("weight"), tensors.get("bias")
    if workload.op == "dense":
        yield lambda: functional.linear(x, weight, bias)
    elif workload.op == "group_conv2d":
        if is_channels_last(workload):
            weight = tensors["weight"].contiguous(memory_format=torch.channels_last)
        geometry = (workload.stride, _even_padding(workload), workload.dilation, workload.groups)
        yield lambda: functional.conv2d(x, weight, bias, *geometry)
    else:
        pool, size = getattr(functional, f"{workload.op}{x.ndim - 2}d"), workload.output_size
        yield lambda: pool(x, size)
        if set(size) == {1}:  # a plain reduction skips the indices that max pooling finds
            reduce, axes = torch.amax if "max" in workload.op else torch.mean, [*range(2, x.ndim)]
            yield lambda: reduce(x, axes, keepdim=True)


def _even_padding(workload: Workload) -> Any:
    if workload.padding[:2] != workload.padding[2:]:
        raise UnsupportedError("it cannot pad unevenly")
    return workload.padding[:2]


def _tensors(workload: Workload, inputs: Arrays, device: str) -> dict[str, Any]:
    """An image with channels last becomes a view, which PyTorch knows as such."""
    is_gpu_half = device == "cuda" and workload.dtype == "float16"
    require_known_op(Workload.from_dict(workload.to_dict() | _FLOAT32) if is_gpu_half else workload)
    tensors = {name: torch.tensor(array, device=device) for name, array in inputs.items()}
    if is_channels_last(workload):
        tensors |= {n: tensors[n].movedim(-1, 1) for n in ("x", "residual") if n in tensors}
    return tensors


def _array(workload: Workload, y: Any) -> Array:
    array: Array = (y.movedim(1, -1) if is_channels_last(workload) else y).cpu().numpy()
    return array
