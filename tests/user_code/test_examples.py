import ast
from importlib.util import find_spec

import numpy as np
import pytest

import tuner
from tests.support import ROOT, require, run_python, skip_unless_in_ci

FOLDER = ROOT / "examples" / "kernels"


@pytest.mark.slow("tunes for ten seconds")
@pytest.mark.parametrize("name", ["matmul", "stencil", "transpose"])
def test_an_example_tunes_in_fifteen_lines(name, request):
    if name == "transpose" and not find_spec("numba"):
        skip_unless_in_ci("needs Numba; run `make test ALL=1`")
    script = FOLDER / f"tune_{name}.py"
    assert len(script.read_text().splitlines()) <= 15
    result = run_python(script, env=request.getfixturevalue("driver") if name == "stencil" else {})
    assert (result.returncode, result.stderr) == (0, "")
    (record,) = tuner.Log().records()
    printed = ast.literal_eval(result.stdout[result.stdout.index("{") :])
    assert record.config == {"template": record.workload["op"], **printed}
    assert tuner.Log().latest_trials(1, failed=True) == []


@pytest.mark.parametrize("n", [1, 7, 70, 131])
def test_the_matrix_product_is_right_where_no_tile_divides(n):
    require("cc")
    knobs = {"ROWS": [3], "VECTORS": [3], "LANES": [4], "BLOCK_K": [16], "BLOCK_N": [64]}
    matmul = tuner.from_source(
        FOLDER / "matmul.c", "matmul", knobs | {"UNROLL": [2], "PACK": [0, 1]}
    )
    c, a, b = np.random.default_rng(0).standard_normal((3, n, n), np.float32)
    for pack in (0, 1):
        matmul(c, a, b, n, PACK=pack)
        np.testing.assert_allclose(c, a @ b, atol=1e-4)
