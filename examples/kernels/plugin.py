"""The matrix product as an op: `tuner tune square_product n=384 --plugin plugin.py`."""

from pathlib import Path

import numpy as np

import tuner


def samples(n: int) -> tuple:
    return (*np.random.default_rng(0).standard_normal((3, n, n), np.float32), n)


square_product = tuner.from_source(
    Path(__file__).with_name("matmul.c"),
    "matmul",
    name="square_product",
    knobs={
        "ROWS": tuner.Knob("rows of a register tile", [1, 2, 3, 4, 6, 8], default=4),
        "VECTORS": tuner.Knob("vectors across a register tile", [1, 2, 3, 4], default=2),
        "LANES": tuner.Knob("floats in a vector", [4, 8, 16]),
        "PACK": tuner.Knob("whether a block of b is copied into panels", [0, 1]),
        "BLOCK_K": tuner.Knob("rows of a block of b", [16, 32, 64, 128, 256], default=64),
        "BLOCK_N": tuner.Knob("columns of a block of b", [64, 128, 256, 512]),
        "UNROLL": tuner.Knob("steps of k in one trip", [1, 2, 4]),
    },
    valid=lambda config, n: config.ROWS <= n,
    outputs=["c"],
    reference=lambda c, a, b, n: a @ b,
    samples=samples,
)
