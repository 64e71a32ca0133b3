"""What tuning and look-up need from a log, wherever it is kept."""

from collections.abc import Sequence
from typing import Protocol

from tuner.core.device import Device
from tuner.core.schedule import Record
from tuner.core.trial import Trial


class Store(Protocol):
    @property
    def location(self) -> str:
        """Where the log is, fit to print: it holds no password."""

    def add_device(self, device: Device) -> None: ...

    def devices(self) -> list[Device]: ...

    def add_trial(self, trial: Trial) -> None:
        """Commit a trial. It becomes the best if it is verified and beats the one stored."""

    def settle(self, finals: Sequence[Trial], default: Trial) -> None:
        """Commit a final round, of which `default` is one. Its winner replaces the best."""

    def trials(self, key: str) -> list[Trial]:
        """The trials under a key, oldest first."""

    def record(self, key: str) -> Record | None: ...

    def records(self, op: str) -> list[Record]: ...
