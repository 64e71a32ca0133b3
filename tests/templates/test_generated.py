"""The kernels that have nothing to tune, in guarded memory."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tuner
from tests.support import cpu_with
from tuner.measure.bench import Bench
from tuner.measure.oracle import Oracle
from tuner.ops.elementwise import BINARY, UNARY
from tuner.templates.catalog import Catalog

targets = st.builds(
    cpu_with, st.sampled_from([tuner.devices()[0].isa, "wide", "narrow"]), st.integers(1, 2)
)
shapes = st.lists(st.sampled_from([1, 2, 3, 5, 17, 70]), min_size=1, max_size=4).filter(
    lambda s: np.prod(s) < 50_000
)


@st.composite
def arithmetic(draw):
    shape = draw(shapes | st.just([4100]) | st.just([]))
    operands = [
        [draw(st.sampled_from([n, n, 1])) for n in shape[draw(st.integers(0, 2)) :]] for _ in "ab"
    ]
    return tuner.Workload(draw(st.sampled_from(list(BINARY))), shapes=operands, activation="relu6")


@st.composite
def transposes(draw):
    shape = draw(shapes | st.just([2, 3, 30, 31]))
    return tuner.Workload("transpose", input=shape, axes=draw(st.permutations(range(len(shape)))))


@st.composite
def along_an_axis(draw):
    shape = draw(shapes)
    axis, lengths = (
        draw(st.integers(0, len(shape) - 1)),
        draw(st.lists(st.integers(1, 20), min_size=2, max_size=3)),
    )
    *parts, whole, product = (
        [*shape[:axis], n, *shape[axis + 1 :]]
        for n in (*lengths, sum(lengths), lengths[0] * lengths[1])
    )
    options = [
        tuner.Workload("softmax", input=shape, axis=axis - len(shape)),
        tuner.Workload("concatenate", shapes=parts, axis=axis),
        tuner.Workload("split", input=whole, at=np.cumsum(lengths[:-1]), axis=axis),
        tuner.Workload("shuffle_channels", input=product, groups=lengths[0], axis=axis),
    ]
    return draw(st.sampled_from(options))


@st.composite
def pools(draw):
    rank, is_last = draw(st.integers(1, 3)), draw(st.booleans())
    sizes, kernel, stride, dilation = (
        draw(st.lists(st.integers(*span), min_size=rank, max_size=rank))
        for span in ((5, 9), (1, 3), (1, 3), (1, 2))
    )
    padding = [draw(st.integers(0, size - 1)) for size in kernel * 2]
    channels = draw(st.sampled_from([1, 7, 70]))
    kind = draw(
        st.sampled_from(
            [{"op": "max_pool"}, {"op": "avg_pool"}, {"op": "avg_pool", "count_padding": True}]
        )
    )
    shape = [2, *sizes, channels] if is_last else [2, channels, *sizes]
    geometry = {"kernel": kernel, "stride": stride, "dilation": dilation, "padding": padding}
    return tuner.Workload(
        **kind, input=shape, **geometry, ceil=draw(st.booleans()), channels_last=is_last
    )


@pytest.mark.slow("compiles many kernels")
@pytest.mark.parametrize("family", [arithmetic, transposes, along_an_axis, pools])
@settings(max_examples=60)
@given(data=st.data(), target=targets)
def test_any_shape_agrees_with_the_reference(family, data, target):
    catalog = Catalog(data.draw(family()), target)
    assume(not catalog.workload.is_empty)
    Bench(Oracle(catalog.workload.fields), target).load(catalog.program(catalog.default))


@settings(max_examples=40)
@given(
    sizes=st.tuples(st.integers(1, 30), st.integers(1, 150), st.sampled_from([1, 7, 64, 91, 9001])),
    outputs_first=st.booleans(),
    target=targets,
)
def test_dense_in_place_agrees_with_the_reference(sizes, outputs_first, target):
    fields = dict(zip("mnk", sizes, strict=True), outputs_first=outputs_first)
    catalog = Catalog(tuner.Workload("dense_in_place", **fields), target)
    Bench(Oracle(catalog.workload.fields), target).load(catalog.program(catalog.default))


@pytest.mark.parametrize("op", [*UNARY, "clip", "leaky_relu", "hard_sigmoid"])
def test_function_is_accurate_over_its_whole_range(op):
    sizes = np.concatenate(
        [np.geomspace(1e-44, 3e38, 2000), np.linspace(0, 12, 1000), 2.0 ** np.arange(-9, 9)]
    )
    x = np.concatenate([sizes, -sizes, [np.nan, np.inf, -np.inf]]).astype(np.float32)
    workload = tuner.Workload(op, input=x.shape, **({"min": -1, "max": 2} if op == "clip" else {}))
    with np.errstate(over="ignore"):
        expected = workload.fields.expected(x)[0].astype(np.float32)
    floor = 1e-6 if op in ("gelu", "silu", "hard_sigmoid") else 1e-37
    np.testing.assert_allclose(tuner.build(workload)(x), expected, rtol=2e-6, atol=floor)


@pytest.mark.parametrize("colours", [2, 3, 8])
def test_image_with_few_channels_is_interleaved(colours):
    x = np.arange(2 * colours * 37 * 41, dtype=np.float32).reshape(2, colours, 37, 41)
    kernel = tuner.build(tuner.Workload("transpose", input=x.shape, axes=[0, 2, 3, 1]))
    assert (kernel(x) == x.transpose(0, 2, 3, 1)).all()


def test_log2_of_a_power_of_two_is_exact():
    powers = np.arange(-149, 128)
    assert (
        tuner.build(tuner.Workload("log2", input=len(powers)))(np.float32(2.0**powers)) == powers
    ).all()


@pytest.mark.parametrize("op", ["exp", "sigmoid", "silu"])
def test_exponential_is_right_up_to_overflow_and_down_through_the_subnormals(op):
    edges = [88.5, 88.72283, 88.72284, -88.72, -103.9, -104, -174.5, -1e30, np.inf, np.nan]
    x = np.concatenate([np.linspace(-180, 90, 27001), edges]).astype(np.float32)
    if op != "exp":  # their denominator overflows, as PyTorch's does
        x = x[~(x < -88.72)]
    with np.errstate(all="ignore"):
        wide = x.astype(np.float64)
        sigmoid = 1 / (1 + np.exp(-wide))
        expected = {"exp": np.exp(wide), "sigmoid": sigmoid, "silu": wide * sigmoid}[op]
        expected = expected.astype(np.float32)
    actual = tuner.build(tuner.Workload(op, input=x.shape))(x)
    np.testing.assert_allclose(actual, expected, rtol=3e-7, atol=1.5e-45)
