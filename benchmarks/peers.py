"""The libraries that our kernels race, each set up in its fastest way for a workload."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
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


def peers(workload: tuner.Workload, inputs: Arrays, threads: int) -> list[Runner]:
    if workload.op in ("dense", "group_conv2d") and workload.activation != "none":
        raise tuner.InputError(f"the peers are not set up for an activation, as {workload} has")
    torch.set_num_threads(threads)
    return [*_pytorch(workload, inputs), *_onnx_runtime(workload, inputs, threads)]


def _is_channels_last(workload: tuner.Workload) -> bool:
    return workload.op != "dense" and workload.fields.channels_last


def _pytorch(workload: tuner.Workload, inputs: Arrays) -> Iterator[Runner]:
    x, weight, bias = (
        torch.tensor(inputs[n]) if n in inputs else None for n in ("x", "weight", "bias")
    )
    is_last = _is_channels_last(workload)
    x = x.movedim(-1, 1) if is_last else x  # a view, which PyTorch knows as channels last
    mkldnn = torch.ops.mkldnn

    def result(y: torch.Tensor) -> np.ndarray:
        return (y.movedim(1, -1) if is_last else y).numpy()

    if workload.op == "dense":
        packed = mkldnn._reorder_linear_weight(weight, workload.m)
        linear = mkldnn._linear_pointwise.default
        yield Runner("oneDNN", lambda: linear(x, packed, bias, "none", [], ""), result)
        yield Runner("PyTorch", lambda: functional.linear(x, weight, bias), result)
    elif workload.op == "group_conv2d":
        if workload.padding[:2] != workload.padding[2:]:
            raise tuner.InputError(f"PyTorch cannot pad unevenly, as {workload} does")
        padding, stride, dilation = workload.padding[:2], workload.stride, workload.dilation
        geometry = (list(padding), list(stride), list(dilation), workload.groups)
        packed = mkldnn._reorder_convolution_weight(weight, *geometry, list(x.shape))
        convolve = mkldnn._convolution_pointwise.default
        # Packed weights make oneDNN answer in channels last; NCHW must come back as NCHW.
        restore = (lambda y: y) if is_last else torch.Tensor.contiguous
        yield Runner(
            "oneDNN", lambda: restore(convolve(x, packed, bias, *geometry, "none", [], "")), result
        )
        weight = weight.contiguous(memory_format=torch.channels_last) if is_last else weight
        arguments = (weight, bias, stride, padding, dilation, workload.groups)
        yield Runner("PyTorch", lambda: functional.conv2d(x, *arguments), result)
    else:
        pool, size = getattr(functional, f"{workload.op}{x.ndim - 2}d"), workload.output_size
        yield Runner("PyTorch", lambda: pool(x, size), result)
        if set(size) == {1}:  # a plain reduction skips the indices that max pooling finds
            reduce, axes = (
                torch.amax if "max" in workload.op else torch.mean,
                list(range(2, x.ndim)),
            )
            yield Runner("PyTorch", lambda: reduce(x, axes, keepdim=True), result)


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
