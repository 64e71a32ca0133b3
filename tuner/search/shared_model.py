"""One XGBoost model of many problems' trials, which predicts for a config of any of them."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tuner.core.op import Array
from tuner.core.space import Config, Space, config_key, is_amount
from tuner.search.cost_model import CostModel, merits
from tuner.search.encoding import feature_names, feature_table

Results = Sequence[tuple[Config, float | None]]
Row = dict[str, float]

_MAX_TRAINING_ROWS = 1200  # from all problems together
_TREES, _DEPTH = 50, 6
_REFIT_GROWTH = 1.2  # of the number of results, from one fit to the next
_FEWEST_RESULTS = 2  # of a problem, before they say anything of one another


@dataclass(eq=False)
class Problem:
    """A space and its results so far. `traits` tell it from the other problems.

    A config is read by its knobs' values, by how they differ from those of its part's default, and
    by its space's features. All of these mean the same whatever the shape.
    """

    space: Space
    results: Callable[[], Results]
    defaults: Sequence[Config] = ()
    traits: Mapping[str, float] = field(default_factory=dict)
    weight: float = 1.0

    def describe(self, config: Config, features: Mapping[str, float]) -> Row:
        row = {"constant": 0.0, **self.traits, **features}  # XGBoost needs a column
        part = self.space.part_of(config)
        knobs = self.space.parts[part].knobs
        for knob, value in config.items():
            if is_amount(value):
                row[f"{knob}="] = value
                row[f"{knob} is last"] = value == knobs[knob][-1]  # such as a whole extent
            else:
                row[f"{knob}={value}"] = 1.0
        if default := next((d for d in self.defaults if self.space.part_of(d) == part), None):
            changes = {f"{k} changed": _change(default[k], v) for k, v in config.items()}
            row |= changes
            row["changes"] = sum(map(bool, changes.values()))
            row["is the default part"] = default is self.defaults[0]
        return row


class SharedModel:
    """A cost model for many problems.

    It is refitted on use, once their results have grown enough.
    """

    def __init__(self) -> None:
        self.problems: dict[Hashable, Problem] = {}
        self.fits = 0
        self._fitted: tuple[CostModel, list[str]] | None = None
        self._fitted_results = 0
        self._rows: dict[tuple[Problem, Hashable], Row] = {}  # of the last fit

    def add(self, key: Hashable, problem: Problem) -> None:
        """Take in a problem, in place of any other with its key."""
        self.problems[key] = problem

    def informative(self) -> list[Problem]:
        """The problems that have results to learn from."""
        return [problem for problem in self.problems.values() if _is_informative(problem)]

    def refresh(self) -> None:
        results = {problem: problem.results() for problem in self.informative()}
        count = sum(map(len, results.values()))
        if count > _REFIT_GROWTH * self._fitted_results:
            self._fit(results)
            self._fitted_results, self.fits = count, self.fits + 1

    def predict(self, rows: Sequence[Row]) -> Array:
        """The merit of each row, by the last `refresh`."""
        assert self._fitted
        model, names = self._fitted
        return model.predict(feature_table(rows, names))

    def _fit(self, results: Mapping[Problem, Results]) -> None:
        rows, labels, weights = {}, [], []
        share = max(_MAX_TRAINING_ROWS // len(results) // 2, 1)
        for problem, own in results.items():
            ranked = fastest_first(own)
            rest = ranked[share:]
            kept = [*ranked[:share], *rest[:: len(rest) // share + 1]]
            for (config, _), merit in zip(kept, merits([time for _, time in kept]), strict=True):
                if (key := (problem, config_key(config))) not in rows:
                    rows[key] = self._rows.get(key) or problem.describe(
                        config, problem.space.features(config)
                    )
                    labels.append(merit)
                    weights.append(problem.weight)
        self._rows, names = rows, feature_names([*rows.values()])
        table = feature_table([*rows.values()], names)
        model = CostModel(table, np.array(labels), 0, _TREES, _DEPTH, np.array(weights))
        self._fitted = model, names


def fastest_first(results: Results) -> Results:
    return sorted(results, key=lambda result: result[1] or math.inf)


def _is_informative(problem: Problem) -> bool:
    results = problem.results()
    enough = _FEWEST_RESULTS if problem.defaults else 1
    return len(results) >= enough and any(seconds for _, seconds in results)


def _change(default: object, value: object) -> float:
    """Doublings from the default, for amounts; else whether it differs."""
    if is_amount(default) and is_amount(value):
        return math.log2((value + 0.5) / (default + 0.5))
    return float(value != default)
