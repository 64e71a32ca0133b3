"""Moves the whole graph to channels last, where the CPU's kernels are fastest.

Each node that can is rewritten as transpose, node, transpose back. A later one takes its input
from before the transpose back, so `remove_unused` leaves only those at the borders.
"""

from dataclasses import replace
from typing import Any

from tuner.compiler.graph import Graph, make_node
from tuner.compiler.nodes import Node, Value
from tuner.compiler.passes.rewriting import attribute, channel_axis
from tuner.core.tensor_type import TensorType
from tuner.ops.adaptive_pool import CHANNELS_LAST, AdaptivePool
from tuner.ops.elementwise import Elementwise
from tuner.ops.registry import find_op
from tuner.ops.window_pool import WindowPool

_CONVOLUTIONS = ("group_conv2d", "tuner.conv1d")
_RESIZING = ("tuner.gather", "tuner.resample")  # their further inputs are tables
_WITH_AXIS = ("concatenate", "split", "softmax", "shuffle_channels")


def choose_layout(graph: Graph) -> None:
    mover = _Mover()
    for node in graph.nodes:
        mover.add(node)
    graph.nodes, graph.outputs = mover.nodes, [mover.same.get(v, v) for v in graph.outputs]


class _Mover:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.same: dict[Value, Value] = {}  # where the graph's own transposes cancel ours
        self._last: dict[Value, Value] = {}  # the channels-last forms that there are so far
        self._born_last: set[Value] = set()

    def add(self, node: Node) -> None:
        node = replace(node, inputs=tuple(self.same.get(value, value) for value in node.inputs))
        rank = len(node.output.shape)
        if node.op == "transpose" and rank in CHANNELS_LAST:
            axes, (x,) = tuple(attribute(node, "axes") or ()), node.inputs
            if axes == _to_last(rank) and x in self._last:
                self.same[node.output] = self._last[x]
                return
            if axes == _to_first(rank):
                self._last[node.output] = x
                self._born_last.add(node.output)
        changes = self._changes(node, rank) if rank in CHANNELS_LAST else None
        if changes is None:
            self.nodes.append(node)
            return
        moved = 1 if node.op in (*_CONVOLUTIONS, *_RESIZING) else len(node.inputs)
        inputs = (
            *(self._as_last(value, rank) for value in node.inputs[:moved]),
            *node.inputs[moved:],
        )
        outputs = tuple(
            Value(v.name, TensorType([v.shape[axis] for axis in _to_last(rank)], v.dtype))
            for v in node.outputs
        )
        self.nodes.append(Node(node.op, inputs, outputs, node.attributes | changes, node.name))
        for first, last in zip(node.outputs, outputs, strict=True):
            self._last[first] = last
            self._born_last.add(first)
            back = {"axes": _to_first(rank)}
            self.nodes.append(Node("transpose", (last,), (first,), back, f"{first.name}, back"))

    def _changes(self, node: Node, rank: int) -> dict[str, Any] | None:
        """Return a node's changed attributes for channels last, or None if it should not move.

        Convolutions and pools move first, and the other nodes follow their inputs.
        """
        op = find_op(node.op)
        is_first = op.channel_axis(**node.attributes) == 1
        if node.op in _CONVOLUTIONS or issubclass(op, AdaptivePool):
            return {"layout": CHANNELS_LAST[rank]} if channel_axis(node) == 1 else None
        if issubclass(op, WindowPool):
            return {"channels_last": True} if is_first else None
        if not any(value in self._born_last and len(value.shape) == rank for value in node.inputs):
            return None
        is_resizing = node.op in _RESIZING and node.inputs[0] in self._born_last
        if node.op in _WITH_AXIS or (is_resizing and len(node.inputs[0].shape) == rank):
            return {"axis": _to_first(rank)[attribute(node, "axis")]}
        if node.op == "slice" and rank == 3:
            cuts = [*attribute(node, "slices"), *[(None, None, None)] * rank]
            return {"slices": [cuts[axis] for axis in _to_last(rank)]}
        if node.op == "pad" and rank == 3:
            return {s: [attribute(node, s)[a] for a in _to_last(rank)] for s in ("before", "after")}
        return {} if issubclass(op, Elementwise) else None

    def _as_last(self, value: Value, rank: int) -> Value:
        if value.data is not None:
            padded = value.data.reshape(*[1] * (rank - value.data.ndim), *value.data.shape)
            return Value.constant(value.name, padded.transpose(_to_last(rank)))
        if missing := rank - len(value.shape):
            to = [*[1] * missing, *([(0, axis)] for axis in range(len(value.shape)))]
            value = self._emit("reshape", value, to=to)
        if value not in self._last:
            self._last[value] = self._emit("transpose", value, axes=_to_last(rank))
        return self._last[value]

    def _emit(self, op: str, value: Value, **attributes: Any) -> Value:
        self.nodes.append(make_node(op, [value], attributes, value.name))
        return self.nodes[-1].output


def _to_last(rank: int) -> tuple[int, ...]:
    return 0, *range(2, rank), 1


def _to_first(rank: int) -> tuple[int, ...]:
    return 0, rank - 1, *range(1, rank - 1)
