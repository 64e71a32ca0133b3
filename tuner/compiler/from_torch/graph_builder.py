"""Builds an ATen graph for given weights, with the pieces that tuner takes in place of their nodes.

A module's tensors are named by their places among a call's arguments. Those that are `steady` may
be packed or folded; all others are read on each call.
"""

import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import fx

from tuner.compiler.from_torch import report, roles
from tuner.compiler.from_torch.cpu_piece import CpuPiece
from tuner.compiler.from_torch.gpu_node import GpuNode
from tuner.compiler.from_torch.operators import TUNED
from tuner.compiler.from_torch.options import Options
from tuner.compiler.from_torch.partition import aliased_views, pieces, reason_to_leave
from tuner.compiler.from_torch.race import is_lost
from tuner.compiler.from_torch.rewriting import Precomputed, rewritten
from tuner.compiler.from_torch.translation import example, tensor_inputs
from tuner.compiler.lookup import best
from tuner.compiler.tune import tune
from tuner.core.target import Target
from tuner.runtime.cpu.host import usable_cores

Piece = CpuPiece | GpuNode

_AUTOTUNE_SECONDS = 2  # for each workload that `max-autotune` finds untuned


class GraphBuilder:
    """`own` are the places of the module's parameters and buffers."""

    def __init__(self, module: fx.GraphModule, own: Collection[int], options: Options) -> None:
        self._module, self._options, self._nodes = module, options, list(module.graph.nodes)
        self.inputs = [node for node in self._nodes if node.op == "placeholder"]
        devices = (example(n).device for n in self.inputs if isinstance(example(n), torch.Tensor))
        self.device = next((d for d in devices if d.type == "cuda"), torch.device("cpu"))
        self._own = roles.derived_from(module.graph, [self.inputs[place] for place in own])
        self._lost: set[str] = set()  # the names of the nodes that PyTorch ran faster
        self._has_reported = False

    def can_build_in(self, place: int) -> bool:
        """Whether it is a plain tensor of a fixed shape, with memory that can be read."""
        node = self.inputs[place]
        tensor = example(node)
        if node not in self._own or not isinstance(tensor, torch.Tensor):
            return False
        return tensor.layout == torch.strided and tensor.device.type in ("cpu", self.device.type)

    def built_in(self, steady: Collection[int]) -> set[int]:
        """Those whose values `build` keeps, so that it is stale once they change."""
        weights, precomputed = self._assign(steady)
        taken = pieces(self._nodes, {node for node, reason in self._reasons.items() if not reason})
        packed = {source for nodes in taken for source in tensor_inputs(nodes)} & weights
        sources = roles.ancestors(packed | precomputed)
        return {place for place in steady if self.inputs[place] in sources}

    def build(self, arguments: list[Any], steady: Collection[int]) -> Callable[..., Any]:
        weights, precomputed = self._assign(steady)
        values = self._values(weights | precomputed, arguments)
        parts = self._pieces({node: values[node] for node in weights})
        for part in parts.values():
            part.build(self.target, self._options)
        if not self._has_reported:
            self._report(parts)
            self._has_reported = True
        fixed = {(node,): Precomputed(node, values[node]) for node in precomputed}
        return rewritten(self._module, {**parts, **fixed})

    def _assign(self, steady: Collection[int]) -> tuple[set[fx.Node], set[fx.Node]]:
        """Find each node's reason to stay with PyTorch, if it has one.

        Returns the weights that the others may build in, and the layers that read only weights.
        """
        graph, device = self._module.graph, self.device.type
        constant = roles.derived_from(graph, [self.inputs[place] for place in steady])
        weights = set(constant)
        if not self._options.frozen:
            weights -= roles.better_left_in_place(graph, constant)
        self._reasons = {
            node: reason_to_leave(node, weights, self._own, device)
            for node in self._nodes
            if node.op == "call_function"
            and node not in constant
            and node.target is not operator.getitem
        }
        for node in aliased_views(graph) & self._reasons.keys():
            self._reasons[node] = "two results share its memory"
        for node in (node for node in self._reasons if node.name in self._lost):
            self._reasons[node] = "PyTorch ran it faster"
        read = {n for node, why in self._reasons.items() if not why for n in node.all_input_nodes}
        return weights & read, {node for node in constant if node.target in TUNED}

    def _values(self, nodes: Collection[fx.Node], arguments: list[Any]) -> dict[fx.Node, Any]:
        """Of some nodes that are computed from weights alone."""
        values, needed = dict(zip(self.inputs, arguments, strict=True)), roles.ancestors(nodes)
        for node in self._nodes:
            if node in needed and node not in values:
                given: Any = fx.node.map_arg((node.args, node.kwargs), values.get)
                values[node] = node.target(*given[0], **given[1])
        return values

    def _pieces(self, weights: Mapping[fx.Node, Any]) -> dict[tuple[fx.Node, ...], Piece]:
        taken = [node for node, reason in self._reasons.items() if reason is None]
        if self.device.type == "cuda":
            return {(node,): GpuNode(node, weights) for node in taken}
        return {tuple(nodes): CpuPiece(nodes, weights) for nodes in pieces(self._nodes, set(taken))}

    def tune(self, arguments: list[Any], steady: Collection[int]) -> None:
        """Tune its workloads, and leave to PyTorch from now on those that it runs faster."""
        (weights, _), db, target = self._assign(steady), self._options.db, self.target
        values = self._values(weights, arguments)
        parts = self._pieces({node: values[node] for node in weights})
        named = [pair for part in parts.values() for pair in part.workloads()]
        workloads, seconds = [workload for _, workload in named], self._options.tune
        if not seconds:
            workloads = [w for w in workloads if best(w, target, db=db).source != "exact"]
            seconds = _AUTOTUNE_SECONDS * len(set(workloads))
        if workloads:
            tune(workloads, target, time_limit=seconds, db=db, cold_cache="weights")
        lost = {w for w in {w for _, w in named} if is_lost(w, target, db, self.device)}
        self._lost = {name for name, workload in named if workload in lost}

    def _report(self, parts: Mapping[tuple[fx.Node, ...], Piece]) -> None:
        ours = {node for nodes in parts for node in nodes}
        report.entries.extend(entry for part in parts.values() for entry in part.report)
        for node, reason in self._reasons.items():
            if node not in ours:
                report.note_left(node.name, str(node.target), reason or "no tuned op adjoins it")

    @property
    def target(self) -> Target:
        if self.device.type == "cuda":
            return Target(f"cuda:{self.device.index or 0}")
        return Target("cpu", min(torch.get_num_threads(), usable_cores()))
