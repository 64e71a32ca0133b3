"""A copy of a call's arguments, from which they can be made again as often as needed.

Arrays keep their strides, their alignment and any memory that they share.
"""

import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tuner.core.errors import ArrayError
from tuner.core.op import Array
from tuner.user_code.arrays import ArrayType, address, arrays_in, read_bytes
from tuner.user_code.code import Call, Named
from tuner.user_code.pickling import CodePickler


class Block(NamedTuple):
    """The memory of one array, or of several that overlap."""

    content: Array
    address: int  # where the user had it
    is_on_gpu: bool


class SampleArray(NamedTuple):
    """One array among the samples. `offset` is that of its first element, in its block."""

    label: str
    arguments: frozenset[str]  # the names of those that hold it
    type: ArrayType
    block: int
    offset: int


@dataclass(frozen=True)
class Samples:
    names: tuple[str, ...]
    blocks: list[Block]
    arrays: list[SampleArray]
    _pickled: bytes  # the call, with each array's number in its place

    @classmethod
    def of(cls, call: Call, named: Named) -> "Samples":
        found: dict[int, tuple[str, Any, ArrayType]] = {}
        holders: dict[int, set[str]] = {}
        for name, value in named.items():
            for label, array, like in arrays_in(value, name):
                if like.reach:
                    found.setdefault(id(array), (label, array, like))
                    holders.setdefault(id(array), set()).add(name)
        spans = _merged([_span(array, like) for _, array, like in found.values()])
        blocks = [
            Block(read_bytes(start, stop - start, gpu), start, gpu) for gpu, start, stop in spans
        ]
        arrays = []
        for key, (label, array, like) in found.items():
            own = _span(array, like)
            block = max(n for n, span in enumerate(spans) if span[:2] <= own[:2])
            offset = address(array) - blocks[block].address
            arrays.append(SampleArray(label, frozenset(holders[key]), like, block, offset))
        return cls(tuple(named), blocks, arrays, _pickle(call, list(found)))

    def call(self, make: Callable[[SampleArray], Any]) -> Call:
        """Return the arguments, with these arrays and a fresh copy of everything else."""
        arrays = list(map(make, self.arrays))

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, number: int) -> Any:
                return arrays[number]

        call: Call = Unpickler(io.BytesIO(self._pickled)).load()
        return call


def _span(array: Any, like: ArrayType) -> tuple[bool, int, int]:
    return like.is_on_gpu, address(array) + like.reach.start, address(array) + like.reach.stop


def _merged(spans: Sequence[tuple[bool, int, int]]) -> list[tuple[bool, int, int]]:
    merged: list[tuple[bool, int, int]] = []
    for is_on_gpu, start, stop in sorted(spans):
        if merged and merged[-1][0] == is_on_gpu and start < merged[-1][2]:
            merged[-1] = is_on_gpu, merged[-1][1], max(stop, merged[-1][2])
        else:
            merged.append((is_on_gpu, start, stop))
    return merged


def _pickle(call: Call, array_ids: Sequence[int]) -> bytes:
    numbers = {key: number for number, key in enumerate(array_ids)}

    class Pickler(CodePickler):
        def persistent_id(self, value: Any) -> int | None:
            return numbers.get(id(value))

    try:
        Pickler(file := io.BytesIO()).dump(call)
    except Exception as error:  # an argument may be anything
        raise ArrayError(
            f"the arguments cannot be copied to the measuring process: {error}"
        ) from None
    return file.getvalue()
