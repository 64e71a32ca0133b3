import pytest

import tuner
from tuner.cli.workloads import workloads_from

POOL = tuner.Workload("adaptive_max_pool", input=[1, 3, 8, 9], output_size=[2, 9], name="café")


@pytest.mark.parametrize("shape", ["1,3,8,9", "1x3x8x9", "[1, 3, 8, 9]", "(1,3,8,9)"])
def test_shape_may_be_typed_in_the_usual_ways(shape):
    assert workloads_from(["adaptive_max_pool", f"input={shape}", "output_size=2,null"]) == [POOL]


def test_printed_workload_can_be_typed_back():
    workload = tuner.Workload("dense", m="?", n=2, k=3, bias=True, sizes=[4])
    assert workloads_from(str(workload).split()) == [workload]
