"""A target: a device and a thread count."""

import numbers
from dataclasses import dataclass, field

from tuner.core.device import INSTRUCTION_SETS, Device
from tuner.core.errors import TargetError, suggest
from tuner.core.plurals import counted

MAX_THREADS = 1024


@dataclass(frozen=True)
class Target:
    """`"cpu"` or `"cuda[:N]"` for this machine's own, or a device's name or record.

    A CPU's threads default to its cores. `isa` holds it to a narrower instruction set, which makes
    it another device. A GPU takes neither.
    """

    device: str | Device = "cpu"
    threads: int | None = None
    isa: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.device, str | Device):
            raise TargetError(
                f'a target is "cpu", "cuda" or the name of a device, not {self.device!r}'
            )
        if self.isa not in (None, *INSTRUCTION_SETS):
            raise TargetError(f"unknown isa {self.isa!r}; {suggest(self.isa, INSTRUCTION_SETS)}")
        if self.threads is None:
            return
        is_whole = isinstance(self.threads, numbers.Integral) and not isinstance(self.threads, bool)
        if not is_whole or not 1 <= self.threads <= MAX_THREADS:
            raise TargetError(f"threads must be from 1 to {MAX_THREADS}, not {self.threads!r}")
        object.__setattr__(self, "threads", int(self.threads))


@dataclass(frozen=True)
class ResolvedTarget(Target):
    """A target whose device has been found and whose thread count is settled."""

    device: Device
    threads: int = 1
    ordinal: int | None = field(default=None, compare=False)  # the N of `cuda:N`, if it was given

    def __str__(self) -> str:
        if not self.device.has_threads:
            return self.device.name
        return f"{self.device.name}, {counted(self.threads, 'thread')}"


TargetLike = Target | Device | str
