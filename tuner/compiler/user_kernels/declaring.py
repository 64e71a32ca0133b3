"""The two ways to declare a kernel of one's own."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

from tuner.compiler.user_kernels.kernel import UserKernel
from tuner.core.errors import InputError, suggest
from tuner.core.target import TargetLike
from tuner.logs import LogLike
from tuner.ops.user_kernel import NAME
from tuner.runtime.devices import kind_of
from tuner.search.budget import check_seconds
from tuner.templates.knob import Knob
from tuner.user_code.c_function import CFunction
from tuner.user_code.code import Code
from tuner.user_code.compiled import split_flags
from tuner.user_code.cuda_function import CudaFunction, Extents
from tuner.user_code.declaration import (
    Check,
    Declaration,
    Function,
    Selection,
    as_knobs,
    as_selection,
    check_function,
)
from tuner.user_code.python_function import PythonFunction
from tuner.user_code.registration import register_kernel

Knobs = Mapping[str, Iterable[Any] | Knob]

_HOST_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".c++", ".C")


class KernelOptions(TypedDict, total=False):
    """What both `from_source` and `autotune` take."""

    valid: Function | None
    """Whether a config may be tried. After the config, it may take the arguments."""
    reference: Function | None
    """Takes the kernel's arguments, and returns the right outputs or writes them."""
    outputs: Selection
    """The arguments that the kernel writes."""
    scratch: Selection
    """The arguments in which it may leave anything."""
    rtol: float | None
    atol: float | None
    key: Selection | Function | None
    """The arguments that decide which config is best, or a function of them."""
    samples: Function | None
    """Makes sample arguments from a workload's fields. With it, the kernel is an ordinary op."""
    name: str | None
    """What the log calls it; by default, its function's name."""
    timeout: float | None
    """The seconds that one candidate may run."""
    target: TargetLike | None
    db: LogLike
    tune_on_miss: float | None
    """The seconds for which a call tunes, if it has no exact schedule. By default, none."""


def from_source(
    path: str | os.PathLike[str],
    function: str,
    knobs: Knobs | None = None,
    *,
    flags: str | Sequence[str] = (),
    compiler: str | None = None,
    grid: Extents | None = None,
    block: Extents | None = None,
    shared: Extents | None = None,
    **options: Unpack[KernelOptions],
) -> UserKernel:
    """Return a tunable kernel for a function in a C, C++ or CUDA file.

    Each knob is a macro, except that one whose values are all flags goes to the compiler, after
    `flags`. A `.cu` file needs `grid` and `block`, and may have bytes of dynamic `shared` memory.
    Each is numbers, or a function of the config and then of the arguments.
    """
    file, checked = Path(path).absolute(), as_knobs({} if knobs is None else knobs)
    words = _as_flags(flags)
    code: Code
    if file.suffix == ".cu":
        if grid is None or block is None:
            raise InputError(f"a CUDA kernel needs {'grid' if grid is None else 'block'}=")
        if compiler:
            raise InputError("compiler is for C and C++; CUDA is compiled by NVRTC")
        geometry = {"grid": grid, "block": block, "shared": shared or 0}
        code = CudaFunction(file, function, checked, words, geometry)
    elif file.suffix in _HOST_SUFFIXES:
        if not (grid is block is shared is None):
            raise InputError("grid, block and shared are for a .cu file")
        code = CFunction(file, function, checked, words, compiler)
    else:
        raise InputError(f"{path} must end in .c for C, .cpp or .cc for C++, or .cu for CUDA")
    return _declare(code, function, checked, options)


def autotune(knobs: Knobs, **options: Unpack[KernelOptions]) -> Callable[[Function], UserKernel]:
    """Return a decorator that makes a callable tunable. Each knob is a keyword argument of it."""
    if callable(knobs):
        raise InputError("autotune needs its knobs: write @tuner.autotune(knobs={...})")
    checked = as_knobs(knobs)

    def decorate(function: Function) -> UserKernel:
        code = PythonFunction(function, checked)
        kernel = _declare(code, code.name, checked, options)
        kernel.__doc__, kernel.__module__ = function.__doc__, getattr(function, "__module__", "")
        vars(kernel)["__wrapped__"] = function
        return kernel

    return decorate


def _as_flags(given: Any) -> list[str]:
    try:
        return split_flags(given) if isinstance(given, str) else list(map(os.fspath, given or ()))
    except TypeError:
        raise InputError(f"flags must be text, or a list of it, not {given!r}") from None


def _declare(
    code: Code, usual_name: str, knobs: Mapping[str, Knob], options: KernelOptions
) -> UserKernel:
    for option in options.keys() - KernelOptions.__optional_keys__:
        hint = suggest(option, sorted(KernelOptions.__optional_keys__))
        raise InputError(f"there is no option {option!r}; {hint}")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    name = given.get("name") or re.sub(r"\W+", "_", usual_name, flags=re.ASCII).strip("_")[:100]
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise InputError(
            f"a kernel's name is ASCII letters, digits and _, not {name!r}; give name="
        )
    for option in given.keys() & {"valid", "samples"}:
        check_function(option, given[option])
    for option in given.keys() & {"timeout", "tune_on_miss"}:
        check_seconds(option, given[option])
    if (key := given.get("key")) is not None and not callable(key):
        if "samples" in given:
            raise InputError("with samples, its parameters are the key, so key cannot be a list")
        key = as_selection("key", key)
    check = Check(**{field: given[field] for field in given.keys() & Check.__annotations__})
    declaration = Declaration(
        name, code, knobs, check, given.get("valid"), given.get("samples"), given.get("timeout")
    )
    if declaration.samples:
        register_kernel(declaration, code.kind or kind_of(given.get("target", "cpu")))
    return UserKernel(
        declaration, key, given.get("target"), given.get("db"), given.get("tune_on_miss")
    )
