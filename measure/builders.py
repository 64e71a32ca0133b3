"""Helper processes that build the next candidates on idle cores, and what has been built.

llvmlite holds one lock for all of LLVM, so threads could not. Building ahead only saves time: a
config that a helper fails on is left to the measuring process, where it gets the blame.
"""

import time
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from tuner.core.errors import TuningError
from tuner.core.space import Config, config_key
from tuner.measure.definitions import describe_catalog
from tuner.measure.locks import take_idle_cores
from tuner.measure.process import CandidateError, ChildProcess
from tuner.measure.watchdog import Watchdog
from tuner.runtime.backend import Report
from tuner.templates.catalog import Catalog

_MAX_HELPERS = 4
_ORDERS_A_HELPER = 3  # enough to keep it busy while the search proposes
_USERS_ORDERS_A_HELPER = 2  # few are chosen ahead, and the measuring process must find one left
_KEPT_BYTES = 24 << 20
_KNOWN_CODES = 100  # of a workload, the latest, which a helper need not compile again

Key = tuple[Catalog, Hashable]


@dataclass(frozen=True)
class Build:
    """A config's fingerprint, and its compiled `kernel` unless another had that code before."""

    code: str
    kernel: str = ""
    report: Report = field(default_factory=dict)
    error: CandidateError | None = None


@dataclass
class _Helper:
    process: ChildProcess
    orders: deque[tuple[Catalog, Config]] = field(default_factory=deque)
    has_started: bool = False
    is_working: bool = False


class Builders:
    """A helper runs only on a core that is locked for it, and only between `work` and `rest`."""

    def __init__(self, locks: Path) -> None:
        self._locks = locks
        self._held = ExitStack()
        self._helpers: list[_Helper] = []
        self._wanted: dict[Key, Config] = {}  # and not yet given to a helper
        self._built: LRUCache[Key, Build] = LRUCache(_KEPT_BYTES, _size)
        self._codes: dict[Catalog, deque[str]] = defaultdict(lambda: deque(maxlen=_KNOWN_CODES))
        self._urgent: Catalog | None = None

    def want(self, catalog: Catalog, configs: Iterable[Config]) -> None:
        """Queue configs, ahead of those of other workloads."""
        self._urgent = catalog
        for config in configs:
            if (key := _key(catalog, config)) not in self._built and not self._owner(key):
                self._wanted[key] = config

    def cancel(self, catalog: Catalog) -> None:
        self._wanted = {key: c for key, c in self._wanted.items() if key[0] is not catalog}

    def get(self, catalog: Catalog, config: Config) -> Build | None:
        self._exchange()
        return self._built.get(_key(catalog, config))

    def put(self, catalog: Catalog, config: Config, build: Build) -> None:
        self._wanted.pop(_key(catalog, config), None)
        self._built[_key(catalog, config)] = build
        if build.kernel:
            self._codes[catalog].append(build.code)

    def forget(self, catalog: Catalog, config: Config) -> None:
        self._built.pop(_key(catalog, config), None)

    def order(self, catalog: Catalog, config: Config, must_compile: bool) -> dict[str, Any]:
        """Return the arguments of a request to build."""
        known = [] if must_compile else list(self._codes[catalog])
        return {"catalog": describe_catalog(catalog), "config": config, "known": known}

    def next_task(self, catalog: Catalog, config: Config) -> Config | None:
        """What the measuring process should build while it lacks `config`. None if it can wait."""
        owner = self._owner(_key(catalog, config))
        if not owner or not owner.is_working:
            return config
        return next((c for key, c in self._wanted.items() if key[0] is catalog), None)

    def wait(self, catalog: Catalog, config: Config, limit: float, watchdog: Watchdog) -> None:
        """Wait for the helper that has a config. One that takes over `limit` is dismissed."""
        key, deadline = _key(catalog, config), time.monotonic() + limit
        while owner := self._owner(key):
            if not owner.process.is_answering(deadline - time.monotonic(), watchdog):
                self._dismiss(owner)
            self._exchange()

    def work(self, spare: Sequence[int] = ()) -> None:
        """Run helpers on `spare` CPUs, which the caller has locked, and on idle ones."""
        self.rest()
        self._exchange()
        if not (backlog := len(self._wanted) + sum(len(h.orders) for h in self._helpers)):
            return
        most = min(backlog, _MAX_HELPERS)
        cpus = [*spare[:most], *take_idle_cores(self._held, max(most - len(spare), 0), self._locks)]
        self._helpers += [_start() for _ in cpus[len(self._helpers) :]]
        self._helpers.sort(key=lambda helper: not helper.orders)
        for helper, cpu in zip(self._helpers, cpus, strict=False):
            helper.process.pin([cpu])
            helper.process.resume()
            helper.is_working = True
        self._exchange()

    def rest(self) -> None:
        """Pause every helper, and give up their cores."""
        for helper in self._helpers:
            helper.process.pause()
            helper.is_working = False
        self._held.close()

    def close(self) -> None:
        while self._helpers:
            self._dismiss(self._helpers[0])
        self._held.close()
        self._wanted.clear()
        self._built.clear()

    def _exchange(self) -> None:
        """Take the helpers' answers, and give them new orders."""
        for helper in list(self._helpers):
            while helper in self._helpers and helper.process.has_answer():
                self._take_answer(helper)
        free = [helper for helper in self._helpers if helper.is_working and helper.has_started]
        while free and self._wanted:
            helper = min(free, key=lambda helper: len(helper.orders))
            key = min(self._wanted, key=lambda key: key[0] is not self._urgent)
            is_users = key[0].workload.is_users_kernel
            if len(helper.orders) >= (_USERS_ORDERS_A_HELPER if is_users else _ORDERS_A_HELPER):
                break
            helper.orders.append(order := (key[0], self._wanted.pop(key)))
            helper.process.request("build", **self.order(*order, must_compile=False))

    def _take_answer(self, helper: _Helper) -> None:
        order = helper.orders.popleft() if helper.orders else None
        helper.has_started = True
        try:
            answer = helper.process.answer(timeout=0)
        except (CandidateError, TuningError):
            if not helper.process.is_alive:
                self._dismiss(helper)
            return
        if order:
            self.put(*order, Build(**answer))

    def _dismiss(self, helper: _Helper) -> None:
        self._helpers.remove(helper)
        helper.process.close()

    def _owner(self, key: Key) -> _Helper | None:
        return next((h for h in self._helpers if any(_key(*o) == key for o in h.orders)), None)


def _start() -> _Helper:
    """Start a helper process.

    It gets no orders until it has answered a first request, so nothing waits for its imports.
    """
    process = ChildProcess(Watchdog())
    process.request("clear")
    return _Helper(process)


def _key(catalog: Catalog, config: Config) -> Key:
    return catalog, config_key(config)


def _size(build: Build) -> int:
    return min(len(build.kernel) + 1000, _KEPT_BYTES)
