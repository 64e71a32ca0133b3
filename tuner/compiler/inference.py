"""Type inference: the types of a node's outputs, and its workload once the sizes are known.

An op's shape function is written for integers. For a graph's symbolic sizes it is traced. A call
runs it again on the real sizes, which checks that they fit.
"""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tuner.compiler.nodes import Input, Node, Value
from tuner.core.blame import describe_error, users_line
from tuner.core.dims import Applied, Dim, Size, Substitution, is_known, map_nested, names_in
from tuner.core.dtypes import DType
from tuner.core.errors import ModelError, WorkloadError
from tuner.core.tensor_type import Sizes, TensorType
from tuner.core.tracing import UntraceableError, trace
from tuner.ops.registry import find_op
from tuner.ops.workload import Workload

DTypes = Sequence[DType | None]

# For a shape function that cannot be traced. One that fits shows its outputs' ranks and dtypes.
_EXAMPLE_SIZES = (1680, 96, 7, 2, 1)


class UnsupportedDTypeError(ModelError):
    """An op does not take the dtype of its inputs."""


def infer_types(node: Node, dtypes: DTypes) -> tuple[list[DType], list[TensorType]]:
    """The dtypes of a node's inputs, of which those that are None were open; and its outputs."""
    if not node.size_names:
        return _types_of(workload_of(node, Substitution({}), dtypes))
    _require_channels(node)
    wanted: list[DType] = []

    def shape_function(argument: Any) -> list[TensorType]:
        shapes, attributes = argument
        wanted[:], outputs = _types_of(workload_for(node, shapes, attributes, dtypes))
        return outputs

    refusal = None
    try:
        return wanted, trace(shape_function, (_shapes(node), node.attributes))
    except UntraceableError:
        pass
    except ValueError as error:  # which may only be a check that a size is an `int`
        refusal = error
    wanted, outputs = _types_of(_example(node, dtypes, refusal))
    names = sorted(node.size_names)

    def extent(number: int, axis: int) -> Dim:
        return Dim(Applied(_OpaqueExtent(node, number, axis, dtypes), tuple(map(Dim, names))))

    return wanted, [
        TensorType([extent(number, axis) for axis in range(len(output.shape))], output.dtype)
        for number, output in enumerate(outputs)
    ]


def workload_of(node: Node, at: Substitution, dtypes: DTypes | None = None) -> Workload:
    """Return a node's workload at some sizes.

    If its inputs do not fit, raise a `ModelError` that names the node and them.
    """
    shapes = at(_shapes(node))
    if dtypes is None:
        dtypes = [value.dtype for value in node.inputs]
    try:
        return workload_for(node, shapes, at(node.attributes), dtypes)
    except (ValueError, TypeError, IndexError) as error:  # `infer` may be anybody's code
        raise _refusal(node, shapes, error) from None


def workloads_at(
    nodes: Sequence[Node], inputs: Sequence[Input], sizes: Sizes, twins: Mapping[Node, Node] = {}
) -> dict[Node, Workload]:
    """The nodes that run at these sizes, each with its workload.

    `twins`, from `find_twins`, spares the work for a node that repeats an earlier one.
    """
    at, workloads = Substitution(sizes), dict[Node, Workload]()
    for node in (part for whole in nodes for part in _parts(whole, at)):
        try:
            workloads[node] = workloads.get(twins.get(node, node)) or _checked_workload(node, at)
        except ModelError as error:
            raise _with_sources(error, node, inputs, at) from None
    return workloads


def find_twins(nodes: Sequence[Node]) -> dict[Node, Node]:
    """Map each node to the first whose workload is the same at all sizes, as in repeated layers."""
    firsts: dict[Any, Node] = {}
    twins = {}
    for node in nodes:
        key = attributes_key(node), *(value.type for value in (*node.inputs, *node.outputs))
        first = twins[node] = firsts.setdefault((key, node.sums), node)
        if node.may_unfuse:
            twins.update(zip(node.unfused, first.unfused, strict=True))
    return twins


def attributes_key(node: Node) -> Hashable:
    """Equal for nodes with one op and the same attributes."""
    # A size is compared as an expression, and anything else by how it is written.
    sizes: list[Any] = []
    written = repr(map_nested(partial(_set_aside, sizes), node.attributes))
    return node.op, written, *sizes


def is_opaque(size: Size) -> bool:
    """Whether it comes of a shape function that could not be traced."""
    functions = size.functions if isinstance(size, Dim) else ()
    return any(isinstance(function, _OpaqueExtent) for function in functions)


@dataclass(frozen=True)
class _OpaqueExtent:
    """One extent of a node's output, as a function of the sizes that the node depends on."""

    node: Node
    number: int
    axis: int
    dtypes: DTypes = field(compare=False)

    @property
    def __name__(self) -> str:
        return f"{self.node.name}.shape[{self.axis}]"

    def __call__(self, *sizes: Size) -> Size:
        if not is_known(sizes):
            return Dim(Applied(self, sizes))
        at = Substitution(dict(zip(sorted(self.node.size_names), sizes, strict=True)))
        return _types_of(workload_of(self.node, at, self.dtypes))[1][self.number].shape[self.axis]


def workload_for(
    node: Node, shapes: Sequence[Any], attributes: Mapping[str, Any], dtypes: DTypes
) -> Workload:
    """The shapes and attributes may be traced. Raises whatever the op does."""
    op = find_op(node.op)
    workload = Workload(op.name, **op.infer_dtypes(*dtypes) | op.infer(*shapes, **attributes))
    wanted = workload.input_types
    if len(wanted) != len(shapes):
        raise ValueError(f"it takes {len(wanted)} inputs: {', '.join(wanted)}")
    for (name, expected), shape, dtype in zip(wanted.items(), shapes, dtypes, strict=True):
        if expected.shape != shape:
            raise ValueError(f"its {name} must have shape {expected.shape}")
        if dtype not in (None, expected.dtype):
            raise WorkloadError("dtype", f"its {name} must be {expected.dtype}, not {dtype}")
    return workload


def _example(node: Node, dtypes: DTypes, refusal: ValueError | None) -> Workload:
    """The node's workload at some sizes that it takes."""
    *others, last = (Substitution(dict.fromkeys(node.size_names, n)) for n in _EXAMPLE_SIZES)
    for at in others:
        with suppress(ModelError):
            return workload_of(node, at, dtypes)
    try:
        return workload_of(node, last, dtypes)
    except ModelError:
        if refusal:
            raise _refusal(node, _shapes(node), refusal) from None
        raise


def _types_of(workload: Workload) -> tuple[list[DType], list[TensorType]]:
    return [t.dtype for t in workload.input_types.values()], [*workload.output_types.values()]


def _shapes(node: Node) -> list[tuple[Size, ...]]:
    return [value.shape for value in node.inputs]


def _set_aside(sizes: list[Dim], item: Any) -> Any:
    if isinstance(item, Dim):
        sizes.append(item)
        return ...
    return item.tolist() if isinstance(item, np.ndarray) else item


def _checked_workload(node: Node, at: Substitution) -> Workload:
    workload = workload_of(node, at)
    for value, real in zip(node.outputs, workload.output_types.values(), strict=True):
        inferred = at(value.shape)
        # Tracing does not follow empty inputs.
        if inferred != real.shape and not (0 in real.shape and 0 in inferred):
            raise ModelError(f"{node} gives shape {real.shape}, and was compiled for {value.shape}")
    return workload


def _parts(node: Node, at: Substitution) -> Sequence[Node]:
    """The node; or, where its residual does not fit at these sizes, its layer and an addition."""
    if node.may_unfuse:
        try:
            workload_of(node, at)
        except ModelError:
            return node.unfused
    return [node]


def _require_channels(node: Node) -> None:
    axis = find_op(node.op).channel_axis(**node.attributes)
    for x in node.inputs[:1] if axis is not None else ():
        if any(isinstance(size, Dim) and not is_opaque(size) for size in x.shape[axis:][:1]):
            raise ModelError(f"{node} must know its channels, but {x.name} has shape {x.shape}")


def _refusal(node: Node, shapes: Sequence[Any], error: Exception) -> ModelError:
    problem = describe_error(error) if users_line(error) else str(error).removeprefix("op: ")
    is_dtype = isinstance(error, WorkloadError) and error.field == "dtype"
    kind = UnsupportedDTypeError if is_dtype else ModelError
    return kind(f"{node} cannot take {_describe(node.inputs, shapes)}: {problem}")


def _with_sources(
    error: ModelError, node: Node, inputs: Sequence[Input], at: Substitution
) -> ModelError:
    """Add the graph's inputs that give the node its sizes, unless they are named already."""
    givers: dict[str, Value] = {}
    for value in (item.value for item in inputs):
        givers = dict.fromkeys(names_in(value.shape) & node.size_names, value) | givers
    sources = [item.value for item in inputs if item.value in givers.values()]
    if set(sources) <= set(node.inputs):
        return error
    return ModelError(f"{error}; from {_describe(sources, [at(value.shape) for value in sources])}")


def _describe(values: Sequence[Value], shapes: Sequence[Any]) -> str:
    named = (f"{value.name} {shape}" for value, shape in zip(values, shapes, strict=True))
    return " and ".join(named) or "no inputs"
