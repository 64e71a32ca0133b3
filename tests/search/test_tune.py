import dataclasses
import random

import pytest

import tests.plugins.faulty  # noqa: F401
import tuner
from tests.server.api import ENDLESS
from tests.support import assert_right, make_trial, random_inputs, run_python
from tuner.core.space import config_key
from tuner.runtime.cpu.host import allowed_cores
from tuner.schedule import key_for
from tuner.search import loop
from tuner.search.result import ONLY_DEFAULT
from tuner.templates import revisions
from tuner.templates.catalog import Catalog

WORKLOAD = tuner.Workload("dense", m=16, n=64, k=48, bias=True, activation="relu")


def logged(workload, target, final=False):
    trials = [t for t in tuner.Log().trials(key_for(workload, target)) if t.phase != "duplicate"]
    return [trial for trial in trials if (trial.phase == "final") == final]


def test_tuned_schedule_is_found_and_builds_a_right_kernel():
    result = tuner.tune(WORKLOAD, trials=12)
    schedule, inputs = tuner.best(WORKLOAD, strict=True), random_inputs(WORKLOAD)
    assert (schedule.config, schedule.latency) == (result.config, result.latency)
    assert (result.trials, result.failures) == (12, {})
    assert_right(WORKLOAD, inputs, tuner.build(WORKLOAD, strict=True)(*inputs.values()))


def test_default_is_the_first_trial_and_a_finalist(target):
    result = tuner.tune(WORKLOAD, target, trials=6)
    default, finals = Catalog(WORKLOAD, target).default, logged(WORKLOAD, target, final=True)
    assert logged(WORKLOAD, target)[0].config == finals[0].config == default
    assert result.latency == min(trial.latency for trial in finals) <= result.default_latency
    assert all(trial.job and trial.worker and "LLVM" in trial.compiler_version for trial in finals)


def test_lucky_time_in_the_log_loses_the_final_round(target):
    workload = tuner.Workload("double", behaviours=["fine", "slow"])
    with tuner.Log() as log:
        log.add_device(target.device)
        log.add_trial(make_trial(workload, target, 1e-15, {"behaviour": "slow"}))
    tuner.tune(workload, target)
    assert tuner.best(workload, target).config.behaviour == "fine"


def test_remeasuring_leaves_no_false_time_ahead_of_the_winner(target):
    with tuner.Log() as log:
        log.add_device(target.device)
        for rows in range(1, 9):
            log.add_trial(make_trial(WORKLOAD, target, rows * 1e-15, {"rows": rows, "vectors": 1}))
    result = tuner.tune(WORKLOAD, target, trials=10, remeasure=True)
    latest = {config_key(trial.config): trial.latency for trial in logged(WORKLOAD, target)}
    assert min(latest.values()) > 1e-9
    assert tuner.best(WORKLOAD, target).latency == result.latency > 1e-9


def test_invalidated_trials_are_measured_again(target):
    tuner.tune(WORKLOAD, target, trials=3, strategy="random")
    with tuner.Log() as log:
        log.invalidate(job=logged(WORKLOAD, target)[0].job)
    tuner.tune(WORKLOAD, target, trials=3, strategy="random")
    configs = [trial.config for trial in logged(WORKLOAD, target)]
    assert configs[:3] == configs[3:]


def test_new_workload_starts_from_a_related_ones_trials(target):
    related, rng = tuner.Workload("dense", m=16, n=128, k=48), random.Random(0)
    configs = [Catalog(related, target).space.sample(rng) for _ in range(100)]
    with tuner.Log() as log:
        log.add_device(target.device)
        for config in configs:
            seconds = (1 + (config.get("unroll") != 2) + (config.prefetch != 64)) * 1e-6
            log.add_trial(make_trial(related, target, seconds, config))
    tuner.tune(WORKLOAD, target, trials=4)
    default, *guided = logged(WORKLOAD, target)
    assert default.config == Catalog(WORKLOAD, target).default
    assert [(t.config.get("unroll"), t.config.prefetch) for t in guided].count((2, 64)) >= 2


@pytest.mark.slow("tunes for seconds")
def test_shared_time_is_settled_for_every_workload_and_counts_their_uses(target):
    small = tuner.Workload("dense", m=1, n=8, k=8)
    results = tuner.tune([WORKLOAD, small, WORKLOAD], target, time_limit=3)
    assert [(result.state, result.uses) for result in results[:2]] == [("done", 2), ("done", 1)]
    assert all(record.settled for record in tuner.Log().records())


def test_running_again_tries_only_new_configs(target):
    tuner.tune(WORKLOAD, target, trials=5)
    tuner.tune(WORKLOAD, target, trials=5)
    assert len({config_key(trial.config) for trial in logged(WORKLOAD, target)}) == 10


def test_config_from_an_older_template_is_tried_first(target):
    old = make_trial(WORKLOAD, target, 1e-9, {"rows": 3}, template_version=0)
    with tuner.Log() as log:
        log.add_device(target.device)
        log.add_trial(old)
    tuner.tune(WORKLOAD, target, trials=2)
    assert [trial.config for trial in logged(WORKLOAD, target)[1:]] == [
        old.config,
        Catalog(WORKLOAD, target).default,
    ]
    assert tuner.best(WORKLOAD, target).source == "exact"


@pytest.mark.slow("tunes for seconds")
def test_failed_candidates_are_logged_and_the_search_goes_on(target):
    workload = tuner.Workload("double", behaviours=["slow", "crash", "hang", "wrong", "fine"])
    result = tuner.tune(workload, target, strategy="grid", timeout=3)
    assert [t.status for t in logged(workload, target)] == [
        "ok",
        "crash",
        "timeout",
        "wrong_result",
        "ok",
    ]
    assert result.failures == {"crash": 1, "timeout": 1, "wrong_result": 1}
    assert result.config.behaviour == "fine"


@pytest.mark.slow("tunes for seconds")
@pytest.mark.parametrize(("most_failures", "trials"), [(2, 2), (8, 3)])
def test_tuning_stops_and_says_why_when_everything_fails(
    target, monkeypatch, most_failures, trials
):
    monkeypatch.setattr(loop, "_MAX_INITIAL_FAILURES", most_failures)
    workload = tuner.Workload("double", behaviours=["raises", "wrong", "overrun"])
    with pytest.raises(tuner.TuningError, match=r"compile error: .*a bug in the template"):
        tuner.tune(workload, target)
    assert len(logged(workload, target)) == trials
    assert tuner.best(workload, target).source == "default"


def test_duplicate_is_logged_and_costs_no_trial(target):
    workload = tuner.Workload("double", behaviours=["fine", "prints", "slow", "wrong"])
    result = tuner.tune(workload, target, trials=2, strategy="grid")
    phases = [trial.phase for trial in tuner.Log().trials(key_for(workload, target))]
    assert (result.trials, phases[1], phases.index("final")) == (2, "duplicate", 3)


@pytest.mark.slow("tunes for seconds")
def test_time_out_too_short_for_anything_is_one_error(target):
    with pytest.raises(tuner.TuningError, match="timeout"):
        tuner.tune(WORKLOAD, target, trials=2, timeout=1e-6)


def test_interrupted_run_keeps_its_trials_and_its_best(target):
    def interrupt(result):
        if result.trials == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tuner.tune(WORKLOAD, target, progress=interrupt)
    assert tuner.best(WORKLOAD, target).latency == min(t.latency for t in logged(WORKLOAD, target))
    assert len(logged(WORKLOAD, target)) == 3


def test_spent_time_limit_still_gives_each_workload_its_default(target):
    workloads = [WORKLOAD, {"op": "dense", "m": 1, "n": 8, "k": 8}, WORKLOAD]
    with pytest.warns(tuner.TunerWarning, match="too short to search all 2 workloads"):
        results = tuner.tune(workloads, target, time_limit=0.01)
    assert [(result.trials, result.note) for result in results] == [(1, ONLY_DEFAULT)] * 3
    assert [tuner.best(workload, target).source for workload in workloads] == ["exact"] * 3
    assert len(logged(WORKLOAD, target)) == 1


def test_each_typical_size_is_tuned_as_an_ordinary_workload(target):
    dynamic = tuner.Workload("dense", m="?", n=8, k=8, sizes=[1, 4])
    assert [result.workload.m for result in tuner.tune(dynamic, target, trials=1)] == [1, 4]
    assert tuner.best(tuner.Workload("dense", m=4, n=8, k=8), target).source == "exact"
    assert tuner.build(dynamic, target, strict=True).schedule.source == "exact"


@pytest.mark.slow("tunes for seconds")
def test_cold_cache_trials_are_marked_and_searched_apart(target):
    modes = [False, True, "weights"]
    for cold_cache in modes:
        tuner.tune(WORKLOAD, target, trials=1, cold_cache=cold_cache)
    default = Catalog(WORKLOAD, target).default
    assert [(t.cold_cache, t.config) for t in logged(WORKLOAD, target)] == [
        (m, default) for m in modes
    ]


def test_empty_batch_has_nothing_to_tune(target):
    empty = tuner.Workload("dense", m=0, n=8, k=8)
    assert (tuner.tune(empty, target).trials, logged(empty, target)) == (0, [])
    assert tuner.best(empty, target, strict=True).latency is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"trials": 0}, "trials must be"),
        ({"time_limit": -1}, "time_limit must be"),
        ({"timeout": "3s"}, "timeout must be"),
        ({"strategy": "best"}, "unknown strategy"),
        ({"target": "gpu"}, "unknown target 'gpu'"),
        ({"target": tuner.Target(threads=len(allowed_cores()) + 1)}, "cannot time"),
        ({"target": dataclasses.replace(tuner.devices()[0], model="other")}, "not in this machine"),
        ({"workload": {"op": "dense", "m": 2**22, "n": 2**22, "k": 1}}, "GiB of memory"),
        ({"db": "mysql://user:secret@localhost/log"}, "mysql:// is not supported"),
    ],
)
def test_bad_argument_is_refused_before_the_log_is_made(db, arguments, message):
    with pytest.raises(tuner.InputError, match=message):
        tuner.tune(**({"workload": WORKLOAD} | arguments))
    assert not db.exists()


@pytest.mark.slow("tunes for seconds")
def test_script_needs_no_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import tuner\nprint(tuner.tune(tuner.Workload('dense', m=2, n=2, k=2), trials=2).trials)"
    )
    assert run_python(script).stdout == "2\n"


@pytest.mark.slow("waits out a time limit")
def test_time_limit_stops_a_reference_and_the_other_workloads_are_tuned(target):
    with pytest.warns(tuner.TunerWarning, match="ran out before any kernel was checked for group"):
        endless, small = tuner.tune([ENDLESS, WORKLOAD], target, time_limit=1)
    assert (endless.best, small.best.phase) == (None, "final")
    with pytest.raises(tuner.TuningError, match="allow more time"):
        tuner.tune(ENDLESS, target, time_limit=0.1)


@pytest.mark.slow("tunes for seconds")
def test_run_that_is_interrupted_keeps_and_shows_the_defaults_time(target):
    first, shown = tuner.tune(WORKLOAD, target, trials=2), []

    def interrupt(result):
        if result.trials == 3:
            shown.append(result.default_latency)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tuner.tune(WORKLOAD, target, progress=interrupt)
    assert shown == [first.default_latency] == [tuner.Log().records()[0].default_latency]


@pytest.mark.slow("tunes for seconds")
def test_changed_built_in_kernel_stays_exact_and_its_old_times_are_hints(target, monkeypatch):
    first = tuner.tune(WORKLOAD, target, trials=3)
    for template in ("cpu_dense", first.config["template"]):
        monkeypatch.setitem(revisions._revisions(), template, 10**6)
    assert tuner.best(WORKLOAD, target, strict=True).config == first.config
    tuner.tune(WORKLOAD, target, trials=3)
    again = logged(WORKLOAD, target)[3]
    assert (again.config, again.code) == (first.config, "revision-1000000")
