"""Keeps a measuring process on the cores that are locked for it."""

import itertools
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path


def pin_process(pid: int, cpus: Collection[int]) -> None:
    with suppress(OSError):
        for thread in _threads(pid):
            os.sched_setaffinity(thread, cpus)


def spread_threads() -> None:
    """Give each of this process's threads one of its CPUs.

    The system may leave two on one core for a while, where each waits a time slice for the other.
    """
    with suppress(OSError):
        threads = _threads(os.getpid())
        cpus = sorted({cpu for thread in threads for cpu in os.sched_getaffinity(thread)})
        for thread, cpu in zip(threads, itertools.cycle(cpus)):
            os.sched_setaffinity(thread, [cpu])


def _threads(pid: int) -> list[int]:
    return sorted(int(entry.name) for entry in Path(f"/proc/{pid}/task").iterdir())
