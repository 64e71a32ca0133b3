"""The contract of a strategy."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator

from tuner.core.space import Config, Space
from tuner.search.history import History, Inspect
from tuner.search.prior import Prior


class Strategy(ABC):
    """Proposes the configs to measure next.

    It draws on `rng` alone, so that a seed and the same results give the same proposals.
    """

    def __init__(
        self,
        space: Space,
        history: History,
        prior: Prior,
        rng: random.Random,
        inspect: Inspect | None = None,
    ) -> None:
        self.inspect = inspect
        self.prior = prior
        self.space = space
        self.history = history
        self.rng = rng

    @classmethod  # noqa: B027
    def check_available(cls) -> None:
        """Raise now if something that it will need is missing, and not after the first trials."""

    @abstractmethod
    def propose(self) -> Iterator[Config]:
        """Valid configs that are not in the history, best first, until the space has no more.

        The caller takes a few, reserving each before it takes the next.
        """
