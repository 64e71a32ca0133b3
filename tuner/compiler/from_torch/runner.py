"""Runs an ATen graph, with the pieces that tuner takes in place of their nodes."""

import operator
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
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
from tuner.compiler.from_torch.weights import Changes, State, Watch
from tuner.compiler.lookup import best
from tuner.compiler.tune import tune
from tuner.core.forks import delaying_forks
from tuner.core.target import Target
from tuner.runtime.cpu.host import usable_cores

Piece = CpuPiece | GpuNode

_AUTOTUNE_SECONDS = 2  # for each workload that `max-autotune` finds untuned


@dataclass(frozen=True)
class _Build:
    """The graph for one module's weights, as they were in `state`."""

    run: Callable[..., Any]
    watch: Watch
    state: State
    changes: Changes


class Runner:
    """It builds on its first call, when it sees the weights, and again whenever they change.

    `parameters` and `buffers` are the places of a module's own tensors among the arguments.
    """

    _boxed_call = True  # tells PyTorch to pass the arguments as one list

    def __init__(
        self,
        module: fx.GraphModule,
        parameters: Sequence[int],
        buffers: Sequence[int],
        options: Options,
    ) -> None:
        self._module, self._options, self._nodes = module, options, list(module.graph.nodes)
        self._inputs = [node for node in self._nodes if node.op == "placeholder"]
        devices = (example(n).device for n in self._inputs if isinstance(example(n), torch.Tensor))
        self._device = next((d for d in devices if d.type == "cuda"), torch.device("cpu"))
        learnt, held = ({self._inputs[place] for place in side} for side in (parameters, buffers))
        self._own = roles.derived_from(module.graph, learnt | held)
        if self._device.type == "cpu":
            weights = learnt | roles.weight_like(module.graph, learnt, held, options.frozen)
        else:  # nothing hashes a GPU's memory, so without a promise it packs on each call
            weights = learnt if options.frozen else set()
        self._places = [n for n, node in enumerate(self._inputs) if node in weights & self._own]
        self._promised = set(parameters if options.frozen else ())
        self._lost: set[str] = set()  # the names of the nodes that PyTorch ran faster
        # Modules of one class share a graph, and have weights of their own.
        self._built: dict[tuple[int, ...], _Build] = {}
        self._building = threading.Lock()

    def __call__(self, arguments: list[Any]) -> Any:
        addresses = tuple([arguments[place].data_ptr() for place in self._places])
        build = self._built.get(addresses)
        state = build.watch.read(arguments) if build else None
        if build is None or state != build.state or not build.changes.are_settled:
            with delaying_forks(), self._building, torch.no_grad():
                if (latest := self._built.get(addresses)) is None:
                    build = self._first_build(arguments)
                elif latest is build and state:
                    build = self._renewed(latest, state, arguments)
                else:  # another thread has built meanwhile
                    build = self._renewed(latest, latest.watch.read(arguments), arguments)
                kept = {at: old for at, old in self._built.items() if not old.watch.is_abandoned}
                self._built = kept | {addresses: build}
        return build.run(*arguments)

    def _renewed(self, old: _Build, state: State, arguments: list[Any]) -> _Build:
        changed, restless = old.watch.changed(old.state, state), old.changes.restless
        if not self._options.strict:  # other pieces would have other workloads
            old.changes.note(changed)
        is_usable = changed <= restless == old.changes.restless
        run = old.run if is_usable else self._build(arguments, old.changes.restless)
        return _Build(run, old.watch, state, old.changes)

    def _first_build(self, arguments: list[Any]) -> _Build:
        is_first = not self._built
        if is_first and (self._options.tune or self._options.max_autotune):
            self._tune(arguments)
        weights, precomputed = self._assign(restless=())
        taken = pieces(self._nodes, {node for node, reason in self._reasons.items() if not reason})
        baked = {source for nodes in taken for source in tensor_inputs(nodes)} & weights
        sources = roles.ancestors(baked | precomputed)
        watched = {n: arguments[n] for n in self._places if self._inputs[n] in sources}
        watch = Watch(watched, self._promised, self._target.threads or 1)
        state = watch.read(arguments)  # before the packing, so that a change meanwhile shows
        return _Build(self._build(arguments, (), is_first), watch, state, Changes())

    def _build(
        self, arguments: list[Any], restless: Collection[int], is_first: bool = False
    ) -> Callable[..., Any]:
        weights, precomputed = self._assign(restless)
        values = self._values(weights | precomputed, arguments)
        parts = self._pieces({node: values[node] for node in weights})
        for part in parts.values():
            part.build(self._target, self._options)
        if is_first:
            self._report(parts)
        fixed = {(node,): Precomputed(node, values[node]) for node in precomputed}
        return rewritten(self._module, {**parts, **fixed})

    def _assign(self, restless: Collection[int]) -> tuple[set[fx.Node], set[fx.Node]]:
        """Find each node's reason to stay with PyTorch, if it has one.

        Returns the weights that the others may build in, and the layers that read only weights.
        """
        graph, device = self._module.graph, self._device.type
        steady = [self._inputs[place] for place in self._places if place not in restless]
        constant = roles.derived_from(graph, steady)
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
        values, needed = dict(zip(self._inputs, arguments, strict=True)), roles.ancestors(nodes)
        for node in self._nodes:
            if node in needed and node not in values:
                given: Any = fx.node.map_arg((node.args, node.kwargs), values.get)
                values[node] = node.target(*given[0], **given[1])
        return values

    def _pieces(self, weights: Mapping[fx.Node, Any]) -> dict[tuple[fx.Node, ...], Piece]:
        taken = [node for node, reason in self._reasons.items() if reason is None]
        if self._device.type == "cuda":
            return {(node,): GpuNode(node, weights) for node in taken}
        return {tuple(nodes): CpuPiece(nodes, weights) for nodes in pieces(self._nodes, set(taken))}

    def _tune(self, arguments: list[Any]) -> None:
        (weights, _), db, target = self._assign(restless=()), self._options.db, self._target
        values = self._values(weights, arguments)
        parts = self._pieces({node: values[node] for node in weights})
        named = [pair for part in parts.values() for pair in part.workloads()]
        workloads, seconds = [workload for _, workload in named], self._options.tune
        if not seconds:
            workloads = [w for w in workloads if best(w, target, db=db).source != "exact"]
            seconds = _AUTOTUNE_SECONDS * len(set(workloads))
        if workloads:
            tune(workloads, target, time_limit=seconds, db=db, cold_cache="weights")
        lost = {w for w in {w for _, w in named} if is_lost(w, target, db, self._device)}
        self._lost = {name for name, workload in named if workload in lost}

    def _report(self, parts: Mapping[tuple[fx.Node, ...], Piece]) -> None:
        ours = {node for nodes in parts for node in nodes}
        report.entries.extend(entry for part in parts.values() for entry in part.report)
        for node, reason in self._reasons.items():
            if node not in ours:
                report.note_left(node.name, str(node.target), reason or "no tuned op adjoins it")

    @property
    def _target(self) -> Target:
        if self._device.type == "cuda":
            return Target(f"cuda:{self._device.index or 0}")
        return Target("cpu", min(torch.get_num_threads(), usable_cores()))
