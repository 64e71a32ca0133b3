"""The service's jobs, kept in the log so that they outlive it."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Text, cast, func, select, update

from tuner.core.job import Job, JobState
from tuner.core.trial import Phase, Trial
from tuner.db.engine import SqlEngine, aware, insert, take_turns
from tuner.db.models import jobs, labels, trials
from tuner.db.rows import DamagedRowError, checked_columns
from tuner.schedule import key_of

UNFINISHED = jobs.c.state.in_([JobState.QUEUED.value, JobState.RUNNING.value])


_QUEUE_LOCK = 0x7175657565  # "queue"


class QueueFullError(Exception):
    """As many jobs are queued as may be."""


class JobTable:
    def __init__(self, engine: SqlEngine) -> None:
        self._engine = engine

    def add(
        self,
        job: Job,
        idempotency_key: str | None = None,
        most_queued: int | None = None,
        names: Iterable[tuple[str, str]] = (),
    ) -> Job:
        """Store a job and return it, or else the earlier one that has the same idempotency key.

        `names` are pairs of a schedule's key and what this job calls its workload.
        """
        named = [
            {"key": key, "name": name, "job": job.id, "folded": name.casefold()}
            for key, name in set(names)
        ]
        row = dataclasses.asdict(job) | {"idempotency_key": idempotency_key}
        with self._engine.writing() as connection:
            take_turns(connection, _QUEUE_LOCK)  # or many could see the same last free place
            same = select(jobs).where(jobs.c.idempotency_key == idempotency_key)
            if idempotency_key and (earlier := connection.execute(same).first()):
                return read_job(earlier)
            queued = select(func.count()).where(jobs.c.state == JobState.QUEUED.value)
            if most_queued is not None and connection.execute(queued).scalar_one() >= most_queued:
                raise QueueFullError
            connection.execute(insert(connection.dialect.name, jobs).on_conflict_do_nothing(), row)
            if named:
                connection.execute(labels.insert(), named)
        return job

    def get(self, job: str) -> Job | None:
        return next(iter(self._select(jobs.c.id == job)), None)

    def changed(self, seen: Mapping[str, int | None]) -> list[tuple[Job, int]]:
        """Those of some jobs that differ from when they were `seen`, each with its new mark.

        Their results are compared as text, so a job that has not changed costs little.
        """
        changing = (jobs.c.id, jobs.c.state, jobs.c.message, cast(jobs.c.results, Text))
        rows = self._engine.read(select(*changing).where(jobs.c.id.in_(seen)))
        marks = {row.id: mark for row in rows if (mark := hash(tuple(row))) != seen[row.id]}
        found = self._select(jobs.c.id.in_(marks)) if marks else []
        return [(job, marks[job.id]) for job in found]

    def queue(self) -> list[Any]:
        """A few columns of each unfinished job, the most urgent first."""
        columns = (jobs.c.id, jobs.c.device, jobs.c.priority, jobs.c.state, jobs.c.message)
        query = select(*columns).where(UNFINISHED).order_by(jobs.c.priority.desc(), jobs.c.number)
        return self._engine.read(query)

    def counts(self) -> dict[JobState, int]:
        found = dict(self._engine.read(select(jobs.c.state, func.count()).group_by(jobs.c.state)))
        return {state: found.get(state.value, 0) for state in JobState}

    def update(self, job: str, **changes: Any) -> bool:
        """Change a job unless it has ended, so that a cancellation always stands."""
        with self._engine.writing() as connection:
            statement = update(jobs).where(jobs.c.id == job, UNFINISHED).values(changes)
            return bool(connection.execute(statement).rowcount)

    def save_results(self, job: str, results: list[dict[str, Any]]) -> None:
        with self._engine.writing() as connection:
            connection.execute(update(jobs).where(jobs.c.id == job).values(results=results))

    def _select(self, condition: Any) -> list[Job]:
        return [read_job(row) for row in self._engine.read(select(jobs).where(condition))]


def affordable(connection: Connection, batch: Sequence[Trial]) -> list[Trial]:
    """The new trials whose jobs have not ended, as far as their budgets reach."""
    ids = select(trials.c.id).where(trials.c.id.in_([trial.id for trial in batch]))
    seen, room, chosen = set(connection.scalars(ids)), dict[tuple[str, str], float](), []
    for trial in batch:
        share = trial.job, key_of(trial)
        if share not in room:
            room[share] = _room(connection, *share)
        if trial.id not in seen and room[share] > 0:
            if trial.phase != Phase.DUPLICATE:
                room[share] -= 1
            seen.add(trial.id)
            chosen.append(trial)
    return chosen


def _room(connection: Connection, job: str, key: str) -> float:
    """None is left after the final round, which a straggler must not overturn."""
    own = select(trials.c.phase, func.count()).where(trials.c.key == key, trials.c.job == job)
    spent = {phase: count for phase, count in connection.execute(own.group_by(trials.c.phase))}  # noqa: C416
    row = connection.execute(select(jobs.c.trials).where(jobs.c.id == job, UNFINISHED)).first()
    if row is None or Phase.FINAL.value in spent:
        return 0
    spent.pop(Phase.DUPLICATE.value, None)
    return math.inf if row.trials is None else row.trials - sum(spent.values())


def read_job(row: Any) -> Job:
    """Return a row's job. One whose row is damaged has failed."""
    try:
        columns = checked_columns(row, Job)
        if row.state not in set(JobState):
            raise DamagedRowError("state")
    except DamagedRowError as error:
        known: dict[str, Any] = {"id": row.id, "device": row.device, "threads": 1, "workloads": []}
        return Job(**known, state=JobState.FAILED, message=f"its {error} in the log is damaged")
    columns.update(state=JobState(row.state), created=aware(row.created))
    return Job(**columns)
