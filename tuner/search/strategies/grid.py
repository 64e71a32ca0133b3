"""Every valid config, in order."""

from collections.abc import Iterator
from functools import cached_property

from tuner.core.space import Config
from tuner.search.strategies.strategy import Strategy


class GridStrategy(Strategy):
    @cached_property
    def _grid(self) -> Iterator[Config]:
        return iter(self.space)

    def propose(self) -> Iterator[Config]:
        return (config for config in self._grid if config not in self.history)
