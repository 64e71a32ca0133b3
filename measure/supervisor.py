"""Keeps a measuring child sound, prepared for a workload, and on cores that are locked for it."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tuner.core.errors import TuningError
from tuner.core.space import Config
from tuner.core.trial import Cold, Status
from tuner.measure.baselines import Baselines
from tuner.measure.builders import Build, Builders
from tuner.measure.fingerprints import fingerprint_in
from tuner.measure.limits import Limits, expected_limit
from tuner.measure.locks import exclusive, lock_folder
from tuner.measure.process import CandidateError, ChildProcess, timed_out
from tuner.measure.watchdog import OutOfTimeError, StoppedError, Watchdog
from tuner.templates.catalog import Catalog

_CANDIDATES_A_PROCESS = 500  # LLVM's JIT keeps a little of everything that it has loaded
_REFERENCE_TURN_SECONDS = 0.25
_HANDOVER_SECONDS = 0.005  # for whoever waits for the device to wake and take it


class Supervisor:
    """The child is replaced whenever it may be damaged. What has been built outlives it."""

    def __init__(self, cold_cache: Cold, watchdog: Watchdog, limits: Limits) -> None:
        self.watchdog, self._limits = watchdog, limits
        self._baselines: dict[Catalog, Baselines] = {}
        self.has_control = False  # for the workload that is prepared
        self._locks = lock_folder()
        self.builders = Builders(self._locks)
        self._cold_cache = cold_cache
        self._child: ChildProcess | None = None
        self._prepared: Catalog | None = None
        self._cpus: list[int] = []
        self._candidates = 0

    def start(self) -> ChildProcess:
        self._child = self._child or ChildProcess(self.watchdog)
        return self._child

    def close(self) -> None:
        self._close_child()
        self.builders.close()

    def prepare(self, catalog: Catalog) -> None:
        """Have a sound child, with the workload's reference."""
        child = self._child
        if child and (self._candidates >= _CANDIDATES_A_PROCESS or not child.is_alive):
            self._close_child()
        while self._prepared is not catalog:
            self._compute_reference(catalog)
            self._adopt_baseline(catalog)

    @contextmanager
    def session(self, catalog: Catalog) -> Iterator[ChildProcess]:
        """Yield a prepared child with the device locked. Waiting for the lock never times out."""
        self.prepare(catalog)
        with self._turn(catalog) as child:
            child.call("clear", expected_limit(catalog))
            yield child

    def build(self, catalog: Catalog, config: Config, must_compile: bool = True) -> Build:
        """Return a config's build. While a helper has it, the child builds those that come next."""
        builders, limit = self.builders, self._limits.building(catalog)
        while not (build := builders.get(catalog, config)):
            task: Config | None = config
            try:
                with self.session(catalog) as child:
                    builders.work(spare=self._cpus[1:])
                    if builders.get(catalog, config):
                        continue
                    if task := builders.next_task(catalog, config):
                        order = builders.order(catalog, task, must_compile)
                        builders.put(catalog, task, _build_in(child, order, limit))
                    else:
                        builders.wait(catalog, config, limit, self.watchdog)
            except CandidateError as error:
                builders.put(catalog, task or config, Build("", error=error))
        if must_compile and not (build.kernel or build.error):
            builders.forget(catalog, config)
            return self.build(catalog, config, must_compile)
        return build

    def load(self, child: ChildProcess, build: Build) -> int:
        """Verify a kernel and return its number, or raise `CandidateError`.

        Call it inside `session`.
        """
        if build.error:
            raise build.error
        self._candidates += 1
        assert self._prepared
        return int(self._check_in(child, self._prepared, "load", build))

    def baseline_failure(self, catalog: Catalog, config: Config) -> CandidateError | None:
        """Return how a config failed when it was to stand for the reference, if it did."""
        baselines = self._baselines.get(catalog)
        return baselines.failure_of(config) if baselines else None

    def quieten(self) -> None:
        """Pause the helpers for the rest of a session, if what it times runs on the CPU."""
        if self._cpus:
            self.builders.rest()

    @contextmanager
    def _turn(self, catalog: Catalog) -> Iterator[ChildProcess]:
        self.builders.rest()  # nobody waits for a lock while holding another
        with exclusive(catalog.target, self._locks, self.watchdog) as self._cpus:
            child = self.start()
            if self._cpus:
                child.pin(self._cpus)
            self.builders.work()
            try:
                yield child
            except CandidateError as error:
                # A kernel that has run and gone wrong may have written anywhere; and after an
                # illegal access or a hang, a GPU's context is lost.
                if error.status not in (Status.INVALID, Status.COMPILE_ERROR):
                    self._close_child()
                raise
            except (OutOfTimeError, StoppedError):
                self._close_child()  # before its cores go to another
                raise
            finally:
                self.builders.rest()
        self.builders.work()

    def _compute_reference(self, catalog: Catalog) -> None:
        """Have the child compute a workload's reference.

        That may take minutes, so the child is paused between turns, for others to measure.
        """
        self._prepared = None
        limit = 60 + 10 * expected_limit(catalog)
        try:
            for turn in range(math.ceil(limit / _REFERENCE_TURN_SECONDS)):
                with self._turn(catalog) as child:
                    self.builders.work(spare=self._cpus[1:])  # a reference has one thread
                    if turn == 0:
                        child.open(catalog)
                        child.request("prepare", cold_cache=self._cold_cache)
                    child.resume()
                    if child.is_answering(_REFERENCE_TURN_SECONDS):
                        self.has_control, self._prepared = child.answer(limit), catalog
                        return
                    child.pause()
                time.sleep(_HANDOVER_SECONDS)
            raise timed_out(limit)
        except CandidateError as error:
            raise TuningError(f"cannot prepare the check of {catalog.workload}: {error}") from None
        finally:
            if self._prepared is None:
                self._close_child()

    def _adopt_baseline(self, catalog: Catalog) -> None:
        """Give the child a config's results for a reference, where a user's kernel has none.

        A config that fails may cost the child, which is then no longer prepared.
        """
        if catalog not in self._baselines:
            self._baselines[catalog] = Baselines(catalog)
        baselines = self._baselines[catalog]
        while self._prepared and (config := baselines.next()):
            try:
                with self._turn(catalog) as child:
                    if not (build := baselines.adopted):
                        order = self.builders.order(catalog, config, must_compile=True)
                        build = Build(
                            **child.call("build", self._limits.building(catalog), **order)
                        )
                        self.builders.put(catalog, config, build)
                    self._check_in(child, catalog, "adopt", build)
            except CandidateError as error:
                baselines.reject(error)
            else:
                baselines.adopted = build
                return

    def _check_in(self, child: ChildProcess, catalog: Catalog, method: str, build: Build) -> Any:
        began = time.monotonic()
        answer = child.call(method, self._limits.running(catalog), kernel=build.kernel)
        self._limits.note_check(catalog, time.monotonic() - began)
        return answer

    def _close_child(self) -> None:
        if self._child:
            self._child.close()
        self._child, self._prepared, self._candidates = None, None, 0


def _build_in(child: ChildProcess, order: dict[str, Any], limit: float) -> Build:
    """Build a config in the measuring child.

    It raises `CandidateError` only if the template hangs, or kills the child.
    """
    try:
        return Build(**child.call("build", limit, **order))
    except CandidateError as error:
        if error.status not in (Status.INVALID, Status.COMPILE_ERROR):
            raise
        return Build(fingerprint_in(child, order["config"], limit), error=error)
