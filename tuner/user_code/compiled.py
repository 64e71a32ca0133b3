"""What C, C++ and CUDA kernels share: knobs become macros or flags, and arguments are C's."""

import math
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tuner.codegen.artifact import Artifact, Binary
from tuner.core.errors import ArrayError, CompileError, InputError, TunerError, suggest
from tuner.core.space import Config
from tuner.core.target import ResolvedTarget
from tuner.runtime.compilation import compile
from tuner.templates.knob import Knob
from tuner.user_code.arrays import array_type
from tuner.user_code.code import Call, Code, Named, digest_of
from tuner.user_code.source_files import (
    Definition,
    SourceFiles,
    with_absolute_paths,
    without_paths,
)

CALL_FILE = "the call"
"""What the compiler's messages call the lines that we put after the user's file."""

_FUNCTION = re.compile(r"[A-Za-z_][\w:]*(?:<[\w:<>, *-]*>)?", re.ASCII)
_FLAG = re.compile(r"-[-A-Za-z].*|")
_LEAVES_ITS_LINE = re.compile(r"//|/\*|\\\s*$|\?\?/")
_SHOWN_ERRORS = 3


class CompiledCode(Code):
    """A function in a file."""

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
        self.files = SourceFiles(path, (*self.flags, *chosen, *macros))
        if "\0" in next(iter(self.files.read().values())):
            raise InputError(f"{path} is not text that a compiler reads; save it as UTF-8")

    def digest(self) -> str:
        self.__dict__.pop("_definition", None)  # the files may have been edited
        return digest_of([self.function, *without_paths(self.flags), *self.files.read().values()])

    def parameters(self) -> list[str]:
        names = [parameter.name for parameter in self._definition.parameters]
        return names if all(names) and len(set(names)) == len(names) else []

    def place(self) -> str:
        return self._definition.place

    def name_arguments(self, call: Call) -> Named:
        if call.kwargs:
            keyword = next(iter(call.kwargs))
            raise ArrayError(f"{self.function} takes arguments in order, and no {keyword}=")
        names = self.parameters()
        if len(names) != len(call.args):  # the compiler will say whether that is a mistake
            names = [f"argument_{number}" for number in range(len(call.args))]
        named = dict(zip(names, call.args, strict=True))
        for name, value in named.items():
            if problem := self._unfitness(value):
                raise ArrayError(f"{self.function} cannot take {name}: {problem}")
        return named

    def macros(self, config: Config) -> list[str]:
        """Return a config's `#define` lines."""
        macros = (name for name in config if name not in self._flag_knobs)
        return [f"#define {name} {_spell_macro(name, config[name])}" for name in macros]

    def all_flags(self, config: Config, target: ResolvedTarget) -> list[str]:
        chosen = (flag for name, own in self._flag_knobs.items() for flag in own[config[name]])
        return [*self.flags, *chosen]

    def translation_unit(self, config: Config, ending: str) -> str:
        """Return a config's macros, the user's file, and then lines of ours that use the function.

        The digest is there for the code cache, whose key is this text.
        """
        lines = [f"/* {self.digest()} */", *self.macros(config), f'#include "{self.path}"']
        return "\n".join([*lines, f'#line 1 "{CALL_FILE}"', ending])

    def compile(self, artifact: Artifact) -> Binary:
        began = time.perf_counter()
        try:
            return replace(compile(artifact), seconds=time.perf_counter() - began)
        except CompileError as error:
            raise self._blame(error) from None

    def _blame(self, error: CompileError) -> TunerError:
        """Return what to raise for the compiler's errors: they may be the call's own fault."""
        # NVRTC repeats an error of the call for each name that it is asked to mangle.
        lines = [
            line for line in dict.fromkeys(error.lines) if not line.startswith("__nv_name_map")
        ]
        lines = lines or [str(error)]
        if not self.files.mentions(self.function) and "##" not in "".join(
            self.files.read().values()
        ):
            hint = (
                f"; {suggest(self.function, names)}"
                if (names := self.files.function_names())
                else ""
            )
            return InputError(f"{self.path} has no function {self.function!r}{hint}")
        if any(
            re.search(rf"undefined reference to .{re.escape(self.function)}['(]", s) for s in lines
        ):
            return InputError(f"{self.path} declares {self.function!r}, and does not define it")
        if all(line.startswith(CALL_FILE) for line in lines):
            problem = re.sub(rf"^{CALL_FILE}.*?error: ", "", lines[0])
            return ArrayError(f"{self.function} cannot be called so: {problem} ({self.place()})")
        own = [line for line in lines if not line.startswith(CALL_FILE)]
        return CompileError("; ".join(own[:_SHOWN_ERRORS]))

    def declarations(self, count: int) -> list[str]:
        """Return the text of each of so many parameters; it is empty if that cannot be told."""
        found = [parameter.declaration for parameter in self._definition.parameters]
        return found if len(found) == count else [""] * count

    @cached_property
    def _definition(self) -> Definition:
        return self.files.definition(self.function) or Definition(str(self.path), [])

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
