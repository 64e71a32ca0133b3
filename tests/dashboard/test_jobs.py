"""The form, the list of jobs and a job's page, in Chromium."""

import dataclasses
import json
import re

import pytest
from playwright.sync_api import expect

from scripts.cluster.service import Server
from tests.dashboard.pages import change_result, submit
from tests.server.api import DENSE
from tests.support import ROOT, wait_until
from tuner.measure.handshake import describe

pytestmark = pytest.mark.slow("drives a browser")


def test_job_is_submitted_watched_and_cancelled(page, server):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(f"{server.url}/#/workers")
    expect(page.locator("#workers")).to_contain_text("idle")

    submit(page, json.dumps(DENSE | {"k": 0}))
    expect(page.locator("#submit").get_by_role("alert")).to_contain_text("k: must be at least 1")

    name = "<img src=x onerror=alert(1)>"
    submit(page, json.dumps(DENSE | {"name": name}))
    expect(page.locator("#job .state")).to_have_text("done")
    expect(page.locator("#job .curve")).to_contain_text("5 trials")
    expect(page.locator("#job")).not_to_contain_text("provisional")
    page.locator("#results").get_by_role("link", name=name).click()
    expect(page.locator("#schedule h2")).to_have_text("dense m=8 n=64 k=48 bias=true")
    expect(page.locator("#schedule")).to_contain_text(name)
    page.get_by_role("link", name="this job").click()
    expect(page.locator("#job h2")).to_have_text(name)
    expect(page.locator("img")).to_have_count(0)

    submit(page, json.dumps([DENSE]), 5000)
    page.locator("#job").get_by_role("button", name="Cancel").click()
    expect(page.locator("#job .state")).to_have_text("cancelled")

    page.get_by_role("link", name="API").click()
    expect(page.locator("body")).to_contain_text("/v1/schedules/lookup")
    assert [url for url in requests if not url.startswith((server.url, "data:"))] == []


def test_a_users_own_kernel_is_tuned_and_shown(page, running, tmp_path):
    plugin = ROOT / "examples" / "kernels" / "plugin.py"
    page.goto(running(Server(tmp_path, {}, flags=["--plugin", plugin])).url)
    page.get_by_label("example").select_option("square_product")
    expect(page.get_by_label("Workloads")).to_have_value(re.compile('"op": "square_product"'))
    submit(page, json.dumps({"op": "square_product", "n": 32}), 12)
    expect(page.locator("#job .state")).to_have_text("done")
    page.get_by_role("link", name=re.compile("square_product .*n=32")).click()
    expect(page.locator("#insight circle")).to_have_count(12)


def test_form_has_a_working_example_of_each_op_in_the_manual(page, api):
    manual = (
        (ROOT / "docs" / "workloads.md").read_text().partition("| op |")[2].partition("\n\n")[0]
    )
    ops = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|[^|]*", manual, re.MULTILINE)))
    assert len(ops) >= 7
    for op in ops:
        page.goto(f"{api.base_url}/#/jobs")
        page.get_by_label("example").select_option(op)
        page.get_by_role("button", name="Tune").click()
        expect(page.locator("#job h2")).to_contain_text(f"{op} ")


def test_form_takes_what_a_workload_file_takes_and_counts_layers_of_one_shape(page, api):
    page.goto(str(api.base_url))
    table, lines = "Name,Op,M,N,K\nq,dense,8,64,48\nk,Dense,8,64,48\n", f"{json.dumps(DENSE)}\n" * 3
    for text, uses in [(table, 2), (lines, 3), (json.dumps({"workloads": [DENSE] * 4}), 4)]:
        submit(page, text)
        expect(page.locator("#results [data-title=uses]")).to_have_text([re.compile(f"^{uses}.$")])
    page.go_back()
    file = {"name": "layers.csv", "mimeType": "text/csv", "buffer": table.encode("utf-16")}
    page.get_by_label("workload file").set_input_files(file)
    page.get_by_role("button", name="Tune").click()
    expect(page.locator("#job h2")).to_have_text("layers.csv")


def test_form_loses_nothing_to_an_example_or_to_leaving_it(page, api):
    page.goto(str(api.base_url))
    page.get_by_label("Workloads").fill("my own text")
    for op in ("einsum", "attention"):
        page.get_by_label("example").select_option(op)
    expect(page.get_by_label("Workloads")).to_have_value(
        re.compile(r'^my own text\n{"op": "attention"[^\n]*$')
    )

    held = []
    page.route("**/v1/jobs", lambda route: held.append(route))
    page.get_by_role("button", name="Tune").click()
    page.get_by_role("link", name="Workers").click()
    expect(page.locator("#workers")).to_contain_text("No worker")
    held[0].continue_()
    expect(page.get_by_text("Your job was not accepted")).to_be_in_viewport()


def test_devices_with_a_live_worker_come_first(page, api, log, target, monkeypatch):
    monkeypatch.setattr("tuner.db.runner_lease._SECONDS", 600)  # nothing renews it
    absent = dataclasses.replace(target.device, model="A Retired CPU")
    log.add_device(absent)
    assert api.read("/v1/devices")["devices"][0]["name"] == absent.name
    page.goto(str(api.base_url))
    choice = page.locator("#submit").get_by_label("Device")
    expect(choice).to_have_value(absent.name)
    log.lease.renew("test", [describe("worker", target) | {"device_name": target.device.name}])
    expect(choice.locator("option")).to_have_text(
        [target.device.name, f"{absent.name} (no worker)"]
    )
    expect(choice).to_have_value(target.device.name)


def test_double_click_makes_one_job_and_so_does_a_retry(page, api):
    page.goto(str(api.base_url))
    expect(page.locator("#jobs")).to_contain_text("No jobs yet")
    for count, delay in enumerate((0, 150), start=1):
        page.get_by_role("button", name="Tune").dblclick(delay=delay)
        expect(page.locator("#job .state")).to_have_text("queued")
        assert len(api.read("/v1/jobs")["jobs"]) == count
        page.go_back()

    def lose_the_answer(route):
        route.fetch()
        route.abort()

    page.route("**/v1/jobs", lose_the_answer, times=1)
    page.get_by_role("button", name="Tune").click()
    expect(page.locator("#submit").get_by_role("alert")).to_contain_text("cannot be reached")
    page.get_by_role("button", name="Tune").click()
    expect(page.locator("#job .state")).to_have_text("queued")
    assert len(api.read("/v1/jobs")["jobs"]) == 3


def test_jobs_are_searched_filtered_and_sorted_with_running_ones_first(page, api, log):
    ids = {name: api.submit(DENSE | {"m": m}, name=name) for m, name in enumerate("bac", start=1)}
    for name, state in {"b": "running", "a": "done", "c": "done"}.items():
        log.jobs.update(ids[name], state=state)
    page.goto(str(api.base_url))
    names = page.locator("#jobs h3")
    expect(names).to_have_text(["b", "c", "a"])
    expect(page.locator("#jobs time")).to_have_count(3)
    page.get_by_role("combobox", name="Sort by").select_option("name")
    expect(names).to_have_text(["b", "a", "c"])
    page.get_by_label("State").select_option("done")
    expect(names).to_have_text(["a", "c"])
    page.get_by_label("Search jobs").fill("dense m=3")
    expect(names).to_have_text(["c"])

    page.reload()
    expect(names).to_have_text(["c"])
    expect(page.get_by_label("Search jobs")).to_have_value("dense m=3")
    page.get_by_role("link", name="c", exact=True).click()
    wait_until(lambda: page.evaluate("location.hash") == f"#/jobs/{ids['c']}")
    shared = page.context.new_page()
    shared.goto(page.url)
    expect(shared.locator("#job h2")).to_have_text("c")
    shared.goto(f"{api.base_url}/#/jobs/gone")
    expect(shared.locator("#job")).to_have_text("there is no job gone")


def test_live_gain_is_provisional_and_the_curve_ends_at_the_stored_time(page, api, log):
    job, curve = api.submit(), [[1, 0.322], [2, 1e-3]]
    live = {"default_latency": 0.322, "latency": 1e-3, "trials": 9, "curve": curve}
    change_result(log, job, state="searching", failures={"wrong_result": 2, "crash": 1}, **live)
    page.goto(str(api.base_url))
    expect(page.locator("#jobs")).to_contain_text(re.compile("322.00. provisional"))
    expect(page.locator("#jobs")).to_contain_text("2 wrong result, 1 crash")
    page.locator("#jobs h3 a").click()
    gain = page.locator("#results [data-title=gain]")
    expect(gain).to_have_text(re.compile("^322.00. provisional$"))
    change_result(log, job, state="done", default_latency=1.56e-3, latency=1.2e-3)
    expect(gain).to_have_text(re.compile("^1.30.$"))
    expect(page.locator(".curve")).to_have_accessible_name("from 322 ms to 1.20 ms in 9 trials")
