import gzip
import json

import pytest

from tests.support import run_python

pytestmark = pytest.mark.slow("runs the benchmarks")

CONV = {"op": "group_conv2d", "out_channels": 8, "kernel": 3, "padding": 1, "groups": 2}
WORKLOADS = [
    {"op": "dense", "m": 4, "n": 16, "k": 8, "bias": True},
    CONV | {"input": [1, 6, 6, 8], "layout": "NHWC"},
    CONV | {"input": [1, 8, 6, 6]},
    {"op": "adaptive_max_pool", "input": [1, 13, 13, 8], "output_size": 6, "layout": "NHWC"},
]


def test_kernel_benchmark_checks_and_races_every_peer(tmp_path):
    path = tmp_path / "small.json"
    path.write_text(json.dumps(WORKLOADS))
    options = ["--threads", 1, "--chart", tmp_path / "chart.svg"]
    options += ["--peers", "onednn", "onnxruntime", "pytorch"]
    result = run_python("-m", "benchmarks.kernels", path, "--trials", 1, *options)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(" us ") + result.stdout.count(" ms ") == 4 + 4 + 4 + 3
    assert "adaptive_max_pool" in (tmp_path / "chart.svg").read_text()


def test_model_benchmark_gives_ratios_and_their_mean():
    result = run_python("-m", "benchmarks.models", "ShuffleNet", "--seconds", 0, "--threads", 1)
    assert result.returncode == 0, result.stderr
    header, _, row, mean = (line.split(" | ") for line in result.stdout.splitlines()[2:6])
    cells = dict(zip(header, row, strict=True))
    assert float(cells["over kernels"]) > 0
    assert mean[1:3] == [f"**{cells['ratio']}**", f"**{cells['untuned']}**"]


def test_replay_benchmark_finds_the_optimum_of_a_small_table(tmp_path):
    rows = [f"{a},{b},{1 + abs(a - 3) + b if b else ''}" for a in range(6) for b in range(a)]
    (tmp_path / "small.csv.gz").write_bytes(
        gzip.compress("\n".join(["a,b,time_ms", *rows]).encode())
    )
    result = run_python("-m", "benchmarks.replay", tmp_path, "--seeds", 1, "--match", "^tuner")
    assert "| tuner | 1.000 | 1.000 | 1.000 |" in result.stdout, result.stderr


def test_budget_benchmark_runs_the_command_and_a_job(tmp_path):
    path = tmp_path / "small.json"
    path.write_text(json.dumps(WORKLOADS[:2]))
    result = run_python("-m", "benchmarks.budgets", path, "--limits", 2, "--job", 2)
    assert result.returncode == 0, result.stderr
    rows = [line.split(" | ") for line in result.stdout.splitlines()[2:]]
    assert [row[0] for row in rows] == ["| small", "| small, a job over HTTP"]
    assert all(int(row[3]) >= 2 for row in rows)


def test_quantised_benchmark_gives_a_ratio_and_the_distance_from_floats():
    result = run_python("-m", "benchmarks.quantised_models", "MobileNetV2", "--seconds", 0)
    assert result.returncode == 0, result.stderr
    cells = result.stdout.strip().splitlines()[-1].strip("| ").split(" | ")
    assert float(cells[1]) > 0
    assert 0.5 < float(cells[-1]) < 1.2


def test_user_kernel_benchmark_splits_a_trials_time():
    result = run_python("-m", "benchmarks.user_kernels", "--own-cost", 3, "--size", 256)
    assert result.returncode == 0, result.stderr
    _, *parts = result.stdout.splitlines()[-1].strip("| ").split(" | ")
    assert all(float(part.removesuffix(" ms")) > 0 for part in parts[:3])
