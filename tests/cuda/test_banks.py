"""Kernels use shared memory without bank conflicts."""

import pytest

import tuner
from tests.cuda.bank_conflicts import worst_conflicts
from tests.cuda.gpus import GPUS
from tests.support import ROOT, sampled_configs
from tuner.files.workload_list import read_workloads
from tuner.templates.catalog import Catalog

CONV = {"op": "group_conv2d", "out_channels": 64, "kernel": 3, "padding": 1, "stride": 2}
DENSE = {"op": "dense", "m": 300, "n": 200, "k": 512}
STRIDED = [
    workload
    for name in ("group_conv2d", "resnext_nchw", "conv2d")
    for workload in read_workloads(ROOT / "benchmarks" / "workloads" / f"{name}.json")
    if workload.stride != (1, 1)
]


@pytest.mark.parametrize(("pitch", "turns"), [(32, 32), (34, 2), (33, 1), (0, 1)])
def test_reading_down_a_column_is_counted(pitch, turns):
    k = tuner.Builder({}, {"y": (32,)})
    for _ in k.parallel(1, block=32):
        k["y"][k.thread] = k.shared("square", 34 * 32)[k.thread * pitch]
    assert worst_conflicts(k.finish().stages[0]) == {"read": turns}


@pytest.mark.slow("compiles many kernels")
@pytest.mark.parametrize(
    "description",
    [
        DENSE | {"tf32": True},
        DENSE | {"dtype": "float16"},
        DENSE | {"weight_dtype": "bfloat16"},
        CONV | {"input": [2, 20, 20, 32], "layout": "NHWC", "dtype": "bfloat16"},
        CONV | {"input": [2, 20, 20, 3], "layout": "NHWC"},
        CONV | {"input": [2, 16, 20, 20], "tf32": True},
        {"op": "attention", "query": [1, 2, 70, 64]},
        {"op": "transpose", "input": [3, 70, 90], "axes": [0, 2, 1]},
    ],
    ids=str,
)
def test_no_config_of_a_pipeline_has_a_conflict(description):
    catalog = Catalog(tuner.Workload.from_dict(description), GPUS[1])
    for config in sampled_configs(catalog, samples=8):
        if config.template.startswith("tuner."):
            assert worst_conflicts(catalog.program(config).stages[0]) == {"read": 1, "write": 1}


@pytest.mark.parametrize("workload", STRIDED, ids=str)
def test_strided_convolution_reads_its_patch_without_a_conflict(workload):
    catalog = Catalog(workload, GPUS[3])
    program = catalog.program(catalog.default_of("cuda_conv_tiled"))
    assert worst_conflicts(program.stages[0])["read"] == 1
