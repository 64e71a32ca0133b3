"""One ONNX node, as its converter sees it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import onnx

from tuner.compiler.inference import UnsupportedDTypeError
from tuner.compiler.nodes import Defaults, Input, Node, Value
from tuner.compiler.pieces import Fallback
from tuner.core.dims import Dim, Size, is_known, names_in
from tuner.core.dtypes import DTYPES, DType
from tuner.core.op import Array

Tensor = Value | Array
"""A value of the graph, or an array that is known while importing and may hold symbolic sizes."""


class NarrowSizes(np.ndarray[Any, Any]):
    """An array of symbolic sizes that stands for an int32 tensor, and not an int64 one."""


class UnsupportedError(Exception):
    """A node is of a kind that tuner does not take. The message, if any, says in what way."""


class SizeIsKnownError(Exception):
    """A size that the model leaves open can have only one value, so importing starts again."""

    def __init__(self, name: str, value: int) -> None:
        self.name, self.value = name, value


class GraphInterface(Protocol):
    """What importing needs of a `Graph`, whose module lies above this one."""

    inputs: list[Input]
    nodes: list[Node]
    outputs: list[Value]
    output_names: list[str]
    typical: dict[str, Size]
    defaults: Defaults | None
    fallback: Fallback | None

    def input(self, name: str, shape: Sequence[Size | str], *, dtype: DType) -> Value: ...

    def apply(self, op: str, /, *inputs: Any, name: str, **attributes: Any) -> Any: ...

    def output(self, *values: Any) -> None: ...

    def substitute(self, values: Mapping[Value, Value]) -> None: ...

    def remove_unused(self) -> set[Value]: ...


class Site:
    def __init__(
        self, node: Any, inputs: Sequence[Tensor | None], opset: int, graph: GraphInterface
    ) -> None:
        self.node, self.name = node, name_of(node)
        self.opset, self.inputs, self.outputs = opset, inputs, len(node.output)
        self.graph = graph
        self._attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}

    def __getitem__(self, number: int) -> Value:
        """An input, as a value of the graph."""
        if (tensor := self.inputs[number]) is None:
            raise UnsupportedError("a missing input")
        return as_value(tensor, self.graph, self.name)

    def has(self, number: int) -> bool:
        return number < len(self.inputs) and self.inputs[number] is not None

    def optional(self, number: int) -> Value | None:
        return self[number] if self.has(number) else None

    def gives(self, number: int) -> bool:
        """Whether the node names this output."""
        return any(self.node.output[number : number + 1])

    def values(self) -> list[Value]:
        return [self[number] for number in range(len(self.inputs)) if self.has(number)]

    def get(self, name: str, default: Any = None, number: int | None = None) -> Any:
        """An attribute; or the constant input that later opsets have in its place."""
        if number is not None and self.has(number):
            if holds_sizes(self.inputs[number]):
                raise UnsupportedError(f"{name} known only at run time")
            return self.sizes(name, number)
        value = self._attributes.get(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def sizes(self, name: str, number: int, default: Any = None) -> Any:
        """As `get`, for a setting that may hold symbolic sizes."""
        if not self.has(number):
            return self.get(name, default)
        if not isinstance(tensor := self.inputs[number], np.ndarray):
            raise UnsupportedError(f"{name} known only at run time")
        return tensor.tolist()

    def scalar(self, name: str, number: int) -> Any:
        """As `sizes`, for one number, whatever its rank."""
        (value,) = np.ravel(self.sizes(name, number)).tolist()
        return value

    def require(self, size: Size, value: Size) -> None:
        """Note that the node takes only this value of a size, as when weights fix its channels."""
        if isinstance(size, Dim) and size.name and isinstance(value, int):
            raise SizeIsKnownError(size.name, value)

    def apply(self, op: str, /, *inputs: Any, **attributes: Any) -> Any:
        given = {name: value for name, value in attributes.items() if value is not None}
        try:
            return self._apply(op, inputs, given)
        except UnsupportedDTypeError:
            dtypes = dict.fromkeys(str(x.dtype) for x in inputs if isinstance(x, Value))
            raise UnsupportedError(" and ".join(dtypes)) from None

    def _apply(self, op: str, inputs: Sequence[Any], attributes: dict[str, Any]) -> Any:
        return self.graph.apply(op, *inputs, name=self.name, **attributes)

    def reshape(self, x: Value, groups: Sequence[Sequence[int] | int]) -> Value:
        """Reshape x. Each new size is a number, or the product of some of x's axes."""
        return self._value(
            "reshape", x, to=[g if isinstance(g, int) else [(0, a) for a in g] for g in groups]
        )

    def view(self, x: Value, *shape: Size) -> Value:
        if shape == x.shape:
            return x
        y = self._value("reshape", x, to=shape)
        if x.data is None or not is_known(y.shape):
            return y
        return Value(x.name, y.type, x.data.reshape(y.type.extents()))

    def transpose(self, x: Value, axes: Sequence[int]) -> Value:
        return x if [*axes] == sorted(axes) else self._value("transpose", x, axes=axes)

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self._value("tuner.cast", x, to=dtype.name)

    def positions(self, length: Size) -> Value:
        return self._value("tuner.positions", length=length)

    def size_as_value(self, size: Size) -> Value:
        return self._value("tuner.sizes", values=[size])

    def filled(self, shape: Sequence[Size], value: Any) -> Value:
        """Return a tensor that is filled with a NumPy scalar, and has its dtype."""
        return self._value("broadcast", as_value(np.asarray(value), self.graph, ""), to=shape)

    def _value(self, op: str, /, *inputs: Any, **attributes: Any) -> Value:
        value: Value = self.apply(op, *inputs, **attributes)
        return value


Converter = Callable[[Site], Any]
"""Returns the node's output, or a tuple of them with None for any that it cannot give."""


def name_of(node: Any) -> str:
    return str(node.name or next(filter(None, node.output), ""))


def operator_of(node: Any) -> str:
    """Return a node's op type, prefixed with its domain unless that is the standard one."""
    return str(node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}")


def holds_sizes(tensor: Tensor | None) -> bool:
    """Whether it is an array with a symbolic size in it. Text comes as objects too."""
    is_objects = isinstance(tensor, np.ndarray) and tensor.dtype == object
    return is_objects and bool(names_in(np.asarray(tensor).tolist()))


def element_type(tensor: Tensor) -> np.dtype[Any]:
    if isinstance(tensor, Value):
        return tensor.dtype.numpy
    if holds_sizes(tensor):
        return np.dtype(np.int32 if isinstance(tensor, NarrowSizes) else np.int64)
    return tensor.dtype


def as_value(tensor: Tensor, graph: GraphInterface, name: str) -> Value:
    """Symbolic sizes need a node, which writes them at run time."""
    if isinstance(tensor, Value):
        return tensor
    if holds_sizes(tensor):
        values, dtype = tensor.ravel().tolist(), element_type(tensor).name
        flat = graph.apply("tuner.sizes", values=values, dtype=dtype, name=name)
        shaped: Value = graph.apply("reshape", flat, to=tensor.shape, name=name)
        return shaped
    if str(tensor.dtype) not in DTYPES:
        raise UnsupportedError(tensor.dtype)
    return Value.constant("constant", tensor)


def dtype_of(number: int) -> DType:
    """Return the dtype that has this number in ONNX."""
    name = onnx.helper.tensor_dtype_to_np_dtype(number)
    if str(name) not in DTYPES:
        raise UnsupportedError(name)
    return DTYPES[str(name)]
