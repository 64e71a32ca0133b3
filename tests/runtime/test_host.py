"""Machines unlike this one: containers, hybrid CPUs, bound threads and other systems."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

import tuner
from tests.support import run_python, run_tuner, skip_unless_in_ci
from tuner.measure.locks import exclusive_cores, lock_folder
from tuner.measure.watchdog import StoppedError, Watchdog
from tuner.runtime.cpu import host

DENSE = {"op": "dense", "m": 1, "n": 1, "k": 1}


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def mount(own, files):
        write_files(tmp_path, {"own": own, **files})
        monkeypatch.setattr(host, "_CGROUP", tmp_path)
        monkeypatch.setattr(host, "_OWN_CGROUPS", tmp_path / "own", raising=False)

    return mount


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Stands some files in for /sys/devices and /proc/cpuinfo, with eight CPUs online."""

    def forget():
        for function in vars(host).values():
            getattr(function, "cache_clear", lambda: None)()

    def boot(files):
        write_files(tmp_path, {"system/cpu/online": "0-7", **files})
        read, cpuinfo = host._read, {Path("/proc/cpuinfo"): tmp_path / "cpuinfo"}
        monkeypatch.setattr(host, "_read", lambda path: read(cpuinfo.get(path, path)))
        monkeypatch.setattr(host, "_CPUS", tmp_path / "system/cpu")
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
        forget()

    yield boot
    forget()


def test_default_threads_respect_affinity():
    script = (
        "import os, tuner; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
        "print(tuner.best({'op': 'dense', 'm': 1, 'n': 1, 'k': 1}).target.threads)"
    )
    assert run_python("-c", script).stdout == "1\n"


V1, V2 = "4:cpu,cpuacct:/pod/box\n3:memory:/pod/box", "0::/pod/box"


def v1_quota(group, quota):
    return {f"cpu/{group}/cpu.cfs_quota_us": quota, f"cpu/{group}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        (V2, {"pod/box/cpu.max": "200000 100000"}, 2),
        (V2, {"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        (V2, {"other/cpu.max": "100000 100000"}, 8),
        (V1, v1_quota(".", 50000), 1),
        (V1, v1_quota(".", -1), 8),
        (V1, v1_quota("pod", 400000) | v1_quota("pod/box", 600000), 4),
        ("", {}, 8),
    ],
)
def test_default_threads_respect_every_quota_above_the_process(
    cgroups, monkeypatch, own, files, cores
):
    cgroups(own, files)
    monkeypatch.setattr(host, "allowed_cores", lambda: dict.fromkeys(range(8)))
    assert host.usable_cores() == cores


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (V2, {"pod/memory.max": 2**28, "pod/box/memory.max": "max"}),
        (V1, {"memory/memory.limit_in_bytes": 2**28}),
    ],
)
def test_workload_that_the_container_cannot_hold_is_refused(cgroups, own, files):
    cgroups(own, files)
    with pytest.raises(tuner.InputError, match=r"0\.8 GiB of memory, and .* has 0\.2"):
        tuner.tune(DENSE | {"n": 4096, "k": 4096}, trials=1)


def by_cpu(name, values):
    return {f"system/cpu/cpu{cpu}/{name}": value for cpu, value in enumerate(values)}


@pytest.mark.parametrize(
    "files",
    [
        {"cpu_core/cpus": "0-1", "cpu_atom/cpus": "2-7"},
        by_cpu("cpu_capacity", [1024, 1005, *[420] * 6]),
        by_cpu("cpufreq/cpuinfo_max_freq", [5100000, 5000000, *[3300000] * 6]),
    ],
    ids=["listed", "capacity", "clock"],
)
def test_hybrid_cpu_is_timed_on_its_performance_cores(machine, files):
    machine(files)
    assert (host.host_cpu().cores, host.usable_cores()) == (8, 8)
    with exclusive_cores(3, lock_folder()) as cpus:
        assert sorted(cpus) == [0, 1, 7]
    with exclusive_cores(2, lock_folder()) as cpus:
        assert sorted(cpus) == [0, 1]
        # Another measurement waits for them, though six efficiency cores are idle.
        with pytest.raises(StoppedError), exclusive_cores(1, lock_folder(), Watchdog(lambda: True)):
            pass


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("AMD EPYC 7763 64-Core Processor", "amd-epyc-7763"),
        ("Intel(R) Xeon(R) Platinum 8481C CPU @ 2.70GHz", "intel-xeon-platinum-8481c"),
        ("13th Gen Intel(R) Core(TM) i9-13900K", "13th-gen-intel-core-i9-13900k"),
        ("AMD Ryzen 7 PRO 5850U with Radeon Graphics", "amd-ryzen-7-pro-5850u"),
        ("AMD EPYC", "amd-epyc-znver3"),
    ],
)
def test_cpu_has_the_name_that_released_logs_know_it_by(machine, monkeypatch, model, name):
    siblings = by_cpu("topology/thread_siblings_list", ["0-1", "0-1", "2-3", "2-3", 4, 5, 6, 7])
    machine({"cpuinfo": f"model name\t: {model}", "cpu_atom/cpus": "4-7", **siblings})
    monkeypatch.setattr(host.llvm, "get_host_cpu_name", lambda: "znver3")
    assert host.host_cpu().name == f"{name}-{host.host_cpu().isa}-6c"


@pytest.mark.slow("starts many processes")
@pytest.mark.parametrize("first", ["ctypes.CDLL('libgomp.so.1')", "import xgboost", "pass"])
def test_openmp_that_binds_threads_hides_no_core(first):
    script = f"""
import ctypes, os, numpy as np
cpus = os.sched_getaffinity(0)
{first}
import tuner
workload = tuner.Workload("dense", m=64, n=512, k=64)
threads = [tuner.tune(workload, trials=1).target.threads for _ in range(2)]
tuner.build(workload)(np.ones((64, 64), np.float32), np.ones((512, 64), np.float32))
used = {{cpu for t in os.listdir("/proc/self/task") for cpu in os.sched_getaffinity(int(t))}}
print(*threads, len(used) >= threads[0])
"""
    result = run_python("-c", script, env={"OMP_PROC_BIND": "close", "OPENBLAS_NUM_THREADS": "1"})
    assert result.stdout.split() == [str(host.usable_cores())] * 2 + ["True"], result.stderr


@pytest.mark.slow("needs PyTorch")
@pytest.mark.parametrize("is_built_first", [False, True])
def test_pytorchs_openmp_is_preferred_to_another_that_is_loaded(tmp_path, is_built_first):
    if not find_spec("torch"):
        skip_unless_in_ci("needs torch; run `make test ALL=1`")
    bundled = next(Path(find_spec("xgboost").origin).parents[1].glob("xgboost*.libs/libgomp*"))
    other = shutil.copy(bundled, tmp_path)  # under a name of its own, as scikit-learn's has
    script = f"""
import ctypes, os, tuner
workload, target = tuner.Workload("dense", m=256, n=256, k=256), tuner.Target(threads=2)
if {is_built_first}:
    ctypes.CDLL({other!r})
    tuner.build(workload, target)
import torch
ctypes.CDLL({other!r})
torch.set_num_threads(2)
(torch.ones(2048, 256) + 1).sum()
threads, x = len(os.listdir("/proc/self/task")), torch.ones(256, 256)
print(tuner.build(workload, target)(x, x).min(), len(os.listdir("/proc/self/task")) - threads)
"""
    result = run_python("-c", script)
    assert result.stdout == "256.0 0\n", result.stderr


@pytest.mark.parametrize(
    ("pretence", "found"),
    [
        ("sys.platform = 'win32'; sys.modules['fcntl'] = None", "win32 on"),
        ("platform.machine = lambda: 'riscv64'", "linux on riscv64"),
    ],
)
def test_unsupported_system_is_told_so_in_one_line(pretence, found):
    start = f"import platform, sys, tuner; from tuner.cli.main import main; {pretence}; "
    command = run_python("-c", f"{start}main()", "tune", "dense", "m=1", "n=1", "k=1")
    assert (command.returncode, command.stderr.count("\n")) == (1, 1)
    library = run_python("-c", f"{start}tuner.tune")
    for result in (command, library):
        assert f"needs Linux on x86-64 or AArch64, and this is {found}" in result.stderr


@pytest.mark.slow("starts many processes")
def test_xgboost_that_does_not_import_is_named_before_any_trial(tmp_path, db):
    (tmp_path / "xgboost.py").write_text("raise OSError('libgomp.so.1:\\n  not found')")
    words, broken = ["tune", "dense", "m=8", "n=8", "k=8"], {"PYTHONPATH": str(tmp_path)}
    result = run_tuner(*words, env=broken)
    (line,) = result.stderr.splitlines()
    assert "XGBoost cannot be imported (OSError: libgomp.so.1: not found)" in line
    assert (result.returncode, db.exists()) == (1, False)
    assert run_tuner(*words, "--strategy", "random", "--trials", 9, env=broken).returncode == 0
