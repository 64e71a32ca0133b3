"""The model-guided search for a space with defaults: it starts at them, and widens from there."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from tuner.core.op import Array
from tuner.core.space import Config
from tuner.search.encoding import Point
from tuner.search.shared_model import Results, fastest_first
from tuner.search.strategies.model_guided import ModelGuidedStrategy
from tuner.search.strategies.uniform import RandomStrategy

_WARM_UP = 6  # results before a workload's own models are asked
_LOCAL_TRIALS = 24  # results before random configs are candidates
_HOPELESS_MERIT = 0.15  # predicted for a part's default: about half the best's speed
_EVIDENCE = 2  # related results of a part, before that prediction is believed
_TIE_BREAK = 0.02  # of merit: trees give many candidates the same


class FromDefaultsStrategy(ModelGuidedStrategy):
    """A template's default is better than nearly all of its random configs, so none warms it up.

    Each part's default comes first. Then come the best's neighbours, as the prior ranks them, until
    there are results to fit. A part that lags far behind the best gets no more candidates.
    """

    def propose(self) -> Iterator[Config]:
        self.prior.refresh()
        yield from self._plausible_defaults()
        results = self.history.results
        if len(results) >= _WARM_UP and any(seconds for _, seconds in results):
            picks = self._inspected(self._picks(results, self.prior))
            yield from self._with_luck(picks, self._is_wide)
        else:
            yield from self._with_luck(self._first_steps(), False)
        yield from RandomStrategy.propose(self)

    @property
    def _is_wide(self) -> bool:
        return len(self.history.results) >= _LOCAL_TRIALS

    def _plausible_defaults(self) -> Iterator[Config]:
        """One that related problems show to be hopeless waits until the search widens."""
        prior = self.prior
        for number, config in enumerate(prior.own.defaults):
            if config in self.history:
                continue
            is_judged = number and prior.trials_of(self.space.part_of(config)) >= _EVIDENCE
            merit = prior.merits([self._encoding.point(config)])[0] if is_judged else 1.0
            if merit > _HOPELESS_MERIT or self._is_wide:
                yield config

    def _first_steps(self) -> Iterator[Config]:
        best = [config for config, _ in self.history.fastest(1)] or self.prior.own.defaults[:1]
        centre = self._encoding.point(best[0])
        if not self.prior:
            return self._one_knob_each(centre)
        candidates = self._shortlist(self._jittered_merits, [centre])
        order = np.argsort(-self._jittered_merits(candidates), kind="stable")
        return (candidates[index].config for index in order)

    def _jittered_merits(self, points: Sequence[Point]) -> Array:
        jitter = [self.rng.uniform(0, _TIE_BREAK) for _ in points]
        return np.asarray(self.prior.merits(points) + jitter)

    def _one_knob_each(self, centre: Point) -> Iterator[Config]:
        """The centre's neighbours, taking the knobs in turn, and the least tried first."""
        by_knob: dict[str, list[tuple[float, Config]]] = defaultdict(list)
        tried: dict[str, int] = defaultdict(int)
        for point in self._neighbours(centre):
            (knob,) = (k for k, value in point.config.items() if value != centre.config[k])
            steps = sum(abs(a - b) for a, b in zip(point.positions, centre.positions, strict=True))
            by_knob[knob].append((steps + self.rng.random(), point.config))
            tried[knob] += self.history.has_key(point.key)
        knobs = sorted(by_knob, key=lambda knob: tried[knob] + self.rng.random())
        queues = [sorted(by_knob[knob], key=lambda step: step[0]) for knob in knobs]
        untried = ([c for _, c in queue if c not in self.history] for queue in queues)
        return (config for row in zip_longest(*untried) for config in row if config is not None)

    def _fresh(self) -> list[Point]:
        if self._is_wide:
            return super()._fresh()
        return [] if self._carried else [*self._valid(self.prior.favourites())]

    def _parents(self, training: Results) -> list[Point]:
        """Return the usual parents, and the best config of each part of the space."""
        leaders = {self.space.part_of(c): c for c, seconds in reversed(training) if seconds}
        return [*super()._parents(training), *map(self._encoding.point, leaders.values())]

    def _untried(self, points: Sequence[Point], parents: Sequence[Point]) -> list[Point]:
        hopeless, untried = self._hopeless_parts(), super()._untried(points, parents)
        return [point for point in untried if self.space.part_of(point.config) not in hopeless]

    def _hopeless_parts(self) -> set[Any]:
        """Return the parts of the space that are too slow to search further.

        A part's best must take twice the overall best's time after one trial, or 1.25 times after
        16.
        """
        times: dict[Any, list[float]] = defaultdict(list)
        for config, seconds in fastest_first(self.history.results):
            if seconds:
                times[self.space.part_of(config)].append(seconds)
        best = min((own[0] for own in times.values()), default=0.0)
        return {p for p, own in times.items() if own[0] > best * (1 + 1 / math.sqrt(len(own)))}
