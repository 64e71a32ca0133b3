"""Streams of jobs' changes.

One task polls the log for all streams, so an idle reader costs look-ups nothing.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from fastapi.concurrency import run_in_threadpool

from tuner.core.errors import LogError
from tuner.core.job import Job
from tuner.db.jobs import JobTable
from tuner.server.job_view import describe_job

_POLL_SECONDS = 0.25
_KEEP_ALIVE_SECONDS = 10


@dataclass
class _Watched:
    """A job's latest event, which all its readers share."""

    event: str = ""
    has_ended: bool = False
    mark: int | None = None  # from `JobTable.changed`
    readers: set[asyncio.Event] = field(default_factory=set)

    def publish(self, job: Job) -> None:
        self.event = f"data: {json.dumps(describe_job(job))}\n\n"
        self.has_ended = job.state.is_final
        self.wake()

    def wake(self) -> None:
        for reader in self.readers:
            reader.set()


class JobEvents:
    """Use it from the event loop alone. Streams end when the server `is_stopping`."""

    def __init__(self, jobs: JobTable, is_stopping: Callable[[], bool]) -> None:
        self._jobs, self._is_stopping = jobs, is_stopping
        self._watched: dict[str, _Watched] = {}
        self._polling: asyncio.Task[None] | None = None

    async def stream(self, job: Job) -> AsyncIterator[str]:
        """Server-sent events: the job now and whenever it changes, until it ends."""
        watched, woken, sent = self._watched.setdefault(job.id, _Watched()), asyncio.Event(), ""
        if not watched.event:
            watched.publish(job)
        watched.readers.add(woken)
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._poll())
        try:
            while not self._is_stopping():
                woken.clear()
                if watched.event != sent:
                    sent, has_ended = watched.event, watched.has_ended
                    yield sent
                    if has_ended:
                        return
                try:
                    await asyncio.wait_for(woken.wait(), _KEEP_ALIVE_SECONDS)
                except TimeoutError:
                    yield ": still here\n\n"
        finally:
            watched.readers.remove(woken)
            if not watched.readers:
                del self._watched[job.id]

    async def _poll(self) -> None:
        while self._watched and not self._is_stopping():
            asked = dict(self._watched)
            with suppress(LogError):
                marks = {job: watched.mark for job, watched in asked.items()}
                for job, mark in await run_in_threadpool(self._jobs.changed, marks):
                    asked[job.id].mark = mark
                    asked[job.id].publish(job)
            await asyncio.sleep(_POLL_SECONDS)
        for watched in self._watched.values():
            watched.wake()
