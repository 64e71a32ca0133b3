"""Starts helper processes that never outlive their parent."""

import ctypes
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Collection

_SET_PARENT_DEATH_SIGNAL = 1
# No script of the user's runs again, so scripts need no `__main__` guard.
_BOOT = (
    "import importlib, json, sys; sys.path[:], parent, cpus, module = json.loads(sys.argv[1]); "
    "from tuner.measure.lifetime import settle_in; settle_in(parent, cpus); "
    "importlib.import_module(module).main()"
)


def helper_command(module: str, cpus: Collection[int] = ()) -> list[str]:
    """Runs a module's `main`, on any `cpus` given. On Linux it dies with the calling thread."""
    details = json.dumps([list(map(str, sys.path)), os.getpid(), list(cpus), module])
    return [sys.executable, "-P", "-c", _BOOT, details]


def settle_in(parent: int, cpus: Collection[int]) -> None:
    die_with(parent)
    if cpus and sys.platform == "linux":
        os.sched_setaffinity(0, cpus)


def die_with(parent: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    else:
        threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
