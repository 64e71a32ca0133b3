"""Turns values into the tables' rows, and back. A damaged row costs that row alone."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import cache
from typing import Any, TypeVar

from sqlalchemy import Connection, select, update

from tuner.core.device import INSTRUCTION_SETS, Device
from tuner.core.errors import TunerWarning
from tuner.core.space import Config
from tuner.core.trial import Phase, Status, Trial
from tuner.db.engine import aware, insert
from tuner.db.models import devices, trials
from tuner.schedule import Record, key_of, schedule_key

Item = TypeVar("Item")

_LONGEST_SECONDS = 1e9


class DamagedRowError(ValueError):
    """A cell holds what tuner never writes. The message names its column."""


def store_device(connection: Connection, device: Device) -> None:
    """A device's first record stands, unless it has been damaged. It can gain features once."""
    row, own = {"name": device.name, "record": device.to_dict()}, devices.c.name == device.name
    connection.execute(insert(connection.dialect.name, devices).on_conflict_do_nothing(), row)
    try:
        stored = read_device(connection.execute(select(devices).where(own)).one())
    except DamagedRowError:
        connection.execute(update(devices).where(own).values(row))
        return
    if device.completes(stored):
        record = dataclasses.replace(stored, features=device.features).to_dict()
        connection.execute(update(devices).where(own).values(record=record))


def store_trials(connection: Connection, batch: Sequence[Trial]) -> list[Trial]:
    """Returns those that were new."""
    distinct = {trial.id: trial for trial in batch}.values()
    rows = [
        t.to_dict() | {"key": key_of(t), "created": t.created.astimezone(UTC)} for t in distinct
    ]
    new = set(connection.scalars(_insert_trial(connection.dialect.name), rows) if rows else ())
    return [trial for trial in distinct if trial.id in new]


def read_device(row: Any) -> Device:
    try:
        device = Device.from_dict(row.record)
        is_known = device.gpu is not None or device.isa in INSTRUCTION_SETS
        is_known &= all(isinstance(feature, str) for feature in device.features)
        is_sound = is_known and bool(device.name) and min(device.l1, device.l2, device.l3) >= 0
    except (AttributeError, TypeError, ValueError):
        is_sound = False
    if not is_sound:
        raise DamagedRowError("record")
    return device


def read_record(row: Any) -> Record:
    check_identity(row)
    columns = checked_columns(row, Record)
    columns["config"] = Config(row.config)
    return Record(**columns)


def read_trial(row: Any) -> Trial:
    columns = checked_columns(row, Trial)
    if row.status == Status.OK and not row.samples:
        raise DamagedRowError("samples")
    typed: dict[str, Any] = {
        "config": Config(row.config),
        "status": Status(row.status),
        "phase": Phase(row.phase),
        "samples": tuple(row.samples),
        "created": aware(row.created),
    }
    return Trial(**(columns | typed))


def check_identity(row: Any) -> None:
    """A row's key is a hash of these three columns, so it shows any change to them."""
    try:
        is_sound = schedule_key(row.workload, row.device, row.threads) == row.key
    except TypeError:
        is_sound = False
    if not is_sound:
        raise DamagedRowError("workload, device or threads")


def checked_columns(row: Any, kind: Any) -> dict[str, Any]:
    """The cells that a dataclass has fields for."""
    columns = {}
    for name, is_sound in _checks(kind):
        value = columns[name] = getattr(row, name)
        if not is_sound(value):
            raise DamagedRowError(name)
    return columns


def sound_rows(
    rows: Iterable[Any], read: Callable[[Any], Item], noun: str
) -> Iterator[tuple[Any, Item]]:
    """Each row with what it holds. A damaged one is passed over, with a warning."""
    for row in rows:
        try:
            item = read(row)
        except DamagedRowError as error:
            problem = f"passed over {noun} {row[0]} of the log, whose {error} is damaged"
            warnings.warn(problem, TunerWarning, stacklevel=2)
        else:
            yield row, item


def is_workload(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("op"), str)


def _is_time(value: Any) -> bool:
    return isinstance(value, int | float) and 0 < value <= _LONGEST_SECONDS


def _is_number(value: Any) -> bool:
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))


def _is_config(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("template"), str):
        return False
    return all(
        knob in (None, math.inf) or isinstance(knob, str) or _is_number(knob)
        for knob in value.values()
    )


def _is_list_of(value: Any, is_sound: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(is_sound, value))


def _is_result(value: Any) -> bool:
    kinds: dict[str, Any] = {"state": str, "trials": int, "seconds": int | float, "failures": dict}
    return isinstance(value, dict) and all(isinstance(value.get(n), kinds[n]) for n in kinds)


def _is_model(value: Any) -> bool:
    def is_call(call: Any) -> bool:
        has_shapes = isinstance(call, dict) and isinstance(call.get("shapes"), dict)
        return has_shapes and _is_list_of(call.get("uses"), _is_number)

    return isinstance(value, dict) and _is_list_of(value.get("calls"), is_call)


_BY_TYPE: dict[Any, Callable[[Any], bool]] = {
    str: lambda value: isinstance(value, str),
    int: lambda value: isinstance(value, int),
    int | None: lambda value: isinstance(value, int | None),
    float: _is_time,
    float | None: lambda value: value is None or _is_time(value),
    datetime: lambda value: isinstance(value, datetime) and 1970 <= value.year <= 3000,
    Status: lambda value: value in set(Status),
    Phase: lambda value: value in set(Phase),
    Config: _is_config,
}
_BY_NAME: dict[str, Callable[[Any], bool]] = {
    "cold_cache": lambda value: value in (False, True, "weights"),
    "model": lambda value: value is None or _is_model(value),
    "report": lambda value: isinstance(value, dict) and all(map(_is_number, value.values())),
    "results": lambda value: _is_list_of(value, _is_result),
    "samples": lambda value: _is_list_of(value, _is_time),
    "template_version": lambda value: isinstance(value, int) and value >= 0,
    "threads": lambda value: isinstance(value, int) and value >= 1,
    "workload": is_workload,
    "workloads": lambda value: _is_list_of(value, is_workload),
}


@cache
def _checks(kind: Any) -> list[tuple[str, Callable[[Any], bool]]]:
    return [
        (field.name, _BY_NAME.get(field.name) or _BY_TYPE.get(field.type, lambda value: True))
        for field in dataclasses.fields(kind)
    ]


@cache
def _insert_trial(dialect: str) -> Any:
    return insert(dialect, trials).on_conflict_do_nothing().returning(trials.c.id)
