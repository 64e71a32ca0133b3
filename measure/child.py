"""The measuring process: it answers one JSON request a line, until its parent goes."""

import ctypes
import json
import math
import os
import resource
import signal
import sys
import threading
import time
from importlib import import_module
from typing import Any

from tuner.core.device import Device
from tuner.core.errors import ConfigError
from tuner.core.target import ResolvedTarget
from tuner.core.trial import Status
from tuner.core.workload import Workload
from tuner.measure.cpu_bench import CpuBench, Timer
from tuner.measure.oracle import Oracle, WrongResultError
from tuner.templates.catalog import Catalog

_SAMPLE_SECONDS = 1e-3  # long enough to hide the clock and the call into the native loop
_TRIAL_SECONDS = 8e-3
_FEWEST_SAMPLES = 3
_MOST_CALLS = 1_000_000
_SET_PARENT_DEATH_SIGNAL = 1


class Session:
    """Each public method is a request."""

    def prepare(
        self, workload: dict[str, Any], device: dict[str, Any], threads: int, modules: list[str]
    ) -> None:
        for module in modules:
            import_module(module)
        target = ResolvedTarget(Device.from_dict(device), threads)
        self.clear()
        self._catalog = Catalog(Workload.from_dict(workload), target)
        self._bench = CpuBench(Oracle(self._catalog.workload.fields), target)

    def clear(self) -> None:
        self._loaded: list[tuple[Timer, int]] = []

    def load(self, config: dict[str, Any]) -> int:
        """Build, verify and warm up a candidate. Returns its number."""
        timer = self._bench.load(self._catalog.program(self._catalog.check(config)))
        calls, seconds = 1, timer(1)
        while calls * seconds < _SAMPLE_SECONDS / 2 and calls < _MOST_CALLS:
            calls = min(math.ceil(_SAMPLE_SECONDS / max(seconds, 1e-9)), _MOST_CALLS)
            seconds = timer(calls)
        self._loaded.append((timer, calls))
        return len(self._loaded) - 1

    def turn(self, candidate: int) -> float:
        """One sample, once the candidate has its caches back from the one before."""
        timer, calls = self._loaded[candidate]
        timer(max(calls // 4, 1))
        return timer(calls)

    def samples(self, candidate: int, cutoff: float | None) -> tuple[list[float], bool]:
        """A trial's samples, and whether they were cut short for being over `cutoff`."""
        timer, calls = self._loaded[candidate]
        samples = [timer(calls)]
        while len(samples) < _FEWEST_SAMPLES or sum(samples) * calls < _TRIAL_SECONDS:
            if cutoff is not None and min(samples) > cutoff:
                return samples, True
            samples.append(timer(calls))
        return samples, False


def answer(session: Session, request: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"result": getattr(session, request["method"])(**request["arguments"])}
    except ConfigError as error:
        return {"status": Status.INVALID, "message": str(error)}
    except WrongResultError as error:
        return {"status": Status.WRONG_RESULT, "message": str(error)}
    except MemoryError:
        return {"status": Status.CRASH, "message": "out of memory"}
    except Exception as error:  # a template or a reference is anybody's code
        return {"status": Status.COMPILE_ERROR, "message": str(error) or type(error).__name__}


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


def main(parent: int) -> None:
    die_with(parent)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Whatever a template prints must not pass for an answer.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    session = Session()
    for line in sys.stdin:
        print(json.dumps(answer(session, json.loads(line))), file=answers, flush=True)
