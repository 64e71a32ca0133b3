"""Shape inference. An op's shape function sees only known sizes, so that is all it must handle.

To find which of its outputs' sizes are unknown, it is run with several values for those of its
inputs; a size that changes is unknown. A call runs it again, on the real sizes.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from tuner.compiler.nodes import Node, Value
from tuner.core.errors import ModelError
from tuner.core.fields import UNKNOWN, Dims, Shape
from tuner.core.registry import find_op
from tuner.core.workload import Workload

# With many factors, for reshapes and strides; and small, for what is cut off at a length.
_PROBES = (1680, 840, 96, 2, 1)


def workload_of(node: Node, shapes: Sequence[Dims]) -> Workload:
    """Raises `ModelError`, which names the node and its inputs, if they do not fit."""
    try:
        workload = Workload(node.op, **find_op(node.op).infer(*shapes, **node.attributes))
        wanted = workload.fields.inputs()
        if len(wanted) != len(shapes):
            raise ValueError(f"it takes {len(wanted)} inputs: {', '.join(wanted)}")
        for (name, expected), shape in zip(wanted.items(), shapes, strict=True):
            if tuple(expected) != shape:
                raise ValueError(f"its {name} must have shape {tuple(expected)}")
    except (ValueError, TypeError, IndexError) as error:  # `infer` may be anybody's code
        problem = str(error).removeprefix("op: ")
        raise ModelError(f"{node} cannot take {describe(node.inputs, shapes)}: {problem}") from None
    return workload


def output_shapes(node: Node) -> list[Shape]:
    shapes, found = [value.shape for value in node.inputs], []
    if not any(UNKNOWN in shape for shape in shapes):
        return list(workload_of(node, _filled(shapes, 0)).fields.outputs().values())
    _check_channels(node)
    beside = {extent for shape in shapes for extent in shape if isinstance(extent, int)}
    for probe in dict.fromkeys([*_PROBES, *sorted(beside), *_hints(node.attributes)]):
        with suppress(ModelError):
            found.append(workload_of(node, _filled(shapes, probe)).fields.outputs().values())
    if not found:
        workload_of(node, _filled(shapes, _PROBES[-2]))  # for its error
    return [
        tuple(sizes[0] if len(set(sizes)) == 1 else UNKNOWN for sizes in zip(*tried, strict=True))
        for tried in zip(*found, strict=True)
    ]


def workloads_at(nodes: Sequence[Node], inputs: Mapping[Value, Dims]) -> dict[Node, Workload]:
    """Each node's workload, given the real shapes of the graph's inputs."""
    shapes: dict[Value, Any] = dict(inputs)
    workloads = {}
    for node in nodes:
        given = [shapes.get(value, value.shape) for value in node.inputs]
        try:
            workloads[node] = workload_of(node, given)
        except ModelError as error:
            unknown = [value for value in _sources(nodes, node, inputs) if UNKNOWN in value.shape]
            if set(unknown) <= set(node.inputs):
                raise
            raise ModelError(
                f"{error}; from {describe(unknown, [inputs[v] for v in unknown])}"
            ) from None
        shapes.update(zip(node.outputs, workloads[node].fields.outputs().values(), strict=True))
    return workloads


def describe(values: Sequence[Value], shapes: Sequence[Shape]) -> str:
    named = (f"{value.name} {shape}" for value, shape in zip(values, shapes, strict=True))
    return " and ".join(named) or "no inputs"


def _check_channels(node: Node) -> None:
    axis, x = find_op(node.op).channel_axis(**node.attributes), node.inputs[0]
    if axis is not None and x.shape[axis:][:1] == (UNKNOWN,):
        shape = str(x.shape).replace("'", "")
        raise ModelError(f"{node} must know its channels, but {x.name} has shape {shape}")


def _hints(attributes: Mapping[str, Any]) -> list[int]:
    """Sizes that the attributes suggest, such as the place of a last cut."""
    items = (
        item for v in attributes.values() for item in (v if isinstance(v, list | tuple) else [v])
    )
    return [item + more for item in items if isinstance(item, int) and item > 2 for more in (0, 1)]


def _filled(shapes: Sequence[Shape], size: int) -> list[Dims]:
    return [tuple(n if isinstance(n, int) else size for n in shape) for shape in shapes]


def _sources(nodes: Sequence[Node], node: Node, inputs: Mapping[Value, Dims]) -> list[Value]:
    needed = set(node.inputs)
    for earlier in reversed(nodes):
        if needed.intersection(earlier.outputs):
            needed.update(earlier.inputs)
    return [value for value in inputs if value in needed]
