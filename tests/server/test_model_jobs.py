"""A model as a job: uploaded, or read by the command line."""

import json
import os
import shlex
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

import tuner
from tests.compiler.onnx_models import parsed, perceptron
from tests.cuda.gpus import GPUS
from tests.server.api import DENSE, Api
from tests.support import children_of, require, run_tuner, store_winner
from tuner.client import wire
from tuner.measure.handshake import describe

MODEL = perceptron().SerializeToString()


@pytest.fixture
def api(routes_only, db, running):
    return running(Api(routes_only(db)))


def succeed(*arguments, **options):
    result = run_tuner(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def as_asked(job):
    kept = {name: job[name] for name in ("name", "device", "threads", "cold_cache", "model")}
    return kept | {"results": [(r["workload"], r["uses"]) for r in job["results"]]}


def refusal(response):
    return response.status_code, response.json()["detail"]


@pytest.mark.slow("starts many processes")
def test_each_way_of_submitting_a_model_makes_the_same_job(api, tmp_path):
    require("curl")
    (path := tmp_path / "net.onnx").write_bytes(MODEL)
    form = [f"-Fmodel=@{path}", "-Fthreads=1", "-Fsizes=2,5", "-Ftime_limit=1m"]
    uploaded = json.loads(subprocess.check_output(["curl", "-s", *form, f"{api.base_url}/v1/jobs"]))
    flags = [path, "--threads", 1, "--sizes", "2,5", "--json"]
    (body := tmp_path / "body.json").write_text(succeed("workloads", *flags))
    posted = api.post("/v1/jobs", json=json.loads(body.read_text())).json()
    sent = json.loads(succeed("tune", *flags, "--server", api.base_url, "--detach"))
    pasted = api.post("/v1/jobs", files={"workloads": (None, body.read_text())}).json()
    assert as_asked(uploaded) == as_asked(posted) == as_asked(sent) == as_asked(pasted)

    assert (uploaded["name"], uploaded["cold_cache"]) == ("net.onnx", "weights")
    assert uploaded["time_limit"] == 60
    uses = {(r["workload"]["m"], r["workload"]["n"]): r["uses"] for r in uploaded["results"]}
    assert uses == {(2, 32): 2, (2, 8): 1, (5, 32): 2, (5, 8): 1}
    assert [time["shapes"] for time in uploaded["estimate"]["times"]] == [
        {"x": [2, 32]},
        {"x": [5, 32]},
    ]
    listed = tuner.workloads(path, tuner.Target(threads=1), sizes=[2, 5])
    with pytest.warns(tuner.TunerWarning, match="threads, cold_cache, model do not apply"):
        assert sorted(map(str, tuner.read_workloads(body))) == sorted(map(str, listed))
    assert api.get(f"/v1/jobs/{uploaded['id']}/lock").status_code == 409


@pytest.mark.slow("starts many processes")
def test_cuda_means_the_same_gpu_to_an_upload_and_to_a_command(api, db, tmp_path, monkeypatch):
    (path := tmp_path / "net.onnx").write_bytes(MODEL)
    retired, live = GPUS[:2]
    command = ["tune", path, "--target", "cuda", "--server", api.base_url, "--detach", "--json"]
    hidden = {"CUDA_VISIBLE_DEVICES": ""}

    def upload():
        return api.post("/v1/jobs", files={"model": ("net.onnx", MODEL)}, data={"target": "cuda"})

    with tuner.Log(db) as log:
        log.add_device(retired.device)
        log.add_device(live.device)
        several = f"several cuda devices; name one of {live.device.name}, {retired.device.name}"
        assert several in upload().json()["detail"]
        assert several in run_tuner(*command, env=hidden).stderr

        monkeypatch.setattr("tuner.db.runner_lease._SECONDS", 600)  # nothing renews it
        log.lease.renew("test", [describe("worker", live) | {"device_name": live.device.name}])
    sent = json.loads(succeed(*command, env=hidden))
    assert upload().json()["device"] == sent["device"] == live.device.name


@pytest.mark.slow("reads a model of a thousand layers")
def test_model_with_more_workloads_than_a_job_holds_is_split_with_its_uses(api, tmp_path):
    widths = [*range(1, wire.MAX_WORKLOADS + 2), 1, wire.MAX_WORKLOADS + 1]
    layers = "\n".join(f"y{i} = MatMul(x, w{i})" for i in range(len(widths)))
    outputs = ", ".join(f"float[2, {n}] y{i}" for i, n in enumerate(widths))
    weights = {f"w{i}": np.full((4, n), i, np.float32) for i, n in enumerate(widths)}
    model = parsed(f"g (float[2, 4] x) => ({outputs}) {{ {layers} }}", **weights)
    onnx.save(model, path := tmp_path / "wide.onnx")

    ids = succeed("tune", path, "--time", "1001s", "--server", api.base_url, "--detach").split()
    jobs = [api.read(f"/v1/jobs/{job}") for job in ids]
    assert [(job["name"], job["time_limit"]) for job in jobs] == [(path.name, 1000), (path.name, 1)]
    uses = [(r["workload"]["n"], r["uses"]) for job in jobs for r in job["results"]]
    assert uses == list(Counter(widths).items())


@pytest.mark.slow("tunes a model through the service")
def test_job_estimates_the_models_time_and_its_lock_file_builds_strictly(server, running, tmp_path):
    api, name = running(Api(server.url)), "-my net's $(name).onnx"
    (tmp_path / name).write_bytes(MODEL)
    job = api.upload(MODEL, name, trials=3, shape="x=4,32", weights="bfloat16").json()
    assert (job["estimate"]["tuned"], job["estimate"]["provisional"]) == (None, True)
    job = api.job_in(job["id"], "done")
    twice, once = job["results"]
    assert job["estimate"]["provisional"] is False
    for total, own in (("tuned", "latency"), ("untuned", "default_latency")):
        assert job["estimate"][total] == pytest.approx(2 * twice[own] + once[own])
    assert "estimate from the model's layers" in succeed(
        "jobs", "show", job["id"], "--server", server.url
    )

    lock = tmp_path / job["lock_name"]
    succeed("jobs", "lock", job["id"], "-o", lock, "--server", server.url)
    assert lock.read_text() == api.get(f"/v1/jobs/{job['id']}/lock").text
    _, *command = shlex.split(job["build_command"])
    report = json.loads(succeed(*command, "--json", cwd=tmp_path))
    configs = [entry["schedule"]["config"] for entry in report if entry["op"] == "dense"]
    assert configs == [twice["config"], twice["config"], once["config"]]
    assert {entry["schedule"]["threads"] for entry in report if entry["schedule"]} == {1}


def test_lock_file_pins_the_jobs_own_winners_until_they_are_invalidated(api, db, target):
    calls = [{"shapes": {}, "uses": [1, 1]}]
    model, workload = {"file": "p.onnx", "calls": calls}, tuner.Workload.from_dict(DENSE)
    job = api.submit(DENSE, DENSE | {"k": 500}, name="net v1.5", model=model)
    with tuner.Log(db) as log:
        own = store_winner(log, workload, target, {"rows": 1}, job=job)
        found = tuner.Result(workload, target, state="done", best=own).to_dict()
        log.jobs.save_results(job, [found, log.jobs.get(job).results[1]])
        later = store_winner(log, workload, target, {"rows": 2})
    command = api.post(f"/v1/jobs/{job}/cancel").json()["build_command"]
    assert command == "tuner build p.onnx --lock 'net v1.5.lock'"  # not strict: one is untuned

    def pinned():
        entries = api.read(f"/v1/jobs/{job}/lock")["schedules"]
        return [
            (entry["trial"], entry["config"]) for entry in entries if entry["source"] == "exact"
        ]

    assert pinned() == [(own.id, own.config)]
    api.post("/v1/trials/invalidate", json={"job": job})
    assert pinned() == [(later.id, later.config)]


def outside(tensor, path):
    onnx.external_data_helper.set_external_data(tensor, str(path))
    tensor.ClearField("raw_data")


def test_upload_never_reads_the_servers_files(api, tmp_path):
    (secret := tmp_path / "secret").write_bytes(bytes(32 * 32 * 4))
    model = perceptron()
    outside(model.graph.initializer[0], secret)
    # In a list of tensors, on a node that only ONNX Runtime would read.
    hidden = parsed("g (float[4] x) => (float[4] y) { y = com.microsoft.Unknown(x) }")
    attribute = onnx.helper.make_attribute("tensors", [model.graph.initializer[0]])
    hidden.graph.node[0].attribute.append(attribute)
    for each, fields in ((model, {}), (hidden, {"fallback": "onnxruntime"})):
        status, detail = refusal(api.upload(each.SerializeToString(), **fields))
        assert (status, "the weights 'a' are in another file" in detail) == (422, True)
    named = api.post("/v1/jobs", files={"model": (None, str(secret))})
    assert refusal(named) == (422, "model: must be a file, as in `curl -F model=@net.onnx`")


def bomb():
    """A small file with a sparse tensor that takes 8 GB once it is read."""
    model = perceptron()
    sparse = onnx.helper.make_sparse_tensor(
        onnx.numpy_helper.from_array(np.float32([1]), "huge"),
        onnx.numpy_helper.from_array(np.int64([0])),
        [2**31],
    )
    model.graph.sparse_initializer.append(sparse)
    return model.SerializeToString()


@pytest.mark.slow("starts many processes")
def test_bad_model_is_refused_with_its_cause_and_is_not_kept(api):
    def open_files():
        links = filter(Path.is_symlink, Path("/proc/self/fd").iterdir())
        return {link.name for link in links if str(link.resolve()).endswith("(deleted)")}

    lacking = parsed("g (float[2, 2] x) => (float y) { y = Det(x) }")
    plain = parsed("g (float[4] x) => (float[4] y) { y = Identity(x) }")
    before, children = open_files(), children_of(os.getpid())
    for content, fields, cause in [
        (MODEL[:-100], {}, "model: net.onnx is not an ONNX model, or is cut short"),
        (lacking.SerializeToString(), {}, "Det"),
        (plain.SerializeToString(), {}, "model: net.onnx has nothing that can be tuned"),
        (bomb(), {}, "model: reading it needs over 1024 MiB of memory"),
        (MODEL, {"shape": "z=1,32"}, "the model has no input 'z'"),
    ]:
        status, detail = refusal(api.upload(content, **fields))
        assert (status, cause in detail) == (422, True), detail
    assert api.read("/v1/jobs")["jobs"] == []
    assert api.upload(MODEL).status_code == 202
    assert (open_files(), children_of(os.getpid())) == (before, children)


def test_model_over_the_size_or_the_time_is_refused(routes_only, db):
    with Api(routes_only(db, model_bytes=1 << 20, model_seconds=0.01)) as api:
        advice = "model: is over 1 MiB; use `tuner tune MODEL --server URL`"
        assert refusal(api.upload(bytes(1 << 20 | 1))) == (413, advice)
        assert refusal(api.upload(bytes(3 << 20))) == (413, advice)
        head = b'--b\r\nContent-Disposition: form-data; name="model"; filename="m"\r\n\r\n'
        headers = {"Content-Type": "multipart/form-data; boundary=b"}
        chunks = iter([head, *[bytes(1 << 20)] * 3])
        assert refusal(api.post("/v1/jobs", content=chunks, headers=headers)) == (413, advice)
        assert refusal(api.upload(MODEL)) == (422, "model: reading it takes over 0.01 s")
        for damaged in (b"no form", head):
            assert api.post("/v1/jobs", content=damaged, headers=headers).is_client_error


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"time_limit": "soon"}, "time_limit: it must be a time"),
        ({"trails": 5}, "trails: Extra inputs"),
        ({"trials": [1, 2]}, "trials: is given twice"),
        ({"target": "abacus"}, "target: the service has no device 'abacus'"),
        ({"shape": "1,32"}, "shape: --shape must be as in x=1,3,224,224"),
        ({"cold_cache": "very"}, "cold_cache"),
        ({"workloads": json.dumps(DENSE)}, "give either a model or workloads"),
    ],
)
def test_wrong_field_is_refused_before_the_model_is_read(api, fields, cause):
    status, detail = refusal(api.upload(b"no model", **fields))
    assert (status, cause in detail) == (422, True), detail


def test_form_takes_a_workload_file_however_it_was_saved(api):
    table = "Name;Op;M;N;K\r\ncafé;dense;8;64;48\r\nagain;Dense;8;64;48\r\n".encode("utf-16")
    job = api.upload(table, "layers.csv", "workloads", cold_cache="true").json()
    assert (job["name"], job["cold_cache"], job["model"]) == ("layers.csv", True, None)
    assert [(r["workload"]["name"], r["uses"]) for r in job["results"]] == [("café", 2)]
    named = "name,op,m,n,k\n" + "".join(f"layer{n},dense,8,64,48\n" for n in range(1200))
    assert api.upload(named, "a.csv", "workloads").json()["results"][0]["uses"] == 1200
    wrong = api.upload(b"op,m,n,k\ndense,8,0,4", "layers.csv", "workloads")
    assert refusal(wrong) == (422, "workloads: layers.csv, row 2: n: must be at least 1, not 0")
    assert refusal(api.upload(table, "a.csv", "workloads", sizes="1"))[1] == "sizes: is for a model"


def test_form_needs_the_writers_token_and_its_own_origin(routes_only, db):
    url = routes_only(db, token="writer", read_token="reader")
    for token, origin, status in [(None, url, 401), ("reader", url, 403), ("writer", "null", 403)]:
        with Api(url, token) as api:
            assert api.upload(MODEL, headers={"Origin": origin}).status_code == status


def test_uses_must_fit_the_workloads(api):
    call = {"shapes": {}, "uses": [1, 1]}
    for fields, cause in [
        ({"uses": [1, 2]}, "uses: has 2 counts for 1 workloads"),
        ({"model": {"calls": [call]}}, "model.calls[0].uses: has 2 counts for 1 workloads"),
        ({"model": {"calls": [call]}, "workloads": [DENSE] * 2}, "listed once each"),
    ]:
        assert cause in refusal(api.post("/v1/jobs", json={"workloads": [DENSE]} | fields))[1]
