"""The live display of a tuning run, on standard error."""

import math
import time
from typing import Self

from rich.console import Group, RenderableType
from rich.live import Live

from tuner.cli import output
from tuner.search.budget import Budget
from tuner.search.result import Result

_ROWS = 12
_REDRAW_SECONDS = 0.2
_LINE_SECONDS = 5.0  # between lines, where there is no terminal to redraw


class Progress:
    """It draws only between trials: a drawing thread would disturb the timing."""

    def __init__(self, budget: Budget) -> None:
        self.results: list[Result] = []
        self._budget = budget
        self._console = output.console(stderr=True)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._drawn = time.monotonic()

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()

    def __call__(self, result: Result) -> None:
        if result.state == "waiting":
            self.results.append(result)
            return
        waited = time.monotonic() - self._drawn
        if self._console.is_terminal:
            if waited < _REDRAW_SECONDS and result.trials > 1 and result.state == "searching":
                return
            self._live.update(self._screen(result), refresh=True)
        elif result.state == "done" or waited > _LINE_SECONDS:
            counts = f"{result.trials} trials, {failures(result) or 'no failures'}"
            line = f"{result.workload}: best {output.latency(result.latency)}, {counts}"
            self._console.print(output.plain(f"{line}; {self._time_left()}"))
        else:
            return
        self._drawn = time.monotonic()

    def _screen(self, current: Result) -> RenderableType:
        position = next(i for i, result in enumerate(self.results) if result is current)
        first = max(min(position - _ROWS // 2, len(self.results) - _ROWS), 0)
        total = f"/{self._budget.trials}" if self._budget.trials else ""
        rows = (
            (
                result.workload,
                result.state,
                f"{result.trials}{total}",
                output.latency(result.latency),
                output.gain(result.default_latency, result.latency),
                failures(result),
            )
            for result in self.results[first : first + _ROWS]
        )
        return Group(
            output.table(["workload", "state", ">trials", ">best", ">gain", "failures"], rows),
            output.plain(f"{current.target}; {self._time_left()}"),
        )

    def _time_left(self) -> str:
        seconds = self._budget.seconds_left
        trials = sum(result.trials for result in self.results)
        if trials:
            pace = sum(result.seconds for result in self.results) / trials
            unfinished = (result for result in self.results if result.state != "done")
            seconds = min(
                seconds, pace * sum(self._budget.trials_left(r.trials) for r in unfinished)
            )
        if math.isinf(seconds):
            return "starting"
        return "{}:{:02} left".format(*divmod(round(seconds), 60))


def failures(result: Result) -> str:
    return ", ".join(f"{n} {cause.replace('_', ' ')}" for cause, n in result.failures.items())
