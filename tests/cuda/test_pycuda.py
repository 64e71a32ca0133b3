"""The real PyCUDA and NVRTC, driven end to end."""

import json
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

import tuner
from tests.support import python, run_python, run_tuner
from tuner.measure.locks import lock_folder, take_lock

pytestmark = pytest.mark.slow("builds a test double of the driver")

DENSE = ["dense", "m=4", "n=16", "k=32", "bias=true"]


def output_of(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_tune_then_best_and_build_and_a_machine_with_no_gpu_reads_the_log(driver):
    arguments = ("--target", "cuda", "--json")
    tuned = json.loads(output_of(run_tuner("tune", *DENSE, "--trials", 12, *arguments, env=driver)))
    assert (tuned["trials"], tuned["failures"]) == (12, {})
    assert (
        json.loads(run_tuner("best", *DENSE, *arguments, env=driver).stdout)["config"]
        == tuned["config"]
    )
    assert f"{tuned['device']} cuda:0" in " ".join(run_tuner("devices", env=driver).stdout.split())

    script = (
        "import tuner; from tests.support import assert_right, random_inputs\n"
        f"workload = tuner.Workload.from_dict({tuned['workload']})\n"
        "inputs = random_inputs(workload)\n"
        "assert_right(workload, inputs, tuner.build(workload, 'cuda', strict=True)(**inputs))"
    )
    built = run_python("-c", script, env=driver)
    assert (built.returncode, built.stderr) == (0, "")

    for trial in tuner.Log().latest_trials(100):
        assert trial.report["registers"] > 0 < trial.report["occupancy"]
        assert (trial.compiler_version[:5], trial.driver_version[:4]) == ("NVRTC", "CUDA")
    assert tuner.best(tuned["workload"], tuned["device"], strict=True).config == tuned["config"]
    source = output_of(run_tuner("show", *DENSE, "--target", tuned["device"], "--code", "cuda"))
    assert 'extern "C" __global__' in source


@pytest.mark.parametrize("name", ["calls", "models"])
def test_built_kernels_and_models(driver, name):
    tests = Path(__file__).with_name(f"{name}.py")
    assert " passed" in output_of(run_python("-m", "pytest", tests, "-q", env=driver))


def test_users_own_kernels(driver, request):
    may_fault = request.config.getoption("--faults") or not request.config.getoption("--gpu")
    tests, faults = Path(__file__).with_name("user_kernels.py"), {"MAY_FAULT": "1" * may_fault}
    assert " passed" in output_of(run_python("-m", "pytest", tests, "-q", env=driver | faults))


def test_kernels_in_other_dtypes(driver):
    tests = Path(__file__).parent.parent / "runtime" / "test_dtypes.py"
    result = run_python("-m", "pytest", tests, "--kind=cuda", "-q", env=driver)
    assert " passed" in output_of(result)


def test_search_goes_on_after_an_illegal_access_a_hang_and_wrong_results(driver, request):
    if request.config.getoption("--gpu") and not request.config.getoption("--faults"):
        pytest.skip("it hangs and faults the GPU; pass --faults")
    behaviours = ["slow", "crash", "hang", "wrong", "overrun", "unwritten", "raises", "fine"]
    script = (
        "import tuner, tests.plugins.faulty\n"
        f"workload = tuner.Workload('double', behaviours={behaviours})\n"
        "print(tuner.tune(workload, 'cuda', strategy='grid', timeout=4, cold_cache=True).config)"
    )
    assert "fine" in output_of(run_python("-c", script, env=driver))
    trials = tuner.Log().latest_trials(100)[: len(behaviours)]
    statuses = ["ok", "crash", "timeout", *["wrong_result"] * 3, "compile_error", "ok"]
    assert [trial.status for trial in trials] == statuses
    assert "illegal memory access" in trials[1].message
    assert all(trial.cold_cache for trial in trials)


def test_launch_that_fails_is_logged(double):
    environment = double | {"DOUBLE_FAIL": "cuLaunchKernel:701"}
    result = run_tuner("tune", *DENSE, "--target", "cuda", "--trials", 1, env=environment)
    assert result.returncode == 1
    assert "too many resources requested for launch" in result.stderr
    assert {trial.status for trial in tuner.Log().latest_trials(9)} == {"crash"}


def test_no_time_is_logged_unless_the_gate_held(double):
    environment = double | {"DOUBLE_LAUNCH": "1"}
    result = run_tuner("tune", *DENSE, "--target", "cuda", "--trials", 1, env=environment)
    assert result.returncode == 1
    assert "launches wait for their kernels" in result.stderr
    assert not any(trial.samples for trial in tuner.Log().latest_trials(9))


@pytest.mark.parametrize(("cold", "read_back"), [(True, set()), ("weights", {512, 64, 256})])
def test_cold_weights_leave_the_other_tensors_in_the_cache(double, tmp_path, cold, read_back):
    script = (
        "import tuner; workload = tuner.Workload('dense', m=4, n=16, k=32, bias=True)\n"
        f"tuner.tune(workload, 'cuda', trials=1, cold_cache={cold!r})"
    )
    output_of(run_python("-c", script, env=double | {"DOUBLE_TRACE": str(tmp_path / "trace")}))
    launches = [line.split() for line in (tmp_path / "trace").read_text().splitlines()]
    twice_the_cache = 1 << 17
    assert {int(w[2]) for w in launches if w[0] == "touch"} == {twice_the_cache, *read_back}


def test_benchmark_gives_the_hosts_cost_of_a_call(double):
    lines = output_of(run_python("-m", "benchmarks.gpu_calls")).splitlines()
    assert [line.endswith(" us |") for line in lines] == [True] * 3


def test_tuner_waits_for_its_own_gpu_only(double):
    def tune(target):
        return python("-m", "tuner", "tune", *DENSE, "--target", target, "--trials", 1, env=double)

    with ExitStack() as held:
        take_lock(held, lock_folder(), f"gpu-{uuid.UUID(int=0)}", wait=True)
        with tune("cuda:0") as waiting, tune("cuda:1") as free:
            try:
                assert free.wait(120) == 0
                time.sleep(1)
                assert len({trial.job for trial in tuner.Log().latest_trials(9)}) == 1
            finally:
                held.close()
            assert waiting.wait(120) == 0


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        (["--target", "cuda:2"], {}, "there is no cuda:2; this machine has cuda:0, cuda:1"),
        (["--threads", "4"], {}, "a GPU takes no thread count"),
        (
            [],
            {"DOUBLE_FAIL": "cuInit:100"},
            "no CUDA-capable device is detected); check `nvidia-smi`",
        ),
        ([], {"CUDA_LAUNCH_BLOCKING": "1"}, "would add each launch to its time; unset it"),
        ([], {"DOUBLE_SM": "70"}, "an sm_70 GPU is too old for NVRTC 13"),
        ([], {"DOUBLE_DRIVER": "11080", "TUNER_NVRTC": ""}, "upgrade it to 12 or later"),
        ([], {"DOUBLE_FAIL": "cuLaunchKernel:2"}, "cuda:0 has not enough memory"),
        ([], {"DOUBLE_MEMORY": "1000"}, "use a smaller workload"),
        ([], {"DOUBLE_FAIL": "cuMemAlloc_v2:2"}, "cuda:0 has not enough memory; free some"),
    ],
)
def test_trouble_gets_one_line_that_says_what_to_do(double, arguments, settings, message):
    result = run_tuner("tune", *DENSE, "--target", "cuda", *arguments, env=double | settings)
    (line,) = result.stderr.splitlines()
    assert message in line
    assert result.returncode
    assert tuner.Log().latest_trials(1) == []


def test_missing_pycuda_names_the_command(double):
    script = "import sys; sys.modules['pycuda'] = None; from tuner.cli.main import main; main()"
    result = run_python("-c", script, "best", *DENSE, "--target", "cuda", env=double)
    assert result.stderr.startswith(
        "error: PyCUDA is not installed; in tuner's folder, run `make cuda`"
    )


@pytest.mark.skipif(len(tuner.devices()) > 1, reason="this machine has a GPU")
def test_missing_driver_never_falls_back_to_the_cpu():
    with pytest.raises(tuner.TargetError, match="NVIDIA driver"):
        tuner.build({"op": "dense", "m": 1, "n": 1, "k": 1}, "cuda")
