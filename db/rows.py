"""Turns the tables' rows into values."""

import dataclasses
from typing import Any

from tuner.core.schedule import Record
from tuner.core.space import Config
from tuner.core.trial import Phase, Status, Trial
from tuner.db.database import aware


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
