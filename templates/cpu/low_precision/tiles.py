"""The register tile that the templates for words share: its knobs, its limit and its step."""

from collections.abc import Sequence

from tuner.codegen.builder import Builder, Tile
from tuner.codegen.expressions import Expr
from tuner.core.device import Device
from tuner.templates.cpu.blocking import block_sizes, too_many_registers
from tuner.templates.cpu.low_precision.results import Results
from tuner.templates.cpu.low_precision.words import Arithmetic
from tuner.templates.knob import Knob
from tuner.templates.sizes import at_most, count


def split_knobs(
    outputs: int, threads: int, splits_rows: bool, rows: str = "rows"
) -> dict[str, Knob]:
    """Return the knobs `column_block` and `split`. `rows` is what the template calls its rows."""
    return {
        "column_block": Knob(
            "outputs in a block",
            block_sizes(outputs, threads, least=32),
            default=at_most(outputs if splits_rows else count(outputs, threads)),
        ),
        "split": Knob(
            "the outer loop over blocks, which threads divide",
            [rows, "columns"],
            default=rows if splits_rows else "columns",
        ),
    }


def tile_violation(rows: int, vectors: int, device: Device) -> str | None:
    """Return why a tile does not fit in the registers, if it does not."""
    # A product may need a register of its own, on its way to the sum.
    return too_many_registers(rows * vectors + min(rows, vectors) + 2, device)


def new_tile(k: Builder, results: Results, rows: int, vectors: int) -> Tile:
    starts = [k.let(results.start(v), "start") for v in range(vectors)]
    tile = k.tile(rows, vectors, fill=starts[0])
    for i, v in tile:
        tile[i, v] = starts[v]
    return tile


def add_products(
    k: Builder, way: Arithmetic, tile: Tile, xs: Sequence[Expr], weights: Sequence[Expr]
) -> None:
    """tile[i, v] += xs[i] . weights[v]. The side with fewer stays in registers."""
    if len(weights) <= len(xs):
        held = [k.let(vector, "weights") for vector in weights]
        for i, streamed in enumerate(xs):
            x = k.let(streamed, "x")
            for v, vector in enumerate(held):
                tile[i, v] = way.add(tile[i, v], x, vector)
        return
    held = [k.let(x, "x") for x in xs]
    for v, streamed in enumerate(weights):
        vector = k.let(streamed, "weights")
        for i, x in enumerate(held):
            tile[i, v] = way.add(tile[i, v], x, vector)
