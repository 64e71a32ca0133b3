import numba
import numpy as np

import tuner


@tuner.autotune(knobs={"rows": [1, 8, 32, 128], "columns": [2048, 128, 32, 8]}, outputs=["y"])
@numba.njit
def transpose(y, x, rows, columns):
    for tile_i, tile_j in np.ndindex(-(-len(x) // rows), -(-len(y) // columns)):
        for i in range(tile_i * rows, min((tile_i + 1) * rows, len(x))):
            for j in range(tile_j * columns, min((tile_j + 1) * columns, len(y))):
                y[j, i] = x[i, j]

print(transpose.tune(*np.random.default_rng(0).random((2, 2048, 2048)), time_limit=10).config)
