"""What the tuning loop needs from whatever measures for it."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from tuner.core.space import Config
from tuner.core.trial import Trial
from tuner.templates.catalog import Catalog


class Measurer(Protocol):
    cold_cache: bool

    def reports(self, catalog: Catalog, configs: Sequence[Config]) -> list[dict[str, float]] | None:
        """What the compiler says of each config, or None if it has nothing to say beforehand."""

    def measure(
        self, catalog: Catalog, configs: Sequence[Config], cutoff: float | None = None
    ) -> Iterator[Trial]:
        """A trial for each config as it ends. One slower than `cutoff` may be cut short."""

    def compare(self, catalog: Catalog, configs: Sequence[Config], seconds: float) -> list[Trial]:
        """A final round of about `seconds`: the configs take turns. Trials keep their order."""
