"""Models pick among random configs, neighbours of the best, and their own earlier favourites."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from tuner.core.op import Array
from tuner.core.space import Config, config_key
from tuner.search.cost_model import CostModel, merits, require_xgboost
from tuner.search.encoding import Encoding, Point, feature_names, feature_table
from tuner.search.prior import Prior
from tuner.search.shared_model import Results, fastest_first
from tuner.search.strategies.uniform import RandomStrategy

if TYPE_CHECKING:
    from tuner.search.uncertainty import Covariance

_WARM_UP = 8  # results before the models are asked
_SUGGESTIONS = 4  # of those, from the prior
_APART = 100  # trials without the prior, after which all results are pooled
_RANDOM_SHARE = 0.03
_MAX_TRAINING_ROWS = 200  # results that the models learn from
_DRAWS, _ATTEMPTS = 100, 600  # new random candidates in a round, and tries to find them
_CARRIED = 300  # candidates that stay for the next round
_PARENTS = 4
_FINALISTS = 100  # candidates that a batch is picked from, beside their neighbours
_SHORTLIST = 8


class ModelGuidedStrategy(RandomStrategy):
    """A prior may lead to a config that is good, but far from the best, and hard to leave. So for
    as long as one of its finds is ahead, batches that do not trust it ignore all its finds too."""

    _carried: Sequence[Point] = ()
    _is_overtaken = False

    @classmethod
    def check_available(cls) -> None:
        require_xgboost()

    def propose(self) -> Iterator[Config]:
        self.prior.refresh()
        results, prior, is_led = self.history.results, self.prior, self._is_led()
        if is_led and len(self.history) >= _WARM_UP and self.rng.random() >= self._trust():
            results = [result for result in results if config_key(result[0]) not in self._led]
            is_led, prior = False, Prior(prior.own)
        if is_fitted := len(results) >= _WARM_UP and any(seconds for _, seconds in results):
            guided = self._inspected(self._picks(results, prior))
        else:
            guided = self._suggestions() if is_led else iter(())
        yield from self._with_luck(guided, is_fitted, is_led)
        yield from super().propose()

    def _with_luck(
        self, guided: Iterable[Config], is_lucky: bool, is_led: bool = False
    ) -> Iterator[Config]:
        """Yield the untried `guided` configs, mixed with a few random ones if it `is_lucky`."""
        at_random, share = super().propose(), _RANDOM_SHARE if is_lucky else 0.0
        for config in guided:
            if self.rng.random() < share and (lucky := next(at_random, None)):
                yield lucky
            if config not in self.history:
                if is_led:
                    self._led.add(config_key(config))
                yield config

    def _is_led(self) -> bool:
        """Whether the prior's finds are still kept apart."""
        if not self.prior or len(self.history) - len(self._led) > _APART:
            return False
        if len(self.history.results) >= _WARM_UP and (best := self.history.fastest(1)):
            self._is_overtaken |= config_key(best[0][0]) not in self._led
        return not self._is_overtaken

    def _trust(self) -> float:
        if not self.history.fastest(1):
            return 0.0
        configs, seconds = zip(*self._training_rows(self.history.results), strict=True)
        return self.prior.trust(list(map(self._encoding.point, configs)), merits(seconds))

    def _suggestions(self) -> Iterator[Config]:
        """Yield the configs that related problems suggest, for use before there are any results."""
        if (room := _SUGGESTIONS - len(self._led)) > 0:
            candidates = self._shortlist(self.prior.merits, [])
            order = np.argsort(-self.prior.merits(candidates), kind="stable")
            yield from (candidates[index].config for index in order[:room])

    def _picks(self, results: Results, prior: Prior) -> Iterator[Config]:
        from tuner.search.forecast import Forecast  # SciPy is slow to import

        point, training = self._encoding.point, self._training_rows(results)
        forecast = Forecast(
            self._encoding,
            self._covariance,
            prior,
            [(point(config), seconds) for config, seconds in training],
            [point(config) for config in self.history.pending[-_MAX_TRAINING_ROWS // 2 :]],
            seed=self.rng.getrandbits(31),
        )
        if candidates := self._shortlist(forecast.worth, self._parents(training)):
            yield from (pick.config for pick in forecast.picks(candidates))

    def _parents(self, training: Results) -> list[Point]:
        """The configs whose neighbours are candidates."""
        return [self._encoding.point(config) for config, time in training[:_PARENTS] if time]

    def _fresh(self) -> list[Point]:
        """Candidates from anywhere in the space."""
        draws = _DRAWS if self._carried else 4 * _DRAWS
        drawn = (self.space.draw(self.rng) for _ in range(draws * _ATTEMPTS // _DRAWS))
        fresh = [*islice(self._valid(drawn), draws)]
        return fresh if self._carried else [*fresh, *self._valid(self.prior.favourites())]

    def _shortlist(
        self, worth: Callable[[Sequence[Point]], Array], best: list[Point]
    ) -> list[Point]:
        """The worthiest candidates, and their neighbours, which lie two changes from the best."""
        candidates = self._untried([*self._carried, *self._fresh()], best)
        if not candidates:
            return []
        order = np.argsort(-worth(candidates), kind="stable")
        self._carried = [candidates[index] for index in order[:_CARRIED]]
        shortlist = self._untried(self._carried[:_FINALISTS], self._carried[: _PARENTS + 1])
        self._carried += shortlist[_FINALISTS:]
        return shortlist

    def _inspected(self, picks: Iterator[Config]) -> Iterator[Config]:
        """Rank the first few again, with a model that also knows what the compiler made of them."""
        shortlist = [*islice(picks, _SHORTLIST if self.inspect else 0)]
        if self.inspect and shortlist and (reports := self.inspect(shortlist)):
            for config, report in zip(shortlist, reports, strict=True):
                self.history.describe(config, report)
            training = self._training_rows(self.history.results)
            configs = [*shortlist, *(config for config, _ in training)]
            points = list(map(self._encoding.point, configs))
            rows = [{**p.features, **self.history.report(p.config)} for p in points]
            table = np.hstack(
                [self._encoding.table(points, ()), feature_table(rows, feature_names(rows))]
            )
            asked, taught = np.split(table, [len(shortlist)])
            labels = merits([seconds for _, seconds in training])
            scores = CostModel(taught, labels, self.rng.getrandbits(31)).predict(asked)
            shortlist = [shortlist[index] for index in np.argsort(-scores, kind="stable")]
        yield from shortlist
        yield from picks

    def _training_rows(self, results: Results) -> Results:
        """The best results and a sample of the rest, so that a long search does not slow down."""
        results = fastest_first(results)
        best, rest = results[: _MAX_TRAINING_ROWS // 2], results[_MAX_TRAINING_ROWS // 2 :]
        return [*best, *self.rng.sample(rest, min(len(rest), _MAX_TRAINING_ROWS // 2))]

    def _untried(self, points: Sequence[Point], parents: Sequence[Point]) -> list[Point]:
        """Return the points, and the parents' neighbours, that were never proposed."""
        around = (point for parent in parents for point in self._neighbours(parent))
        distinct = {point.key: point for point in (*points, *around)}
        return [point for key, point in distinct.items() if not self.history.has_key(key)]

    def _valid(self, configs: Iterable[Config]) -> Iterator[Point]:
        return filter(None, map(self._encoding.valid_point, configs))

    @cached_property
    def _neighbours(self) -> Callable[[Point], list[Point]]:
        space, encoding = self.space, self._encoding

        def neighbours(parent: Point) -> list[Point]:
            return [*filter(None, map(encoding.valid_point, space.neighbours(parent.config)))]

        return lru_cache(8 * _PARENTS)(neighbours)

    @cached_property
    def _led(self) -> set[Hashable]:
        """The configs that the prior has led to."""
        return set()

    @cached_property
    def _encoding(self) -> Encoding:
        return Encoding(self.space)

    @cached_property
    def _covariance(self) -> "Covariance":
        from tuner.search.uncertainty import Covariance

        return Covariance(self._encoding.weights())
