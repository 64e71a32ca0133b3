"""All that a user says of a kernel, checked."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tuner.core.errors import InputError, suggest
from tuner.core.space import Config, Space
from tuner.core.target import ResolvedTarget
from tuner.formats import MAX_LABEL
from tuner.templates.knob import Knob
from tuner.user_code.code import Code, Named, ask, digest_of
from tuner.user_code.python_source import source_parts

Function = Callable[..., Any]
Selection = Sequence[int | str]
"""Some arguments, by their positions or their names."""


@dataclass(frozen=True)
class Check:
    """How a candidate is judged. With no `reference`, the first config stands for one."""

    reference: Function | None = None
    outputs: Selection = ()
    scratch: Selection = ()
    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        check_function("reference", self.reference)
        for what in ("outputs", "scratch"):
            object.__setattr__(self, what, as_selection(what, getattr(self, what)))
        for what in ("rtol", "atol"):
            value = getattr(self, what)
            is_number = isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
            if value is not None and not is_number:
                raise InputError(f"{what} must be a number, 0 or more, not {value!r}")

    def digest(self) -> str:
        """Trials that were judged in another way are only hints to the search."""
        settings = repr((self.outputs, self.scratch, self.rtol, self.atol))
        return digest_of([settings, *source_parts(self.reference)])


@dataclass(frozen=True)
class Declaration:
    name: str
    code: Code
    knobs: Mapping[str, Knob]
    check: Check
    valid: Function | None = None
    samples: Function | None = None
    timeout: float | None = None

    def digest(self) -> str:
        """The knobs' values are left out, so that adding some keeps what has been found."""
        return digest_of([self.code.digest(), *sorted(self.knobs)])

    def violation(self, config: Config, stand_ins: Named, target: ResolvedTarget) -> str | None:
        """Return why a config is not valid for some arguments, if it is not."""
        if self.valid and not ask("valid", self.valid, stand_ins, config):
            return "`valid` refuses it"
        return self.code.violation(config, stand_ins, target)


def as_knobs(given: Any) -> dict[str, Knob]:
    """Return a user's knobs, each of which is a list of values or a `Knob`."""
    if not isinstance(given, Mapping):
        raise InputError(f"knobs maps each name to a list of values, not {given!r}")
    listed = Space({n: k.values if isinstance(k, Knob) else k for n, k in given.items()}).knobs
    knobs = {}
    for name, values in listed.items():
        if not (name.isidentifier() and name.isascii()) or name == "template":
            raise InputError(f"a knob cannot be named {name!r}")
        own = given[name] if isinstance(given[name], Knob) else Knob("", values)
        default = values[0] if own.default is Knob.BEST else own.default
        knobs[name] = Knob(own.meaning, (_plain(name, v) for v in values), _plain(name, default))
    return knobs


def as_selection(what: str, given: Any) -> Selection:
    items = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(item, int | str) and not isinstance(item, bool) for item in items):
        raise InputError(f"{what} lists arguments by position or by name, not {given!r}")
    return items


def selected(what: str, selection: Selection, names: Sequence[str]) -> list[str]:
    """Return the names of some of a call's arguments."""
    for item in selection:
        if isinstance(item, str) and item not in names:
            raise InputError(f"{what} names no argument: {item!r}; {suggest(item, names)}")
        if isinstance(item, int) and not -len(names) <= item < len(names):
            raise InputError(f"{what} lists argument {item}, and the call has only {len(names)}")
    return [item if isinstance(item, str) else names[item] for item in selection]


def check_function(what: str, given: Any) -> None:
    if given is not None and not callable(given):
        raise InputError(f"{what} must be a function, not {given!r}")


def _plain(knob: str, value: Any) -> Any:
    """Return a value that a log can keep."""
    value = value.item() if isinstance(value, np.generic) else value
    is_text = isinstance(value, str) and value.isprintable() and len(value) <= MAX_LABEL
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    if not (is_text or is_number or value is None):
        problem = f"knob {knob!r} has the value {value!r:.60}"
        raise InputError(f"{problem}; a value is a number, a bool, short text or None")
    return value
