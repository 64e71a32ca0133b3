"""The source of a Python callable and of all the user's code that it calls, as text to hash.

Functions are read as syntax trees, so comments, layout and Python's version do not count.
"""

import ast
import dis
import functools
import linecache
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from importlib import import_module
from importlib.util import find_spec
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tuner.core.blame import is_users

# Where Numba, Triton and `functools.wraps` keep the function that they wrap.
_WRAPPED = ("py_func", "fn", "__wrapped__")
_CONSTANTS = (bool, int, float, complex, str, bytes, type(None), np.generic)
# Of CuPy's kernels, Triton's constants, and enumerations.
_DEFINING_ATTRIBUTES = ("code", "operation", "options", "value")


def source_parts(value: Any) -> list[str]:
    return _Reader(value).read(value)


def innermost(function: Any) -> Any:
    """Return the plain function inside any decorators and compilers."""
    while (inner := _unwrapped(function)) is not None:
        function = inner
    return function


class _Reader:
    """Collects the text of a callable and of the user's code that it reaches.

    It leaves out state, which a call may change: the data in lists, dicts, arrays and objects,
    whatever the code assigns to, and the compiled functions that it keeps.
    """

    def __init__(self, root: Any) -> None:
        # An installed package's kernel is its own code. A builtin, such as a tuple, has no package.
        own = innermost(root)
        self._package = _package(own) if isinstance(own, FunctionType) else None
        self._seen: dict[int, Any] = {}
        self._codes: set[CodeType] = set()
        self._assigned: set[str] = set()  # attributes
        # What containers, objects and classes hold, with its keys.
        self._held: list[tuple[Any, Any]] = []

    def read(self, root: Any) -> list[str]:
        """What is held comes last, when it is known which of it the code itself puts there."""
        parts = list(self._parts(root))
        for key, value in self._held:
            code = getattr(innermost(value), "__code__", None)
            if key not in self._assigned and code not in self._codes:
                parts += self._parts((key, value))
        return parts

    def _parts(self, value: Any) -> Iterator[str]:
        if isinstance(value, _CONSTANTS):
            yield repr(value.item() if isinstance(value, np.generic) else value)
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            for part in self._contents(value):
                yield from self._parts(part)

    def _contents(self, value: Any) -> Iterator[Any]:
        if isinstance(value, tuple):
            yield from value
        elif isinstance(value, list | dict):
            self._hold(value.items() if isinstance(value, dict) else ((None, v) for v in value))
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, *value.keywords.items())
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, staticmethod | classmethod | property):
            yield value.fget if isinstance(value, property) else value.__func__
        elif isinstance(value, FunctionType) and self._is_own(value.__globals__):
            yield from self._function(value)
        elif isinstance(value, type) and self._is_own_class(value):
            self._held += [(n, v) for n, v in vars(value).items() if n[:2] != "__" or callable(v)]
            yield from filter(self._is_own_class, value.__bases__)
        elif (inner := _unwrapped(value)) is not None:
            yield from (inner, *sorted(getattr(value, "targetoptions", {}).items()))
        elif _package(type(value)) in ("cupy", "triton") or isinstance(value, Enum):
            yield from (getattr(value, name, None) for name in _DEFINING_ATTRIBUTES)
        elif self._is_own_class(type(value)):
            self._hold(getattr(value, "__dict__", {}).items())
            yield type(value)
        elif callable(value) and isinstance(name := getattr(value, "__name__", None), str):
            yield name

    def _hold(self, items: Iterable[tuple[Any, Any]]) -> None:
        self._held += [(k, v) for k, v in items if isinstance(innermost(v), FunctionType)]

    def _function(self, function: FunctionType) -> Iterator[Any]:
        """Yield its text, its defaults, and what it reads from around it and does not assign."""
        self._codes.update(codes := list(_nested(function.__code__)))
        named: dict[str, set[str]] = defaultdict(set)
        for step in (step for code in codes for step in dis.get_instructions(code)):
            if isinstance(step.argval, str):
                named[step.opname].add(step.argval)
        self._assigned |= named["STORE_ATTR"]
        yield from (_text_of(function.__code__), function.__defaults__)
        yield from (function.__kwdefaults__ or {}).values()

        around = function.__globals__
        owner, _, rest = function.__qualname__.partition(".")
        owners = {owner} if rest and "<locals>" not in rest else set()  # a method's class
        found = {name: around[name] for name in (named["LOAD_GLOBAL"] | owners) & around.keys()}
        found |= {name: self._import(name, around) for name in named["IMPORT_NAME"]}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # it is not assigned yet
                found[name] = cell.cell_contents
        attributes = sorted(named["LOAD_ATTR"] | named["LOAD_METHOD"] | named["IMPORT_FROM"])
        values = [
            found[n] for n in sorted(found.keys() - named["STORE_GLOBAL"] - named["STORE_DEREF"])
        ]
        modules: list[ModuleType] = []
        for value in values:  # which grows by the members of the user's modules
            if not isinstance(value, ModuleType):
                yield value
            elif value not in modules and self._is_own(members := vars(value)):
                modules.append(value)
                values += [members[name] for name in attributes if name in members]

    def _import(self, name: str, around: dict[str, Any]) -> ModuleType | None:
        """Return a module that a function imports as it runs, if that is one of the user's."""
        package, top = around.get("__package__") or "", name.partition(".")[0]
        with suppress(ImportError, ValueError):
            if spec := top and find_spec(top):
                is_own = self._is_own({"__name__": top, "__file__": spec.origin})
                return import_module(name) if is_own else None
            return import_module(f".{name}", package) if package else None
        return None

    def _is_own_class(self, kind: type) -> bool:
        return self._is_own(getattr(sys.modules.get(kind.__module__), "__dict__", {}))

    def _is_own(self, namespace: dict[str, Any]) -> bool:
        package = str(namespace.get("__name__")).partition(".")[0]
        return is_users(namespace) or package == self._package


def _unwrapped(value: Any) -> Any:
    if isinstance(value, functools.partial):
        return value.func
    members = getattr(value, "__dict__", {})
    return next((members[name] for name in _WRAPPED if callable(members.get(name))), None)


def _package(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@functools.lru_cache(maxsize=4096)
def _text_of(code: CodeType) -> str:
    """Return a function's normalised source.

    It is cached, since the file may be edited while the old code still runs.

    Code with no file, as from `python -c`, is known by its instructions.
    """
    linecache.checkcache(code.co_filename)
    with suppress(SyntaxError):
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        if found := [_spell(node) for node in ast.walk(tree) if _defines(node, code)]:
            return "\n".join(found)
    return repr(
        [
            (step.opname, _spell_operand(step))
            for each in _nested(code)
            for step in dis.get_instructions(each)
        ]
    )


def _spell_operand(step: dis.Instruction) -> str:
    if isinstance(step.argval, frozenset):  # whose order differs from one process to the next
        return repr(sorted(map(repr, step.argval)))
    return "" if isinstance(step.argval, CodeType) else step.argrepr


def _defines(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        return (node.name, first) == (code.co_name, code.co_firstlineno)
    if not isinstance(node, ast.Lambda) or node.lineno != code.co_firstlineno:
        return False
    # Several lambdas may share a line. This one's instructions lie within its own body.
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    places = ((line, column) for line, _, column, _ in code.co_positions() if line and column)
    return any(start <= place < end for place in places)


def _spell(node: ast.AST) -> str:
    """Return a node's text without `@autotune`, so that new knob values change no digest."""
    if isinstance(node, ast.FunctionDef):
        node.decorator_list = [d for d in node.decorator_list if "autotune(" not in ast.unparse(d)]
    return ast.unparse(node)
