"""The parts of a graph."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from tuner.core.dims import Size, names_in
from tuner.core.dtypes import DType, as_dtype
from tuner.core.op import Array
from tuner.core.tensor_type import TensorType
from tuner.ops.registry import short_name


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph. A constant has `data`, which may be a strided view."""

    name: str
    type: TensorType
    data: Array | None = field(default=None, repr=False)

    @classmethod
    def constant(cls, name: str, data: Array) -> "Value":
        return cls(name, TensorType(data.shape, as_dtype(data.dtype)), data)

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype


@dataclass(frozen=True, eq=False)
class Input:
    """An input of a graph.

    `sizes` are typical of its run-time sizes. One that `is_integer` is converted to float32.
    """

    value: Value
    sizes: tuple[int, ...] = ()
    is_integer: bool = False


class Defaults(NamedTuple):
    """Constants that a call may replace. `read` gives the graph with some of them as inputs."""

    names: frozenset[str]
    read: Callable[[Collection[str]], Any]


@dataclass(eq=False)
class Node:
    """One application of an op in a graph.

    `attributes` are the workload's fields that the inputs' shapes do not give. They may hold
    symbolic sizes.

    A layer that has taken in an addition keeps the type of its own `sums`. If the operands may yet
    broadcast, that is not the type of its output.
    """

    op: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    attributes: dict[str, Any]
    name: str
    sums: TensorType | None = None

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def may_unfuse(self) -> bool:
        return self.sums is not None and self.sums != self.inputs[-1].type

    @cached_property
    def size_names(self) -> set[str]:
        """The run-time sizes that its workload depends on."""
        return names_in([self.attributes, [value.shape for value in self.inputs]])

    @cached_property
    def all_size_names(self) -> list[str]:
        """The node's size names, with those that appear only in its outputs' types."""
        return sorted(self.size_names | names_in([value.shape for value in self.outputs]))

    @cached_property
    def unfused(self) -> tuple["Node", "Node"]:
        """The layer without its residual, and the addition."""
        *operands, residual = self.inputs
        sums, plain = (
            Value(self.name, self.sums or self.output.type),
            {"residual": False, "activation": "none"},
        )
        layer = Node(self.op, tuple(operands), (sums,), self.attributes | plain, self.name)
        activation = {"activation": self.attributes.get("activation", "none")}
        return layer, Node("add", (sums, residual), self.outputs, activation, self.name)

    def __str__(self) -> str:
        return f"{short_name(self.op)} {self.name!r}"
