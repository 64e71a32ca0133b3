"""A graph of ops: what `tuner.compile` takes."""

import copy
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tuner.compiler.nodes import Input, Node, Value, new_unknown
from tuner.compiler.passes.infer_shapes import output_shapes
from tuner.core.errors import ModelError
from tuner.core.extras import require_extra
from tuner.core.fields import UNKNOWN, Size, dimensions, is_list, whole_number
from tuner.core.forks import delaying_forks


class Graph:
    """Declare its inputs, `apply` ops to them, and name its outputs.

    Shapes are inferred, and checked, as each op is applied.
    """

    def __init__(self) -> None:
        self.inputs: list[Input] = []
        self.nodes: list[Node] = []  # each after those that make its inputs
        self.outputs: list[Value] = []
        self._named: dict[str, Size] = {}
        self._own: set[Value] = set()  # all but the constants

    @classmethod
    @delaying_forks()
    def from_onnx(cls, model: "str | os.PathLike[str] | Any") -> "Graph":
        """From a file, or an `onnx.ModelProto`."""
        require_extra("onnx", "onnx")
        from tuner.compiler.from_onnx.importer import import_onnx

        return import_onnx(model, cls())

    def input(
        self,
        name: str,
        shape: Sequence[int | str],
        *,
        sizes: Sequence[int] = (),
        is_integer: bool = False,
    ) -> Value:
        """A size may be `"?"`, or a name that stands for the same size wherever it is used.

        `sizes` are the typical values of a batch. An integer input is computed on as float32.
        """
        if any(name == other.value.name for other in self.inputs):
            raise ModelError(f"there is already an input named {name!r}")
        try:
            if not is_list(shape):
                raise ValueError(f"must be a list, not {shape!r}")
            named = tuple(n if isinstance(n, str) else whole_number(n, least=0) for n in shape)
            typical = tuple(map(whole_number, sizes))
        except ValueError as error:
            raise ModelError(f"input {name!r}: a shape or size {error}") from None
        value = Value(name, tuple(map(self._size, named)))
        self.inputs.append(Input(value, named, typical, is_integer))
        self._own.add(value)
        return value

    def constant(self, data: Any, name: str = "constant") -> Value:
        """It is copied, as float32. `apply` does this for any array or number."""
        try:
            array = np.array(data, order="C")
            if array.dtype.kind not in "fiub":
                raise ValueError
        except (TypeError, ValueError):
            raise ModelError(f"{name} must be an array of numbers, not {data!r}") from None
        return Value(name, dimensions(array.shape), array.astype(np.float32, copy=False))

    def apply(self, op: str, /, *inputs: Any, name: str | None = None, **attributes: Any) -> Any:
        """Add a node. Returns its output, or a tuple of them."""
        values = [self._value(item) for item in inputs]
        node = make_node(op, values, attributes, name or f"{op}_{len(self.nodes)}")
        self.nodes.append(node)
        self._own.update(node.outputs)
        return node.outputs if len(node.outputs) > 1 else node.output

    def output(self, *values: Any) -> None:
        self.outputs += map(self._value, values)

    def copy(self) -> "Graph":
        """For passes to change. Values never change, so they are shared."""
        other = copy.copy(self)
        other.inputs, other.nodes, other.outputs = [*self.inputs], [], [*self.outputs]
        other.nodes += map(copy.copy, self.nodes)
        other._own = set(self._own)
        return other

    def uses(self) -> Counter[Value]:
        """Of each value that is not a constant."""
        used = [*self.outputs, *(value for node in self.nodes for value in node.inputs)]
        return Counter(value for value in used if value.data is None)

    def _size(self, size: int | str) -> Size:
        if isinstance(size, int):
            return size
        return new_unknown() if size == UNKNOWN else self._named.setdefault(size, new_unknown())

    def _value(self, item: Any) -> Value:
        if not isinstance(item, Value):
            return self.constant(item)
        if item.data is None and item not in self._own:
            raise ModelError(f"{item.name} belongs to another graph")
        return item


def make_node(op: str, inputs: Sequence[Value], attributes: Mapping[str, Any], name: str) -> Node:
    shapes = output_shapes(Node(op, tuple(inputs), (), dict(attributes), name))
    names = [f"{name}[{number}]" for number in range(len(shapes))] if len(shapes) > 1 else [name]
    return Node(op, tuple(inputs), tuple(map(Value, names, shapes)), dict(attributes), name)
