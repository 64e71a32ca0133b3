"""Measures on this machine, in a child process that is replaced whenever it may be damaged."""

import math
import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from tuner.codegen.machine_code import COMPILER_VERSION
from tuner.core.errors import InputError, TargetError, TuningError
from tuner.core.fields import known
from tuner.core.space import Config
from tuner.core.trial import Phase, Status, Trial
from tuner.measure.locks import exclusive_cores, lock_folder
from tuner.measure.process import CandidateError, ChildProcess
from tuner.runtime.cpu import NO_OPENMP
from tuner.runtime.devices import devices
from tuner.runtime.host import allowed_cores
from tuner.runtime.openmp import openmp_symbols
from tuner.templates.catalog import Catalog

_CANDIDATES_A_PROCESS = 300  # LLVM's JIT keeps a little of everything that it has loaded
_TURNS = range(3, 26)  # in a final round
_BYTES_AN_ELEMENT = 48  # for the float64 reference, its temporaries and the guarded copies
_SLOWEST_FLOPS = 2e8  # a candidate or reference that is slower still has hung


class LocalMeasurer:
    """`timeout` is the seconds that one candidate may take; by default it grows with the work."""

    def __init__(self, job: str = "", timeout: float | None = None) -> None:
        self._job = job
        self._timeout = timeout
        self._worker = f"{socket.gethostname()}:{os.getpid()}"
        self._locks = lock_folder()
        self._child: ChildProcess | None = None
        self._prepared: Catalog | None = None
        self._candidates = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._discard()

    def check(self, catalog: Catalog) -> None:
        """Refuse what this machine cannot measure, before any time is spent."""
        device, threads = catalog.target.device, catalog.target.threads
        if device.name not in (local.name for local in devices()):
            raise TargetError(f"{device.name} is not in this machine; tune on one that has it")
        if threads > len(allowed_cores()):
            raise TargetError(f"cannot time {threads} threads on {len(allowed_cores())} cores")
        if threads > 1 and openmp_symbols() is None:
            raise TargetError(f"{NO_OPENMP}; tune with threads=1")
        op = catalog.workload.fields
        elements = sum(math.prod(known(shape)) for shape in (op.inputs() | op.outputs()).values())
        needed = elements * _BYTES_AN_ELEMENT
        present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if needed > present:
            sizes = (
                f"{needed / 2**30:.0f} GiB of memory, and this machine has {present / 2**30:.0f}"
            )
            raise InputError(f"checking {catalog.workload} would take about {sizes}")
        _plugin_modules(catalog)

    def measure(
        self, catalog: Catalog, configs: Sequence[Config], cutoff: float | None = None
    ) -> Iterator[Trial]:
        for config in configs:
            try:
                with self._session(catalog) as child:
                    candidate = self._load(child, catalog, config)
                    limit = self._limit(catalog)
                    samples, was_cut = child.call(
                        "samples", limit, candidate=candidate, cutoff=cutoff
                    )
            except CandidateError as error:
                yield self._trial(catalog, config, error)
            else:
                yield self._trial(
                    catalog, config, samples, Phase.CUT_SHORT if was_cut else Phase.SEARCH
                )

    def compare(self, catalog: Catalog, configs: Sequence[Config], seconds: float) -> list[Trial]:
        failures: dict[int, CandidateError] = {}
        while True:
            samples: dict[int, list[float]] = {
                i: [] for i in range(len(configs)) if i not in failures
            }
            try:
                with self._session(catalog) as child:
                    candidates = {}
                    for running in samples:
                        candidates[running] = self._load(child, catalog, configs[running])
                    deadline = time.monotonic() + seconds
                    for turn in range(_TURNS.stop):
                        if turn in _TURNS and time.monotonic() > deadline:
                            break
                        for running, candidate in candidates.items():
                            limit = self._limit(catalog)
                            samples[running].append(child.call("turn", limit, candidate=candidate))
            except CandidateError as error:
                failures[running] = error  # the others start again, in a sound process
            else:
                outcomes = sorted({**samples, **failures}.items())
                return [
                    self._trial(catalog, configs[i], outcome, Phase.FINAL)
                    for i, outcome in outcomes
                ]

    @contextmanager
    def _session(self, catalog: Catalog) -> Iterator[ChildProcess]:
        """A prepared child with the cores to itself. No time-out runs while it waits."""
        if self._child and (self._candidates >= _CANDIDATES_A_PROCESS or not self._child.is_alive):
            self._discard()
        with exclusive_cores(catalog.target.threads, self._locks) as cpus:
            child = self._child = self._child or ChildProcess()
            child.pin(cpus)
            try:
                self._prepare(child, catalog)
                child.call("clear", self._limit(catalog))
                yield child
            except CandidateError as error:
                # A kernel that has run and gone wrong may have written anywhere.
                if error.status not in (Status.INVALID, Status.COMPILE_ERROR):
                    self._discard()
                raise

    def _prepare(self, child: ChildProcess, catalog: Catalog) -> None:
        if self._prepared is catalog:
            return
        try:
            child.call(
                "prepare",
                60 + 10 * _expected_limit(catalog),
                workload=catalog.workload.identity(),
                device=catalog.target.device.to_dict(),
                threads=catalog.target.threads,
                modules=_plugin_modules(catalog),
            )
        except CandidateError as error:
            self._discard()
            raise TuningError(f"cannot prepare the check of {catalog.workload}: {error}") from None
        self._prepared = catalog

    def _load(self, child: ChildProcess, catalog: Catalog, config: Config) -> int:
        self._candidates += 1
        return int(child.call("load", self._limit(catalog), config=config))

    def _limit(self, catalog: Catalog) -> float:
        return self._timeout or _expected_limit(catalog)

    def _discard(self) -> None:
        if self._child:
            self._child.close()
        self._child, self._prepared, self._candidates = None, None, 0

    def _trial(
        self, catalog: Catalog, config: Config, outcome: Any, phase: Phase = Phase.SEARCH
    ) -> Trial:
        failed = isinstance(outcome, CandidateError)
        return Trial(
            workload=catalog.workload.identity(),
            device=catalog.target.device.name,
            threads=catalog.target.threads,
            config=config,
            status=outcome.status if failed else Status.OK,
            phase=phase,
            samples=() if failed else tuple(outcome),
            message=str(outcome) if failed else "",
            job=self._job,
            worker=self._worker,
            template_version=catalog.version(config) or 0,
            compiler_version=COMPILER_VERSION,
        )


def _expected_limit(catalog: Catalog) -> float:
    return 10 + catalog.workload.fields.flops() / _SLOWEST_FLOPS


def _plugin_modules(catalog: Catalog) -> list[str]:
    """The modules that the child must import to know the workload's op and templates."""
    definitions = [type(catalog.workload.fields), *map(type, catalog.templates.values())]
    for definition in definitions:
        if definition.__module__ == "__main__" or "<locals>" in definition.__qualname__:
            raise InputError(
                f"the measuring process cannot import {definition.__name__}; "
                "define it at the top level of a module other than the script"
            )
    return list(dict.fromkeys(definition.__module__ for definition in definitions))
