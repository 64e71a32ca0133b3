"""Pickles users' code for this machine's own measuring process."""

import io
import marshal
import sys
from collections.abc import Callable
from importlib import import_module
from types import CodeType
from typing import Any

import cloudpickle

_TRITON_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "noinline")


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles importable code by name, and what a script or a notebook defines by value.

    Beyond cloudpickle, that holds for what decorators make of a function, and what they wrap.
    """

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops its file, which errors and JITs need
            return marshal.loads, (marshal.dumps(value),)
        members = getattr(value, "__dict__", {}) if callable(value) else {}
        module, name = (
            members.get(key) or getattr(value, key, None) if callable(value) else None
            for key in ("__module__", "__name__")
        )
        is_triton = type(value).__module__.startswith("triton.") and callable(members.get("fn"))
        if is_triton:
            module, name = value.fn.__module__, value.fn.__name__
        if isinstance(module, str) and isinstance(name, str) and module != "__main__":
            found = getattr(sys.modules.get(module), name, None)
            if getattr(found, "__wrapped__", None) is value:
                return _import_wrapped, (module, name)
            if found is value and (is_triton or "__wrapped__" in members):
                return _import, (module, name)
        if is_triton and type(value).__name__ in ("JITFunction", "InterpretedFunction"):
            options = {key: members[key] for key in _TRITON_OPTIONS if members.get(key)}
            return _triton_kernel, (value.fn, options)
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    CodePickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _import(module: str, name: str) -> Any:
    return getattr(import_module(module), name)


def _import_wrapped(module: str, name: str) -> Any:
    return _import(module, name).__wrapped__


def _triton_kernel(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    """Triton's own object holds a lock and compiled code, so it is made anew."""
    return import_module("triton").jit(function, **options)
