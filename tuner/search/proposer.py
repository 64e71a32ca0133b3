"""Keeps one workload's next configs ready, from the log's favourites and from its search."""

import math
import time
from collections.abc import Hashable, Sequence

from tuner.core.space import Config, config_key
from tuner.core.trial import Phase, Trial
from tuner.search.drift import Drift, Timing
from tuner.search.search import Search

_THINKING_SHARE = 0.1  # of the time; past it, each fit of the models must serve more trials
_THINKING_SECONDS = 0.005  # a trial, which bounds it too where batches start small
_SMALLEST_BATCH, _LARGEST_BATCH = 4, 128  # the largest is reached only by a large fleet


class Proposer:
    """Asks the search for configs in batches, and tells it their results.

    `ready` holds configs that the search has reserved, and that are not yet submitted.
    """

    def __init__(self, search: Search, has_good_default: bool = True) -> None:
        """Without a good default the first trials matter most, so each gets a new fit."""
        self.search = search
        self._smallest_batch = _SMALLEST_BATCH if has_good_default else 1
        self._most_thinking = math.inf if has_good_default else _THINKING_SECONDS
        self.ready: list[Config] = []
        self.seconds = 0.0  # in the models and their proposals
        self._doubted: list[Trial] = []  # to be measured again, the fastest first
        self._drift = Drift()
        self._timings: list[Timing] = []
        self._duplicates: set[Hashable] = set()
        self._asking_seconds = 0.0

    def begin_with(self, configs: Sequence[Config], hints: Sequence[Trial]) -> None:
        """Queue the first configs, and learn from `hints`: trials whose times are in doubt."""
        timed = [trial for trial in hints if trial.latency]
        self.search.learn([(trial.config, trial.latency) for trial in timed])
        self._doubted = sorted(timed, key=lambda trial: trial.latency or 0.0)
        for config in configs:
            self._reserve(config)

    def fill(self, count: int, most: float, best: float | None, trial_seconds: float) -> None:
        """Have `count` configs ready, or a larger batch of at most `most` if asking is slow."""
        # No time that is left in doubt may claim to beat those that were measured again.
        while len(self.ready) < count and self._doubted:
            trial = self._doubted.pop(0)
            if (trial.latency or 0.0) < (best or math.inf):
                self._reserve(trial.config)
        if (lacking := count - len(self.ready)) > 0:
            began = time.monotonic()
            affordable = min(_THINKING_SHARE * trial_seconds, self._most_thinking)
            batch = min(self._asking_seconds / (affordable or math.inf), len(self._timings) / 4)
            batch = min(max(batch, self._smallest_batch), _LARGEST_BATCH, most - len(self.ready))
            self.ready += self.search.ask(max(lacking, int(batch)))
            self.seconds += (spent := time.monotonic() - began)
            self._asking_seconds = min(spent, 2 * self._asking_seconds or math.inf)

    def take(self, count: int) -> list[Config]:
        taken, self.ready = self.ready[:count], self.ready[count:]
        return taken

    def tell(self, trial: Trial) -> None:
        if trial.phase == Phase.DUPLICATE:
            self._duplicates.add(config_key(trial.config))
        self._timings.append(Timing(trial.config, trial.latency, trial.control))
        self.search.tell(trial.config, self._drift.seconds(trial), trial.report)
        for told in self._timings if self._drift.note(trial) else ():
            self.search.tell(told.config, self._drift.seconds(told))

    def fastest(self, count: int, within: float) -> list[Config]:
        """The best configs with distinct code, as far as they are `within` times the best."""
        ranked = self.search.history.fastest(200)
        near = (config for config, seconds in ranked if seconds <= within * ranked[0][1])
        return [config for config in near if config_key(config) not in self._duplicates][:count]

    def _reserve(self, config: Config) -> None:
        if config not in self.search.history:
            self.search.history.reserve(config)
            self.ready.append(config)
