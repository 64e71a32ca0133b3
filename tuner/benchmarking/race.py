"""Times several ways to compute one thing. They take turns, so that noise hits them alike."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_TURNS, _FEWEST_TURNS = 11, 5
_LONGEST_PAUSE = 0.5


@dataclass
class Runner:
    """One library's way to compute what is raced.

    `call` is timed. `result` turns what it returns into arrays in tuner's own layout.
    """

    library: str
    call: Callable[[], Any]
    result: Callable[[Any], Any] = np.asarray


def race(
    runners: Sequence[Runner],
    timer: Callable[[Runner, int], float],
    most_calls: int = 10**6,
    turn_seconds: float = 0.02,
    most_seconds: float = math.inf,
) -> dict[str, float]:
    """Return each library's median seconds a call, in the fastest of its runners.

    `timer` gives the seconds a call over so many calls. Past `most_seconds`, five turns will do.
    """
    deadline = time.monotonic() + most_seconds
    calls = [min(_calls_a_turn(runner, timer, turn_seconds), most_calls) for runner in runners]
    samples: list[list[float]] = [[] for _ in runners]
    for turn in range(_TURNS):
        if turn >= _FEWEST_TURNS and time.monotonic() > deadline:
            break
        for runner, count, seconds in zip(runners, calls, samples, strict=True):
            seconds.append(timer(runner, count))
    fastest: dict[str, float] = {}
    for runner, seconds in zip(runners, samples, strict=True):
        fastest[runner.library] = min(
            statistics.median(seconds), fastest.get(runner.library, math.inf)
        )
    return fastest


def time_calls(threads: int, runner: Runner, calls: int) -> float:
    """Return the seconds a call on a CPU, after half as many calls to warm up."""
    if threads > 1:
        wait_for_quiet()
    call = runner.call
    for _ in range(max(calls // 2, 1)):
        call()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls


def wait_for_quiet() -> None:
    """Wait until the last runner's idle threads have stopped spinning."""
    deadline = time.monotonic() + _LONGEST_PAUSE
    while time.monotonic() < deadline:
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.002:
            return


def _calls_a_turn(
    runner: Runner, timer: Callable[[Runner, int], float], turn_seconds: float
) -> int:
    if timer(runner, 1) > turn_seconds and timer(runner, 1) > turn_seconds:
        return 1
    return max(int(turn_seconds / min(timer(runner, 2) for _ in range(3))), 2)
