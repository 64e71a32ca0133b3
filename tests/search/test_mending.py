"""A user's template fails, is mended, and is tuned again, with no change to its version."""

import json
from pathlib import Path

import httpx
import pytest

from scripts.cluster.service import Server
from tests.support import ROOT, run_tuner

PLUGIN = ROOT / "tests" / "plugins" / "mendable.py"


def run(command, broken, *flags):
    words = [command, "triple", "--threads", 1, "--plugin", PLUGIN, *flags]
    return run_tuner(*words, env={"BROKEN": broken})


def tune(broken=""):
    result = run("tune", broken, "--strategy", "grid", "--json")
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    return found["trials"], found["failures"]


@pytest.mark.slow("tunes for seconds")
@pytest.mark.parametrize("fault", ["raises:1,2,4", "reference"])
def test_template_that_failed_everywhere_is_tried_afresh(fault):
    assert run("tune", fault, "--strategy", "grid").returncode == 1
    assert tune() == (3, {})


@pytest.mark.slow("tunes for seconds")
@pytest.mark.parametrize(
    ("fault", "status"), [("raises", "compile_error"), ("wrong", "wrong_result")]
)
def test_failed_config_is_tried_again_only_once_its_code_has_changed(fault, status):
    assert tune(f"{fault}:2") == (3, {status: 1})
    again = run("tune", f"{fault}:2", "--strategy", "grid")
    assert "earlier runs have tried every config; 1 failed" in again.stdout
    assert "no failures" not in again.stderr
    assert tune() == (1, {})


@pytest.mark.slow("tunes for seconds")
def test_rewritten_kernels_stay_exact_and_are_timed_again():
    assert tune() == (3, {})
    assert run("best", "rewritten:1,2,4", "--strict").returncode == 0
    assert tune("rewritten:2,4") == (2, {})


@pytest.mark.slow("starts many processes")
@pytest.mark.parametrize(
    "fault",
    ["raises:1,2,4", "wrong:1,2,4", "knobs", "reference raises", "applies", "default", "empty"],
)
def test_error_in_a_plugin_is_one_line_with_its_place(fault):
    marker = f"# FAULT {fault.partition(':')[0]}"
    (line,) = (n for n, text in enumerate(PLUGIN.read_text().splitlines(), 1) if marker in text)
    result = run("tune", fault, "--strategy", "grid")
    assert (result.returncode > 0, "Traceback" in result.stderr) == (True, False)
    assert result.stderr.splitlines()[-1].endswith(f"({PLUGIN}, line {line})")


@pytest.mark.slow("tunes for seconds")
def test_service_names_the_line_of_a_plugin_that_cannot_say_whether_it_applies(tmp_path):
    with Server(tmp_path, {"BROKEN": "applies"}, flags=["--plugin", PLUGIN]) as server:
        answer = httpx.post(f"{server.url}/v1/jobs", json={"workloads": [{"op": "triple"}]})
    assert (answer.status_code, f"({PLUGIN}, line" in answer.json()["detail"]) == (422, True)


@pytest.mark.parametrize("text", ["import tuner\n1 / 0\n", "import tuner\ndef (\n"])
def test_plugin_that_does_not_load_names_its_line(text, tmp_path):
    Path(path := tmp_path / "broken.py").write_text(text)
    result = run_tuner("best", "dense", "m=1", "n=1", "k=1", "--plugin", path)
    assert result.stderr.endswith(f"({path}, line 2)\n")
