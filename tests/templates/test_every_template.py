"""One suite for every CPU template, in guarded memory."""

import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tuner
from tests import strategies
from tests.support import assert_right, cpu_with, random_inputs, sampled_configs, workload_list
from tuner.codegen.llvm_module import print_llvm
from tuner.codegen.machine_code import object_code
from tuner.compiler.source import generated_code
from tuner.core.device import INSTRUCTION_SETS
from tuner.measure.bench import Bench
from tuner.measure.oracle import Oracle
from tuner.templates.catalog import Catalog

HOST = tuner.devices()[0].isa
MUST_WORK = [tuner.Workload.from_dict(case) for case in workload_list("must_work")]
targets = st.builds(cpu_with, st.sampled_from([HOST, "wide", "narrow"]), st.integers(1, 3))


def verify(workload, target, samples, seed=0):
    catalog, bench = Catalog(workload, target), Bench(Oracle(workload.fields), target)
    for config in sampled_configs(catalog, samples, seed):
        bench.load(catalog.program(config))


@pytest.mark.parametrize("workload", MUST_WORK, ids=str)
def test_default_kernel_agrees_with_the_reference(workload):
    inputs = random_inputs(workload)
    assert_right(workload, inputs, tuner.build(workload)(*inputs.values()))


@pytest.mark.slow("compiles many kernels")
@pytest.mark.parametrize("workload", MUST_WORK, ids=str)
def test_sampled_configs_agree_with_the_reference(workload):
    verify(workload, cpu_with(HOST, threads=2), samples=4)
    verify(workload, cpu_with("wide"), samples=1)


@pytest.mark.slow("compiles hundreds of kernels")
@pytest.mark.parametrize("family", strategies.CPU_FAMILIES)
@settings(max_examples=35)
@given(data=st.data(), target=targets, seed=st.integers(0, 1000))
def test_any_shape_and_config_agrees_with_the_reference(family, data, target, seed):
    verify(data.draw(strategies.CPU_FAMILIES[family]), target, samples=2, seed=seed)


@pytest.mark.slow("compiles many kernels")
@settings(max_examples=40)
@given(strategies.workloads, targets, st.integers(0, 1000))
def test_nan_reaches_exactly_the_outputs_that_depend_on_it(workload, target, seed):
    inputs = random_inputs(workload)
    inputs["x"].flat[seed % inputs["x"].size] = np.nan
    config = Catalog(workload, target).space.sample(random.Random(seed))
    actual = tuner.build(workload, target, config=config)(*inputs.values())
    assert (np.isnan(actual) == np.isnan(workload.fields.expected(*inputs.values())[0])).all()


@pytest.mark.slow("compiles many kernels")
@settings(max_examples=40)
@given(strategies.workloads, targets, st.integers(1, 20), st.integers(0, 1000))
def test_one_kernel_serves_every_run_time_size(workload, target, typical, seed):
    unknown = {"m": "?"} if workload.op == "dense" else {"input": ["?", *workload.input[1:]]}
    dynamic = tuner.Workload.from_dict(workload.to_dict() | unknown | {"sizes": [typical]})
    config = Catalog(dynamic.typical()[0], target).space.sample(random.Random(seed))
    kernel = tuner.build(dynamic, target, config=config)
    for size in (0, 1, 3, 7, 22):
        inputs = random_inputs(dynamic.with_size(size))
        assert_right(dynamic.with_size(size), inputs, kernel(*inputs.values()))


CONV = {"op": "group_conv2d", "out_channels": 2}


@pytest.mark.parametrize(
    "description",
    [
        CONV | {"input": [1, 1, 1, 3000], "kernel": [1, 1025], "padding": "same"},
        CONV | {"input": [1, 1, 900, 2], "kernel": [1, 301], "padding": "same", "layout": "NHWC"},
        CONV | {"input": [1, 2, 2, 3], "kernel": 1, "padding": [5, 2000]},
        CONV | {"input": [1, 3, 64, 64], "kernel": 16, "stride": 16},
        CONV | {"input": [1, 2, 50, 50], "kernel": 3, "dilation": 400, "padding": 400},
        {"op": "dense", "m": 2, "n": 3, "k": 300_000},
        {"op": "adaptive_avg_pool", "input": [1, 2, 700, 700], "output_size": 1},
    ],
    ids=lambda description: str(tuner.Workload.from_dict(description)),
)
def test_extreme_workload_has_a_working_default(description, target):
    verify(tuner.Workload.from_dict(description), target, samples=1)


@pytest.mark.parametrize("isa", ["avx512", "avx2", "sse2", "neon"])
def test_any_machine_compiles_for_any_device(isa):
    machine = {"x86_64": 62, "aarch64": 183}[INSTRUCTION_SETS[isa].architecture]
    for workload in itertools.islice(MUST_WORK, 0, None, 5):
        catalog = Catalog(workload, cpu_with(isa))
        module = print_llvm(catalog.program(catalog.default), INSTRUCTION_SETS[isa], parallel=True)
        assert object_code(module, INSTRUCTION_SETS[isa])[18] == machine  # the ELF header's


@pytest.mark.parametrize("isa", ["avx512", "avx2"])
def test_full_register_tile_is_not_spilled(isa):
    schedule = tuner.best(tuner.Workload("dense", m=96, n=768, k=768), cpu_with(isa))
    lines = generated_code(schedule, "asm").splitlines()
    assert sum("vfmadd" in line for line in lines) >= 48
    assert [line for line in lines if "(%rsp)" in line and ("ymm" in line or "zmm" in line)] == []


def test_tile_comes_from_the_device_record():
    workload = tuner.Workload("dense", m=128, n=768, k=768)
    narrow, wide = (Catalog(workload, cpu_with(isa)) for isa in ("avx2", "avx512"))
    assert (narrow.default.lanes, wide.default.lanes) == (8, 16)
    assert wide.check(wide.default | {"rows": 8, "vectors": 3})
    with pytest.raises(tuner.ConfigError, match="needs 28 vector registers, and the CPU has 16"):
        narrow.check(narrow.default | {"rows": 8, "vectors": 3})


@pytest.mark.parametrize("activation", ["relu", "relu6", "gelu", "silu"])
def test_activation_is_accurate_over_the_whole_range(activation):
    large = np.geomspace(20, 1e30, 200)
    x = np.concatenate([np.linspace(-20, 20, 4001), large, -large, [np.inf]]).astype(np.float32)
    workload = tuner.Workload("dense", m=1, n=len(x), k=1, activation=activation)
    inputs = np.ones((1, 1), np.float32), x[:, None]
    (expected,) = workload.fields.expected(*inputs)
    np.testing.assert_allclose(tuner.build(workload)(*inputs), expected, rtol=1e-6, atol=5e-7)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_large_winograd_patch_keeps_a_value_that_is_not_finite_to_its_own_outputs(layout, value):
    shape = [1, 11, 10, 16] if layout == "NHWC" else [1, 16, 11, 10]
    workload = tuner.Workload(
        "group_conv2d", input=shape, out_channels=20, kernel=3, padding=1, layout=layout, bias=True
    )
    config = Catalog(workload, cpu_with(HOST)).default_of("tuner.cpu_conv_winograd4")
    kernel = tuner.build(workload, cpu_with(HOST), config=config)
    for place in range(0, 1760, 97):
        inputs = random_inputs(workload)
        inputs["x"].flat[place] = value
        (expected,) = workload.fields.expected(*inputs.values())
        np.testing.assert_allclose(kernel(*inputs.values()), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("description", "template"),
    [
        ({"op": "dense", "m": 300, "n": 2, "k": 700}, "dense_dots"),
        (CONV | {"input": [1, 9, 9, 200], "kernel": 1, "layout": "NHWC"}, "conv_pointwise_dots"),
        (CONV | {"input": [1, 40, 70, 30], "kernel": 3, "layout": "NHWC"}, "conv_planes"),
        (CONV | {"input": [1, 20, 1, 90], "out_channels": 32, "kernel": [1, 60]}, "conv_padded"),
        (CONV | {"input": [1, 20, 90, 1], "out_channels": 32, "kernel": [3, 1]}, "conv_padded"),
        (CONV | {"input": [1, 32, 26, 26], "out_channels": 32, "kernel": 3}, "conv_winograd4"),
    ],
)
@pytest.mark.parametrize("isa", ["avx2", "avx512"])
def test_unusual_layer_defaults_to_the_template_made_for_it(description, template, isa):
    catalog = Catalog(tuner.Workload.from_dict(description), cpu_with(isa))
    assert catalog.default.template == f"tuner.cpu_{template}"
