"""Tuning a model ends with a round inside it."""

import json
import time

import pytest

import tests.plugins.faulty  # noqa: F401 - registers the op `double`
import tuner
from tests.compiler.graphs import assert_as_unoptimised, graph_of, random
from tests.support import ROOT, make_trial, run_tuner
from tuner.cli.summary import print_summary
from tuner.compiler.last_round.round import LastRound
from tuner.compiler.model_inputs import ModelInputs
from tuner.core.trial import Phase
from tuner.schedule import key_for

MODEL = ROOT / "tests" / "release" / "0.1" / "model.onnx"


def doubling(*behaviours):
    return graph_of(lambda apply, x: apply("double", x, behaviours=behaviours), x=[64])


def in_model(log, result):
    trials = log.trials(key_for(result.workload, result.target))
    return [trial for trial in trials if trial.message == "timed inside a model"]


@pytest.mark.slow("tunes for seconds")
def test_times_inside_the_model_become_the_schedules_at_each_typical_size(target):
    def network(apply, x):
        return apply("dense", apply("dense", x, random(32, 32)), random(32, 32))

    graph = graph_of(network, x=["?", 32])
    results = tuner.tune(graph, target, trials=4, sizes=[2, 8])
    assert [time.shapes for time in results.times] == [{"x": (2, 32)}, {"x": (8, 32)}]
    assert all(0 < time.tuned <= time.untuned for time in results.times)
    with tuner.Log() as log:
        for result in results:
            finals, schedule = in_model(log, result), tuner.best(result.workload, target)
            assert {(t.phase, t.control) for t in finals} == {(Phase.FINAL, result.default_latency)}
            assert (schedule.trial, schedule.latency) == (result.best.id, result.latency)
            assert result.best in finals
    assert_as_unoptimised(
        graph, tuner.compile(graph, target, sizes=[2, 8], strict=True), random(3, 32)
    )


@pytest.mark.slow("tunes for seconds")
def test_runner_up_wins_where_the_search_was_misled(target):
    graph = doubling("slow", "accumulates", "fine")
    (workload,) = tuner.workloads(graph, target)
    results = tuner.ModelResults([tuner.Result(workload, target)])
    with tuner.Log() as log:
        log.add_device(target.device)
        for behaviour, seconds, job in [
            ("slow", 1, "a"),
            ("fine", 1.05, "a"),
            ("accumulates", 1.01, "b"),
        ]:
            log.add_trial(make_trial(workload, target, seconds, {"behaviour": behaviour}, job=job))
        LastRound(graph, ModelInputs(graph), results, log, "a", time.monotonic() + 5).run()
        assert [t.config["behaviour"] for t in in_model(log, results[0])] == ["slow", "fine"]
    assert tuner.best(workload, target).config["behaviour"] == "fine"


@pytest.mark.slow("tunes for seconds")
def test_config_that_failed_never_runs_in_the_model(target):
    (result,) = tuner.tune(doubling("slow", "crash", "wrong", "fine"), target, trials=4)
    with tuner.Log() as log:
        assert [t.config["behaviour"] for t in in_model(log, result)] == ["slow", "fine"]


@pytest.mark.slow("tunes for seconds")
@pytest.mark.parametrize("choosing_turns", [8, 10**9], ids=["after choosing", "with no time to"])
def test_defaults_stay_if_the_whole_model_is_slower(target, monkeypatch, choosing_turns):
    monkeypatch.setattr("tuner.compiler.last_round.round._CHOOSING_TURNS", choosing_turns)

    def time_turn(model, feed):
        return 1.0 if model.report[0].source == "default" else 1.1

    monkeypatch.setattr("tuner.compiler.last_round.round._time_turn", time_turn)
    results = tuner.tune(doubling("slow", "fine"), target, trials=2)
    assert (results.untuned, results.tuned, results[0].speedup) == (1.0, 1.0, 1.0)
    assert "the defaults stay" in results.note
    assert tuner.best(results[0].workload, target, strict=True).config["behaviour"] == "slow"


@pytest.mark.slow("tunes for seconds")
def test_no_round_is_held_with_a_default_that_crashes(target):
    with pytest.warns(tuner.TunerWarning, match="was not timed: the default kernel of double"):
        results = tuner.tune(doubling("crash", "fine"), target, trials=2)
    assert (results.tuned, results[0].config["behaviour"]) == (None, "fine")


def test_no_round_is_held_with_an_only_kernel_that_crashes(target):
    def network(apply, x):
        return apply(
            "double", apply("double", x, behaviours=("crash",)), behaviours=("fine", "slow")
        )

    with pytest.warns(tuner.TunerWarning, match="the kernel of double behaviours=crash failed"):
        assert tuner.tune(graph_of(network, x=[64]), target, trials=2).times == []


def test_round_that_would_take_most_of_the_limit_is_not_held(target, monkeypatch):
    monkeypatch.setattr("tuner.compiler.last_round.cost._KERNEL_SECONDS", 10)
    results = tuner.tune(doubling("fine", "slow"), target, time_limit=20)
    assert (results.times, results[0].trials) == ([], 2)
    assert "allow more time" in results.note


@pytest.mark.slow("starts many processes")
def test_command_ends_with_the_whole_model():
    flags = ["--shape", "image=1,3,16,16", "--threads", 1, "--trials", 1]
    lines = run_tuner("tune", MODEL, *flags).stdout.splitlines()
    assert lines[-1].startswith("whole model: ")
    assert any(line.startswith("total") for line in lines)
    assert max(len(line) for line in lines if "logged in" not in line) <= 100
    results = json.loads(run_tuner("tune", MODEL, *flags, "--json").stdout)
    (whole,) = {(result["model"]["untuned"], result["model"]["tuned"]) for result in results}
    assert 0 < whole[1] <= whole[0]


def test_summary_totals_by_uses_and_prints_a_shared_note_once(target, capsys):
    results = []
    for m in range(1, 6):
        workload = tuner.Workload("dense", m=m, n=8, k=8, name="layer/" * 30)
        best = make_trial(workload, target, 1e-3)
        results.append(
            tuner.Result(workload, target, 2, "done", best, 2e-3, note="only its default")
        )
    print_summary([result.to_dict() for result in results], "footer")
    lines = capsys.readouterr().out.splitlines()
    assert lines[-3].split()[3:8] == ["20.0", "ms", "10.0", "ms", "2.00x"]
    assert lines[-2:] == ["[1] 5 workloads: only its default", "footer"]
    assert max(map(len, lines)) <= 100


def test_busy_moment_does_not_show_as_a_gain(target, monkeypatch):
    busy = iter([1.7, 1.6])

    def time_turn(model, feed):
        return next(busy, 1.0) if model.report[0].source == "default" else 0.99

    monkeypatch.setattr("tuner.compiler.last_round.round._time_turn", time_turn)
    monkeypatch.setattr("tuner.compiler.last_round.turns._MOST_TURNS", 3)
    results = tuner.tune(doubling("slow", "fine"), target, trials=2)
    assert (results.untuned, results.tuned) == (1.0, 0.99)
