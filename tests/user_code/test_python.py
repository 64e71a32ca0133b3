"""Python callables: their arguments, their first call, and the libraries that they use."""

import pickle
import threading
import time
from importlib.util import find_spec

import numpy as np
import pytest

import tuner
from tests.support import run_python, skip_unless_in_ci
from tests.user_code.kernels import logged

LOCK = threading.Lock()  # which cannot be pickled


@tuner.autotune(knobs={"chunk": [64, 256]})
def scan(x, seed=0, *, chunk):
    """A running sum."""
    with LOCK:
        return np.cumsum(x) + seed


def test_a_function_of_a_module_is_imported_and_its_own_keywords_come_before_options():
    x = np.ones(10)
    assert scan.tune(x, seed=5, trials=2).workload.seed == 5
    assert (scan(x, seed=5)[0], scan(x, chunk=256)[0], scan.__doc__) == (6, 1, "A running sum.")
    assert pickle.loads(pickle.dumps(tuner.autotune({"k": [1]})(np.eye)))(2)[0, 1] == 1


def test_the_first_call_of_a_config_is_not_timed():
    compiled = set()

    @tuner.autotune(knobs={"chunk": [1, 2]})
    def kernel(x, *, chunk):
        time.sleep(0.02 if chunk == 1 else 0.5 * (chunk not in compiled))
        compiled.add(chunk)
        return x

    assert kernel.tune(np.ones(1)).config == {"chunk": 2}
    assert max(logged("chunk")[2].samples) < 0.5


def test_any_arguments_and_results():
    class Filter:
        gain = 3

        @tuner.autotune(knobs={"how": ["fine", "wrong"]})
        def apply(self, rng, *rows, how, **more):
            total = self.gain * sum(rows) + rng.random() + more["bias"]
            return {"total": total, "parts": [len(rows) + (how == "wrong"), "text", None]}

    rows = np.ones(3), np.ones(3)
    result = Filter().apply.tune(np.random.default_rng(0), *rows, bias=1)
    assert (result.config, result.failures) == ({"how": "fine"}, {"wrong_result": 1})
    assert Filter().apply(np.random.default_rng(0), *rows, bias=1)["parts"][0] == 2


@pytest.mark.slow("tunes for seconds")
def test_cold_caches():
    assert scan.tune(np.ones(10), cold_cache=True, trials=1).best.cold_cache is True


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: tuner.autotune(lambda x: x), "autotune needs its knobs"),
        (lambda: tuner.autotune({"chunks": [1]})(scan.__wrapped__), "did you mean 'chunk'"),
        (lambda: scan.tune(np.ones(1), chunk=64), "chunk is a knob"),
        (lambda: scan.tune(np.ones(1), time_limt=3), "unexpected keyword argument 'time_limt'"),
        (lambda: scan(np.ones(1), chunk=3), r"chunk must be one of \[64, 256\]"),
        (lambda: scan.tune(np.ones(1), LOCK), "the arguments cannot be copied"),
        (lambda: scan.best(np.ones(1), header="a.h"), "has no header"),
    ],
)
def test_a_mistake_is_named(attempt, message):
    with pytest.raises(tuner.InputError, match=message):
        attempt()


TRITON = """
import torch, triton, triton.language as tl, tuner

@triton.jit
def twice(x):
    return x + x

@triton.jit
def double_kernel(y, x, n, BLOCK: tl.constexpr, MASKED: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, twice(tl.load(x + at, mask=at < n)), mask=(at < n) | (not MASKED))

@tuner.autotune(knobs={"BLOCK": [32, 128], "MASKED": [True, False]}, outputs=["y"],
                reference=lambda y, x: 2 * x)
def double(y, x, **knobs):
    double_kernel[(triton.cdiv(len(x), knobs["BLOCK"]),)](y, x, len(x), **knobs)

def main():
    y, x = torch.empty(100), torch.rand(100)
    result = double.tune(y, x)
    double(y, x)
    print(result.config["MASKED"], dict(result.failures)["wrong_result"], torch.equal(y, 2 * x))
"""


@pytest.mark.slow("imports PyTorch in several processes")
@pytest.mark.parametrize(
    "script", [f"{TRITON}\nmain()", "import kernels; kernels.main()"], ids=["script", "module"]
)
def test_a_triton_kernel_in_its_interpreter(tmp_path, script):
    if not (find_spec("triton") and find_spec("torch")):
        skip_unless_in_ci("needs Triton; run `make test ALL=1`")
    (tmp_path / "kernels.py").write_text(TRITON)
    (tmp_path / "script.py").write_text(script)
    result = run_python(tmp_path / "script.py", env={"TRITON_INTERPRET": "1"})
    assert result.stdout.split() == ["True", "2", "True"], result.stderr
    assert "wrote outside y" in logged("MASKED")[False].message
