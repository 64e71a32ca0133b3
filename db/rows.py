"""Turns values into the tables' rows, and back."""

import dataclasses
from collections.abc import Sequence
from datetime import UTC
from functools import cache
from typing import Any

from sqlalchemy import Connection

from tuner.core.device import Device
from tuner.core.schedule import Record, key_of
from tuner.core.space import Config
from tuner.core.trial import Phase, Status, Trial
from tuner.db.database import aware, insert
from tuner.db.models import devices, trials


def store_device(connection: Connection, device: Device) -> None:
    row = {"name": device.name, "record": device.to_dict()}
    connection.execute(insert(connection.dialect.name, devices).on_conflict_do_nothing(), row)


def store_trials(connection: Connection, batch: Sequence[Trial]) -> list[Trial]:
    """Returns those that were new."""
    distinct = {trial.id: trial for trial in batch}.values()
    rows = [
        t.to_dict() | {"key": key_of(t), "created": t.created.astimezone(UTC)} for t in distinct
    ]
    new = set(connection.scalars(_insert_trial(connection.dialect.name), rows) if rows else ())
    return [trial for trial in distinct if trial.id in new]


def read_record(row: Any) -> Record:
    return Record(**_columns(row, Record))


def read_trial(row: Any) -> Trial:
    typed: dict[str, Any] = {
        "status": Status(row.status),
        "phase": Phase(row.phase),
        "samples": tuple(row.samples),
        "created": aware(row.created),
    }
    return Trial(**(_columns(row, Trial) | typed))


def _columns(row: Any, kind: Any) -> dict[str, Any]:
    columns = {field.name: getattr(row, field.name) for field in dataclasses.fields(kind)}
    return columns | {"config": Config(row.config)}


@cache
def _insert_trial(dialect: str) -> Any:
    return insert(dialect, trials).on_conflict_do_nothing().returning(trials.c.id)
