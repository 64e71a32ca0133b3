"""A template gains a knob between tuning and a strict build."""

import json
import shutil

import pytest

import tuner
from tests.plugins import growing
from tests.support import make_trial, run_tuner, store_winner
from tuner.compiler.lock import write_lock
from tuner.core.trial import Phase
from tuner.templates.transfer import cached_catalog
from tuner.templates.vetting import vet

WORKLOAD = tuner.Workload("halve", size=64)
ONE_THREAD = tuner.Target("cpu", 1)
FASTER_DEFAULT = {"default": 4, "formerly": 1}


@pytest.fixture
def upgrade(monkeypatch):
    """Give the template its new knob, here and in the processes that are started from now on."""

    def add_knob(declaration=FASTER_DEFAULT):
        monkeypatch.setattr(growing, "NEW_KNOB", declaration)
        monkeypatch.setenv("NEW_KNOB", json.dumps(declaration))
        cached_catalog.cache_clear()

    yield add_knob
    cached_catalog.cache_clear()


def run(*words):
    result = run_tuner(*words, "--plugin", growing.__file__, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def store(target, seconds=1e-3, **knobs):
    trial = make_trial(WORKLOAD, target, seconds, knobs)
    with tuner.Log() as log:
        log.add_device(target.device)
        log.add_trial(trial)
    return trial


@pytest.mark.slow("tunes for seconds")
def test_tuning_from_before_is_exact_and_is_not_repeated(upgrade, tmp_path, db):
    workload, lock = ["halve", "size=64", "--threads", 1], tmp_path / "old.lock"
    tuned = run("tune", *workload, "--strategy", "grid")["config"]
    run("build", *workload, "--strict", "--write-lock", lock)
    shutil.copy(db, old_log := tmp_path / "old.db")

    upgrade()
    expected = ("exact", tuned | {"unroll": 1})
    for source in ({"db": old_log}, {"lock": lock}):
        schedule = tuner.build(WORKLOAD, ONE_THREAD, strict=True, **source).schedule
        assert (schedule.source, schedule.config) == expected
        assert schedule.latency
    shown = run("show", *workload)
    assert (shown["source"], shown["config"]) == expected
    assert shown["templates"]["cpu_halve"]["unroll"]["values"] == [1, 4]

    assert run("tune", *workload, "--strategy", "grid")["trials"] == 3
    new = [t for t in tuner.Log().all_trials() if "unroll" in t.config]
    assert {t.config.unroll for t in new if t.phase != Phase.FINAL} == {4}
    assert expected[1] in [t.config for t in new if t.phase == Phase.FINAL]


@pytest.mark.parametrize(
    ("declaration", "value"),
    [(FASTER_DEFAULT, 1), ({"default": 4}, 4), ({"formerly": 4}, 4), ({"default": 1}, 1)],
)
def test_stored_config_takes_the_former_value_or_else_the_default(
    upgrade, target, tmp_path, declaration, value
):
    trial = store(target, tasks=4)
    write_lock(lock := tmp_path / "old.lock", target, [tuner.best(WORKLOAD, target)])
    upgrade(declaration)
    for source in ({}, {"lock": lock}):
        schedule = tuner.build(WORKLOAD, target, strict=True, **source).schedule
        assert schedule.config == trial.config | {"unroll": value}
    assert vet(trial, target.device) is None


def test_schedule_with_a_knob_that_has_gone_is_not_exact(upgrade, target):
    upgrade()
    store(target, tasks=4)
    upgrade(None)
    schedule = tuner.best(WORKLOAD, target)
    assert (schedule.source, schedule.config.tasks) == ("transferred", 4)


def test_transferred_schedule_has_the_new_default(upgrade, target):
    with tuner.Log() as log:
        store_winner(log, WORKLOAD, target, {"tasks": 4})
    upgrade()
    schedule = tuner.best(tuner.Workload("halve", size=128), target)
    assert (schedule.source, schedule.config.tasks, schedule.config.unroll) == ("transferred", 4, 4)


def test_given_config_may_lack_only_a_knob_with_a_former_value(upgrade):
    config = {"template": "cpu_halve", "tasks": 4}
    upgrade()
    assert tuner.build(WORKLOAD, config=config).schedule.config == config | {"unroll": 1}
    upgrade({"default": 4})
    with pytest.raises(tuner.ConfigError, match="no value for 'unroll'"):
        tuner.build(WORKLOAD, config=config)


def test_template_that_had_nothing_to_tune_still_builds_strictly(upgrade):
    workload = tuner.Workload("halve", size=64, tunable=False)
    assert tuner.best(workload, strict=True).config == {"template": "cpu_halve"}
    upgrade()
    assert tuner.build(workload, strict=True).schedule.config.unroll == 1
    assert tuner.best(workload).config.unroll == 4
    with pytest.raises(tuner.NoScheduleError):
        tuner.best(WORKLOAD, strict=True)


def test_old_winner_that_crashes_in_a_new_final_round_is_dropped(upgrade, target):
    store(target, tasks=4)
    upgrade()
    crash = make_trial(WORKLOAD, target, None, {"tasks": 4, "unroll": 1}, phase=Phase.FINAL)
    tuner.Log().settle([crash], default=crash)
    assert tuner.best(WORKLOAD, target).source == "default"


@pytest.mark.parametrize(
    ("declaration", "message"),
    [({"formerly": 3}, "unroll was formerly 3"), ({"default": 3}, r"one of \[1, 4\], not 3")],
)
def test_value_that_the_knob_does_not_have_is_refused_with_its_place(upgrade, declaration, message):
    upgrade(declaration)
    with pytest.raises(tuner.ConfigError, match=rf"{message}.*growing\.py, line \d+"):
        tuner.best(WORKLOAD)
