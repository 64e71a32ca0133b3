import re
import shutil
import subprocess
import sys
from importlib.util import find_spec

import onnx
import pytest

from tests.compiler.onnx_models import perceptron
from tests.manual import PAGES, WALKTHROUGH, examples, run_shell_examples
from tests.support import ROOT, require, run_python, skip_unless_in_ci


def pages_with(language):
    """The walk-through is left to the tests of installation."""
    pages = [page for page in PAGES if examples(page, language) and page != WALKTHROUGH]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.mark.slow("runs the whole manual")
@pages_with("python")
def test_python_examples_run(page, tmp_path):
    script = examples(page, "python")
    if "import torch" in script and not find_spec("torch"):
        skip_unless_in_ci(f"{page.name} needs torch; run `make test ALL=1`")
    result = run_python("-c", script, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow("runs the whole manual")
@pages_with("sh")
def test_shell_examples_run(page, tmp_path):
    require("cc"), require("curl")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    onnx.save(perceptron(batch=1), tmp_path / "model.onnx")
    assert run_shell_examples(page, tmp_path)


@pytest.mark.slow("tunes a whole model")
def test_demo_tunes_locks_and_benchmarks_a_model(tmp_path):
    settings = [f"VENV={sys.prefix}", f"DEMO={tmp_path}", "BUDGET=--trials 1"]
    command = ["make", "demo", *settings, "--assume-old", f"{sys.prefix}/.fallback"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.search(r"^ONNX Runtime .* \d\.\d\dx", result.stdout, re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_block_of_code_names_its_language(page):
    """Or a shell example could go untested."""
    fences = re.findall(r"^ *```(\w*)$", page.read_text(), re.MULTILINE)
    assert set(fences[::2]) <= {"c", "py", "python", "sh", "text"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if section:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert section in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_table_has_one_header_and_rows_of_its_width(page):
    for table in re.findall(r"(?:^\|.*\n)+", page.read_text(), re.MULTILINE):
        rows = table.splitlines()
        rules = [i for i, row in enumerate(rows) if re.fullmatch(r"[-|: ]*-[-|: ]*", row)]
        widths = {len(re.findall(r"(?<!\\)\|", row)) for row in rows}
        assert (rules, len(widths)) == ([1], 1), table
