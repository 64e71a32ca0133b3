"""The log: every trial, and the best config for each workload and target."""

import dataclasses
from collections.abc import Sequence
from datetime import UTC
from functools import cache
from typing import Any, Self

from sqlalchemy import Connection, case, delete, func, select

from tuner.core.device import Device
from tuner.core.schedule import Record, key_for, key_of
from tuner.core.space import Config
from tuner.core.store import Answer
from tuner.core.target import ResolvedTarget
from tuner.core.trial import Phase, Status, Trial
from tuner.core.workload import Workload
from tuner.db.database import Address, Database, aware, insert
from tuner.db.jobs import JobTable, affordable
from tuner.db.misses import MissTable
from tuner.db.models import devices, schedules, trials
from tuner.db.nearest import Neighbours
from tuner.db.runner_lease import RunnerLease


class Log:
    """`db` is a SQLite path or a SQLAlchemy URL; by default `TUNER_DB`, else the user's own log.

    The methods without a docstring are those of `Store`.
    """

    def __init__(self, db: Address = None) -> None:
        self._database = Database(db)
        self._neighbours: dict[str, Neighbours] = {}
        self.jobs = JobTable(self._database)
        self.misses = MissTable(self._database)
        self.lease = RunnerLease(self._database)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._database.close()

    @property
    def location(self) -> str:
        return self._database.location

    def create(self) -> None:
        """Make the log now, if it is not there. Otherwise the first write does."""
        with self._database.writing():
            pass

    def add_device(self, device: Device) -> None:
        with self._database.writing() as connection:
            row = {"name": device.name, "record": device.to_dict()}
            connection.execute(
                insert(connection.dialect.name, devices).values(row).on_conflict_do_nothing()
            )

    def devices(self) -> list[Device]:
        rows = self._database.read(select(devices).order_by(devices.c.name))
        return [Device.from_dict(row.record) for row in rows]

    def add_trial(self, trial: Trial) -> None:
        self.add_trials([trial])

    def add_trials(self, batch: Sequence[Trial], within_budgets: bool = False) -> list[Trial]:
        """Commit trials together, and return those that were new.

        With `within_budgets`, leave out any that its job has ended without, or has no room for.
        """
        with self._database.writing() as connection:
            new = _store(connection, affordable(connection, batch) if within_budgets else batch)
            verified = [trial for trial in new if trial.latency is not None]
            # Slowest first, so that each key's and template's best is the one left.
            leaders = {
                (key_of(trial), trial.config["template"], trial.template_version): trial
                for trial in sorted(verified, key=lambda trial: -(trial.latency or 0.0))
            }
            for _, trial in sorted(leaders.items()):  # one order for all writers: no deadlock
                _crown(connection, trial)
        return new

    def settle(self, finals: Sequence[Trial], default: Trial) -> None:
        with self._database.writing() as connection:
            if not _store(connection, finals):
                return
            verified = [trial for trial in finals if trial.latency is not None]
            if verified:
                winner = min(verified, key=lambda trial: trial.latency or 0.0)
                _crown(connection, winner, settled=True, default_latency=default.latency)
                return
            # With no winner, the best stands unless it has just shown itself to be unsafe.
            own = schedules.c.key == key_of(default)
            unsafe = [t.config for t in finals if t.status in (Status.WRONG_RESULT, Status.CRASH)]
            if connection.scalar(select(schedules.c.config).where(own)) in unsafe:
                connection.execute(delete(schedules).where(own))

    def trials(self, key: str) -> list[Trial]:
        query = select(trials).where(trials.c.key == key).order_by(trials.c.number)
        return [_trial(row) for row in self._database.read(query)]

    def latest_trials(self, limit: int, failed: bool = False) -> list[Trial]:
        return [trial for _, trial in reversed(self.trial_page(limit, newest=True, failed=failed))]

    def trial_page(
        self,
        limit: int,
        cursor: int | None = None,
        newest: bool = False,
        failed: bool = False,
        **equal: str | None,
    ) -> list[tuple[int, Trial]]:
        """Trials from the oldest, or the newest, each with the `cursor` for those past it.

        `equal` gives columns' values, such as `job`.
        """
        number = trials.c.number
        query = select(trials).order_by(number.desc() if newest else number).limit(limit)
        query = query.filter_by(
            **{name: value for name, value in equal.items() if value is not None}
        )
        if cursor is not None:
            query = query.where(number < cursor if newest else number > cursor)
        if failed:
            query = query.where(trials.c.status != Status.OK.value)
        return [(row.number, _trial(row)) for row in self._database.read(query)]

    def find(self, workloads: Sequence[Workload], target: ResolvedTarget) -> list[Answer]:
        keys = [key_for(workload, target) for workload in workloads]
        rows = self._database.read(select(schedules).where(schedules.c.key.in_(keys)))
        found = {row.key: Answer(_record(row)) for row in rows}
        missed = {
            key: workload for key, workload in zip(keys, workloads, strict=True) if key not in found
        }
        neighbours = {op: self._neighbours_of(op) for op in {w.op for w in missed.values()}}
        for key, workload in missed.items():
            if index := neighbours[workload.op]:
                found[key] = Answer(None, index.explain_miss(workload, target))
            else:
                found[key] = Answer(None, f"the log has no schedule for any {workload.op}")
        return [found[key] for key in keys]

    def records(
        self, op: str | None = None, limit: int | None = None, offset: int = 0
    ) -> list[Record]:
        query = (
            select(schedules).order_by(schedules.c.op, schedules.c.key).limit(limit).offset(offset)
        )
        rows = self._database.read(query if op is None else query.where(schedules.c.op == op))
        return [_record(row) for row in rows]

    def _neighbours_of(self, op: str) -> Neighbours:
        """Indexed anew whenever the op's number of records changes."""
        counted = self._database.read(select(func.count()).where(schedules.c.op == op))
        if op not in self._neighbours or len(self._neighbours[op]) != (
            counted[0][0] if counted else 0
        ):
            self._neighbours[op] = Neighbours(self.records(op))
        return self._neighbours[op]


@cache
def _insert_trial(dialect: str) -> Any:
    return insert(dialect, trials).on_conflict_do_nothing().returning(trials.c.id)


@cache
def _upsert_best(dialect: str, only_if_better: bool) -> Any:
    statement = insert(dialect, schedules)
    old, new = schedules.c, statement.excluded
    # Between two versions of one template the newer wins, whatever their times.
    is_other_version = (old.template == new.template) & (
        old.template_version != new.template_version
    )
    is_better = case(
        (is_other_version, old.template_version < new.template_version),
        else_=old.latency > new.latency,
    )
    return statement.on_conflict_do_update(
        index_elements=["key"], set_=new, where=is_better if only_if_better else None
    )


def _store(connection: Connection, batch: Sequence[Trial]) -> list[Trial]:
    """Returns those that were new."""
    distinct = {trial.id: trial for trial in batch}.values()
    rows = [
        t.to_dict() | {"key": key_of(t), "created": t.created.astimezone(UTC)} for t in distinct
    ]
    new = set(connection.scalars(_insert_trial(connection.dialect.name), rows) if rows else ())
    return [trial for trial in distinct if trial.id in new]


def _crown(
    connection: Connection,
    trial: Trial,
    settled: bool = False,
    default_latency: float | None = None,
) -> None:
    """Make a trial its key's best: outright if a final round has `settled` it, else if better."""
    row = {
        "key": key_of(trial),
        "op": trial.workload["op"],
        "workload": trial.workload,
        "device": trial.device,
        "threads": trial.threads,
        "config": trial.config,
        "latency": trial.latency,
        "default_latency": default_latency,
        "trial": trial.id,
        "template": trial.config["template"],
        "template_version": trial.template_version,
        "settled": settled,
    }
    connection.execute(_upsert_best(connection.dialect.name, not settled), row)


def _columns(row: Any, kind: Any) -> dict[str, Any]:
    columns = {field.name: getattr(row, field.name) for field in dataclasses.fields(kind)}
    return columns | {"config": Config(row.config)}


def _record(row: Any) -> Record:
    return Record(**_columns(row, Record))


def _trial(row: Any) -> Trial:
    typed: dict[str, Any] = {
        "status": Status(row.status),
        "phase": Phase(row.phase),
        "samples": tuple(row.samples),
        "created": aware(row.created),
    }
    return Trial(**(_columns(row, Trial) | typed))
