"""A C, C++ or CUDA file with its headers, read as text: no compiler need be installed."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tuner.core.errors import InputError

_PATH_FLAGS = ("-isystem", "-iquote", "-include", "-I", "-L")
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)
_INCLUDED = re.compile(r'#\s*include\w*\s*["<]([^">\n]+)[">]')
_INCLUDED_BY_MACRO = re.compile(r"^\s*#\s*include\s+\w", re.MULTILINE)
_DEFINED = re.compile(r"#\s*define\s+\w+(.*)")
_QUOTED = re.compile(r'["<]([^">]+)[">]')
_DEFINITION = r"\b{}\s*\(((?:[^(){{}};]|\([^(){{}};]*\))*)\)[\s\w]*\{{"
_KEYWORDS = ("if", "for", "while", "switch", "catch", "constexpr")


class Parameter(NamedTuple):
    name: str
    declaration: str


class Definition(NamedTuple):
    place: str
    parameters: list[Parameter]


@dataclass(frozen=True)
class SourceFiles:
    """`words` are all the flags and macro values that any config may give."""

    path: Path
    words: tuple[str, ...]

    def read(self) -> dict[Path, str]:
        """Return the text of the file and of all that it may include, on either side of an `#if`.

        A header that is not beside its includer or in a folder of the flags is the system's.
        """
        folders = [Path(word) for word in map(_path_in, self.words) if word.startswith("/")]
        waiting = [self.path, *filter(_is_file, folders)]
        texts: dict[Path, str] = {}
        for path in waiting:
            if (path := Path(os.path.realpath(path))) not in texts:
                text = texts[path] = _read(path)
                names = _INCLUDED.findall(text)
                if _INCLUDED_BY_MACRO.search(text):  # it may be any name that a macro holds
                    values = [*self.words, *_DEFINED.findall("\n".join(texts.values()))]
                    names += _QUOTED.findall("\n".join(values))
                waiting += _find(names, [path.parent, *folders])
        return texts

    def includes(self, path: str) -> bool:
        return Path(os.path.realpath(path)) in self.read()

    def definition(self, function: str) -> Definition | None:
        """Return the first definition of a function, unless a macro spells it."""
        pattern = re.compile(_DEFINITION.format(re.escape(_unqualified(function))))
        for path, text in self.read().items():
            code = _without_comments(text)
            if found := pattern.search(code):
                line = code.count("\n", 0, found.start()) + 1
                return Definition(f"{path}, line {line}", list(_parameters(found[1])))
        return None

    def function_names(self) -> list[str]:
        pattern = re.compile(_DEFINITION.format(r"(\w+)"))
        codes = map(_without_comments, self.read().values())
        names = (found[1] for code in codes for found in pattern.finditer(code))
        return [name for name in dict.fromkeys(names) if name not in _KEYWORDS]

    def mentions(self, function: str) -> bool:
        word = re.compile(rf"\b{re.escape(_unqualified(function))}\b")
        return any(word.search(_without_comments(text)) for text in self.read().values())


def with_absolute_paths(flags: Iterable[str]) -> tuple[str, ...]:
    """Return flags that mean the same in any working folder."""
    words, prefix = [], ""
    for word in flags:
        if word in _PATH_FLAGS:
            prefix = word
            continue
        word, prefix = prefix + word, ""
        if word.startswith(_PATH_FLAGS) or _is_file(Path(word)):
            word = word.removesuffix(_path_in(word)) + str(Path(_path_in(word)).absolute())
        words.append(word)
    return tuple(words)


def without_paths(flags: Iterable[str]) -> list[str]:
    """Return the flags that mean the same on any machine. What the others name is read instead."""
    return [flag for flag in flags if not Path(_path_in(flag)).is_absolute()]


def _path_in(flag: str) -> str:
    return next((flag.removeprefix(start) for start in _PATH_FLAGS if flag.startswith(start)), flag)


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - `Path.is_file` raises for a name that is too long


def _find(names: Sequence[str], folders: Sequence[Path]) -> list[Path]:
    return [folder / name for name in names for folder in folders if _is_file(folder / name)]


def _read(path: Path) -> str:
    """Each byte is a character, whatever the encoding. Line ends are made alike."""
    try:
        return path.read_text("latin-1")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _unqualified(function: str) -> str:
    """`blur`, of `image::blur<float>`."""
    return function.partition("<")[0].rpartition("::")[2].strip()


def _without_comments(text: str) -> str:
    return _COMMENT_OR_STRING.sub(lambda found: " " + "\n" * found[0].count("\n"), text)


def _parameters(listed: str) -> Iterator[Parameter]:
    if listed.strip() in ("", "void"):
        return
    for declaration in re.split(r",(?![^(<]*[)>])", listed):
        words = re.findall(r"[A-Za-z_]\w*", re.sub(r"\[.*?\]|=.*", "", declaration))
        yield Parameter(words[-1] if len(words) > 1 else "", " ".join(declaration.split()))
