"""Programs that were written against a release still run."""

import json
import subprocess
from importlib.util import find_spec

import pytest

import tuner
from tests.release import models
from tests.support import make_trial, require, run_python, skip_unless_in_ci
from tuner.runtime.cpu.host import usable_cores
from tuner.runtime.devices import resolve


@pytest.mark.slow("tunes for seconds")
def test_plugin_is_tuned_and_built(release, tmp_path):
    result = run_python(release / "plugin.py", cwd=tmp_path)
    assert result.stdout == "negative: generated\ngated_pair: exact\n", result.stderr


def test_c_program_runs_a_new_library(release, tmp_path):
    require("cc")
    tuner.export(tuner.Workload("dense", m=3, n=5, k=7), tmp_path, prefix="net")
    command = ["cc", release / "main.c", "-I.", "libnet.so", f"-Wl,-rpath,{tmp_path}", "-o", "main"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "main"], text=True) == "the output starts with 7\n"


@pytest.mark.slow("tunes for each page of the manual")
def test_manuals_examples_run(recorded, tmp_path_factory):
    if not find_spec("torch"):
        skip_unless_in_ci("needs torch; run `make test ALL=1`")
    for page, examples in recorded("manual").items():
        result = run_python("-c", "\n".join(examples), cwd=tmp_path_factory.mktemp("manual"))
        assert (result.returncode, result.stderr) == (0, ""), page


@pytest.mark.slow("traces whole models")
@pytest.mark.parametrize("is_frozen", [False, True])
def test_pytorch_models_build_strictly_from_the_workloads_of_the_release(recorded, db, is_frozen):
    if not find_spec("transformers"):
        skip_unless_in_ci("needs transformers; run `make test ALL=1`")
    import torch

    target = resolve(tuner.Target("cpu", min(torch.get_num_threads(), usable_cores())))
    with tuner.Log(db) as log:
        log.add_device(target.device)
        for key in {key for keys in recorded("torch_workloads").values() for key in keys}:
            log.add_trial(make_trial(tuner.Workload.from_dict(json.loads(key)), target, 1.0))
    asked = models.torch_workloads(db, frozen=is_frozen, strict=True)
    for name, workloads in recorded("torch_workloads").items():
        assert asked[name], name
        assert set(asked[name]) <= set(workloads), name
