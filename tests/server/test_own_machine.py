"""`tuner serve` with no options: SQLite, and this machine measures."""

import json
import os
import signal
import sqlite3
from contextlib import closing

import pytest

import tuner
from tests.server.api import DENSE, ENDLESS, Api, assert_counted_once
from tests.support import (
    assert_right,
    children_of,
    is_running,
    random_inputs,
    run_tuner,
    wait_until,
)
from tuner.measure.locks import exclusive_cores, lock_folder
from tuner.runtime.cpu.host import allowed_cores

EVERY_CORE = {"threads": None}
WORDS = ["dense", "m=8", "n=64", "k=48", "--threads", "1"]


def measuring_processes(server):
    return [pid for runner in children_of(server.process.pid) for pid in children_of(runner)]


@pytest.fixture
def api(server, running):
    return running(Api(server.url))


def test_job_streams_its_progress_and_its_schedule_builds(api, server):
    job = api.submit(DENSE, DENSE | {"m": 0}, trials=15)
    with api.stream("GET", f"/v1/jobs/{job}/events") as stream:
        events = [json.loads(line[5:]) for line in stream.iter_lines() if line.startswith("data:")]
    counts = [event["progress"]["trials"] for event in events]
    assert (counts == sorted(counts), counts[0] < 15, counts[-1], events[-1]["state"]) == (
        True,
        True,
        15,
        "done",
    )

    kernel = tuner.build(DENSE, tuner.Target(threads=1), db=server.url, strict=True)
    inputs = random_inputs(kernel.workload)
    assert_right(kernel.workload, inputs, kernel(**inputs))
    assert kernel.schedule.config == events[-1]["results"][0]["config"]


@pytest.mark.slow("runs long jobs")
def test_urgent_job_goes_first_and_equals_share(api):
    patient = api.submit(trials=5000)
    api.job_past(patient, 1)
    urgent = [api.submit(DENSE | {"m": m}, trials=5000, priority=1) for m in (3, 4)]
    assert "waiting for other jobs" in api.job_in(patient, "queued")["message"]
    for job in urgent:
        api.job_past(job, 3)
    stopped_at = len(api.trials(patient))
    for job in urgent:
        api.job_past(job, 6)
    assert len(api.trials(patient)) == stopped_at

    for job in urgent:
        assert api.post(f"/v1/jobs/{job}/cancel").json()["state"] == "cancelled"
    api.job_past(patient, stopped_at + 3)
    kept = len(api.trials(urgent[0]))
    api.job_past(patient, stopped_at + 8)
    assert len(api.trials(urgent[0])) == kept >= 6


@pytest.mark.slow("runs long jobs")
def test_job_continues_from_its_trials_after_the_server_is_killed(api, server):
    job = api.submit(DENSE | {"m": 2}, DENSE, trials=20)
    api.job_past(job, 23)
    before, (runner,) = api.trials(job), children_of(server.process.pid)
    os.kill(server.process.pid, signal.SIGKILL)
    wait_until(lambda: not is_running(runner), seconds=10)
    server.start()
    api.job_in(job, "done")
    assert api.trials(job)[: len(before)] == before
    assert_counted_once(api, job, 40)


@pytest.mark.slow("starts many processes")
def test_commands_submit_follow_list_and_cancel(server):
    def output(*arguments):
        result = run_tuner(*arguments, "--server", server.url)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert output("tune", *WORDS, "--trials", 3).split()[:3] == ["workload", "default", "tuned"]
    job = output("tune", *WORDS, "--time", "1h", "--detach").strip()
    assert json.loads(output("jobs", "cancel", job, "--json"))["state"] == "cancelled"
    assert [job["state"] for job in json.loads(output("jobs", "--json"))] == ["cancelled", "done"]
    watched = run_tuner("jobs", "--server", server.url, "watch", job)
    assert (watched.returncode, watched.stderr) == (1, f"error: job {job} cancelled\n")
    assert "dense m=8" in run_tuner("log", "list", "--db", server.url).stdout


@pytest.mark.slow("starts many processes")
def test_port_in_use_gets_one_line(server):
    result = run_tuner("serve", "--port", server.url.rpartition(":")[2])
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "Address already in use" in result.stderr


@pytest.mark.slow("waits out a time limit")
def test_time_limit_stops_a_job_in_its_reference(api):
    alone = api.job_in(api.submit(ENDLESS, time_limit=1), "failed")
    assert "ran out before any kernel was checked for group_conv2d" in alone["message"]
    mixed = api.job_in(api.submit(DENSE, ENDLESS, time_limit=2), "done")
    assert "ran out before any kernel was checked for group_conv2d" in mixed["message"]
    assert [result["trials"] > 0 for result in mixed["results"]] == [True, False]


@pytest.mark.slow("runs long jobs")
def test_job_in_its_reference_lets_others_measure_and_stops_when_cancelled(api, server):
    endless = api.submit(ENDLESS, **EVERY_CORE)
    (measuring,) = wait_until(lambda: measuring_processes(server))
    api.job_in(api.submit(trials=2, **EVERY_CORE), "done")
    assert is_running(measuring)
    api.post(f"/v1/jobs/{endless}/cancel")
    wait_until(lambda: not is_running(measuring), seconds=10)


@pytest.mark.slow("waits out a time limit")
def test_job_that_waits_for_the_cores_obeys_its_cancel_and_its_time_limit(api):
    with exclusive_cores(len(allowed_cores()), lock_folder()):
        cancelled, limited = api.submit(trials=1), api.submit(time_limit=1)
        api.job_when(cancelled, lambda job: job["results"][0]["state"] == "searching")
        api.post(f"/v1/jobs/{cancelled}/cancel")
        assert "ran out before any kernel" in api.job_in(limited, "failed")["message"]
    api.job_in(api.submit(DENSE | {"m": 3}, trials=1), "done")
    assert api.trials(cancelled) == []


@pytest.mark.slow("runs a service for seconds")
def test_job_that_is_short_of_time_says_so_and_checks_every_default(api):
    job = api.submit(*(DENSE | {"m": m} for m in range(1, 9)), time_limit=0.5)
    running = api.job_when(job, lambda found: "too short to search all 8" in found["message"])
    done = api.job_in(job, "done")
    assert done["message"] == running["message"]
    assert all(result["latency"] for result in done["results"])
    assert "only for its default" in done["results"][0]["note"]


@pytest.mark.slow("starts many processes")
def test_workloads_of_a_job_share_one_measuring_process(api, server):
    job, seen = api.submit(*(DENSE | {"m": m} for m in range(1, 5)), trials=1), set()

    def is_done(found):
        seen.update(measuring_processes(server))
        return found["state"] == "done"

    api.job_when(job, is_done)
    assert len(seen) == 1


@pytest.mark.slow("runs a service for seconds")
def test_job_whose_row_is_damaged_fails_alone(api, db):
    job = api.submit(trials=10**5)
    api.job_past(job, 1)
    with closing(sqlite3.connect(db, timeout=30)) as log, log:
        log.execute("UPDATE jobs SET workloads = '{oops'")
    assert "workloads in the log is damaged" in api.job_in(job, "failed")["message"]
    api.post(f"/v1/jobs/{job}/cancel")
    api.job_in(api.submit(DENSE | {"m": 3}, trials=1), "done")
    assert len(api.read("/v1/jobs")["jobs"]) == 2
