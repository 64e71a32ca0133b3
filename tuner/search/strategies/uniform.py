"""Configs at random, without repeats."""

from collections.abc import Iterator

from tuner.core.space import Config
from tuner.search.strategies.grid import GridStrategy

_ATTEMPTS = 20_000


class RandomStrategy(GridStrategy):
    def propose(self) -> Iterator[Config]:
        misses, patience = 0, min(_ATTEMPTS, 4 * self.space.size)
        while misses < patience:
            config = self.space.draw(self.rng)
            if config not in self.history and self.space.is_valid(config):
                misses = 0
                yield config
            else:
                misses += 1
        # So few are left that luck will not find them, and only a walk can tell that none is.
        yield from super().propose()
