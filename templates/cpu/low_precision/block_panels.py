"""4- or 8-bit weights with scales, packed so that each lane of a vector is an output.

A lane holds a word of its weights just as the file has it. The weights are unsigned, so that a
mask takes one out. A lookup packs its table in the same way, so a tied embedding is held once.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

from tuner.codegen import expressions as e
from tuner.codegen.builder import Builder
from tuner.codegen.expressions import Index
from tuner.codegen.tensor import Tensor
from tuner.core.dtypes import INT8, INT32, UINT8
from tuner.core.fields import known
from tuner.templates.cpu.low_precision.words import WORD_BYTES
from tuner.templates.sizes import count


class BlockPanels(NamedTuple):
    """The packed weights, scales and zero points. Each is [vector, word or block, lane]."""

    words: Tensor
    scales: Tensor
    zeros: Tensor | None

    @classmethod
    def pack(cls, k: Builder, words: int, lanes: int) -> Self:
        """Pack a kernel's `weight`, `weight_scale` and `weight_zero`: `words` to an output."""
        zeros = _pack_by_block(k, given, lanes) if (given := k.get("weight_zero")) else None
        packed = _pack_words(k, k["weight"], words, lanes)
        return cls(packed, _pack_by_block(k, k["weight_scale"], lanes), zeros)

    def at(self, panel: Index) -> "BlockPanels":
        zeros = self.zeros and self.zeros.at(panel, 0, 0)
        return BlockPanels(self.words.at(panel, 0, 0), self.scales.at(panel, 0, 0), zeros)


def _pack_words(k: Builder, weight: Tensor, words: int, lanes: int) -> Tensor:
    (outputs, length), flip = known(weight.buffer.type.shape), 0x80 if weight.dtype == INT8 else 0
    with k.packing(weight, count(outputs, lanes), words, lanes, dtype=INT32) as packed:
        for panel, lane in _lanes_of(k, packed, outputs, lanes):
            for at, active in k.tiles(length, WORD_BYTES, name="byte"):
                given = weight.load(panel * lanes + lane, at, lanes=WORD_BYTES, active=active)
                word = e.bitcast(e.bitcast(given, UINT8) ^ flip, INT32)
                packed[panel, at // WORD_BYTES, lane] = word
    return packed


def _pack_by_block(k: Builder, given: Tensor, lanes: int) -> Tensor:
    outputs, blocks = (*known(given.buffer.type.shape), 1)[:2]
    with k.packing(given, count(outputs, lanes), blocks, lanes) as packed:
        for panel, lane in _lanes_of(k, packed, outputs, lanes):
            for block in k.range(blocks, name="block"):
                own = given.reshape(outputs, blocks).part(panel * lanes + lane)
                packed[panel, block, lane] = own[block]
    return packed


def _lanes_of(
    k: Builder, packed: Tensor, outputs: int, lanes: int
) -> Iterator[tuple[Index, Index]]:
    """A stage that clears each panel, and loops over those of its lanes that are outputs."""
    for (panel,) in k.parallel(packed.shape[0]):
        for row in k.range(packed.shape[1], name="row"):
            packed.store(panel, row, 0, value=e.constant(0, lanes, packed.dtype))
        for lane in k.range(e.minimum(outputs - panel * lanes, lanes), name="lane"):
            yield panel, lane
