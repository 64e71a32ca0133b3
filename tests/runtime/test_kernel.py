import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tuner
from tests.support import assert_right, cpu_with, random_inputs, run_python

WORKLOAD = tuner.Workload("dense", m=8, n=8, k=8, bias=True)


@pytest.fixture
def kernel():
    return tuner.build(WORKLOAD)


@pytest.fixture
def inputs():
    return random_inputs(WORKLOAD)


def test_bound_kernel_keeps_its_own_copy(kernel, inputs):
    weight, bias, y = inputs["weight"].copy(), inputs["bias"].copy(), np.empty((8, 8), np.float32)
    layer = kernel.bind(weight=weight).bind(bias=bias)
    weight[:] = bias[:] = 0
    assert layer(inputs["x"], out=y) is y
    assert_right(WORKLOAD, inputs, y)
    assert (layer.inputs, kernel.inputs) == (("x",), ("x", "weight", "bias"))


def test_inputs_may_be_named(kernel, inputs):
    assert_right(
        WORKLOAD, inputs, kernel(inputs["x"], bias=inputs["bias"], weight=inputs["weight"])
    )


def test_strided_unaligned_and_read_only_inputs_just_work(kernel, inputs):
    unaligned = np.frombuffer(b"\0" + inputs["bias"].tobytes(), np.float32, offset=1)
    strided = np.repeat(inputs["weight"], 2, axis=1)[:, ::2]
    assert_right(WORKLOAD, inputs, kernel(np.asfortranarray(inputs["x"]), strided, unaligned))


def read_only(array):
    return np.frombuffer(array.tobytes(), np.float32).reshape(array.shape)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k, x, w, b: k(x[:4], w, b), r"x must have shape \(8, 8\), not \(4, 8\)"),
        (lambda k, x, w, b: k(x, w.astype(np.float64), b), "weight must be float32, not float64"),
        (lambda k, x, w, b: k(x.astype(">f4"), w, b), "x must be float32"),
        (lambda k, x, w, b: k(x, w, None), "bias must be a float32 array, not NoneType"),
        (lambda k, x, w, b: k(x, w), r"takes \(x, weight, bias\)"),
        (lambda k, x, w, b: k(x, w, x=x), r"takes \(x, weight, bias\)"),
        (lambda k, x, w, b: k(x, w, b, out=x), "out overlaps x"),
        (lambda k, x, w, b: k(x.T, w, b, out=x), "out overlaps x"),
        (lambda k, x, w, b: k(x, w, b, out=read_only(x)), "out is read-only"),
        (lambda k, x, w, b: k(x, w, b, out=x.copy().T), "out must be contiguous"),
        (lambda k, x, w, b: k(x, w, b, out=b.copy()), "out must have shape"),
        (lambda k, x, w, b: k(x, w, b, out=np.zeros((8, 8))), "out must be float32"),
        (lambda k, x, w, b: k(x, w, b, out=[0]), "out must be a NumPy array"),
        (lambda k, x, w, b: k.bind(wieght=w), "did you mean 'weight'"),
        (lambda k, x, w, b: k.bind(weight=b), "weight must have shape"),
    ],
)
def test_bad_array_is_refused_by_name(kernel, inputs, call, message):
    with pytest.raises(tuner.ArrayError, match=message):
        call(kernel, *inputs.values())


@pytest.mark.slow("starts many processes")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer, x, y: layer(x.astype(np.int32), out=y), "x must be float32"),
        (lambda layer, x, y: layer(x.astype(">f4"), out=y), "x must be float32"),
        (lambda layer, x, y: layer(x, x), "takes"),
        (lambda layer, x, y: layer(x, out=x), "out overlaps x"),
        (
            lambda layer, x, y: layer((both := np.vstack([x, y]))[:8], out=both[7:15]),
            "out overlaps x",
        ),
        (lambda layer, x, y: layer(x, out=read_only(y)), "out is read-only"),
        (lambda layer, x, y: layer(x, out=y.T), "out must be contiguous"),
        (lambda layer, x, y: layer(x, out=y[:7]), "out must have shape"),
        (lambda layer, x, y: layer(x, out=y.ravel()), "out must have shape"),
        (lambda layer, x, y: layer(x, out="text"), "out must be a NumPy array"),
        (lambda layer, x, y: layer(x, out=y, stream=1), "a stream is for GPU kernels"),
    ],
)
def test_later_calls_are_checked_as_well_as_the_first(kernel, inputs, call, message):
    layer, x = kernel.bind(weight=inputs["weight"], bias=inputs["bias"]), inputs["x"]
    y, references = layer(x), sys.getrefcount(x)
    with pytest.raises(tuner.ArrayError, match=message):
        call(layer, x, y)
    assert_right(WORKLOAD, inputs, layer(np.asfortranarray(x)))
    assert_right(WORKLOAD, inputs, layer(x))
    gc.collect()
    assert sys.getrefcount(x) == references


def test_neighbouring_arrays_take_the_shortcut(kernel, inputs, monkeypatch):
    layer = kernel.bind(weight=inputs["weight"], bias=inputs["bias"])
    x, y = np.stack([inputs["x"], layer(inputs["x"]) * 0])
    monkeypatch.delattr(tuner.Kernel, "_checked_call")
    assert layer(x, out=y) is y
    assert_right(WORKLOAD, inputs, y)


def test_narrower_instruction_set_is_a_device_of_its_own(inputs):
    host = tuner.devices()[0]
    if not host.offers("sse2") or host.isa == "sse2":
        pytest.skip("needs an x86 CPU with AVX2")
    narrow = tuner.Target("cpu", threads=1, isa="sse2")
    assert tuner.tune(WORKLOAD, narrow, trials=2).config.lanes == 4
    assert_right(WORKLOAD, inputs, tuner.build(WORKLOAD, narrow, strict=True)(**inputs))
    assert tuner.best(WORKLOAD, tuner.Target("cpu", threads=1)).source == "default"
    with pytest.raises(tuner.TargetError, match="does not have neon"):
        tuner.build(WORKLOAD, tuner.Target("cpu", isa="neon"))


def test_threads_may_share_a_kernel_that_has_scratch_memory():
    workload = tuner.Workload("adaptive_avg_pool", input=[4, 64, 30, 50], output_size=7)
    kernel, cases = tuner.build(workload), [random_inputs(workload, seed) for seed in range(4)] * 10
    with ThreadPoolExecutor(4) as pool:
        for case, y in zip(cases, pool.map(lambda case: kernel(case["x"]), cases), strict=True):
            assert_right(workload, case, y)


def test_kernel_for_another_architecture_is_refused():
    foreign = "avx2" if tuner.devices()[0].isa == "neon" else "neon"
    with pytest.raises(tuner.TargetError, match=f"this machine lacks {foreign}"):
        tuner.build(WORKLOAD, cpu_with(foreign))


PARALLEL = """
import os, numpy as np, tuner
from tuner.runtime.cpu import openmp
{before}
kernel = tuner.build(tuner.Workload("dense", m=64, n=512, k=8), tuner.Target("cpu", threads=3))
threads = len(os.listdir("/proc/self/task"))
x, kernel = np.ones((64, 8), np.float32), kernel.bind(weight=np.ones((512, 8), np.float32))
assert (kernel(x) == 8).all() and (kernel(x) == 8).all()
print(len(os.listdir("/proc/self/task")) - threads, flush=True)
if not (child := os.fork()):
    os._exit(int((kernel(x) != 8).any() or (kernel(x=x) != 8).any()))
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.parametrize("before", ["", "openmp._SYSTEM_LIBRARIES = ()"], ids=["system", "bundled"])
def test_parallel_loop_runs_on_openmp_and_survives_a_fork(before):
    result = run_python("-c", PARALLEL.format(before=before))
    assert (result.returncode, result.stdout) == (0, "2\n"), result.stderr


def test_without_openmp_one_thread_runs_and_says_so():
    tune = "assert tuner.tune(dict(op='dense', m=1, n=1, k=1), trials=1).target.threads == 1"
    result = run_python("-c", PARALLEL.format(before=f"openmp._installed_libraries = list; {tune}"))
    assert (result.returncode, result.stdout) == (0, "0\n"), result.stderr
    assert "no OpenMP runtime was found" in result.stderr
