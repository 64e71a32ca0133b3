"""Corrects a trial's time for how fast the machine was while it ran."""

import statistics
from collections import deque
from typing import NamedTuple

from tuner.core.space import Config
from tuner.core.trial import Trial

_NOISE = 1.03  # a control this close to its usual time says nothing
_REMEMBERED = 500


class Timing(NamedTuple):
    """As little of a trial as a later correction needs: a long search keeps one for each."""

    config: Config
    latency: float | None
    control: float | None


class Drift:
    """A trial's control is one fixed kernel, so whatever slows it is the machine's doing."""

    def __init__(self) -> None:
        self._controls: deque[float] = deque(maxlen=_REMEMBERED)
        self._usual = 0.0

    def note(self, trial: Trial) -> bool:
        """Record a trial's control time. Return whether earlier corrections are now out of date."""
        if trial.control:
            self._controls.append(trial.control)
            calm = statistics.median_low(sorted(self._controls)[: len(self._controls) // 2 + 1])
            if not self._usual / _NOISE < calm < self._usual * _NOISE:
                self._usual = calm
                return True
        return False

    def seconds(self, trial: Trial | Timing) -> float | None:
        """What it would have taken on a calm machine."""
        if trial.latency and trial.control and trial.control > self._usual * _NOISE > 0:
            return trial.latency * self._usual * _NOISE / trial.control
        return trial.latency
