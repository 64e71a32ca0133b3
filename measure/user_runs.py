"""One run of a user's kernel or reference on the samples, and all that it left."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tuner.core.blame import describe_error
from tuner.core.errors import CompileError, TunerError
from tuner.core.op import Array
from tuner.measure.oracle import WrongResultError
from tuner.measure.sample_memory import Images, SampleMemory
from tuner.user_code.arrays import address, array_type, to_numpy
from tuner.user_code.code import Call
from tuner.user_code.samples import Samples

_JIT_PACKAGES = ("numba", "triton", "cupy")


class RaisedError(Exception):
    """A user's Python code raised while it ran."""


class Outcome(NamedTuple):
    arrays: list[Array]  # each of the samples' arrays, afterwards
    returned: list[Array]
    returned_arguments: set[int]  # the numbers of the samples' arrays that were among those


Run = Callable[[Callable[[int, Array], None] | None], Outcome]
"""Runs once. The function given may first change each of the samples' arrays, by its number."""


def runner(
    samples: Samples, memory: SampleMemory, bind: Callable[[Call], Callable[[], Any]]
) -> Run:
    """`bind` gives a function that runs on some arguments, and returns once its work is done."""

    def run(prepare: Callable[[int, Array], None] | None) -> Outcome:
        before: Images = memory.initial
        if prepare:
            before = [image.copy() for image in before]
            for number, array in enumerate(samples.arrays):
                prepare(number, memory.view(before, array))
        memory.write(before)
        values = list(_leaves(call_users(bind(memory.call()))))
        after = memory.read()
        if label := memory.stray_write(before, after):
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


def _leaves(value: Any) -> Iterator[Any]:
    """Yield the arrays, numbers and text in a result. Nothing else in it can be compared."""
    if (
        array_type(value)
        or isinstance(value, bool | int | float | complex | np.generic | str | bytes)
        or (isinstance(value, list) and value and all(type(item) in (int, float) for item in value))
    ):
        yield value
    elif isinstance(value, Mapping):
        for key in sorted(value, key=repr):
            yield from _leaves(value[key])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    elif hasattr(value, "__array__"):
        yield np.asarray(value)
