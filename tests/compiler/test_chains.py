"""A 1x1, depthwise, 1x1 chain becomes one kernel where that pays."""

import dataclasses

import numpy as np
import pytest

import tuner
from tests.compiler.graphs import assert_as_unoptimised, graph_of, random
from tests.support import make_trial
from tuner.core.target import ResolvedTarget

# So small a cache that small images overflow it.
DEVICE = dataclasses.replace(tuner.devices()[0], l2=64 << 10)
TARGET = ResolvedTarget(DEVICE, 1)


def bottleneck(shape=(1, 8, 20, 20), is_shown=False, **window):
    def layers(apply, x):
        wide = apply("group_conv2d", x, random(40, 8, 1, 1), random(40), activation="relu6")
        fields = {"groups": 40, "padding": 1, "activation": "silu"} | window
        filtered = apply("group_conv2d", wide, random(40, 1, 3, 3), **fields)
        y = apply("group_conv2d", filtered, random(8, 40, 1, 1), random(8))
        y = apply("add", y, x) if y.shape == x.shape else y
        return (y, wide) if is_shown else y

    return graph_of(layers, x=shape)


def tuned_ops(model):
    return [entry.op for entry in model.report if entry.schedule]


@pytest.mark.parametrize("window", [{}, {"stride": (2, 1)}, {"padding": 0}])
def test_chain_is_one_kernel_at_any_batch(window, db):
    graph = bottleneck(("batch", 8, 20, 20), **window)
    model = tuner.compile(graph, TARGET, db=db, sizes=[1])
    assert tuned_ops(model) == ["conv_chain"]
    for batch in (1, 3):
        assert_as_unoptimised(graph, model, random(batch, 8, 20, 20))


@pytest.mark.parametrize(
    ("graph", "target"),
    [
        (bottleneck(is_shown=True), TARGET),
        (bottleneck(dilation=2), TARGET),
        (bottleneck((1, 8, 8, 16)), TARGET),
        (bottleneck(), ResolvedTarget(dataclasses.replace(DEVICE, cores=8), 8)),
    ],
    ids=["the wide tensor is an output", "dilated", "it fits the cache", "bands of few rows"],
)
def test_layers_stay_apart(graph, target):
    assert [workload.op for workload in tuner.workloads(graph, target)] == ["group_conv2d"] * 3


def test_log_of_the_separate_layers_still_gives_a_strict_build(db):
    roomy = ResolvedTarget(dataclasses.replace(DEVICE, l2=1 << 30), 1)
    graph = bottleneck()
    with tuner.Log(db) as log:
        log.add_device(DEVICE)
        for workload in tuner.workloads(graph, roomy):
            log.add_trial(make_trial(workload, TARGET, 1e-3))
    assert tuned_ops(tuner.compile(graph, TARGET, db=db, strict=True)) == ["group_conv2d"] * 3

    (chain,) = tuner.workloads(graph, TARGET)
    with tuner.Log(db) as log:
        log.add_trial(make_trial(chain, TARGET, 1e-3))
    assert tuned_ops(tuner.compile(graph, TARGET, db=db, strict=True)) == ["conv_chain"]


@pytest.mark.slow("tunes for seconds")
def test_tuned_chain_builds_from_its_lock_file(db, tmp_path):
    graph, x = bottleneck((1, 8, 160, 160)), random(1, 8, 160, 160)
    target = tuner.Target("cpu", 1)
    tuner.tune(graph, target, trials=3, db=db)
    model = tuner.compile(graph, target, db=db, strict=True)
    model.write_lock(tmp_path / "model.lock")
    locked = tuner.compile(graph, target, lock=tmp_path / "model.lock", strict=True)
    assert tuned_ops(locked) == ["conv_chain"]
    np.testing.assert_array_equal(locked(x), model(x))
    assert_as_unoptimised(graph, locked, x)
