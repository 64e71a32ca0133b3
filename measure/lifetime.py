"""Starts helper processes that never outlive their parent."""

import ctypes
import json
import os
import signal
import sys
import threading
import time

_SET_PARENT_DEATH_SIGNAL = 1
# No script of the user's runs again, so scripts need no `__main__` guard.
_BOOT = (
    "import importlib, json, sys; sys.path[:], parent, module = json.loads(sys.argv[1]); "
    "from tuner.measure.lifetime import die_with; die_with(parent); "
    "importlib.import_module(module).main()"
)


def helper_command(module: str) -> list[str]:
    """Runs a module's `main`. On Linux it also dies with the thread that starts it."""
    details = json.dumps([list(map(str, sys.path)), os.getpid(), module])
    return [sys.executable, "-P", "-c", _BOOT, details]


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
