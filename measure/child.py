"""The measuring process: it answers one JSON request a line, until its parent goes."""

import gc
import json
import math
import os
import resource
import sys
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tuner.core.blame import describe_error
from tuner.core.errors import ConfigError, DeviceError, DeviceMemoryError, TuningError
from tuner.core.target import ResolvedTarget
from tuner.core.trial import Cold, Status
from tuner.measure import builds
from tuner.measure.bench import Bench
from tuner.measure.fitness import tensor_bytes
from tuner.measure.oracle import Oracle, WrongResultError
from tuner.measure.pinning import spread_threads
from tuner.measure.user_bench import UserBench
from tuner.measure.user_runs import RaisedError
from tuner.runtime.backend import Stopwatch, Timer
from tuner.runtime.backends import backend_of
from tuner.templates.catalog import Catalog
from tuner.user_code.template import user_template

_SAMPLE_SECONDS = 1e-3  # long enough to hide the clock and the call into the native loop
_TRIAL_SECONDS = 8e-3
_MIN_SAMPLES = 3
_MAX_SAMPLES = 9
_WARM_UP_CALLS, _WARM_UP_SECONDS = 10, 6e-3  # whichever ends first
_KEPT_TENSOR_BYTES = 24 << 20  # of prepared workloads; checking keeps about five copies of each
_OBJECTS_A_COLLECTION = 20_000  # a kernel's IR is many objects, nearly all alive until it is built
_CONTENDER_RATIO = 0.78  # of the cut-off, and so about the best: only these get every sample
_CERTAIN_LOSS_RATIO = 2  # a time over the cut-off, which no drift of the machine would explain
_CONTROL_RETRY_RATIO = 1.03  # the control's time over its best, from which it is timed again


@dataclass
class _Prepared:
    """What is kept of a workload from one trial to the next."""

    bench: Bench | UserBench
    warms_up: bool
    control: tuple[Timer, int] | None = None
    best_control: float = math.inf


class Session:
    """The state of the measuring process. Each public method answers a request."""

    def __init__(self) -> None:
        self._kept: dict[Catalog, _Prepared] = {}  # the one that was used last comes last
        self._loaded: list[tuple[Timer, int]] = []

    def open(self, catalog: str) -> None:
        """Take up a workload, far enough to generate its code."""
        self._catalog = builds.catalog_from(catalog)

    def prepare(self, cold_cache: Cold) -> bool:
        """Compute the open workload's reference, unless it is kept. Return if it has a control."""
        catalog, kept = self._catalog, self._kept.pop(self._catalog, None)
        # Other workloads' memory goes before this one's comes.
        self.clear()
        while self._kept and sum(map(_kept_bytes, [*self._kept, catalog])) > _KEPT_TENSOR_BYTES:
            del self._kept[next(iter(self._kept))]
        if kept is None:
            kept = _Prepared(_bench(catalog, cold_cache), warms_up=cold_cache is not True)
        self._kept[catalog] = kept
        return kept.control is not None

    def clear(self) -> None:
        self._loaded = []

    def fingerprint(self, config: dict[str, Any]) -> str:
        """Return a hash of the code that a config generates."""
        return builds.fingerprint(self._catalog, config)

    def build(self, catalog: str, config: dict[str, Any], known: list[str]) -> dict[str, Any]:
        return builds.build(builds.catalog_from(catalog), config, known)

    def adopt(self, kernel: str) -> None:
        """Take the results of a user's kernel, in this config, for the right ones."""
        bench = self._prepared.bench
        assert isinstance(bench, UserBench)
        bench.adopt(*builds.unpack(kernel))

    def load(self, kernel: str) -> int:
        """Verify a built candidate, and find how many calls make a sample. Returns its number."""
        bench = self._prepared.bench
        timer, most = bench.verify(*builds.unpack(kernel)), bench.max_calls
        if self._catalog.target.threads > 1:
            spread_threads()
        calls, seconds = 1, timer(1)
        while calls * seconds < _SAMPLE_SECONDS / 2 and calls < most:
            calls = min(math.ceil(_SAMPLE_SECONDS / max(seconds, 1e-9)), most)
            seconds = timer(calls)
        self._loaded.append((timer, calls))
        return len(self._loaded) - 1

    def make_control(self, candidate: int) -> None:
        """Time this candidate beside each later trial, to show how fast the machine is then."""
        self._prepared.control = self._loaded[candidate]
        self._prepared.best_control = self.turn(candidate)

    def turn(self, candidate: int) -> float:
        """Take one sample of a candidate that has run before, in turn with other kernels."""
        timer, calls = self._loaded[candidate]
        timer(max(calls // 4, 1))  # refills the caches that another kernel used
        return timer(calls)

    def samples(self, candidate: int, cutoff: float | None) -> tuple[list[float], bool, Any]:
        """Time a trial. Return its samples, whether they were cut short for being over `cutoff`,
        and the control's time."""
        prepared, (timer, calls) = self._prepared, self._loaded[candidate]
        samples = [_first_sample(timer, calls) if prepared.warms_up else timer(calls)]
        if cutoff is not None and samples[0] > _CERTAIN_LOSS_RATIO * cutoff:
            return samples, True, None
        if cutoff is not None and samples[0] > cutoff:
            control = self._time_control(samples[0] * calls)
            if samples[0] > cutoff * (control / prepared.best_control if control else 1):
                return samples, True, control
            timer(1)  # the control has had the caches
        while len(samples) < _MIN_SAMPLES or (
            len(samples) < _MAX_SAMPLES
            and sum(samples) * calls < _TRIAL_SECONDS
            and (cutoff is None or min(samples) < _CONTENDER_RATIO * cutoff)
        ):
            samples.append(timer(calls))
        return samples, False, self._time_control(samples[0] * calls)

    def _time_control(self, sample_seconds: float) -> float | None:
        """Time the control, unless there is none or it costs more than the trial's own samples."""
        prepared, affordable = self._prepared, _MAX_SAMPLES * max(sample_seconds, _SAMPLE_SECONDS)
        if not prepared.control or prepared.best_control > affordable:
            return None
        timer, calls = prepared.control
        if (seconds := timer(calls)) > _CONTROL_RETRY_RATIO * prepared.best_control:
            # Cold caches or a hiccup in the control alone must not flatter the candidate.
            seconds = min(seconds, timer(calls))
        prepared.best_control = min(prepared.best_control, seconds)
        return seconds

    @property
    def _prepared(self) -> _Prepared:
        return self._kept[self._catalog]


def _bench(catalog: Catalog, cold_cache: Cold) -> Bench | UserBench:
    if template := user_template(catalog):
        return UserBench(template, cold_cache)
    oracle, target = Oracle(catalog.workload.fields), catalog.target
    return Bench(oracle, target, stopwatch=_stopwatch(target, cold_cache))


def _kept_bytes(catalog: Catalog) -> float:
    """The samples of a user's kernel may be of any size, so nothing is kept beside them."""
    return math.inf if catalog.workload.is_users_kernel else tensor_bytes(catalog)


@lru_cache(maxsize=1)
def _stopwatch(target: ResolvedTarget, cold_cache: Cold) -> Stopwatch[Any]:
    return backend_of(target.device).stopwatch(target, cold_cache)


def _first_sample(timer: Timer, calls: int) -> float:
    """Take a new kernel's first sample. Building and checking it have emptied the caches, and until
    several calls have refilled them it may take twice its time, and would be cut short for that."""
    sample, spent = timer(calls), 0.0
    for _ in range(_WARM_UP_CALLS // calls):
        if (spent := spent + sample * calls) > _WARM_UP_SECONDS:
            break
        sample = timer(calls)
    return sample


def answer(session: Session, request: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"result": getattr(session, request["method"])(**request["arguments"])}
    except ConfigError as error:
        return {"status": Status.INVALID, "message": str(error)}
    except WrongResultError as error:
        return {"status": Status.WRONG_RESULT, "message": str(error)}
    except (DeviceMemoryError, TuningError) as error:
        return {"trouble": str(error)}  # the machine's or the run's, and not the candidate's
    except (DeviceError, RaisedError) as error:
        return {"status": Status.CRASH, "message": str(error)}
    except MemoryError:
        return {"status": Status.CRASH, "message": "out of memory"}
    except Exception as error:  # a template or a reference is anybody's code
        return {"status": Status.COMPILE_ERROR, "message": describe_error(error)}


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Whatever a template prints must not pass for an answer.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    gc.freeze()
    gc.set_threshold(_OBJECTS_A_COLLECTION)
    session = Session()
    for line in sys.stdin:
        print(json.dumps(answer(session, json.loads(line))), file=answers, flush=True)
