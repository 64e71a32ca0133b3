"""Searches, filters and sorts the log's schedules and jobs, for people who browse them."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from sqlalchemy import ColumnElement, Select, Table, Text, case, cast, func, or_, select

from tuner.core.job import Job, JobState
from tuner.db.engine import SqlEngine, aware
from tuner.db.jobs import read_job
from tuner.db.models import jobs, labels, schedules, trials
from tuner.db.rows import read_record, sound_rows
from tuner.ops.registry import ops_with_default
from tuner.schedule import Record

ScheduleOrder = Literal["op", "newest", "oldest", "gain", "slowest", "fastest"]
JobOrder = Literal["newest", "oldest", "name", "priority"]

_GAIN = func.coalesce(schedules.c.default_latency / func.nullif(schedules.c.latency, 0), 0)
_SCHEDULE_ORDERS: dict[ScheduleOrder, Any] = {
    "op": schedules.c.op,
    "newest": trials.c.created.desc(),
    "oldest": trials.c.created,
    "gain": _GAIN.desc(),
    "slowest": schedules.c.latency.desc(),
    "fastest": schedules.c.latency,
}
_JOB_ORDERS: dict[JobOrder, Sequence[Any]] = {
    "newest": [],
    "oldest": [jobs.c.number],
    "name": [jobs.c.name == "", func.lower(jobs.c.name)],
    "priority": [jobs.c.priority.desc()],
}
_URGENCY = case({JobState.RUNNING.value: 0, JobState.QUEUED.value: 1}, value=jobs.c.state, else_=2)
_MOST_JOBS = 20  # listed for one schedule
_SHORTEST_ID = 8  # characters of a key or an id: fewer would match numbers by chance


@dataclass(frozen=True)
class Terms:
    """What a search asks for: each of the `words` anywhere, and each field with its value."""

    words: Sequence[str] = ()
    fields: Sequence[tuple[str, Any]] = ()


@dataclass(frozen=True)
class Listing:
    """A schedule, with what its own row does not say."""

    record: Record
    names: list[str]
    created: datetime | None
    job: str | None  # None if the winner was measured outside the service


class Browser:
    """`equal`, in its methods, gives the values that columns must have; None allows any."""

    def __init__(self, engine: SqlEngine) -> None:
        self._engine = engine

    def schedules(
        self, terms: Terms, order: ScheduleOrder, limit: int, offset: int, **equal: Any
    ) -> tuple[list[Listing], int]:
        """Return a page of the schedules that match, and how many do."""
        wanted = [*_matching(schedules, terms, equal)]
        page = (
            select(schedules.c.key)
            .outerjoin(trials, trials.c.id == schedules.c.trial)
            .where(*wanted)
            .order_by(_SCHEDULE_ORDERS[order], schedules.c.key)
        )
        keys = [row.key for row in self._engine.read(page.limit(limit).offset(offset))]
        counted = self._engine.read(select(func.count()).select_from(schedules).where(*wanted))
        return self.listings(keys), counted[0][0] if counted else 0

    def listings(self, keys: Sequence[str]) -> list[Listing]:
        """Return the schedules under some keys, in their order."""
        query = (
            select(schedules, trials.c.created, jobs.c.id.label("job"))
            .outerjoin(trials, trials.c.id == schedules.c.trial)
            .outerjoin(jobs, jobs.c.id == trials.c.job)
            .where(schedules.c.key.in_(keys))
        )
        named = select(labels.c.key, labels.c.name).where(
            labels.c.key.in_(keys), labels.c.name != ""
        )
        names = defaultdict(list)
        for key, name in self._engine.read(named.distinct().order_by(labels.c.name)):
            names[key].append(name)
        found = {
            row.key: Listing(record, names[row.key], row.created and aware(row.created), row.job)
            for row, record in sound_rows(self._engine.read(query), read_record, "the schedule")
        }
        return [found[key] for key in keys if key in found]

    def jobs_with(self, key: str) -> list[dict[str, Any]]:
        """Return the id, name and date of the latest jobs that have the workload under a key."""
        query = select(jobs.c.id, jobs.c.name, jobs.c.created).order_by(jobs.c.number.desc())
        query = query.where(jobs.c.id.in_(select(labels.c.job).where(labels.c.key == key)))
        return [
            {"id": row.id, "name": row.name, "created": row.created and aware(row.created)}
            for row in self._engine.read(query.limit(_MOST_JOBS))
        ]

    def tuned_ops(self) -> list[str]:
        query = select(schedules.c.op).distinct().order_by(schedules.c.op)
        return [row.op for row in self._engine.read(query)]

    def jobs(
        self,
        terms: Terms,
        order: JobOrder,
        running_first: bool,
        limit: int,
        cursor: int | None,
        **equal: Any,
    ) -> list[tuple[int, Job]]:
        """Return a page of the jobs that match, each with the `cursor` for those past it."""
        ordering = [*([_URGENCY] if running_first else []), *_JOB_ORDERS[order]]
        query = select(jobs).where(*_matching(jobs, terms, equal)).limit(limit)
        query = query.order_by(*ordering, jobs.c.number.desc())
        if ordering:
            rows = self._engine.read(query.offset(cursor or 0))
            return list(enumerate(map(read_job, rows), start=(cursor or 0) + 1))
        # By their numbers, so that a job which arrives meanwhile does not shift the pages.
        query = query if cursor is None else query.where(jobs.c.number < cursor)
        return [(row.number, read_job(row)) for row in self._engine.read(query)]


def _matching(table: Table, terms: Terms, equal: dict[str, Any]) -> Iterator[ColumnElement[bool]]:
    """Both databases keep JSON as the text that `json.dumps` wrote, which is searched here."""
    if table is jobs:
        text, identity, labelled = cast(jobs.c.workloads, Text), jobs.c.id, labels.c.job
    else:
        text, identity, labelled = cast(schedules.c.workload, Text), schedules.c.key, labels.c.key
    yield from (table.c[column] == value for column, value in equal.items() if value is not None)
    for word in terms.words:
        named: Select[Any] = select(labelled).where(
            labels.c.folded.contains(word.casefold(), autoescape=True)
        )
        yield or_(
            text.icontains(word, autoescape=True),
            table.c.device.icontains(word, autoescape=True),
            identity.in_(named),
            *([identity.startswith(word, autoescape=True)] if len(word) >= _SHORTEST_ID else []),
        )
    for field, value in terms.fields:
        if field == "threads":
            yield cast(table.c.threads, Text) == str(value)
            continue
        # `kernel=3` is stored as [3, 3], and `padding=1` as [1, 1, 1, 1].
        spellings = [json.dumps(v) for v in (value, *([value] * count for count in range(1, 5)))]
        pairs = (f'"{field}": {spelling}{end}' for spelling in spellings for end in ",}")
        matches: list[ColumnElement[bool]] = [text.icontains(p, autoescape=True) for p in pairs]
        if table is schedules:  # a field at its default is not stored
            is_absent = ~text.contains(f'"{field}": ', autoescape=True)
            matches.append(is_absent & schedules.c.op.in_(ops_with_default(field, value)))
        yield or_(*matches)
