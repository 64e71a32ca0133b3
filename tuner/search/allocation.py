"""Spends one budget on many workloads, where their total time can still fall most."""

import time
from collections.abc import Sequence
from functools import partial

from tuner.search.budget import Budget
from tuner.search.loop import TuningLoop
from tuner.search.result import Result

_SURVEY_SHARE = 0.3  # of the time, split evenly, to see what each workload costs
_STRETCH_SHARE = 0.5  # of an even split of the time, for each later stretch
_SETUP_SHARE = 0.1  # of a stretch, at most, for getting back to its workload
_HOPE = 0.05  # the gain that is still thought possible, after any run without one
_PATIENCE, _REAL_GAIN = 150, 1.01  # so many trials with no such gain, and a search has converged


def spend(loops: Sequence[TuningLoop], budget: Budget) -> None:
    """Run every loop to its end."""
    if len(loops) == 1 or not budget.has_deadline:
        for loop in loops:
            loop.run(budget)
        return

    def is_finished(loop: TuningLoop) -> bool:
        result = loop.result
        return loop.is_exhausted or has_converged(result) or budget.trials_left(result.trials) <= 0

    def stretch(loop: TuningLoop, seconds: float) -> None:
        loop.run(Budget(budget.trials, time.monotonic() + seconds), partial(is_finished, loop))

    even = budget.seconds_left / max(len(loops), 1)
    # The largest come last, with the others' trials to learn from.
    for loop in sorted(loops, key=lambda loop: loop.result.workload.fields.flops()):
        stretch(loop, min(_SURVEY_SHARE * even, budget.seconds_left))
    while unsettled := [loop for loop in loops if loop.result.state != "done"]:
        closing = sum(loop.setup_seconds + loop.closing_seconds for loop in unsettled)
        loop = max(unsettled, key=lambda loop: promise(loop.result))
        if (spare := budget.seconds_left - closing) <= loop.setup_seconds:
            break
        stretch(loop, min(max(_STRETCH_SHARE * even, loop.setup_seconds / _SETUP_SHARE), spare))
    for loop in unsettled:
        loop.run(Budget(budget.trials, time.monotonic()))


def promise(result: Result) -> float:
    """The fall in total time that another second of search may bring, up to a constant.

    It is more for a workload that is still improving, and returns diminish.
    """
    recent_gain = _gain_since(result, result.trials // 2) - 1
    cost = (result.latency or 0.0) * result.uses
    return float(cost * (_HOPE + min(recent_gain, 2 * _HOPE)) / max(result.seconds, 1e-3) ** 1.5)


def has_converged(result: Result) -> bool:
    since = min(result.trials - _PATIENCE, result.trials // 2)
    return since > 0 and _gain_since(result, since) < _REAL_GAIN


def _gain_since(result: Result, trials: int) -> float:
    before = [latency for found, latency in result.curve if found <= trials]
    return before[-1] / result.curve[-1][1] if before else 2.0
