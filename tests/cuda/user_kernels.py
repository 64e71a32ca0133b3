"""Users' CUDA kernels. `test_pycuda.py` runs this file in a process that has a driver."""

import os

import numpy as np
import pytest

import tuner
from tests.support import ROOT
from tests.user_code.kernels import logged, trial_count, vectors
from tuner.runtime.cuda.arrays import GpuArray
from tuner.runtime.cuda.gpu import gpu_number

AXPY = """
enum { fine, wrong, half_written, overrun, crashing, hanging };
typedef float real;
extern "C" __global__ void axpy(real *__restrict__ y, const real *x, short n, double rate) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (MODE == crashing) *(volatile int *)8 = 1;
  while (MODE == hanging && ((volatile const real *)x)[0]) {}
  if (i < n + (MODE == overrun) && !(MODE == half_written && i % 2))
    y[i] = KEPT + rate * x[min(i, n - 1)] + (MODE == wrong);
}
"""
GEOMETRY = {"block": lambda c: c.THREADS, "grid": lambda c, y: y.size // c.THREADS + 1}


@pytest.fixture
def axpy(tmp_path):
    (path := tmp_path / "axpy.cu").write_text(AXPY)

    def declare(function="axpy", knobs=(), **options):
        usual = {"THREADS": [32], "MODE": ["fine"], "KEPT": ["0"]}
        return tuner.from_source(path, function, usual | dict(knobs), **GEOMETRY | options)

    return declare


def on_gpu(array):
    copy = GpuArray(gpu_number(0), array.shape)
    with gpu_number(0).current() as cuda:
        cuda.memcpy_htod(copy.address, array)
    return copy


def test_no_faulty_config_wins_and_each_is_logged_with_its_cause(axpy):
    causes = {"wrong": "y[0] is", "half_written": "y[1] was left", "overrun": "wrote outside y"}
    if os.environ.get("MAY_FAULT"):
        causes |= {"crashing": "illegal memory access", "hanging": "no result within"}
    kernel = axpy(
        knobs={"MODE": [*causes, "fine"]}, outputs=[0], reference=lambda y, x, n, r: r * x
    )
    assert kernel.tune(*vectors(), 0.5).config["MODE"] == "fine"
    for mode, cause in causes.items():
        assert cause in logged("MODE")[mode].message
    assert logged("MODE")["fine"].report["registers"] > 0


def test_arrays_on_the_gpu_are_tuned_on_restored_and_called_with(axpy):
    kernel, (_, x, n) = axpy(knobs={"KEPT": ["y[i]"], "THREADS": [2048, 32, 64]}), vectors()
    y, gpu_x = on_gpu(np.ones(n, np.float32)), on_gpu(x)
    result = kernel.tune(y, gpu_x, n, 2)
    assert (result.trials, result.failures, y.numpy().max()) == (2, {}, 1)
    kernel(y, gpu_x, n, 2)
    kernel(y, x, n, np.float32(1))
    np.testing.assert_allclose(y.numpy(), 1 + 3 * x, rtol=1e-6)


def test_an_array_of_the_host_that_is_passed_twice_stays_one(axpy):
    _, x, n = vectors()
    axpy(knobs={"KEPT": ["y[i]"]})(x, x, n, 1)
    assert (x == 2 * vectors()[1]).all()
    with pytest.raises(tuner.ArrayError, match="overlap"):
        axpy()(x[1:], x[:-1], n - 1, 1)


def test_a_python_callable_waits_for_its_work_on_the_gpu(tmp_path):
    """The double runs a launch only when something waits for it."""
    (path := tmp_path / "spin.cu").write_text(
        "__global__ void spin(volatile float *y) { for (int i = 0; i < TURNS; i++) *y = 1; }"
    )
    spin = tuner.from_source(path, "spin", {"TURNS": [1, 20_000_000]}, grid=1, block=1)

    @tuner.autotune(knobs={"turns": [20_000_000, 1]}, outputs=[0])
    def launch(y, *, turns):
        spin(y, TURNS=turns)

    result = launch.tune(on_gpu(np.zeros(1, np.float32)))
    assert (result.config, result.target.device.kind) == ({"turns": 1}, "cuda")
    assert result.speedup > 10


def test_the_stencil_is_right_in_two_dimensions():
    stencil = tuner.from_source(
        ROOT / "examples" / "kernels" / "stencil.cu",
        "diffuse",
        {"BLOCK_X": [32], "BLOCK_Y": [2], "ROWS": [4]},
        block=(32, 2),
        grid=(2, 3),
    )
    y, x = np.random.default_rng(0).random((2, 21, 50), np.float32)
    stencil(y, x, 21, 50, 0.1)
    p = np.pad(x, 1, "edge")
    expected = x + 0.1 * (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * x)
    np.testing.assert_allclose(y, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"function": "axyp"}, lambda *a: a, "no function 'axyp'; did you mean 'axpy'"),
        ({}, lambda y, x, n, r: (y, x, n), "axpy takes 4 arguments, not 3"),
        ({}, lambda y, x, n, r: (y, x.astype(float), n, r), "x: it must be float32, not float64"),
        ({}, lambda y, x, n, r: (y, x, 1.5, r), "n: it must be a number of type int16"),
        ({}, lambda y, x, n, r: (y, x, 10**6, r), "n: it does not fit in int16"),
        ({}, lambda y, x, n, r: (y, 1, n, r), "x: it must be an array"),
        ({"grid": lambda c: 1.5}, lambda *a: a, "grid must be one to three whole numbers"),
        ({"grid": None}, lambda *a: a, "a CUDA kernel needs grid="),
        ({"target": "cpu"}, lambda *a: a, "runs on a cuda target"),
    ],
)
def test_a_mistake_is_named_before_any_trial(axpy, options, change, message):
    with pytest.raises(tuner.InputError, match=message):
        axpy(**options).tune(*change(*vectors(), 0.5))
    assert trial_count() == 0


def test_the_launch_is_part_of_the_source(axpy):
    grids = [[8, 1], [1, 1], lambda c: 8, lambda c: 1]
    assert len({axpy(grid=grid).best(*vectors(), 1).workload for grid in grids}) == 4


def test_a_compile_error_is_logged_in_nvrtcs_words(axpy):
    assert axpy(knobs={"KEPT": ["oops", "0"]}).tune(*vectors(), 0.5).config["KEPT"] == "0"
    assert 'axpy.cu(9): error: identifier "oops" is undefined' in logged("KEPT")["oops"].message
