"""The search on its own, for anything that can be measured."""

import math
import numbers
import random
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from tuner.core.errors import ConfigError, InputError, suggest
from tuner.core.space import Config, Space
from tuner.search.budget import check_count
from tuner.search.history import History, Inspect, Report
from tuner.search.prior import Prior
from tuner.search.shared_model import Problem, SharedModel
from tuner.search.strategies import STRATEGIES, WITH_DEFAULTS

Trials = Iterable[tuple[Mapping[str, Any], float | None]]


class Search:
    """`ask` for configs, measure them, and `tell` the results, in any order.

    `prior` holds the (config, seconds) of a related problem, as for `learn`.
    `inspect` gives a report, a mapping of costly features, for each config of a shortlist. The
    cost model then ranks the shortlist again, having learnt from the reports passed to `tell`.
    """

    def __init__(
        self,
        space: Space,
        strategy: str = "xgboost",
        seed: int = 0,
        *,
        prior: Trials = (),
        inspect: Inspect | None = None,
    ) -> None:
        if not isinstance(space, Space):
            raise InputError(f"space must be a tuner.Space, not {type(space).__name__}")
        if strategy not in STRATEGIES:
            raise InputError(f"unknown strategy {strategy!r}; {suggest(strategy, STRATEGIES)}")
        check_count("seed", seed, least=0)
        STRATEGIES[strategy].check_available()
        self.space = space
        self.history = History()
        self._prior = Prior(Problem(space, lambda: self.history.results))
        self._strategy = STRATEGIES[strategy](
            space, self.history, self._prior, random.Random(int(seed)), inspect
        )
        self.learn(prior)

    def join(
        self,
        model: SharedModel,
        key: Hashable,
        defaults: Sequence[Config],
        traits: Mapping[str, float],
    ) -> None:
        """Share a model with a run's other searches, under `key`. Call it before anything else.

        `defaults` has a good config of each part of the space, the most promising first; or none.
        """
        own, old = Problem(self.space, self._prior.own.results, defaults, traits), self._strategy
        model.add(key, own)
        self._prior = Prior(own, model)
        strategy = WITH_DEFAULTS.get(type(old), type(old)) if defaults else type(old)
        self._strategy = strategy(self.space, self.history, self._prior, old.rng, old.inspect)

    def learn(self, trials: Trials, space: Space | None = None) -> None:
        """Take the (config, seconds) of one related problem: another shape, or another device.

        They guide the search for as long as its own results agree with them. `space` is theirs, if
        it is not this one; a config outside it is passed over. Give the nearest problem first.
        """
        space, results = space or self.space, []
        for trial in trials:
            if not isinstance(trial, tuple | list) or len(trial) != 2:
                raise InputError(f"a prior trial is a config and its seconds, not {trial!r}")
            with suppress(ConfigError):
                results.append((space.canonical(trial[0]), _checked(trial[1])))
        self._prior.add(space, results)

    def ask(self, count: int = 1) -> list[Config]:
        """Configs never asked or told before: fewer than `count` only when the space runs out."""
        check_count("count", count, least=0)
        configs = []
        for config in islice(self._strategy.propose(), count):
            self.history.reserve(config)
            configs.append(config)
        return configs

    def tell(
        self, config: Mapping[str, Any], seconds: float | None, report: Report | None = None
    ) -> None:
        """Record what a config took, or None if it failed. It need not have been asked for."""
        seconds, config = _checked(seconds), self.space.canonical(config)
        self.history.record(config, seconds)
        if report:
            self.history.describe(config, report)

    @property
    def best(self) -> tuple[Config, float] | None:
        """The fastest config told so far, and its seconds."""
        return next(iter(self.history.fastest(1)), None)


def _checked(seconds: object) -> float | None:
    if seconds is None:
        return None
    if not isinstance(seconds, numbers.Real) or not 0 < float(seconds) < math.inf:
        raise InputError(
            f"seconds must be a positive number, or None for a failure, not {seconds!r}"
        )
    return float(seconds)
