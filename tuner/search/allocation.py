"""Spends one budget on many workloads, where their total time can still fall most.

plan      which workloads there is time to search; the others get only their default
survey    each in turn, the quickest to check first, so that all have a verified schedule
search    a stretch at a time, for the workload with most promise
close     final rounds, the least promising first, whenever only their time is left
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tuner.search import estimates
from tuner.search.budget import Budget
from tuner.search.loop import TuningLoop
from tuner.search.result import CONVERGED, EXHAUSTED, ONLY_DEFAULT, Result

_MARGIN_SHARE, _MARGIN_SECONDS = (
    0.04,
    0.4,
)  # of the limit, for processes to end and results to print
_FEWEST_TRIALS = 8  # that make a search worth its set-up and final round
_SURVEY_SHARE = 0.4  # of the time, split by weight
_STRETCH_GROWTH = 0.5  # of the time that a workload has had, for its next stretch
_STRETCH_SHARE = 0.5  # of an even split of the time, at most
_SETUP_SHARE = 0.2  # of a stretch, at most, for getting back to its workload
_BUILT_SHARE = 0.4  # of a trial's time, for one that was built ahead
_FINAL_SHARE = 0.04  # of a workload's time
_FINAL_SECONDS = (0.02, 1.5)
_HOPE = 0.05  # the gain that is still thought possible, after any run without one
_PATIENCE, _REAL_GAIN = 150, 1.01  # so many trials with no such gain, and a search has converged


def spend(
    loops: Sequence[TuningLoop], budget: Budget, warn: Callable[[str], None] = lambda _: None
) -> None:
    """Run every loop to its end. `warn` is told at the start if time is too short for all."""
    margin = min(_MARGIN_SHARE * budget.seconds_left, _MARGIN_SECONDS)
    budget = replace(budget, deadline=budget.deadline - margin)
    if len(loops) <= 1 or not budget.has_deadline:
        for loop in loops:
            loop.run(budget)
    else:
        chosen = _plan(loops, budget.seconds_left)
        if len(chosen) < len(loops):
            warn(_shortage(loops, chosen))
        even = budget.seconds_left / len(chosen)
        for loop in loops:
            loop.final_share, loop.final_bounds = _FINAL_SHARE, _FINAL_SECONDS
        _survey(loops, chosen, budget)
        _search(chosen, budget, _STRETCH_SHARE * even)
    for loop in loops if budget.has_deadline else ():
        if not loop.result.note and (note := _ending(loop, budget, len(loops) > 1)):
            loop.conclude(note)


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


def _plan(loops: Sequence[TuningLoop], seconds: float) -> list[TuningLoop]:
    """The weightiest loops that fit once every default is checked, and at least one."""
    chosen: list[TuningLoop] = []
    seconds -= sum(map(_default_seconds, loops))
    for loop in sorted(loops, key=_weight, reverse=True):
        if (cost := _search_seconds(loop)) <= seconds or not chosen or not cost:
            chosen.append(loop)
            seconds -= cost
    return chosen


def _shortage(loops: Sequence[TuningLoop], chosen: Sequence[TuningLoop]) -> str:
    needed = sum(_default_seconds(loop) + _search_seconds(loop) for loop in loops)
    share = sum(map(_weight, chosen)) / sum(map(_weight, loops))
    return (
        f"the time limit is too short to search all {len(loops)} workloads, which needs about "
        f"{needed + 1:.0f} s; {len(loops) - len(chosen)} of them, with about {1 - share:.0%} of "
        "the running time, will get only their default"
    )


def _survey(loops: Sequence[TuningLoop], chosen: Sequence[TuningLoop], budget: Budget) -> None:
    """The largest come last, with the others' trials to learn from."""
    shares = {loop: _weight(loop) ** 0.5 for loop in chosen}
    unit = _SURVEY_SHARE * budget.seconds_left / sum(shares.values())
    waiting = sorted(loops, key=_default_seconds, reverse=True)
    while waiting:
        loop = waiting.pop()
        owed = sum(map(_default_seconds, waiting)) + _closing_seconds(loops)
        # The weightier ones that are still to come have first claim on what is left.
        owed += sum(_search_seconds(w) for w in waiting if shares.get(w, 0) > shares.get(loop, 0))
        if loop in shares:
            seconds = max(unit * shares[loop], _search_seconds(loop) / 2)
            _stretch(loop, budget, min(seconds, budget.seconds_left - owed))
        else:
            _close(loop, budget)


def _search(loops: Sequence[TuningLoop], budget: Budget, longest: float) -> None:
    while unsettled := [loop for loop in loops if loop.result.state != "done"]:
        ranked = sorted(unsettled, key=lambda loop: promise(loop.result))
        loop, spare = ranked[-1], budget.seconds_left - _closing_seconds(unsettled)
        spare -= sum(each.built_ahead * each.trial_seconds * _BUILT_SHARE for each in unsettled)
        least = loop.setup_seconds / _SETUP_SHARE + _FEWEST_TRIALS * loop.trial_seconds / 2
        usual = min(_STRETCH_GROWTH * loop.result.seconds, longest)
        if len(unsettled) == 1 and not _is_finished(loop, budget):
            loop.run(budget, gives_up=partial(_is_finished, loop, budget))
        elif spare > loop.setup_seconds + 2 * loop.trial_seconds:
            _stretch(loop, budget, min(max(usual, least), spare))
        else:  # it may take less than was kept for it, and the rest then goes to the others
            _close(ranked[0], budget, ranked[1:])


def _stretch(loop: TuningLoop, budget: Budget, seconds: float) -> None:
    stretch = Budget(budget.trials, time.monotonic() + seconds)
    loop.run(stretch, closes=False, gives_up=partial(_is_finished, loop, budget))


def _close(loop: TuningLoop, budget: Budget, others: Sequence[TuningLoop] = ()) -> None:
    """The configs that were built ahead are measured first, if there is time."""
    trials = loop.result.trials
    trials += int(min(loop.built_ahead, budget.trials_left(trials)))
    seconds = budget.seconds_left - _closing_seconds(others)
    loop.run(Budget(max(trials, 1), time.monotonic() + seconds))


def _is_finished(loop: TuningLoop, budget: Budget) -> bool:
    result = loop.result
    return loop.is_exhausted or has_converged(result) or budget.trials_left(result.trials) <= 0


def _ending(loop: TuningLoop, budget: Budget, may_converge: bool) -> str:
    """Why a search under a time limit ended early, if it did."""
    if not loop.result.trials or budget.trials_left(loop.result.trials) <= 0:
        return ""
    if loop.is_exhausted:
        return EXHAUSTED
    if loop.has_only_default:
        return ONLY_DEFAULT
    return CONVERGED if may_converge and has_converged(loop.result) else ""


def _closing_seconds(loops: Sequence[TuningLoop]) -> float:
    """Return the time needed to resume each paused loop and hold its final round."""
    paused = (loop for loop in loops if loop.result.state == "paused")
    return sum(loop.setup_seconds + loop.closing_seconds for loop in paused)


def _weight(loop: TuningLoop) -> float:
    return estimates.latency(loop.catalog) * loop.result.uses


def _default_seconds(loop: TuningLoop) -> float:
    """One trial, and a final round of one."""
    return estimates.setup_seconds(loop.catalog) + 1.5 * estimates.trial_seconds(loop.catalog)


def _search_seconds(loop: TuningLoop) -> float:
    catalog = loop.catalog
    others = 0 if loop.is_exhausted else min(catalog.space.size - 1, _FEWEST_TRIALS)
    return others and estimates.setup_seconds(catalog) + others * estimates.trial_seconds(catalog)


def _gain_since(result: Result, trials: int) -> float:
    before = [latency for found, latency in result.curve if found <= trials]
    return before[-1] / result.curve[-1][1] if before else 2.0
