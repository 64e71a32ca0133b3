"""Says which nodes can be computed while importing: those that depend on constants and shapes.

Exporters work a reshape's target out of other tensors' shapes. An unknown size goes through such
nodes as a token: an integer that no real shape holds.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from tuner.compiler.nodes import Value
from tuner.core.op import Array

_FIRST_TOKEN, _MOST_TOKENS = -(2**61), 2**20
# These only move integers about: those of their first input, or of all.
_MOVE_FIRST = ("Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze", "Shape", "Size")
_MOVE_ALL = ("Concat", "Where")
_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")


class UnsupportedError(Exception):
    """A node is of a kind that tuner does not take. The message, if any, says in what way."""


class Constants:
    def __init__(self) -> None:
        self._tokens: list[tuple[Value, int]] = []

    def shape_of(self, value: Value) -> Array:
        sizes = []
        for axis, size in enumerate(value.shape):
            if not isinstance(size, int):
                self._tokens.append((value, axis))
            sizes.append(size if isinstance(size, int) else _FIRST_TOKEN - len(self._tokens))
        return np.array(sizes, np.int64)

    def meaning(self, size: int) -> int | tuple[Value, int]:
        """A size as it is; or, for a token, the tensor and the axis whose size it is."""
        number = _FIRST_TOKEN - size - 1
        return self._tokens[number] if 0 <= number < len(self._tokens) else size

    def can_fold(self, node: Any) -> bool:
        has_body = any(attribute.HasField("g") for attribute in node.attribute)
        return not (
            has_body or node.domain not in ("", "ai.onnx") or node.op_type.startswith(_RANDOM)
        )

    def check_tokens(self, node: Any, inputs: Sequence[Any]) -> None:
        """Refuse a node that would compute with a token, and not merely move it."""
        tokens = [array is not None and has_tokens(array) for array in inputs]
        if any(tokens) and not self._keeps_tokens(node, inputs, tokens):
            raise UnsupportedError("arithmetic on an unknown size")

    def _keeps_tokens(self, node: Any, inputs: Sequence[Any], tokens: Sequence[bool]) -> bool:
        match node.op_type:
            case "Cast":
                return any(a.name == "to" and a.i == onnx.TensorProto.INT64 for a in node.attribute)
            case "Equal":  # with -1, which no size is
                return not all(tokens) and bool((inputs[tokens[0]] < 0).all())
        return node.op_type in _MOVE_ALL or (node.op_type in _MOVE_FIRST and not any(tokens[1:]))


def has_tokens(array: Array) -> bool:
    if array.dtype != np.int64:
        return False
    return bool(((array < _FIRST_TOKEN) & (array >= _FIRST_TOKEN - _MOST_TOKENS)).any())
