"""Reads a text file however it was saved, and writes one whole or not at all."""

import codecs
import errno
import io
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from tuner.core.errors import InputError, TunerError

FilePath = str | os.PathLike[str]

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_WINDOWS = "tuner.windows-1252"


def _as_windows_text(error: UnicodeError) -> tuple[str, int]:
    """The codec error handler that reads a byte which is not UTF-8 as Windows-1252."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_WINDOWS, _as_windows_text)


def read_lines(path: FilePath, longest: int) -> Iterator[str]:
    """Stream a file's lines, as `decode_lines` does."""
    try:
        with Path(path).open("rb") as file:
            yield from decode_lines(path, file, longest)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def decode_lines(path: FilePath, file: "io.BufferedReader[Any]", longest: int) -> Iterator[str]:
    """Stream an open file's lines, from UTF-8, UTF-16 or UTF-32; other bytes are Windows-1252.

    The first four bytes tell the Unicode forms apart, with or without a mark. Detectors that guess
    from the content refuse or misread short files, and those joined from two encodings.
    """
    encoding = json.detect_encoding(file.peek(4)[:4])
    errors = _WINDOWS if encoding.startswith("utf-8") else "strict"
    try:
        with io.TextIOWrapper(file, encoding, errors, newline="") as text:
            for number, line in enumerate(iter(lambda: text.readline(longest + 1), ""), start=1):
                if "\0" in line:
                    raise InputError(f"{path} is not a text file; save it as JSON or CSV")
                if len(line) > longest:
                    raise InputError(f"{path}, line {number}: is over {longest:,} characters long")
                yield line.lstrip("\ufeff")  # files that were joined have a mark each
    except UnicodeDecodeError:
        raise InputError(f"{path} is not a text file, or is cut short") from None


@contextmanager
def writing(path: FilePath, encoding: str = "utf-8") -> Iterator[TextIO]:
    """A file that is there stays as it was until the new one is complete."""
    options: dict[str, Any] = {"encoding": encoding, "errors": "backslashreplace", "newline": ""}
    try:
        if Path(path).exists() and not Path(path).is_file():  # a pipe or a device has no draft
            with Path(path).open("w", **options) as file:
                yield file
            return
        final = Path(os.path.realpath(path))
        draft = final.with_name(f".tuner-{uuid.uuid4().hex}")
        try:
            with draft.open("w", **options) as file:
                yield file
            with suppress(FileNotFoundError):
                shutil.copymode(final, draft)
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        kind = TunerError if error.errno in _NO_ROOM else InputError
        raise kind(f"cannot write {path}: {error.strerror}") from None
