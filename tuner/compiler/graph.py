"""A graph of ops: what `tuner.compile` takes."""

import copy
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from tuner.compiler.inference import infer_types
from tuner.compiler.nodes import Defaults, Input, Node, Value
from tuner.compiler.pieces import Fallback, check_fallback
from tuner.core.dims import Dim, Size
from tuner.core.dtypes import DTYPES, FLOAT32, DType, DTypeLike, as_dtype
from tuner.core.errors import ModelError
from tuner.core.extras import require_extra
from tuner.core.fields import UNKNOWN, dimensions, is_list, whole_number
from tuner.core.forks import delaying_forks
from tuner.core.op import Array
from tuner.core.tensor_type import TensorType
from tuner.ops.registry import find_op


class Graph:
    """Declare its inputs, `apply` ops to them, and name its outputs.

    Types are inferred, and checked, as each op is applied.
    """

    def __init__(self) -> None:
        self.inputs: list[Input] = []
        self.nodes: list[Node] = []  # each after those that make its inputs
        self.outputs: list[Value] = []
        self.output_names: list[str] = []  # where a file gives them
        self.typical: dict[str, Size] = {}  # of the sizes that are not like a batch
        self.defaults: Defaults | None = None
        self.fallback: Fallback | None = None
        self._own: set[Value] = set()  # all but the constants

    @classmethod
    @delaying_forks()
    def from_onnx(
        cls, model: "str | os.PathLike[str] | Any", fallback: str | None = None
    ) -> "Graph":
        """Import an ONNX file or an `onnx.ModelProto`. `fallback` is as for `compile`."""
        require_extra("onnx", "onnx")
        check_fallback(fallback)
        from tuner.compiler.from_onnx.importer import import_onnx

        return import_onnx(model, cls, has_fallback=fallback is not None)

    def input(
        self,
        name: str,
        shape: Sequence[int | str | Dim],
        *,
        dtype: DTypeLike = "float32",
        sizes: Sequence[int] = (),
        is_integer: bool = False,
    ) -> Value:
        """Declare an input. A run-time size is a name, a `Dim`, or `"?"` for one of its own.

        `sizes` are the typical values of a batch. With `is_integer`, a float32 input also takes
        integers, and converts them.
        """
        if any(name == other.value.name for other in self.inputs):
            raise ModelError(f"there is already an input named {name!r}")
        try:
            if not is_list(shape):
                raise ValueError(f"must be a list, not {shape!r}")
            extents = [_size(size, f"{name}.shape[{axis}]") for axis, size in enumerate(shape)]
            typical = tuple(map(whole_number, sizes))
        except ValueError as error:
            raise ModelError(f"input {name!r}: a shape or size {error}") from None
        value = Value(name, TensorType(extents, dtype))
        self.inputs.append(Input(value, typical, is_integer and value.dtype == FLOAT32))
        self._own.add(value)
        return value

    def constant(self, data: Any, name: str = "constant", *, dtype: DTypeLike = "float32") -> Value:
        """Make a constant from a copy of an array or a number."""
        return _constant(name, _numbers(name, data), as_dtype(dtype))

    def apply(self, op: str, /, *inputs: Any, name: str | None = None, **attributes: Any) -> Any:
        """Add a node. Returns its output, or a tuple of them.

        A plain array or number becomes a constant of the dtype that the op wants in its place.
        """
        operands = [
            self._value(item) if isinstance(item, Value) else _numbers("constant", item)
            for item in inputs
        ]
        node = make_node(op, operands, attributes, name or f"{op}_{len(self.nodes)}")
        self.nodes.append(node)
        self._own.update(node.outputs)
        return node.outputs if len(node.outputs) > 1 else node.output

    def output(self, *values: Any) -> None:
        self.outputs += map(self._value, values)

    def copy(self) -> "Graph":
        """Return a copy for passes to change. Values never change, so they are shared."""
        other = copy.copy(self)
        other.inputs, other.nodes, other.outputs = [*self.inputs], [], [*self.outputs]
        other.nodes += map(copy.copy, self.nodes)
        other.typical, other._own = dict(self.typical), set(self._own)
        return other

    def uses(self) -> Counter[Value]:
        """Count the uses of each value that is not a constant."""
        used = [*self.outputs, *(value for node in self.nodes for value in node.inputs)]
        return Counter(value for value in used if value.data is None)

    def makers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    def substitute(self, values: Mapping[Value, Value]) -> None:
        """Make every reader of some values read others."""
        self.outputs = [values.get(value, value) for value in self.outputs]
        self.nodes = [
            replace(node, inputs=tuple(values.get(value, value) for value in node.inputs))
            for node in self.nodes
        ]

    def remove_unused(self) -> set[Value]:
        """Drop the nodes that no output needs. Return the values that are still read."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]
        return needed

    def _value(self, item: Any) -> Value:
        if not isinstance(item, Value):
            return self.constant(item)
        if item.data is None and item not in self._own:
            raise ModelError(f"{item.name} belongs to another graph")
        return item


def make_node(
    op: str, operands: Sequence[Value | Array], attributes: Mapping[str, Any], name: str
) -> Node:
    """Infer a node's outputs, and check its inputs."""
    dtypes = [item.dtype if isinstance(item, Value) else None for item in operands]
    inputs = tuple(
        item if isinstance(item, Value) else Value("constant", TensorType(item.shape))
        for item in operands
    )
    node = Node(op, inputs, (), dict(attributes), name)
    wanted, results = infer_types(node, dtypes)
    inputs = tuple(
        item if isinstance(item, Value) else _constant("constant", item, dtype)
        for item, dtype in zip(operands, wanted, strict=True)
    )
    names = [f"{name}[{number}]" for number in range(len(results))] if len(results) > 1 else [name]
    return Node(find_op(op).name, inputs, tuple(map(Value, names, results)), node.attributes, name)


def _size(size: Any, own_name: str) -> Size:
    if isinstance(size, str):
        return Dim(own_name if size == UNKNOWN else size)
    return size if isinstance(size, Dim) else whole_number(size, least=0)


def _numbers(name: str, data: Any) -> Array:
    with suppress(TypeError, ValueError):
        array = np.asarray(data)
        if array.dtype.kind in "fiub" or str(array.dtype) in DTYPES:
            dimensions(array.shape)
            return array
    raise ModelError(f"{name} must be an array of numbers, not {data!r}")


def _constant(name: str, array: Array, dtype: DType) -> Value:
    with np.errstate(invalid="ignore"):
        data = np.array(array, dtype.numpy, order="C")
    if not dtype.is_float and not np.array_equal(data, array):
        raise ModelError(f"{name} has a value that {dtype} cannot hold")
    return Value.constant(name, data)
