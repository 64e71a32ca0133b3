"""One ONNX node, as its converter sees it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from tuner.compiler.from_onnx.constants import Constants, UnsupportedError, has_tokens
from tuner.compiler.graph import Graph
from tuner.compiler.nodes import Value
from tuner.core.op import Array

Tensor = Value | Array


class Site:
    def __init__(
        self,
        node: Any,
        inputs: Sequence[Tensor | None],
        opset: int,
        graph: Graph,
        constants: Constants,
    ) -> None:
        self.node = node
        self.name: str = node.name or node.output[0]
        self.opset, self.inputs, self.outputs = opset, inputs, len(node.output)
        self._graph, self._constants = graph, constants
        self._attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}

    def __getitem__(self, number: int) -> Value:
        """An input, which must be float32."""
        tensor = self.inputs[number]
        if isinstance(tensor, Value):
            if any(tensor is item.value and item.is_integer for item in self._graph.inputs):
                raise UnsupportedError("an integer input")
            return tensor
        if tensor is None or tensor.dtype != np.float32:
            raise UnsupportedError("a missing input" if tensor is None else f"{tensor.dtype}")
        return Value("constant", tensor.shape, np.asarray(tensor, order="C"))

    def has(self, number: int) -> bool:
        return number < len(self.inputs) and self.inputs[number] is not None

    def values(self) -> list[Value]:
        return [self[number] for number in range(len(self.inputs)) if self.has(number)]

    def get(self, name: str, default: Any = None, number: int | None = None) -> Any:
        """An attribute; or the constant input that later opsets have in its place."""
        if number is not None and self.has(number):
            tensor = self.inputs[number]
            if not isinstance(tensor, np.ndarray) or has_tokens(tensor):
                raise UnsupportedError(f"{name} known only at run time")
            return tensor.tolist()
        value = self._attributes.get(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def target_shape(self, number: int) -> tuple[list[Value], list[Any]]:
        """For `reshape` and `broadcast`: the tensors that lend their sizes, and `to`."""
        tensor, lenders, to = self.inputs[number], [self[0]], list[Any]()
        if not isinstance(tensor, np.ndarray):
            raise UnsupportedError("a shape known only at run time")
        for size in map(self._constants.meaning, tensor.ravel().tolist()):
            if isinstance(size, tuple):
                lenders += [size[0]] * (size[0] not in lenders)
            to.append(size if isinstance(size, int) else [(lenders.index(size[0]), size[1])])
        return lenders, to

    def apply(self, op: str, /, *inputs: Any, **attributes: Any) -> Any:
        given = {name: value for name, value in attributes.items() if value is not None}
        return self._graph.apply(op, *inputs, name=self.name, **given)

    def reshape(self, x: Value, groups: Sequence[Sequence[int] | int]) -> Value:
        """Each new size is a number, or the product of some axes."""
        to = [g if isinstance(g, int) else [(0, axis) for axis in g] for g in groups]
        return self.apply("reshape", x, to=to)  # type: ignore[no-any-return]
