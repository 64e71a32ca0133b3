"""Ends a measurement part way: when its job is stopped, or has run well past its time limit."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

POLL_SECONDS = 0.1
"""How long a wait may go without a `check`."""

# Past a time limit, so that a quick trial and its final round can still end.
_OVERTIME_SECONDS = 5.0
_OVERTIME_SHARE = 0.05
_QUEUEING_SECONDS = 20.0  # more, which only waiting for the device can use


class StoppedError(Exception):
    """Whoever asked for the measurement no longer wants it."""


class OutOfTimeError(Exception):
    """The time limit and its overtime have both passed."""


class Watchdog:
    def __init__(self, is_stopped: Callable[[], bool] = lambda: False) -> None:
        self._is_stopped = is_stopped
        self._limit = self._end = self._latest_end = math.inf

    def arm(self, limit: float) -> None:
        """Allow work until `limit`, on the monotonic clock, and then some overtime."""
        now = time.monotonic()
        overtime = _OVERTIME_SECONDS + _OVERTIME_SHARE * max(limit - now, 0)
        self._limit, self._end = limit, max(limit, now) + overtime
        self._latest_end = self._end + _QUEUEING_SECONDS

    def check(self) -> None:
        if self._is_stopped():
            raise StoppedError
        if time.monotonic() > self._end:
            raise OutOfTimeError

    @contextmanager
    def queueing(self) -> Iterator[None]:
        """Waiting for a device that another job holds puts the end of the overtime back."""
        began, end, self._end = time.monotonic(), self._end, self._latest_end
        try:
            yield
        finally:
            waited = max(time.monotonic() - max(began, self._limit), 0)
            self._end = min(end + waited, self._latest_end)
