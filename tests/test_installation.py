"""tuner as its users have it: in a clean environment, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys

import httpx
import nbclient
import nbformat
import pytest

from scripts.cluster.program import free_port
from tests.manual import WALKTHROUGH, examples, run_shell_examples
from tests.support import ROOT, require, wait_until

pytestmark = pytest.mark.slow("installs into new environments")

DENSE = ["dense", "m=8", "n=32", "k=16"]
UNGUARDED = """
import db, tuner
print("started")
workload = tuner.Workload("dense", m=4, n=32, k=16)
tuner.tune(workload, trials=12)
print(db.OWNER, tuner.build(workload, strict=True).schedule.source, tuner.__file__)
"""


def run(*command, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Of the working tree, so that what is not yet committed is tested too."""
    require("git")
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run(*git, *step)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_the_walkthrough_and_serves(
    repository, tmp_path, monkeypatch, source
):
    programs, home = tmp_path / "venv" / "bin", tmp_path / "home"
    pip, extras = [sys.executable, "-m", "pip"], "[server,fallback]"
    requirement = f"tuner{extras} @ git+file://localhost{repository}"
    run(sys.executable, "-m", "venv", "--without-pip", programs.parent)
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
        requirement = f"{next(tmp_path.glob('*.whl'))}{extras}"
    run(
        *pip,
        "--python",
        programs / "python",
        "install",
        "--no-compile",
        requirement,
        "huggingface_hub",
    )
    # Only what is imported is then compiled, and only once.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.delenv("PYTHONPATH", raising=False)

    home.mkdir()
    for name in ("db", "server", "templates", "measure"):
        (home / f"{name}.py").write_text("OWNER = 'user'")
    (home / "script.py").write_text(UNGUARDED)
    *words, location = run(programs / "python", "script.py", cwd=home).split()
    assert words == ["started", "user", "exact"]
    assert location.startswith(str(programs.parent))
    findings = json.loads(run(programs / "tuner", "doctor", "--json", cwd=home))
    assert "pip install '.[torch]'" in next(f["detail"] for f in findings if "torch" in f["part"])

    printed = run_shell_examples(WALKTHROUGH, home, programs)
    assert all(text in printed for text in ("5 workloads", "whole model", "ONNX Runtime"))
    run(programs / "python", "-c", examples(WALKTHROUGH, "python"), cwd=home)

    url = f"http://127.0.0.1:{(port := free_port())}"
    with subprocess.Popen([programs / "tuner", "serve", "--port", str(port)], cwd=home) as server:
        try:
            wait_until(lambda: answers(f"{url}/healthz"))
            assert all(answers(url + path) for path in ("/", "/static/dashboard.js", "/docs"))
            run(programs / "tuner", "tune", *DENSE, "--trials", "2", "--server", url, cwd=home)
            assert "exact" in run(programs / "tuner", "best", *DENSE, "--db", url, cwd=home)
        finally:
            server.terminate()


def answers(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False


def test_notebook_tunes_its_own_op(tmp_path):
    plugin = (ROOT / "examples" / "plugin.py").read_text()
    cells = [plugin, "print(tuner.tune(tuner.Workload('dense', m=4, n=8, k=8), trials=12).trials)"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook, cwd=tmp_path)
    assert [output.text for output in notebook.cells[-1].outputs] == ["12\n"]
