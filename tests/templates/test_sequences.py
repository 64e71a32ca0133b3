"""The kernels of sequence models: attention, 1-D convolution, the cache and cumulative sums."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tuner
from tests.support import cpu_with
from tuner.codegen.builder import Builder
from tuner.core.tensor_type import TensorType
from tuner.measure.bench import Bench
from tuner.measure.oracle import Oracle
from tuner.ops.attention import axes_of
from tuner.templates.catalog import Catalog

HOST = tuner.devices()[0].isa
targets = st.builds(cpu_with, st.sampled_from([HOST, "wide", "narrow"]), st.integers(1, 3))
LAYOUTS = ["BHSD", "BSHD", "SBHD"]


@st.composite
def attentions(draw):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    batch, kv_heads, group = one_of(1, 2), one_of(1, 3), one_of(1, 2)
    queries, keys = one_of(1, 3, 16, 37, 150), one_of(1, 5, 37, 130)
    size, value_size = one_of(4, 20, 32), one_of(3, 32, 150)
    layout, first = [one_of(*LAYOUTS) for _ in range(4)], [one_of(0, 1) for _ in range(3)]
    shapes = {
        "query": (batch, kv_heads * group + first[0], queries, size),
        "key": (batch, kv_heads + first[1], keys, size),
        "value": (batch, kv_heads + first[2], keys, value_size),
    }
    scores = batch, kv_heads * group, queries, keys
    return tuner.Workload(
        "attention",
        **{n: [shapes[n][a] for a in axes_of(own)] for n, own in zip(shapes, layout, strict=False)},
        layout=layout,
        heads=[kv_heads * group, kv_heads],
        first_heads=first,
        mask=one_of(None, [one_of(extent, 1) for extent in scores]),
        mask_dtype=one_of("float32", "bool"),
        softcap=one_of(0, 0, 2),
        window=one_of(None, None, 1, 30),
        align=one_of("start", "end"),
        zero_rows=one_of("masked", "nan", "none"),
        **{flag: draw(st.booleans()) for flag in ("causal", "lengths", "starts")},
    )


@st.composite
def convolutions(draw):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    groups, inputs, outputs = one_of((1, 20, 70), (1, 33, 2), (3, 9, 17), (21, 1, 1), (2, 8, 1))
    return tuner.Workload(
        "conv1d",
        input=[one_of(1, 2), one_of(13, 50, 170), groups * inputs],
        out_channels=groups * outputs,
        groups=groups,
        layout="NWC",
        kernel=one_of(1, 2, 5),
        stride=one_of(1, 1, 3),
        dilation=one_of(1, 3),
        padding=[one_of(0, 2, 20), one_of(0, 5)],
        input_slope=one_of(1, 0.1),
        activation=one_of("none", "gelu"),
        **{flag: draw(st.booleans()) for flag in ("bias", "residual")},
    )


def with_open_sizes(tensors, known):
    """Each extent but the `known` ones is named after its value, and left for run time."""
    return {
        name: TensorType(
            [n if known(name, a) else f"n{n}" for a, n in enumerate(tensor.shape)], tensor.dtype
        )
        for name, tensor in tensors.items()
    }


def verify(workload, target, seed, known=None):
    """Each template's default and a drawn config; with `known`, the latter at run-time sizes."""
    catalog, bench = Catalog(workload, target), Bench(Oracle(workload.fields), target)
    for template, space in catalog.space.parts.items():
        bench.load(catalog.program(catalog.default_of(template)))
        config = catalog.check({"template": template, **space.sample(random.Random(seed))})
        sides = workload.input_types, workload.output_types
        builder = Builder(*(with_open_sizes(side, known) if known else side for side in sides))
        bench.load(catalog.write(builder, config))


@pytest.mark.slow("compiles many kernels")
@settings(max_examples=30)
@given(attentions(), targets, st.integers(0, 1000))
def test_attention_agrees_with_the_reference(workload, target, seed):
    layouts = dict(zip(["query", "key", "value", "y"], workload.layout, strict=True))
    verify(workload, target, seed, lambda name, a: name in layouts and layouts[name][a] in "HD")


@pytest.mark.slow("compiles many kernels")
@settings(max_examples=25)
@given(convolutions(), targets, st.integers(0, 1000))
def test_convolution_agrees_with_the_reference(workload, target, seed):
    def is_known(name, axis):
        is_same_length = workload.fields.out_length == workload.fields.length
        return name in ("weight", "bias") or axis == 2 or (axis == 1 and not is_same_length)

    verify(workload, target, seed, is_known)


@pytest.mark.parametrize(
    "description",
    [
        {"op": "append", "past": [5, 3, 2, 20], "new": [2, 3, 2, 20]},
        {"op": "append", "past": [5, 3, 7], "new": [2, 3, 7], "starts": True, "length": 6},
        {"op": "cumulative_sum", "input": [3, 40], "dtype": "int64"},
        {
            "op": "cumulative_sum",
            "input": [3, 9, 21],
            "axis": 1,
            "exclusive": True,
            "reverse": True,
        },
    ],
    ids=lambda description: description["op"],
)
def test_walk_along_a_sequence_agrees_with_the_reference(description, target):
    verify(tuner.Workload.from_dict(description), target, 0)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize(
    ("fill", "zero_rows", "expected"),
    [
        (-np.inf, "masked", 0),
        (-np.inf, "nan", 0),
        (-np.inf, "none", np.nan),
        (np.finfo(np.float32).min, "masked", "the mean"),
        (np.nan, "masked", np.nan),
        (np.nan, "nan", 0),
    ],
)
def test_wholly_masked_row(queries, fill, zero_rows, expected):
    shapes = {"query": [1, 1, queries, 8], "key": [1, 1, 200, 8], "mask": [1, 1, queries, 200]}
    workload = tuner.Workload("attention", **shapes, zero_rows=zero_rows)
    inputs = workload.fields.random_inputs(np.random.default_rng(0))
    inputs["mask"][0, 0, 0] = fill
    y = tuner.build(workload)(**inputs)
    row = inputs["value"][0, 0].mean(0) if expected == "the mean" else np.full(8, expected)
    np.testing.assert_allclose(y[0, 0, 0], row, atol=1e-6)
    np.testing.assert_allclose(y, workload.fields.expected(*inputs.values())[0], atol=1e-5)


def test_attentions_scratch_does_not_grow_with_the_length(target):
    def scratch_bytes(length):
        catalog = Catalog(tuner.Workload("attention", query=[1, 4, length, 64]), target)
        return sum(buffer.type.nbytes() for buffer in catalog.program(catalog.default).scratch)

    assert scratch_bytes(1 << 15) == scratch_bytes(1 << 10) < 1 << 20


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mask": [1, 1, 7, 9]}, r"mask: \(1, 1, 7, 9\) does not broadcast to the scores'"),
        ({"key": [2, 3, 8, 16]}, "its 3 heads do not divide 4"),
        ({"key": [2, 4, 8, 15]}, "has heads of size 15"),
        ({"layout": "BDSH"}, "layout: must be an order of B, H and S before D"),
    ],
)
def test_attention_that_does_not_fit_is_refused(fields, message):
    with pytest.raises(tuner.WorkloadError, match=message):
        tuner.Workload("attention", query=[2, 4, 8, 16], **fields)
