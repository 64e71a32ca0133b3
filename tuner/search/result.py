"""What tuning one workload has found: so far while it runs, and in the end."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from tuner.core.errors import TuningError
from tuner.core.space import Config
from tuner.core.target import ResolvedTarget
from tuner.core.trial import Status, Trial
from tuner.ops.workload import Workload, spell

State = Literal["waiting", "searching", "paused", "comparing", "done"]
NO_TRIAL = "the time limit ran out before any kernel was checked"
ONLY_DEFAULT = "the time limit left room only for its default"
NO_FINAL = "the time limit ran out before its final round"
CONVERGED = "the search has converged"
EXHAUSTED = "the search has converged: every kernel has been tried"


@dataclass
class Result:
    """Times are in seconds. An empty workload has nothing to tune, and so no `best` trial."""

    workload: Workload
    target: ResolvedTarget
    uses: int = 1  # how often it was listed
    state: State = "waiting"
    best: Trial | None = None
    default_latency: float | None = None
    trials: int = 0  # of this run's search; duplicates and the final round are not counted
    failures: Counter[Status] = field(default_factory=Counter)
    seconds: float = 0.0
    thinking_seconds: float = 0.0  # of those, in the models and their proposals
    curve: list[tuple[int, float]] = field(default_factory=list)  # each new best: (trials, latency)
    note: str = ""  # what is unusual about how it ended

    def count(self, trial: Trial) -> None:
        self.trials += 1
        if trial.latency is None:
            self.failures[trial.status] += 1
        elif self.latency is None or trial.latency < self.latency:
            self.best = trial
            self.curve.append((self.trials, trial.latency))

    @property
    def config(self) -> Config | None:
        return self.best.config if self.best else None

    @property
    def latency(self) -> float | None:
        return self.best.latency if self.best else None

    @property
    def speedup(self) -> float | None:
        """The default's time over the best's."""
        return (
            self.default_latency / self.latency if self.default_latency and self.latency else None
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "workload": self.workload.to_dict(),
            "uses": self.uses,
            "device": self.target.device.name,
            "threads": self.target.threads,
            "state": self.state,
            "config": self.config,
            "trial": self.best and self.best.id,
            "template_version": self.best and self.best.template_version,
            "latency": self.latency,
            "default_latency": self.default_latency,
            "speedup": self.speedup,
            "trials": self.trials,
            "failures": dict(self.failures),
            "seconds": self.seconds,
            "curve": list(self.curve),
            "note": self.note,
        }


def untuned(results: Sequence[Mapping[str, Any]]) -> str:
    """Says which results, in their JSON form, ran out of time. Raises if they all did."""
    late = [result["workload"] for result in results if result.get("note") == NO_TRIAL]
    if not late:
        return ""
    others = f" and {len(late) - 1} more" if len(late) > 1 else ""
    problem = f"{NO_TRIAL} for {late[0].get('name') or spell(late[0])}{others}; allow more time"
    if len(late) == len(results):
        raise TuningError(problem)
    return problem
