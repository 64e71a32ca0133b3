"""What the trials of related problems suggest for one search, and how far to trust them."""

from collections.abc import Hashable, Sequence

import numpy as np
from cachetools import LRUCache

from tuner.core.op import Array
from tuner.core.space import Config, Space
from tuner.search.cost_model import rank_correlation
from tuner.search.encoding import Point
from tuner.search.shared_model import Problem, Results, SharedModel, fastest_first

_FAVOURITES, _MAX_FAVOURITES = 4, 64  # of each related problem, and of them all
_MAX_CACHED_MERITS = 24_000
_CREDIT, _CREDIT_RESULTS = 0.7, 6  # the agreement that is assumed, as if so many results showed it
_HALF_LIFE = 20  # own results, after which the prior's weight is halved


class Prior:
    """A search's view of a `SharedModel`. It is false while no related problem has results."""

    def __init__(self, own: Problem, model: SharedModel | None = None) -> None:
        self.own = own
        self._model = model or SharedModel()
        self._added = 0
        self._related: list[Problem] = []
        self._merits: LRUCache[Hashable, float] = LRUCache(_MAX_CACHED_MERITS)
        self._fits = 0  # of the model, when those merits were predicted

    def __bool__(self) -> bool:
        return bool(self._related)

    def add(self, space: Space, results: Results) -> None:
        """Take in a related problem, which counts for less than those before it."""
        if any(seconds for _, seconds in results):
            self._added += 1
            defaults = self.own.defaults if space is self.own.space else ()
            problem = Problem(space, lambda: results, defaults, self.own.traits, 1 / self._added)
            self._model.add(problem, problem)

    def refresh(self) -> None:
        """Catch up with the other problems' results, before a batch is proposed."""
        parts = self.own.space.parts.keys()
        self._related = [
            problem
            for problem in self._model.informative()
            if problem is not self.own and (parts & problem.space.parts.keys() or None in parts)
        ]
        if self._related:
            self._model.refresh()
        if self._fits != self._model.fits:
            self._fits = self._model.fits
            self._merits.clear()

    def favourites(self) -> list[Config]:
        """The related problems' best, as near as this space has them. They may not be valid."""
        each = min(max(_MAX_FAVOURITES // max(len(self._related), 1), 1), _FAVOURITES)
        best = (c for p in self._related for c, _ in fastest_first(p.results())[:each])
        return [config for config in map(self.own.space.nearest, best) if config is not None]

    def merits(self, points: Sequence[Point]) -> Array:
        """The merit that the model predicts for each point."""
        known = {point.key: self._merits.get(point.key) for point in points}
        if new := [point for point in points if known[point.key] is None]:
            rows = [self.own.describe(point.config, point.features) for point in new]
            for point, merit in zip(new, self._model.predict(rows), strict=True):
                known[point.key] = self._merits[point.key] = merit
        return np.array([known[point.key] for point in points])

    def trials_of(self, part: object) -> int:
        """How many of the related problems' results lie in one part of the space."""
        return sum(p.space.part_of(c) == part for p in self._related for c, _ in p.results())

    def trust(self, points: Sequence[Point], labels: Array) -> float:
        """Return the prior's weight, from 0 to 1.

        It grows with how well the prior ranks the results so far, and decays with their number.
        """
        agreement, count = rank_correlation(self.merits(points), labels), len(points)
        belief = (_CREDIT * _CREDIT_RESULTS + agreement * count) / (_CREDIT_RESULTS + count)
        return max(float(belief), 0.0) / (1 + (count / _HALF_LIFE) ** 2)
