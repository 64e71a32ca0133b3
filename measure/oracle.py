"""Test data for a workload, and the judge of a candidate's results on it."""

from collections.abc import Mapping

import numpy as np

from tuner.core.fields import known
from tuner.core.op import Array, Op
from tuner.measure.guarded import POISON


class WrongResultError(Exception):
    """A candidate computed something else, or wrote where it should not."""


class Oracle:
    def __init__(self, op: Op, seed: int = 0) -> None:
        self.inputs = op.random_inputs(np.random.default_rng(seed))
        self.shapes = {name: known(shape) for name, shape in op.outputs().items()}
        self._bounds = {}
        outputs = op.expected(*(self.inputs[name] for name in op.inputs()))
        for (name, shape), expected in zip(self.shapes.items(), outputs, strict=True):
            if expected.shape != shape:
                raise ValueError(f"the reference gives {name} shape {expected.shape}, not {shape}")
            tolerance = np.where(np.isfinite(expected), op.tolerance(expected), 0)
            self._bounds[name] = [
                np.asarray(expected + side * tolerance, np.float32, order="C") for side in (-1, 1)
            ]

    def check(self, outputs: Mapping[str, Array]) -> None:
        for name, (low, high) in self._bounds.items():
            actual = outputs[name]
            right = (low <= actual) & (actual <= high)
            if right.all():
                continue
            unwritten = actual.view(np.uint32) == POISON
            wrong = ~right & ~(np.isnan(low) & np.isnan(actual) & ~unwritten)
            if wrong.any():
                at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
                found = "was left or made from poison" if unwritten[at] else f"is {actual[at]:.7g}"
                raise WrongResultError(
                    f"{np.count_nonzero(wrong)} of {wrong.size} elements are wrong; "
                    f"{name}{list(at)} {found}, and should be {(low[at] + high[at]) / 2:.7g}"
                )
