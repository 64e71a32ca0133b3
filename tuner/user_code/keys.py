"""Which workload a call is: the fields that its arguments give."""

import inspect
import numbers
from collections.abc import Mapping
from enum import Enum
from types import FunctionType
from typing import Any

import numpy as np

from tuner.core.errors import InputError
from tuner.ops.user_kernel import RESERVED_FIELDS
from tuner.user_code.arrays import LONGEST_LIST, array_type, arrays_in, is_long_data
from tuner.user_code.code import Named, ask, digest_of
from tuner.user_code.declaration import Function, Selection, selected
from tuner.user_code.python_source import source_parts

_LONGEST_TEXT = 100
_SCALARS = (bool, int, float, str, type(None), np.generic)


def key_fields(named: Named, key: Selection | Function | None, samples: Function | None) -> Named:
    """Return the fields of a call's workload. With `samples`, they are its parameters."""
    if callable(key):
        given = ask("key", key, named)
        fields = _described(given if isinstance(given, Mapping) else {"key": given})
    elif samples:
        fields = _described(named)
    else:
        chosen = named if key is None else {n: named[n] for n in selected("key", key, [*named])}
        dtypes = [str(like.dtype) for _, _, like in arrays_in(chosen)]
        is_mixed = len(set(dtypes)) > 1
        fields = _described(chosen)
        for name, value in chosen.items():
            if (like := array_type(value)) and not like.is_contiguous:
                fields[f"{name}_strides"] = [step // like.dtype.itemsize for step in like.strides]
        if dtypes:
            fields["dtypes"] = _short(dtypes) if is_mixed else dtypes[0]
    if not samples:
        return fields
    parameters = inspect.signature(samples).parameters
    for name, parameter in parameters.items():
        if name not in fields and parameter.default is parameter.empty:
            problem = f"samples takes {name!r}, which is none of the kernel's arguments"
            raise InputError(f"{problem}; give a key function that returns it in a dict")
    return {name: fields.get(name, parameter.default) for name, parameter in parameters.items()}


def likeness(value: Any) -> Any:
    """Return what tells an argument from any that might need another key, config or launch.

    Each call computes it, so it is quick.
    """
    if isinstance(value, _SCALARS):
        return type(value), value if value == value else "nan"
    if isinstance(value, list | tuple):
        return len(value) if is_long_data(value) else tuple(map(likeness, value))
    if isinstance(value, dict):
        return tuple((key, likeness(item)) for key, item in value.items())
    if isinstance(value, np.ndarray) and not value.flags.aligned:
        return "unaligned", array_type(value)
    if isinstance(value, FunctionType):
        return value.__code__
    return array_type(value) or repr(_describe(value))


def _described(named: Named) -> dict[str, Any]:
    return {
        f"{name}_" if name in RESERVED_FIELDS else str(name): _describe(value)
        for name, value in named.items()
    }


def _describe(value: Any, depth: int = 0) -> Any:
    """An array is its shape and a number its value. Most objects are only their class."""
    if like := array_type(value):
        return list(like.shape)
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, str):
        return value if value.isprintable() and len(value) <= _LONGEST_TEXT else digest_of([value])
    if value is None or isinstance(value, bool | np.bool_ | float | np.floating):
        return value
    if isinstance(value, numbers.Integral):
        return value if abs(int(value)) < 2**64 else f"{int(value).bit_length()} bits"
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        is_short = len(value) <= LONGEST_LIST and depth < 2
        return [_describe(item, depth + 1) for item in items] if is_short else len(value)
    if isinstance(value, np.dtype) or type(value).__name__ == "dtype":
        return str(value).removeprefix("torch.")
    if isinstance(shape := getattr(value, "shape", None), tuple):  # such as a sparse matrix
        return [type(value).__name__, *shape]
    if isinstance(value, FunctionType):
        return digest_of(source_parts(value))
    name = getattr(value, "__name__", None)
    return name if isinstance(name, str) else type(value).__name__


def _short(dtypes: list[str]) -> list[str] | str:
    return dtypes if len(dtypes) <= LONGEST_LIST else digest_of(dtypes)
