from pathlib import Path

import numpy as np

import tuner

tile = {"ROWS": [1, 2, 3, 4, 6, 8], "VECTORS": [1, 2, 3, 4], "LANES": [4, 8, 16], "PACK": [0, 1]}
loops = {"BLOCK_K": [16, 32, 64, 128, 256], "BLOCK_N": [64, 128, 256, 512], "UNROLL": [1, 2, 4]}
matmul = tuner.from_source(Path(__file__).with_name("matmul.c"), "matmul", tile | loops,
                           outputs=["c"], reference=lambda c, a, b, n: a @ b)

c, a, b = np.random.default_rng(0).standard_normal((3, 384, 384), np.float32)
result = matmul.tune(c, a, b, 384, time_limit=10)
print(f"{result.speedup:.1f} times as fast as the first config: {result.config}")
matmul(c, a, b, 384)  # runs the best
