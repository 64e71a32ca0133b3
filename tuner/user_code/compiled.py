"""What C, C++ and CUDA kernels share: knobs become macros or flags, and arguments are C's."""

import math
import re
import shlex
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from tuner.codegen.artifact import Binary
from tuner.core.errors import (
    ArrayError,
    CompileError,
    InputError,
    TunerError,
    TunerWarning,
    suggest,
)
from tuner.core.space import Config
from tuner.core.target import ResolvedTarget
from tuner.runtime.cuda.compiler import CudaCompiler
from tuner.templates.knob import Knob
from tuner.user_code.arrays import array_type
from tuner.user_code.c_compiler import CCompiler
from tuner.user_code.code import Call, Code, Named, digest_of
from tuner.user_code.source_files import read_sources, with_absolute_paths, without_paths
from tuner.user_code.source_text import SourceText

CALL_FILE = "the call"
"""What the compiler's messages call the lines that we put after the user's file."""

_FUNCTION = re.compile(r"[A-Za-z_][\w:]*(?:<[\w:<>, *-]*>)?", re.ASCII)
_FLAG = re.compile(r"-[-A-Za-z].*|")
_LEAVES_ITS_LINE = re.compile(r"//|/\*|\\\s*$|\?\?/")
_SHOWN_ERRORS = 3


class CompiledCode(Code):
    """A function in a file. `source` is what the latest `digest` read."""

    is_compiled = True

    def __init__(
        self, path: Path, function: str, knobs: Mapping[str, Knob], flags: Sequence[str]
    ) -> None:
        if not isinstance(function, str) or not _FUNCTION.fullmatch(function):
            raise InputError(f"{function!r} is not the name of a function")
        if re.search(r'["\n\r]', str(path)):
            raise InputError(f"C cannot include {str(path)!r}, for the quote or line end in it")
        self.path, self.function, self.flags = path, function, with_absolute_paths(flags)
        # Each value's flags, for the knobs whose values are all flags.
        self._flag_knobs = {
            name: {value: with_absolute_paths(split_flags(value)) for value in knob.values}
            for name, knob in knobs.items()
            if _are_flags(knob.values)
        }
        macros = [
            _spell_macro(name, value)
            for name, knob in knobs.items()
            for value in (() if name in self._flag_knobs else knob.values)
        ]
        chosen = (
            flag for own in self._flag_knobs.values() for each in own.values() for flag in each
        )
        self._words = (*self.flags, *chosen, *macros)
        self.source = SourceText(read_sources(path, self._words), function)
        if "\0" in next(iter(self.source.texts.values())):
            raise InputError(f"{path} is not text that a compiler reads; save it as UTF-8")
        for name in knobs:
            if name not in self._flag_knobs:
                self._check_macro(name)

    def digest(self) -> str:
        if (texts := read_sources(self.path, self._words)) != self.source.texts:
            self.source = SourceText(texts, self.function)
        return digest_of([self.function, *without_paths(self.flags), *texts.values()])

    def parameters(self) -> list[str]:
        first = self.source.definitions[:1]
        return self._names(len(first[0].parameters)) if first else []

    def place(self) -> str:
        return next((definition.place for definition in self.source.definitions), str(self.path))

    def name_arguments(self, call: Call) -> Named:
        if call.kwargs:
            keyword = next(iter(call.kwargs))
            raise ArrayError(f"{self.function} takes arguments in order, and no {keyword}=")
        named = dict(zip(self._names(len(call.args)), call.args, strict=True))
        for name, value in named.items():
            if problem := self._unfitness(value):
                raise ArrayError(f"{self.function} cannot take {name}: {problem}")
        return named

    def macros(self, config: Config) -> dict[str, str]:
        macros = (name for name in config if name not in self._flag_knobs)
        return {name: _spell_macro(name, config[name]) for name in macros}

    def defining_lines(self, config: Config) -> list[str]:
        return [f"#define {name} {text}" for name, text in self.macros(config).items()]

    def all_flags(self, config: Config, target: ResolvedTarget) -> list[str]:
        chosen = (flag for name, own in self._flag_knobs.items() for flag in own[config[name]])
        return [*self.flags, *chosen]

    def compile(
        self,
        compiler: CCompiler | CudaCompiler,
        opening: Sequence[str],
        ending: str,
        flags: Sequence[str],
    ) -> Binary:
        """Compile the user's file, between some `opening` lines and ours that use the function."""
        lines = [*opening, f'#include "{self.path}"', f'#line 1 "{CALL_FILE}"', ending]
        try:
            return _compile(compiler, "\n".join(lines), tuple(flags), self.digest())
        except CompileError as error:
            raise self._blame(error) from None

    def _blame(self, error: CompileError) -> TunerError:
        """Return what to raise for the compiler's errors: they may be the call's own fault."""
        # NVRTC repeats an error of the call for each name that it is asked to mangle.
        lines = [line for line in dict.fromkeys(error.lines) if "__nv_name_map" not in line]
        lines = lines or [str(error)]
        if not self.source.may_mention():
            names = self.source.function_names()
            hint = f"; {suggest(self.function, names)}" if names else ""
            return InputError(f"{self.path} has no function {self.function!r}{hint}")
        undefined = re.compile(rf"undefined reference to .{re.escape(self.function)}['(]")
        if any(map(undefined.search, lines)):
            return InputError(f"{self.path} declares {self.function!r}, and does not define it")
        if own := [line for line in lines if not line.startswith(CALL_FILE)]:
            return CompileError("; ".join(own[:_SHOWN_ERRORS]))
        problem = re.sub(rf"^{CALL_FILE}.*?error: ", "", lines[0])
        return ArrayError(f"{self.function} cannot be called so: {problem} ({self.place()})")

    def _names(self, count: int) -> list[str]:
        """Return the names of the function's parameters, or numbered ones.

        Where the text does not tell them, the compiler will still say if the count is wrong.
        """
        names = [parameter.name for parameter in self.source.parameters(count) or ()]
        are_known = all(names) and len(set(names)) == count
        return names if are_known else [f"argument_{number}" for number in range(count)]

    def _check_macro(self, knob: str) -> None:
        """A knob that changes nothing would still get a winner."""
        if self.source.always_defines(knob):
            advice = f"remove that, or put it inside #ifndef {knob}"
            raise InputError(f"the source has its own #define of the knob {knob}; {advice}")
        if knob in self.parameters():
            raise InputError(f"the knob {knob} is a macro, so no parameter can have its name")
        is_passed_on = any(knob in word for word in (self.function, *self._words))
        if not (is_passed_on or self.source.may_mention(knob)):
            problem = f"{self.path} and its own headers never use the knob {knob}"
            warnings.warn(problem, TunerWarning, stacklevel=5)

    def _unfitness(self, value: Any) -> str | None:
        if found := array_type(value):
            if found.dtype.kind in "SUMm" or not found.dtype.isnative:
                return f"C has no type for {found.dtype}"
            if found.is_on_gpu and self.kind == "cpu":
                return "it is on a GPU"
            if isinstance(value, np.ndarray) and not value.flags.aligned:
                return "it is not aligned"
            return None if found.is_contiguous else "it is not contiguous; pass a copy that is"
        if value is None or scalar_dtype(value) is not None:
            return None
        if isinstance(value, int):
            return f"{value} does not fit in 64 bits"
        return f"C takes arrays, numbers and None, and it is a {type(value).__name__}"


@lru_cache(maxsize=128)
def _compile(
    compiler: CCompiler | CudaCompiler, source: str, flags: tuple[str, ...], digest: str
) -> Binary:
    """The cache on disk is not used: it would outlive a change to the system's headers."""
    began = time.perf_counter()
    return replace(compiler.compile(source, flags), seconds=time.perf_counter() - began)


def scalar_dtype(value: Any) -> np.dtype[Any] | None:
    """Return the type in which a number is passed. None if C has none for it."""
    if isinstance(value, bool | int | float | np.number | np.bool_):
        dtype = np.asarray(value).dtype
        if dtype.kind in "biu" or dtype in (np.float32, np.float64):
            return dtype
    return None


def split_flags(flags: str) -> list[str]:
    try:
        return shlex.split(flags)
    except ValueError as error:
        raise InputError(f"cannot read the flags {flags!r}: {str(error).lower()}") from None


def _are_flags(values: Sequence[Any]) -> bool:
    return any(values) and all(isinstance(v, str) and _FLAG.fullmatch(v) for v in values)


def _spell_macro(name: str, value: Any) -> str:
    """Text stands as it is, so that it can be a type or an expression."""
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return repr(int(value) if isinstance(value, bool) else value)
    if isinstance(value, str) and value.isprintable() and not _LEAVES_ITS_LINE.search(value):
        return value
    raise InputError(f"knob {name!r} becomes a macro, so it cannot have the value {value!r}")
