"""Runs an ATen graph, with the pieces that tuner takes in place of their nodes."""

import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_map_only

from tuner.compiler.from_torch import report
from tuner.compiler.from_torch.cpu_piece import CpuPiece
from tuner.compiler.from_torch.gpu_node import GpuNode
from tuner.compiler.from_torch.operators import TUNED
from tuner.compiler.from_torch.options import Options
from tuner.compiler.from_torch.partition import aliased_views, pieces, reason_to_leave, weight_nodes
from tuner.compiler.from_torch.race import is_lost
from tuner.compiler.from_torch.translation import example
from tuner.compiler.from_torch.weights import Watch, addresses
from tuner.compiler.tune import tune
from tuner.core.target import Target
from tuner.runtime.cpu.host import usable_cores

Piece = CpuPiece | GpuNode


class Runner:
    """It builds on its first call, when it sees the weights, and again whenever they change."""

    _boxed_call = True  # tells PyTorch to pass the arguments as one list

    def __init__(
        self, module: fx.GraphModule, weight_places: Sequence[int], options: Options
    ) -> None:
        self._module, self._options, self._nodes = module, options, list(module.graph.nodes)
        self._inputs = [node for node in self._nodes if node.op == "placeholder"]
        self._weights = weight_nodes(module.graph, [self._inputs[place] for place in weight_places])
        self._places = [place for place in weight_places if self._inputs[place] in self._weights]
        devices = (example(n).device for n in self._inputs if isinstance(example(n), torch.Tensor))
        self._device = next((d for d in devices if d.type == "cuda"), torch.device("cpu"))
        self._reasons = {
            node: reason_to_leave(node, self._weights, self._device.type)
            for node in self._nodes
            if node.op == "call_function"
            and node not in self._weights
            and node.target is not operator.getitem
        }
        for node in aliased_views(module.graph) & self._reasons.keys():
            self._reasons[node] = "two results share its memory"
        # Modules of one class share a graph, and have weights of their own.
        self._built: dict[tuple[int, ...], tuple[Watch, Callable[..., Any]]] = {}
        self._building = threading.Lock()

    def __call__(self, arguments: list[Any]) -> Any:
        weights = [arguments[place] for place in self._places]
        built = self._built.get(key := addresses(weights))
        if built is None or not built[0].is_current(weights):
            with self._building, torch.no_grad():
                built = Watch(weights), self._build(arguments, is_first=not self._built)
                kept = {at: old for at, old in self._built.items() if not old[0].is_abandoned}
                self._built = kept | {key: built}
        return built[1](*arguments)

    def _build(self, arguments: list[Any], is_first: bool) -> Callable[..., Any]:
        weights, options = self._weight_values(arguments), self._options
        target = Target("cpu", min(torch.get_num_threads(), usable_cores()))
        if self._device.type == "cuda":
            target = Target(f"cuda:{self._device.index or 0}")
        if is_first and options.tune:
            self._tune(weights, target)
        parts = self._pieces(weights)
        for part in parts.values():
            part.build(target, options)
        if is_first:
            ours = {node for nodes in parts for node in nodes}
            report.entries.extend(entry for part in parts.values() for entry in part.report)
            for node in (node for node in self._reasons if node not in ours):
                report.note_left(
                    node.name, str(node.target), self._reasons[node] or "no tuned op adjoins it"
                )
        fixed = {(node,): _Fixed(node, weights[node]) for node in weights if node.target in TUNED}
        return self._rewritten({**parts, **fixed})

    def _weight_values(self, arguments: list[Any]) -> dict[fx.Node, Any]:
        values = {self._inputs[place]: arguments[place] for place in self._places}
        for node in self._nodes:
            if node in self._weights and node not in values:
                given: Any = fx.node.map_arg((node.args, node.kwargs), values.get)
                values[node] = node.target(*given[0], **given[1])
        return values

    def _pieces(self, weights: Mapping[fx.Node, Any]) -> dict[tuple[fx.Node, ...], Piece]:
        taken = [node for node, reason in self._reasons.items() if reason is None]
        if self._device.type == "cuda":
            return {(node,): GpuNode(node, weights) for node in taken}
        return {tuple(nodes): CpuPiece(nodes, weights) for nodes in pieces(self._nodes, set(taken))}

    def _tune(self, weights: Mapping[fx.Node, Any], target: Target) -> None:
        options, parts = self._options, self._pieces(weights)
        named = [pair for part in parts.values() for pair in part.workloads()]
        workloads = [workload for _, workload in named]
        tune(workloads, target, time_limit=options.tune, db=options.db, cold_cache="weights")
        lost = {w for w in set(workloads) if is_lost(w, target, options.db, self._device)}
        names = {name for name, workload in named if workload in lost}
        for node in (node for node in self._reasons if node.name in names):
            self._reasons[node] = "PyTorch ran it faster"

    def _rewritten(
        self, parts: Mapping[tuple[fx.Node, ...], "Piece | _Fixed"]
    ) -> Callable[..., Any]:
        """Each piece runs when its first result is needed, by which time its inputs can be made."""
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        owners = {node: part for nodes, part in parts.items() for node in nodes}
        for wanted in (
            node for node in self._nodes if node.op != "call_function" or node.is_impure()
        ):
            pending = [wanted]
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
        forward: Callable[..., Any] = fx.GraphModule(self._module, graph).forward
        return forward


class _Fixed:
    """A layer that reads only weights, such as one over learnt queries, is computed once."""

    def __init__(self, node: fx.Node, value: Any) -> None:
        self.inputs, self.outputs, self._value = list[fx.Node](), [node], value

    def __call__(self) -> list[Any]:
        return [tree_map_only(torch.Tensor, torch.clone, self._value)]  # the caller may change it


def _as_function(part: Callable[..., Any]) -> Callable[..., Any]:
    def tuner_piece(*tensors: torch.Tensor) -> Any:
        return part(*tensors)

    return tuner_piece
