"""Where one build's schedules come from: a log, or a lock file."""

import os
from collections.abc import Iterable
from typing import Any

from tuner.compiler.lookup import choose, insist, look_up
from tuner.core.errors import InputError
from tuner.core.target import TargetLike
from tuner.db.address import default_address
from tuner.log_protocol import Answer
from tuner.logs import LogLike, open_log
from tuner.ops.weighted import WeightedOp
from tuner.ops.workload import Workload
from tuner.runtime.devices import resolve
from tuner.schedule import Schedule
from tuner.templates.catalog import Catalog

Choice = tuple[Catalog, Schedule]


def tuned_as(workload: Workload) -> Workload:
    """The workload whose schedule a node runs. An epilogue hardly changes which one is best."""
    if not (isinstance(workload.fields, WeightedOp) and workload.fields.epilogue):
        return workload
    return Workload.from_dict({"op": workload.op, **workload.fields.without_epilogue().identity()})


class Scheduler:
    def __init__(
        self,
        target: TargetLike,
        db: LogLike = None,
        lock: str | os.PathLike[str] | None = None,
        strict: bool = False,
        record_misses: bool = False,
    ) -> None:
        self._db, self.lock = default_address() if db is None else db, None
        self.strict, self._record_misses = strict, record_misses
        if lock is None:
            with open_log(self._db) as log:
                self.target = resolve(target, log)
            return
        if db is not None or record_misses:
            raise InputError("a build from a lock file takes no log, and so records no misses")
        from tuner.compiler.lock import Lock  # its models are slow to define

        self.lock = Lock(lock)
        self.target = self.lock.target(target)

    def typical(self, sizes: Any, shapes: Any) -> tuple[Any, Any]:
        """The typical sizes and shapes that the caller gives, or else those of the lock file."""
        if self.lock and not sizes and not shapes:
            return self.lock.sizes, self.lock.shapes
        return sizes, shapes

    def choose(self, workloads: Iterable[Workload]) -> dict[Workload, Choice]:
        """In one look-up. Workloads that no template can compute are left out."""
        catalogs = self._catalogs(workloads)
        schedules = {c: choose(c, Answer(None)) for c in catalogs if c.space.size == 1}
        tunable = [catalog for catalog in catalogs if catalog not in schedules]
        if self.lock:
            schedules |= {c: self.lock.schedule(c, self.strict) for c in tunable}
            insist(schedules.values() if self.strict else ())
        elif tunable:
            with open_log(self._db) as log:
                found = look_up(tunable, log, self.strict, self._record_misses)
            schedules.update(zip(tunable, found, strict=True))
        return {catalog.workload: (catalog, schedules[catalog]) for catalog in catalogs}

    def choose_for_nodes(self, workloads: Iterable[Workload]) -> dict[Workload, Choice]:
        """As `choose`, but a layer with an epilogue gets the schedule of the layer alone."""
        plain = {workload: tuned_as(workload) for workload in workloads}
        choices = self.choose(plain.values())
        for workload in plain.keys() - plain.values():
            choices[workload] = Catalog(workload, self.target), choices[plain[workload]][1]
        return {workload: choices[workload] for workload in plain if workload in choices}

    def untuned(self, workloads: Iterable[Workload]) -> set[Workload]:
        """Those that a strict build would refuse. It warns of nothing, and records no miss."""
        tunable = [catalog for catalog in self._catalogs(workloads) if not catalog.former_kernel]
        if self.lock or not tunable:
            schedules = [self.lock.schedule(catalog) for catalog in tunable if self.lock]
        else:
            with open_log(self._db) as log:
                answers = log.find([catalog.workload for catalog in tunable], self.target)
            schedules = [*map(choose, tunable, answers)]
        return {schedule.workload for schedule in schedules if schedule.source != "exact"}

    def _catalogs(self, workloads: Iterable[Workload]) -> list[Catalog]:
        return [*filter(None, (Catalog.if_any(w, self.target) for w in dict.fromkeys(workloads)))]
