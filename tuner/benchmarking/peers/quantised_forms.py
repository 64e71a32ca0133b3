"""Writes a layer with integer weights in ONNX, in each way for which a peer has fast kernels."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import helper

from tuner.benchmarking.peers.common import Arrays, UnsupportedError
from tuner.ops.low_precision import BYTES, LowPrecisionOp
from tuner.ops.quantising import as_signed, packed_nibbles, quantized

Spelling = tuple[list[Any], Arrays]
"""The nodes that compute an output from "x", and their constants."""

_BOUNDS = {"relu": (0, np.inf), "relu6": (0, 6)}


def spellings(
    op: LowPrecisionOp, given: Arrays, operator: tuple[str, dict[str, Any]], output: str
) -> Iterator[Spelling]:
    """The result is activated only if it has 8 bits."""
    is_narrow = op.output_format in BYTES
    if "int" not in op.weight_format or op.output_format == "int32":
        raise UnsupportedError("it is not set up for these formats")
    if is_narrow and (op.residual or op.activation not in ("none", *_BOUNDS)):
        raise UnsupportedError("it cannot fuse all of this into an 8-bit layer")
    if not op.is_integer:
        yield _in_blocks(op, given, output)
        return
    zeros = np.zeros(len(given["weight"]), given["weight"].dtype)
    constants, clips = {"weight_zero": zeros} | given, []
    if is_narrow and op.activation != "none":
        for name, bound in zip(("least", "most"), _BOUNDS[op.activation], strict=True):
            steps = quantized(np.array(bound), given["y_scale"], given["y_zero"], op.output_format)
            constants[name] = steps.astype(op.output_format)
        clips, output = [helper.make_node("Clip", ["steps", "least", "most"], [output])], "steps"
    if op.quantize_input == "tensor":
        if op.name != "dense" or is_narrow:
            raise UnsupportedError("it is not set up to quantise this layer's input")
        inputs = ["x", "weight", "weight_scale", "weight_zero", *["bias"] * op.bias]
        node = _microsoft("DynamicQuantizeMatMul", inputs, output)
        yield [node], constants | {"weight": given["weight"].T}
        return
    constants["bias_scale"] = given["x_scale"] * given["weight_scale"]
    if op.bias:
        constants["bias"] = np.rint(given["bias"] / constants["bias_scale"]).astype(np.int32)
    yield [*_in_pairs(op, operator, output), *clips], constants
    kind, attributes = operator
    operands, bias = [*_with_parameters("x"), *_with_parameters("weight")], ["bias"] * op.bias
    rounding = ["y_scale", "y_zero"] if is_narrow else []
    if kind == "Gemm":
        node = _microsoft("QGemm", [*operands, *(bias or [""]), *rounding], output, **attributes)
        yield [node, *clips], constants
    elif is_narrow:
        node = helper.make_node(
            "QLinearConv", [*operands, *rounding, *bias], [output], **attributes
        )
        yield [node, *clips], constants


def _with_parameters(name: str) -> list[str]:
    return [name, f"{name}_scale", f"{name}_zero"]


def _microsoft(kind: str, inputs: list[str], output: str, **attributes: Any) -> Any:
    return helper.make_node(kind, inputs, [output], domain="com.microsoft", **attributes)


def _in_pairs(op: LowPrecisionOp, operator: tuple[str, dict[str, Any]], output: str) -> list[Any]:
    """As in a QDQ file."""
    kind, attributes = operator
    operands = [
        _with_parameters("x"),
        _with_parameters("weight"),
        *[["bias", "bias_scale"]] * op.bias,
    ]
    real = [f"real_{names[0]}" for names in operands]
    nodes = [
        helper.make_node("DequantizeLinear", names, [result], axis=0)
        for names, result in zip(operands, real, strict=True)
    ]
    if op.output_format not in BYTES:
        return [*nodes, helper.make_node(kind, real, [output], **attributes)]
    rounding = helper.make_node("QuantizeLinear", ["real_y", "y_scale", "y_zero"], [output])
    return [*nodes, helper.make_node(kind, real, ["real_y"], **attributes), rounding]


def _in_blocks(op: LowPrecisionOp, given: Arrays, output: str) -> Spelling:
    (outputs, depth), block, bits = op.weight_shape(), op.block, int(op.weight_format[3:])
    if not block:
        raise UnsupportedError("it takes a float x with integer weights only in blocks")
    weight, zeros = given["weight"], given.get("weight_zero")
    if bits == 8:  # the operator's are unsigned
        weight = as_signed(weight.view(np.uint8))
        zeros = None if zeros is None else as_signed(zeros.view(np.uint8))
    elif zeros is not None:
        zeros = packed_nibbles(np.pad(zeros, ((0, 0), (0, depth // block % 2))))
    constants = given | {"weight": weight.view(np.uint8).reshape(outputs, depth // block, -1)}
    constants["weight_scale"] = given["weight_scale"].astype(np.float32)  # as x is
    constants |= {} if zeros is None else {"weight_zero": zeros.view(np.uint8)}
    inputs = ["x", "weight", "weight_scale", "weight_zero" * op.weight_zeros, "", "bias" * op.bias]
    sizes = {"K": depth, "N": outputs, "bits": bits, "block_size": block}
    level = 4 if op.quantize_input == "block" else 0
    return [_microsoft("MatMulNBits", inputs, output, **sizes, accuracy_level=level)], constants
