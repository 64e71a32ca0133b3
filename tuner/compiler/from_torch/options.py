"""The `options` of `torch.compile`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from tuner.core.durations import parse_duration
from tuner.core.errors import InputError, suggest


@dataclass(frozen=True)
class Options:
    db: Any = None
    tune: float | None = None  # seconds, for each graph
    strict: bool = False
    record_misses: bool = True

    @classmethod
    def read(cls, given: Mapping[str, Any] | None) -> "Options":
        options, names = dict(given or {}), [field.name for field in fields(cls)]
        for name in options.keys() - names:
            raise InputError(f"the tuner back end has no option {name!r}; {suggest(name, names)}")
        if options.get("tune") is not None:
            options["tune"] = parse_duration("the option tune", str(options["tune"]))
        return cls(**options)
