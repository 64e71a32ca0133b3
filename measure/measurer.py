"""What the tuning loop needs from whatever measures for it, here or on a fleet."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from tuner.core.space import Config
from tuner.core.trial import Cold, Trial
from tuner.templates.catalog import Catalog


class Measurer(Protocol):
    """Builds, verifies and times the configs that the tuning loop submits.

    It works on one workload at a time: `compare` ends that, and drops what is pending.

    Any call that waits may raise `StoppedError` or `OutOfTimeError`, from the measurer's watchdog.
    """

    job: str
    cold_cache: Cold
    logs_trials: bool  # whether what `collect` gives is in the log already

    @property
    def lookahead(self) -> int:
        """How many of the coming configs it wants to be told of, through `build_ahead`."""

    def build_ahead(self, catalog: Catalog, configs: Sequence[Config]) -> None:
        """Say which configs will be submitted later, so that they can be compiled meanwhile."""

    @property
    def room(self) -> int:
        """How many more configs it wants now, to keep its devices busy."""

    @property
    def pending(self) -> int:
        """How many configs have been submitted and not collected."""

    def reports(self, catalog: Catalog, configs: Sequence[Config]) -> list[dict[str, float]] | None:
        """What the compiler says of each config, or None if it has nothing to say beforehand."""

    def fingerprint(self, catalog: Catalog, config: Config) -> str | None:
        """The `code` that a trial of a plug-in's config would have now. None if it hangs."""

    def submit(self, catalog: Catalog, configs: Sequence[Config]) -> None: ...

    def collect(self, cutoff: float | None = None) -> Trial | None:
        """The next trial to end, or None if none does soon. It may give one twice.

        From now on, a candidate that is slower than `cutoff` may be cut short.
        """

    def compare(self, catalog: Catalog, configs: Sequence[Config], seconds: float) -> list[Trial]:
        """A final round of about `seconds`, on one device. Trials keep the configs' order."""


Measuring = Callable[[Catalog], AbstractContextManager[Measurer]]
"""Gives the measurer for one stretch of work on a workload."""
