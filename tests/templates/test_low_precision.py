"""Layers in 8 bits, with weights in blocks, and in halves."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tuner
from tests.support import cpu_with, random_inputs, sampled_configs
from tuner.measure.bench import Bench
from tuner.measure.oracle import Oracle, WrongResultError
from tuner.templates.catalog import Catalog

HOST = tuner.devices()[0].isa
WINOGRAD = "tuner.cpu_word_winograd"
targets = st.builds(cpu_with, st.sampled_from([HOST, "wide", "narrow"]), st.integers(1, 3))


def geometry(one_of):
    if one_of(True, False, False):
        return {"op": "dense", "m": one_of(1, 7, 50), "n": one_of(1, 24, 75), "k": one_of(3, 130)}
    groups, inputs, outputs = one_of(
        (1, 3, 20),
        (1, 16, 32),
        (21, 1, 1),
        (32, 1, 1),
        (8, 4, 4),
        (4, 8, 8),
        (2, 16, 16),
        (3, 5, 2),
    )
    layout, size = one_of("NHWC", "NHWC", "NCHW"), [one_of(7, 9), one_of(8, 17)]
    channels = [groups * inputs]
    return {
        "op": "group_conv2d",
        "input": [one_of(1, 2), *(size + channels if layout == "NHWC" else channels + size)],
        "out_channels": groups * outputs,
        "groups": groups,
        "layout": layout,
        "kernel": one_of(1, 3, 3, [2, 4]),
        "stride": one_of(1, 2),
        "dilation": one_of(1, 1, 2),
        "padding": one_of(0, 1, [2, 0, 1, 3]),
    }


def winograd_geometry(one_of):
    layout, size, channels = (
        one_of("NHWC", "NCHW"),
        [one_of(3, 8, 9), one_of(4, 13)],
        [one_of(2, 38)],
    )
    return {
        "op": "group_conv2d",
        "input": [one_of(1, 2), *(size + channels if layout == "NHWC" else channels + size)],
        "out_channels": one_of(5, 32, 43),
        "layout": layout,
        "kernel": 3,
        "padding": one_of(0, 1, [2, 0, 1, 3]),
    }


@st.composite
def integer_layers(draw, geometry=geometry):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    fields, dtype = geometry(one_of), one_of("uint8", "int8", "float32")
    output = one_of("float32", "uint8", "int8")
    residual = fields.get("layout") != "NCHW" and one_of(False, True)
    return tuner.Workload(
        **fields,
        dtype=dtype,
        quantize_input="tensor" if dtype == "float32" else "none",
        weight_dtype=one_of("int8", "int8", "uint8"),
        weight_zeros=one_of(False, True),
        output_dtype=output,
        bias=one_of(False, True),
        residual=residual,
        round_sums=residual and output != "float32" and one_of(False, True),
        activation=one_of("none", "relu", "relu6", "silu"),
    )


@st.composite
def narrow_weights(draw):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    weight, depth = one_of("int4", "int4", "int8", "int8", "bfloat16", "float16"), one_of(64, 192)
    if "int" in weight:
        block = one_of(16, 32, 64, None)
        formats = {"block": block, "weight_zeros": one_of(False, True)}
        formats["scale_dtype"] = one_of("float32", "bfloat16", "float16") if block else "float32"
        formats["quantize_input"] = one_of("none", "block" if block else "none")
    else:
        formats = {"dtype": one_of("float32", weight), "output_dtype": one_of(None, "float32")}
    return tuner.Workload(
        "dense",
        m=one_of(1, 5, 40),
        n=one_of(3, 32, 75),
        k=depth if formats.get("block") or weight == "int4" else depth + 3,
        weight_dtype=weight,
        bias=one_of(False, True),
        residual=one_of(False, True),
        activation=one_of("none", "gelu"),
        **formats,
    )


@st.composite
def narrow_pools(draw):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    return tuner.Workload(
        one_of("adaptive_avg_pool", "adaptive_max_pool"),
        input=[2, one_of(3, 20), 9, one_of(5, 37)],
        layout=one_of("NCHW", "NHWC"),
        output_size=one_of(1, [2, 3]),
        dtype=one_of("uint8", "int8", "float16", "bfloat16"),
    )


def check(workload, target, seed):
    catalog, bench = Catalog(workload, target), Bench(Oracle(workload.fields), target)
    for config in sampled_configs(catalog, 1, seed):
        bench.load(catalog.program(config))


@pytest.mark.slow("compiles many kernels")
@settings(max_examples=15)
@given(st.data(), targets, st.integers(0, 99))
def test_bfloat16_convolutions_are_right(data, target, seed):
    fields = geometry(lambda *choices: data.draw(st.sampled_from(choices)))
    check(tuner.Workload.from_dict(fields | {"dtype": "bfloat16", "bias": True}), target, seed)


@pytest.mark.slow("compiles many kernels")
@settings(max_examples=60)
@given(integer_layers(), targets, st.integers(0, 99))
def test_integer_layers_are_right(workload, target, seed):
    check(workload, target, seed)


@pytest.mark.slow("compiles many kernels")
@settings(max_examples=20)
@given(integer_layers(winograd_geometry), targets, st.integers(0, 99))
def test_integer_layers_that_winograd_takes_are_right(workload, target, seed):
    assert WINOGRAD in Catalog(workload, target).templates
    check(workload, target, seed)


@pytest.mark.slow("compiles many kernels")
@settings(max_examples=40)
@given(narrow_weights(), targets, st.integers(0, 99))
def test_layers_with_narrow_weights_are_right(workload, target, seed):
    check(workload, target, seed)


@settings(max_examples=20)
@given(narrow_pools(), targets, st.integers(0, 99))
def test_narrow_pools_are_right(workload, target, seed):
    check(workload, target, seed)


@pytest.mark.slow("compiles many kernels")
@settings(max_examples=40)
@given(st.data(), st.sampled_from(["uint8", "int8"]), st.sampled_from(["int8", "uint8"]))
def test_sums_of_extreme_values_are_exact(data, dtype, weight_dtype):
    def one_of(*choices):
        return data.draw(st.sampled_from(choices))

    formats = {"dtype": dtype, "weight_dtype": weight_dtype, "output_dtype": "int32"}
    workload = tuner.Workload(**geometry(one_of), **formats, weight_zeros=one_of(False, True))
    inputs = {
        name: np.full(array.shape, one_of(limits.min, limits.max), array.dtype)
        for name, array in random_inputs(workload).items()
        for limits in [np.iinfo(array.dtype)]
    }
    exact = {name: array.astype(np.int64) for name, array in inputs.items()}
    zeros = exact.get("weight_zero", np.zeros(1, np.int64)).flat[0]
    expected = workload.fields.sums(exact["x"] - exact["x_zero"], exact["weight"] - zeros)
    target = cpu_with(HOST)
    for config in sampled_configs(Catalog(workload, target), 0):
        kernel = tuner.build(workload, target, config=config)
        np.testing.assert_array_equal(kernel(**inputs), expected)


@pytest.mark.parametrize(
    "pair", [(64, 64), (65, 64), (-64, -64), (-64, -65), (127, -128), (127, 2)]
)
def test_one_pair_of_weights_at_the_edge_of_saturation_is_exact(pair):
    formats = {"dtype": "uint8", "weight_dtype": "int8", "output_dtype": "int32"}
    kernel = tuner.build(tuner.Workload("dense", m=7, n=70, k=50, **formats))
    for row, column in ((0, 0), (37, 22), (69, 48)):
        weight = np.zeros((70, 50), np.int8)
        weight[row, column : column + 2] = pair
        y = kernel(np.full((7, 50), 255, np.uint8), weight, np.zeros((), np.uint8))
        assert (y == 255 * weight.sum(1, dtype=int)).all()


def test_the_longest_sum_of_255_times_minus_128_is_exact():
    terms = (2**31 - 1) // (255 * 128)
    formats = {"dtype": "uint8", "weight_dtype": "int8", "output_dtype": "int32"}
    kernel = tuner.build(tuner.Workload("dense", m=3, n=9, k=terms, **formats))
    x, weight = np.full((3, terms), 255, np.uint8), np.full((9, terms), -128, np.int8)
    assert (kernel(x, weight, np.zeros((), np.uint8)) == -255 * 128 * terms).all()


def test_winograd_takes_the_longest_sum_whose_fourfold_fits_and_is_exact():
    def layer(channels):
        formats = {"dtype": "uint8", "weight_dtype": "int8", "output_dtype": "int32"}
        shape = {"input": [1, 4, 4, channels], "out_channels": 8, "kernel": 3, "layout": "NHWC"}
        return tuner.Workload("group_conv2d", **shape, **formats)

    channels, target = (2**29 - 1) // (9 * 255 * 128) // 2 * 2, cpu_with(HOST)
    assert WINOGRAD not in Catalog(layer(channels + 2), target).templates
    config = Catalog(layer(channels), target).default_of(WINOGRAD)
    x = np.full((1, 4, 4, channels), 255, np.uint8)
    weight = np.full((8, channels, 3, 3), -128, np.int8)
    y = tuner.build(layer(channels), target, config=config)(x, weight, np.zeros((), np.uint8))
    assert (y == -255 * 128 * 9 * channels).all()


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("scale", [1e3, 1e12, 1e36])
def test_results_far_beyond_their_range_saturate(dtype, scale):
    workload = tuner.Workload("dense", m=1, n=24, k=4, dtype=dtype, weight_dtype="int8")
    weight = np.resize(np.array([[127] * 4, [-127] * 4], np.int8), (24, 4))
    scales = {"weight_scale": np.full(24, scale, "f"), "x_scale": np.ones((), "f")}
    zeros = {"x_zero": np.zeros((), dtype), "y_zero": np.full((), 3, dtype)}
    kernel, limits = tuner.build(workload), np.iinfo(dtype)
    y = kernel(np.full((1, 4), 99, dtype), weight, y_scale=np.ones((), "f"), **scales, **zeros)
    assert y.tolist() == [[limits.max, limits.min] * 12]


def test_the_check_refuses_a_result_that_is_one_step_off():
    workload = tuner.Workload("dense", m=9, n=9, k=64, dtype="uint8", weight_dtype="int8")
    oracle = Oracle(workload.fields)
    y = tuner.build(workload)(**oracle.inputs)
    oracle.check({"y": y})
    with pytest.raises(WrongResultError):
        oracle.check({"y": y ^ 1})


@pytest.mark.parametrize(
    ("fields", "field", "problem"),
    [
        ({"weight_dtype": "int4", "k": 48}, "block", "32 does not divide the 48 inputs"),
        ({"weight_dtype": "int4", "block": 8}, "block", "multiple of 16"),
        ({"block": 32}, "block", "needs int4 or int8"),
        ({"dtype": "uint8", "weight_dtype": "int8", "k": 70_000}, "k", "overflow 32 bits"),
        ({"dtype": "uint8", "weight_dtype": "int4"}, "weight_dtype", "must be uint8 or int8"),
        ({"dtype": "int8", "output_dtype": "int32", "bias": True}, "output_dtype", "plain sums"),
        ({"dtype": "float16", "tf32": True}, "tf32", "is for float32 layers"),
        ({"weight_dtype": "int8", "scale_dtype": "float16"}, "scale_dtype", "needs a `block`"),
        ({"weight_zeros": True}, "weight_zeros", "needs integer weights"),
    ],
)
def test_formats_that_do_not_fit_are_refused_by_field(fields, field, problem):
    with pytest.raises(tuner.WorkloadError, match=problem) as caught:
        tuner.Workload("dense", **{"m": 1, "n": 8, "k": 64} | fields)
    assert caught.value.field == field


def test_a_scale_of_the_wrong_shape_is_named():
    workload = tuner.Workload("dense", m=1, n=8, k=64, weight_dtype="int4")
    inputs = random_inputs(workload) | {"weight_scale": np.ones(8, np.float32)}
    with pytest.raises(tuner.ArrayError, match=r"weight_scale.*\(8, 2\)"):
        tuner.build(workload)(**inputs)
