"""A C or C++ function, called through a few generated lines.

Those lines pass each argument in its own type. So the compiler converts the numbers, refuses an
array of the wrong type, and resolves overloads, templates and static functions.
"""

import ctypes
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from tuner.codegen.artifact import Binary
from tuner.core.errors import TargetError
from tuner.core.space import Config
from tuner.core.target import ResolvedTarget
from tuner.runtime.cpu.host import host_cpu, is_host
from tuner.templates.knob import Knob
from tuner.user_code.arrays import address, array_type
from tuner.user_code.c_compiler import CCompiler, load_library
from tuner.user_code.code import Call, Loaded, digest_of
from tuner.user_code.compiled import CompiledCode, scalar_dtype, split_flags
from tuner.user_code.source_files import without_paths

_C_TYPES = {
    "float32": "float",
    "float64": "double",
    **{f"int{bits}": f"__INT{bits}_TYPE__" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"__UINT{bits}_TYPE__" for bits in (8, 16, 32, 64)},
}
# Pointers to rows, records, vectors and bytes take any array.
_TAKES_ANY_ARRAY = re.compile(
    r"\]\s*\[|\(\s*\*|typedef[^;]*\["
    r"|\b(struct|char|_Complex|complex|vector_size|__m\d+\w*|\w+x\d+_t)\b"
)
_WIDE_TYPE = re.compile(r"\b(float|double|int|long|u?int(32|64)_t)\b")
_ARCHITECTURES = {"sse2": "x86-64", "avx2": "x86-64-v3"}  # for a target that is held to one
_NOTHING, _SIGNED, _UNSIGNED, _FLOAT, _DOUBLE = range(5)  # the kinds of result
_INTEGERS = {
    f"{sign} {name}": kind
    for sign, kind in (("signed", _SIGNED), ("unsigned", _UNSIGNED))
    for name in ("char", "short", "int", "long", "long long")
}
_C_INTEGERS = _INTEGERS | {"char": _SIGNED, "_Bool": _SIGNED}  # C++ promotes these two

_COMMON = """\
#pragma GCC diagnostic ignored "-Wpragmas"
#pragma GCC diagnostic ignored "-Wpedantic"
#pragma GCC diagnostic ignored "-Wunused-value"
#pragma GCC diagnostic ignored "-Wunused-parameter"
struct tuner_result { long long tuner_kind, tuner_integer; double tuner_real; };
"""
_ENTRY = '__attribute__((visibility("default"))) void tuner_call'
_ENTRY += "(void **tuner_arguments, struct tuner_result *tuner_kept)"
_C_CALL = Template(f"""{_COMMON}\
#pragma GCC diagnostic error "-Wimplicit-function-declaration"
#pragma GCC diagnostic error "-Wincompatible-pointer-types"
#pragma GCC diagnostic error "-Wint-conversion"
#pragma GCC diagnostic ignored "-Wpointer-sign"
{_ENTRY} {{
  __auto_type tuner_value = __builtin_choose_expr(
      __builtin_types_compatible_p(__typeof__($call), void), ($call, (void *)0), $call);
  tuner_kept->tuner_kind = _Generic(tuner_value, float: {_FLOAT}, double: {_DOUBLE},
      {" ".join(f"{name}: {kind}," for name, kind in _C_INTEGERS.items())} default: {_NOTHING});
  tuner_kept->tuner_real = _Generic(tuner_value,
      float: tuner_value, double: tuner_value, default: 0);
  tuner_kept->tuner_integer = _Generic(tuner_value,
      {" ".join(f"{name}: tuner_value," for name in _C_INTEGERS)} default: 0);
}}
""")
# The built-in comma takes whatever else the function returns, `void` too.
_CPP_CALL = Template(f"""{_COMMON}\
struct tuner_any {{
  void *tuner_address;
  template <class tuner_type> operator tuner_type *() const
  {{ return (tuner_type *)tuner_address; }}
}};
#define TUNER_KEEP(type, kind, field) \\
  inline void operator,(type tuner_value, tuner_result &tuner_to) \\
  {{ tuner_to.tuner_kind = kind; tuner_to.field = tuner_value; }}
TUNER_KEEP(float, {_FLOAT}, tuner_real) TUNER_KEEP(double, {_DOUBLE}, tuner_real)
{" ".join(f"TUNER_KEEP({name}, {kind}, tuner_integer)" for name, kind in _INTEGERS.items())}
extern "C" {_ENTRY} {{ $call, *tuner_kept; }}
""")


class CFunction(CompiledCode):
    """A function in a C or C++ file. `compiler` is a command; by default `CC` or `CXX`."""

    kind = "cpu"

    def __init__(
        self,
        path: Path,
        function: str,
        knobs: Mapping[str, Knob],
        flags: Sequence[str],
        compiler: str | None,
    ) -> None:
        super().__init__(path, function, knobs, flags)
        self._is_c = path.suffix == ".c"
        self._command = split_flags(os.fspath(compiler or ""))

    def digest(self) -> str:
        named = [Path(word).name for word in self._command[:1]]
        flags = without_paths(word for word in self._compiler().command if word.startswith("-"))
        return digest_of([super().digest(), *named, *flags])

    def compiler_version(self, target: ResolvedTarget) -> str:
        return self._compiler().version

    def all_flags(self, config: Config, target: ResolvedTarget) -> list[str]:
        """Return a config's flags after the default ones, which they can overrule."""
        isa = target.device.isa
        is_held = is_host(target.device) and isa != host_cpu().isa
        architecture = _ARCHITECTURES[isa] if is_held else "native"
        return ["-O3", f"-march={architecture}", *super().all_flags(config, target)]

    def build(self, config: Config, call: Call, target: ResolvedTarget) -> Binary:
        if not is_host(target.device):
            raise TargetError(
                f"{target.device.name} is not in this machine; run on one that has it"
            )
        flags = self.all_flags(config, target)
        # As flags, the macros reach any further source files too.
        macros = [f"-D{name}={text}" for name, text in self.macros(config).items()]
        run_paths = [f"-Wl,-rpath,{flag[2:]}" for flag in flags if flag.startswith("-L")]
        return self.compile(
            self._compiler(), (), self._calling_lines(call), macros + flags + run_paths
        )

    def load(self, binary: Binary, config: Config, call: Call, target: ResolvedTarget) -> Loaded:
        return _LoadedFunction(load_library(binary.image))

    def _compiler(self) -> CCompiler:
        variable, usual, language = ("CC", "cc", "c") if self._is_c else ("CXX", "c++", "c++")
        command = self._command or split_flags(os.environ.get(variable, "")) or [usual]
        return CCompiler(tuple(command), language)

    def _calling_lines(self, call: Call) -> str:
        arguments = []
        parameters = self.source.parameters(len(call.args))
        for number, value in enumerate(call.args):
            slot = f"tuner_arguments[{number}]"
            declaration = self.source.with_typedefs(parameters[number]) if parameters else ""
            if (dtype := scalar_dtype(value)) is not None:
                arguments.append(f"*({_C_TYPES.get(dtype.name, 'unsigned char')} *){slot}")
            elif (found := array_type(value)) and (element := _element(found.dtype, declaration)):
                arguments.append(f"({element} *){slot}")
            else:
                arguments.append(slot if self._is_c else f"tuner_any{{{slot}}}")
        lines = _C_CALL if self._is_c else _CPP_CALL
        return lines.substitute(call=f"{self.function}({', '.join(arguments)})")


def _element(dtype: np.dtype[Any], declaration: str) -> str | None:
    """Return the type to pass an array as, for the compiler to check. None passes it unchecked."""
    if _TAKES_ANY_ARRAY.search(declaration):
        return None
    if dtype.kind in "iu" and dtype.itemsize == 8 and "long long" in declaration:
        return "unsigned long long" if dtype.kind == "u" else "long long"
    is_narrow = dtype.name not in _C_TYPES and dtype.itemsize <= 2  # a bool or a small float
    if is_narrow and _WIDE_TYPE.search(declaration):
        return "unsigned char"  # which the compiler refuses
    return _C_TYPES.get(dtype.name)


class _Result(ctypes.Structure):
    _fields_ = (("kind", ctypes.c_int64), ("integer", ctypes.c_int64), ("real", ctypes.c_double))


class _LoadedFunction(Loaded):
    def __init__(self, library: ctypes.CDLL) -> None:
        self._entry = library.tuner_call
        self._entry.restype = None

    def bind(self, call: Call) -> Callable[[], Any]:
        held = [v if scalar_dtype(v) is None else np.asarray(v) for v in call.args]
        table = (ctypes.c_void_p * len(held))(*(0 if v is None else address(v) for v in held))
        result = _Result()
        return partial(self._run, table, ctypes.byref(result), result, held)

    def _run(self, table: object, pointer: object, result: _Result, held: object) -> Any:
        """`held` keeps the numbers alive."""
        self._entry(table, pointer)
        if result.kind == _NOTHING:
            return None
        if result.kind in (_SIGNED, _UNSIGNED):
            return result.integer % 2**64 if result.kind == _UNSIGNED else result.integer
        return np.float32(result.real) if result.kind == _FLOAT else result.real
