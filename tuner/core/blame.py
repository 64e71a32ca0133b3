"""Says in one line what went wrong, and where in a user's code."""

import re
import sys
import traceback
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from tuner.core.errors import TunerError

_plugin_packages: set[str] = set()


def note_plugin(module: str) -> None:
    """A plug-in is its user's code, even if it is installed among the libraries."""
    _plugin_packages.add(module.partition(".")[0])


def describe_error(error: BaseException) -> str:
    """Return an error's type, message and place in a user's code, as one line.

    A `TunerError` with no such place is given by its message alone.
    """
    message, place = " ".join(str(error).split()), users_line(error)
    if isinstance(error, TunerError) and not place:
        return message
    if isinstance(error, SyntaxError):
        message = error.msg
    described = f"{type(error).__name__}: {message}".removesuffix(": ")
    return f"{described} ({place})" if place else described


def users_line(error: BaseException) -> str | None:
    """The last line of a user's code that the error passed through, if there is one."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}, line {error.lineno}"
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if is_users(frame.f_globals):
            return f"{frame.f_code.co_filename}, line {line}"
    return None


def with_place(message: str, function: Any) -> str:
    """A fault with no line of its own is put down to the user's function that led to it."""
    if not hasattr(function, "__code__") or not is_users(function.__globals__):
        return message
    code = function.__code__
    return at_place(message, f"{code.co_filename}, line {code.co_firstlineno}")


def at_place(message: str, place: str) -> str:
    """Return a message with this place, unless it ends with one."""
    return message if re.search(r", line \d+\)$", message) else f"{message} ({place})"


def is_users(namespace: Mapping[str, Any]) -> bool:
    package = str(namespace.get("__name__")).partition(".")[0]
    folders = PurePath(namespace.get("__file__") or "").parts
    is_library = package in sys.stdlib_module_names or any(f.endswith("-packages") for f in folders)
    return package != "tuner" and (package in _plugin_packages or not is_library)
