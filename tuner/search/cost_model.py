"""The XGBoost model of how fast a config is, and what it is taught."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from tuner.core.errors import TunerError
from tuner.core.op import Array

_SETTINGS = {
    "learning_rate": 0.35,
    "min_child_weight": 0,
    "subsample": 0.8,
    "colsample_bylevel": 0.5,
    "tree_method": "exact",
    "nthread": 1,  # idle OpenMP threads would spin while a candidate is timed
    "verbosity": 0,
}


def merits(seconds: Sequence[float | None]) -> Array:
    """The cube of each speed's share of the best, so that errors count most at the fast end.

    A failure counts as a slow result, and not as no speed at all: the fastest configs often lie
    at the edge of a region that fails.
    """
    speeds = np.array([1 / max(time, 1e-300) if time else np.nan for time in seconds])
    speeds[np.isnan(speeds)] = np.nanquantile(speeds, 0.25)
    return np.asarray((speeds / speeds.max()) ** 3)


def rank_correlation(a: Array, b: Array) -> float:
    """Spearman's; 0 where either side is all one value."""
    ranks = []
    for values in (a, b):
        ordered = np.sort(values)
        ranks.append(ordered.searchsorted(values) + ordered.searchsorted(values, "right") - len(a))
    return float(ranks[0] @ ranks[1] / (np.linalg.norm(ranks[0]) * np.linalg.norm(ranks[1]) or 1))


def require_xgboost() -> Any:
    """Import it only now: that is slow, and other strategies do without it."""
    try:
        return import_module("xgboost")
    except Exception as error:  # it has its own kinds, for a library that does not load
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        advice = "reinstall it, or tune with the strategy `random`"
        raise TunerError(f"XGBoost cannot be imported ({cause}); {advice}") from None


class CostModel:
    def __init__(
        self,
        table: Array,
        labels: Array,
        seed: int,
        trees: int = 16,
        depth: int = 4,
        weights: Array | None = None,
    ) -> None:
        xgboost = require_xgboost()
        data = xgboost.DMatrix(table, label=labels, weight=weights, nthread=1)
        self._columns = table.shape[1]
        self._booster = xgboost.Booster(_SETTINGS | {"seed": seed, "max_depth": depth}, [data])
        for tree in range(trees):
            self._booster.update(data, tree)

    def predict(self, table: Array) -> Array:
        return np.asarray(self._booster.inplace_predict(table), float)

    def gains(self) -> Array:
        """How much of the error each column removed."""
        found = self._booster.get_score(importance_type="total_gain")
        return np.array([found.get(f"f{column}", 0.0) for column in range(self._columns)])
