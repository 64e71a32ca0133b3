"""Finds the files that a C, C++ or CUDA kernel is made from. No compiler need be installed."""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from tuner.core.errors import InputError

_PATH_FLAGS = ("-idirafter", "-isystem", "-iquote", "-include", "-I", "-L")
_PATH_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_BINARY_SUFFIXES = {".a", ".o", ".so"}
_INCLUDED = re.compile(r'#\s*include\w*\s*["<]([^">\n]+)[">]')
_INCLUDED_BY_MACRO = re.compile(r"^\s*#\s*include\s+\w", re.MULTILINE)
_DEFINED = re.compile(r"#\s*define\s+\w+(.*)")
_QUOTED = re.compile(r'["<]([^">]+)[">]')


def read_sources(main: Path, words: Sequence[str]) -> dict[Path, str]:
    """Return the text of a file and of all that it may include, on either side of any `#if`.

    `words` are all the flags and macro values that any config may give. Files and libraries that
    they name count too. A header that is not beside its includer or in their folders is left out.
    """
    named = [Path(word) for word in map(_path_in, words) if word.startswith("/")]
    listed = (os.environ.get(variable, "").split(os.pathsep) for variable in _PATH_VARIABLES)
    folders = [*named, *(Path(folder) for each in listed for folder in each if folder)]
    libraries = [f"lib{w[2:]}{suffix}" for w in words if w[:2] == "-l" for suffix in (".so", ".a")]
    waiting = [main, *filter(_is_file, named), *_find(libraries, named)]
    texts: dict[Path, str] = {}
    for path in waiting:
        if (path := Path(os.path.realpath(path))) not in texts:
            text = texts[path] = _read(path)
            names = _INCLUDED.findall(text)
            if _INCLUDED_BY_MACRO.search(text):  # it may be any name that a macro holds
                values = [*words, *_DEFINED.findall("\n".join(texts.values()))]
                names += _QUOTED.findall("\n".join(values))
            waiting += _find(names, [path.parent, *folders])
    return texts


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
    return [flag for flag in flags if not _path_in(flag).startswith("/")]


def _path_in(flag: str) -> str:
    return next((flag.removeprefix(start) for start in _PATH_FLAGS if flag.startswith(start)), flag)


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - `Path.is_file` raises for a name that is too long


def _find(names: Sequence[str], folders: Sequence[Path]) -> list[Path]:
    return [folder / name for name in names for folder in folders if _is_file(folder / name)]


def _read(path: Path) -> str:
    """Return a file's text as Latin-1, with uniform line ends.

    A library's text is its hash.
    """
    try:
        if _BINARY_SUFFIXES.intersection(path.suffixes):
            status = path.stat()
            return _hash_of(path, status.st_ctime_ns, status.st_size)
        return path.read_text("latin-1")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


@lru_cache(maxsize=64)
def _hash_of(path: Path, changed: int, size: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
