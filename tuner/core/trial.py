"""A trial: one measured config."""

import dataclasses
import statistics
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, Literal

from tuner.core.space import Config

Cold = bool | Literal["weights"]
"""What a timed call finds out of the caches: nothing, everything, or its weights, as in a model."""


class Status(StrEnum):
    OK = "ok"
    INVALID = "invalid"
    COMPILE_ERROR = "compile_error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    WRONG_RESULT = "wrong_result"


class Phase(StrEnum):
    SEARCH = "search"
    CUT_SHORT = "cut_short"  # verified, but too slow to be worth all its samples
    DUPLICATE = "duplicate"  # the same code as an earlier trial, whose samples it repeats
    FINAL = "final"


@dataclass(frozen=True, kw_only=True)
class Trial:
    """`samples` are seconds a call. The producer makes the `id`, so storing twice is harmless."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    workload: dict[str, Any]  # its identity, which stays readable without the op's code
    device: str
    threads: int
    config: Config
    status: Status
    phase: Phase = Phase.SEARCH
    samples: tuple[float, ...] = ()
    control: float | None = None  # the default config's seconds a call, timed beside this
    cold_cache: Cold = False
    report: dict[str, float] = field(default_factory=dict)  # the compiler's, such as registers
    message: str = ""
    job: str = ""
    worker: str = ""
    template_version: int
    code: str = ""  # tells the code that it measured from other states of the same template
    compiler_version: str = ""
    driver_version: str = ""
    created: datetime = field(default_factory=lambda: datetime.now(UTC))
    invalidated: bool = False  # it stays in the log, and counts for nothing

    @property
    def latency(self) -> float | None:
        """The median sample of a verified trial; None for a failed one."""
        return statistics.median(self.samples) if self.status is Status.OK else None

    def to_dict(self) -> dict[str, Any]:
        record = {item.name: getattr(self, item.name) for item in dataclasses.fields(self)}
        return record | {"latency": self.latency, "created": self.created.isoformat()}
