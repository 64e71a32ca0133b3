import json
import random
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import tuner
from scripts.cluster.service import Server
from tests.server.api import DENSE, Api
from tests.support import ROOT, make_trial, require
from tuner.core.space import config_key
from tuner.templates.catalog import Catalog

pytestmark = pytest.mark.slow("drives a browser")

expect.set_options(timeout=60_000)
_QUIET = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture
def page():
    require("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)
        yield browser.new_page()
        browser.close()


def submit(page, workloads, trials):
    page.get_by_label("Workloads").fill(workloads)
    page.get_by_label("Trials", exact=True).fill(str(trials))
    page.get_by_role("button", name="Tune").click()


def test_job_is_submitted_watched_and_cancelled(page, server):
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(server.url)
    expect(page.locator("#workers")).to_contain_text("idle")

    submit(page, json.dumps(DENSE | {"k": 0}), 5)
    expect(page.get_by_role("alert")).to_contain_text("workloads[0].k: must be at least 1")

    name = "<img src=x onerror=alert(1)>"
    submit(page, json.dumps(DENSE | {"name": name}), 5)
    expect(page.locator("#jobs .state")).to_have_text("done")
    expect(page.locator("#jobs")).to_contain_text(name)
    expect(page.locator("#jobs img")).to_have_count(0)
    expect(page.locator("#jobs .curve")).to_contain_text("5 trials")
    expect(page.locator("#schedules")).to_contain_text("dense m=8 n=64 k=48")
    expect(page.locator("#schedules")).to_contain_text("\N{MULTIPLICATION SIGN}")

    submit(page, json.dumps([DENSE]), 5000)
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#jobs .state").first).to_have_text("cancelled")

    page.get_by_role("link", name="API").click()
    expect(page.locator("body")).to_contain_text("/v1/schedules/lookup")
    assert errors == []
    assert [url for url in requests if not url.startswith((server.url, "data:"))] == []


def test_schedule_shows_the_knobs_that_mattered(page, routes_only, db, target):
    workload, rng = tuner.Workload.from_dict(DENSE), random.Random(0)
    drawn = (Catalog(workload, target).space.sample(rng) for _ in range(120))
    configs = {config_key(config): config for config in drawn if "unroll" in config}
    with tuner.Log(db) as log:
        log.add_device(target.device)
        log.add_trials([make_trial(workload, target, 1e-3 / c.unroll, c) for c in configs.values()])
    page.goto(routes_only(db))
    page.get_by_role("button", name="Why?").click()
    expect(page.locator("#insight td").first).to_have_text("unroll")
    expect(page.locator("#insight circle")).to_have_count(len(configs))
    expect(page.locator("#insight")).to_contain_text(re.compile(r"correlation (0\.9|1\.0)"))
    page.get_by_role("button", name="Close").click()
    expect(page.locator("#insight")).to_be_hidden()


def test_a_users_own_kernel_is_tuned_and_shown(page, running, tmp_path):
    plugin = ROOT / "examples" / "kernels" / "plugin.py"
    page.goto(running(Server(tmp_path, {}, flags=["--plugin", plugin])).url)
    expect(page.locator("#workers")).to_contain_text("idle")
    submit(page, json.dumps({"op": "square_product", "n": 32}), 12)
    expect(page.locator("#jobs .state")).to_have_text("done")
    expect(page.locator("#schedules")).to_contain_text(re.compile("square_product .*n=32"))
    page.get_by_role("button", name="Why?").click()
    expect(page.locator("#insight circle")).to_have_count(12)


def test_token_is_asked_for_and_failures_are_shown_by_cause(page, routes_only, db):
    url = routes_only(db, token="secret")
    with Api(url, "secret") as api, tuner.Log(db) as log:
        job = log.jobs.get(api.submit())
        log.jobs.save_results(
            job.id, [job.results[0] | {"failures": {"wrong_result": 2, "crash": 1}}]
        )
    page.goto(url)
    expect(page.get_by_role("status")).to_contain_text("needs a valid token")
    page.get_by_label("Token").fill("secret")
    page.get_by_role("button", name="Sign in").click()
    expect(page.locator("#jobs")).to_contain_text("2 wrong result, 1 crash")


def test_page_on_another_origin_can_do_nothing(page, routes_only, db, tmp_path):
    victim, elsewhere = routes_only(db), routes_only(tmp_path / "other.db")
    with Api(victim) as api:
        job = api.submit()
        page.goto(f"{elsewhere}/healthz")
        outcomes = page.evaluate(
            """([url, job, body]) => Promise.allSettled([
                fetch(`${url}/v1/jobs`),
                fetch(`${url}/v1/jobs`, {method: "POST", mode: "no-cors", body}),
                fetch(`${url}/v1/jobs/${job}/cancel`, {method: "POST", mode: "no-cors"}),
            ]).then((all) => all.map((one) => one.status))""",
            [victim, job, json.dumps({"workloads": [DENSE]})],
        )
        assert outcomes[0] == "rejected"
        assert [job["state"] for job in api.read("/v1/jobs")["jobs"]] == ["queued"]
