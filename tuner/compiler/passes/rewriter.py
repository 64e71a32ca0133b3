"""Replaces patterns of nodes, each of which a rule finds by looking back from its last node."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tuner.compiler.graph import Graph, make_node
from tuner.compiler.nodes import Node, Value
from tuner.compiler.passes.rewriting import attribute
from tuner.core.dims import Size
from tuner.core.tensor_type import TensorType


class Rewriter:
    """What a rule may ask of the graph so far, and add to it."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes = graph, list[Node]()
        self._uses, self._makers, self._name = graph.uses(), dict[Value, Node](), ""

    def maker(self, value: Value, *ops: str) -> Node | None:
        """The node that computes a value, provided that it is one of any `ops` given."""
        node = self._makers.get(value)
        is_plain = node and node.attributes.get("activation", "none") == "none"
        return node if not ops or (node and is_plain and node.op in ops) else None

    def uses(self, value: Value) -> int:
        return self._uses.get(value, 1)

    def unviewed(self, value: Value, private: bool = False) -> Value:
        """What lies behind any reshapes; if `private`, only those whose result is read once."""
        while (node := self.maker(value, "reshape")) and not (private and self.uses(value) > 1):
            value = node.inputs[0]
        return value

    def apply(self, op: str, /, *inputs: Any, **attributes: Any) -> Value:
        return self.add(make_node(op, inputs, attributes, self._name)).output

    def view(self, value: Value, shape: Sequence[Size]) -> Value:
        if (shape := tuple(shape)) == value.shape:
            return value
        if value.data is not None:
            return Value.constant(value.name, value.data.reshape(shape))  # type: ignore[arg-type]
        if (source := self.unviewed(value)).shape == shape:
            return source
        viewed = Value(value.name, TensorType(shape, value.dtype))
        return self.add(Node("reshape", (source,), (viewed,), {"to": shape}, self._name)).output

    def add(self, node: Node) -> Node:
        self.nodes.append(node)
        self._makers.update(dict.fromkeys(node.outputs, node))
        return node

    def run(self, rule: "Rule") -> None:
        new: dict[Value, Value] = {}
        for original in self.graph.nodes:
            node = replace(original, inputs=tuple(new.get(v, v) for v in original.inputs))
            self._name = node.name
            if (result := rule(self, node)) is None:
                self.add(node)
                continue
            # The readers were typed by the old result, whose sizes may be spelt otherwise.
            result = new[node.output] = self.view(result, node.output.shape)
            if result is not node.output:
                self._uses[result] += self._uses[node.output]
        self.graph.nodes = self.nodes
        self.graph.outputs = [new.get(value, value) for value in self.graph.outputs]
        self.graph.remove_unused()


Rule = Callable[[Rewriter, Node], Value | None]
"""Returns what stands for a node's one output, or None to keep the node."""


def rewrite(graph: Graph, *rules: Rule) -> None:
    """Apply each rule in turn to the whole graph."""
    for rule in rules:
        Rewriter(graph).run(rule)


def scalar_of(value: Value) -> float | None:
    return float(value.data.item()) if value.data is not None and value.data.size == 1 else None


def scaled_operand(node: Node | None) -> tuple[Value, float] | None:
    """Return (input, factor), if a node only multiplies one of its inputs by a number."""
    if node is None or node.op not in ("multiply", "divide") or not node.output.dtype.is_float:
        return None
    for x, other in (node.inputs, node.inputs[::-1])[: 2 if node.op == "multiply" else 1]:
        factor, is_plain = scalar_of(other), attribute(node, "activation") == "none"
        if factor and abs(factor) < float("inf") and is_plain and x.shape == node.output.shape:
            return x, factor if node.op == "multiply" else 1 / factor
    return None
