"""Long sums of equal terms, on the emulation."""

import pytest

import tuner
from tests.cuda.gpus import GPUS
from tests.support import sampled_configs
from tests.templates.test_long_sums import assert_accurate, conv, level_inputs, pool
from tuner.measure.oracle import Oracle
from tuner.templates.catalog import Catalog


@pytest.mark.slow("builds with sanitizers")
@pytest.mark.parametrize(
    "workload",
    [
        pool([1, 1, 700, 900]),
        pool([1, 300, 301, 4], layout="NHWC"),
        tuner.Workload("dense", m=1, n=2, k=30_003),
        conv([1, 9000, 3, 3], 2, 3),
        conv([1, 2, 202, 201], 2, 200, groups=2),
    ],
    ids=str,
)
def test_gpu_kernels_do_not_drift(workload, address_sanitizer):
    catalog, oracle = Catalog(workload, GPUS[0]), Oracle(workload.fields)
    for config in sampled_configs(catalog, samples=1):
        program, inputs = catalog.program(config), level_inputs(workload)
        assert_accurate(workload, inputs, address_sanitizer.run(program, inputs)["y"])
        oracle.check(address_sanitizer.run(program, oracle.inputs))
