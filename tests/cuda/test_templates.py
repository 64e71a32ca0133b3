"""One suite for every CUDA template."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tuner
from tests import strategies
from tests.cuda.gpus import GPUS
from tests.support import assert_right, random_inputs, sampled_configs, workload_list
from tests.templates.test_generated import along_an_axis, pools, transposes
from tests.templates.test_low_precision import narrow_pools
from tests.templates.test_sequences import attentions, convolutions
from tuner.codegen.cuda_c import launches, print_cuda
from tuner.codegen.nvrtc import find_nvrtc
from tuner.measure.oracle import Oracle
from tuner.templates.built_in import BUILT_IN
from tuner.templates.catalog import Catalog

MUST_WORK = [tuner.Workload.from_dict(case) for case in workload_list("must_work")]
BY_NAME = {workload.name: workload for workload in MUST_WORK}
OTHER_OPS = [
    {"op": "dense", "m": 40, "n": 30, "k": 99, "dtype": "float16", "bias": True},
    {"op": "dense", "m": 9, "n": 40, "k": 72, "weight_dtype": "bfloat16"},
    {"op": "attention", "query": [1, 2, 40, 200], "causal": True},
    {"op": "conv1d", "input": [1, 6, 50], "out_channels": 9, "kernel": 3, "input_slope": 0.1},
    {"op": "append", "past": [5, 3, 2, 20], "new": [2, 3, 2, 20]},
    {"op": "append", "past": [5, 3, 7], "new": [2, 3, 7], "starts": True, "length": 6},
    {"op": "cumulative_sum", "input": [3, 40], "dtype": "int64"},
    {"op": "cumulative_sum", "input": [3, 9, 2], "axis": 1, "exclusive": True, "reverse": True},
    {"op": "stack", "shapes": [[3, 5], [3, 5]], "axis": 1, "dtype": "bool"},
    {"op": "transpose", "input": [2, 40, 33], "axes": [0, 2, 1]},
    {"op": "max_pool", "input": [1, 9, 9, 8], "kernel": 3, "channels_last": True, "dtype": "int8"},
    {"op": "adaptive_avg_pool", "input": [1, 50, 41, 8], "layout": "NHWC", "output_size": [1, 2]}
    | {"dtype": "float16"},
    {"op": "softmax", "input": [4, 50]},
]


def scaled_down(workload):
    """A workload of the same kind and attributes, small enough for the emulation."""
    fields = workload.to_dict()
    if workload.fields.flops() < 2e6 and np.prod(workload.fields.outputs()["y"]) < 10_000:
        return workload
    if workload.op == "dense":
        return tuner.Workload.from_dict(fields | {"m": 37, "n": workload.n % 100})
    most = dict.fromkeys("DHW", 11) | {"N": 2, "C": 5}
    if workload.op == "group_conv2d":
        groups = min(workload.groups, 4 if workload.fields.group_inputs < 16 else 2)
        most["C"] = groups * workload.fields.group_inputs
        fields |= {"groups": groups, "out_channels": groups * workload.fields.group_outputs}
    elif len(workload.input) == 3:
        return workload  # its long axis is the point of it
    shape = [min(n, most[axis]) for n, axis in zip(workload.input, workload.layout, strict=True)]
    return tuner.Workload.from_dict(fields | {"input": shape})


@pytest.mark.slow("compiles many kernels with g++")
@pytest.mark.parametrize("workload", [w for w in MUST_WORK if not w.is_empty], ids=str)
def test_default_and_sampled_configs_agree_with_the_reference(workload, verify, gpu_target, on_gpu):
    workload = workload if on_gpu else scaled_down(workload)
    catalog, oracle = Catalog(workload, gpu_target), Oracle(workload.fields)
    for config in sampled_configs(catalog, samples=8 if on_gpu else 1):
        verify(oracle, catalog.program(config))


@pytest.mark.slow("compiles many kernels with g++")
@pytest.mark.parametrize("family", strategies.FAMILIES)
@settings(max_examples=20)
@given(data=st.data(), seed=st.integers(0, 1000))
def test_any_shape_and_config_agrees_with_the_reference(family, data, seed, verify, gpu_target):
    workload = data.draw(strategies.FAMILIES[family].filter(lambda w: w.fields.flops() < 4e6))
    catalog = Catalog(workload, gpu_target)
    verify(Oracle(workload.fields), catalog.program(catalog.space.sample(random.Random(seed))))


@pytest.mark.slow("compiles many kernels with g++")
@pytest.mark.parametrize("description", OTHER_OPS, ids=str)
def test_other_op_agrees_with_the_reference(description, verify, gpu_target):
    catalog = Catalog(tuner.Workload.from_dict(description), gpu_target)
    for config in sampled_configs(catalog, samples=0):
        verify(Oracle(catalog.workload.fields), catalog.program(config))


@pytest.mark.slow("compiles many kernels with g++")
@pytest.mark.parametrize(
    "family", [attentions, convolutions, transposes, along_an_axis, pools, narrow_pools]
)
@settings(max_examples=15)
@given(data=st.data(), seed=st.integers(0, 1000))
def test_any_other_op_agrees_with_the_reference(family, data, seed, verify, gpu_target):
    workload = data.draw(family().filter(lambda w: not w.is_empty and w.fields.flops() < 3e6))
    catalog = Catalog(workload, gpu_target)
    verify(Oracle(workload.fields), catalog.program(catalog.space.sample(random.Random(seed))))


@pytest.mark.slow("compiles many kernels")
@pytest.mark.parametrize("name", ["tiny", "multiplier-2", "one-d"])
def test_one_kernel_serves_other_run_time_sizes(name, address_sanitizer):
    workload = BY_NAME[name]
    unknown = {"m": "?"} if workload.op == "dense" else {"input": ["?", *workload.input[1:]]}
    dynamic = tuner.Workload.from_dict(workload.to_dict() | unknown | {"sizes": [4]})
    catalog, actual = Catalog(dynamic.typical()[0], GPUS[0]), dynamic.with_size(11)
    inputs = random_inputs(actual)
    for config in sampled_configs(catalog, samples=0):
        outputs = address_sanitizer.run(catalog.program(config, dynamic), inputs, size=11)
        assert_right(actual, inputs, outputs["y"])


@pytest.mark.slow("compiles many kernels")
@pytest.mark.parametrize("name", ["max-5-to-3", "multiplier-2", "tiny"])
def test_nan_reaches_exactly_the_outputs_that_depend_on_it(name, address_sanitizer):
    workload = BY_NAME[name]
    catalog, inputs = Catalog(workload, GPUS[0]), random_inputs(workload)
    inputs["x"].flat[2] = np.nan
    for config in sampled_configs(catalog, samples=0):
        y = address_sanitizer.run(catalog.program(config), inputs)["y"]
        assert (np.isnan(y) == np.isnan(workload.fields.expected(*inputs.values())[0])).all()


@pytest.mark.slow("compiles many kernels")
@pytest.mark.parametrize("target", GPUS, ids=lambda target: target.device.isa)
def test_every_template_compiles_within_each_architectures_limits(target):
    few_rows = tuner.Workload("dense", m=24, n=768, k=1024, bias=True, activation="gelu")
    names = ["bias-relu", "four-sided-padding", "uneven-3d", "uneven-ndhwc"]
    others = [tuner.Workload.from_dict(description) for description in OTHER_OPS]
    limits, compiled = target.device.gpu, set()
    for workload in [few_rows, *map(BY_NAME.get, names), *others]:
        catalog = Catalog(workload, target)
        for config in sampled_configs(catalog, 2 * (catalog.space.size > 1), target.device.cores):
            program = catalog.program(config)
            cubin = find_nvrtc().compile(print_cuda(program), target.device.isa)
            compiled.add(config.template)
            for launch in launches(program):
                report, threads = cubin.reports[launch.name], launch.stage.block
                assert threads <= limits.block_threads
                assert 0 < report["registers"] * threads <= limits.block_registers
                assert report["shared"] <= limits.block_shared
                shared = report["shared"] + launch.dynamic_shared
                assert bool(shared) == bool(launch.stage.shared)
                assert limits.occupancy(threads, report["registers"], shared) > 0
    assert compiled == {template.name for template in BUILT_IN if template.kind == "cuda"}


def test_config_past_the_devices_limits_is_refused():
    catalog = Catalog(BY_NAME["resnext-nchw-512x14-s1"], GPUS[0])
    with pytest.raises(tuner.ConfigError, match="threads in a block, and the GPU allows 1024"):
        catalog.check(
            catalog.default
            | {"output_threads": 16, "y_threads": 14, "x_threads": 14}
            | {"output_tile": 1, "y_tile": 1, "x_tile": 1}
        )


def test_index_is_64_bits_only_where_it_must_be():
    def source(rows):
        catalog = Catalog(tuner.Workload("dense", m=rows, n=4096, k=64), GPUS[0])
        return print_cuda(catalog.program(catalog.default))

    assert "long long" not in source(2**18)
    assert "long long" in source(2**19 + 1)


def test_names_that_c_reserves_and_compile_errors():
    k = tuner.Builder({"float": (1,)}, {"NULL": (1,)})
    for _ in k.parallel(1, block=1):
        k["NULL"][0] = k.let(k["float"][0], "for")
    source = print_cuda(k.finish())
    assert find_nvrtc().compile(source, "sm_80").image.startswith(b"\x7fELF")
    with pytest.raises(tuner.CompileError, match=r"NVRTC rejected the kernel: .*nonsense"):
        find_nvrtc().compile(source.replace("blockIdx", "nonsense"), "sm_80")
