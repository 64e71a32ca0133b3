"""What a workload's trials show: which knobs mattered, and how predictable their times are."""

import math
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
_LEAST_CORRELATION = 0.5
_ONE_SIDED_95, _SPEARMAN_VARIANCE = 1.645, 1.06


@dataclass(frozen=True)
class Insight:
    knobs: list[dict[str, Any]]
    times: list[tuple[float, float]]  # predicted and measured
    correlation: float | None
    warning: str  # why the model is too weak to trust, if it is


def explain(trials: Sequence[Trial], winner: str | None = None) -> Insight:
    """Rank the knobs of the trial whose id is `winner`, or else of the fastest.

    It reads only the trials, so it serves an op whose templates are not installed.
    """
    usable = [t for t in trials if t.latency and not t.invalidated and t.phase != Phase.DUPLICATE]
    won = next((trial for trial in usable if trial.id == winner), None)
    # Times in different cache modes cannot be compared.
    comparable = (t for t in usable if t.cold_cache == (won or usable[-1]).cold_cache)
    latest = {config_key(trial.config): trial for trial in comparable}
    timed = list(latest.values())[-_MOST:]
    if len(timed) < _FEWEST:
        return Insight([], [], None, f"it needs {_FEWEST} timed configs, and has {len(timed)}")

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

    best = (won or timed[int(seconds.argmin())]).config
    gains = {knob: gain for knob, gain in gains.items() if knob in best}  # not other templates'
    total = sum(gains.values())
    knobs = [
        {"name": knob, "importance": gain / total, "best": best[knob]}
        for knob, gain in sorted(gains.items(), key=lambda item: -item[1])
        if gain
    ]
    times = list(zip(predicted.tolist(), seconds.tolist(), strict=True))
    correlation = rank_correlation(predicted, seconds)
    return Insight(knobs, times, correlation, _weakness(correlation, len(timed)))


def _weakness(correlation: float, count: int) -> str:
    """Say why a rank correlation over `count` trials is too little to go by; empty if it is not.

    Its lower 95% confidence bound, by Fisher's transformation, must be high enough.
    """
    margin = _ONE_SIDED_95 * math.sqrt(_SPEARMAN_VARIANCE / (count - 3))
    if correlation >= math.tanh(math.atanh(_LEAST_CORRELATION) + margin):
        return ""
    return f"its predictions have a rank correlation of only {correlation:.2f} over {count} trials"
