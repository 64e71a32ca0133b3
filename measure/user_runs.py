"""One run of a user's kernel or reference on the samples, and all that it left."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tuner.core.blame import describe_error
from tuner.core.errors import CompileError, TunerError, TuningError
from tuner.core.op import Array
from tuner.measure.oracle import WrongResultError
from tuner.measure.sample_memory import SampleMemory
from tuner.user_code.arrays import address, array_type, attributes_of, to_numpy
from tuner.user_code.code import Call
from tuner.user_code.samples import Samples

_JIT_PACKAGES = ("numba", "triton", "cupy")


class RaisedError(Exception):
    """A user's Python code raised while it ran."""


class Outcome(NamedTuple):
    arrays: list[Array]  # each of the samples' arrays, until the next run
    returned: list[Array]
    returned_arguments: set[int]  # the numbers of the samples' arrays that were among those


Run = Callable[[Callable[[int, Array], None]], Outcome]
"""Runs once. The function given may first change each output, by its number in the samples."""


def runner(
    samples: Samples, memory: SampleMemory, bind: Callable[[Call], Callable[[], Any]]
) -> Run:
    """Return a function that resets the samples, runs on them once, and gives the outcome.

    `bind` gives a function that runs on some arguments, and returns once its work is done.
    """

    def run(prepare: Callable[[int, Array], None]) -> Outcome:
        memory.reset(prepare)
        call = memory.call()
        lists = [(v, v.copy()) for v in (*call.args, *call.kwargs.values()) if _is_plain_list(v)]
        values = list(_leaves(call_users(bind(call))))
        if any(now != then for now, then in lists):
            problem = "a list among the arguments is changed, and only arrays can be checked"
            raise TuningError(f"{problem} and restored; pass an array")
        after = memory.read()
        if label := memory.stray_write(after):
            raise WrongResultError(f"the kernel wrote outside {label}")
        places = {address(value) for value in values if array_type(value)}
        return Outcome(
            [memory.view(after, array) for array in samples.arrays],
            [to_numpy(v, like) if (like := array_type(v)) else np.asarray(v) for v in values],
            {n for n, array in enumerate(samples.arrays) if memory.address_of(array) in places},
        )

    return run


def call_users(function: Callable[[], Any]) -> Any:
    """Call it, and turn what it raises into a trial's cause. A JIT's errors are compile errors."""
    try:
        return function()
    except (TunerError, MemoryError):
        raise
    except Exception as error:
        is_jits = type(error).__module__.partition(".")[0] in _JIT_PACKAGES
        raise (CompileError if is_jits else RaisedError)(describe_error(error)) from None


def _leaves(value: Any, seen: tuple[int, ...] = ()) -> Iterator[Any]:
    """Yield the arrays, numbers and text in a result. Nothing else in it can be compared."""
    if (
        array_type(value)
        or isinstance(value, bool | int | float | complex | np.generic | str | bytes)
        or (_is_plain_list(value) and value)
    ):
        yield value
    elif isinstance(value, Mapping):
        for key in sorted(value, key=repr):
            yield from _leaves(value[key], seen)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item, seen)
    elif hasattr(value, "__array__"):
        yield np.asarray(value)
    elif isinstance(value, set | frozenset):
        yield from _leaves(sorted(value, key=repr))
    elif hasattr(value, "toarray"):  # a sparse matrix
        yield value.toarray()
    elif id(value) not in seen:
        yield from _leaves(attributes_of(value), (*seen, id(value)))


def _is_plain_list(value: Any) -> bool:
    return isinstance(value, list | bytearray) and all(type(item) in (int, float) for item in value)
