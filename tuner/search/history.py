"""What a search has proposed and been told."""

from collections.abc import Callable, Hashable, Mapping, Sequence

from tuner.core.space import Config, config_key

Report = Mapping[str, float]
"""Features of a config that are costly to get, such as the registers that it compiles to."""

Inspect = Callable[[Sequence[Config]], Sequence[Report] | None]


class History:
    def __init__(self) -> None:
        self._pending: dict[Hashable, Config] = {}
        self._results: dict[Hashable, tuple[Config, float | None]] = {}
        self._reports: dict[Hashable, Report] = {}
        self._pairs: dict[Hashable, Hashable] = {}

    def __len__(self) -> int:
        return len(self._pending) + len(self._results)

    def __contains__(self, config: Config) -> bool:
        """Whether a config has been proposed or measured."""
        return self.has_key(config_key(config))

    def has_key(self, key: Hashable) -> bool:
        return key in self._results or key in self._pending

    def reserve(self, config: Config) -> None:
        if config not in self:
            self._pending[config_key(config)] = config

    def record(self, config: Config, seconds: float | None) -> None:
        """A config's latest result replaces any earlier one."""
        self._pending.pop(config_key(config), None)
        self._results[self._compact_key(config)] = config, seconds

    def _compact_key(self, config: Config) -> Hashable:
        """Equal to its `config_key`, but of pairs that all the keys share."""
        return frozenset(self._pairs.setdefault(pair, pair) for pair in config.items())

    @property
    def pending(self) -> list[Config]:
        return list(self._pending.values())

    def describe(self, config: Config, report: Report) -> None:
        self._reports[config_key(config)] = report

    def report(self, config: Config) -> Report:
        return self._reports.get(config_key(config), {})

    @property
    def results(self) -> list[tuple[Config, float | None]]:
        return list(self._results.values())

    def fastest(self, count: int) -> list[tuple[Config, float]]:
        timed = [(config, seconds) for config, seconds in self.results if seconds is not None]
        return sorted(timed, key=lambda result: result[1])[:count]
