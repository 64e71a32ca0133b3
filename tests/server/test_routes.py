"""The routes, on both databases."""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import tuner
from tests.cuda.gpus import GPUS
from tests.server.api import DENSE, Api
from tests.support import make_trial, run_python, store_winner
from tuner.core.trial import Status
from tuner.db.engine import SqlEngine
from tuner.server import submission

WORKLOAD = tuner.Workload.from_dict(DENSE)
JOB = {"workloads": [DENSE]}


def add(api, *trials, **fields):
    return api.post("/v1/trials", json={"trials": [trial.to_dict() for trial in trials]} | fields)


def test_lookup_answers_in_order_with_reasons(api, database, target):
    with tuner.Log(database) as log:
        store_winner(log, WORKLOAD, target, {"rows": 2})
    trial = make_trial(WORKLOAD, target, 5e-4, {"rows": 3})
    assert add(api, trial).json() == add(api, trial).json() == {"accepted": 1}
    request = {"workloads": [DENSE | {"m": 9}, DENSE | {"name": "mine"}], "threads": 1}
    missed, found = api.post("/v1/schedules/lookup", json=request).json()["schedules"]
    assert (missed["source"], missed["latency"]) == ("transferred", None)
    assert (missed["origin"]["workload"], missed["record"]) == (DENSE, None)
    assert (found["source"], found["config"], found["latency"]) == ("exact", trial.config, 5e-4)
    assert found["workload"]["name"] == "mine"
    stored = [item["id"] for item in api.read("/v1/trials")["trials"] if item["phase"] != "final"]
    assert (stored, len(api.read("/v1/schedules")["schedules"])) == ([trial.id], 1)
    assert 'tuner_lookups_total{source="exact"}' in api.get("/metrics").text


def test_idempotency_key_makes_one_job(api):
    first, again, other = (
        api.post("/v1/jobs", json=JOB | {"trials": trials}, headers={"Idempotency-Key": "build-7"})
        for trials in (5, 5, 6)
    )
    assert [response.status_code for response in (first, again, other)] == [202, 202, 409]
    assert (
        [job["id"] for job in api.read("/v1/jobs")["jobs"]]
        == [first.json()["id"]]
        == [again.json()["id"]]
    )


def test_lists_are_paged(api, target):
    submitted = [api.submit() for _ in range(3)]
    add(api, *(make_trial(WORKLOAD, target, 1.0, job=submitted[0], id=f"t{n}") for n in range(3)))
    for path, items, expected in [
        ("/v1/jobs", "jobs", submitted[::-1]),
        (f"/v1/jobs/{submitted[0]}/trials", "trials", ["t0", "t1", "t2"]),
    ]:
        first = api.read(path, limit=2)
        second = api.read(path, limit=2, cursor=first["next"])
        assert [item["id"] for item in first[items] + second[items]] == expected
        assert second["next"] is None


def test_miss_is_counted_until_it_is_tuned(api, target):
    for _ in range(2):
        api.post("/v1/misses", json=JOB | {"threads": 1}).raise_for_status()
    assert [(miss["workload"], miss["asked"]) for miss in api.read("/v1/misses")["misses"]] == [
        (DENSE, 2)
    ]
    add(api, make_trial(WORKLOAD, target, 1.0))
    assert api.read("/v1/misses")["misses"] == []


def test_kind_means_the_only_device_of_that_kind(api):
    add(api, device=GPUS[0].device.to_dict())
    assert api.post("/v1/jobs", json=JOB | {"target": "cuda"}).json()["device"] == "t4-sm75-40c"
    add(api, device=GPUS[1].device.to_dict())
    refusal = api.post("/v1/jobs", json=JOB | {"target": "cuda"}).json()
    assert refusal["detail"].endswith("name one of a100-sm80-108c, t4-sm75-40c")


def test_bad_request_names_its_field_and_cause(api, target):
    trial = make_trial(WORKLOAD, target, 1.0).to_dict()
    for path, body, field, cause in [
        ("jobs", {"workloads": [DENSE, DENSE | {"k": 0}]}, "workloads[1].k", "at least 1"),
        ("jobs", {"workloads": [DENSE | {"\ud800": 1}]}, "workloads[0].\ud800", "no such field"),
        ("jobs", {"workloads": [DENSE | {"name": "\ud800"}]}, "workloads[0].name", "must be text"),
        (
            "misses",
            {"workloads": [DENSE | {"name": "x" * 201}]},
            "workloads[0].name",
            "at most 200",
        ),
        ("jobs", {"workloads": []}, "workloads", "at least 1"),
        ("jobs", {"workloads": [DENSE] * 1001}, "workloads", "at most 1000"),
        (
            "jobs",
            {"workloads": [DENSE | {"m": "?", "sizes": [*range(1, 2000)]}]},
            "workloads",
            "over 1000",
        ),
        ("jobs", {"workloads": [DENSE | {"m": 10**9}]}, "workloads[0]", "tensors are over"),
        ("jobs", {"worklods": [DENSE]}, "worklods", "not permitted"),
        ("jobs", JOB | {"trials": 10**9}, "trials", "100000"),
        ("jobs", JOB | {"time_limit": float("nan")}, "time_limit", "finite"),
        ("jobs", JOB | {"target": "tpu"}, "target", "has no device 'tpu'"),
        ("jobs", JOB | {"threads": 1024}, "threads", "has only"),
        ("jobs", JOB | {"strategy": "gird"}, "strategy", "did you mean 'grid'"),
        ("trials", {"trials": [trial | {"samples": [-1]}]}, "trials[0].samples[0]", "greater"),
        ("trials", {"trials": [trial | {"samples": []}]}, "trials[0]", "needs samples"),
        ("trials", {"trials": [trial | {"device": "other"}]}, "trials[0].device", "no device"),
        ("trials", {"trials": [trial], "default": "another"}, "default", "one of the trials"),
    ]:
        response = api.post(
            f"/v1/{path}", content=json.dumps(body), headers={"Content-Type": "application/json"}
        )
        assert (response.status_code, response.json()["field"]) == (422, field)
        assert cause in response.json()["detail"]
    assert api.read("/v1/jobs")["jobs"] == api.read("/v1/trials")["trials"] == []


def test_unreadable_and_oversized_bodies_and_a_full_queue_are_refused(api, monkeypatch):
    def status(content, kind="application/json"):
        return api.post("/v1/jobs", content=content, headers={"Content-Type": kind}).status_code

    assert [status(b"{"), status(b"[" * 100_000), status(b"\xff\xfe\xfd")] == [400] * 3
    assert status(b" " * 2**21) == status(iter([b" " * 2**19] * 3)) == 413
    assert status(json.dumps(JOB), "text/plain") == 415
    assert api.get("/v1/jobs/nothing").status_code == 404
    monkeypatch.setattr(submission, "MAX_QUEUED_JOBS", 1)
    assert [status(json.dumps(JOB)) for _ in range(2)] == [202, 429]


def test_any_text_is_stored_as_text(api, target):
    name = "'); DROP TABLE jobs; -- <b>"
    assert (
        api.read(f"/v1/jobs/{api.submit(DENSE | {'name': name})}")["results"][0]["workload"]["name"]
        == name
    )
    add(api, make_trial(WORKLOAD, target, None, message=name + "\0")).raise_for_status()
    assert api.read("/v1/trials")["trials"][0]["message"] == name + "\\0"


def test_tokens_decide_who_reads_and_who_writes(routes_only, db):
    url = routes_only(db, token="writer", read_token="reader")
    requests = [("GET", "/healthz"), ("GET", "/v1/jobs"), ("GET", "/metrics")]
    requests += [("POST", f"/v1/{path}") for path in ("schedules/lookup", "misses", "jobs")]
    for token, statuses in [
        (None, [200, 401, 401, 401, 401, 401]),
        ("guess", [200, 401, 401, 401, 401, 401]),
        ("reader", [200, 200, 200, 200, 200, 403]),
        ("writer", [200, 200, 200, 200, 200, 202]),
    ]:
        with Api(url, token) as api:
            assert [
                api.request(method, path, json=JOB).status_code for method, path in requests
            ] == statuses


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
        {"Host": "rebound.example"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_another_origin_can_do_nothing(routes_only, db, headers):
    with Api(routes_only(db)) as api:
        job = api.submit()
        assert api.post(f"/v1/jobs/{job}/cancel", headers=headers).status_code == 403
        assert api.get("/v1/jobs", headers=headers).status_code == 403
        assert api.read(f"/v1/jobs/{job}")["state"] == "queued"


@pytest.mark.slow("fuzzes every route")
def test_schemathesis_finds_no_server_error(api, tmp_path):
    options = [
        "--checks",
        "not_a_server_error,response_schema_conformance",
        "--seed",
        1,
        "--max-examples",
        25,
    ]
    options += ["--phases", "examples,coverage,fuzzing", "--exclude-path-regex", "/events$"]
    command = ["-m", "schemathesis.cli", "run", f"{api.base_url}/openapi.json", *options]
    result = run_python(*command, cwd=tmp_path)
    assert result.returncode == 0, result.stdout[-6000:]
    assert api.read("/v1/jobs")["jobs"], "no request got past validation"


FALSE_CLAIMS = [
    ({"knobs": {"rows": 999}}, "config"),
    ({"knobs": {"unknown_knob": 1}}, "config"),
    ({"samples": (1e-15,)}, "samples"),
    ({"samples": (1e-8,)}, "samples"),
    ({"samples": (1e6,)}, "samples"),
    ({"samples": (1e-15, 1e-3, 1e-3)}, "samples"),
]
FOREIGN_CLAIMS = [{"template_version": 999}, {"template_version": 0}, {"knobs": {"template": "x"}}]


def posted_after_tuning(api, target, claim, is_final):
    """The answer to a faster trial that makes this claim, which must leave the schedule alone."""
    add(api, tuned := make_trial(WORKLOAD, target, 1e-3), default=tuned.id)
    trial = make_trial(WORKLOAD, target, 1e-4, **claim)
    answer = add(api, trial, default=trial.id if is_final else None)
    (schedule,) = api.post("/v1/schedules/lookup", json=JOB | {"threads": 1}).json()["schedules"]
    assert (schedule["source"], schedule["trial"]) == ("exact", tuned.id)
    return answer


@pytest.mark.parametrize("is_final", [False, True])
def test_trial_that_cannot_be_true_is_refused(api, target, is_final):
    for claim, field in FALSE_CLAIMS:
        answer = posted_after_tuning(api, target, claim, is_final)
        assert (answer.status_code, answer.json()["field"]) == (422, f"trials[0].{field}")


@pytest.mark.parametrize("is_final", [False, True])
def test_trial_of_other_code_is_kept_but_displaces_nothing(api, target, is_final):
    crash = {"template_version": 999, "status": Status.CRASH}
    for claim in [*FOREIGN_CLAIMS, crash]:
        (warning,) = posted_after_tuning(api, target, claim, is_final).json()["warnings"]
        assert "cannot replace its schedule" in warning
        assert api.read("/v1/trials", newest=True)["trials"][0]["invalidated"]


def test_final_round_whose_winner_does_not_count_settles_nothing(api, target):
    add(api, tuned := make_trial(WORKLOAD, target, 1e-3, {"rows": 3}), default=tuned.id)
    default = make_trial(WORKLOAD, target, 5e-3)
    winner = make_trial(WORKLOAD, target, 1e-4, template_version=999)
    assert add(api, default, winner, default=default.id).json()["warnings"]
    assert [record["trial"] for record in api.read("/v1/schedules")["schedules"]] == [tuned.id]


def test_trial_of_other_code_serves_a_workload_that_has_no_schedule(api, target):
    add(api, trial := make_trial(WORKLOAD, target, 1e-3, template_version=0))
    assert [record["trial"] for record in api.read("/v1/schedules")["schedules"]] == [trial.id]


def test_clients_at_once_never_overfill_the_queue(api, monkeypatch):
    monkeypatch.setattr(submission, "MAX_QUEUED_JOBS", 5)
    with ThreadPoolExecutor(50) as clients:
        answers = list(clients.map(lambda _: api.post("/v1/jobs", json=JOB), range(50)))
    assert Counter(answer.status_code for answer in answers) == {202: 5, 429: 45}
    assert len(api.read("/v1/jobs")["jobs"]) == 5


@pytest.mark.slow("runs a service for seconds")
def test_idle_event_readers_share_one_query_and_all_hear_of_a_change(api, running, monkeypatch):
    queued, reads, read = [api.submit() for _ in range(3)], [], SqlEngine.read
    streams = [running(api.stream("GET", f"/v1/jobs/{job}/events")) for job in queued * 20]
    readers = [filter(None, stream.iter_lines()) for stream in streams]
    assert all('"queued"' in next(reader) for reader in readers)

    monkeypatch.setattr(SqlEngine, "read", lambda *query: reads.append(query) or read(*query))
    began = time.monotonic()
    time.sleep(1)
    assert len(reads) <= 4 * (time.monotonic() - began) + 4
    for job in queued:
        api.post(f"/v1/jobs/{job}/cancel")
    assert all(['"cancelled"' in line for line in reader] == [True] for reader in readers)
