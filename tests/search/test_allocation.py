"""The loop and the budget, on a measurer whose clock and times are made up."""

import time
from contextlib import nullcontext

import pytest

import tuner
from tests.support import make_trial
from tuner.core.trial import Phase
from tuner.search.allocation import spend
from tuner.search.budget import Budget
from tuner.search.loop import Options, TuningLoop
from tuner.templates.catalog import Catalog


class Simulated:
    """Each trial takes a tenth of a second. `slowdown` gives the machine's, for each trial."""

    job, cold_cache, logs_trials = "job", False, False

    def __init__(self, seconds, slowdown=lambda number: 1):
        self.seconds, self.slowdown, self.queue, self.now = seconds, slowdown, [], 0.0

    room = property(lambda self: 0 if self.queue else 4)
    pending = property(lambda self: len(self.queue))

    def reports(self, catalog, configs):
        return None

    def submit(self, catalog, configs):
        self.queue += [(catalog, config) for config in configs]

    def collect(self, cutoff):
        self.now += 0.1
        return self.trial(*self.queue.pop(0), self.slowdown(round(self.now * 10)))

    def compare(self, catalog, configs, seconds):
        self.queue.clear()
        self.now += seconds
        return [self.trial(catalog, config, 1, phase=Phase.FINAL) for config in configs]

    def trial(self, catalog, config, slowdown, **fields):
        own, control = (self.seconds(catalog.workload, c) for c in (config, catalog.default))
        return make_trial(
            catalog.workload,
            catalog.target,
            own * slowdown,
            config,
            control=control * slowdown,
            **fields,
        )


@pytest.fixture
def tune(target, monkeypatch):
    def run(measurer, uses, trials=None, time_limit=None):
        monkeypatch.setattr(time, "monotonic", lambda: measurer.now)
        with tuner.Log("sqlite://") as log:
            log.add_device(target.device)
            parts = (lambda _: nullcontext(measurer), log, lambda _: None, Options("random"))
            loops = [TuningLoop(Catalog(w, target), *parts, count) for w, count in uses.items()]
            spend(loops, Budget.starting_now(trials, time_limit))
        return [loop.result for loop in loops]

    return run


def dense(n):
    return tuner.Workload("dense", m=64, n=n, k=512)


def test_time_goes_where_latency_times_uses_is_largest(tune):
    measurer = Simulated(lambda workload, config: workload.n * 1e-6)
    small, large, popular = tune(measurer, {dense(64): 1, dense(1024): 1, dense(65): 64}, None, 20)
    assert popular.trials > large.trials > 2 * small.trials > 0
    assert {result.state for result in (small, large, popular)} == {"done"}
    assert 17 < measurer.now < 21


def test_workloads_that_have_converged_leave_the_time_unspent(tune):
    measurer = Simulated(lambda workload, config: 1e-3)
    results = tune(measurer, {dense(512): 1, dense(1024): 1}, time_limit=3600)
    assert [150 <= result.trials < 160 for result in results] == [True, True]


def test_noisy_neighbour_does_not_pick_the_winner(tune):
    order = []

    def seconds(workload, config):
        """The only fast config comes up while the machine is three times slower."""
        order.extend([config] * (config not in order))
        return 1e-3 if order.index(config) == 25 else 2e-3

    measurer = Simulated(seconds, slowdown=lambda number: 3 if 20 <= number < 30 else 1)
    (result,) = tune(measurer, {dense(512): 1}, trials=50)
    assert result.latency == 1e-3
