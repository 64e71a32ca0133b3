"""Computes now what depends on no input."""

from dataclasses import replace

from tuner.compiler.graph import Graph
from tuner.compiler.nodes import Value
from tuner.compiler.passes.infer_shapes import workloads_at
from tuner.compiler.passes.rewriting import constant


def fold_constants(graph: Graph) -> None:
    folded: dict[Value, Value] = {}
    kept = []
    for original in graph.nodes:
        node = replace(
            original, inputs=tuple(folded.get(value, value) for value in original.inputs)
        )
        arrays = [value.data for value in node.inputs if value.data is not None]
        if len(arrays) < len(node.inputs):
            kept.append(node)
            continue
        results = workloads_at([node], {})[node].fields.expected(*arrays)
        for value, result in zip(node.outputs, results, strict=True):
            folded[value] = constant(value.name, result)
    graph.nodes, graph.outputs = kept, [folded.get(value, value) for value in graph.outputs]
