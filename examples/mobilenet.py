"""Write MobileNetV2 as an ONNX file, with random weights, so that the demo downloads no model.

python examples/mobilenet.py mobilenet.onnx
"""

import sys
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

# For each stage: its expansion, its channels, its number of blocks, and its first block's stride.
STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]

rng, nodes, constants = np.random.default_rng(0), [], []


def constant(array: Any) -> str:
    constants.append(numpy_helper.from_array(np.float32(array), f"constant{len(constants)}"))
    return constants[-1].name


def layer_weights(*shape: int) -> tuple[str, str]:
    """Return a weight and a bias, scaled so that activations neither vanish nor saturate."""
    weight = rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
    return constant(weight), constant(0.1 * rng.standard_normal(shape[0]))


def node(op: str, *inputs: str, **attributes: Any) -> str:
    name = f"{op.lower()}{len(nodes)}"
    nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
    return name


def conv(x: str, before: int, after: int, kernel: int = 1, stride: int = 1, group: int = 1) -> str:
    weights = layer_weights(after, before // group, kernel, kernel)
    return node("Conv", x, *weights, strides=[stride] * 2, pads=[kernel // 2] * 4, group=group)


def relu6(x: str) -> str:
    return node("Clip", x, constant(0), constant(6))


def inverted_residual(x: str, before: int, after: int, expansion: int, stride: int) -> str:
    wide = before * expansion
    y = relu6(conv(x, before, wide)) if expansion > 1 else x
    y = conv(relu6(conv(y, wide, wide, 3, stride, group=wide)), wide, after)
    return node("Add", x, y) if (before, stride) == (after, 1) else y


x, channels = relu6(conv("image", 3, 32, 3, 2)), 32
for expansion, width, blocks, stride in STAGES:
    for block in range(blocks):
        x = inverted_residual(x, channels, width, expansion, 1 if block else stride)
        channels = width
x = node("Flatten", node("GlobalAveragePool", relu6(conv(x, channels, 1280))))
scores = node("Gemm", x, *layer_weights(1000, 1280), transB=1)

inputs = [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 3, 224, 224])]
outputs = [helper.make_tensor_value_info(scores, onnx.TensorProto.FLOAT, [1, 1000])]
graph = helper.make_graph(nodes, "mobilenet", inputs, outputs, constants)
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
onnx.save(model, sys.argv[1])
