"""A job: workloads that the service tunes on one target."""

import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from tuner.core.trial import Cold


class JobState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def is_final(self) -> bool:
        return self not in (JobState.QUEUED, JobState.RUNNING)


@dataclass(frozen=True, kw_only=True)
class Job:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    workloads: list[dict[str, Any]]
    device: str
    threads: int
    trials: int | None = None  # for each workload
    time_limit: float | None = None  # seconds of running, for them all
    priority: int = 0
    strategy: str = "xgboost"
    seed: int = 0
    cold_cache: Cold = False
    remeasure: bool = False
    name: str = ""
    model: dict[str, Any] | None = None  # as `wire.ModelSummary`, if the workloads are a model's

    state: JobState = JobState.QUEUED
    message: str = ""  # what it waits for, what it has no time for, or why it failed
    results: list[dict[str, Any]] = field(default_factory=list)  # one for each workload
    created: datetime = field(default_factory=lambda: datetime.now(UTC))
