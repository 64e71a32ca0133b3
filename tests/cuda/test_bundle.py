import subprocess
import sys

import pytest

from scripts.gpu_bundle import run
from tests.support import run_python


def outcomes(folder):
    lines = (folder / "report.md").read_text().splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("|")]
    return {name: outcome for name, outcome, _ in rows[2:]}


@pytest.mark.slow("downloads and installs packages")
def test_bundle_installs_offline_and_reports_past_a_failure(double, tmp_path):
    version, bundle = "{}.{}".format(*sys.version_info), tmp_path / "bundle"
    built = run_python("-m", "scripts.gpu_bundle", "--python", version, "--output", bundle)
    assert built.returncode == 0, built.stderr
    for name, holds in (("calls", False), ("models", True)):
        test = f"import tuner\ndef test_{name}(): assert {holds}"
        (bundle / "source" / "tests" / "cuda" / f"{name}.py").write_text(test)
    offline = double | {"PYTHONPATH": "", "PIP_NO_INDEX": "1"}
    only = ["--only", "devices", "--only", "calls", "--only", "whole models"]
    result = run_python(bundle / "run", *only, env=offline, stdin=subprocess.DEVNULL)
    assert result.returncode == 1
    assert list(outcomes(bundle / "results").items())[-4:] == [
        ("install the packages", "passed"),
        ("devices", "passed"),
        ("calls, streams and graphs", "failed: status 1"),
        ("whole models", "passed"),
    ]
    assert "test_calls" in (bundle / "results" / "log.txt").read_text()


def test_step_that_hangs_gets_only_its_share_of_the_time(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "BUNDLE", tmp_path)
    (tmp_path / "source").mkdir()
    steps = run.Step("hangs", ["sleep", "600"], 1), run.Step("follows", ["true"], 39)
    run.Run(tmp_path, tmp_path, minutes=1).all_of(*steps)
    assert outcomes(tmp_path) == {"hangs": "out of time", "follows": "passed"}


def test_gpu_is_faulted_only_when_that_is_asked_for():
    def has_faults(with_faults):
        return any("--faults" in step.command for step in run.checks(5, with_faults))

    assert has_faults(True)
    assert not has_faults(False)
