"""Measures on this machine, in a child process that is replaced whenever it may be damaged."""

import dataclasses
import json
import os
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from cachetools import LRUCache

from tuner.core.blame import at_place, with_place
from tuner.core.space import Config
from tuner.core.trial import Cold, Phase, Status, Trial
from tuner.measure.builders import Build
from tuner.measure.definitions import describe_catalog
from tuner.measure.fingerprints import fingerprint_in
from tuner.measure.fitness import check_memory, check_sizes, check_target
from tuner.measure.limits import Limits
from tuner.measure.process import CandidateError
from tuner.measure.supervisor import Supervisor
from tuner.measure.watchdog import Watchdog
from tuner.runtime.backend import Report
from tuner.runtime.backends import backend_of
from tuner.templates.catalog import Catalog
from tuner.user_code.template import user_template

_KEPT_TRIALS = 2000  # against which a candidate's code is compared
_FINAL_TURNS = range(3, 50)


class LocalMeasurer:
    """The `Measurer` for this machine.

    `timeout` is the seconds that one candidate may take; by default it grows with the work.
    """

    logs_trials = False
    lookahead = 6

    def __init__(
        self,
        job: str = "",
        timeout: float | None = None,
        cold_cache: Cold = False,
        watchdog: Watchdog | None = None,
    ) -> None:
        self.cold_cache = cold_cache
        self.job = job
        self._limits = Limits(timeout)
        self._worker = worker_name()
        self._supervisor = Supervisor(cold_cache, watchdog or Watchdog(), self._limits)
        self._without_control: set[Catalog] = set()  # their defaults fail
        # By the code's fingerprint.
        self._verified: LRUCache[tuple[Catalog, str], Trial] = LRUCache(_KEPT_TRIALS)
        self._queue: list[tuple[Catalog, Config]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def watchdog(self) -> Watchdog:
        return self._supervisor.watchdog

    @watchdog.setter
    def watchdog(self, watchdog: Watchdog) -> None:
        self._supervisor.watchdog = watchdog

    def start(self) -> None:
        """Start the child now, so that it does its imports while the caller does other work."""
        self._supervisor.start()

    def close(self) -> None:
        self._queue.clear()
        self._supervisor.close()

    def check(self, catalog: Catalog) -> None:
        check_target(catalog.target)
        check_sizes(catalog)
        check_memory(catalog)
        if template := user_template(catalog):
            template.check_source()
            template.declaration.code.compiler_version(catalog.target)
        describe_catalog(catalog)

    def reports(self, catalog: Catalog, configs: Sequence[Config]) -> list[Report] | None:
        has_reports = backend_of(catalog.target.device).has_reports
        if not has_reports or not configs or catalog.workload.is_users_kernel:
            return None
        self.build_ahead(catalog, configs)
        return [self._build(catalog, config).report for config in configs]

    def fingerprint(self, catalog: Catalog, config: Config) -> str | None:
        with suppress(CandidateError), self._supervisor.session(catalog) as child:
            return fingerprint_in(child, config, self._limits.running(catalog))
        return None

    @property
    def room(self) -> int:
        return 0 if self._queue else 1

    @property
    def pending(self) -> int:
        return len(self._queue)

    def build_ahead(self, catalog: Catalog, configs: Sequence[Config]) -> None:
        template = user_template(catalog)
        if not template or template.declaration.code.is_compiled:
            self._supervisor.builders.want(catalog, configs)

    def submit(self, catalog: Catalog, configs: Sequence[Config]) -> None:
        self.build_ahead(catalog, configs[1:])
        self._queue += [(catalog, config) for config in configs]

    def collect(self, cutoff: float | None = None) -> Trial:
        return self.measure(*self._queue.pop(0), cutoff)

    def measure(self, catalog: Catalog, config: Config, cutoff: float | None = None) -> Trial:
        supervisor = self._supervisor
        build = self._build(catalog, config, must_compile=False)
        if (twin := self._verified.get((catalog, build.code))) and twin.config != config:
            trial = self._trial(
                catalog, config, twin.samples, Phase.DUPLICATE, twin.report, build.code
            )
            message = f"the same code as {json.dumps(twin.config)}"
            return dataclasses.replace(trial, control=twin.control, message=message)
        build = self._build(catalog, config)
        self._load_control(catalog, config)
        try:
            with supervisor.session(catalog) as child:
                candidate, limit = supervisor.load(child, build), self._limits.running(catalog)
                supervisor.quieten()
                if config == catalog.default:
                    child.call("make_control", limit, candidate=candidate)
                    supervisor.has_control = True
                samples, was_cut, control = child.call(
                    "samples", limit, candidate=candidate, cutoff=cutoff
                )
        except CandidateError as error:
            supervisor.builders.forget(catalog, config)  # a final round may try it afresh
            if config == catalog.default:
                self._without_control.add(catalog)
            return self._trial(catalog, config, error, Phase.SEARCH, code=build.code)
        if was_cut and config != catalog.default:  # the room is for those that may be finalists
            supervisor.builders.forget(catalog, config)
        phase = Phase.CUT_SHORT if was_cut else Phase.SEARCH
        trial = dataclasses.replace(
            self._trial(catalog, config, samples, phase, build.report, build.code), control=control
        )
        self._verified[catalog, build.code] = trial
        return trial

    def failure(self, catalog: Catalog, config: Config, status: Status, message: str) -> Trial:
        """Return a failed trial for a config, without running it."""
        return self._trial(catalog, config, CandidateError(status, message), Phase.SEARCH)

    def compare(self, catalog: Catalog, configs: Sequence[Config], seconds: float) -> list[Trial]:
        supervisor, limit = self._supervisor, self._limits.running(catalog)
        self._queue.clear()
        supervisor.builders.cancel(catalog)
        self.build_ahead(catalog, configs[1:])
        builds = [self._build(catalog, config) for config in configs]
        failures = {i: build.error for i, build in enumerate(builds) if build.error}
        samples: dict[int, list[float]] = {}
        while standing := [i for i in range(len(configs)) if i not in failures]:
            samples, running = {i: [] for i in standing}, standing[0]
            try:
                with supervisor.session(catalog) as child:
                    candidates = {}
                    for running in standing:
                        candidates[running] = supervisor.load(child, builds[running])
                    supervisor.quieten()
                    deadline = time.monotonic() + seconds
                    for turn in range(_FINAL_TURNS.stop):
                        if turn in _FINAL_TURNS and time.monotonic() > deadline:
                            break
                        for running, candidate in candidates.items():
                            samples[running].append(child.call("turn", limit, candidate=candidate))
                break
            except CandidateError as error:
                failures[running] = error  # the others start again, in a sound process
        return [
            self._trial(
                catalog, config, failures.get(i) or samples[i], Phase.FINAL, b.report, b.code
            )
            for i, (config, b) in enumerate(zip(configs, builds, strict=True))
        ]

    def _build(self, catalog: Catalog, config: Config, must_compile: bool = True) -> Build:
        build = self._supervisor.build(catalog, config, must_compile)
        error = build.error or self._supervisor.baseline_failure(catalog, config)
        return dataclasses.replace(build, error=error)

    def _load_control(self, catalog: Catalog, config: Config) -> None:
        """Load the default config as the control: it is the same for every worker and run."""
        supervisor, limit = self._supervisor, self._limits.running(catalog)
        supervisor.prepare(catalog)
        if supervisor.has_control or config == catalog.default or catalog in self._without_control:
            return
        build = self._build(catalog, catalog.default)
        try:
            with supervisor.session(catalog) as child:
                candidate = supervisor.load(child, build)
                supervisor.quieten()
                child.call("make_control", limit, candidate=candidate)
                supervisor.has_control = True
        except CandidateError:
            self._without_control.add(catalog)

    def _trial(
        self,
        catalog: Catalog,
        config: Config,
        outcome: Any,
        phase: Phase,
        report: Report | None = None,
        code: str = "",
    ) -> Trial:
        failed, target = isinstance(outcome, CandidateError), catalog.target
        built_in_code, message = catalog.built_in_code(config), str(outcome) if failed else ""
        compiler_version, driver_version = backend_of(target.device).versions(target)
        if template := user_template(catalog):
            users = template.declaration.code
            compiler_version = users.compiler_version(target)
            if failed and outcome.status != Status.COMPILE_ERROR:
                message = at_place(message, users.place())
        elif failed and built_in_code is None:
            message = with_place(message, catalog.templates[config["template"]].kernel)
        return Trial(
            workload=catalog.workload.identity(),
            device=target.device.name,
            threads=target.threads,
            config=config,
            status=outcome.status if failed else Status.OK,
            phase=phase,
            samples=() if failed else tuple(outcome),
            cold_cache=self.cold_cache,
            report=report or {},
            message=message,
            job=self.job,
            worker=self._worker,
            template_version=catalog.version(config) or 0,
            code=code if built_in_code is None else built_in_code,
            compiler_version=compiler_version,
            driver_version=driver_version,
        )


def worker_name() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"
