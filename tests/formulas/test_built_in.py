"""Built-in ops whose kernels come from formulas agree with their NumPy references."""

import random as seeded

import numpy as np
import pytest

import tuner
from tests.compiler.graphs import assert_as_unoptimised, graph_of, random
from tests.cuda.conftest import address_sanitizer, thread_sanitizer  # noqa: F401
from tests.cuda.gpus import GPUS
from tests.support import cpu_with
from tuner.codegen.cuda_c import print_cuda
from tuner.codegen.nvrtc import find_nvrtc
from tuner.measure.bench import Bench
from tuner.measure.oracle import Oracle
from tuner.templates.catalog import Catalog

LAYER_NORM = (
    "mean(x0, axes=[-1], keep=True); subtract(x0, t0); multiply(t1, t1); "
    "mean(t2, axes=[-1], keep=True); sqrt(t3); divide(t1, t4); multiply(t5, x1)"
)
TRANSPOSED = {"op": "conv2d_transpose", "shapes": [[2, 6, 5, 19], [6, 4, 4, 3], [8]], "groups": 2}
CASES = [
    {"op": "matmul", "shapes": [[2, 1, 35, 40], [3, 40, 33]]},
    {"op": "matmul", "shapes": [[40], [3, 40, 7]]},
    {"op": "matmul", "shapes": [[2, 5, 40], [40]]},
    {"op": "matmul", "shapes": [[9001], [9001]]},
    {"op": "mean", "input": [3, 20, 7, 7], "axes": [2, 3]},
    {"op": "mean", "input": [30, 4, 21], "axes": [0, -1], "keep": True},
    {"op": "slice", "input": [5, 70], "slices": [[-3, None, None], [60, 2, -3]]},
    {"op": "slice", "input": [5, 9, 20], "slices": [[None, None, -1], [1, 2**63 - 1, 2]]},
    {"op": "slice", "input": [9], "slices": [[-20, None, -1]], "clamp_start": True},
    *(
        {"op": "pad", "input": [2, 3, 37], "before": [0, 7, 2], "after": [0, 1, 20], "mode": mode}
        for mode in ("constant", "edge", "reflect", "wrap")
    ),
    {"op": "pad", "input": [3, 9], "before": [1, 1], "after": [0, 2], "value": 3, "dtype": "int8"},
    {"op": "pad", "input": [1, 1], "before": [2, 1], "after": [0, 2], "mode": "reflect"},
    {"op": "broadcast", "shapes": [[3, 1, 1]], "to": [2, 1, 5, 21], "dtype": "bool"},
    {"op": "repeat", "input": [3, 21], "repeats": [2, 1, 3]},
    {"op": "repeat", "input": [3, 21, 2], "repeats": [3], "axis": 1, "dtype": "float16"},
    TRANSPOSED | {"stride": [2, 3], "padding": [1, 0, 2, 1], "output_padding": [1, 2]},
    TRANSPOSED | {"stride": 2, "dilation": [2, 3]},
    {"op": "conv2d_transpose", "shapes": [[1, 20, 8, 8], [20, 5, 2, 2]], "stride": 4},
    {"op": "local_response_norm", "input": [2, 7, 5, 5], "size": 4, "alpha": 0.5},
    {"op": "batch_norm", "input": [2, 5, 3, 7]},
    {"op": "transpose", "input": [3, 20, 7], "axes": [2, 0, 1], "dtype": "int64"},
    {"op": "multiply", "shapes": [[3, 1, 20], [4, 20]], "dtype": "bfloat16"},
    {"op": "fused", "shapes": [[2, 9, 50], [50]], "steps": LAYER_NORM},
    {"op": "fused", "shapes": [[2, 9, 50], [2, 1, 50]], "steps": "add(x0, x1); softmax(t0)"},
]
WITHOUT_FORMULAS = [
    {"op": "stack", "shapes": [[3, 21]] * 3, "axis": axis, "dtype": dtype}
    for axis, dtype in ((0, "float32"), (1, "int8"), (-1, "int64"))
] + [
    {"op": "roi_align", "shapes": [[2, 150, 9, 13], [11, 4], [11]], "output_size": [3, 2]} | fields
    for fields in ({}, {"samples": 2, "aligned": False, "scale": 0.25, "index_dtype": "int64"})
]


def _name(case):
    return case["op"]


@pytest.mark.slow("compiles many kernels")
@pytest.mark.parametrize("case", CASES + WITHOUT_FORMULAS, ids=_name)
def test_cpu_kernel_agrees_with_the_reference(case):
    workload, rng = tuner.Workload.from_dict(case), seeded.Random(str(case))
    target = cpu_with(rng.choice([tuner.devices()[0].isa, "narrow"]), rng.randint(1, 2))
    catalog = Catalog(workload, target)
    configs = [catalog.default] + [catalog.space.sample(rng)] * (catalog.space.size > 1)
    for oracle in Oracle(workload.fields).panel():
        for config in configs:
            Bench(oracle, target).load(catalog.program(config))


@pytest.mark.slow("builds with sanitizers")
@pytest.mark.parametrize("case", CASES[::3], ids=_name)
def test_cuda_kernel_agrees_with_the_reference(case, address_sanitizer):  # noqa: F811
    workload = tuner.Workload.from_dict(case)
    catalog, oracle = Catalog(workload, GPUS[1]), Oracle(workload.fields)
    oracle.check(address_sanitizer.run(catalog.program(catalog.default), oracle.inputs))


@pytest.mark.slow("builds with sanitizers")
@pytest.mark.parametrize("sanitizer", ["address_sanitizer", "thread_sanitizer"])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [("bik,bkj->bij", [[2, 37, 45], [2, 45, 40]]), ("rik,jkr->ij", [[3, 33, 40], [35, 40, 3]])],
)
def test_gpu_block_stages_operands_in_shared_memory(equation, shapes, sanitizer, request):
    workload = tuner.Workload("einsum", equation=equation, shapes=shapes)
    catalog, oracle = Catalog(workload, GPUS[1]), Oracle(workload.fields)
    own = {"y_depth": 16, "y_rows": 2, "y_columns": 2, "y_team": 1, "y_threads": 64}
    whole = {knob: 1 for knob in catalog.default if knob.endswith("_parts")}
    program = catalog.program(catalog.check({**catalog.default, **own, **whole}))
    assert "__shared__" in (source := print_cuda(program))
    oracle.check(request.getfixturevalue(sanitizer).run(program, oracle.inputs))
    assert find_nvrtc().compile(source, GPUS[1].device.isa).reports


_BOXES = np.array([[0.5, 1, 4, 3.25], [-9, -9, 1e9, 2]], np.float32)
AT_RUN_TIME_SIZES = {
    "matmul": lambda apply, x: apply("matmul", x, apply("transpose", x, axes=[0, 1, 3, 2])),
    "mean": lambda apply, x: apply("mean", x, axes=[0, 3]),
    "slice": lambda apply, x: apply("slice", x, slices=[[-1, 9, 1], [1, 3, 1], [9, None, -2]]),
    "pad": lambda apply, x: apply("pad", x, before=[1, 0, 0, 3], after=[0, 0, 2, 1], value=2),
    "reflect": lambda apply, x: apply("pad", x, before=[0, 0, 1, 3], after=[0] * 4, mode="reflect"),
    "broadcast": lambda apply, x: apply("broadcast", apply("mean", x, axes=[0]), to=x.shape),
    "repeat": lambda apply, x: apply("repeat", x, repeats=[2, 1, 1, 2]),
    "stack": lambda apply, x: apply("stack", x, x, axis=3),
    "transposed": lambda apply, x: apply("conv2d_transpose", x, random(4, 3, 3, 3), stride=2),
    "norm": lambda apply, x: apply("local_response_norm", x, size=3),
    "boxes": lambda apply, x: apply("roi_align", x, _BOXES, [0, 0], output_size=2, samples=2),
}


@pytest.mark.slow("compiles many kernels")
@pytest.mark.parametrize("name", AT_RUN_TIME_SIZES)
def test_one_kernel_takes_every_run_time_size(name, monkeypatch):
    graph = graph_of(AT_RUN_TIME_SIZES[name], x=["batch", 4, "height", "width"])
    model = tuner.compile(graph, shapes={"x": [2, 4, 8, 16]})
    assert "reference" not in {entry.source for entry in model.report}
    model(random(1, 4, 3, 3))
    monkeypatch.setattr("tuner.compiler.kernels.load_kernel", None)
    for shape in ((1, 4, 3, 3), (3, 4, 3, 3)):
        assert_as_unoptimised(graph, model, random(*shape))
    if name not in ("transposed", "boxes"):  # an image's height and width are looked up anew
        for shape in ((1, 4, 1, 1), (3, 4, 19, 37)):
            assert_as_unoptimised(graph, model, random(*shape))


def test_slice_from_a_run_time_place_is_right_at_each():
    table = random(20, 5)
    graph = graph_of(
        lambda apply, x: apply("slice", table, slices=[[x.shape[0], x.shape[0] + 2, 1]]), x=["n"]
    )
    model = tuner.compile(graph)
    for n in (1, 7, 16):
        np.testing.assert_array_equal(model(random(n))[0], table[n : n + 2])


def test_box_far_larger_than_its_image_is_quick_and_a_bad_one_is_refused():
    graph = graph_of(
        lambda apply, x, boxes, images: apply("roi_align", x, boxes, images, output_size=7),
        x=[1, 64, 9, 9],
        boxes=[1, 4],
        images=[1],
    )
    model, x, first = tuner.compile(graph), random(1, 64, 9, 9), np.zeros(1, np.float32)
    assert_as_unoptimised(graph, model, x, np.float32([[0, 0, 4e5, 4e5]]), first)
    with pytest.raises(tuner.ArrayError, match="not a finite number"):
        model(x, np.float32([[0, 0, np.inf, 3]]), first)
    with pytest.raises(tuner.ArrayError, match="image number"):
        model(x, np.float32([[0, 0, 2, 3]]), first + 1)


def test_op_that_had_nothing_to_tune_still_builds_strictly(db, tmp_path):
    graph = graph_of(lambda apply, a, b: apply("matmul", a, b), a=["?", 8, 20], b=[1, 20, 30])
    assert {workload.op for workload in tuner.workloads(graph)} == {"matmul"}
    tuner.compile(graph_of(lambda apply, x: apply("relu", x), x=[4])).write_lock(tmp_path / "lock")
    for source in ({"db": db}, {"lock": tmp_path / "lock"}):
        model = tuner.compile(graph, strict=True, **source)
        assert_as_unoptimised(graph, model, random(3, 8, 20), random(1, 20, 30))
