"""Chains of element-wise ops become epilogues, and with reductions they become one kernel."""

import random as seeded

import numpy as np
import pytest

import tuner
from tests.compiler.graphs import assert_as_unoptimised, graph_of, random
from tests.cuda.conftest import address_sanitizer  # noqa: F401
from tests.cuda.gpus import GPUS
from tests.support import cpu_with
from tuner.measure.bench import Bench
from tuner.measure.oracle import Oracle, WrongResultError
from tuner.templates.catalog import Catalog

EPILOGUE = "multiply(x0, x1); tanh(t0); add(t1, x2, activation='relu'); subtract(t2, x3)"
_LAST = {"op": "group_conv2d", "layout": "NHWC", "bias": True}
LAYERS = [
    {"op": "dense", "m": 9, "n": 37, "k": 300, "residual": True},
    {"op": "dense", "m": 30, "n": 2, "k": 70, "activation": "silu"},
    _LAST | {"input": [2, 7, 9, 32], "out_channels": 21, "kernel": 3, "padding": 1},
    _LAST | {"input": [1, 5, 6, 24], "out_channels": 42, "kernel": 1, "groups": 2},
    _LAST | {"input": [1, 9, 40, 6], "out_channels": 3, "kernel": 3},
    _LAST | {"input": [1, 6, 6, 20], "out_channels": 20, "kernel": 3, "groups": 20},
]


def with_epilogue(layer):
    shape = tuner.Workload.from_dict(layer).output_types["y"].shape
    operands = [shape[-1:], shape, ()]
    return tuner.Workload.from_dict(layer | {"epilogue": EPILOGUE, "operands": operands})


def computing(model):
    return [entry.op for entry in model.report if entry.source != "view"]


def gelu(apply, x):
    return apply("multiply", x, apply("add", apply("erf", apply("divide", x, 2**0.5)), 1))


def layer_norm(apply, x):
    centred = apply("subtract", x, apply("mean", x, axes=[-1], keep=True))
    variance = apply("mean", apply("power", centred, 2), axes=[-1], keep=True)
    normal = apply("divide", centred, apply("sqrt", apply("add", variance, 1e-5)))
    return apply("add", apply("multiply", normal, random(x.shape[-1])), 1)


@pytest.mark.parametrize("layer", LAYERS, ids=range(len(LAYERS)))
def test_every_cpu_template_of_a_layer_runs_its_epilogue(layer):
    workload, target = with_epilogue(layer), cpu_with(tuner.devices()[0].isa, 2)
    catalog, bench = Catalog(workload, target), Bench(Oracle(workload.fields), target)
    for template in catalog.templates:
        bench.load(catalog.program(catalog.default_of(template)))


@pytest.mark.slow("builds with sanitizers")
@pytest.mark.parametrize("layer", LAYERS[::5], ids=["dense", "depthwise"])
def test_every_cuda_template_of_a_layer_runs_its_epilogue(layer, address_sanitizer):  # noqa: F811
    workload = with_epilogue(layer)
    catalog, oracle = Catalog(workload, GPUS[1]), Oracle(workload.fields)
    for template in catalog.templates:
        program = catalog.program(catalog.default_of(template))
        oracle.check(address_sanitizer.run(program, oracle.inputs))


def test_check_of_an_epilogue_notices_one_dropped_term():
    op = with_epilogue(LAYERS[0]).fields
    oracle = Oracle(op)
    x, *others = oracle.inputs.values()
    oracle.check({"y": op.expected(x, *others)[0].astype(np.float32)})
    with pytest.raises(WrongResultError):
        oracle.check({"y": op.expected(x * (np.arange(300) > 0), *others)[0].astype(np.float32)})


def test_chain_after_a_reshaped_layer_fuses_into_it_and_keeps_its_schedule(db):
    def network(apply, x, gate):
        rows = apply("dense", apply("reshape", x, to=[-1, 20]), random(33, 20))
        y = apply("reshape", rows, to=[*x.shape[:2], 33])
        return apply("multiply", gelu(apply, apply("add", y, random(33))), gate)

    graph = graph_of(network, x=["batch", "length", 20], gate=["batch", "length", 33])
    typical = {"shapes": {"x": [2, 5, 20], "gate": [2, 5, 33]}, "sizes": [2], "db": db}
    tuner.tune(tuner.Workload("dense", m=10, n=33, k=20), trials=2, db=db)
    model = tuner.compile(graph, strict=True, **typical)
    assert computing(model) == ["dense"]
    for shape in ((2, 5), (1, 1), (3, 9)):
        assert_as_unoptimised(graph, model, random(*shape, 20), random(*shape, 33))


def test_layer_whose_result_escapes_keeps_it():
    def network(apply, x):
        y = apply("tanh", apply("dense", x, random(33, 20)))
        return y, gelu(apply, y)

    graph = graph_of(network, x=[7, 20])
    model = tuner.compile(graph)
    assert computing(model) == ["dense", "fused"]
    assert_as_unoptimised(graph, model, random(7, 20))


def test_layer_norm_is_one_kernel_for_every_size():
    graph = graph_of(layer_norm, x=["batch", "length", 50])
    model = tuner.compile(graph)
    assert [(entry.op, entry.source) for entry in model.report] == [("fused", "generated")]
    for shape in ((1, 1), (2, 70)):
        assert_as_unoptimised(graph, model, random(*shape, 50))


@pytest.mark.slow("compiles many kernels")
@pytest.mark.parametrize("seed", range(24))
def test_random_graph_agrees_with_its_nodes_references(seed):
    rng, sizes = seeded.Random(seed), {"rows": 5, "other": 1 if seed % 4 else 5}

    def network(apply, x, z):
        values = [x, z]
        for _ in range(rng.randint(2, 9)):
            a, b = values[-1], rng.choice([*values, random(18), random(1, 1), 0.5])
            choices = [
                lambda a=a, b=b: apply(rng.choice(["add", "subtract", "multiply"]), a, b),
                lambda a=a, b=b: apply("maximum", b, a),
                lambda a=a: apply(rng.choice(["tanh", "sigmoid", "gelu", "leaky_relu"]), a),
                lambda a=a: apply("clip", a, min=-1, max=2),
                lambda a=a: apply("softmax", a, axis=rng.choice([0, -1])),
                lambda a=a: apply("add", a, apply("mean", a, axes=[rng.choice([0, 1])], keep=True)),
                lambda a=a: apply("dense", a, random(18, 18) / 4),
            ]
            values.append(rng.choice(choices)())
        return values[-1], rng.choice(values)

    shapes = {name: [name if seed % 2 == 0 else size, 18] for name, size in sizes.items()}
    graph = graph_of(network, **shapes)
    inputs = [random(size, 18) + number for number, size in enumerate(sizes.values())]
    assert_as_unoptimised(graph, tuner.compile(graph), *inputs)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("exp(x0", "must be steps"),
        ("exp(t0)", "neither an input nor an earlier"),
        ("__import__('os').getpid()", "is no call of an op"),
        ("clip(x0, min=open('f'))", "steps"),
        ("reshape(x0, to=[4])", "cannot be a step"),
        ("add(x0, x1)", "the steps have 2 inputs"),
    ],
)
def test_bad_steps_are_refused(steps, message):
    with pytest.raises(tuner.WorkloadError, match=message):
        tuner.Workload("fused", shapes=[[4]], steps=steps)
