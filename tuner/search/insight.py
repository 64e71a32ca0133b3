"""What a workload's trials show: which knobs mattered, and how predictable their times are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tuner.core.space import config_key, is_amount
from tuner.core.trial import Phase, Trial
from tuner.search.cost_model import CostModel, rank_correlation
from tuner.search.encoding import feature_names, feature_table

_FOLDS = 5
_FEWEST, _MOST = 2 * _FOLDS, 1000  # trials
_TREES, _DEPTH = 40, 5


@dataclass(frozen=True)
class Insight:
    knobs: list[dict[str, Any]]
    times: list[tuple[float, float]]  # predicted and measured
    correlation: float | None


def explain(trials: Sequence[Trial]) -> Insight:
    """It reads only the trials, so it serves an op whose templates are not installed."""
    usable = [t for t in trials if t.latency and not t.invalidated and t.phase != Phase.DUPLICATE]
    latest = {config_key(t.config): t for t in usable if t.cold_cache == usable[-1].cold_cache}
    timed = list(latest.values())[-_MOST:]
    if len(timed) < _FEWEST:
        return Insight([], [], None)

    rows = [
        {
            (knob, None) if is_amount(v) else (knob, str(v)): v if is_amount(v) else 1
            for knob, v in c
        }
        for c in (trial.config.items() for trial in timed)
    ]
    columns = feature_names(rows)
    table = feature_table(rows, columns)
    seconds = np.array([trial.latency for trial in timed])
    labels, fold = np.log(seconds / seconds.min()), np.arange(len(timed)) % _FOLDS
    predicted, gains = np.zeros(len(timed)), dict.fromkeys((knob for knob, _ in columns), 0.0)
    for held_out in (fold == number for number in range(_FOLDS)):
        model = CostModel(table[~held_out], labels[~held_out], 0, _TREES, _DEPTH)
        predicted[held_out] = seconds.min() * np.exp(model.predict(table[held_out]))
        for (knob, _), gain in zip(columns, model.gains().tolist(), strict=True):
            gains[knob] += gain

    best, total = timed[int(seconds.argmin())].config, sum(gains.values())
    knobs = [
        {"name": knob, "importance": gain / total, "best": best.get(knob)}
        for knob, gain in sorted(gains.items(), key=lambda item: -item[1])
        if gain
    ]
    times = list(zip(predicted.tolist(), seconds.tolist(), strict=True))
    return Insight(knobs, times, rank_correlation(predicted, seconds))
