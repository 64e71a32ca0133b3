"""A kernel keeps its own config, and reads a weight that was packed for another's."""

import random

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tuner
from tests import strategies
from tests.support import assert_right, cpu_with, random_inputs
from tuner.measure.bench import Bench
from tuner.measure.oracle import Oracle
from tuner.runtime.devices import load
from tuner.runtime.kernel import Kernel, Variant
from tuner.templates.catalog import Catalog

HOST = tuner.devices()[0].isa
targets = st.builds(cpu_with, st.sampled_from([HOST, "wide", "narrow"]), st.integers(1, 2))
_WIDE = {"channels": [9, 20, 35, 72], "stride": 1, "dilation": [1, 1]}
_POINTWISE = strategies.convolutions(kernel=[1, 1], padding=[0] * 4, layout="NHWC", **_WIDE)
_SQUARE = strategies.convolutions(kernel=[3, 3], **_WIDE).filter(lambda w: w.groups < 8)
PAIRS = {
    ("cpu_dense", "cpu_dense"): strategies.dense(),
    ("cpu_conv_pointwise", "cpu_conv_pointwise"): _POINTWISE,
    ("cpu_conv_pointwise", "cpu_conv_channels"): _POINTWISE,
    ("cpu_conv_channels", "cpu_conv_pointwise"): _POINTWISE,
    ("cpu_conv_channels", "cpu_conv_channels"): _SQUARE,
    ("cpu_conv_winograd", "cpu_conv_winograd"): _SQUARE,
}


def changed(workload, batch, **fields):
    size = {"m": batch} if workload.op == "dense" else {"input": [batch, *workload.input[1:]]}
    return tuner.Workload.from_dict(workload.to_dict() | size | fields)


def sample(catalog, template, rng):
    return catalog.check({"template": template, **catalog.space.parts[template].sample(rng)})


def follower(workload, target, templates, seed):
    """A catalog, a config of it that reads another's panels, and the packers of that other."""
    rng, catalog = random.Random(seed), Catalog(workload, target)
    other = changed(workload, 5, bias=not workload.bias, residual=False)
    owner = Catalog(other, cpu_with(target.device.isa, threads=3))
    for _ in range(20):
        config, theirs = sample(catalog, templates[0], rng), sample(owner, templates[1], rng)
        following = catalog.packed_like(config, owner.packing(theirs))
        if following != config:
            assert following.items() >= config.items()
            assert catalog.packing(following) == owner.packing(theirs)
            return catalog, following, owner.program(theirs).packers
    return assume(False)


@pytest.mark.slow("compiles many kernels")
@pytest.mark.parametrize("templates", PAIRS, ids=" reads ".join)
@settings(max_examples=10)
@given(data=st.data(), target=targets, seed=st.integers(0, 1000))
def test_kernel_is_right_with_the_packer_of_another_config(templates, data, target, seed):
    workload = data.draw(PAIRS[templates])
    catalog, config, packers = follower(workload, target, templates, seed)
    program = catalog.program(config)
    assert repr(program.packers) == repr(packers)
    Bench(Oracle(workload.fields), target).load(program)


@pytest.mark.slow("compiles many kernels")
@pytest.mark.parametrize("templates", PAIRS, ids=" reads ".join)
@settings(max_examples=3)
@given(data=st.data(), target=targets, seed=st.integers(0, 1000))
def test_kernel_for_a_run_time_batch_is_right_with_it_too(templates, data, target, seed):
    workload = data.draw(PAIRS[templates])
    catalog, config, packers = follower(workload, target, templates, seed)
    program = catalog.program(config, changed(workload, "?"))
    assert repr(program.packers) == repr(packers)
    dynamic = changed(workload, "?")
    kernel = Kernel(dynamic, [Variant(1, tuner.best(workload, target), load(program, target))])
    for batch in (1, 7):
        inputs = random_inputs(dynamic.with_size(batch))
        assert_right(dynamic.with_size(batch), inputs, kernel(*inputs.values()))


@pytest.mark.parametrize("isa", ["avx2", "avx512", "neon"])
def test_default_for_any_batch_reads_the_panels_of_the_largest(isa):
    layer = tuner.Workload("dense", m=512, n=768, k=768)
    owner = Catalog(layer, cpu_with(isa))
    for batch in (1, 2, 4, 8, 16, 128):
        catalog = Catalog(changed(layer, batch), cpu_with(isa, threads=2))
        config = catalog.packed_like(catalog.default, owner.packing(owner.default))
        assert repr(catalog.program(config).packers) == repr(owner.program(owner.default).packers)


def test_kernel_that_streams_its_weight_refuses_panels_much_wider_than_its_tile():
    layer = tuner.Workload("dense", m=1, n=768, k=768)
    one, two, many = (Catalog(changed(layer, m), cpu_with("avx2")) for m in (1, 2, 128))
    widest = one.packing(one.check({**one.default, "streams": 1}))
    assert two.packed_like(two.default, widest) == two.default
    assert many.packing(many.packed_like(many.default, widest)) == widest


def test_config_is_unchanged_by_a_packing_that_it_cannot_read():
    layer = {"input": [1, 8, 8, 24], "out_channels": 24, "kernel": 3, "layout": "NHWC"}
    catalog = Catalog(tuner.Workload("group_conv2d", **layer), cpu_with("avx512"))
    direct, winograd = map(catalog.default_of, ["cpu_conv_channels", "cpu_conv_winograd"])
    half_a_vector = catalog.packing(catalog.check(direct | {"lanes": 8, "vectors": 1}))
    assert direct.lanes == 16
    for packing in (catalog.packing(winograd), half_a_vector, catalog.packing(direct), {}):
        assert catalog.packed_like(direct, packing) == direct


def test_vectors_that_span_groups_neither_offer_a_packing_nor_follow_one():
    layer = {"input": [1, 32, 8, 8], "out_channels": 32, "kernel": 3, "groups": 32}
    catalog = Catalog(tuner.Workload("group_conv2d", **layer), cpu_with("avx2"))
    spanning = catalog.default_of("cpu_conv_channels")
    within_a_group = catalog.packing(tuner.Config(spanning, stage=False))
    assert within_a_group
    assert catalog.packing(spanning) == {}
    assert catalog.packed_like(spanning, within_a_group) == spanning
