"""A worker: it takes tasks for its device's model from the broker, and sends trials back."""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from celery import Celery
from celery.worker.control import inspect_command
from pydantic import ValidationError

from tuner.core.errors import TunerError
from tuner.core.space import Config
from tuner.core.target import ResolvedTarget
from tuner.core.trial import Status, Trial
from tuner.core.workload import Workload
from tuner.measure import rpc
from tuner.measure.fitness import describe, unfitness
from tuner.measure.local import LocalMeasurer, worker_name
from tuner.templates.catalog import Catalog

_MOST_DEATHS = 3
_OPEN_WORKLOADS = 4  # jobs take turns, and each keeps its own measuring process
_DECLINE_SECONDS = 1.0  # lets a fitter worker reach a task first
_HEARTBEAT_SECONDS = 4
_FOR_GOOD = {"max_retries": None, "interval_start": 0.2, "interval_step": 0.5, "interval_max": 2}

logger = logging.getLogger("tuner.worker")


class Worker:
    def __init__(
        self,
        app: Celery,
        target: ResolvedTarget,
        measurer: Callable[..., LocalMeasurer] = LocalMeasurer,
    ) -> None:
        self._app = app
        self._target = target
        self._new_measurer = measurer
        self._open: OrderedDict[tuple[str, Workload], tuple[Catalog, LocalMeasurer]] = OrderedDict()
        self._trials = 0
        self._is_busy = False

    def run(self) -> None:
        """Until SIGTERM or Ctrl-C, after which it finishes the trial under way."""
        app, queue = self._app, rpc.device_queue(self._target.device.name)

        def measure(call: Any, payload: Any) -> None:
            self._handle(call.request, payload)

        app.task(name=rpc.TASK, bind=True)(measure)
        inspect_command(name=rpc.DESCRIBE)(lambda state: self._describe())
        app.conf.update(
            task_queues=[queue], task_default_queue=queue.name, broker_heartbeat=_HEARTBEAT_SECONDS
        )
        app.conf.worker_hijack_root_logger = False
        logger.info("%s measures for %s", worker_name(), self._target.device.name)
        # The solo pool would miss heartbeats during a trial, and prefork forbids children.
        app.Worker(
            pool="threads",
            concurrency=1,
            hostname=f"tuner@{worker_name()}",
            quiet=True,
            loglevel="WARNING",
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
        ).start()

    def _describe(self) -> dict[str, Any]:
        return describe(worker_name(), self._target, self._trials, self._is_busy)

    def _handle(self, request: Any, payload: Any) -> None:
        try:
            task = rpc.Task.model_validate(payload)
        except ValidationError as error:
            logger.warning("dropped a malformed task: %s", error.errors()[0]["msg"])
            return
        own = self._describe()
        if request.delivery_info.get("redelivered"):
            # The broker keeps no count, so the task itself must, before it can kill again.
            self._pass_on(task.model_copy(update={"deaths": task.deaths + 1}), request.id)
        elif unfit := unfitness(task.versions, task.threads, own["templates"], own["cores"]):
            logger.warning("left a task of job %s to others: this worker %s", task.job, unfit)
            self._pass_on(task, request.id)
            time.sleep(_DECLINE_SECONDS)
        else:
            self._is_busy = True
            try:
                outcome = {"trials": [trial.to_dict() for trial in self._measure(task)]}
                self._trials += len(task.configs)
                self._reply(task, outcome)
            except TunerError as error:
                self._reply(task, {"error": str(error)})
            finally:
                self._is_busy = False

    def _measure(self, task: rpc.Task) -> list[Trial]:
        catalog, measurer = self._measurer_for(task)
        configs = list(map(Config, task.configs))
        if task.deaths >= _MOST_DEATHS:
            problem = f"given up: {task.deaths} workers died while measuring it"
            if task.final_seconds:
                raise TunerError(f"the final round was {problem}")
            return [
                replace(measurer.failure(catalog, configs[0], Status.CRASH, problem), id=task.id)
            ]
        if task.final_seconds:
            return measurer.compare(catalog, configs, task.final_seconds)
        return [replace(measurer.measure(catalog, configs[0], task.cutoff), id=task.id)]

    def _measurer_for(self, task: rpc.Task) -> tuple[Catalog, LocalMeasurer]:
        key = task.job, Workload.from_dict(task.workload)
        if key not in self._open:
            catalog = Catalog(key[1], replace(self._target, threads=task.threads))
            measurer = self._new_measurer(task.job, cold_cache=task.cold_cache)
            measurer.check(catalog)
            self._open[key] = catalog, measurer
        self._open.move_to_end(key)
        while len(self._open) > _OPEN_WORKLOADS:
            self._open.popitem(last=False)[1][1].close()
        return self._open[key]

    def _pass_on(self, task: rpc.Task, celery_id: str) -> None:
        rpc.send(self._app, task, self._target.device.name, celery_id)

    def _reply(self, task: rpc.Task, outcome: dict[str, Any]) -> None:
        """The broker has the result on disk before the task is acknowledged."""
        with self._app.producer_or_acquire() as producer:
            producer.publish(
                {"task": task.id, "job": task.job, "worker": worker_name(), **outcome},
                routing_key=rpc.RESULTS.name,
                declare=[rpc.RESULTS],
                serializer="json",
                delivery_mode="persistent",
                retry=True,
                retry_policy=_FOR_GOOD,
            )
