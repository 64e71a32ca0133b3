"""Reads flat records from JSON, JSON Lines or CSV."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any

from tuner.core.errors import InputError
from tuner.text_files import FilePath

MAX_NESTING = 16

_DELIMITERS = ",;\t|"
_BLANKS = " \t\xa0"
_TITLE_LINES = 100
_TOO_DEEP = f"is nested more than {MAX_NESTING} deep"


@dataclass(frozen=True)
class Row:
    """`delimiter` is that of a table, whose values are all text. JSON has none."""

    place: str
    fields: list[tuple[str, Any]]
    delimiter: str | None = None


def field_name(text: str) -> str:
    """`Out Channels` is `out_channels`."""
    return re.sub(r"[\s-]+", "_", text.strip().lower())


def is_table(path: FilePath, lines: Iterator[str]) -> tuple[bool, Iterator[str]]:
    """By the file's suffix, else by its first character. The lines are handed back."""
    head = []
    for line in lines:
        head.append(line)
        if line.strip():
            break
    suffix, opens_json = Path(path).suffix.lower(), "".join(head).lstrip()[:1] in "[{"
    is_json = suffix in (".json", ".jsonl", ".ndjson") or opens_json
    return suffix in (".csv", ".tsv") or not is_json, chain(head, lines)


def json_values(path: FilePath, text: str, line: int = 1) -> Iterator[tuple[int, Any]]:
    """The values that follow each other in a text that starts at `line`, each with its own."""
    first, counted, position = line, 0, 0
    while match := _CONTENT.search(text, position):
        line, counted = line + text.count("\n", counted, match.start()), match.start()
        try:
            value, position = _DECODER.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            place = f"line {first + error.lineno - 1}, column {error.colno}"
            raise InputError(f"{path} is not valid JSON: {error.msg} at {place}") from None
        except RecursionError:
            raise InputError(f"{path}, line {line}: {_TOO_DEEP}") from None
        except ValueError:
            raise InputError(f"{path}, line {line}: has a number too long to read") from None
        yield line, value


def json_row(place: str, value: Any) -> Row:
    if not isinstance(value, _Object):
        raise InputError(f"{place}: must be an object, not {json.dumps(value)[:40]}")
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for item in chain(*inner) if isinstance(item, dict | list)]
        if not level:
            return Row(place, value.pairs)
    raise InputError(f"{place}: {_TOO_DEEP}")


def table_rows(path: FilePath, lines: Iterable[str], column: str) -> Iterator[Row]:
    """The rows under the first line that has `column`, less blank ones and their empty cells."""
    lines = iter(lines)
    skipped, delimiter, header = _find_header(path, lines, column)
    names = [field_name(name) for name in header]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    for number in count(skipped + 1):
        place = f"{path}, row {number}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise InputError(f"{place}: {error}; check its quotation marks") from None
        cells = [cell.strip(_BLANKS) for cell in _rejoin(cells, delimiter)] if any(cells) else []
        if not any(cells) or [field_name(cell) for cell in cells] == names:
            continue
        if len(cells) > len(header):
            problem = f"has {len(cells)} cells under {len(header)} headings"
            raise InputError(f"{place}: {problem}; quote any value with a {delimiter!r} in it")
        fields = [(name, cell) for name, cell in zip(header, cells, strict=False) if cell]
        if stray := [cell for name, cell in fields if not name]:
            raise InputError(f"{place}: {stray[0][:40]!r} is in a column with no heading")
        yield Row(place, fields, delimiter)


def _find_header(path: FilePath, lines: Iterator[str], column: str) -> tuple[int, str, list[str]]:
    for number, line in zip(range(1, _TITLE_LINES + 1), lines, strict=False):
        for delimiter in _DELIMITERS if len(line) < csv.field_size_limit() else "":
            (cells,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            if column in map(field_name, cells) and sum(map(bool, cells)) > 1:
                return number, delimiter, [cell.strip() for cell in cells]
    raise InputError(f"{path} is neither JSON nor a table with a column named {column}")


def _rejoin(cells: list[str], delimiter: str) -> Iterator[str]:
    """A list in brackets is one cell, even if it was typed without quotes."""
    for match in re.finditer(_CELL, "\0".join(cells) + "\0"):
        yield match[1].replace("\0", delimiter)


class _Object(dict[str, Any]):
    """Keeps its pairs, so that a name given twice is seen."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


_CELL = re.compile(r"(\s*[\[(](?:[\d\s?.\0]|null|none)*+[\])]\s*|[^\0]*)\0", re.IGNORECASE)
_CONTENT = re.compile(r"\S")
_DECODER = json.JSONDecoder(object_pairs_hook=_Object)
