"""The GEMM of `pipeline` on tensor cores. Sums are in float32.

for step in the slab, 32 bytes of terms at a time:
    each warp loads its fragments of x, of 16 rows, and of the weight, of 8 outputs
    tile[row_fragments, column_fragments] += x[row_fragments] @ weight[column_fragments].T
"""

from collections.abc import Iterator, Mapping

from tuner.codegen.builder import Builder
from tuner.codegen.expressions import Expr, Index, constant
from tuner.codegen.gpu_operations import MATRIX_FORMATS, load_matrices, multiply_matrices
from tuner.core.device import WARP
from tuner.core.dtypes import FLOAT32
from tuner.core.space import Config
from tuner.ops.low_precision import HALVES, LowPrecisionOp
from tuner.templates.cuda.gemm.pipeline import Block, GemmTemplate
from tuner.templates.cuda.gemm.slabs import CHUNK_BYTES, Slabs
from tuner.templates.cuda.parts import lanes_of
from tuner.templates.cuda.resources import architecture
from tuner.templates.knob import Knob
from tuner.templates.sizes import count, powers_of_two

_ROWS, _COLUMNS = 16, 8  # of a fragment of sums
_QUAD = 4  # threads that share a fragment's row, with two sums each
_STEP_CHUNKS = 2


class _WarpTile:
    """A warp's tile of accumulator fragments.

    `gpu_operations` says which thread holds which element of a fragment.
    """

    def __init__(self, k: Builder, config: Config) -> None:
        self._k, self._config = k, config
        down, across, self._lane = k.unravel(k.thread, config.row_warps, config.column_warps, WARP)
        self._top = down * (config.row_fragments * _ROWS)
        self._left = across * (config.column_fragments * _COLUMNS)
        self.place: Index = k.let(across * _QUAD + self._lane % _QUAD, "place")
        self._sums = k.tile(config.row_fragments, config.column_fragments, fill=constant(0, 4))
        self.totals = self._sums.variables

    def owner(self, line: Index) -> tuple[Index, Index]:
        shape = self._config.column_warps, self._config.column_fragments, _QUAD, 2
        warp, fragment, thread, side = self._k.unravel(line, *shape)
        return warp * _QUAD + thread, 2 * fragment + side

    def multiply(self, x: Slabs, weight: Slabs, stage: Index) -> None:
        k, config, lane = self._k, self._config, self._lane
        at_once = min(config.column_fragments, 2)
        row = k.let(self._top + lane % _ROWS, "row")
        line = k.let(self._left + lane // 16 % at_once * _COLUMNS + lane % _COLUMNS, "line")
        steps = config.depth // (_STEP_CHUNKS * x.chunk)
        for step in k.range(steps, unroll=steps, name="step"):
            chunk = step * _STEP_CHUNKS
            inputs = [
                load_matrices(k, x.at(stage, row + i * _ROWS, chunk + lane // _ROWS), 4)
                for i in range(config.row_fragments)
            ]
            words: list[Expr] = []
            for j in range(0, config.column_fragments, at_once):
                place = weight.at(stage, line + j * _COLUMNS, chunk + lane // _COLUMNS % 2)
                words += load_matrices(k, place, 2 * at_once)
            for i, j in self._sums:
                multiply_matrices(k, x.dtype, self._sums[i, j], inputs[i], words[2 * j : 2 * j + 2])

    def rows(self) -> Iterator[tuple[Index, list[Expr]]]:
        config = self._config
        for i in range(config.row_fragments):
            fragments = [lanes_of(self._sums[i, j]) for j in range(config.column_fragments)]
            for half in range(2):
                sums = [total for each in fragments for total in each[2 * half : 2 * half + 2]]
                yield self._top + self._lane // _QUAD + (i * _ROWS + half * 8), sums


class CudaTensorCores(GemmTemplate):
    name = "tuner.cuda_tensor_cores"
    ops = ("dense", "group_conv2d")
    kind = "cuda"
    dtypes = ("float32", *HALVES)
    needs_trial = True

    def applies(self) -> bool:
        assert isinstance(self.op, LowPrecisionOp)
        x, weight, _ = self.formats
        is_allowed = x == weight and (x != FLOAT32 or self.op.tf32)
        return is_allowed and architecture(self.device) >= MATRIX_FORMATS[x]

    def preference(self) -> int:
        return 2 if self.layer.inputs > 1 else -2

    def knobs(self) -> Mapping[str, Knob]:
        down, across = count(self.layer.rows, _ROWS), count(self.layer.outputs, _COLUMNS)
        step = _STEP_CHUNKS * CHUNK_BYTES // self.formats[0].itemsize

        def up_to(meaning: str, fragments: int, most: int) -> Knob:
            return Knob(meaning, powers_of_two(1, min(fragments, most)), Knob.BEST)

        return {
            "row_warps": up_to("warps down a block", down, 4),
            "column_warps": up_to("warps across a block", across, 4),
            "row_fragments": up_to("a warp's rows, in sixteens", down, 4),
            "column_fragments": up_to("a warp's columns, in eights", across, 8),
            **self.pipeline_knobs(least_depth=step, usual_depth=2 * step),
        }

    def block(self, config: Config) -> Block:
        return Block(
            threads=config.row_warps * config.column_warps * WARP,
            height=config.row_warps * config.row_fragments * _ROWS,
            across=config.column_warps * _QUAD,
            columns=config.column_fragments * 2,
        )

    def thread_tile(self, k: Builder, config: Config) -> _WarpTile:
        return _WarpTile(k, config)

    def operand_registers(self, config: Config) -> int:
        return int(4 * config.row_fragments + 2 * config.column_fragments)

    def reads(self, config: Config) -> float:
        return float(2 / config.column_fragments + 1 / config.row_fragments)

    @property
    def issue_cost(self) -> float:
        return 32 / self.formats[0].itemsize
