"""Matrix products."""

import math
import string
from collections.abc import Sequence
from typing import Any

from tuner.compiler.from_onnx.site import Converter, Site
from tuner.compiler.nodes import Value
from tuner.core.dims import is_known
from tuner.core.tensor_type import TensorType


def transposed(s: Site, x: Value) -> Any:
    """Return x with its last two axes swapped."""
    rank = len(x.shape)
    if x.data is None:
        return s.apply("transpose", x, axes=[*range(rank - 2), rank - 1, rank - 2])
    shape = (*x.shape[:-2], x.shape[-1], x.shape[-2])
    return Value(x.name, TensorType(shape, x.dtype), x.data.swapaxes(-1, -2))


def _linear(s: Site, x: Value, weight: Value) -> Any:
    """Apply `dense` to an x of any rank."""
    rank = len(x.shape)
    if 0 in weight.shape:
        return s.apply("matmul", x, transposed(s, weight))
    if rank == 2:
        return s.apply("dense", x, weight)
    y = s.apply("dense", s.reshape(x, [range(rank - 1), [rank - 1]]), weight)
    return s.apply("reshape", y, to=[*x.shape[:-1], y.shape[1]])


def _gemm(s: Site) -> Any:
    x = transposed(s, s[0]) if s.get("transA") else s[0]
    weight = s[1] if s.get("transB") else transposed(s, s[1])
    s.require(x.shape[-1], weight.shape[-1])
    y, alpha, beta = _linear(s, x, weight), s.get("alpha", 1), s.get("beta", 1)
    y = y if alpha == 1 else s.apply("multiply", y, alpha)
    if not s.has(2) or beta == 0:
        return y
    return s.apply("add", y, s[2] if beta == 1 else s.apply("multiply", s[2], beta))


def matmul(s: Site, x: Value, weight: Value) -> Any:
    if len(weight.shape) != 2 or not is_known([*weight.shape, *x.shape[-1:]]):
        return s.apply("matmul", x, weight)
    return _linear(s, x, transposed(s, weight))


def _einsum(s: Site) -> Any:
    operands = s.values()
    letters, output = _subscripts(s.get("equation"), operands)
    if len(operands) != 2 or not _is_product(letters[0], letters[1], output):
        return s.apply("tuner.einsum", *operands, equation=f"{','.join(letters)}->{output}")
    (a, b), (left, right) = operands, letters
    batch = [c for c in output if c in left and c in right]
    rows, columns = ([c for c in output if c not in other] for other in (right, left))
    summed = [c for c in left if c not in output]

    def matrices(x: Value, own: str, *groups: Sequence[str]) -> Value:
        extents = dict(zip(own, x.shape, strict=True))
        moved = s.transpose(x, [own.index(c) for group in (batch, *groups) for c in group])
        sides = (math.prod(extents[c] for c in group) for group in groups)
        return s.view(moved, *moved.shape[: len(batch)], *sides)

    y = matmul(s, matrices(a, left, rows, summed), matrices(b, right, summed, columns))
    extents, order = dict(zip(left + right, a.shape + b.shape, strict=True)), batch + rows + columns
    y = s.view(y, *y.shape[: len(batch)], *(extents[c] for c in rows + columns))
    return s.transpose(y, [order.index(c) for c in output])


def _subscripts(equation: str, operands: Sequence[Value]) -> tuple[list[str], str]:
    """The letters of each operand and of the output, with unused ones in place of `...`."""
    given, arrow, output = "".join(equation.split()).partition("->")
    spare = "".join(c for c in string.ascii_letters if c not in equation)
    terms = given.split(",")
    counts = [
        len(x.shape) - len(t.replace("...", "")) for t, x in zip(terms, operands, strict=True)
    ]
    dots = spare[: max(counts)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    letters = [t.replace("...", dots[len(dots) - n :]) for t, n in zip(terms, counts, strict=True)]
    return letters, output.replace("...", dots)


def _is_product(left: str, right: str, output: str) -> bool:
    """Whether it is a batch of matrix products, once the axes are in order."""
    has_repeats = any(len(set(letters)) < len(letters) for letters in (left, right, output))
    return not has_repeats and {*left} ^ {*right} <= {*output} <= {*left, *right}


OPERATORS: dict[str, Converter] = {
    "Einsum": _einsum,
    "Gemm": _gemm,
    "MatMul": lambda s: matmul(s, *s.values()),
}
