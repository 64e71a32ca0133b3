"""A cost model ranks random configs and neighbours of the best; a share stays random."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, lru_cache
from typing import Any

from tuner.core.space import Config, config_key
from tuner.search.cost_model import CostModel
from tuner.search.strategies.uniform import RandomStrategy

_WARM_UP = 6  # results before the model is asked
_RANDOM_SHARE = 0.1
_DRAWS = 200
_LESSONS = 500
_SHORTLIST = 8
_PARENTS = 5
_NEIGHBOURS = 30  # of each parent


class ModelGuidedStrategy(RandomStrategy):
    def propose(self) -> Iterator[Config]:
        at_random = super().propose()
        if len(self.history.results) >= _WARM_UP and self.history.fastest(1):
            for config in self._inspected(self._ranked()):
                if self.rng.random() < _RANDOM_SHARE and (lucky := next(at_random, None)):
                    yield lucky
                if config not in self.history:
                    yield config
        yield from at_random

    def _ranked(self) -> list[Config]:
        model = CostModel(self._features, self._lessons(), seed=self.rng.getrandbits(31))
        parents = [config for config, _ in self.history.fastest(_PARENTS)]
        drawn = [self.space.draw(self.rng) for _ in range(_DRAWS)]
        ranked = model.rank(self._new([*drawn, *self._neighbours(parents)]))
        # A second step, from the model's own favourites, reaches configs two changes away.
        return model.rank(self._new([*ranked[: _DRAWS // 4], *self._neighbours(ranked[:_PARENTS])]))

    def _inspected(self, ranked: list[Config]) -> list[Config]:
        """Rank the first few again, with a model that also knows what the compiler made of them."""
        shortlist = ranked[:_SHORTLIST]
        reports = self.inspect(shortlist) if self.inspect and shortlist else None
        if not reports:
            return ranked
        for config, report in zip(shortlist, reports, strict=True):
            self.history.describe(config, report)

        def features(config: Config) -> dict[str, float]:
            report = self.history.report(config)
            return self._features(config) | {f"report:{name}": report[name] for name in report}

        model = CostModel(features, self._lessons(), seed=self.rng.getrandbits(31))
        return model.rank(shortlist) + ranked[_SHORTLIST:]

    def _lessons(self) -> list[tuple[Config, float | None]]:
        """The best results and a sample of the rest, so that a long search does not slow down."""
        results = sorted(self.history.results, key=lambda result: result[1] or math.inf)
        best, rest = results[: _LESSONS // 2], results[_LESSONS // 2 :]
        return best + self.rng.sample(rest, min(len(rest), _LESSONS // 2))

    def _features(self, config: Config) -> dict[str, float]:
        return self._features_by_key(config_key(config))

    @cached_property
    def _features_by_key(self) -> Callable[[Any], dict[str, float]]:
        space = self.space
        return lru_cache(8 * _LESSONS)(lambda key: space.features(Config(key)))

    def _neighbours(self, parents: list[Config]) -> list[Config]:
        return [
            self.space.mutate(parent, self.rng) for parent in parents for _ in range(_NEIGHBOURS)
        ]

    def _new(self, configs: Iterable[Config]) -> list[Config]:
        distinct = {config_key(config): config for config in configs}.values()
        return [c for c in distinct if c not in self.history and self.space.is_valid(c)]
