"""Symbolic sizes in graphs: on any axis, several to a kernel, and through plug-ins."""

import math
from typing import ClassVar

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tuner
from tests.compiler.graphs import assert_as_unoptimised, graph_of, random
from tests.support import forbid_compiling, make_trial
from tuner import Dim
from tuner.compiler.optimise import optimise


class BlockSums(tuner.Op):
    """The sum of each block of 2048 rows."""

    name: ClassVar[str] = "block_sums"

    input: tuple[int, int]

    def inputs(self):
        return {"x": self.input}

    def outputs(self):
        return {"y": (math.ceil(self.input[0] / 2048), self.input[1])}

    def reference(self, x):
        return np.add.reduceat(x, range(0, len(x), 2048))


class UntraceableBlockSums(BlockSums):
    name: ClassVar[str] = "untraceable_block_sums"

    def outputs(self):
        return {"y": (len(range(0, self.input[0], 2048)), self.input[1])}


tuner.register_op(BlockSums)
tuner.register_op(UntraceableBlockSums)


@pytest.mark.parametrize("op", ["block_sums", "untraceable_block_sums"])
def test_plugin_has_as_many_rows_as_its_shape_function_says(op):
    def network(apply, x):
        return apply("relu", apply("dense", apply(op, x), random(3, 4)))

    graph = graph_of(network, x=["n", 4])
    if op == "block_sums":
        assert graph.outputs[0].shape == ((Dim("n") + 2047) // 2048, 3)
    model = tuner.compile(graph)
    for rows in (5, 2048, 2049, 9000):
        assert model(random(rows, 4))[0].shape == (math.ceil(rows / 2048), 3)
        assert_as_unoptimised(graph, model, random(rows, 4))


def test_attention_over_a_growing_cache_compiles_nothing(monkeypatch):
    def attention(apply, past, x, mask):
        batch, length, _ = x.shape
        rows = apply("dense", apply("reshape", x, to=[-1, 8]), random(8, 8))
        heads = apply(
            "transpose", apply("reshape", rows, to=[batch, length, 2, 4]), axes=[0, 2, 1, 3]
        )
        keys = apply("concatenate", past, heads, axis=2)
        scores = apply("matmul", heads, apply("transpose", keys, axes=[0, 1, 3, 2]))
        return keys, apply("softmax", apply("add", scores, mask))

    total = Dim("past") + Dim("length")
    shapes = {"past": ["b", 2, "past", 4], "x": ["b", "length", 8], "mask": ["b", 1, 1, total]}
    graph = graph_of(attention, **shapes)
    assert graph.outputs[1].shape == (Dim("b"), 2, Dim("length"), total)
    model = tuner.compile(graph)
    forbid_compiling(monkeypatch)
    for b, past, length in [(1, 1, 1), (1, 37, 1), (3, 5, 70), (2, 100, 19)]:
        inputs = random(b, 2, past, 4), random(b, length, 8), random(b, 1, 1, past + length)
        assert_as_unoptimised(graph, model, *inputs)
    with pytest.raises(tuner.ArrayError, match=r"from past and x, length \+ past is 119, but mask"):
        model(*inputs[:2], random(2, 1, 1, 118))


STEPS = [
    lambda apply, a, b, axes: apply("transpose", a, axes=axes),
    lambda apply, a, b, axes: apply("softmax", a, axis=axes[0]),
    lambda apply, a, b, axes: apply("concatenate", a, apply("exp", a), a, axis=axes[0]),
    lambda apply, a, b, axes: apply("split", a, parts=2, axis=axes[0]),
    lambda apply, a, b, axes: apply("subtract", a, b),
    lambda apply, a, b, axes: apply("multiply", b, apply("mean", a, axes=axes[:1], keep=True)),
    lambda apply, a, b, axes: apply("gather", a, [0, -1, 0], axis=axes[0]),
]
extents = st.sampled_from([1, 2, 3, 7, 16, 19, 70])


@pytest.mark.slow("compiles many kernels")
@settings(max_examples=80)
@given(
    step=st.sampled_from(STEPS),
    axes=st.permutations(range(3)),
    shape=st.tuples(extents, extents, extents),
    unknown=st.tuples(*[st.booleans()] * 3),
    repeats=st.tuples(*[st.booleans()] * 3),
    typical=st.sampled_from([1, 5]),
)
def test_generated_kernels_take_any_axis_at_run_time(step, axes, shape, unknown, repeats, typical):
    other = [1 if is_repeated else n for n, is_repeated in zip(shape, repeats, strict=True)]
    a, b = ([("?" if u else n) for n, u in zip(s, unknown, strict=True)] for s in (shape, other))
    graph = graph_of(lambda apply, a, b: step(apply, a, b, axes), a=a, b=b)
    model = tuner.compile(graph, sizes=[typical])
    assert_as_unoptimised(graph, model, random(*shape), random(*other))


bounds = st.none() | st.integers(-12, 12) | st.sampled_from([-(2**63), 2**63 - 1])


@settings(max_examples=200)
@given(bounds, bounds, st.sampled_from([None, 1, 2, 3, -1, -2]), st.integers(1, 14))
def test_slice_of_an_unknown_length_is_as_long_as_pythons(start, stop, step, length):
    graph = graph_of(lambda apply, x: apply("slice", x, slices=[(start, stop, step)]), x=["n"])
    expected = len(range(length)[start:stop:step])
    assert graph.outputs[0].type.extents({"n": length}) == (expected,)


def test_sizes_are_for_the_batch_and_shapes_for_the_rest():
    graph = graph_of(
        lambda apply, x: apply("dense", apply("reshape", x, to=[-1, 4]), random(3, 4)),
        x=["batch", "length", 4],
    )
    found = tuner.workloads(graph, sizes=[1, 8], shapes={"x": [2, 100, 4]})
    assert [workload.m for workload in found] == [100, 800]


def test_size_that_no_input_gives_is_refused():
    with pytest.raises(tuner.ModelError, match="no input has an axis of the size n"):
        tuner.compile(graph_of(lambda apply, x: apply("relu", x), x=[2 * Dim("n")]))


def log_as_tuned(target, *workloads):
    with tuner.Log() as log:
        log.add_device(target.device)
        for workload in workloads:
            log.add_trial(make_trial(workload, target, 1.0))


def test_strict_build_falls_back_on_a_layer_that_was_tuned_without_its_residual(target):
    def network(apply, x):
        flat, again = (apply("reshape", x, to=[-1, 4]) for _ in range(2))
        return apply("relu", apply("add", apply("dense", flat, random(4, 4)), again))

    graph = graph_of(network, x=["n", 8])
    assert [node.op for node in optimise(graph).nodes] == ["reshape", "dense"]
    with pytest.raises(tuner.NoScheduleError, match="residual=true"):
        tuner.compile(graph, target, sizes=[3], strict=True)
    log_as_tuned(target, tuner.Workload("dense", m=6, n=4, k=4))
    model = tuner.compile(graph, target, sizes=[3], strict=True)
    (layer,) = model.report[1:]  # with the addition as its epilogue
    assert (layer.source, layer.schedule.workload.residual) == ("exact", False)
    assert_as_unoptimised(graph, model, random(5, 8))


def test_strict_build_falls_back_on_sizes_that_were_typical_of_every_axis(target):
    graph = graph_of(
        lambda apply, x: apply("dense", apply("reshape", x, to=[-1, 4]), random(3, 4)),
        x=["batch", "length", 4],
    )
    log_as_tuned(target, tuner.Workload("dense", m=9, n=3, k=4))
    model = tuner.compile(graph, target, sizes=[3], shapes={"x": [1, 100, 4]}, strict=True)
    assert [entry.schedule.workload.m for entry in model.report if entry.schedule] == [9]
