"""One stretch of work on a job, until it ends or is told to stop."""

import logging
import math
import threading
import time
from contextlib import suppress
from functools import partial

from kombu.exceptions import OperationalError

from tuner.client.wire import storable
from tuner.core.errors import LogError, TunerError
from tuner.core.job import Job, JobState
from tuner.core.target import ResolvedTarget
from tuner.core.workload import Workload
from tuner.db.log import Log
from tuner.search.allocation import spend
from tuner.search.budget import Budget
from tuner.search.loop import Options, TuningLoop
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
        self._changed: dict[int, Result] = {}  # by their place among the job's results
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
        measuring = partial(self._fleet.measurer, job, stopping=self._stopping)
        options, loops = Options(job.strategy, job.seed, job.remeasure), []
        for place, (described, saved) in enumerate(zip(job.workloads, job.results, strict=True)):
            if saved["state"] != "done":
                catalog = Catalog(
                    Workload.from_dict(described), ResolvedTarget(device, job.threads)
                )
                report, uses = partial(self._report, place), saved.get("uses", 1)
                loops.append(TuningLoop(catalog, measuring, self._log, report, options, uses))
                loops[-1].result.seconds = saved["seconds"]
        try:
            spend(loops, budget)
        finally:
            self._save()

    def _report(self, place: int, result: Result) -> None:
        self._changed[place] = result
        if self._stopping.is_set() and result.state != "done":
            raise StoppedError
        if time.monotonic() > self._saved + _SAVE_SECONDS or result.state != "searching":
            self._save()

    def _save(self) -> None:
        while self._changed:
            place, result = self._changed.popitem()
            self._results[place] = result.to_dict()
        self._log.jobs.save_results(self._job, self._results)
        self._saved = time.monotonic()

    def _end(self, state: JobState, message: str = "") -> None:
        self._log.jobs.update(self._job, state=state.value, message=storable(message))
