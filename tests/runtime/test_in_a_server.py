"""What a long-lived, threaded process asks of a kernel."""

import mmap
import sys
import threading

import numpy as np
import pytest

import tuner
from tests.support import run_python


def sparse_zeros(*shape):
    """Its pages take no memory until they are written."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
    memory = mmap.mmap(-1, 4 * int(np.prod(shape)), flags)
    return np.frombuffer(memory, np.float32).reshape(shape)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_convolution_reads_past_2_to_the_31_elements(layout):
    side = 2**15 + 1
    x = sparse_zeros(*((1, 3, side, side) if layout == "NCHW" else (1, side, side, 3)))
    x.flat[-1] = 5
    workload = tuner.Workload(
        "group_conv2d", input=x.shape, out_channels=1, kernel=1, stride=side - 1, layout=layout
    )
    y = tuner.build(workload)(x, np.ones((1, 3, 1, 1), np.float32))
    assert y.ravel().tolist() == [0, 0, 0, 5]


@pytest.mark.slow("maps 8 GB")
def test_dense_and_pooling_read_past_2_to_the_31_elements():
    x = sparse_zeros(5, 2**29)
    x[4, -1] = 7
    pool = tuner.Workload(
        "adaptive_max_pool", input=[5, 2**29 // 64, 64], output_size=1, layout="NWC"
    )
    assert tuner.build(pool)(x.reshape(pool.input))[:, 0, -1].tolist() == [0, 0, 0, 0, 7]
    dense = tuner.Workload("dense", m=5 * 2**17, n=1, k=2**12)
    y = tuner.build(dense)(x.reshape(dense.m, dense.k), np.ones((1, dense.k), np.float32))
    assert (y[-1, 0], y.sum()) == (7, 7)


def test_call_releases_the_gil():
    workload = tuner.Workload("dense", m=512, n=512, k=512)
    x = np.ones((512, 512), np.float32)
    layer, has_run = (
        tuner.build(workload, tuner.Target(threads=1)).bind(weight=x),
        threading.Event(),
    )
    y, go = layer(x), threading.Event()
    layer(x, out=y)
    other = threading.Thread(target=lambda: go.wait() and has_run.set())
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # the other thread now runs only if this one lets go
    try:
        go.set()
        assert any(layer(x, out=y) is y and has_run.is_set() for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.slow("needs PyTorch")
def test_kernel_shares_pytorchs_threads():
    script = """
import os, torch, tuner
torch.set_num_threads(2)
x = torch.ones(256, 256)
(x.repeat(8, 1) + 1).sum()
threads = len(os.listdir("/proc/self/task"))
workload = tuner.Workload("dense", m=256, n=256, k=256)
layer = tuner.build(workload, tuner.Target(threads=2)).bind(weight=x)
print([float(layer(x).min()) for _ in range(2)], len(os.listdir("/proc/self/task")) - threads)
"""
    result = run_python("-c", script)
    assert result.stdout == "[256.0, 256.0] 0\n", result.stderr


FORK_DURING_BUILDS = """
import os, signal, threading, time, numpy as np, tuner
graph, target = tuner.Graph(), tuner.Target(threads=1)
graph.output(graph.apply("group_conv2d", graph.input("x", [1, 8, "?", "?"]), np.ones((8, 8, 1, 1))))
model, stop = tuner.compile(graph, target), threading.Event()
run = lambda size: model(np.ones((1, 8, size, size), np.float32))[0].min() == 8
build = lambda size: tuner.build(tuner.Workload("dense", m=size, n=40, k=40), target)

def keep(building):
    for size in range(20, 2000):
        if stop.is_set() or not building(size):
            return

threads = [threading.Thread(target=keep, args=(building,)) for building in (run, build)]
for thread in threads:
    thread.start()
for size in range(2, 8):
    time.sleep(0.03)
    if not (child := os.fork()):
        signal.alarm(20)
        os._exit(not (run(size) and build(size)))
    print(os.waitpid(child, 0)[1], end="")
stop.set()
"""


@pytest.mark.slow("starts many processes")
def test_child_forked_while_other_threads_compile_can_compile_too():
    result = run_python("-c", FORK_DURING_BUILDS)
    assert result.stdout == "000000", result.stderr


FORK_DURING_FIRST_USE = """
import os, signal, threading, time, tuner
threading.Thread(target=lambda: tuner.build).start()
time.sleep(0.1)
if not (child := os.fork()):
    signal.alarm(20)
    os._exit(not tuner.build(tuner.Workload("dense", m=4, n=4, k=4)))
print(os.waitpid(child, 0)[1])
"""


def test_child_forked_while_another_thread_first_uses_tuner_can_compile():
    result = run_python("-c", FORK_DURING_FIRST_USE)
    assert result.stdout == "0\n", result.stderr
