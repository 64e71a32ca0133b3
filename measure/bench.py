"""The contract of a bench: it verifies and times kernels on one kind of device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar

from tuner.codegen.program import Program
from tuner.core.target import ResolvedTarget
from tuner.core.trial import Cold
from tuner.measure.oracle import Oracle

Timer = Callable[[int], float]
"""Runs a verified kernel so many times, and returns the seconds a call."""

Report = dict[str, float]
"""What the compiler says of a kernel."""


class Bench(ABC):
    """It lives in the measuring process. With `cold_cache`, each timed call finds caches empty."""

    most_calls: ClassVar[int]  # in one sample

    def __init__(self, oracle: Oracle, target: ResolvedTarget, cold_cache: Cold = False) -> None:
        self.oracle = oracle
        self.target = target
        self.cold_cache = cold_cache

    @abstractmethod
    def load(self, program: Program) -> Timer:
        """Compile and verify a kernel, or raise."""

    @abstractmethod
    def compile_ahead(self, programs: Iterable[Program], count: int, cpus: Sequence[int]) -> None:
        """Compile up to `count` kernels in parallel, without disturbing any timing.

        `cpus` are idle ones that a CPU's bench may use until it returns.
        """

    def report(self, program: Program) -> Report:
        return {}
