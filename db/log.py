"""The log: every trial, and the best config for each workload and target."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC
from typing import Any, Self

from sqlalchemy import Connection, Table, case, delete, func, select
from sqlalchemy.dialects import postgresql, sqlite

from tuner.core.device import Device
from tuner.core.schedule import Record, schedule_key
from tuner.core.space import Config
from tuner.core.store import Store
from tuner.core.trial import Phase, Status, Trial
from tuner.db.database import Address, Database
from tuner.db.models import devices, schedules, trials


class Log:
    """`db` is a SQLite path or a SQLAlchemy URL; by default `TUNER_DB`, else the user's own log.

    The methods without a docstring are those of `Store`.
    """

    def __init__(self, db: Address = None) -> None:
        self._database = Database(db)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._database.close()

    @property
    def location(self) -> str:
        return self._database.location

    def add_device(self, device: Device) -> None:
        with self._database.writing() as connection:
            row = {"name": device.name, "record": device.to_dict()}
            connection.execute(_insert(connection, devices).values(row).on_conflict_do_nothing())

    def devices(self) -> list[Device]:
        rows = self._database.read(select(devices).order_by(devices.c.name))
        return [Device.from_dict(row.record) for row in rows]

    def add_trial(self, trial: Trial) -> None:
        with self._database.writing() as connection:
            if _store(connection, trial) and trial.latency is not None:
                # Between two versions of one template the newer wins, whatever their times.
                is_other_version = (schedules.c.template == trial.config["template"]) & (
                    schedules.c.template_version != trial.template_version
                )
                is_newer = schedules.c.template_version < trial.template_version
                is_faster = schedules.c.latency > trial.latency
                _crown(connection, trial, when=case((is_other_version, is_newer), else_=is_faster))

    def settle(self, finals: Sequence[Trial], default: Trial) -> None:
        with self._database.writing() as connection:
            is_new = [_store(connection, trial) for trial in finals]
            if not any(is_new):
                return
            verified = [trial for trial in finals if trial.latency is not None]
            if verified:
                winner = min(verified, key=lambda trial: trial.latency or 0.0)
                _crown(connection, winner, settled=True, default_latency=default.latency)
            else:
                connection.execute(delete(schedules).where(schedules.c.key == _key(default)))

    def trials(self, key: str) -> list[Trial]:
        query = select(trials).where(trials.c.key == key).order_by(trials.c.number)
        return [_trial(row) for row in self._database.read(query)]

    def latest_trials(self, limit: int, failed: bool = False) -> list[Trial]:
        """The newest trials, oldest first; with `failed`, only those that failed."""
        query = select(trials).order_by(trials.c.number.desc()).limit(limit)
        if failed:
            query = query.where(trials.c.status != Status.OK.value)
        return [_trial(row) for row in reversed(self._database.read(query))]

    def trial_counts(self) -> dict[str, int]:
        """How many trials each key has."""
        return dict(self._database.read(select(trials.c.key, func.count()).group_by(trials.c.key)))

    def record(self, key: str) -> Record | None:
        rows = self._database.read(select(schedules).where(schedules.c.key == key))
        return _record(rows[0]) if rows else None

    def records(self, op: str | None = None) -> list[Record]:
        query = select(schedules).order_by(schedules.c.op, schedules.c.device, schedules.c.key)
        rows = self._database.read(query if op is None else query.where(schedules.c.op == op))
        return [_record(row) for row in rows]


LogLike = Address | Log


@contextmanager
def open_log(db: LogLike) -> Iterator[Store]:
    """A log that the caller has opened stays open."""
    if isinstance(db, Log):
        yield db
    else:
        with Log(db) as log:
            yield log


def _insert(connection: Connection, table: Table) -> Any:
    return (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(table)


def _key(trial: Trial) -> str:
    return schedule_key(trial.workload, trial.device, trial.threads)


def _store(connection: Connection, trial: Trial) -> bool:
    """Whether the trial was new."""
    row = trial.to_dict() | {"key": _key(trial), "created": trial.created.astimezone(UTC)}
    statement = _insert(connection, trials).on_conflict_do_nothing().returning(trials.c.number)
    return connection.execute(statement, row).first() is not None


def _crown(connection: Connection, trial: Trial, when: Any = None, **columns: Any) -> None:
    """Make a trial its key's best: in place of the present one only `when` that holds of it."""
    row = {
        "key": _key(trial),
        "op": trial.workload["op"],
        "workload": trial.workload,
        "device": trial.device,
        "threads": trial.threads,
        "config": trial.config,
        "latency": trial.latency,
        "default_latency": None,
        "trial": trial.id,
        "template": trial.config["template"],
        "template_version": trial.template_version,
        "settled": False,
    } | columns
    statement = _insert(connection, schedules).values(row)
    connection.execute(
        statement.on_conflict_do_update(index_elements=["key"], set_=row, where=when)
    )


def _columns(row: Any, kind: Any) -> dict[str, Any]:
    columns = {field.name: getattr(row, field.name) for field in dataclasses.fields(kind)}
    return columns | {"config": Config(row.config)}


def _record(row: Any) -> Record:
    return Record(**_columns(row, Record))


def _trial(row: Any) -> Trial:
    typed = {
        "status": Status(row.status),
        "phase": Phase(row.phase),
        "samples": tuple(row.samples),
        # SQLite keeps no time zone.
        "created": row.created if row.created.tzinfo else row.created.replace(tzinfo=UTC),
    }
    return Trial(**(_columns(row, Trial) | typed))
