"""What can be told of C source from its text alone. The compiler has the last word on all of it."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)
_DEFINITION = r"\b{}\s*\(((?:[^(){{}};]|\([^(){{}};]*\))*)\)[\s\w]*\{{"
_TYPEDEF = re.compile(r"\b(?:typedef|using)\b[^;{]*(?:\{[^}]*\}[^;]*)?;")
_KEYWORDS = ("if", "for", "while", "switch", "catch", "constexpr")
_WORD = re.compile(r"[A-Za-z_]\w*")


class Parameter(NamedTuple):
    name: str  # empty if it has none
    declaration: str


class Definition(NamedTuple):
    place: str
    parameters: list[Parameter]


class SourceText:
    """A kernel's files as they were at one moment, the main one first."""

    def __init__(self, texts: Mapping[Path, str], function: str) -> None:
        self.texts = texts
        self._function = function.partition("<")[0].rpartition("::")[2].strip()  # unqualified

    @cached_property
    def definitions(self) -> list[Definition]:
        """The function's overloads, on each side of any `#if`. None if a macro spells it."""
        pattern = re.compile(_DEFINITION.format(re.escape(self._function)))
        return [
            Definition(f"{path}, line {_line_of(found)}", list(_parameters(found[1])))
            for path, code in self._code.items()
            for found in pattern.finditer(code)
        ]

    def parameters(self, count: int) -> list[Parameter] | None:
        """Return the parameters of the definitions that have so many, if those agree on names."""
        fitting = [each.parameters for each in self.definitions if len(each.parameters) == count]
        namings = {tuple(parameter.name for parameter in each) for each in fitting}
        return fitting[0] if len(namings) == 1 else None

    def with_typedefs(self, parameter: Parameter) -> str:
        """Return a parameter's declaration, and the definitions of the types that it names."""
        words = set(_WORD.findall(parameter.declaration)) - {parameter.name}
        own = (text for name, text in self._typedefs if name in words)
        return " ".join([parameter.declaration, *own])

    def function_names(self) -> list[str]:
        found = re.finditer(_DEFINITION.format(r"(\w+)"), self._all_code)
        return [name for name in dict.fromkeys(f[1] for f in found) if name not in _KEYWORDS]

    def may_mention(self, name: str | None = None) -> bool:
        """Whether a name, by default the function's, is in the code or could be pasted together."""
        word = re.escape(name or self._function)
        return bool(re.search(rf"\b{word}\b|##", self._all_code))

    def always_defines(self, macro: str) -> bool:
        is_defined = re.search(rf"#\s*define\s+{macro}\b", self._all_code)
        is_tested = re.search(rf"(#\s*(ifn?def|undef)|\bdefined)[\s(]*{macro}\b", self._all_code)
        return bool(is_defined and not is_tested)

    @cached_property
    def _code(self) -> dict[Path, str]:
        """Each file without its comments and strings, and with its lines where they were."""
        return {
            path: _COMMENT_OR_STRING.sub(lambda found: " " + "\n" * found[0].count("\n"), text)
            for path, text in self.texts.items()
        }

    @cached_property
    def _all_code(self) -> str:
        return "\n".join(self._code.values())

    @cached_property
    def _typedefs(self) -> list[tuple[str, str]]:
        found = _TYPEDEF.findall(self._all_code)
        return [(_declared_name(re.sub(r"__attribute__.*|\{[^}]*\}", "", t)), t) for t in found]


def _line_of(found: re.Match[str]) -> int:
    return found.string.count("\n", 0, found.start()) + 1


def _declared_name(declaration: str) -> str:
    words = _WORD.findall(re.sub(r"\[.*?\]|=.*", "", declaration))
    return words[-1] if len(words) > 1 else ""


def _parameters(listed: str) -> Iterator[Parameter]:
    if listed.strip() not in ("", "void"):
        for declaration in re.split(r",(?![^(<]*[)>])", listed):
            yield Parameter(_declared_name(declaration), " ".join(declaration.split()))
