import dataclasses
import importlib.util
import os
import signal
from collections import Counter

import platformdirs
import pytest
from hypothesis import HealthCheck, settings

import tuner
from scripts.cluster.service import scratch_folder
from tests.cuda.emulation.build import build_driver_double
from tests.support import require, skip_unless_in_ci
from tuner.core.device import INSTRUCTION_SETS
from tuner.runtime.devices import resolve

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# This host's instructions with the shape of other CPUs' vector units, which LLVM makes do for.
_HOST = tuner.devices()[0].instruction_set
INSTRUCTION_SETS["wide"] = dataclasses.replace(_HOST, lanes=16, registers=32, has_masks=True)
INSTRUCTION_SETS["narrow"] = dataclasses.replace(_HOST, lanes=4, registers=16, has_masks=False)


@pytest.fixture(scope="session", autouse=True)
def session_code_cache(tmp_path_factory):
    """Fixtures that outlive a test must not use the user's cache either."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNER_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("TUNER_CACHE_SIZE", raising=False)
        yield


@pytest.fixture(autouse=True)
def db(tmp_path, monkeypatch):
    """Each test has its own default log, locks and cache."""
    path = tmp_path / "tuning.db"
    monkeypatch.setenv("TUNER_DB", str(path))
    monkeypatch.setenv("TUNER_LOCK_DIR", str(tmp_path / "locks"))
    monkeypatch.setenv("TUNER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / "cache")
    for name in ("TUNER_TOKEN", "TUNER_READ_TOKEN", "TUNER_BROKER", "TUNER_SERVER"):
        monkeypatch.delenv(name, raising=False)
    return path


@pytest.fixture
def target():
    return resolve(tuner.Target("cpu", threads=1))


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the CUDA tests on a real device")
    parser.addoption("--faults", action="store_true", help="let them hang and fault that device")
    parser.addoption("--kind", default="cpu", help="the device of tests/runtime/test_dtypes.py")
    parser.addoption("--all", action="store_true", help="run the slow tests too")
    parser.addoption("--update-golden", action="store_true", help="record the kernels' new code")


def pytest_collection_modifyitems(config, items):
    if not (config.getoption("--all") or config.getoption("--gpu") or os.environ.get("CI")):
        for item in items:
            if item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.skip("slow; run `make test ALL=1`"))


def pytest_terminal_summary(terminalreporter):
    """One line for each reason to skip, where pytest would give one for each test."""
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count:4} {reason}")


class ModuleWithExtras(pytest.Module):
    """Skipped if it needs a large package that only the whole suite installs."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            missing = getattr(error.__cause__, "name", None)
            if missing in ("nbclient", "playwright", "torch", "transformers"):
                skip_unless_in_ci(f"needs {missing}; run `make test ALL=1`")
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return ModuleWithExtras.from_parent(parent, path=module_path)


@pytest.fixture(scope="session")
def on_gpu(request):
    return request.config.getoption("--gpu")


@pytest.fixture(scope="session")
def double(tmp_path_factory):
    """The environment for a process whose NVIDIA driver is the test double."""
    require("g++")
    if not importlib.util.find_spec("pycuda"):
        skip_unless_in_ci("needs PyCUDA: run `make cuda`")
    return build_driver_double(tmp_path_factory.mktemp("double"))


@pytest.fixture(scope="session")
def driver(request, on_gpu):
    """The environment for a process that has a driver: the real one with `--gpu`."""
    return {} if on_gpu else request.getfixturevalue("double")


@pytest.fixture(scope="session")
def postgres():
    from scripts.cluster.postgres import Postgres, find_postgres  # a GPU bundle has no psycopg

    if not find_postgres():
        skip_unless_in_ci("needs PostgreSQL")
    with scratch_folder() as folder, Postgres(folder) as server:
        yield server


@pytest.fixture(scope="session")
def rabbitmq():
    from scripts.cluster.rabbitmq import RabbitMq, find_rabbitmq

    if not find_rabbitmq():
        skip_unless_in_ci("needs RabbitMQ")
    with scratch_folder() as folder, RabbitMq(folder) as broker:
        yield broker


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, db):
    """The address of an empty log, in each kind of database."""
    return (
        str(db) if request.param == "sqlite" else request.getfixturevalue("postgres").new_database()
    )
