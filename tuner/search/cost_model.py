"""An XGBoost model of how fast a config is."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tuner.core.op import Array
from tuner.core.space import Config

_TREES = 30
_SETTINGS = {
    "max_depth": 5,
    "learning_rate": 0.25,
    "min_child_weight": 0,
    "subsample": 0.85,
    "colsample_bylevel": 0.6,
    "tree_method": "exact",
    "nthread": 1,  # idle OpenMP threads would spin while a candidate is timed
}


class CostModel:
    """Learns speed as a share of the best so far, which keeps its attention on the fast end.

    A failure counts as no speed at all.
    """

    def __init__(
        self,
        features: Callable[[Config], Mapping[str, float]],
        results: Sequence[tuple[Config, float | None]],
        seed: int,
    ) -> None:
        import xgboost  # slow to import, and other strategies do without it

        self._features = features
        rows = [features(config) for config, _ in results]
        self._columns = list(dict.fromkeys(name for row in rows for name in row))
        speeds = np.array([0.0 if seconds is None else 1 / seconds for _, seconds in results])
        data = xgboost.DMatrix(self._matrix(rows), label=(speeds / speeds.max()) ** 2, nthread=1)
        self._booster = xgboost.train(_SETTINGS | {"seed": seed}, data, _TREES)

    def rank(self, configs: Sequence[Config]) -> list[Config]:
        """The configs, from the fastest predicted to the slowest."""
        if not configs:
            return []
        scores = self._booster.inplace_predict(self._matrix(list(map(self._features, configs))))
        return [configs[index] for index in np.argsort(-scores, kind="stable")]

    def _matrix(self, rows: Sequence[Mapping[str, float]]) -> Array:
        return np.array(
            [[row.get(name, math.nan) for name in self._columns] for row in rows], np.float32
        )
