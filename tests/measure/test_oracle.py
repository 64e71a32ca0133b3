import numpy as np
import pytest

import tuner
from tuner.measure.oracle import Oracle, WrongResultError


@pytest.mark.parametrize("length", [1, 9, 768, 60_000, 2_000_000])
@pytest.mark.parametrize("op", ["dense", "adaptive_avg_pool"])
def test_rounding_passes_and_one_dropped_term_fails(op, length):
    if op == "dense":
        oracle = Oracle(tuner.Workload(op, m=1, n=1, k=length).fields)
        terms, scale, shape = oracle.inputs["x"] * oracle.inputs["weight"], 1, (1, 1)
    else:
        oracle = Oracle(tuner.Workload(op, input=[1, 1, length], output_size=1).fields)
        terms, scale, shape = oracle.inputs["x"], np.float32(1 / length), (1, 1, 1)
    terms = terms.ravel().copy()

    def summed_in_order():
        return {"y": np.full(shape, np.cumsum(terms, dtype=np.float32)[-1] * scale, np.float32)}

    oracle.check(summed_in_order())
    terms[np.abs(terms).argmin()] = 0
    with pytest.raises(WrongResultError, match="1 of 1 elements are wrong"):
        oracle.check(summed_in_order())


def test_half_precision_arithmetic_fails():
    oracle = Oracle(tuner.Workload("dense", m=16, n=16, k=256).fields)
    x, weight = (array.astype(np.float16).astype(np.float32) for array in oracle.inputs.values())
    with pytest.raises(WrongResultError):
        oracle.check({"y": x @ weight.T})
