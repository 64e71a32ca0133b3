"""Real PostgreSQL and RabbitMQ, the server, and workers."""

import json
import shutil
import signal
import time
from datetime import UTC, datetime

import numpy as np
import pytest

import tuner
from scripts.cluster.rabbitmq import self_signed
from scripts.cluster.service import Server, Worker
from tests.cuda.gpus import GPUS
from tests.server.api import DENSE, ENDLESS, Api, assert_counted_once
from tests.support import ROOT, assert_right, random_inputs, run_python, run_tuner, wait_until
from tuner.measure import rpc
from tuner.measure.locks import exclusive_cores, lock_folder
from tuner.runtime.cpu.host import allowed_cores

pytestmark = pytest.mark.slow("starts a broker and workers")

CPU = tuner.devices()[0].name


@pytest.fixture
def server(running, tmp_path, broker, postgres):
    return running(Server(tmp_path, broker | {"TUNER_DB": postgres.new_database()}))


@pytest.fixture
def api(running, server):
    return running(Api(server.url))


def pid_of(name):
    return int(name.rpartition(":")[2])


def test_two_workers_one_over_tls_tune_a_kernel_that_builds(api, server, start_worker, rabbitmq):
    plain = start_worker("--cpus", min(allowed_cores().values()))
    secure = start_worker("--broker-ca", rabbitmq.certificate, TUNER_BROKER=rabbitmq.tls_url)
    cores = {pid_of(worker["name"]): worker["cores"] for worker in api.workers(2)}
    assert cores[plain.process.pid] == 1

    job = api.submit(trials=30)
    api.job_in(job, "done")
    assert_counted_once(api, job, 30)
    assert {pid_of(trial["worker"]) for trial in api.trials(job)} == cores.keys()
    assert len({trial["worker"] for trial in api.trials(job, final=True)}) == 1
    kernel = tuner.build(DENSE, tuner.Target(threads=1), db=server.url, strict=True)
    inputs = random_inputs(kernel.workload)
    assert_right(kernel.workload, inputs, kernel(**inputs))

    password = rabbitmq.url.split(":")[2].split("@")[0]
    assert all(password not in program.output.read_text() for program in (server, plain, secure))


def test_worker_refuses_a_broker_it_cannot_trust_or_enter(rabbitmq, tmp_path):
    for url, flags, message in [
        (rabbitmq.tls_url, [], "cannot verify the broker's certificate"),
        (rabbitmq.tls_url, ["--broker-ca", self_signed(tmp_path / "other")], "cannot verify"),
        (
            rabbitmq.tls_url.replace("localhost", "127.0.0.1"),
            ["--broker-ca", rabbitmq.certificate],
            "mismatch",
        ),
        (rabbitmq.url.replace("tuner:", "tuner:x"), [], "refused the user, password"),
    ]:
        result = run_tuner("worker", "--broker", url, *flags)
        assert (result.returncode, result.stderr.count("\n")) == (2, 1)
        assert message in result.stderr


def test_cuda_worker_serves_a_client_with_no_gpu(api, server, start_worker, double):
    start_worker("--target", "cuda:1", **double)
    name = api.workers(1)[0]["device_name"]
    result = api.job_in(api.submit(target="cuda", trials=3), "done")["results"][0]
    assert (result["trials"], result["failures"]) == (3, {})
    schedule = tuner.best(DENSE, name, db=server.url, strict=True)
    assert (schedule.config, schedule.target.device.isa) == (result["config"], "sm_86")


def test_job_survives_the_death_of_a_worker_the_broker_the_database_and_the_server(
    api, server, start_worker, rabbitmq, postgres
):
    workers = [start_worker(), start_worker()]
    api.workers(2)
    job, stored = api.submit(trials=150), {}
    for victim in (workers[0], rabbitmq, postgres, server):
        api.job_past(job, len(stored) + 8)
        stored |= {trial["id"]: trial for trial in api.trials(job)}
        assert len(stored) < 150, "the job ended before every part was killed"
        victim.kill()
        time.sleep(1)
        victim.start()
    api.job_in(job, "done")
    assert_counted_once(api, job, 150)
    assert all(trial in api.trials(job) for trial in stored.values())


def test_killed_workers_candidate_is_measured_elsewhere_and_a_stopped_one_finishes(
    api, start_worker
):
    def holder():
        return wait_until(
            lambda: [w["name"] for w in api.read("/v1/workers")["workers"] if w["busy"]]
        )

    workers = {worker.process.pid: worker for worker in (start_worker(), start_worker())}
    api.workers(2)
    # Holding the cores keeps the job's one candidate in a worker's hands.
    with exclusive_cores(len(allowed_cores()), lock_folder()):
        job = api.submit(trials=1)
        workers.pop(pid_of(holder()[0])).kill()
        killed = datetime.now(UTC)
    (trial,) = wait_until(lambda: api.trials(job))
    (survivor,) = workers.values()
    assert (trial["status"], pid_of(trial["worker"])) == ("ok", survivor.process.pid)
    assert (datetime.fromisoformat(trial["created"]) - killed).total_seconds() < 5

    api.job_in(job, "done")
    wait_until(lambda: not api.workers(1)[0]["busy"])
    with exclusive_cores(len(allowed_cores()), lock_folder()):
        job = api.submit(DENSE | {"m": 2}, trials=1)
        holder()
        survivor.process.send_signal(signal.SIGTERM)
        time.sleep(1)
    assert survivor.process.wait(30) == 0
    assert [trial["status"] for trial in wait_until(lambda: api.trials(job))] == ["ok"]


DEADLY = """
import os, tuner.measure.local as local
measure = local.LocalMeasurer.measure
def deadly(self, catalog, config, cutoff):
    return measure(self, catalog, config, cutoff) if config == catalog.default else os._exit(9)
local.LocalMeasurer.measure = deadly
"""


def test_candidate_that_keeps_killing_workers_is_given_up(api, start_worker):
    workers = [start_worker(before=DEADLY) for _ in range(4)]
    api.workers(4)
    job = api.submit(trials=2)
    assert api.job_in(job, "done")["progress"]["failures"] == {"crash": 1}
    assert "given up: 3 workers died while measuring it" in [t["message"] for t in api.trials(job)]
    assert [worker.process.poll() for worker in workers].count(9) == 3


def test_job_says_what_it_waits_for_and_an_outdated_worker_never_measures(api, start_worker):
    api.post("/v1/trials", json={"device": GPUS[0].device.to_dict(), "trials": []})
    job = api.job_when(api.submit(target="cuda"), lambda job: job["message"])
    assert (job["state"], job["message"]) == ("queued", "waiting for a worker with t4-sm75-40c")

    outdated = start_worker(
        before="from tuner.templates.cpu.dense import CpuDense; CpuDense.version = 0"
    )
    api.workers(1)
    job = api.submit(trials=8)
    assert (
        "has version 0 of cpu_dense, not"
        in api.job_when(job, lambda job: job["message"])["message"]
    )
    current = start_worker()
    api.job_in(job, "done")
    assert {pid_of(trial["worker"]) for trial in api.trials(job)} == {current.process.pid}
    assert "this worker has version 0 of cpu_dense" in outdated.output.read_text()


def test_sick_worker_does_not_fail_a_job_with_a_time_limit(api, start_worker):
    sick, _ = start_worker(TUNER_LOCK_DIR="/dev/null/locks"), start_worker()
    api.workers(2)
    job = api.submit(time_limit=4)
    assert_counted_once(api, job, api.job_in(job, "done")["progress"]["trials"])
    assert "cannot use the lock" in sick.output.read_text()
    assert api.read("/v1/schedules")["schedules"][0]["settled"]


def test_malformed_messages_are_dropped_and_logged(api, server, start_worker, rabbitmq):
    worker = start_worker()
    api.workers(1)
    job, app = api.submit(trials=6), rpc.celery_app(rabbitmq.url)
    (trial, *_) = wait_until(lambda: api.trials(job))
    reply = {"task": "t", "job": job, "worker": "w"}
    bodies = [
        "{",
        "[]",
        reply,
        reply | {"trials": [trial | {"samples": [-1]}]},
        reply | {"trials": [trial | {"id": "x"}]},
        reply | {"trials": [trial | {"samples": [1e-15]}]},
        reply | {"trials": [trial | {"template_version": 999}]},
        reply | {"trials": [trial | {"workload": {}, "phase": "final"}]},
    ]
    with app.connection_for_write() as connection:
        for body in bodies:
            text = body if isinstance(body, str) else json.dumps(body)
            connection.Producer().publish(
                text, rpc.RESULTS.name, content_type="application/x-python-serialize"
            )
    app.send_task(rpc.TASK, [{"nonsense": 1}], queue=rpc.device_queue(CPU))

    api.job_in(job, "done")
    assert_counted_once(api, job, 6)
    wait_until(
        lambda: server.output.read_text().count("dropped a malformed result") == len(bodies), 10
    )
    wait_until(lambda: "dropped a malformed task" in worker.output.read_text(), 10)


def test_plugin_op_with_two_outputs_is_tuned_by_a_worker_and_used_in_a_graph(
    running, tmp_path, broker, start_worker
):
    plugin = ROOT / "examples" / "plugin.py"
    server = running(Server(tmp_path, broker, flags=["--plugin", plugin]))
    api, gated = running(Api(server.url)), {"op": "gated_pair", "rows": 5, "width": 20}
    start_worker()
    api.workers(1)
    job = api.submit(gated, trials=4)
    api.job_when(job, lambda found: "lacks the template cpu_gated_pair" in found["message"])
    worker = start_worker("--plugin", plugin)
    api.job_in(job, "done")
    assert {pid_of(trial["worker"]) for trial in api.trials(job)} == {worker.process.pid}

    tuner.load_plugin(plugin)
    graph = tuner.Graph()
    x = graph.input("x", [5, 20])
    graph.output(*graph.apply("gated_pair", x, graph.apply("relu", x)))
    model = tuner.compile(graph, tuner.Target(threads=1), db=server.url, strict=True)
    passed, held = model(np.full((5, 20), -3, np.float32))
    assert (model.report[1].source, passed.mean(), held.mean()) == ("exact", -1.5, -1.5)


def test_formula_and_einsum_are_tuned_by_a_worker(running, tmp_path, broker, start_worker):
    plugin = ROOT / "examples" / "formula.py"
    server = running(Server(tmp_path, broker, flags=["--plugin", plugin]))
    api, worker = running(Api(server.url)), start_worker("--plugin", plugin)
    api.workers(1)
    product = {"op": "einsum", "equation": "ik,jk->ij", "shapes": [[9, 40], [20, 40]]}
    job = api.submit({"op": "rms_norm", "x": [30, 70], "weight": [70]}, product, trials=4)
    assert api.job_in(job, "done")["progress"]["failures"] == {}
    assert {pid_of(trial["worker"]) for trial in api.trials(job)} == {worker.process.pid}
    assert tuner.best(product, tuner.Target(threads=1), db=server.url).source == "exact"


def test_a_plugins_own_kernel_is_tuned_by_the_worker_whose_source_is_the_same(
    running, tmp_path, broker, start_worker
):
    plugin = ROOT / "examples" / "kernels" / "plugin.py"
    shutil.copytree(plugin.parent, edited := tmp_path / "edited")
    (edited / "matmul.c").write_text((edited / "matmul.c").read_text() + "int edited;")
    server = running(Server(tmp_path, broker, flags=["--plugin", plugin]))
    api, other = running(Api(server.url)), start_worker("--plugin", edited / "plugin.py")
    api.workers(1)
    job = api.submit({"op": "square_product", "n": 24}, trials=4)
    wait_until(lambda: "the copies differ" in other.output.read_text())
    worker = start_worker("--plugin", plugin)
    assert api.job_in(job, "done")["progress"]["failures"] == {}
    assert {pid_of(trial["worker"]) for trial in api.trials(job)} == {worker.process.pid}

    script = f"""from plugin import *
where = {{"db": {server.url!r}, "target": tuner.Target(threads=1)}}
print(square_product.best(*samples(24), **where).source)"""
    assert run_python("-B", "-c", script, cwd=plugin.parent).stdout == "exact\n"
    assert run_python("-B", "-c", script, cwd=edited).stdout == "transferred\n"
    words = ["square_product", "n=24", "--plugin", edited / "plugin.py", "--server", server.url]
    assert "the copies differ" in run_tuner("tune", *words).stderr


def test_low_precision_layers_are_tuned_by_a_worker(api, server, start_worker):
    start_worker()
    api.workers(1)
    layer = {"op": "dense", "m": 9, "n": 40, "k": 64}
    layers = [layer | {"weight_dtype": "int4"}, layer | {"dtype": "uint8", "weight_dtype": "int8"}]
    assert api.job_in(api.submit(*layers, trials=3), "done")["progress"]["failures"] == {}
    assert {tuner.best(w, tuner.Target(threads=1), db=server.url).source for w in layers} == {
        "exact"
    }


def test_job_shares_its_time_among_workloads_and_settles_each(api, start_worker):
    start_worker()
    api.workers(1)
    job = api.submit(DENSE, DENSE | {"m": 64, "n": 512}, DENSE, time_limit=8)
    results = api.job_in(job, "done")["results"]
    assert [(result["state"], result["uses"]) for result in results] == [("done", 2), ("done", 1)]
    assert [record["settled"] for record in api.read("/v1/schedules")["schedules"]] == [True, True]
    assert_counted_once(api, job, sum(result["trials"] for result in results))


def test_worker_gives_up_a_reference_when_its_job_is_cancelled_or_out_of_time(api, start_worker):
    worker = start_worker()
    api.workers(1)
    cancelled = api.submit(ENDLESS)
    wait_until(lambda: api.workers(1)[0]["busy"])
    api.post(f"/v1/jobs/{cancelled}/cancel")
    api.job_in(api.submit(trials=2), "done")
    assert "ran out" in api.job_in(api.submit(ENDLESS, time_limit=1), "failed")["message"]
    api.job_in(api.submit(DENSE | {"m": 3}, trials=2), "done")
    assert worker.output.read_text().count("no longer wants") == 2


def test_fleet_works_where_queues_are_quorum_by_default(running, tmp_path, rabbitmq):
    broker = {"TUNER_BROKER": rabbitmq.add_virtual_host("quorum", default_queue_type="quorum")}
    api = running(Api(running(Server(tmp_path, broker)).url))
    worker = running(Worker(tmp_path, broker))
    wait_until(lambda: worker.process.poll() is not None or api.read("/v1/workers")["workers"])
    api.job_in(api.submit(trials=3), "done")
    assert worker.process.poll() is None


def test_worker_that_the_broker_turns_away_exits_with_a_failure(rabbitmq):
    url = rabbitmq.add_virtual_host("closed", default_queue_type="classic")
    with rpc.celery_app(url).connection_for_write() as connection:
        connection.default_channel.queue_declare(rpc.device_queue(CPU).name, exclusive=True)
        result = run_tuner("worker", env={"TUNER_BROKER": url})
    assert (result.returncode, "RESOURCE_LOCKED" in result.stderr) == (1, True)


def test_server_tells_a_mended_plugins_trials_from_its_old_ones(running, tmp_path, broker):
    def trials_with(broken):
        settings = broker | {"PYTHONPATH": str(ROOT), "BROKEN": broken}
        flags = ["--plugin", "tests.plugins.mendable"]
        with Server(tmp_path, settings, flags=flags) as server, Worker(tmp_path, settings, *flags):
            api = running(Api(server.url))
            api.workers(1)
            job = api.job_in(api.submit({"op": "triple"}, strategy="grid"), "done")
            return job["progress"]["trials"], job["progress"]["failures"]

    assert trials_with("wrong:2") == (3, {"wrong_result": 1})
    assert trials_with("") == (1, {})
