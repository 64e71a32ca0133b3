"""The libraries that our kernels race, each set up in its fastest way for a workload."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch.nn import functional

import tuner

Arrays = dict[str, np.ndarray]


@dataclass
class Runner:
    """`call` is timed. `result` turns what it returns into the workload's own layout."""

    library: str
    call: Callable[[], Any]
    result: Callable[[Any], np.ndarray] = np.asarray


def cpu_peers(workload: tuner.Workload, inputs: Arrays, threads: int) -> list[Runner]:
    torch.set_num_threads(threads)
    eager = list(pytorch(workload, inputs, "cpu"))
    return [*_one_dnn(workload, inputs), *eager, *_onnx_runtime(workload, inputs, threads)]


def pytorch(workload: tuner.Workload, inputs: Arrays, device: str) -> Iterator[Runner]:
    """Eager calls, which on a GPU are cuDNN, cuBLAS and PyTorch's own pooling."""
    if getattr(workload, "activation", "none") != "none":
        raise tuner.InputError(f"the peers are not set up for an activation, as {workload} has")
    (x, weight, bias), result = _tensors(workload, inputs, device), partial(_array, workload)
    if workload.op == "dense":
        yield Runner("PyTorch", lambda: functional.linear(x, weight, bias), result)
    elif workload.op == "group_conv2d":
        if workload.padding[:2] != workload.padding[2:]:
            raise tuner.InputError(f"PyTorch cannot pad unevenly, as {workload} does")
        if _is_channels_last(workload):
            weight = weight.contiguous(memory_format=torch.channels_last)
        geometry = (workload.stride, workload.padding[:2], workload.dilation, workload.groups)
        yield Runner("PyTorch", lambda: functional.conv2d(x, weight, bias, *geometry), result)
    else:
        pool, size = getattr(functional, f"{workload.op}{x.ndim - 2}d"), workload.output_size
        yield Runner("PyTorch", lambda: pool(x, size), result)
        if set(size) == {1}:  # a plain reduction skips the indices that max pooling finds
            reduce, axes = torch.amax if "max" in workload.op else torch.mean, [*range(2, x.ndim)]
            yield Runner("PyTorch", lambda: reduce(x, axes, keepdim=True), result)


def _one_dnn(workload: tuner.Workload, inputs: Arrays) -> Iterator[Runner]:
    """With packed weights."""
    (x, weight, bias), result = _tensors(workload, inputs, "cpu"), partial(_array, workload)
    mkldnn, epilogue = torch.ops.mkldnn, ("none", [], "")
    if workload.op == "dense":
        packed = mkldnn._reorder_linear_weight(weight, workload.m)
        linear = mkldnn._linear_pointwise.default
        yield Runner("oneDNN", lambda: linear(x, packed, bias, *epilogue), result)
    elif workload.op == "group_conv2d":
        geometry = (workload.padding[:2], workload.stride, workload.dilation, workload.groups)
        packed = mkldnn._reorder_convolution_weight(weight, *geometry, x.shape)
        convolve = partial(
            mkldnn._convolution_pointwise.default, x, packed, bias, *geometry, *epilogue
        )
        # Packed weights make it answer in channels last, and NCHW must come back as NCHW.
        call = convolve if _is_channels_last(workload) else lambda: convolve().contiguous()
        yield Runner("oneDNN", call, result)


def _is_channels_last(workload: tuner.Workload) -> bool:
    return getattr(workload.fields, "channels_last", False)


def _tensors(workload: tuner.Workload, inputs: Arrays, device: str) -> list[Any]:
    """x, weight and bias. An x with channels last is a view, which PyTorch knows as such."""
    x, *rest = (torch.tensor(array, device=device) for array in inputs.values())
    return [x.movedim(-1, 1) if _is_channels_last(workload) else x, *rest, None, None][:3]


def _array(workload: tuner.Workload, y: torch.Tensor) -> np.ndarray:
    return (y.movedim(1, -1) if _is_channels_last(workload) else y).cpu().numpy()


def _onnx_runtime(workload: tuner.Workload, inputs: Arrays, threads: int) -> Iterator[Runner]:
    """ONNX has only channels first, so for channels last it runs both ways: on its own layout,
    and between transposes that it folds into its reordering."""
    node, x = _onnx_node(workload, inputs), inputs["x"]
    if node is None:
        return
    if not _is_channels_last(workload):
        yield Runner("ONNX Runtime", _session([node("x", "y")], inputs, threads))
        return
    own_layout = inputs | {"x": np.ascontiguousarray(np.moveaxis(x, -1, 1))}
    call = _session([node("x", "y")], own_layout, threads)
    yield Runner("ONNX Runtime", call, lambda y: np.moveaxis(y, 1, -1))
    nodes = [
        helper.make_node(
            "Transpose", ["x"], ["first"], perm=[0, x.ndim - 1, *range(1, x.ndim - 1)]
        ),
        node("first", "result"),
        helper.make_node("Transpose", ["result"], ["y"], perm=[0, *range(2, x.ndim), 1]),
    ]
    yield Runner("ONNX Runtime", _session(nodes, inputs, threads))


def _onnx_node(
    workload: tuner.Workload, inputs: Arrays
) -> Callable[[str, str], onnx.NodeProto] | None:
    attributes: dict[str, Any] = {}
    if workload.op == "dense":
        kind, attributes = "Gemm", {"transB": 1}
    elif workload.op == "group_conv2d":
        kind = "Conv"
        attributes = {"strides": workload.stride, "pads": workload.padding}
        attributes |= {"dilations": workload.dilation, "group": workload.groups}
    else:
        kind = "MaxPool" if "max" in workload.op else "AveragePool"
        windows = list(map(_regular_windows, workload.fields.in_size, workload.output_size))
        if None in windows:
            return None
        if set(workload.output_size) == {1}:
            kind = f"Global{kind}"
        else:
            attributes = dict(
                zip(("kernel_shape", "strides"), zip(*windows, strict=True), strict=True)
            )
    return lambda x, y: helper.make_node(kind, [x, *list(inputs)[1:]], [y], **attributes)


def _regular_windows(size: int, windows: int) -> tuple[int, int] | None:
    """The length and stride of an ordinary pool with the same windows, if there is one."""
    stride = size // windows
    length = size - (windows - 1) * stride
    spans = [(i * size // windows, -(-(i + 1) * size // windows)) for i in range(windows)]
    is_regular = spans == [(i * stride, i * stride + length) for i in range(windows)]
    return (length, stride) if stride and is_regular else None


def _session(nodes: list[onnx.NodeProto], inputs: Arrays, threads: int) -> Callable[[], np.ndarray]:
    graph = helper.make_graph(
        nodes,
        "peer",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, inputs["x"].shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in inputs.items() if name != "x"],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )

    # Bound memory on both sides, aligned as ours is, so that a call neither copies nor allocates.
    x = torch.tensor(inputs["x"]).numpy()
    y = torch.tensor(session.run(None, {"x": x})[0]).numpy()
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)

    def call() -> np.ndarray:
        session.run_with_iobinding(binding)
        return y

    return call
