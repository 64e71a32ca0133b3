import os
import signal
import threading
from pathlib import Path

import pytest

import tests.plugins.faulty  # noqa: F401
import tuner
from tests.support import children_of, is_running, python, wait_until
from tuner.measure import supervisor
from tuner.measure.local import LocalMeasurer
from tuner.measure.locks import exclusive_cores, lock_folder
from tuner.measure.process import ChildProcess
from tuner.runtime.cpu.host import allowed_cores
from tuner.runtime.devices import resolve
from tuner.templates.catalog import Catalog


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]


def candidates(target, *behaviours):
    catalog = Catalog(tuner.Workload("double", behaviours=behaviours), target)
    return catalog, [tuner.Config(template="faulty", behaviour=name) for name in behaviours]


@pytest.mark.slow("restarts the measuring process")
@pytest.mark.parametrize(
    ("behaviour", "status", "message"),
    [
        ("crash", "crash", "Segmentation fault"),
        ("hang", "timeout", "no result within 3 s"),
        ("wrong", "wrong_result", "64 of 64 elements are wrong; y[0] is"),
        ("unwritten", "wrong_result", "y[63] was left or made from poison"),
        ("accumulates", "wrong_result", "poison"),
        ("overrun", "wrong_result", "wrote outside y"),
        ("underrun", "wrong_result", "wrote outside y"),
        ("writes_packed", "crash", "Segmentation fault"),
        ("reads_past_input", "crash", "Segmentation fault"),
        ("raises", "compile_error", "ZeroDivisionError: a bug in the template"),
        ("prints", "ok", ""),
    ],
)
def test_fault_is_named_and_the_next_candidate_is_measured(target, behaviour, status, message):
    with LocalMeasurer(timeout=3) as measurer:
        measurer.submit(*candidates(target, behaviour, "fine"))
        faulty, fine = measurer.collect(), measurer.collect()
    assert faulty.status == status
    assert message in faulty.message
    assert (faulty.latency is None) == (status != "ok")
    assert fine.status == "ok"
    assert len(fine.samples) >= 3


def test_config_outside_the_space_is_invalid(target):
    catalog, _ = candidates(target, "fine")
    with LocalMeasurer() as measurer:
        trial = measurer.measure(catalog, tuner.Config(template="faulty", behaviour="other"))
    assert trial.status == "invalid"
    assert "behaviour must be one of" in trial.message


def test_clear_loser_is_cut_short(target):
    with LocalMeasurer() as measurer:
        measurer.submit(*candidates(target, "slow"))
        trial = measurer.collect(cutoff=1e-9)
    assert (trial.status, trial.phase, len(trial.samples)) == ("ok", "cut_short", 1)


@pytest.mark.slow("restarts the measuring process")
def test_final_round_goes_on_without_a_finalist_that_crashes(target):
    with LocalMeasurer() as measurer:
        slow, crashed, fine = measurer.compare(*candidates(target, "slow", "crash", "fine"), 0.05)
    assert [trial.status for trial in (slow, crashed, fine)] == ["ok", "crash", "ok"]
    assert len(slow.samples) == len(fine.samples) >= 3
    assert {slow.phase, crashed.phase, fine.phase} == {"final"}


def test_config_with_the_same_code_is_not_built_again(target):
    catalog, configs = candidates(target, "fine", "prints", "slow")
    with LocalMeasurer() as measurer:
        fine, twin, slow = (measurer.measure(catalog, config) for config in configs)
    assert (twin.phase, twin.samples, twin.config) == ("duplicate", fine.samples, configs[1])
    assert '"behaviour": "fine"' in twin.message
    assert slow.phase == "search"


@pytest.mark.slow("restarts the measuring process")
@pytest.mark.parametrize(("default", "has_control"), [("fine", True), ("crash", False)])
def test_default_is_timed_beside_a_candidate_if_it_works(target, default, has_control):
    catalog, (_, slow) = candidates(target, default, "slow")
    with LocalMeasurer() as measurer:
        trial = measurer.measure(catalog, slow)
    assert trial.status == "ok"
    assert trial.control < trial.latency / 10 if has_control else trial.control is None


@pytest.mark.slow("restarts the measuring process")
@pytest.mark.skipif(len(allowed_cores()) < 2, reason="needs two cores")
def test_helper_builds_ahead_on_an_idle_core_and_is_paused_for_the_timing(target, monkeypatch):
    catalog = Catalog(tuner.Workload("dense", m=8, n=64, k=8), target)
    configs = [tuner.Config(catalog.default, rows=rows, vectors=1) for rows in range(1, 9)]
    before, asked, paused = set(children_of(os.getpid())), [], []
    call = ChildProcess.call

    def watched(self, method, *arguments, **named):
        asked.append(method)
        if method == "samples":
            paused.append(wait_until(lambda: state_of(helper) == "T"))
        return call(self, method, *arguments, **named)

    with LocalMeasurer() as measurer:
        measurer.fingerprint(catalog, catalog.default)
        (child,) = set(children_of(os.getpid())) - before
        measurer.build_ahead(catalog, [catalog.default, *configs])
        builders = measurer._supervisor.builders
        builders.work()
        helper, *_ = set(children_of(os.getpid())) - before - {child}
        assert not os.sched_getaffinity(helper) & os.sched_getaffinity(child)
        wait_until(lambda: all(builders.get(catalog, config) for config in configs))
        monkeypatch.setattr(ChildProcess, "call", watched)
        trials = [measurer.measure(catalog, config) for config in configs]
    assert ({trial.status for trial in trials}, "build" in asked) == ({"ok"}, False)
    assert len(paused) == len(configs)
    assert not is_running(helper)


def test_final_round_builds_nothing_again_and_verifies_every_finalist(target, monkeypatch):
    catalog, configs = candidates(target, "fine", "slow")
    other = Catalog(tuner.Workload("double", size=8), target)
    asked, call = [], ChildProcess.call

    def watched(self, method, *arguments, **named):
        asked.append(method)
        return call(self, method, *arguments, **named)

    with LocalMeasurer() as measurer:
        for config in configs:
            measurer.measure(catalog, config)
        measurer.measure(other, other.default)
        monkeypatch.setattr(ChildProcess, "call", watched)
        finals = measurer.compare(catalog, configs, 0.01)
    assert [trial.status for trial in finals] == ["ok", "ok"]
    assert (asked.count("build"), asked.count("load")) == (0, 2)


def test_finalist_with_another_configs_code_is_built_and_timed_itself(target):
    catalog, configs = candidates(target, "fine", "prints")
    with LocalMeasurer() as measurer:
        assert [measurer.measure(catalog, config).phase for config in configs][1] == "duplicate"
        fine, twin = measurer.compare(catalog, configs, 0.01)
    assert (twin.status, twin.code) == ("ok", fine.code)
    assert twin.samples != fine.samples


@pytest.mark.slow("restarts the measuring process")
@pytest.mark.parametrize(("fault", "status"), [("exits", "crash"), ("never_returns", "timeout")])
def test_template_that_takes_a_helper_down_gets_the_blame_alone(target, fault, status):
    catalog, configs = candidates(target, "fine", fault, "slow")
    with LocalMeasurer(timeout=2) as measurer:
        measurer.measure(catalog, configs[0])
        measurer.submit(catalog, configs)
        assert [measurer.collect().status for _ in configs] == ["ok", status, "ok"]


def test_child_is_replaced_after_so_many_uses_and_gone_at_the_end(target, monkeypatch):
    monkeypatch.setattr(supervisor, "_CANDIDATES_A_PROCESS", 2)
    catalog, configs = candidates(target, "fine")
    before = set(children_of(os.getpid()))
    with LocalMeasurer() as measurer:
        trials = (measurer.measure(catalog, config) for config in configs * 3)
        first, second, third = (set(children_of(os.getpid())) - before for _ in trials)
    assert first == second != third
    assert set(children_of(os.getpid())) == before


def test_hanging_child_dies_with_its_parent():
    script = (
        "import tuner, tests.plugins.faulty\n"
        "workload = tuner.Workload('double', behaviours=['fine', 'hang'])\n"
        "report = lambda result: result.trials and print(flush=True)\n"
        "tuner.tune(workload, tuner.Target(threads=1), timeout=200, progress=report)"
    )
    with python("-c", script) as parent:
        parent.stdout.readline()
        children = children_of(parent.pid)
        parent.send_signal(signal.SIGKILL)
    assert children
    assert wait_until(lambda: not any(map(is_running, children)), seconds=10)


def test_child_that_is_paused_as_it_starts_dies_with_its_parent():
    script = (
        "import time\n"
        "from tuner.measure.process import ChildProcess, Watchdog\n"
        "child = ChildProcess(Watchdog())\n"
        "child.pause()\n"
        "print(flush=True)\n"
        "time.sleep(60)"
    )
    with python("-c", script, start_new_session=True) as parent:
        parent.stdout.readline()
        [child] = children_of(parent.pid)
        wait_until(lambda: state_of(child) == "T")
        parent.kill()
    try:
        assert wait_until(lambda: not is_running(child), seconds=10)
    finally:
        if is_running(child):
            os.kill(child, signal.SIGKILL)


@pytest.mark.slow("restarts the measuring process")
def test_measurement_waits_for_its_cores_without_timing_out(target):
    trials = []

    def measure():
        with LocalMeasurer(timeout=1.5) as measurer:
            measurer.submit(*candidates(target, "fine"))
            trials.append(measurer.collect())

    waiting = threading.Thread(target=measure)
    with exclusive_cores(len(allowed_cores()), lock_folder()):
        waiting.start()
        waiting.join(2.5)
        assert not trials
    waiting.join()
    assert trials[0].status == "ok"


@pytest.mark.skipif(len(allowed_cores()) < 2, reason="needs two cores")
def test_two_measurements_take_different_cores():
    with exclusive_cores(1, lock_folder()) as one, exclusive_cores(1, lock_folder()) as other:
        assert one != other


@pytest.mark.skipif(len(allowed_cores()) < 2, reason="needs two cores")
def test_each_timing_thread_has_a_core_of_its_own():
    catalog = Catalog(tuner.Workload("dense", m=64, n=512, k=8), resolve(tuner.Target(threads=2)))
    before = set(children_of(os.getpid()))
    with LocalMeasurer() as measurer:
        measurer.measure(catalog, catalog.default)
        (child,) = set(children_of(os.getpid())) - before
        threads = Path(f"/proc/{child}/task").iterdir()
        one, other = (os.sched_getaffinity(int(thread.name)) for thread in threads)
    assert (len(one), len(other), len(one | other)) == (1, 1, 2)
