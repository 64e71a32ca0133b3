"""Chooses each workload's schedule by its time inside the model, and checks the whole.

1. Build the model with default schedules, with the search's winners, and, as time allows, with
   each workload's second best config, its third, and so on.
2. The builds take turns, with a clock between the nodes. For each workload, the times of its
   configs are logged as a final round. Without time for enough turns, the search's winners stay.
3. Build what the log now gives, and time it against the defaults. If it is slower, they win.
"""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from statistics import fmean, median

from tuner.compiler.examples import example_inputs
from tuner.compiler.executable import NodeTime
from tuner.compiler.graph import Graph
from tuner.compiler.last_round.cost import MOST_RUNNERS_UP, weight_bytes
from tuner.compiler.last_round.finalists import Finalists, FinalistScheduler, by_rank
from tuner.compiler.last_round.results import ModelResults, ModelTime
from tuner.compiler.last_round.turns import (
    FEWEST_TURNS,
    TURN_SECONDS,
    is_steady,
    one_turn,
    time_turn,
    turns,
    usual,
)
from tuner.compiler.model import Model, build_model, build_untuned
from tuner.compiler.model_inputs import ModelInputs
from tuner.core.op import Array
from tuner.core.space import Config
from tuner.log_protocol import LogProtocol
from tuner.measure.in_process import timing_here
from tuner.measure.watchdog import Watchdog
from tuner.ops.workload import Workload
from tuner.runtime.cpu.host import usable_memory
from tuner.templates.catalog import Catalog

Feed = Mapping[str, Array]

# How much slower alone a config may be, and still win in a model. With several threads it also
# matters whose cache holds the input, which timing a kernel alone cannot show.
_MARGIN, _MARGIN_WITH_THREADS = 1.08, 1.25
_LEAST_SHARE = 0.015  # of the model's time, for a workload's runners-up to be worth compiling
_CHOOSING_SHARE = 0.6  # of the time that is left; the check and its build have the rest
# Of the round's time, which may be added while the times are in doubt.
_CHOOSING_OVERTIME, _CHECKING_OVERTIME = 0.08, 0.15
_NEGLIGIBLE_SECONDS = 0.3  # so little may be spent even past the deadline
_CHOOSING_TURNS = 8  # on fewer, a choice is worse than that of the search's own final round
_MEMORY_SHARE = 0.25  # that the builds' weights may take
_DEFAULTS_KEPT = "the tuned schedules did not make the whole model faster, so the defaults stay"


class LastRound:
    """Times each workload's finalists inside the model, and keeps the fastest.

    It updates the log and the `results`, and ends at the `deadline` or as soon after as it can.

    It runs in this process, so it refuses to start unless the job has verified every default.
    """

    def __init__(
        self,
        graph: Graph,
        model_inputs: ModelInputs,
        results: ModelResults,
        log: LogProtocol,
        job: str,
        deadline: float,
    ) -> None:
        self._graph, self._inputs, self._log, self._deadline = graph, model_inputs, log, deadline
        self._began = time.monotonic()
        self._results, self._target = results, results[0].target
        self._finalists = {
            result.workload: Finalists(Catalog(result.workload, self._target), log, job)
            for result in results
        }
        self._feeds = example_inputs(graph, model_inputs)
        self._watchdog = Watchdog()
        self._watchdog.arm(deadline)

    def run(self) -> None:
        untuned = build_untuned(self._graph, self._target, self._inputs)
        began = time.monotonic()
        tuned = self._build({})
        build_seconds = time.monotonic() - began
        for model, feed in product((untuned, tuned), self._feeds):
            model(**feed)  # a first call pays for the arena's pages, and for any planning
        nodes = [node for feed in self._feeds for node in tuned.profile(**feed)]
        choosing = _choosing_seconds(nodes, builds=2)
        if choosing <= max(_CHOOSING_SHARE * self._seconds_left, _NEGLIGIBLE_SECONDS):
            self._choose([untuned, tuned, *self._build_runners_up(nodes, build_seconds)])
            tuned = self._build({})
        for number, feed in enumerate(self._feeds):
            if self._results.note:  # the check of another size has changed the log
                tuned = self._build({})
            seconds = self._seconds_left / (len(self._feeds) - number)
            self._check(untuned, tuned, feed, max(seconds, _NEGLIGIBLE_SECONDS))

    def _build_runners_up(self, nodes: Sequence[NodeTime], build_seconds: float) -> list[Model]:
        """As many as there is time to build and then to time. `nodes` are the tuned build's."""
        seconds, winners = defaultdict[Workload, float](float), {}
        for node in nodes:
            if workload := node.workload:
                seconds[workload] += node.seconds
                if node.schedule and node.schedule.workload == workload:
                    winners[workload] = node.schedule.config
        margin = _MARGIN if self._target.threads == 1 else _MARGIN_WITH_THREADS
        ranked = {
            workload: self._finalists[workload].runners_up(winner, margin)
            for workload, winner in winners.items()
            if workload in self._finalists
            and seconds[workload] >= _LEAST_SHARE * sum(seconds.values())
        }
        room = _MEMORY_SHARE * usable_memory() / max(weight_bytes(self._graph), 1) - 2
        models: list[Model] = []
        for pinned in by_rank(ranked)[: max(min(MOST_RUNNERS_UP, int(room)), 0)]:
            choosing = _choosing_seconds(nodes, builds=len(models) + 3)
            if choosing > _CHOOSING_SHARE * (self._seconds_left - build_seconds):
                break
            began = time.monotonic()
            models.append(self._build(pinned))
            build_seconds = time.monotonic() - began
        return models

    def _choose(self, models: Sequence[Model]) -> None:
        totals: list[list[float]] = [[] for _ in models]

        def is_in_doubt() -> bool:
            return not all(map(is_steady, totals))

        seconds = _CHOOSING_SHARE * self._seconds_left
        overtime = _CHOOSING_OVERTIME * (time.monotonic() - self._began)
        with timing_here(self._target, self._watchdog):
            for _ in turns(_CHOOSING_TURNS, seconds, is_in_doubt, overtime):
                for model, samples in zip(models, totals, strict=True):
                    samples.append(sum(self._sample_nodes(model, feed) for feed in self._feeds))
        for workload in self._finalists:
            self._settle(workload)

    def _sample_nodes(self, model: Model, feed: Feed) -> float:
        """Take one sample of each workload, as the mean over its uses. Return the nodes' total."""
        profiles = one_turn(partial(model.profile, **feed))
        uses, configs = defaultdict[Workload, list[float]](list), {}
        for times in zip(*profiles, strict=True):
            workload, schedule = times[0].workload, times[0].schedule
            if schedule and schedule.workload == workload and workload in self._finalists:
                uses[workload].append(median(node.seconds for node in times))
                configs[workload] = schedule.config
        for workload, seconds in uses.items():
            self._finalists[workload].add_sample(configs[workload], fmean(seconds))
        return median(sum(node.seconds for node in profile) for profile in profiles)

    def _check(self, untuned: Model, tuned: Model, feed: Feed, seconds: float) -> None:
        nodes, before, after = tuned.profile(**feed), list[float](), list[float]()
        changed = {
            node.workload
            for node in nodes
            if node.schedule
            and node.workload
            and (finalists := self._finalists.get(node.workload))
            and node.schedule.config != finalists.default
        }

        def has_lost() -> bool:
            return bool(changed) and usual(after) > usual(before)

        def is_in_doubt() -> bool:
            """A loss is, too: it undoes all that tuning found."""
            return has_lost() or not (is_steady(before) and is_steady(after))

        overtime = _CHECKING_OVERTIME * (time.monotonic() - self._began) / len(self._feeds)
        with timing_here(self._target, self._watchdog):
            for _ in turns(FEWEST_TURNS, seconds, is_in_doubt, overtime):
                before.append(_time_turn(untuned, feed))
                after.append(_time_turn(tuned, feed))
            if has_lost() and not all(self._finalists[w].was_timed for w in changed):
                for _ in range(FEWEST_TURNS):
                    self._sample_nodes(untuned, feed)
        if has_lost():
            for workload in changed:
                self._settle(workload, only_default=True)
            self._results.note, after = _DEFAULTS_KEPT, before
        elif _configs(tuned) == _configs(untuned):
            before = after = before + after  # they are the same model
        shapes = {name: array.shape for name, array in feed.items()}
        self._results.times.append(ModelTime(shapes, usual(before), usual(after)))

    def _settle(self, workload: Workload, only_default: bool = False) -> None:
        if not self._finalists[workload].was_timed:
            return
        finals = self._finalists[workload].finals(only_default)
        self._log.settle(finals, default=finals[0])
        result = next(result for result in self._results if result.workload == workload)
        result.best = min(finals, key=lambda trial: trial.latency or 0.0)
        result.default_latency = finals[0].latency

    def _build(self, pinned: Mapping[Workload, Config]) -> Model:
        scheduler = FinalistScheduler(self._target, self._log, self._finalists, pinned)
        return build_model(self._graph.copy(), scheduler, **self._inputs.given)

    @property
    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()


def _choosing_seconds(nodes: Sequence[NodeTime], builds: int) -> float:
    return _CHOOSING_TURNS * builds * max(sum(node.seconds for node in nodes), TURN_SECONDS)


def _configs(model: Model) -> dict[Workload, Config]:
    return {e.schedule.workload: e.schedule.config for e in model.report if e.schedule}


def _time_turn(model: Model, feed: Feed) -> float:
    return time_turn(partial(model, *feed.values()))
