"""Long sums of equal terms, whose rounding errors all have one sign."""

from typing import ClassVar

import numpy as np
import pytest

import tuner
from tests.support import cpu_with, sampled_configs
from tuner.measure.bench import Bench
from tuner.measure.oracle import Oracle, WrongResultError
from tuner.templates.catalog import Catalog

HOST = tuner.devices()[0].isa


def pool(shape, size=1, **fields):
    return tuner.Workload("adaptive_avg_pool", input=shape, output_size=size, **fields)


def conv(shape, outputs, kernel, **fields):
    return tuner.Workload(
        "group_conv2d", input=shape, out_channels=outputs, kernel=kernel, **fields
    )


LONG_SUMS = [
    pool([1, 1, 2160, 3840]),
    pool([1, 2, 40_001, 9], [1, 2]),
    pool([1, 1, 9001, 3, 5], [2, 2, 2]),
    pool([1, 1080, 1920, 3], layout="NHWC"),
    pool([1, 100_003, 2, 9], [2, 1], layout="NHWC"),
    pool([1, 200_001, 5], 2, layout="NWC"),
    pool([1, 30_001, 2, 2, 3], layout="NDHWC"),
    tuner.Workload("avg_pool", input=[1, 1, 200, 301], kernel=[200, 300], padding=1),
    tuner.Workload("avg_pool", input=[1, 90_000, 9], kernel=89_999, channels_last=True),
    tuner.Workload("dense", m=7, n=17, k=300_007, bias=True),
    conv([1, 2, 2, 100_003], 9, 1, layout="NHWC", activation="relu6"),
    conv([1, 20_000, 4, 4], 2, 3, padding=1),
    conv([1, 4, 4, 4096], 8, 3, layout="NHWC"),
    conv([1, 2, 203, 201], 2, 200, groups=2),
    conv([1, 2, 60_001, 4], 4, [1, 60_000], groups=4, layout="NHWC"),
]


def assert_accurate(workload, inputs, actual):
    (expected,) = workload.fields.expected(*inputs.values())
    has_products = "weight" in inputs
    np.testing.assert_allclose(actual, expected, rtol=2e-5 if has_products else 4e-6)


def level_inputs(workload):
    shapes = workload.fields.inputs()
    inputs = {name: np.full(shape, 0.7, np.float32) for name, shape in shapes.items()}
    if "weight" in inputs:
        inputs["weight"] /= workload.fields.terms()
    return inputs


@pytest.mark.slow("compiles many kernels")
@pytest.mark.parametrize("workload", LONG_SUMS, ids=str)
def test_cpu_kernels_do_not_drift(workload):
    target, inputs = cpu_with(HOST, threads=2), level_inputs(workload)
    catalog = Catalog(workload, target)
    bench = Bench(Oracle(workload.fields), target)
    for config in sampled_configs(catalog, samples=3 if catalog.space.size > 1 else 0):
        assert_accurate(workload, inputs, tuner.build(workload, target, config=config)(**inputs))
        bench.load(catalog.program(config))


@pytest.mark.parametrize(("shape", "axis"), [([1, 3_000_001], 1), ([2, 400_000, 3], 1)])
def test_softmax_of_a_long_axis_adds_up_to_one(shape, axis):
    x = np.zeros(shape, np.float32)
    x[:, 0] = 0.357  # so that every other term is 0.7
    y = tuner.build(tuner.Workload("softmax", input=shape, axis=axis))(x)
    np.testing.assert_allclose(y.sum(axis, np.float64), 1, rtol=4e-6)


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
def test_infinity_and_nan_survive_a_long_sum(special):
    x = np.ones((1, 2, 300, 300), np.float32)
    x[0, 0, 100, 100] = special
    np.testing.assert_allclose(tuner.build(pool(x.shape))(x).ravel(), [special, 1], rtol=1e-6)


class Total(tuner.Op):
    name: ClassVar[str] = "total"
    size: int

    def inputs(self):
        return {"x": (self.size,)}

    def outputs(self):
        return {"y": (1,)}

    def terms(self):
        return self.size

    def reference(self, x):
        return x.sum(keepdims=True)


def check_plain_sum(size, target):
    k = tuner.Builder({"x": (size,)}, {"y": (1,)})
    for _ in k.parallel(1):
        total = k.variable(0.0)
        for i in k.range(size):
            k.assign(total, total + k["x"][i])
        k["y"][0] = total
    return Bench(Oracle(Total(size=size)), target).load(k.finish())


def test_check_refuses_a_plain_sum_only_once_it_drifts(target):
    assert check_plain_sum(10_000, target)(1) > 0
    with pytest.raises(WrongResultError, match=r"should be 700000; .* added in blocks"):
        check_plain_sum(1_000_000, target)
