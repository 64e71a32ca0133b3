"""Formulas, as a user writes, builds and tunes them."""

import ctypes
import json
import re

import numpy as np
import pytest

import tuner
from tests.compiler.graphs import graph_of, random
from tests.support import ROOT, run_tuner
from tuner import formula as f
from tuner.measure.oracle import Oracle, WrongResultError
from tuner.runtime.cpu.memory import aligned_empty

EXAMPLE = ROOT / "examples" / "formula.py"


@f.op
def standardised(x, weight, epsilon=1e-6):
    m, n = x.shape
    squares = f.tensor((m,), lambda i: f.sum(n, lambda k: x[i, k] * x[i, k]))
    return f.tensor((m, n), lambda i, j: x[i, j] * weight[j] / f.sqrt(squares[i] / n + epsilon))


def in_numpy(x, weight):
    return x * weight / np.sqrt(np.square(x, dtype=float).mean(1, keepdims=True) + 1e-6)


@f.op
def bag(table, ids: "int64"):  # noqa: F821
    (_, width), (bags, length) = table.shape, ids.shape
    total = f.tensor((bags, width), lambda b, j: f.sum(length, lambda k: table[ids[b, k], j]))
    largest = f.tensor((bags,), lambda b: f.max(length, lambda k: ids[b, k]))
    return total, largest


@f.op
def differences(x):
    """Along the first axis, with nothing before the first row."""
    return f.tensor(x.shape, lambda i, j: x[i, j] - f.where(i > 0, x[i - 1, j], 0))


@f.op
def sum_of_two(a, b):
    return f.tensor(a.shape, lambda i, j: a[i, j] + b[i, j])


def test_shapes_flops_and_kernel_follow_from_the_formula():
    workload = tuner.Workload("standardised", x=[9, 70], weight=[70])
    assert workload.output_types == {"y": tuner.TensorType((9, 70))}
    assert workload.fields.flops() == 4 * 9 * 70 + 3 * 9
    x, weight = random(9, 70), random(70)
    np.testing.assert_allclose(tuner.build(workload)(x, weight), in_numpy(x, weight), rtol=2e-6)


def test_check_notices_one_dropped_term():
    oracle = Oracle(tuner.Workload("standardised", x=[3, 700], weight=[700]).fields)
    x, weight = oracle.inputs.values()
    oracle.check({"y": in_numpy(x, weight).astype(np.float32)})
    scale = np.sqrt(np.square(x[:, 1:]).sum(1, keepdims=True) / 700 + 1e-6)
    with pytest.raises(WrongResultError):
        oracle.check({"y": x * weight / scale})


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_gathered_indices_several_outputs_and_other_dtypes(dtype):
    kernel = tuner.build(tuner.Workload("bag", table=[50, 21], ids=[4, 3], dtype=dtype))
    table, ids = (random(50, 21) * 40).astype(dtype), np.arange(12).reshape(4, 3) * 4
    total, largest = kernel(table, ids)
    assert total.dtype == {"float16": np.float16, "int8": np.int32}[dtype]
    np.testing.assert_array_equal(total, table[ids].sum(1, dtype=float).astype(total.dtype))
    np.testing.assert_array_equal(largest, ids.max(1))
    with pytest.raises(tuner.ArrayError, match="ids"):
        kernel(table, ids + 6)


def test_one_kernel_serves_every_run_time_size():
    kernel = tuner.build(tuner.Workload("differences", x=["?", 19], sizes=[8]))
    for rows in (0, 1, 7, 70):
        x = random(rows, 19)
        np.testing.assert_array_equal(kernel(x), np.diff(x, axis=0, prepend=np.float32(0))[:rows])


def test_formula_in_a_graph_takes_symbolic_sizes():
    weight = random(40)
    graph = graph_of(lambda apply, x: apply("standardised", x, weight), x=["rows", 40])
    assert graph.outputs[0].shape == (tuner.Dim("rows"), 40)
    model = tuner.compile(graph)
    assert {entry.source for entry in model.report} == {"default"}
    for x in (random(1, 40), random(23, 40)):
        np.testing.assert_allclose(model(x)[0], in_numpy(x, weight), rtol=2e-6)


def test_sizes_that_agree_only_at_run_time_are_compiled_for_each_call():
    graph = graph_of(lambda apply, a, b: apply("sum_of_two", a, b), a=["m", 5], b=["n", 5])
    model, a = tuner.compile(graph), random(3, 5)
    np.testing.assert_array_equal(model(a, a)[0], a + a)
    with pytest.raises(tuner.ArrayError, match="sizes disagree"):
        model(a, random(2, 5))


def test_tuned_formula_is_exported_to_c(db, tmp_path):
    workload, target = (
        tuner.Workload("standardised", x=[9, 70], weight=[70]),
        tuner.Target("cpu", 1),
    )
    result = tuner.tune(workload, target, trials=6, db=db)
    assert (result.trials, result.failures) == (6, {})
    weight = random(70)
    graph = graph_of(lambda apply, x: apply("standardised", x, weight), x=[9, 70])
    library = tuner.export(graph, tmp_path, target, db=db, strict=True, prefix="norm")
    assert [entry.source for entry in library.report] == ["exact"]
    exported, x, y = ctypes.CDLL(str(tmp_path / "libnorm.so")), random(9, 70), random(9, 70)
    weights = np.fromfile(tmp_path / "norm.weights", np.float32)
    packed, workspace = (aligned_empty([1 << 16]) for _ in range(2))
    exported.norm_pack(*_pointers(weights, packed))
    exported.norm_run(*_pointers(packed, workspace, x, y))
    np.testing.assert_allclose(y, in_numpy(x, weight), rtol=2e-6)


def _pointers(*arrays):
    return [ctypes.c_void_p(array.ctypes.data) for array in arrays]


@pytest.mark.slow("compiles many kernels")
def test_commands_tune_a_formula_from_a_file_and_show_its_loop_nest(db):
    workload = ["rms_norm", "x=64,96", "weight=96", "--plugin", EXAMPLE, "--db", db]
    assert run_tuner("tune", *workload, "--trials", "3").returncode == 0
    shown = run_tuner("show", *workload).stdout
    assert "exact" in shown
    assert re.search(r"for block in parallel\(.*\):\n.*squares\[i\] = ", shown, re.DOTALL)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bqd,bkd->bqk", [[2, 9, 20], [2, 33, 20]]),
        ("ab,bc,cd,d", [[3, 20], [20, 7], [7, 18], [18]]),
        ("ii->i", [[9, 9]]),
        ("ijk->kj", [[4, 20, 3]]),
        ("i,i", [[70], [70]]),
        ("ik,kj->ij", [[3, 0], [0, 4]]),
    ],
)
def test_einsum_agrees_with_numpy(equation, shapes):
    operands = [random(*shape) for shape in shapes]
    kernel = tuner.build(tuner.Workload("einsum", equation=equation, shapes=shapes))
    np.testing.assert_allclose(kernel(*operands), np.einsum(equation, *operands), atol=2e-4)


def test_einsum_is_plain_data_on_the_command_line(db):
    words = ["einsum", "equation=ik,kj->ij", "shapes=[[8,20],[20,16]]", "--db", db]
    result = run_tuner("tune", *words, "--trials", "2", "--json")
    assert json.loads(result.stdout)["workload"]["equation"] == "ik,kj->ij", result.stderr


@pytest.mark.parametrize(
    ("equation", "shapes", "message"),
    [
        ("ij,jk->ik", [[2, 3], [4, 5]], "j is 3, but x1 makes it 4"),
        ("ij,jk->ik", [[2, 3]], "the equation has 2 operands"),
        ("ij->ik", [[2, 3]], "the output's k"),
        ("...j->j", [[2, 3]], "must be letters"),
        ("ij->i", [[2]], "x0 has 1 dimensions"),
    ],
)
def test_bad_einsum_is_refused(equation, shapes, message):
    with pytest.raises(tuner.WorkloadError, match=message):
        tuner.Workload("einsum", equation=equation, shapes=shapes)


FAULTS = {
    "the index i \\+ 1 can be 1 to 8, but axis 0 of x has size 8": lambda x, w, i: x[i + 1],
    "can be -1 to 5": lambda x, w, i: f.where(i < 7, x[i - 1], 0),
    "can be 1 to 8": lambda x, w, i: f.where((i < 7) | (i > 2), x[i + 1], 0),
    "sizes disagree: axis 0 of w has size 9, but i runs over 8": lambda x, w, i: w[i],
    "`if`, `and`": lambda x, w, i: x[i] if x[i] > 0 else 0,
    "use `f.where`": lambda x, w, i: max(x[i], 0),
    "use `f.exp`": lambda x, w, i: float(x[i]),
    "x has 1 dimensions, but is given 2": lambda x, w, i: x[i, 0],
    "an index must be an integer": lambda x, w, i: x[x[i]],
    "hold it inside with `f.clip`": lambda x, w, i: x[f.cast(x[i], "int32")],
    "x is a whole tensor": lambda x, w, i: x[i] * x,
}


@f.op
def faulty(x, w, fault=""):
    return f.tensor(x.shape, lambda i: FAULTS[fault](x, w, i))


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_refused_with_its_file_and_line(fault):
    line = FAULTS[fault].__code__.co_firstlineno
    with pytest.raises(tuner.WorkloadError, match=rf"{fault}.*test_formulas.py, line {line}\)"):
        tuner.Workload("faulty", x=[8], w=[9], fault=fault)


def test_index_that_fits_only_at_some_run_time_sizes_is_refused():
    @f.op
    def third_row(x):
        return f.tensor(x.shape[1:], lambda j: x[2, j])

    assert tuner.Workload("third_row", x=[3, 4])
    with pytest.raises(tuner.WorkloadError, match="the index 2"):
        tuner.Workload("third_row", x=["?", 4])


def test_computed_index_may_be_clipped():
    @f.op
    def clipped_look_up(table, x):
        last = table.shape[0] - 1
        return f.tensor(x.shape, lambda i: table[f.clip(f.cast(x[i] * 4, "int32"), 0, last)])

    table, x = random(6), random(37)
    actual = tuner.build(tuner.Workload("clipped_look_up", table=[6], x=[37]))(table, x)
    np.testing.assert_array_equal(actual, table[np.clip((x * 4).astype(int), 0, 5)])
