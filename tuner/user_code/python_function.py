"""A Python callable whose keyword arguments are knobs."""

import inspect
import platform
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from tuner.codegen.artifact import Binary
from tuner.core.errors import ArrayError, InputError, suggest
from tuner.core.space import Config
from tuner.core.target import ResolvedTarget
from tuner.user_code.code import Call, Code, Loaded, Named, digest_of
from tuner.user_code.python_source import innermost, source_parts

_Parameter = inspect.Parameter


class PythonFunction(Code):
    kind = None
    is_compiled = False

    def __init__(self, function: Callable[..., Any], knobs: Collection[str]) -> None:
        if not callable(function):
            raise InputError(f"autotune takes a function, not a {type(function).__name__}")
        self.function, self._knobs = function, tuple(knobs)
        self.name = getattr(innermost(function), "__name__", type(function).__name__)
        self._signature = _signature_of(function)
        parameters = self._signature.parameters.values()
        keywords = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        ]
        if not any(p.kind == p.VAR_KEYWORD for p in parameters):
            for knob in set(knobs) - set(keywords):
                hint = f"; {suggest(knob, keywords)}" if keywords else ""
                raise InputError(f"{self.name} has no keyword argument {knob!r}{hint}")
        self.digest()  # reads the source while it is still what was imported

    def digest(self) -> str:
        return digest_of(source_parts(self.function))

    def parameters(self) -> list[str]:
        listed = self._signature.parameters.values()
        plain = (p for p in listed if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        return [p.name for p in plain if p.name not in self._knobs]

    def name_arguments(self, call: Call) -> Named:
        signature = self._signature
        try:
            bound = signature.bind(*call.args, **call.kwargs, **dict.fromkeys(self._knobs))
        except TypeError as error:
            raise ArrayError(f"{self.name} cannot be called so: {error}") from None
        bound.apply_defaults()
        named: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            if signature.parameters[name].kind == _Parameter.VAR_POSITIONAL:
                named |= {f"{name}_{number}": item for number, item in enumerate(value)}
            elif signature.parameters[name].kind == _Parameter.VAR_KEYWORD:
                named |= dict(sorted(value.items()))
            else:
                named[name] = value
        return {name: value for name, value in named.items() if name not in self._knobs}

    def place(self) -> str:
        code = getattr(innermost(self.function), "__code__", None)
        return f"{code.co_filename}, line {code.co_firstlineno}" if code else self.name

    def compiler_version(self, target: ResolvedTarget) -> str:
        return f"Python {platform.python_version()}"

    def load(self, binary: Binary, config: Config, call: Call, target: ResolvedTarget) -> Loaded:
        return _WithKnobs(self.function, config)


class _WithKnobs(Loaded):
    def __init__(self, function: Callable[..., Any], config: Config) -> None:
        self._function, self._config = function, config

    def bind(self, call: Call) -> Callable[[], Any]:
        return partial(self._function, *call.args, **call.kwargs, **self._config)


def _signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # an extension's function may not say what it takes
        return inspect.signature(lambda *args, **kwargs: None)
