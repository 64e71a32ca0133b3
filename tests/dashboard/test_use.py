"""The dashboard while it updates, on a phone, by keyboard and with tokens, in Chromium."""

import json

import pytest
from playwright.sync_api import expect

import tuner
from tests.dashboard.pages import PHONE, assert_fits_its_window, change_result, tab_to
from tests.server.api import DENSE, Api
from tests.support import store_winner
from tuner.schedule import key_for

pytestmark = pytest.mark.slow("drives a browser")

WORKLOAD = tuner.Workload.from_dict(DENSE)


def test_update_keeps_focus_selection_and_scroll_position(page, api, log):
    jobs = [api.submit(name=f"job {number}") for number in range(15)]
    page.goto(str(api.base_url))
    card, last = (page.locator(f"#jobs [data-key='{job}']") for job in (jobs[9], jobs[0]))
    card.locator("h3").select_text()
    card.get_by_role("button", name="Cancel").focus()
    card.evaluate("(node) => node.scrollIntoView({block: 'start'})")
    top = card.bounding_box()["y"]
    assert page.evaluate("scrollY") > 500

    def assert_as_it_was():
        expect(card.get_by_role("button", name="Cancel")).to_be_focused()
        assert page.evaluate("String(getSelection())") == "job 9"

    # Its own figures change, a job arrives above it, and another overtakes it.
    change_result(log, jobs[9], trials=7, latency=1e-3, default_latency=2e-3)
    api.submit()
    log.jobs.update(jobs[0], state="running")
    expect(card).to_contain_text("7 trials")
    expect(last.locator(".state")).to_have_text("running")
    assert_as_it_was()
    assert card.bounding_box()["y"] == pytest.approx(top, abs=2)

    log.jobs.update(jobs[9], state="running")
    expect(page.locator("#jobs h3").first).to_have_text("job 9")
    assert_as_it_was()


def test_every_view_fits_a_phone(page, api, log, target):
    job = api.submit(DENSE | {"name": "x" * 200}, name="y" * 200)
    change_result(log, job, trials=9, latency=1e-3, default_latency=2e-3, curve=[[1, 2e-3]])
    store_winner(log, WORKLOAD, target, job=job)
    page.set_viewport_size(PHONE)
    for address, shown in {
        "jobs": "#jobs article",
        f"jobs/{job}": "#job .curve",
        "schedules": "#schedules td",
        f"schedules/{key_for(WORKLOAD, target)}": "#insight .warning",
        "workers": "#workers .card",
    }.items():
        page.goto(f"{api.base_url}/#/{address}")
        expect(page.locator(shown).first).to_be_visible()
        assert_fits_its_window(page)


def test_keyboard_alone_submits_cancels_searches_and_copies(page, api, log, target):
    winner = store_winner(log, WORKLOAD, target)
    page.goto(str(api.base_url))
    expect(page.locator("#jobs")).to_contain_text("No jobs yet")
    tab_to(page, "Trials")
    page.keyboard.type("7\n")
    expect(page.locator("#job .state")).to_have_text("queued")
    for text in ("Cancel", "Schedules"):
        tab_to(page, text)
        page.keyboard.press("Enter")
    tab_to(page, "Search schedules")
    page.keyboard.type("k=48")
    for text in ("dense m=8", "Copy config"):
        tab_to(page, text)
        page.keyboard.press("Enter")
    assert json.loads(page.evaluate("navigator.clipboard.readText()")) == winner.config
    assert [(job["state"], job["trials"]) for job in api.read("/v1/jobs")["jobs"]] == [
        ("cancelled", 7)
    ]


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Sign in").click()


def test_wrong_token_is_said_to_be_wrong_and_one_can_sign_out(page, routes_only, db):
    url = routes_only(db, token="sécret €", read_token="reader")
    page.goto(url)
    problem = page.locator("#sign-in").get_by_role("alert")
    for wrong in ("guess", "café", "пароль", "🔑", "a\x01b", "“quoted”", "x" * 100_000):
        sign_in(page, wrong)
        expect(problem).to_have_text("That token is wrong.")
        expect(page.get_by_role("status")).to_be_empty()

    sign_in(page, "sécret €")
    page.get_by_role("button", name="Tune").click()
    expect(page.locator("#job .state")).to_have_text("queued")
    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("#job")).to_be_empty()
    page.reload()
    expect(page.get_by_label("Token")).to_be_focused()
    expect(problem).to_be_empty()

    sign_in(page, "reader")
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_text("this token may only read")).to_be_in_viewport()


def test_page_on_another_origin_can_do_nothing(page, routes_only, db, tmp_path):
    victim, elsewhere = routes_only(db), routes_only(tmp_path / "other.db")
    with Api(victim) as api:
        job = api.submit()
        page.goto(f"{elsewhere}/healthz")
        outcomes = page.evaluate(
            """([url, job, body]) => {
                const form = new FormData();
                form.set("workloads", body);
                return Promise.allSettled([
                    fetch(`${url}/v1/jobs`),
                    fetch(`${url}/v1/jobs`, {method: "POST", mode: "no-cors", body}),
                    fetch(`${url}/v1/jobs`, {method: "POST", mode: "no-cors", body: form}),
                    fetch(`${url}/v1/jobs/${job}/cancel`, {method: "POST", mode: "no-cors"}),
                ]).then((all) => all.map((one) => one.status));
            }""",
            [victim, job, json.dumps({"workloads": [DENSE]})],
        )
        assert outcomes[0] == "rejected"
        assert [job["state"] for job in api.read("/v1/jobs")["jobs"]] == ["queued"]
