"""Makes up inputs on which to time a model."""

from collections.abc import Mapping

import numpy as np

from tuner.compiler.graph import Graph
from tuner.compiler.inference import workloads_at
from tuner.compiler.model_inputs import ModelInputs
from tuner.compiler.nodes import Input, Node, Value
from tuner.core.errors import ModelError
from tuner.core.op import Array
from tuner.core.tensor_type import Sizes
from tuner.ops.registry import short_name
from tuner.ops.workload import Workload
from tuner.runtime.cpu.memory import aligned_copy


def example_inputs(graph: Graph, model_inputs: ModelInputs) -> list[dict[str, Array]]:
    """Return the inputs, by name, for each typical size that the graph can take.

    Floats are normal, indices cover their table, and other integers, such as masks, are ones.
    """
    rng, examples, refusals = np.random.default_rng(0), [], []
    for sizes in model_inputs.typical():
        try:
            counts = _index_counts(workloads_at(graph.nodes, graph.inputs, sizes))
        except ModelError as error:
            if any(model_inputs.given.values()):
                raise
            refusals.append(error)
        else:
            examples.append({i.value.name: _example(i, sizes, counts, rng) for i in graph.inputs})
    if refusals and not examples:
        raise refusals[0]
    return examples


def _example(
    item: Input, sizes: Sizes, index_counts: Mapping[Value, int], rng: np.random.Generator
) -> Array:
    value, shape = item.value, item.value.type.extents(sizes)
    data: Array
    if value in index_counts:
        data = rng.integers(0, max(index_counts[value], 1), shape)
    elif value.dtype.is_float and not item.is_integer:
        data = rng.standard_normal(shape, np.float32)
    else:
        data = np.ones(shape)
    return aligned_copy(np.asarray(data).astype(value.dtype.numpy))


def _index_counts(workloads: Mapping[Node, Workload]) -> dict[Value, int]:
    """Map each value that is used as an index to the rows of its smallest table."""
    counts: dict[Value, int] = {}
    for node, workload in reversed(list(workloads.items())):
        ranges = workload.fields.index_ranges()
        uses = [
            (value, ranges[name].stop)
            for name, value in zip(workload.input_types, node.inputs, strict=True)
            if name in ranges
        ]
        if node.output in counts and (workload.fields.is_view or short_name(node.op) == "cast"):
            uses.append((node.inputs[0], counts[node.output]))
        for value, count in uses:
            counts[value] = min(count, counts.get(value, count))
    return counts
