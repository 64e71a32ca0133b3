"""The models whose workloads, logs and lock files are recorded for each release.

A release's ONNX file is kept with it. The PyTorch modules cannot be, so add to them only.
"""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

TYPICAL = {"image": [1, 3, 16, 16]}


def onnx_network():
    """Each fusion and each tuned family, with a batch, height and width known only at run time."""
    rng, nodes, weights = np.random.default_rng(0), [], []

    def weight(*shape, around=0.0):
        array = (around + rng.standard_normal(shape) / 8).astype(np.float32)
        weights.append(numpy_helper.from_array(array, f"weight{len(weights)}"))
        return weights[-1].name

    def apply(op, *inputs, **attributes):
        nodes.append(helper.make_node(op, inputs, [f"{op}{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def conv(x, inputs, outputs, size, stride=1, group=1):
        geometry = {"pads": [size // 2] * 4, "strides": [stride] * 2, "group": group}
        y = apply("Conv", x, weight(outputs, inputs // group, size, size), **geometry)
        return apply("BatchNormalization", y, *(weight(outputs, around=a) for a in (1, 0, 0, 1)))

    x = apply("Relu", conv("image", 3, 16, 3))
    x = apply("Relu", apply("Add", conv(x, 16, 16, 3), x))
    x = apply("Add", conv(conv(x, 16, 16, 3, stride=2, group=16), 16, 24, 1), conv(x, 16, 24, 1, 2))
    x = conv(x, 24, 24, 3, group=4)
    x = apply("Flatten", apply("GlobalAveragePool", apply("Mul", x, apply("Sigmoid", x))))
    y = apply("Softmax", apply("Gemm", x, weight(10, 24), weight(10), transB=1))
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, ["n", 3, "h", "w"])
    result = helper.make_tensor_value_info(y, TensorProto.FLOAT, ["n", 10])
    graph = helper.make_graph(nodes, "network", [image], [result], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def torch_workloads(db, **options):
    """What the PyTorch back end asks the log for, by the model's name."""
    import torch

    import tuner
    from benchmarks.torch_networks import CASES, load

    tuner.torch_report(clear=True)  # of what this process compiled before
    asked = {}
    for name in CASES:
        torch.compiler.reset()
        case = load(name, is_small=True)
        with torch.no_grad():
            torch.compile(case.module, backend="tuner", options={"db": db, **options})(
                case.calls[0]
            )
        report = tuner.torch_report(clear=True)
        asked[name] = sorted({entry.schedule.workload.key for entry in report if entry.schedule})
    return asked
