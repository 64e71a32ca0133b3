"""The launches of `cuda`, whose docstring shows the loop nest."""

import itertools
import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tuner.codegen import expressions as e
from tuner.codegen.builder import Builder
from tuner.codegen.expressions import Condition, Index
from tuner.codegen.tensor import Tensor
from tuner.ops.formulas.indices import Axis, Linear
from tuner.ops.formulas.terms import Source, Stage, Term, rewritten
from tuner.templates.formulas.emitter import Emitter
from tuner.templates.formulas.guards import settled
from tuner.templates.formulas.reductions import GpuReductions
from tuner.templates.formulas.staging import Band, StagedReduction, stageable_reads

_THREADS_ACROSS = 16  # a block that stages its operands


def tile_of(stage: Stage, own: Mapping[str, int]) -> list[int]:
    """A thread's cells along each axis. `own` holds the stage's knobs."""
    sizes = [*[1] * len(stage.axes), own.get("rows", 1), own.get("columns", 1)]
    return sizes[len(sizes) - len(stage.axes) :]


def _block(own: Mapping[str, int]) -> tuple[int, int]:
    """The threads down and across a block that stages its operands."""
    return own["threads"] // _THREADS_ACROSS, _THREADS_ACROSS


def shared_floats(stage: Stage, own: Mapping[str, int]) -> int:
    if not own.get("depth"):
        return 0
    sides = zip(stage.axes[-2:], _block(own), tile_of(stage, own)[-2:], strict=False)
    lengths = {axis: threads * cells + 1 for axis, threads, cells in sides}
    return own["depth"] * sum(lengths[axis] for axis in stageable_reads(stage).values())


class _Cell(NamedTuple):
    """One of a thread's elements: where it is stored, and the values of its axes."""

    at: list[Index]
    values: dict[Axis, Linear]


def write_plain(
    k: Builder, stage: Stage, tensors: dict[Source, Tensor], own: Mapping[str, int]
) -> None:
    threads, team, tile = own.get("threads", 128), own.get("team", 1), tile_of(stage, own)
    grid = [e.ceil_div(k.index_of(n), size) for n, size in zip(stage.shape, tile, strict=True)]
    total, teams = math.prod(grid), threads // team
    for (block,) in k.parallel(e.ceil_div(total, teams), block=threads):
        emitter = Emitter(k, tensors, GpuReductions(own.get("unroll", 1), team))
        number = k.let(block * teams + k.thread // team, "number")
        # Threads past the end repeat the last, so that a warp stays in step.
        place = k.unravel(e.minimum(number, total - 1), *grid)
        # A thread's cells lie a whole grid apart, which leaves its neighbours beside it.
        choices = [
            [_cell(emitter, axis, first + cell * step, size > 1) for cell in range(size)]
            for axis, first, step, size in zip(stage.axes, place, grid, tile, strict=True)
        ]
        is_own = (number < total) & e.equal(k.thread % team, 0)
        _write_cells(emitter, stage, stage.body, choices, is_own)


def write_staged(
    k: Builder, stage: Stage, tensors: dict[Source, Tensor], own: Mapping[str, int]
) -> None:
    """A block computes a rectangle of the last two axes."""
    *leading, down, across = stage.axes
    threads, tile = _block(own), tile_of(stage, own)[-2:]
    sides = [*zip((down, across), threads, tile, strict=True)]
    grid = [e.ceil_div(k.index_of(axis.extent), n * cells) for axis, n, cells in sides]
    extents = [k.index_of(axis.extent) for axis in leading]
    for place in k.parallel(*extents, *grid, block=own["threads"]):
        bands = [
            Band(axis, Axis("within", n * cells), k.let(block * n * cells, "start"), n * cells)
            for (axis, n, cells), block in zip(sides, place[-2:], strict=True)
        ]
        # The leading axes are the same for the whole block, so they are filled in first.
        emitter = Emitter(k, tensors, GpuReductions(1))
        choices = [[_cell(emitter, a, i, False)] for a, i in zip(leading, place, strict=False)]
        fixed = {axis: index for (cell,) in choices for axis, index in cell.values.items()}
        plane = replace(stage, body=rewritten(stage.body, fixed))
        staged, body = StagedReduction.of(plane, bands, own["depth"], own["threads"], own["unroll"])
        emitter.reductions = staged
        firsts = k.unravel(k.thread, *threads)
        for band, first, step in zip(bands, firsts, threads, strict=True):
            choices.append([])
            for offset in range(0, band.length, step):
                cell = _cell(emitter, band.axis, band.start + first + offset, True)
                cell.values[band.within] = emitter.variable(band.within, first + offset)
                choices[-1].append(cell)
        _write_cells(emitter, stage, body, choices, True)


def _cell(emitter: Emitter, axis: Axis, index: Index, may_overhang: bool) -> _Cell:
    """Along one axis. One past the end repeats the last, and is not stored."""
    k = emitter.k
    index = k.let(index, axis.name)
    held = k.let(e.minimum(index, k.index_of(axis.extent) - 1)) if may_overhang else index
    return _Cell([index], {axis: emitter.variable(axis, held)})


def _write_cells(
    emitter: Emitter, stage: Stage, body: Term, choices: Sequence[list[_Cell]], is_own: Condition
) -> None:
    """Compute and store a thread's cells of a stage. `choices` are its cells along each axis."""
    k, body = emitter.k, settled(body)
    cells = [
        _Cell([i for part in parts for i in part.at], dict(ChainMap(*(p.values for p in parts))))
        for parts in itertools.product(*choices)
    ]
    terms = [rewritten(body, cell.values) for cell in cells]
    emitter.reduce(terms)
    for cell, term in zip(cells, terms, strict=True):
        value, is_stored = emitter.value(term), is_own
        for index, extent in zip(cell.at, stage.shape, strict=True):
            is_stored = is_stored & (index < k.index_of(extent))
        with k.when(is_stored):
            emitter.tensors[stage].store(*cell.at, value=e.cast(value, stage.dtype))
