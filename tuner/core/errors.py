"""Every error that tuner raises on purpose. Each message is one line that names the cause."""

import difflib
from collections.abc import Iterable, Sequence


class TunerError(Exception):
    """The base of all of tuner's errors."""


class InputError(TunerError, ValueError):
    """The caller's argument, flag or file is wrong."""


class WorkloadError(InputError):
    """A workload is not valid; `field` names the field at fault."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return printable(f"{self.field}: {self.problem}")


class TargetError(InputError):
    """A target is unknown, or cannot be used on this machine."""


class ConfigError(InputError):
    """A config lies outside its space."""


class ArrayError(InputError):
    """An array does not fit the kernel that it was given to."""


class ModelError(InputError):
    """A model is damaged, or has parts that cannot be compiled."""


class CompileError(TunerError):
    """A kernel could not be turned into machine code. `lines` are any errors of the compiler's."""

    lines: Sequence[str] = ()

    @classmethod
    def of(cls, lines: Sequence[str], preface: str = "") -> "CompileError":
        error = cls(preface + lines[0])
        error.lines = lines
        return error


class DeviceError(TunerError):
    """A GPU's driver reported a failure."""


class DeviceMemoryError(DeviceError):
    """A GPU is full."""


class LogError(TunerError):
    """The log cannot be opened, read or written."""


class ServiceDownError(LogError):
    """The service cannot be reached."""


class NoScheduleError(TunerError):
    """A strict look-up found no exact schedule."""


class TuningError(TunerError):
    """Tuning cannot go on."""


class TunerWarning(UserWarning):
    """Something works, but not as well as it could."""


def suggest(word: object, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: its nearest match, else all the choices."""
    names = list(choices)
    by_lower_case = {name.lower(): name for name in names}
    for match in difflib.get_close_matches(str(word).lower(), by_lower_case, n=1):
        return f"did you mean {by_lower_case[match]!r}?"
    return f"choose from {', '.join(names)}"


def printable(text: str) -> str:
    """Control characters are shown, not sent to the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
