"""ONNX Runtime's operators on weights of 4 or 8 bits, with a scale for each block."""

import math
from typing import Any

import numpy as np

from tuner.compiler.from_onnx.operators.quantised import by_block, in_whole_bytes
from tuner.compiler.from_onnx.site import Converter, Site, UnsupportedError
from tuner.compiler.nodes import Value
from tuner.core.dtypes import FLOAT32, UINT8
from tuner.core.fields import axis_of, known
from tuner.core.op import Array
from tuner.ops.low_precision import LEAST_BLOCK
from tuner.ops.quantising import as_signed, unpacked

_INT8_INPUTS = 4  # the `accuracy_level` that lets x be quantised


def _bits(s: Site) -> int:
    if (bits := s.get("bits", 4)) not in (4, 8):
        raise UnsupportedError(f"{bits} bits")
    return int(bits)


def _constant(s: Site, number: int, name: str, *shape: int) -> Array:
    """Older files have these arrays flat."""
    if not isinstance(array := s.inputs[number], np.ndarray):
        raise UnsupportedError(f"{name} known only at run time")
    if array.size != math.prod(shape):
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
    return array.reshape(shape)


def _zero_points(s: Site, outputs: int, blocks: int) -> Array | None:
    """Return the blocks' zero points, or None if each is the middle of its range."""
    if not s.has(3):
        return None
    bits = _bits(s)
    if s[3].dtype == UINT8 and bits == 4:
        zeros = unpacked(_constant(s, 3, "zero_points", outputs, -(-blocks // 2)))[:, :blocks]
    else:
        given = _constant(s, 3, "zero_points", outputs, blocks)
        if not np.isin(given, range(256)).all():
            raise UnsupportedError("zero points that are not whole numbers")
        zeros = given.astype(np.uint8)
    if (zeros == 1 << bits - 1).all():
        return None
    return zeros if bits == 4 else as_signed(zeros)


def _matmul_n_bits(s: Site) -> Any:
    x, (depth, outputs, block), bits = s[0], map(s.get, ("K", "N", "block_size")), _bits(s)
    if s.has(4) or s.get("weight_prepacked"):
        raise UnsupportedError("reordered weights")
    s.require(x.shape[-1], depth)
    blocks = -(-depth // block)
    weight = _constant(s, 1, "B", outputs, blocks, block * bits // 8).reshape(outputs, -1)
    zeros = _zero_points(s, outputs, blocks)
    constants = {
        "weight": weight if bits == 4 else as_signed(weight),
        "scales": _constant(s, 2, "scales", outputs, blocks),
    } | ({} if zeros is None else {"zero_points": zeros})
    rows = s.reshape(x, [range(len(x.shape) - 1), [len(x.shape) - 1]])
    if short := blocks * block - depth:
        rows = s.apply("pad", rows, before=[0, 0], after=[0, short])
    y = s.apply(
        "dense",
        rows,
        *(Value.constant(name, array) for name, array in constants.items()),
        *filter(None, [s.optional(5)]),
        weight_dtype=f"int{bits}",
        block=block,
        weight_zeros=zeros is not None,
        quantize_input="block" if s.get("accuracy_level") == _INT8_INPUTS else "none",
    )
    return s.view(y, *x.shape[:-1], outputs)


def _is_like_a_weight(s: Site, block: int) -> bool:
    """Whether a table of bytes is one that a 4-bit dense layer could read too."""
    table, scale = s[0], s[2]
    tables = (s[number] for number in (0, 2, 3) if s.has(number))
    if _bits(s) != 4 or any(given.data is None or len(given.shape) != 2 for given in tables):
        return False
    fits = (scale.shape[0], scale.shape[1] * block) == (table.shape[0], 2 * table.shape[1])
    return fits and scale.dtype == FLOAT32 and block % LEAST_BLOCK == 0


def _gather_blocks(s: Site) -> Any:
    """Convert a gather from a quantised table. Only the rows that are looked up are widened."""
    given = s.inputs[0]
    is_bytes = given is not None and str(given.dtype) == "uint8"
    s = in_whole_bytes(s)
    table, indices = s[0], s[1]
    gathered, axis = (
        axis_of(table.shape, s.get(*setting))
        for setting in (("gather_axis", 0), ("quantize_axis", 1))
    )
    if gathered == axis:
        raise UnsupportedError("blocks along the gathered axis")
    block = s.get("block_size", 128)
    if is_bytes and gathered == 0 and _is_like_a_weight(s, block):
        zeros = _zero_points(s, *known(s[2].shape))
        parameters = [] if zeros is None else [Value.constant("zero_points", zeros)]
        return s.apply("tuner.gather_blocks", table, s[2], *parameters, indices, block=block)

    def looked_up(number: int) -> Any:
        found = s.apply("tuner.gather", s[number], indices, axis=gathered)
        is_packed = is_bytes and found.dtype == UINT8 and _bits(s) == 4
        return s.apply("tuner.unpack_nibbles", found) if is_packed else found

    x, scale = looked_up(0), looked_up(2)
    if s.has(3):
        zero = looked_up(3)
        if zero.shape != scale.shape:  # an odd number of blocks leaves half a byte
            zero = s.apply("slice", zero, slices=[(0, n, 1) for n in scale.shape])
    else:
        middle = 1 << _bits(s) - 1 if is_bytes else 0
        zero = Value.constant("zero", np.array(middle, x.dtype.numpy))
    axis += len(indices.shape) - 1 if axis > gathered else 0
    return by_block(s, "tuner.dequantize", [x, scale, zero], axis, block)


OPERATORS: dict[str, Converter] = {
    "com.microsoft.GatherBlockQuantized": _gather_blocks,
    "com.microsoft.MatMulNBits": _matmul_n_bits,
}
