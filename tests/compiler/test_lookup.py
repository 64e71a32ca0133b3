import pytest

import tuner
from tests.support import assert_right, make_trial, random_inputs, run_python
from tuner.core.target import ResolvedTarget
from tuner.templates.catalog import Catalog

WORKLOAD = tuner.Workload("dense", m=8, n=64, k=32)


def store(target, knobs=None, **fields):
    trial = make_trial(WORKLOAD, target, 1e-3, knobs, **fields)
    with tuner.Log() as log:
        log.add_device(target.device)
        log.add_trial(trial)
    return trial


def test_untuned_workload_gets_the_default(target):
    schedule = tuner.best(WORKLOAD, target)
    assert (schedule.source, schedule.latency) == ("default", None)
    assert schedule.config == Catalog(WORKLOAD, target).default
    assert schedule.reason == "the log has no schedule for any dense"


def test_hit_names_the_trial_that_won(target):
    trial = store(target, {"rows": 3})
    schedule = tuner.best(WORKLOAD, target, strict=True)
    assert (schedule.source, schedule.config, schedule.latency) == ("exact", trial.config, 1e-3)
    assert trial.id in schedule.reason
    assert tuner.build(WORKLOAD, target).schedule == schedule


@pytest.mark.parametrize(
    ("changes", "threads", "difference"),
    [
        ({"m": 9}, 1, "m (8, not 9)"),
        ({"bias": True}, 1, "bias (false, not true)"),
        ({}, 2, "threads (1, not 2)"),
    ],
)
def test_miss_names_the_field_that_differs(target, changes, threads, difference):
    store(target)
    query = (WORKLOAD.to_dict() | changes, tuner.Target("cpu", threads))
    assert tuner.best(*query).reason == f"not tuned; the nearest record differs in {difference}"
    with pytest.raises(tuner.NoScheduleError, match="differs in"):
        tuner.build(*query, strict=True)


def test_valid_config_of_an_older_template_is_transferred(target):
    config = tuner.Config(template="cpu_dense", rows=3, retired_knob=1)
    store(target, config=config, template_version=0)
    schedule, inputs = tuner.best(WORKLOAD, target), random_inputs(WORKLOAD)
    assert (schedule.source, schedule.config.rows, schedule.latency) == ("transferred", 3, None)
    assert_right(WORKLOAD, inputs, tuner.build(WORKLOAD, target)(*inputs.values()))
    with pytest.raises(tuner.NoScheduleError, match="version 0 of cpu_dense"):
        tuner.best(WORKLOAD, target, strict=True)


@pytest.mark.parametrize("knobs", [{"rows": 99}, {"template": "retired"}])
def test_config_that_no_longer_applies_gives_the_default(target, knobs):
    store(target, knobs, template_version=0)
    schedule = tuner.best(WORKLOAD, target)
    assert schedule.source == "default"
    assert "no longer applies" in schedule.reason


def test_another_machines_schedule_is_found_by_its_name():
    store(ResolvedTarget(tuner.Device("cpu", "Big Server 9", "avx512", 64), 64))
    schedule = tuner.best(WORKLOAD, "big-server-9-avx512-64c", strict=True)
    assert (schedule.target.threads, schedule.config.lanes) == (64, 16)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"rows": 2}, "no value for 'template'"),
        ({"template": "cpu_dense", "row": 2}, "did you mean 'rows'"),
    ],
)
def test_forced_config_is_checked(config, message):
    with pytest.raises(tuner.ConfigError, match=message):
        tuner.build(WORKLOAD, config=config)


def test_building_imports_none_of_the_heavy_libraries(target):
    store(target)
    script = (
        "import sys, tuner\n"
        f"tuner.build({WORKLOAD.to_dict()}, tuner.Target(threads=1), strict=True)\n"
        "print({'xgboost', 'fastapi', 'celery', 'alembic', 'typer'} & sys.modules.keys())"
    )
    assert run_python("-c", script).stdout == "set()\n"
