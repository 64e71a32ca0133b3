"""The search on its own, for anything that can be measured."""

import math
import numbers
import random
from collections.abc import Mapping
from itertools import islice
from typing import Any

from tuner.core.errors import InputError, suggest
from tuner.core.space import Config, Space
from tuner.search.budget import check_count
from tuner.search.history import History, Inspect, Report
from tuner.search.strategies import STRATEGIES


class Search:
    """`ask` for configs, measure them, and `tell` the results, in any order.

    `inspect` gives a report, a mapping of costly features, for each config of a shortlist. The
    cost model then ranks the shortlist again, having learnt from the reports passed to `tell`.
    """

    def __init__(
        self,
        space: Space,
        strategy: str = "xgboost",
        seed: int = 0,
        *,
        inspect: Inspect | None = None,
    ) -> None:
        if not isinstance(space, Space):
            raise InputError(f"space must be a tuner.Space, not {type(space).__name__}")
        if strategy not in STRATEGIES:
            raise InputError(f"unknown strategy {strategy!r}; {suggest(strategy, STRATEGIES)}")
        check_count("seed", seed, least=0)
        self.space = space
        self.history = History()
        self._strategy = STRATEGIES[strategy](
            space, self.history, random.Random(int(seed)), inspect
        )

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
        is_time = isinstance(seconds, numbers.Real) and 0 < seconds < math.inf
        if seconds is not None and not is_time:
            raise InputError(
                f"seconds must be a positive number, or None for a failure, not {seconds!r}"
            )
        config = self.space.canonical(config)
        self.history.record(config, None if seconds is None else float(seconds))
        if report:
            self.history.describe(config, report)

    @property
    def best(self) -> tuple[Config, float] | None:
        """The fastest config told so far, and its seconds."""
        return next(iter(self.history.fastest(1)), None)
