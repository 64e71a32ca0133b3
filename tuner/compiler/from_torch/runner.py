"""Runs an ATen graph, and builds it again whenever the weights that it has built in change."""

import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from tuner.compiler.from_torch import roles
from tuner.compiler.from_torch.graph_builder import GraphBuilder
from tuner.compiler.from_torch.options import Options
from tuner.compiler.from_torch.weights import Changes, State, Watch
from tuner.core.errors import NoScheduleError
from tuner.core.forks import delaying_forks

Addresses = tuple[int, ...]


@dataclass(frozen=True)
class _Build:
    """The graph for one module's weights, as they were in `state`."""

    run: Callable[..., Any]
    watch: Watch
    state: State
    changes: Changes


class Runner:
    """The callable that PyTorch gets for a graph. It builds on its first call, given the weights.

    `parameters` and `buffers` are the places of a module's own tensors among the arguments.
    """

    _boxed_call = True  # tells PyTorch to pass the arguments as one list

    def __init__(
        self,
        module: fx.GraphModule,
        parameters: Sequence[int],
        buffers: Sequence[int],
        options: Options,
        may_warn: bool,
    ) -> None:
        self._options = options
        builder = self._builder = GraphBuilder(module, [*parameters, *buffers], options, may_warn)
        learnt, held = ({builder.inputs[place] for place in side} for side in (parameters, buffers))
        if not builder.is_gpu:
            weights = learnt | roles.weight_like(module.graph, learnt, held, options.frozen)
            own = [*parameters, *buffers]
        else:  # nothing hashes a GPU's memory, so without a promise it packs on each call
            weights, own = learnt, [*parameters] if options.frozen else []
        self._own = list(filter(builder.can_build_in, own))
        self._weights = [place for place in self._own if builder.inputs[place] in weights]
        self._promised = set(parameters if options.frozen else ())
        # Modules of one class share a graph, and have weights of their own.
        self._built: dict[Addresses, _Build] = {}
        self._building = threading.Lock()

    def __call__(self, arguments: list[Any]) -> Any:
        build = self._built.get(self._addresses(arguments))
        state = build.watch.read(arguments) if build else None
        if build is None or state != build.state or not build.changes.are_settled:
            with delaying_forks(), self._building, torch.no_grad():
                if (latest := self._built.get(self._addresses(arguments))) is None:
                    build = self._for_new_tensors(arguments)
                else:
                    if latest is not build or state is None:  # another thread has built meanwhile
                        state = latest.watch.read(arguments)
                    build = self._renewed(latest, latest.watch, state, arguments)
                kept = {at: old for at, old in self._built.items() if not old.watch.is_abandoned}
                self._built = kept | {self._addresses(arguments): build}
        return build.run(*arguments)

    def _addresses(self, arguments: list[Any]) -> Addresses:
        return tuple([arguments[place].data_ptr() for place in self._weights])

    def _for_new_tensors(self, arguments: list[Any]) -> _Build:
        """Return a build for weights at new addresses: another module's, or ones assigned anew."""
        if not self._built:
            return self._first_build(arguments)
        addresses = self._addresses(arguments)

        def moved_from(earlier: Addresses) -> set[int]:
            pairs = zip(self._weights, earlier, addresses, strict=True)
            return {place for place, old, new in pairs if old != new}

        nearest = min(reversed(self._built), key=lambda earlier: len(moved_from(earlier)))
        old, moved = self._built[nearest], moved_from(nearest)
        if len(moved) == len(self._weights) and not old.watch.is_abandoned:
            return self._build(arguments, Changes())
        watch = self._watch(arguments, old.watch.places)
        return self._renewed(old, watch, watch.read(arguments), arguments, moved & watch.places)

    def _first_build(self, arguments: list[Any]) -> _Build:
        if self._options.tune or self._options.max_autotune:
            self._builder.tune(arguments, self._weights)
        try:
            return self._build(arguments, Changes())
        except NoScheduleError:
            # An older log lacks the newer ops, and has the workloads that come of taking every
            # buffer for a weight.
            usual, self._builder.as_released = self._weights, True
            for weights in [usual] if usual == self._own else [usual, self._own]:
                self._weights = weights
                with suppress(NoScheduleError):
                    return self._build(arguments, Changes())
            self._weights, self._builder.as_released = usual, False
            raise

    def _renewed(
        self,
        old: _Build,
        watch: Watch,
        state: State,
        arguments: list[Any],
        moved: Collection[int] = (),
    ) -> _Build:
        changed = watch.changed(old.state, state).union(moved)
        # With `strict` no weight becomes an input, because other pieces have other workloads.
        changes = old.changes if self._options.strict else old.changes.after(changed)
        if changed <= changes.restless == old.changes.restless:
            return _Build(old.run, watch, state, changes)
        return self._build(arguments, changes, watch.places)

    def _build(
        self, arguments: list[Any], changes: Changes, still_watched: Collection[int] = ()
    ) -> _Build:
        steady = [place for place in self._weights if place not in changes.restless]
        assignment = self._builder.assign(steady)
        watch = self._watch(arguments, self._builder.built_in(assignment).union(still_watched))
        state = watch.read(arguments)  # before the packing, so that a change meanwhile shows
        return _Build(self._builder.build(arguments, assignment), watch, state, changes)

    def _watch(self, arguments: list[Any], places: Collection[int]) -> Watch:
        tensors = {place: arguments[place] for place in self._weights}
        return Watch(tensors, places, self._promised, self._builder.target.threads or 1)
