"""Measures one workload of a job on the fleet."""

import hashlib
import json
import queue
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress

from celery import Celery
from pydantic import BaseModel

from tuner import formats
from tuner.core.device import Device
from tuner.core.errors import TuningError
from tuner.core.job import Job
from tuner.core.space import Config
from tuner.core.trial import Phase, Trial
from tuner.measure import rpc
from tuner.measure.fingerprints import fingerprint_in
from tuner.measure.limits import expected_limit
from tuner.measure.process import CandidateError, ChildProcess
from tuner.measure.watchdog import Watchdog
from tuner.templates.catalog import Catalog
from tuner.templates.vetting import vet

_WAIT_SECONDS = 0.2
_BACKLOG = 2  # tasks for each worker: enough to hide a fit of the cost model
_SMALLEST_BATCH = 4
_PATIENCE_SECONDS = 15  # of silence from idle workers, after which tasks count as lost
_MOST_RESENDS = 2


class Reply(BaseModel):
    task: formats.Identifier
    job: formats.Identifier
    worker: formats.Text
    trials: list[formats.TrialModel] = []
    error: formats.Text = ""


def check_reply(reply: Reply, job: Job, device: Device) -> list[Trial]:
    """Its trials, or `ValueError` unless they are ones that the job could have asked for."""
    trials = [model.to_trial() for model in reply.trials]
    if not trials and not reply.error:
        raise ValueError(f"{reply.worker} sent neither trials nor an error")
    for trial in trials:
        is_own = (trial.job, trial.device, trial.threads) == (job.id, job.device, job.threads)
        is_asked = trial.phase == Phase.FINAL or trial.id == _trial_id(
            job.id, trial.workload, trial.config
        )
        identities = ({k: v for k, v in w.items() if k != "name"} for w in job.workloads)
        if not is_own or not is_asked or trial.workload not in identities:
            raise ValueError(f"{reply.worker} sent a trial that job {job.id} did not ask for")
        if objection := vet(trial, device):
            raise ValueError(f"{reply.worker} sent a trial that cannot be: {objection.problem}")
    return trials


class RemoteMeasurer:
    """A `Measurer`. `share` gives the number of workers that are this job's to keep busy, and
    `is_busy` whether any with its device is at work."""

    logs_trials = True
    lookahead = 0  # its backlog is of submitted configs

    def __init__(
        self,
        app: Celery,
        job: Job,
        catalog: Catalog,
        share: Callable[[], int],
        is_busy: Callable[[], bool],
        watchdog: Watchdog,
    ) -> None:
        self.request = job
        self.job, self.device, self.cold_cache = job.id, job.device, job.cold_cache
        self._app = app
        self._catalog = catalog
        self._share = share
        self._is_busy = is_busy
        self._watchdog = watchdog
        self._generator: ChildProcess | None = None
        self._inbox: queue.SimpleQueue[tuple[Reply, list[Trial]]] = queue.SimpleQueue()
        self._pending: dict[str, tuple[rpc.Task, str]] = {}  # with its Celery id
        self._cutoff: float | None = None
        self._heard = time.monotonic()
        self._resends = 0

    @property
    def room(self) -> int:
        workers = max(self._share(), 1)
        batch = max(workers, _SMALLEST_BATCH)
        room = _BACKLOG * workers + batch - self.pending
        return room if room >= batch else 0

    @property
    def pending(self) -> int:
        return len(self._pending)

    def reports(self, catalog: Catalog, configs: Sequence[Config]) -> None:
        return None

    def fingerprint(self, catalog: Catalog, config: Config) -> str | None:
        """Generating code needs no device, so a child of the server does it."""
        try:
            if self._generator is None:
                self._generator = ChildProcess(self._watchdog)
                self._generator.open(catalog)
            return fingerprint_in(self._generator, config, expected_limit(catalog))
        except CandidateError:
            self._close_generator()
            return None

    def build_ahead(self, catalog: Catalog, configs: Sequence[Config]) -> None:
        """Each worker compiles what it measures."""

    def submit(self, catalog: Catalog, configs: Sequence[Config]) -> None:
        for config in configs:
            identity = _trial_id(self.job, catalog.workload.identity(), config)
            self._send(self._task(identity, [config]))

    def collect(self, cutoff: float | None = None) -> Trial | None:
        self._cutoff = cutoff
        _, trials = self._receive()
        # One asked for by an earlier run of this job counts too.
        is_current = trials and trials[0].workload == self._catalog.workload.identity()
        if (
            is_current
            and trials[0].phase != Phase.FINAL
            and trials[0].config in self._catalog.space
        ):
            return trials[0]
        return None

    def compare(self, catalog: Catalog, configs: Sequence[Config], seconds: float) -> list[Trial]:
        self._withdraw()
        task = self._task(uuid.uuid4().hex, configs, seconds)
        self._send(task)
        while True:
            answered, trials = self._receive()
            if answered == task.id:
                expected = [(catalog.workload.identity(), config) for config in configs]
                if [(trial.workload, trial.config) for trial in trials] != expected:
                    raise TuningError("a worker answered the final round with other configs")
                return trials

    def deliver(self, reply: Reply, trials: list[Trial]) -> None:
        self._inbox.put((reply, trials))

    def close(self) -> None:
        self._withdraw()
        self._close_generator()

    def _close_generator(self) -> None:
        if self._generator:
            self._generator.close()
        self._generator = None

    def _withdraw(self) -> None:
        """Spare the workers the tasks that are still queued, or that are taking long."""
        queued, self._pending = [celery_id for _, celery_id in self._pending.values()], {}
        if queued:
            with suppress(Exception), self._app.connection_for_write() as connection:
                connection.ensure_connection(max_retries=0)  # with the broker down, let them be
                self._app.control.revoke(queued, connection=connection)

    def _task(
        self, identity: str, configs: Sequence[Config], final_seconds: float | None = None
    ) -> rpc.Task:
        return rpc.Task(
            id=identity,
            job=self.job,
            workload=self._catalog.workload.identity(),
            threads=self.request.threads,
            configs=list(configs),
            versions={name: template.version for name, template in self._catalog.templates.items()},
            cutoff=self._cutoff,
            cold_cache=self.cold_cache,
            final_seconds=final_seconds,
        )

    def _send(self, task: rpc.Task) -> None:
        self._pending[task.id] = task, uuid.uuid4().hex
        rpc.send(self._app, task, self.device, self._pending[task.id][1])

    def _receive(self) -> tuple[str | None, list[Trial]]:
        """The next reply's task and trials; or none, after a short wait."""
        self._watchdog.check()
        try:
            reply, trials = self._inbox.get(timeout=_WAIT_SECONDS)
        except queue.Empty:
            self._resend_if_lost()
            return None, []
        self._heard, self._resends = time.monotonic(), 0
        if self._pending.pop(reply.task, None) and reply.error:
            raise TuningError(f"worker {reply.worker}: {reply.error}")
        return reply.task, trials

    def _resend_if_lost(self) -> None:
        """A task's result may have been dropped as malformed, or the broker's disk lost."""
        if self._is_busy():  # perhaps with another job's tasks, which are ahead of ours
            self._heard = time.monotonic()
        elif time.monotonic() > self._heard + _PATIENCE_SECONDS:
            if self._resends == _MOST_RESENDS:
                raise TuningError("the workers send no usable results; see the service's journal")
            self._heard, self._resends = time.monotonic(), self._resends + 1
            for task, _ in list(self._pending.values()):
                self._send(task)


def _trial_id(job: str, workload: object, config: Config) -> str:
    """The same whenever a job asks for a config, so that no restart can count it twice."""
    return hashlib.sha256(json.dumps([job, workload, config], sort_keys=True).encode()).hexdigest()[
        :32
    ]
