"""Builds an ATen graph for given weights, with the pieces that tuner takes in place of their nodes.

A module's tensors are named by their places among a call's arguments. Those that are `steady` may
be packed or folded; all others are read on each call.
"""

import operator
import statistics
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from tuner.compiler.from_torch import report, roles
from tuner.compiler.from_torch.gpu_node import GpuNode
from tuner.compiler.from_torch.operators import ANCHORS, EMBEDDING, TUNED
from tuner.compiler.from_torch.options import Options
from tuner.compiler.from_torch.partition import (
    aliased_views,
    had_gpu_kernel,
    is_new,
    pieces,
    reason_to_leave,
)
from tuner.compiler.from_torch.piece import CpuPiece, GpuPiece, Piece
from tuner.compiler.from_torch.race import is_lost
from tuner.compiler.from_torch.rewriting import Precomputed, rewritten
from tuner.compiler.from_torch.translation import example, tensor_inputs
from tuner.compiler.lookup import best
from tuner.core.target import Target
from tuner.runtime.cpu.host import usable_cores
from tuner.runtime.devices import resolve

Parts = dict[tuple[fx.Node, ...], Piece | GpuNode]

_AUTOTUNE_SECONDS = 2  # for each workload that `max-autotune` finds untuned


@dataclass(frozen=True)
class Assignment:
    """Who computes each node, given which of a module's tensors are steady."""

    reasons: dict[fx.Node, str | None]  # to stay with PyTorch; None for a node that tuner takes
    weights: set[fx.Node]  # those that the nodes taken may build in
    precomputed: set[fx.Node]  # layers that read only weights

    @property
    def taken(self) -> list[fx.Node]:
        return [node for node, reason in self.reasons.items() if reason is None]


class GraphBuilder:
    """Builds one ATen graph, once its weights are known.

    `own` are the places of the module's parameters and buffers.
    """

    def __init__(
        self, module: fx.GraphModule, own: Collection[int], options: Options, may_warn: bool
    ) -> None:
        self._module, self._options, self._nodes = module, options, list(module.graph.nodes)
        self.inputs = [node for node in self._nodes if node.op == "placeholder"]
        devices = (example(n).device for n in self.inputs if isinstance(example(n), torch.Tensor))
        self.device = next((d for d in devices if d.type == "cuda"), torch.device("cpu"))
        self.is_gpu = is_gpu(self.device)
        self._own = roles.derived_from(module.graph, [self.inputs[place] for place in own])
        self._lost: set[str] = set()  # the names of the nodes that PyTorch ran faster
        self._has_reported, self._may_warn = False, may_warn
        self.as_released = False  # whether to ask only for the workloads that version 0.1 did

    def can_build_in(self, place: int) -> bool:
        """Whether it is a plain tensor of a fixed shape, with memory that can be read."""
        node = self.inputs[place]
        tensor = example(node)
        if node not in self._own or not isinstance(tensor, torch.Tensor):
            return False
        return tensor.layout == torch.strided and tensor.device.type in ("cpu", self.device.type)

    def assign(self, steady: Collection[int]) -> Assignment:
        graph, device = self._module.graph, self.device.type
        constant = roles.derived_from(graph, [self.inputs[place] for place in steady])
        weights = set(constant)
        if not self._options.frozen:
            weights -= roles.better_left_in_place(graph, constant)
        # A table is read where it lies, so it needs neither a copy nor a watch.
        weights -= {node.args[0] for node in self._nodes if node.target is EMBEDDING}
        reasons = {
            node: reason_to_leave(node, weights, self._own, device, self.is_gpu)
            for node in self._nodes
            if node.op == "call_function"
            and node not in constant
            and node.target is not operator.getitem
        }
        for node in aliased_views(graph) & reasons.keys():
            reasons[node] = "two results share its memory"
        for node in (node for node in reasons if node.name in self._lost):
            reasons[node] = "PyTorch ran it faster"
        for node in [*reasons] if self.as_released else ():
            if is_new(node) or (self.is_gpu and not had_gpu_kernel(node)):
                reasons[node] = "the log has no schedule for it"
        if self.is_gpu and not self.as_released:
            lacking = self._without_gpu_kernels([node for node in reasons if not reasons[node]])
            reasons |= {n: "no GPU kernel has this form" for n in reasons if n.name in lacking}
        read = {n for node, why in reasons.items() if not why for n in node.all_input_nodes}
        precomputed = {node for node in constant if node.target in TUNED}
        return Assignment(reasons, weights & read, precomputed)

    def _without_gpu_kernels(self, taken: Collection[fx.Node]) -> set[str]:
        parts = (GpuPiece(each, {}, self._options, False) for each in pieces(self._nodes, {*taken}))
        return {name for part in parts for name in part.without_kernels(resolve(self.target))}

    def built_in(self, assignment: Assignment) -> set[int]:
        """The places whose values `build` keeps, so that it is stale once they change."""
        taken = pieces(self._nodes, set(assignment.taken))
        packed = {source for nodes in taken for source in tensor_inputs(nodes)} & assignment.weights
        sources = roles.ancestors(packed | assignment.precomputed)
        return {place for place, node in enumerate(self.inputs) if node in sources}

    def build(self, arguments: list[Any], assignment: Assignment) -> Callable[..., Any]:
        values = self._values(assignment.weights | assignment.precomputed, arguments)
        parts = self._pieces(assignment.taken, {node: values[node] for node in assignment.weights})
        for part in parts.values():
            part.build(self.target)
        if not self._has_reported:
            _report(parts, assignment.reasons)
            self._has_reported = True
            if not parts and self._may_warn:
                report.warn_of_nothing(_commonest(assignment.reasons))
        fixed = {(node,): Precomputed(node, values[node]) for node in assignment.precomputed}
        return rewritten(self._module, {**parts, **fixed})

    def _values(self, nodes: Collection[fx.Node], arguments: list[Any]) -> dict[fx.Node, Any]:
        """Evaluate some nodes that are computed from weights alone."""
        values, needed = dict(zip(self.inputs, arguments, strict=True)), roles.ancestors(nodes)
        for node in self._nodes:
            if node in needed and node not in values:
                given: Any = fx.node.map_arg((node.args, node.kwargs), values.get)
                values[node] = node.target(*given[0], **given[1])
        return {node: values[node] for node in nodes}

    def _pieces(self, taken: Collection[fx.Node], weights: Mapping[fx.Node, Any]) -> Parts:
        if self.is_gpu and self.as_released:
            return {(node,): GpuNode(node, weights, self._options) for node in taken}
        kind = GpuPiece if self.is_gpu else CpuPiece
        return {
            tuple(nodes): kind(nodes, weights, self._options, self.as_released)
            for nodes in pieces(self._nodes, set(taken))
        }

    def tune(self, arguments: list[Any], steady: Collection[int]) -> None:
        """Tune its workloads, and leave to PyTorch from now on those that it runs faster."""
        from tuner.compiler.tune import tune  # the search's libraries take memory and time

        assignment, db, target = self.assign(steady), self._options.db, self.target
        parts = self._pieces(assignment.taken, self._values(assignment.weights, arguments))
        named = [pair for part in parts.values() for pair in part.workloads()]
        workloads, seconds = [workload for _, workload in named], self._options.tune
        if not seconds:
            workloads = [w for w in workloads if best(w, target, db=db).source != "exact"]
            seconds = _AUTOTUNE_SECONDS * len(set(workloads))
        if workloads:
            tune(workloads, target, time_limit=seconds, db=db, cold_cache="weights")
        lost = {w for w in {w for _, w in named} if is_lost(w, target, db, self.device)}
        self._lost = {name for name, workload in named if workload in lost}

    @property
    def target(self) -> Target:
        if self.is_gpu:
            return Target(f"cuda:{self.device.index or 0}")
        return Target("cpu", min(torch.get_num_threads(), usable_cores()))


def is_gpu(device: torch.device) -> bool:
    return bool(device.type == "cuda")


def _commonest(reasons: Mapping[fx.Node, str | None]) -> str:
    """Why nothing was taken: above all, why the layers were not."""
    of_layers = [reason for node, reason in reasons.items() if reason and node.target in ANCHORS]
    return statistics.mode(of_layers or ["it has no layer that tuner takes"])


def _report(parts: Parts, reasons: Mapping[fx.Node, str | None]) -> None:
    ours = {node for nodes in parts for node in nodes}
    report.entries.extend(entry for part in parts.values() for entry in part.report)
    for node, reason in reasons.items():
        if node not in ours:
            report.note_left(node.name, str(node.target), reason or "no tuned op adjoins it")
