"""`db="http://..."`."""

import io
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

import tuner
from scripts.cluster.program import free_port
from tests.server.api import DENSE
from tests.support import assert_right, engine, make_trial, random_inputs, run_tuner, store_winner
from tuner.client import http, remote_log
from tuner.logs import open_log

OTHER = DENSE | {"m": 5}


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(http, "_PAUSES", (0.01, 0.01))
    monkeypatch.setattr(remote_log, "_outages", {})


@pytest.mark.slow("runs a service for seconds")
def test_tuning_here_stores_there_and_goes_on_from_it(routes_only, database, target):
    url = routes_only(database)
    result = [tuner.tune(DENSE, target, trials=3, db=url) for _ in range(2)][-1]
    assert tuner.best(DENSE, target, db=url) == tuner.best(DENSE, target, db=database)
    assert tuner.best(DENSE, target, db=url, strict=True).config == result.config
    assert tuner.best(OTHER, target, db=url) == tuner.best(OTHER, target, db=database)
    with tuner.Log(database) as log:
        searched = [t for t in log.latest_trials(99) if t.phase not in ("final", "duplicate")]
    assert len({str(trial.config) for trial in searched}) == 6


@pytest.mark.slow("runs a service for seconds")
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


@pytest.mark.slow("runs a service for seconds")
def test_transfer_and_invalidation_work_through_the_service(routes_only, db, target):
    url, near = routes_only(db), DENSE | {"m": 7}
    job = tuner.tune(DENSE, target, trials=3, db=url).best.job
    with tuner.Log(db) as log:
        store_winner(log, tuner.Workload.from_dict(DENSE), target, {"rows": 3}, job=job)
    assert tuner.best(near, target, db=url).origin.workload == DENSE
    assert tuner.tune(near, target, trials=3, db=url).trials == 3
    undone = run_tuner("log", "invalidate", "--job", job, "--db", url)
    assert undone.stdout.startswith("invalidated "), undone.stderr
    assert tuner.best(DENSE, target, db=url).source != "exact"
    again = run_tuner("log", "invalidate", "--job", job, "--db", url)
    assert (again.returncode, "no such trials" in again.stderr) == (2, True)


@pytest.mark.slow("runs a service for seconds")
def test_more_workloads_than_one_request_holds_are_looked_up_missed_and_submitted(
    routes_only, db, target, tmp_path
):
    url, workloads = (
        routes_only(db),
        [tuner.Workload.from_dict(DENSE | {"m": m}) for m in range(1, 2102)],
    )
    with open_log(url) as log:
        log.add_trial(trial := make_trial(workloads[-1], target, 1.0))
        answers = log.find(workloads, target)
        log.add_misses(workloads, target)
        missed = log.missed(target.device.name)
    assert [answer.record and answer.record.trial for answer in answers] == [None] * 2100 + [
        trial.id
    ]
    assert sorted(workload["m"] for workload, _ in missed) == list(range(1, 2102))

    result = run_tuner("tune", "--missed", "--time", "2101", "--server", url, "--detach")
    with tuner.Log(db) as log:
        jobs = list(map(log.jobs.get, result.stdout.split()))
    assert [(len(job.workloads), job.time_limit) for job in jobs] == [
        (n, n) for n in (1000, 1000, 101)
    ]


@pytest.fixture
def proxy(routes_only, db):
    """Stands before the service. It answers with its `refusals` first, then passes requests on."""
    service = routes_only(db)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if server.refusals:
                (status, headers), content = server.refusals.pop(0), b"<html>"
            else:
                kind = {"Content-Type": "application/json"}
                answer = httpx.post(
                    service + self.path, content=body, headers=kind, trust_env=False
                )
                status, headers, content = answer.status_code, {}, answer.content
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(content)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.refusals, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("status", [408, 429])
def test_proxy_that_says_to_try_later_gets_retries_and_then_the_cache(proxy, target, status):
    with tuner.Log() as log:
        log.add_trial(trial := make_trial(tuner.Workload.from_dict(DENSE), target, 1.0))
    proxy.refusals = [(status, {})] * 2
    assert tuner.best(DENSE, target, db=proxy.url, strict=True).trial == trial.id
    proxy.refusals = [(status, {})] * 3
    with pytest.warns(tuner.TunerWarning, match=f"{status} .* using the cached schedule"):
        assert tuner.best(DENSE, target, db=proxy.url).trial == trial.id


def test_redirect_names_where_it_leads(proxy):
    proxy.refusals = [(301, {"Location": "https://127.0.0.1:1/tuner/v1/schedules/lookup"})]
    with pytest.raises(tuner.LogError, match=r"redirects to https://127.0.0.1:1/tuner \(301\)"):
        tuner.best(DENSE, db=proxy.url)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HTTP_PROXY", "gopher://user:secret@127.0.0.1:1"),
        ("https_proxy", "http://user:secret@127.0.0.1:port"),
        ("ALL_PROXY", "socks4://127.0.0.1:1"),
        ("SSL_CERT_FILE", "/nowhere.pem"),
    ],
)
def test_unusable_variable_is_named_without_its_password(routes_only, db, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(tuner.InputError, match=f"cannot use .*{name}") as refusal:
        tuner.best(DENSE, db=routes_only(db))
    assert "secret" not in str(refusal.value)


def test_proxy_that_is_down_is_named(routes_only, db, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    with pytest.warns(tuner.TunerWarning, match="through the proxy in .*http_proxy"):
        assert tuner.best(DENSE, db=routes_only(db)).source == "default"


def test_damaged_row_of_the_services_log_warns_the_client(routes_only, db, target):
    url = routes_only(db)
    with tuner.Log() as log:
        log.add_trial(make_trial(tuner.Workload.from_dict(DENSE), target, 1.0))
    with engine(str(db)).begin() as connection:
        connection.exec_driver_sql("UPDATE schedules SET config = '{oops'")
    with pytest.warns(tuner.TunerWarning, match="config of its schedule in the log is damaged"):
        assert tuner.best(DENSE, target, db=url).source == "default"


def test_damaged_trial_of_the_services_log_costs_itself_alone(routes_only, db, target):
    url, workload = routes_only(db), tuner.Workload.from_dict(DENSE)
    with tuner.Log() as log:
        log.add_trials([make_trial(workload, target, 1.0, job=job) for job in ("{oops", "sound")])
    with pytest.warns(tuner.TunerWarning, match="whose job is damaged"):
        assert tuner.export_log(io.StringIO(), db=url) == 1


def test_proxy_whose_name_cannot_be_encoded_is_named(routes_only, db, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", "http://a..b:80")
    with pytest.raises(tuner.InputError, match=r"through the proxy in .*http_proxy"):
        tuner.best(DENSE, db=routes_only(db))
