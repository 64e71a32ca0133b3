"""Any formula on a GPU. Each stage that is not inlined is a launch.

    for thread in grid(the stage's elements / (rows x columns)), `threads` to a block:
        for step in each reduction by unroll:           # a `team` of 32 divides the steps
            tile[rows, columns] += the term there
        stage[rows, columns] = its element, from the totals

Neighbouring threads take neighbouring elements of the last axis, or of a reduction that they
share, so that their reads coalesce. With a `depth`, a block takes a rectangle of the last two axes,
and fetches so many steps of the operands that its rows or columns share into shared memory.
"""

import math
from collections.abc import Mapping

from tuner.codegen.builder import Builder
from tuner.core.device import WARP
from tuner.core.fields import known
from tuner.core.space import Config
from tuner.ops.formulas.terms import Stage, reads_of, reductions_of, volume
from tuner.templates.cuda.resources import Resources
from tuner.templates.formulas.choices import FormulaTemplate, settings
from tuner.templates.formulas.cuda_kernel import shared_floats, tile_of, write_plain, write_staged
from tuner.templates.formulas.reductions import contiguous_axis
from tuner.templates.formulas.staging import stageable_reads
from tuner.templates.knob import Knob
from tuner.templates.sizes import at_most, powers_of_two

_THREADS_A_CORE = 512  # that keep a multiprocessor busy


class CudaFormula(FormulaTemplate):
    name = "tuner.cuda_formula"
    kind = "cuda"

    def places(self, stage: Stage) -> list[str]:
        return ["stored"]

    def parts(self, stage: Stage, length: int) -> Knob | None:
        wanted = self._busy_threads / WARP / max(volume(stage.axes), 1)
        if wanted < 2 or length < 4:
            return None
        (whole,) = reductions_of(stage.body)
        usual = min(wanted, volume(whole.over) / (8 * WARP))
        values = powers_of_two(1, min(length // 2, 4096))
        return Knob("parts of its reduction, each for a thread or a warp", values, at_most(usual))

    def stage_knobs(self, stage: Stage) -> dict[str, Knob]:
        knobs = {"threads": Knob("threads in a block", [64, 128, 256, 512], default=128)}
        if not (reductions := reductions_of(stage.body)):
            return knobs
        # A warp's result reaches only its first thread, so no other reduction may need it.
        may_share = not any(reductions_of(whole.body) for whole in reductions)
        is_long = min(volume([contiguous_axis(whole)]) for whole in reductions) >= WARP
        lasts = [read.at[-1] for whole in reductions for read in reads_of(whole.body) if read.at]
        is_coalesced = bool(stage.axes) and any(index.factor_of(stage.axes[-1]) for index in lasts)
        is_crowded = volume(stage.axes) >= self._busy_threads
        team = WARP if may_share and is_long and not (is_coalesced or is_crowded) else 1
        side = math.sqrt(volume(stage.axes) / self._busy_threads)
        *_, down, across = 1, 1, *known(stage.shape)
        if staged := stageable_reads(stage):
            is_product = len({*staged.values()}) == 2 and is_long and min(down, across) >= WARP
            is_staged = is_product and len(staged) <= 4
            meaning = "steps of a sum whose operands a block stages in shared memory"
            knobs["depth"] = Knob(meaning, [0, 8, 16, 32], default=16 if is_staged else 0)
            team = 1 if is_staged else team
        return knobs | {
            "team": Knob("threads that share a reduction", [1, WARP][: 1 + may_share], team),
            "rows": Knob("rows of a thread's tile", powers_of_two(1, min(down, 4)), at_most(side)),
            "columns": Knob("columns of it", powers_of_two(1, min(across, 4)), at_most(side)),
            "unroll": Knob("steps of a sum in one trip", [1, 2, 4], default=4),
        }

    def violation(self, config: Config) -> str | None:
        for stage in self.placed(config).stages:
            own = settings(config, stage)
            if own.get("depth") and own["team"] > 1:
                return "a block that stages operands cannot share a reduction too"
            needs = Resources(1, own.get("threads", WARP), 0, shared_floats(stage, own))
            if problem := needs.violation(self.device):
                return problem
        return None

    def features(self, config: Config) -> Mapping[str, float]:
        stages = self.placed(config).stages
        threads = []
        for stage in stages:
            own = settings(config, stage)
            cells = own.get("rows", 1) * own.get("columns", 1)
            threads.append(volume(stage.axes) * own.get("team", 1) / cells)
        return {"launches": len(stages), "occupancy": min(threads) / self._busy_threads}

    def loop_nest(self, config: Config) -> str:
        lines = []
        for stage in self.placed(config).stages:
            own = settings(config, stage)
            tile = tile_of(stage, own)
            grid = (f"{a.name} < {a.extent} by {n}" for a, n in zip(stage.axes, tile, strict=True))
            who = "warp" if own.get("team", 1) > 1 else "thread"
            lines.append(f"for {who} in grid({', '.join(grid)}):")
            for read in stageable_reads(stage) if own.get("depth") else ():
                lines.append(f"    shared = {own['depth']} steps of {read.source.name} at a time")
            for whole in reductions_of(stage.body):
                over = ", ".join(f"{axis.name} < {axis.extent}" for axis in whole.over)
                lines.append(f"    for {over}: {whole.function} a term")
            lines.append(f"    {stage.name}[{', '.join(axis.name for axis in stage.axes)}] = ...")
        return "\n".join(lines)

    def kernel(self, k: Builder, config: Config) -> None:
        formula, tensors = self.begin(k, config)
        for stage in formula.stages:
            if stage not in tensors:
                shape = map(k.index_of, stage.shape)
                tensors[stage] = k.scratch(stage.name, *shape, dtype=stage.dtype)
            if 0 not in stage.shape:
                own = settings(config, stage)
                is_staged = own.get("depth") and stageable_reads(stage)
                (write_staged if is_staged else write_plain)(k, stage, tensors, own)

    @property
    def _busy_threads(self) -> int:
        return _THREADS_A_CORE * self.device.cores
