"""Any formula on a CPU. Each stage that is not inlined gets a register tile.

    for block in parallel(the axes that a group of stages shares, by `height` and `width` tiles):
        for stage in group:                         # those placed at "tile" fill the task's scratch
            for rows, columns in the stage's part of the block:     # `outer` is outermost
                panel = the operand that the rows share, if `pack`
                for step in each reduction by unroll:
                    tile[rows, columns] += the term there
                stage[rows, columns] = its element, from the totals

`vector` is the axis of the columns, or "sum": the cells are then scalars, and vectors run along
each reduction. What a loop leaves unchanged is computed before it. A reduction's `inner` axis is
unrolled whole if it is short, and the rows then share the loads of a sliding window.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from tuner.codegen.builder import Builder
from tuner.core.fields import known
from tuner.core.space import Config
from tuner.ops.formulas.indices import Axis
from tuner.ops.formulas.terms import Formula, Stage, reads_of, reductions_of, volume
from tuner.templates.cpu.blocking import MAX_STAGED_BYTES, too_many_registers
from tuner.templates.formulas.choices import FormulaTemplate, defined_op, settings
from tuner.templates.formulas.cpu_kernel import Nest, Schedule, write_nests
from tuner.templates.formulas.placement import grouped
from tuner.templates.formulas.tiles import Tile
from tuner.templates.knob import Knob
from tuner.templates.sizes import FLOAT_BYTES, at_most, count, even_sizes, filled, powers_of_two

_ALONG_THE_SUM = "sum"
_WORK_A_TASK = 4000  # cycles, which hide the cost of starting it
_USUAL_BLOCK = 8  # elements of the axes that a group shares
_FEW_RESULTS = 2  # for each thread; with fewer, the threads divide the reduction instead


class CpuFormula(FormulaTemplate):
    name = "tuner.cpu_formula"

    @classmethod
    def takes_op(cls, op: str) -> bool:
        return (found := defined_op(op)) is not None and found.has_knobs

    def own_knobs(self) -> dict[str, Knob]:
        widest = self.device.lanes
        widths = [lanes for lanes in (4, 8, 16) if widest // 2 <= lanes <= widest]
        return {"lanes": Knob("values in a vector", widths, default=max)}

    def places(self, stage: Stage) -> list[str]:
        if not stage.axes:
            return ["stored"]
        return ["tile", "stored"] if stage.name in self._usually_tiled else ["stored", "tile"]

    def parts(self, stage: Stage, length: int) -> Knob | None:
        if self.threads == 1 or not self._has_few_results(stage) or length < 2 * self.threads:
            return None
        values = [parts for n in (1, 2, 4, 8) if (parts := n * self.threads) <= length]
        (whole,) = reductions_of(stage.body)
        usual = next((parts for parts in values[::-1] if length % parts == 0), values[0])
        is_long = volume({*whole.axes, *whole.over}) >= 16 * _WORK_A_TASK
        return Knob("parts of its reduction, for threads", [1, *values], usual if is_long else 1)

    def stage_knobs(self, stage: Stage) -> dict[str, Knob]:
        costs = {tile: tile.cost(self.device.lanes) for tile in self._tiles(stage)}
        tiles = [tile for tile, cost in costs.items() if cost.registers <= self.device.registers]
        # Tiles that are too few for the threads leave some idle.
        usual = min(tiles, key=lambda t: costs[t].cycles / filled(_tile_count(t), self.threads))
        height, width = self._usual_block(usual)
        longest = max(known(stage.shape), default=1)
        blocks = powers_of_two(1, longest)

        def knob(meaning: str, choice: Any) -> Knob:
            return Knob(meaning, sorted({*map(choice, tiles)}), default=choice(usual))

        knobs = {
            "vector": knob("the axis that vectors run along", _vector_name),
            "columns": knob("vectors across the register tile", lambda tile: tile.columns),
            "down": knob("the axis of the tile's rows", lambda tile: _name(tile.row_axis)),
            "rows": knob("rows of the register tile", lambda tile: tile.rows),
            "height": Knob("tiles down a block", blocks, default=at_most(height)),
            "width": Knob("tiles across a block", blocks, default=at_most(width)),
        }
        if reductions_of(stage.body):
            is_scalar, is_packed = usual.lanes == 1, self._keeps_a_panel(usual)
            knobs |= {
                "unroll": Knob("steps of a sum in one trip", [1, 2, 4], 4 if is_scalar else 2),
                "inner": knob("the innermost axis of a reduction", lambda tile: tile.inner),
                "pack": knob("copy the operand that rows share into panels", lambda t: t.packs),
                "outer": Knob(
                    "the outer loop", ["rows", "columns"], "columns" if is_packed else "rows"
                ),
            }
        return knobs

    def violation(self, config: Config) -> str | None:
        if (nests := self._nests(self.placed(config), config)) is None:
            return "a stage is computed for each tile, but its readers do not share an axis with it"
        for nest in nests:
            if nest.scratch_bytes() > MAX_STAGED_BYTES:
                return "a tile's stages would not stay in any cache"
            for schedule in nest.schedules:
                registers = schedule.tile.cost(config.lanes).registers
                if problem := too_many_registers(registers, self.device):
                    return problem
        return None

    def features(self, config: Config) -> Mapping[str, float]:
        nests = self._nests(self.placed(config), config) or []
        cycles = [sum(s.tile.cost(config.lanes).cycles for s in n.schedules) for n in nests]
        shared = sum(
            c / filled(max(n.tasks(), 1), self.threads) for c, n in zip(cycles, nests, strict=True)
        )
        return {
            "cycles": math.log2(shared + 1),
            "balance": sum(cycles) / (shared or 1),
            "parallel_loops": len(nests),
            "tasks": math.log2(sum(nest.tasks() for nest in nests) + 1),
            "input_block_l2": max(nest.scratch_bytes() for nest in nests) / (self.device.l2 or 1),
        }

    def loop_nest(self, config: Config) -> str:
        nests = self._nests(self.placed(config), config) or []
        return "\n".join(line for nest in nests for line in nest.describe())

    def kernel(self, k: Builder, config: Config) -> None:
        formula, tensors = self.begin(k, config)
        nests = self._nests(formula, config)
        if nests is None:  # the typical sizes made two extents equal, and a call may not
            nests = self._nests(formula, config, tiled=frozenset())
        assert nests is not None
        write_nests(k, formula, nests, tensors, config.lanes, self.threads)

    def _nests(
        self, formula: Formula, config: Config, tiled: frozenset[str] | None = None
    ) -> list[Nest] | None:
        if tiled is None:
            names = (stage.name for stage in formula.stages)
            tiled = frozenset(name for name in names if config.get(f"{name}_place") == "tile")
        if (groups := grouped(formula, tiled)) is None:
            return None
        return [
            Nest(group.depth, tuple(self._schedule(stage, config) for stage in group.stages))
            for group in groups
        ]

    def _schedule(self, stage: Stage, config: Config) -> Schedule:
        own = settings(config, stage)
        axes = {_name(axis): axis for axis in stage.axes}
        vector = axes.get(own.get("vector", ""))
        column_axis = vector or (stage.axes[-1] if stage.axes and own else None)
        row_axis = axes.get(own.get("down", ""))
        row_axis = None if row_axis is column_axis else row_axis
        lanes = config.lanes if vector else 1
        while (
            vector and isinstance(vector.extent, int) and lanes > 2 and lanes // 2 >= vector.extent
        ):
            lanes //= 2
        rows = min(own["rows"], _length(row_axis)) if row_axis else 1
        columns = min(own["columns"], count(_length(column_axis), lanes)) if column_axis else 1
        packs, inner = own.get("pack", False), own.get("inner", "")
        tile = Tile(stage, row_axis, rows, column_axis, columns, lanes, packs, inner)
        blocks = own.get("height", 1), own.get("width", 1)
        return Schedule(tile, *blocks, own.get("unroll", 1), own.get("outer") == "columns")

    def _tiles(self, stage: Stage) -> Iterator[Tile]:
        """The register tiles that are worth a knob's value."""
        lanes, axes = self.device.lanes, [axis for axis in stage.axes if _length(axis) > 1]
        reductions = reductions_of(stage.body)
        is_reduced, nest = bool(reductions), reductions[-1].over if reductions else ()
        inners = [axis.name for axis in nest[::-1][:2]] or [""]
        vectors: list[Axis | None] = [a for a in axes if a is axes[-1] or _length(a) >= lanes // 2]
        if is_reduced or not vectors:
            vectors.insert(0, None)
        for vector in reversed(vectors):
            across = vector or (stage.axes[-1] if stage.axes else None)
            width = min(lanes, powers_of_two(1, _length(vector))[-1])
            others: list[Axis | None] = [axis for axis in axes[::-1] if axis is not across]
            for down in (others if is_reduced else others[:1]) or [None]:
                for rows, columns, packs, inner in itertools.product(
                    even_sizes(_length(down), (1, 2, 3, 4, 6, 8, 12, 14) if is_reduced else (1, 2)),
                    even_sizes(count(_length(across), width), (1, 2, 3, 4)),
                    (False, True) if is_reduced else (False,),
                    inners if vector else inners[:1],
                ):
                    tile = Tile(stage, down, rows, across, columns, width, packs, inner)
                    if not packs or tile.packed_read:
                        yield tile

    def _keeps_a_panel(self, tile: Tile) -> bool:
        """Whether rows should pass one panel at a time. Small constant ones all stay in cache."""
        if (read := tile.packed_read) is None:
            return False
        size = math.prod(known(read.source.shape)) * FLOAT_BYTES
        return not read.source.is_constant or size > self.device.l2 / 8

    def _usual_block(self, tile: Tile) -> tuple[float, float]:
        """Tiles down and across: a packed panel serves many rows, and else a task is a few rows."""
        down, across = (
            count(_length(a), tile.size(a)) if a else 1 for a in (tile.row_axis, tile.column_axis)
        )
        total, cycles = _tile_count(tile), tile.cost(self.device.lanes).cycles
        is_shared = self.threads > 1 and cycles > _WORK_A_TASK / 4
        most = max(total / (4 * self.threads if is_shared else 1), 1)
        if self._keeps_a_panel(tile):
            return min(2 * down, 32, most), 1
        wanted = min(_WORK_A_TASK * total / cycles, most)
        return wanted / across, (2 * across if most >= across else wanted)

    def _has_few_results(self, stage: Stage) -> bool:
        """Neighbours that are summed as one vector count as one."""
        lasts = (r.at[-1] for w in reductions_of(stage.body) for r in reads_of(w.body) if r.at)
        is_vector = bool(stage.axes) and any(stage.axes[-1] in index.axes for index in lasts)
        results = volume(stage.axes) / (self.device.lanes if is_vector else 1)
        return results < _FEW_RESULTS * self.threads

    @cached_property
    def _usually_tiled(self) -> frozenset[str]:
        """The stages that are computed for each tile by default.

        Their part for a task must fit in L2, and leave enough tasks for the threads.
        """
        chosen: frozenset[str] = frozenset()
        for stage in reversed(self.usual_formula.stages):
            if stage in self.usual_formula.outputs or self._has_few_results(stage):
                continue
            groups = grouped(self.usual_formula, chosen | {stage.name}) or []
            for group in (group for group in groups if stage in group.stages):
                tasks = volume(stage.axes[: group.depth])
                values = sum(volume(member.axes[group.depth :]) for member in group.stages[:-1])
                block_bytes = _USUAL_BLOCK * values * FLOAT_BYTES
                if tasks >= _USUAL_BLOCK * self.threads and block_bytes <= self.device.l2 / 2:
                    chosen |= {stage.name}
        return chosen


def _tile_count(tile: Tile) -> int:
    return math.prod(count(_length(axis), tile.size(axis)) for axis in tile.stage.axes)


def _length(axis: Axis | None) -> int:
    """Return the extent to plan for. A run-time extent counts as a long one."""
    if axis is None:
        return 1
    return max(axis.extent, 1) if isinstance(axis.extent, int) else 1 << 30


def _name(axis: Axis | None) -> str:
    if axis is None:
        return "none"
    return f"{axis.name}_" if axis.name in (_ALONG_THE_SUM, "none") else axis.name


def _vector_name(tile: Tile) -> str:
    return _name(tile.column_axis) if tile.lanes > 1 else _ALONG_THE_SUM
