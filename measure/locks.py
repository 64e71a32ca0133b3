"""Locks that keep two measurements on one host off the same cores or GPU."""

import fcntl
import os
import threading
from collections.abc import Iterator, Mapping
from concurrent import futures
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tuner.core.errors import TuningError
from tuner.core.target import ResolvedTarget
from tuner.measure.watchdog import POLL_SECONDS, Watchdog
from tuner.runtime.cpu.host import allowed_cores, timing_cores
from tuner.runtime.cuda.gpu import gpu_for

# Not the temporary folder of the moment: every user and shell of a host must find the same one.
_DEFAULT_FOLDER = "/tmp/tuner-locks"


def lock_folder() -> Path:
    return Path(os.environ.get("TUNER_LOCK_DIR") or _DEFAULT_FOLDER)


@contextmanager
def exclusive(
    target: ResolvedTarget, folder: Path, watchdog: Watchdog
) -> Iterator[list[int] | None]:
    """Hold what a target times on. Yields the CPUs to stay on, if it is a CPU."""
    if target.device.gpu:
        with ExitStack() as held:
            # By bus address: CUDA_VISIBLE_DEVICES numbers one GPU differently for each process.
            name = f"gpu-{gpu_for(target).bus_id.lower()}"
            take_lock(held, folder, name, wait=True, watchdog=watchdog)
            yield None
    else:
        with exclusive_cores(target.threads, folder, watchdog) as cpus:
            yield cpus


@contextmanager
def exclusive_cores(
    count: int, folder: Path, watchdog: Watchdog | None = None
) -> Iterator[list[int]]:
    """Hold `count` physical cores, free ones if there are any, and yield a CPU on each."""
    cores = timing_cores(count)
    with ExitStack() as held:
        free = take_idle_cores(held, count, folder, cores)
        if len(free) < count:
            # Everyone waits empty-handed and then takes cores in one order, so none deadlocks.
            held.close()
            free = []
            for core in sorted(cores, reverse=True)[:count]:
                take_lock(held, folder, f"core-{core}", wait=True, watchdog=watchdog)
                free.append(cores[core])
        yield free


def take_idle_cores(
    held: ExitStack, most: int, folder: Path, cores: Mapping[int, int] | None = None
) -> list[int]:
    """Hold physical cores that nobody has, without waiting. Returns a CPU on each."""
    cpus: list[int] = []
    # The last cores first: the system's own work tends to land on the first.
    for core, cpu in sorted((cores or allowed_cores()).items(), reverse=True):
        if len(cpus) < most and take_lock(held, folder, f"core-{core}", wait=False):
            cpus.append(cpu)
    return cpus


def take_lock(
    held: ExitStack, folder: Path, name: str, wait: bool, watchdog: Watchdog | None = None
) -> bool:
    """The system drops the lock when `held` closes, or when this process dies."""
    descriptor = _open(folder, name)
    held.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if not wait:
            return False
        _wait_for(descriptor, watchdog or Watchdog())
    return True


def _wait_for(descriptor: int, watchdog: Watchdog) -> None:
    """A thread does the waiting, which cannot be interrupted; polling would seldom get a turn.

    It locks a copy of the descriptor, so a lock that comes too late goes again at once.
    """
    outcome: futures.Future[None] = futures.Future()

    def lock(copy: int) -> None:
        try:
            fcntl.flock(copy, fcntl.LOCK_EX)
            outcome.set_result(None)
        except OSError as error:
            outcome.set_exception(error)
        finally:
            os.close(copy)

    threading.Thread(target=lock, args=(os.dup(descriptor),), daemon=True).start()
    with watchdog.queueing():
        while not futures.wait([outcome], POLL_SECONDS).done:
            watchdog.check()
    outcome.result()


def _open(folder: Path, name: str) -> int:
    path = folder / f"{name}.lock"
    try:
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            folder.chmod(0o1777)
        with suppress(FileExistsError):
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
            os.fchmod(descriptor, 0o444)  # whatever the umask, other users must open it too
            return descriptor
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    except OSError as error:
        problem = f"cannot use the lock {path}: {error.strerror}"
        raise TuningError(f"{problem}; set TUNER_LOCK_DIR to a writable folder") from None
