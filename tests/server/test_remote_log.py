"""`db="http://..."`."""

import pytest

import tuner
from tests.server.api import DENSE
from tests.support import assert_right, random_inputs, run_tuner
from tuner.client import http, remote_log

OTHER = DENSE | {"m": 5}


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(http, "_PAUSES", (0.01, 0.01))
    monkeypatch.setattr(remote_log, "_outages", {})


def test_tuning_here_stores_there_and_goes_on_from_it(routes_only, database, target):
    url = routes_only(database)
    result = [tuner.tune(DENSE, target, trials=3, db=url) for _ in range(2)][-1]
    assert tuner.best(DENSE, target, db=url) == tuner.best(DENSE, target, db=database)
    assert tuner.best(DENSE, target, db=url, strict=True).config == result.config
    assert "adapted from dense m=8" in tuner.best(OTHER, target, db=url).reason
    with tuner.Log(database) as log:
        assert len({str(t.config) for t in log.latest_trials(99) if t.phase != "final"}) == 6


def test_build_uses_the_cache_or_the_default_while_the_service_is_down(server, target):
    tuned = tuner.tune(DENSE, target, trials=2, db=server.url)
    tuner.best(DENSE, target, db=server.url)
    server.kill()
    with pytest.warns(tuner.TunerWarning, match="cannot be reached .* using the cached schedule"):
        kernel = tuner.build(DENSE, target, db=server.url)
    assert (kernel.schedule.source, kernel.schedule.config) == ("exact", tuned.config)
    inputs = random_inputs(kernel.workload)
    assert_right(kernel.workload, inputs, kernel(**inputs))
    with pytest.warns(tuner.TunerWarning, match="using the default"):
        assert tuner.best(OTHER, target, db=server.url).source == "default"
    with pytest.raises(tuner.ServiceDownError, match="strict accepts no substitute"):
        tuner.build(DENSE, target, db=server.url, strict=True)


def test_device_that_the_service_has_never_seen_gets_the_default(routes_only, db):
    laptop = tuner.Device("cpu", "Some Laptop", "neon", 8)
    assert tuner.best(DENSE, laptop, db=routes_only(db)).config.lanes == 4


def test_refused_token_is_an_error_and_no_outage(routes_only, db, monkeypatch):
    url = routes_only(db, token="writer", read_token="reader")
    with pytest.raises(tuner.LogError, match="set TUNER_TOKEN"):
        tuner.best(DENSE, db=url)
    monkeypatch.setenv("TUNER_TOKEN", "reader")
    assert tuner.best(DENSE, db=url).source == "default"
    with pytest.raises(tuner.LogError, match="may only read"):
        tuner.tune(DENSE, db=url)


def test_transfer_and_invalidation_work_through_the_service(routes_only, db, target):
    url, near = routes_only(db), DENSE | {"m": 7}
    job = tuner.tune(DENSE, target, trials=3, db=url).best.job
    assert tuner.best(near, target, db=url).origin.workload == DENSE
    assert tuner.tune(near, target, trials=3, db=url).trials == 3
    undone = run_tuner("log", "invalidate", "--job", job, "--db", url)
    assert undone.stdout.startswith("invalidated "), undone.stderr
    assert tuner.best(DENSE, target, db=url).origin.workload == near
    again = run_tuner("log", "invalidate", "--job", job, "--db", url)
    assert (again.returncode, "no such trials" in again.stderr) == (2, True)
