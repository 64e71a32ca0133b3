"""An operand's slabs in shared memory: a ring of them, each some lines of a few terms.

A line is cut into chunks of 16 bytes, and eight chunks cover the 32 banks. Each line's chunks are
rotated, so that the same chunk of eight lines in a row covers the banks too. So neither a copy
along the lines nor a read across them has a bank conflict, and no memory goes to padding.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tuner.codegen.builder import Builder
from tuner.codegen.expressions import Condition, Expr, Index, cast, constant
from tuner.codegen.gpu_operations import COPY_SIZES, copy_async
from tuner.codegen.tensor import Tensor
from tuner.codegen.values import split_constant
from tuner.core.dtypes import FLOAT32, DType
from tuner.templates.cuda.parts import lanes_of

CHUNK_BYTES = 16
_PERIOD = 8  # lines, after which the rotation repeats


class Shares(NamedTuple):
    """What one thread copies of each slab: `lanes` elements at each of its lines and terms."""

    lines: list[tuple[Index, Condition]]  # each with whether the slab has it
    terms: list[Index]
    lanes: int


class Slabs:
    def __init__(self, k: Builder, name: str, shape: tuple[int, int, int], dtype: DType) -> None:
        """Allocate the ring in shared memory.

        `shape` is the stages, the lines and the terms. A line has at most eight chunks.
        """
        self._k, self.dtype, self.chunk = k, dtype, CHUNK_BYTES // dtype.itemsize
        _, self._lines, self._depth = shape
        self._memory = k.shared(name, *shape, dtype=dtype)

    def shares(self, threads: int, lanes: int, are_terms_adjacent: bool = True) -> Shares:
        """Neighbouring threads take what is adjacent in global memory: terms, or else lines."""
        k, pieces = self._k, self._depth // lanes
        across = min(pieces, threads if are_terms_adjacent else 4)
        down = threads // across
        line, piece = k.unravel(k.thread, down, across, name="share")
        lines = [
            (line + first, first + down <= self._lines or line < self._lines - first)
            for first in range(0, self._lines, down)
        ]
        return Shares(lines, [(piece + first) * lanes for first in range(0, pieces, across)], lanes)

    def at(self, stage: Index, line: Index, chunk: Index, within: Index = 0) -> Tensor:
        chunks = self._depth // self.chunk
        # Lines a whole period apart then share their arithmetic, and differ by a displacement.
        variable, fixed = split_constant(line)
        phase = fixed % _PERIOD if variable is None else variable + fixed % _PERIOD
        rotated = (chunk + phase // (_PERIOD // chunks)) % chunks
        return self._memory.at(stage, line, rotated * self.chunk + within)

    def fill(
        self, place: tuple[Index, Index, Index], source: Tensor, lanes: int, is_inside: Condition
    ) -> None:
        """Start to copy to a stage's line and term. What is not inside becomes zero."""
        k, (stage, line, term) = self._k, place
        within = 0 if lanes == self.chunk else term % self.chunk
        destination = self.at(stage, line, term // self.chunk, within)
        if lanes * self.dtype.itemsize in COPY_SIZES:
            copy_async(k, destination, source, lanes, is_inside)
            return
        value = k.variable(constant(0, dtype=self.dtype), "single")
        with k.when(is_inside):
            k.assign(value, source[(0,) * len(source.shape)])
        destination[0, 0, 0] = value

    def floats(self, stage: Index, line: Index, step: Index, terms: int) -> Iterator[Expr]:
        """The values of a line's `step`th run of so many terms, which fill whole chunks."""
        k, chunks = self._k, terms // self.chunk
        for chunk in range(chunks):
            place = self.at(stage, line, step * chunks + chunk)
            stored = k.let(place.load(0, 0, 0, lanes=self.chunk), "operand")
            yield from (k.let(cast(value, FLOAT32), "factor") for value in lanes_of(stored))
