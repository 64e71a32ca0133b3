"""A Python kernel's digest follows all of the user's code that it runs, and none of its state."""

import json

from tests.support import run_python

HELPERS = {"package/__init__.py": "", "package/inner.py": "def h(x): return x * EDITED"}
# Each has the word EDITED in what its kernel reaches.
KERNELS = {
    "table": "def fast(x): return EDITED\nTABLE = {'a': fast}\ndef k(x): return TABLE['a'](x)",
    "list": "WAYS = [lambda x: EDITED]\ndef k(x): return WAYS[0](x)",
    "submodule": "import package.inner\ndef k(x): return package.inner.h(x)",
    "late_import": "def k(x):\n    from package.inner import h\n    return h(x)",
    "method": "class A:\n    def h(self): return EDITED\n    def k(self): self.h()\nk = A.k",
    "instance": "class A:\n    def h(self): return EDITED\na = A()\ndef k(x): return a.h()",
    "inherited": "class A:\n @classmethod\n def h(c): EDITED\nclass B(A): pass\ndef k(x): B.h()",
    "class_constant": "class A:\n    K = EDITED\ndef k(x): return A.K",
    "numpy_number": "import numpy\nK = numpy.float32(EDITED)\ndef k(x): return K",
    "default": "K = EDITED\ndef k(x, scale=K): return scale",
    "partial": "import functools\nk = functools.partial(lambda x, s: s, s=EDITED)",
}
DIGESTS = f"""
import importlib, json
from tuner.user_code.python_source import source_parts
print(json.dumps({{n: source_parts(importlib.import_module("k_" + n).k) for n in {[*KERNELS]}}}))
"""


def test_an_edit_anywhere_in_what_a_kernel_reaches_changes_its_digest(tmp_path):
    def digests(value):
        (tmp_path / "package").mkdir(exist_ok=True)
        for name, text in (HELPERS | {f"k_{n}.py": text for n, text in KERNELS.items()}).items():
            (tmp_path / name).write_text(text.replace("EDITED", value))
        result = run_python("-B", "-c", DIGESTS, cwd=tmp_path)
        assert result.stderr == ""
        return json.loads(result.stdout)

    before, after = digests("2"), digests("3")
    assert [name for name in KERNELS if before[name] == after[name]] == []
    assert digests("2") == before


STATEFUL = """
from tuner.user_code.python_source import source_parts
compiled, calls, count = {}, [], 0
class Stats:
    runs = 0
def make(tile):
    return lambda x: x * tile
def k(x, mode="a"):
    global count
    count, Stats.runs = count + 1, Stats.runs + 1
    calls.append(x)
    return mode in {"a", "b", "cc", "ddd"} and compiled.setdefault(x, make(x))(x)
before = source_parts(k)
k(1), k(2)
print(before == source_parts(k), before)
"""


def test_state_and_the_process_change_nothing():
    first, second = (run_python("-c", STATEFUL, env={"PYTHONHASHSEED": seed}) for seed in "12")
    assert first.stdout.startswith("True")
    assert first.stdout == second.stdout
