"""A build from a lock file takes its target from the file."""

import dataclasses
import json

import numpy as np
import onnx
import pytest

import tuner
from tests.compiler.onnx_models import checked, perceptron
from tests.cuda.gpus import GPUS
from tests.server.api import DENSE
from tests.support import run_tuner
from tuner.compiler.lock import write_lock


def test_device_and_threads_come_from_the_file_unless_others_are_named(tmp_path):
    own, path, lock = tuner.devices()[0], tmp_path / "net.onnx", tmp_path / "net.lock"
    other = dataclasses.replace(own, model="Another CPU")
    onnx.save(perceptron(), path)
    tuner.compile(path, tuner.Target(other, 3)).write_lock(lock)
    built = checked(path, {"x": np.ones((2, 32), np.float32)}, lock=lock)
    assert (built.target.device, built.target.threads) == (other, 3)
    assert f"{other.name}, 3 threads" in run_tuner("build", path, "--lock", lock).stdout
    for named in (own.name, tuner.Target(threads=2)):
        with pytest.raises(tuner.NoScheduleError, match=f"is for {other.name} with threads=3"):
            tuner.compile(path, named, lock=lock)


def test_command_takes_a_gpu_from_the_file(tmp_path):
    gpu, lock = GPUS[0], tmp_path / "gpu.lock"
    write_lock(lock, gpu, [tuner.best(DENSE, gpu)])
    command = ["build", "dense", "m=8", "n=64", "k=48", "bias=true", "--lock", lock, "--json"]
    (entry,) = json.loads(run_tuner(*command).stdout)
    assert entry["schedule"]["device"] == gpu.device.name
    assert "and not for" in run_tuner(*command, "--target", "cpu").stderr
