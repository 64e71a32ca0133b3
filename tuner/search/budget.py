"""How much tuning may spend, in trials and in wall time."""

import math
import numbers
import time
from dataclasses import dataclass

from tuner.core.errors import InputError

DEFAULT_TRIALS = 200


@dataclass(frozen=True)
class Budget:
    """`trials` for each workload, and one `deadline` on the monotonic clock for them all."""

    trials: int | None
    deadline: float = math.inf

    @classmethod
    def starting_now(cls, trials: int | None, time_limit: float | None) -> "Budget":
        if trials is not None:
            check_count("trials", trials)
        if time_limit is None:
            return cls(trials or DEFAULT_TRIALS)
        check_seconds("time_limit", time_limit)
        return cls(trials, time.monotonic() + time_limit)

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0.0)

    def trials_left(self, spent: int) -> float:
        return math.inf if self.trials is None else self.trials - spent

    @property
    def has_deadline(self) -> bool:
        return self.deadline < math.inf


def check_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}")


def check_seconds(name: str, value: object) -> None:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a positive number of seconds, not {value!r}")
