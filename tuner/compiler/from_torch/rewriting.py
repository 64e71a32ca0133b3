"""Puts the parts that tuner computes into an ATen graph, in place of their nodes."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import fx
from torch.utils._pytree import tree_map_only


class Part(Protocol):
    inputs: list[fx.Node]
    outputs: list[fx.Node]

    def __call__(self, *tensors: torch.Tensor) -> list[Any]: ...


class Precomputed:
    """A layer that reads only weights, such as one over learnt queries, is computed once."""

    def __init__(self, node: fx.Node, value: Any) -> None:
        self.inputs, self.outputs, self._value = list[fx.Node](), [node], value

    def __call__(self, *tensors: torch.Tensor) -> list[Any]:
        return [tree_map_only(torch.Tensor, torch.clone, self._value)]  # the caller may change it


def rewritten(
    module: fx.GraphModule, parts: Mapping[tuple[fx.Node, ...], Part]
) -> Callable[..., Any]:
    """Return the graph as a callable, with each part in place of its nodes.

    Each part runs when its first result is needed, by which time its inputs can be made.
    """
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    owners = {node: part for nodes, part in parts.items() for node in nodes}
    for wanted in module.graph.nodes:
        # Attention counts as impure, for its dropout. What a part takes has no such effects.
        has_effects = wanted.is_impure() and wanted not in owners
        pending = [wanted] if wanted.op != "call_function" or has_effects else []
        while pending:
            node, part = pending[-1], owners.get(pending[-1])
            sources = part.inputs if part else node.all_input_nodes
            if missing := [source for source in sources if source not in copies]:
                pending += reversed(missing)
                continue
            if pending.pop() in copies:
                continue
            if part is None:
                copies[node] = graph.node_copy(node, copies.__getitem__)
                continue
            call = graph.call_function(_as_function(part), tuple(copies[s] for s in sources))
            for number, output in enumerate(part.outputs):
                copies[output] = graph.call_function(operator.getitem, (call, number))
    forward: Callable[..., Any] = fx.GraphModule(module, graph).forward
    return forward


def _as_function(part: Part) -> Callable[..., Any]:
    def tuner_piece(*tensors: torch.Tensor) -> Any:
        return part(*tensors)

    return tuner_piece
