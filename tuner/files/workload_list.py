"""Workloads from a file of JSON, JSON Lines or CSV, or from typed fields."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from itertools import islice, repeat
from typing import Any

from tuner.core.errors import InputError, TunerWarning, WorkloadError
from tuner.core.fields import SizeField
from tuner.core.op import Op
from tuner.files.records import Row, field_name, is_table, json_row, json_values, table_rows
from tuner.files.values import check_no_decimal_comma, parse_count, parse_value
from tuner.ops.registry import find_op
from tuner.ops.workload import Workload
from tuner.text_files import FilePath, decode_lines, read_lines

MAX_CHARACTERS = 5_000_000
MAX_WORKLOADS = 20_000

_NOTES = re.compile(r"(note|comment|remark|description)s?")
# Beside its workloads, in what `tuner workloads --json` prints.
_JOB_SETTINGS = ("target", "threads", "cold_cache", "model")
_JOB_FIELDS = ("name", "uses", *_JOB_SETTINGS)


def read_workloads(path: FilePath) -> list[Workload]:
    """The workloads that a JSON, JSON Lines or CSV file lists."""
    return _workloads(path, read_lines(path, MAX_CHARACTERS))


def parse_workloads(name: str, content: bytes) -> list[Workload]:
    """As `read_workloads`, from a file's content. Errors call the file by `name`."""
    file = io.BufferedReader(io.BytesIO(content))
    return _workloads(name, decode_lines(name, file, MAX_CHARACTERS))


def _workloads(path: FilePath, lines: Iterator[str]) -> list[Workload]:
    tabular, lines = is_table(path, _bounded(path, lines))
    found = table_rows(path, lines, "op") if tabular else _json_rows(path, "".join(lines))
    rows, workloads = list(islice(found, MAX_WORKLOADS + 1)), []
    if not rows:
        raise InputError(f"{path} lists no workloads")
    if len(rows) > MAX_WORKLOADS:
        raise InputError(f"{path} lists more than {MAX_WORKLOADS:,} workloads; split it")
    for row in rows:
        _check_quotes(row)
        try:
            workloads.append(typed_workload(row.fields, decimal_commas=row.delimiter == ";"))
        except WorkloadError as error:
            raise InputError(f"{row.place}: {error}") from None
    return workloads


def typed_workload(fields: Sequence[tuple[str, Any]], decimal_commas: bool = False) -> Workload:
    """Names may be in any letter case, values may be text, and null leaves a field out."""
    op = _find_op(next((value for name, value in fields if field_name(name) == "op"), None))
    names = {field_name(name): name for name in (*op.model_fields, "op", "name", "sizes")}
    given: dict[str, Any] = {}
    for typed, value in fields:
        name = typed if typed in op.model_fields else names.get(field_name(typed), typed)
        if name not in op.model_fields and _NOTES.fullmatch(field_name(name)):
            continue
        if name in given:
            raise WorkloadError(name, "is given twice")
        try:
            given[name] = _value(op, name, value, decimal_commas)
        except ValueError as error:
            raise WorkloadError(name, str(error)) from None
    required = {name for name, field in op.model_fields.items() if field.is_required()}
    kept = {name: value for name, value in given.items() if value is not None or name in required}
    return Workload.from_dict(kept | {"op": op.name})


def _check_quotes(row: Row) -> None:
    """Two stray marks, such as dittos, make one cell of the rows between them."""
    for name, cell in row.fields if row.delimiter else ():
        if len(lines := cell.splitlines()) > 1 and lines[-1].count(row.delimiter) >= 2:
            raise InputError(f"{row.place}: {name}: runs into the next row; check its quotes")


def _find_op(name: Any) -> type[Op]:
    if name is None:
        raise WorkloadError("op", "is required")
    try:
        return find_op(name)
    except WorkloadError:
        return find_op(field_name(name) if isinstance(name, str) else name)


def _value(op: type[Op], name: str, value: Any, decimal_commas: bool) -> Any:
    kind: Any = op.model_fields[name].annotation if name in op.model_fields else None
    if kind is None and name != "sizes":
        return value
    if isinstance(value, list):
        return [
            parse_count(v) if isinstance(v, str) and v.strip().isdecimal() else v for v in value
        ]
    if not isinstance(value, str) or kind is str:
        return value.strip() if isinstance(value, str) else value
    if kind in (int, SizeField):
        return parse_count(value, decimal_commas)
    if decimal_commas:
        check_no_decimal_comma(value)
    return parse_value(value)


def _bounded(path: FilePath, lines: Iterator[str]) -> Iterator[str]:
    characters = 0
    for line in lines:
        if (characters := characters + len(line)) > MAX_CHARACTERS:
            raise InputError(f"{path} is over {MAX_CHARACTERS:,} characters long; split it")
        yield line


def _json_rows(path: FilePath, text: str) -> Iterator[Row]:
    for line, value in json_values(path, text):
        fields = json_row(f"{path}, line {line}", value).fields if isinstance(value, dict) else []
        names = [name for name, _ in fields if not (_NOTES.fullmatch(name) or name in _JOB_FIELDS)]
        uses = None
        if names == ["workloads"]:
            if unread := ", ".join(name for name in _JOB_SETTINGS if name in value):
                problem = f"{path} is a job's body, whose {unread} do not apply to a list"
                warnings.warn(f"{problem}; post it, or give the model", TunerWarning, stacklevel=2)
            value, uses = value["workloads"], value.get("uses")
        if isinstance(value, list):
            for number, count in enumerate(_checked_uses(path, uses, len(value))):
                yield from repeat(json_row(f"{path}, workload {number + 1}", value[number]), count)
        else:
            yield json_row(f"{path}, line {line}", value)


def _checked_uses(path: FilePath, uses: Any, workloads: int) -> list[int]:
    if uses is None:
        return [1] * workloads
    is_list = isinstance(uses, list) and len(uses) == workloads
    if not is_list or not all(type(n) is int and 1 <= n <= MAX_WORKLOADS for n in uses):
        raise InputError(f"{path}: uses needs a count from 1 to {MAX_WORKLOADS:,} a workload")
    return list(uses)
