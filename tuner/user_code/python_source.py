"""The source of a Python callable and of all the user's code that it calls, as text to hash.

Functions are read as syntax trees, so comments, layout and Python's version do not count.
"""

import ast
import dis
import functools
import inspect
import linecache
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from tuner.core.blame import is_users

# Where Numba, Triton and `functools.wraps` keep the function that they wrap.
_WRAPPED = ("py_func", "fn", "__wrapped__")
_CONSTANTS = (bool, int, float, complex, str, bytes, type(None))


def source_parts(value: Any) -> list[str]:
    return list(_Reader(value).parts(value))


def innermost(function: Any) -> Any:
    """Return the plain function inside any decorators and compilers."""
    while (inner := _unwrapped(function)) is not None:
        function = inner
    return function


class _Reader:
    def __init__(self, root: Any) -> None:
        self._package = _package(innermost(root))
        self._seen: dict[int, Any] = {}

    def parts(self, value: Any) -> Iterator[str]:
        if isinstance(value, _CONSTANTS):
            yield repr(value)
            return
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        for part in self._contents(value):
            yield from self.parts(part)

    def _contents(self, value: Any) -> Iterator[Any]:
        """Lists, dicts and arrays are left out: they are state, which a call may change."""
        if isinstance(value, tuple):
            yield from value
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, *value.keywords.items())
        elif isinstance(value, MethodType):
            yield value.__func__
        elif isinstance(value, FunctionType) and self._is_own(value.__globals__):
            yield _text_of(value.__code__)
            yield from (value.__defaults__, *(value.__kwdefaults__ or {}).values())
            yield from self._referents(value)
        elif isinstance(value, type) and self._is_own(vars(inspect.getmodule(value) or inspect)):
            yield from (item for item in vars(value).values() if callable(item))
        elif _package(type(value)) == "cupy":
            yield from (getattr(value, name, None) for name in ("code", "operation", "options"))
        elif (inner := _unwrapped(value)) is not None:
            yield from (inner, *sorted(getattr(value, "targetoptions", {}).items()))
        elif callable(value):
            name = getattr(value, "__qualname__", None)
            yield name if isinstance(name, str) else type(value)

    def _referents(self, function: FunctionType) -> Iterator[Any]:
        """Yield the globals and closed-over values that it reads, and does not assign."""
        steps = [step for code in _nested(function.__code__) for step in dis.get_instructions(code)]
        names = {s.argval for s in steps if s.opname == "LOAD_GLOBAL"}
        assigned = {s.argval for s in steps if s.opname in ("STORE_GLOBAL", "STORE_DEREF")}
        attributes = sorted({s.argval for s in steps if s.opname in ("LOAD_ATTR", "LOAD_METHOD")})
        found = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # it is not assigned yet
                found[name] = cell.cell_contents
        for name in sorted(found.keys() - assigned):
            if not isinstance(value := found[name], ModuleType):
                yield value
            elif self._is_own(members := vars(value)):
                yield from (members[member] for member in attributes if member in members)

    def _is_own(self, namespace: dict[str, Any]) -> bool:
        return is_users(namespace) or str(namespace.get("__name__")).split(".")[0] == self._package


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
    """It is remembered, since the file may be edited while the old code still runs.

    Code with no file, as from `python -c`, is known by its instructions.
    """
    linecache.checkcache(code.co_filename)
    with suppress(SyntaxError):
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        if found := [_spell(node) for node in ast.walk(tree) if _defines(node, code)]:
            return "\n".join(found)
    return repr(
        [
            (step.opname, None if isinstance(step.argval, CodeType) else step.argrepr)
            for each in _nested(code)
            for step in dis.get_instructions(each)
        ]
    )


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
    """Our own decorator is left out, so that giving a knob more values is no edit."""
    if isinstance(node, ast.FunctionDef):
        node.decorator_list = [d for d in node.decorator_list if "autotune(" not in ast.unparse(d)]
    return ast.unparse(node)
