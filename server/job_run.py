"""One stretch of work on a job, until it ends or is told to stop."""

import logging
import math
import threading
import time
from contextlib import suppress

from kombu.exceptions import OperationalError

from tuner.client.wire import storable
from tuner.core.errors import LogError, TunerError
from tuner.core.job import Job, JobState
from tuner.core.target import ResolvedTarget
from tuner.core.workload import Workload
from tuner.db.log import Log
from tuner.search.budget import Budget
from tuner.search.loop import TuningLoop
from tuner.search.result import Result
from tuner.server.fleet import Fleet, StoppedError
from tuner.templates.catalog import Catalog

_SAVE_SECONDS = 0.25
_RETRY_SECONDS = 1.0

logger = logging.getLogger("tuner.runner")


class JobRun(threading.Thread):
    def __init__(self, job: str, log: Log, fleet: Fleet) -> None:
        super().__init__(name=f"job {job}", daemon=True)
        self._job = job
        self._log = log
        self._fleet = fleet
        self._stopping = threading.Event()
        self._saved = 0.0

    def stop(self) -> None:
        self._stopping.set()

    def run(self) -> None:
        with suppress(LogError):  # the runner starts a job again for as long as it has not ended
            try:
                if (job := self._log.jobs.get(self._job)) and not job.state.is_final:
                    self._tune(job)
            except StoppedError:
                pass
            except (LogError, OperationalError, ConnectionError) as error:
                logger.warning("job %s will continue: %s", self._job, error)
                time.sleep(_RETRY_SECONDS)
            except Exception as error:
                is_expected = isinstance(error, TunerError)
                logger.error("job %s failed: %s", self._job, error, exc_info=not is_expected)
                self._end(JobState.FAILED, str(error) if is_expected else repr(error))
            else:
                self._end(JobState.DONE)

    def _tune(self, job: Job) -> None:
        self._results = job.results
        (device,) = (device for device in self._log.devices() if device.name == job.device)
        spent = sum(result["seconds"] for result in job.results)
        budget = Budget(job.trials, time.monotonic() + (job.time_limit or math.inf) - spent)
        unfinished = [i for i, result in enumerate(job.results) if result["state"] != "done"]
        for done, self._current in enumerate(unfinished):
            workload = Workload.from_dict(job.workloads[self._current])
            catalog = Catalog(workload, ResolvedTarget(device, job.threads))
            with self._fleet.measurer(job, catalog, self._stopping) as measurer:
                loop = TuningLoop(
                    catalog, measurer, self._log, self._report, job.strategy, job.seed
                )
                loop.result.seconds = job.results[self._current]["seconds"]
                try:
                    loop.run(budget.share(len(unfinished) - done))
                finally:
                    self._save(loop.result)

    def _report(self, result: Result) -> None:
        if self._stopping.is_set() and result.state != "done":
            raise StoppedError
        if time.monotonic() > self._saved + _SAVE_SECONDS or result.state == "comparing":
            self._save(result)

    def _save(self, result: Result) -> None:
        if result.state != "waiting":  # until then it has not recalled its trials
            self._results[self._current] = result.to_dict()
            self._log.jobs.save_results(self._job, self._results)
            self._saved = time.monotonic()

    def _end(self, state: JobState, message: str = "") -> None:
        self._log.jobs.update(self._job, state=state.value, message=storable(message))
