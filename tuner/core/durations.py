"""Times as people write them."""

import re
from typing import overload

from tuner.core.errors import InputError

_UNITS = {"ms": 1e-3, "s": 1.0, "": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0, "d": 86400.0}


@overload
def parse_duration(flag: str, text: str) -> float: ...
@overload
def parse_duration(flag: str, text: None) -> None: ...
def parse_duration(flag: str, text: str | None) -> float | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", text.lower())
    if not match or match[2] not in _UNITS or float(match[1]) == 0:
        raise InputError(f"{flag} must be a time such as 30s, 2m or 1h, not {text!r}")
    return float(match[1]) * _UNITS[match[2]]
