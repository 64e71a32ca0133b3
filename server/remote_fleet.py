"""Workers behind a broker: who is there, and what they send back."""

import json
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from pydantic import ValidationError

from tuner.client.wire import WorkerModel
from tuner.core.job import Job
from tuner.core.schedule import schedule_key
from tuner.core.trial import Phase
from tuner.db.log import Log
from tuner.measure import rpc
from tuner.measure.measurer import Measurer
from tuner.server.fleet import Fleet
from tuner.server.problems import field_name
from tuner.server.remote_measurer import RemoteMeasurer, Reply, check_reply
from tuner.templates.catalog import Catalog

_CENSUS_SECONDS = 1.0  # that replies are waited for
_GONE_SECONDS = 5.0
_PREFETCH = 64

logger = logging.getLogger("tuner.runner")


class RemoteFleet(Fleet):
    def __init__(self, log: Log, broker: str, ca_file: str | None) -> None:
        self._log = log
        self._app = rpc.celery_app(broker, ca_file)
        self._seen: dict[str, tuple[float, WorkerModel]] = {}
        self._devices: set[str] = set()
        self._measurers: dict[str, RemoteMeasurer] = {}

    def start(self) -> None:
        for work in (self._take_census, self._take_results):
            threading.Thread(target=_for_good, args=(work,), daemon=True).start()

    def members(self) -> list[WorkerModel]:
        since = time.monotonic() - _GONE_SECONDS
        return [worker for _, (seen, worker) in sorted(self._seen.items()) if seen > since]

    @contextmanager
    def measurer(self, job: Job, catalog: Catalog, stopping: threading.Event) -> Iterator[Measurer]:
        def share() -> int:
            """Equal backlogs in the device's one queue give its jobs equal turns."""
            sharing = sum(other.device == job.device for other in list(self._measurers.values()))
            return -(-self.fit_workers(job)[0] // sharing)

        measurer = self._measurers[job.id] = RemoteMeasurer(
            self._app, job, catalog, share, stopping
        )
        try:
            yield measurer
        finally:
            del self._measurers[job.id]
            measurer.withdraw()

    def _take_census(self) -> None:
        with self._app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            while True:
                control = self._app.control
                replies = control.broadcast(
                    rpc.DESCRIBE, reply=True, timeout=_CENSUS_SECONDS, connection=connection
                )
                seen = {w.name: self._seen[w.name] for w in self.members()}
                for description in (value for reply in replies for value in reply.values()):
                    with suppress(ValidationError):
                        worker = WorkerModel.model_validate(description)
                        if worker.device_name not in self._devices:
                            self._log.add_device(worker.device.to_device())
                            self._devices.add(worker.device_name)
                        seen[worker.name] = time.monotonic(), worker
                self._seen = seen

    def _take_results(self) -> None:
        """A result is acknowledged only once it is in the log; until then the broker keeps it."""
        with self._app.connection_for_read(heartbeat=10) as connection:
            connection.ensure_connection(max_retries=0)
            with connection.Consumer(rpc.RESULTS, on_message=self._take, prefetch_count=_PREFETCH):
                while True:
                    with suppress(TimeoutError):
                        connection.drain_events(timeout=1)
                    connection.heartbeat_check()

    def _take(self, message: Any) -> None:
        try:
            # Read as JSON whatever it claims to be, so that no other decoder ever runs.
            self._accept(Reply.model_validate(json.loads(message.body)))
        except ValidationError as error:
            first = error.errors()[0]
            logger.warning(
                "dropped a malformed result: %s: %s", field_name(first["loc"]), first["msg"]
            )
        except (ValueError, RecursionError) as error:
            logger.warning("dropped a malformed result: %s", error)
        message.ack()

    def _accept(self, reply: Reply) -> None:
        measurer = self._measurers.get(reply.job)
        job = measurer.request if measurer else self._log.jobs.get(reply.job)
        if job is None:
            raise ValueError(f"{reply.worker} names no job of this log")
        trials = check_reply(reply, job)
        for trial in (trial for trial in trials if trial.phase != Phase.FINAL):
            # Results of tasks from before a restart count too, but never past the budget.
            if self._log.jobs.has_room(
                job.id, schedule_key(trial.workload, job.device, job.threads)
            ):
                self._log.add_trial(trial)
            elif not self._log.trial_page(1, id=trial.id):
                return
        # Looked up again: a run that began meanwhile may have read the log without this trial.
        if measurer := self._measurers.get(reply.job):
            measurer.deliver(reply, trials)


def _for_good(work: Callable[[], None]) -> NoReturn:
    complaint = ""
    while True:
        try:
            work()
        except Exception as error:  # the broker's and the database's failures are of many kinds
            if complaint != str(error):
                logger.warning("lost touch with the workers, and trying again: %s", error)
            complaint = str(error)
        time.sleep(0.5)
