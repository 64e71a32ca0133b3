from pathlib import Path

import numpy as np

import tuner

diffuse = tuner.from_source(
    Path(__file__).with_name("stencil.cu"), "diffuse", outputs=["y"],
    knobs={"BLOCK_X": [32, 64, 128, 256], "BLOCK_Y": [1, 2, 4, 8], "ROWS": [1, 2, 4, 8]},
    block=lambda c: (c.BLOCK_X, c.BLOCK_Y),
    grid=lambda c, width, height: (-(-width // c.BLOCK_X), -(-height // (c.BLOCK_Y * c.ROWS))),
)
y, x = np.random.default_rng(0).random((2, 200, 300), np.float32)
print(diffuse.tune(y, x, 200, 300, 0.1, trials=12).config)
diffuse(y, x, 200, 300, 0.1)  # also takes arrays that are on the GPU
