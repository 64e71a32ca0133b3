"""Integer, boolean and half-size tensors in graphs and libraries."""

import ctypes

import numpy as np
import pytest

import tuner
from tests.compiler.graphs import random
from tests.support import require, run_python
from tuner.core.dtypes import DTYPES
from tuner.runtime.cpu.memory import aligned_empty

TABLE = random(50, 21)


def embedding(dtype="int64", shape=("batch", "length")):
    graph = tuner.Graph()
    graph.output(graph.apply("gather", TABLE, graph.input("ids", shape, dtype=dtype)))
    return graph


def test_integers_stay_exact_beyond_what_a_float_holds():
    graph = tuner.Graph()
    x = graph.input("x", ["n", 2], dtype="int64")
    halves = graph.apply("divide", graph.apply("add", x, 1), -2)
    graph.output(graph.apply("transpose", halves), graph.apply("cast", x, to="bool"), x)
    given = np.array([[2**62 + 2, 0], [-8, 6]])
    halves, flags, same = tuner.compile(graph)(given)
    assert (halves.dtype, flags.dtype, same.dtype) == (np.int64, np.bool_, np.int64)
    assert halves.tolist() == [[-(2**61) - 1, 3], [0, -3]]
    assert (flags.tolist(), same.tolist()) == ([[True, False], [True, True]], given.tolist())


@pytest.mark.slow("tunes for seconds")
@pytest.mark.parametrize("source", DTYPES)
def test_cast_kernel_agrees_with_its_reference_for_every_pair_of_dtypes(source):
    edges = [0, 1, -1, 0.5, -1.5, 127.9, 128, 255, 256, -129, 7e4, 3e9, -3e9, 1e19, np.inf, np.nan]
    with np.errstate(all="ignore"):
        x = np.array(edges * 2 + [2049]).astype(DTYPES[source].numpy)
    for to in DTYPES:
        workload = tuner.Workload("cast", input=x.shape, dtype=source, to=to)
        actual, (expected,) = tuner.build(workload)(x), workload.fields.expected(x)
        assert actual.dtype == expected.dtype == DTYPES[to].numpy
        np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(np.float64), to)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_embedding_counts_negative_indices_from_the_end(dtype):
    ids = np.array([[0, 49, -1], [-50, 7, 7]], dtype)
    assert (tuner.compile(embedding(dtype))(ids)[0] == TABLE[ids]).all()


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (np.array([[1, 50]]), r"ids\[0, 1\] is 50, and an index must be from -50 to 49"),
        (np.array([[-51]]), r"ids\[0, 0\] is -51"),
        (np.array([[2**40]]), "ids has an integer that int32 cannot hold"),
        (np.ones((1, 2), np.float32), "ids must be int32, not float32"),
        (np.ones((1, 2), bool), "ids must be int32, not bool"),
    ],
)
def test_bad_indices_are_refused_by_name(ids, message):
    with pytest.raises(tuner.ArrayError, match=message):
        tuner.compile(embedding("int32"))(ids)


def test_index_that_the_graph_computes_is_checked_too():
    graph = tuner.Graph()
    ids = graph.apply("multiply", graph.input("x", [2], dtype="int64"), 10, name="tens")
    graph.output(graph.apply("gather", TABLE, ids))
    model = tuner.compile(graph)
    assert (model(np.array([1, 4]))[0] == TABLE[[10, 40]]).all()
    with pytest.raises(tuner.ArrayError, match=r"tens\[1\] is 50"):
        model(np.array([1, 5]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda apply, ids, x: apply("add", ids, x), "its x1 must be int64, not float32"),
        (lambda apply, ids, x: apply("relu", ids), "its x must be float32, not int64"),
        (lambda apply, ids, x: apply("add", ids, 0.5), "has a value that int64 cannot hold"),
        (lambda apply, ids, x: apply("gather", x, x), "index_dtype: 'float32' is not supported"),
        (lambda apply, ids, x: apply("gather", TABLE, [50]), r"indices of gather .* is 50"),
    ],
)
def test_mistake_in_dtypes_is_named(function, message):
    graph = tuner.Graph()
    inputs = graph.input("ids", ["n"], dtype="int64"), graph.input("x", ["n"])

    def build():
        graph.output(function(graph.apply, *inputs))
        tuner.compile(graph)

    with pytest.raises(tuner.InputError, match=message):
        build()


def test_input_that_is_integer_is_computed_on_as_float32():
    graph = tuner.Graph()
    graph.output(graph.apply("sqrt", graph.input("x", [1], is_integer=True)))
    model = tuner.compile(graph)
    assert [model(np.array([9], dtype))[0][0] for dtype in ("int8", "int64", "float32")] == [3] * 3
    with pytest.raises(tuner.ArrayError, match="x has an integer that float32 cannot hold"):
        model(np.array([2**24 + 1]))


def test_library_takes_integers_and_refuses_an_index_outside_its_table(tmp_path):
    require("cc")
    graph = embedding("int32", [2, 3])
    odd = graph.constant([1, -2, 3], dtype="int8")  # which leaves the next weight to be aligned
    graph.output(odd, graph.constant([2**40], dtype="int64"))
    tuner.export(graph, tmp_path)
    assert "const int32_t *ids, float *gather_0, int8_t *" in (tmp_path / "model.h").read_text()
    library = ctypes.CDLL(str(tmp_path / "libmodel.so"))

    def call(function, *arrays):
        return function(*(ctypes.c_void_p(array.ctypes.data) for array in arrays))

    memory = aligned_empty([4096]), aligned_empty([4096])
    ids = np.array([[0, 49, -50], [3, 2, -1]], np.int32)
    outputs = np.empty((2, 3, 21), np.float32), np.empty(3, np.int8), np.empty(1, np.int64)
    weights = np.fromfile(tmp_path / "model.weights", np.float32)
    assert call(library.model_pack, weights, memory[0]) == 0
    assert call(library.model_run, *memory, ids, *outputs) == 0
    assert [y.tolist() for y in outputs] == [TABLE[ids].tolist(), [1, -2, 3], [2**40]]
    for outside in (50, -51):
        ids[1, 2] = outside
        assert call(library.model_run, *memory, ids, *outputs) == 5


def test_users_op_shadows_a_later_built_in_one_and_shares_no_schedule_with_it():
    program = """
import numpy as np, tuner
from typing import ClassVar

built_in = tuner.Workload("cast", input=[2], to="int8")

@tuner.register_op
class Cast(tuner.Op):
    name: ClassVar[str] = "cast"
    input: tuple[int, ...]
    to: str

    def inputs(self): return {"x": self.input}
    def outputs(self): return {"y": self.input}
    def reference(self, x): return -x

graph = tuner.Graph()
x = graph.input("x", [2])
graph.output(graph.apply("cast", x, to="int8"), graph.apply("tuner.cast", x, to="int8"))
print(*tuner.compile(graph)(np.float32([1.5, 2])))
print(tuner.Workload("cast", input=[2], to="int8").key == built_in.key)
"""
    result = run_python("-c", program)
    assert result.stdout == "[-1.5 -2. ] [1 2]\nFalse\n", result.stderr
