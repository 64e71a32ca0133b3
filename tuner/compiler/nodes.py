"""The parts of a graph."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

from tuner.core.fields import UNKNOWN, Shape, Size
from tuner.core.op import Array


class _Unknown(str):
    __slots__ = ()


def new_unknown() -> Size:
    """A `"?"` of its own. Where two shapes hold the very same one, the sizes are always equal."""
    return cast("Size", _Unknown(UNKNOWN))


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph. A size in its shape may be `"?"`, and a constant has `data`."""

    name: str
    shape: Shape
    data: Array | None = field(default=None, repr=False)


@dataclass(frozen=True, eq=False)
class Input:
    """`dimensions` keeps the names of unknown sizes, and `sizes` their typical values."""

    value: Value
    dimensions: tuple[int | str, ...]
    sizes: tuple[int, ...] = ()
    is_integer: bool = False


@dataclass(eq=False)
class Node:
    """`attributes` are the workload's fields that the inputs' shapes do not give.

    A layer that `may_unfuse` has taken in an addition whose operands may yet broadcast.
    """

    op: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    attributes: dict[str, Any]
    name: str
    may_unfuse: bool = False

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @cached_property
    def unfused(self) -> tuple["Node", "Node"]:
        """The layer without its residual, and the addition."""
        *operands, residual = self.inputs
        sums, plain = Value(self.name, self.output.shape), {"residual": False, "activation": "none"}
        layer = Node(self.op, tuple(operands), (sums,), self.attributes | plain, self.name)
        activation = {"activation": self.attributes["activation"]}
        return layer, Node("add", (sums, residual), self.outputs, activation, self.name)

    def __str__(self) -> str:
        return f"{self.op} {self.name!r}"
