"""The log: every trial, and the best config for each workload and target."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

from sqlalchemy import func, select, update

from tuner.core.device import Device
from tuner.core.errors import InputError
from tuner.core.target import ResolvedTarget
from tuner.core.trial import Status, Trial
from tuner.db import winners
from tuner.db.address import Address
from tuner.db.browse import Browser
from tuner.db.engine import SqlEngine
from tuner.db.jobs import JobTable, affordable
from tuner.db.merge import Arrival, Merged, merge
from tuner.db.misses import MissTable
from tuner.db.models import devices, schedules, trials
from tuner.db.nearest import Neighbours, explain_miss
from tuner.db.prune import prune
from tuner.db.rows import (
    DamagedRowError,
    read_device,
    read_record,
    read_trial,
    sound_rows,
    store_device,
    store_trials,
)
from tuner.db.runner_lease import RunnerLease
from tuner.log_protocol import Answer
from tuner.ops.user_kernel import PREFIX
from tuner.ops.workload import Workload
from tuner.schedule import Record, key_for

_NEIGHBOURS = 4  # records that come with a miss
_KERNEL_NEIGHBOURS = 64  # for a user's kernel, whose configs are taken whole and may not be valid
_PAGE = 1000
_MOST_PARAMETERS = 10_000  # in a query; SQLite takes 32,766


class Log:
    """`db` is a SQLite path or a SQLAlchemy URL; by default `TUNER_DB`, else the user's own log.

    The methods without a docstring are those of `LogProtocol`.
    """

    def __init__(self, db: Address = None) -> None:
        self._engine = SqlEngine(db)
        self._neighbours: dict[str, Neighbours] = {}
        self.jobs = JobTable(self._engine)
        self.misses = MissTable(self._engine)
        self.browser = Browser(self._engine)
        self.lease = RunnerLease(self._engine)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._engine.close()

    @property
    def location(self) -> str:
        return self._engine.location

    def create(self) -> None:
        """Make the log now, if it is not there. Otherwise the first write does."""
        with self._engine.writing():
            pass

    def add_device(self, device: Device) -> None:
        with self._engine.writing() as connection:
            store_device(connection, device)

    def devices(self) -> list[Device]:
        rows = self._engine.read(select(devices).order_by(devices.c.name))
        return [device for _, device in sound_rows(rows, read_device, "the device")]

    def add_trial(self, trial: Trial) -> None:
        self.add_trials([trial])

    def add_trials(self, batch: Sequence[Trial], within_budgets: bool = False) -> list[Trial]:
        """Commit trials together, and return those that were new.

        With `within_budgets`, leave out any that its job has ended without, or has no room for.
        """
        with self._engine.writing() as connection:
            new = store_trials(
                connection, affordable(connection, batch) if within_budgets else batch
            )
            winners.challenge(connection, new)
        return new

    def settle(self, finals: Sequence[Trial], default: Trial) -> None:
        with self._engine.writing() as connection:
            if store_trials(connection, finals):
                winners.settle(connection, finals, default)

    def invalidate(self, job: str | None = None, worker: str | None = None) -> int:
        if not job and not worker:
            raise InputError("name the job or the worker whose trials are not to be trusted")
        chosen = [~trials.c.invalidated, *([trials.c.job == job] if job else [])]
        if worker:
            on_host = trials.c.worker.startswith(f"{worker}:", autoescape=True)
            chosen.append((trials.c.worker == worker) | on_host)
        if not self._engine.exists():
            return 0
        with self._engine.writing() as connection:
            count = connection.execute(
                update(trials).where(*chosen).values(invalidated=True)
            ).rowcount
            winners.replace_invalidated(connection)
        self._neighbours.clear()
        return count

    def invalidated(self, ids: Sequence[str]) -> set[str]:
        """Return those of some trials that have been invalidated."""
        query = select(trials.c.id).where(trials.c.id.in_(ids), trials.c.invalidated)
        return {row.id for row in self._engine.read(query)}

    def merge(self, arrivals: Iterable[Arrival]) -> Merged:
        """Take in another log's trials, and those of its schedules that supersede this one's."""
        self._neighbours.clear()
        return merge(self._engine, arrivals)

    def prune(self, keep: int = 50, older_than: float | None = None, dry_run: bool = False) -> int:
        """Delete trials, and return how many; `dry_run` only counts them.

        These stay: every schedule's, the `keep` fastest of each workload and target, those of
        unfinished jobs, those that speak against a winner, and any younger than `older_than`
        seconds.
        """
        return prune(self._engine, keep, older_than, dry_run)

    def all_trials(self) -> Iterator[Trial]:
        cursor = None
        while page := self.trial_page(_PAGE, cursor):
            yield from (trial for _, trial in page)
            cursor = page[-1][0]

    def trials(self, key: str) -> list[Trial]:
        query = select(trials).where(trials.c.key == key).order_by(trials.c.number)
        return [trial for _, trial in sound_rows(self._engine.read(query), read_trial, "trial")]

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
        if failed:
            query = query.where(trials.c.status != Status.OK.value)
        page: list[tuple[int, Trial]] = []
        while len(page) < limit:  # again only to make up for damaged rows
            past = [] if cursor is None else [number < cursor if newest else number > cursor]
            rows = self._engine.read(query.where(*past))
            page += [(row.number, trial) for row, trial in sound_rows(rows, read_trial, "trial")]
            if len(rows) < limit:
                break
            cursor = rows[-1].number
        return page[:limit]

    def find(self, workloads: Sequence[Workload], target: ResolvedTarget) -> list[Answer]:
        keys = [key_for(workload, target) for workload in workloads]
        records, damage = self._read_records(keys)
        found = {key: Answer(record) for key, record in records.items()}
        missed = {k: w for k, w in zip(keys, workloads, strict=True) if k not in found}
        found |= self._explain(missed, target)
        for key, column in damage.items():
            problem = f"the {column} of its schedule in the log is damaged; tune it again"
            found[key] = replace(found[key], miss=problem, warning=problem)
        return [found[key] for key in keys]

    def records(
        self, op: str | None = None, limit: int | None = None, offset: int = 0
    ) -> list[Record]:
        query = (
            select(schedules).order_by(schedules.c.op, schedules.c.key).limit(limit).offset(offset)
        )
        rows = self._engine.read(query if op is None else query.where(schedules.c.op == op))
        return [record for _, record in sound_rows(rows, read_record, "the schedule")]

    def count_records(self, op: str | None = None) -> int:
        """How many rows `records` would read, damaged ones too."""
        query = select(func.count()).select_from(schedules)
        counted = self._engine.read(query if op is None else query.where(schedules.c.op == op))
        return int(counted[0][0]) if counted else 0

    def add_misses(self, workloads: Sequence[Workload], target: ResolvedTarget) -> None:
        self.misses.add(workloads, target)

    def missed(self, device: str) -> list[tuple[dict[str, Any], int]]:
        return [(miss["workload"], miss["threads"]) for miss in self.misses.untuned(None, device)]

    def _read_records(self, keys: Iterable[str]) -> tuple[dict[str, Record], dict[str, str]]:
        """By their keys: the sound records, and the damaged column of each of the others."""
        records, damage, listed = {}, {}, list(keys)
        for start in range(0, len(listed), _MOST_PARAMETERS):
            wanted = schedules.c.key.in_(listed[start : start + _MOST_PARAMETERS])
            for row in self._engine.read(select(schedules).where(wanted)):
                try:
                    records[row.key] = read_record(row)
                except DamagedRowError as error:
                    damage[row.key] = str(error)
        return records, damage

    def _explain(self, missed: dict[str, Workload], target: ResolvedTarget) -> dict[str, Answer]:
        indexes = {op: self._neighbours_of(op) for op in {w.op for w in missed.values()}}
        near = {
            key: indexes[w.op].nearest(w, target, _neighbours(w)) if indexes[w.op] else []
            for key, w in missed.items()
        }
        records, _ = self._read_records({key for keys in near.values() for key in keys})
        answers = {}
        for key, workload in missed.items():
            if nearest := tuple(records[other] for other in near[key] if other in records):
                answers[key] = Answer(None, explain_miss(workload, target, nearest[0]), nearest)
            else:
                answers[key] = Answer(None, f"the log has no schedule for any {workload.op}")
        return answers

    def _neighbours_of(self, op: str) -> Neighbours:
        """Indexed anew whenever the op's number of records changes."""
        own, index = schedules.c.op == op, self._neighbours.get(op)
        if index is None or index.rows != self.count_records(op):
            columns = (schedules.c[name] for name in ("key", "workload", "device", "threads"))
            query = select(*columns).where(own)
            if op.startswith(PREFIX):  # of the records of a kernel's edits, the latest is nearest
                query = query.join(trials, trials.c.id == schedules.c.trial)
                query = query.order_by(trials.c.created.desc())
            rows = self._engine.read(query.order_by(schedules.c.key))
            known = {device.name: device for device in self.devices()}
            index = self._neighbours[op] = Neighbours(rows, known, index)
        return index


def _neighbours(workload: Workload) -> int:
    return _KERNEL_NEIGHBOURS if workload.is_users_kernel else _NEIGHBOURS
