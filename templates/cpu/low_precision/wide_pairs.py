"""The exact way for weights on which x86's pairwise product of bytes could saturate.

That product adds two terms in 16 bits. Packing marks each channel that has a pair of weights too
large for it. A tile with such a channel multiplies in 16 bits: the even terms, then the odd.
"""

from collections.abc import Iterator
from typing import Self

from tuner.codegen import expressions as e
from tuner.codegen.builder import Builder, Tile
from tuner.codegen.expressions import Index
from tuner.codegen.tensor import Tensor
from tuner.core.dtypes import INT16, INT32
from tuner.templates.cpu.low_precision.tiles import add_products
from tuner.templates.cpu.low_precision.words import IN_16_BITS, WORD_BYTES, Panels


class WidePairs:
    """Multiplies bytes as 16-bit values, which cannot saturate.

    `staged` is [thread, row, term]. Call `open` in each task.
    """

    def __init__(self, k: Builder, panels: Panels, staged: Tensor) -> None:
        self._k, self._panels, self._staged = k, panels, staged
        threads, rows, terms = staged.shape
        self._halves = k.scratch("halves", threads, rows, 2, terms // 2, dtype=INT16)

    def open(self) -> None:
        self._is_split = self._k.variable(e.constant(0, dtype=INT32), "is_split")

    def branches(self, own: Tensor, vectors: int, rows: Index) -> Iterator[Self | None]:
        """The two branches on whether these panels have wide pairs. The first yields this way."""
        with self._k.when(self._panels.has_wide_pairs(own, vectors)):
            self._split(rows)
            yield self
        with self._k.otherwise():
            yield None

    def _split(self, rows: Index) -> None:
        """Split the staged rows, unless this task has already."""
        k, size = self._k, self._panels.lanes * WORD_BYTES
        with k.when(e.equal(self._is_split, 0)):
            for row in k.range(rows, name="row"):
                for at in k.range(self._panels.words * WORD_BYTES, step=size, name="term"):
                    pairs = k.let(
                        e.bitcast(self._staged.load(k.thread, row, at, lanes=size), INT16)
                    )
                    for half, terms in enumerate((pairs & 0xFF, pairs >> 8 & 0xFF)):
                        self._halves.store(k.thread, row, half, at // 2, value=terms)
            k.assign(self._is_split, e.constant(1, dtype=INT32))

    def add(self, tile: Tile, row: Index, own: Tensor) -> None:
        k, panels, (height, vectors) = self._k, self._panels, tile.shape
        x = self._halves.part(k.thread).at(row, 0, 0)
        for word in k.range(panels.words, name="word"):
            for half in (0, 1):
                pairs = (e.bitcast(panels.load(own, v, word), INT16) for v in range(vectors))
                weights = [(both if half else both << 8) >> 8 for both in pairs]
                xs = [
                    IN_16_BITS.spread(x, i, half, 2 * word, lanes=panels.lanes)
                    for i in range(height)
                ]
                add_products(k, IN_16_BITS, tile, xs, weights)
