"""The list of schedules and a schedule's page, in Chromium."""

import dataclasses
import json
import random
import re

import pytest
from playwright.sync_api import expect

import tuner
from tests.server.api import DENSE
from tests.support import make_trial, store_winner
from tuner.core.space import config_key
from tuner.schedule import key_for
from tuner.templates.catalog import Catalog

pytestmark = pytest.mark.slow("drives a browser")

WORKLOAD = tuner.Workload.from_dict(DENSE)
POOL = tuner.Workload("adaptive_avg_pool", input=[1, 8, 9, 9], output_size=2)


def test_schedules_are_searched_filtered_and_sorted_and_lead_to_their_jobs(page, api, log, target):
    job = api.submit(DENSE | {"name": "query"}, name="bert")
    store_winner(log, WORKLOAD, target, gain=3, job=job)
    store_winner(log, POOL, target, gain=2)
    page.goto(f"{api.base_url}/#/schedules")
    rows = page.locator("#schedules td:first-child")
    expect(rows).to_contain_text(["adaptive_avg_pool", "bert, query"])
    expect(page.locator("#schedules time")).to_have_count(2)
    page.get_by_role("combobox", name="Sort by").select_option("gain")
    expect(rows).to_contain_text(["dense", "adaptive_avg_pool"])
    page.get_by_role("combobox", name="Op", exact=True).select_option("adaptive_avg_pool")
    expect(rows).to_have_text([re.compile("adaptive_avg_pool")])
    page.get_by_label("Search schedules").fill("BERT")
    expect(page.locator("#schedules")).to_have_text("Nothing matches.")
    page.get_by_role("combobox", name="Op", exact=True).select_option("")
    expect(rows).to_have_text([re.compile("dense")])
    page.get_by_role("link", name="job", exact=True).click()
    expect(page.locator("#job h2")).to_have_text("bert")


def test_whole_config_is_copied_beside_the_default_with_each_knobs_meaning(page, api, log, target):
    winner, catalog = store_winner(log, WORKLOAD, target, {"rows": 1}), Catalog(WORKLOAD, target)
    page.route("**/insight", lambda route: route.fulfill(status=504, body="<html>"), times=1)
    page.goto(f"{api.base_url}/#/schedules/{key_for(WORKLOAD, target)}")
    expect(page.locator("#insight")).to_contain_text("perhaps a proxy (504")
    meaning = catalog.knobs[winner.config.template]["rows"].meaning
    cells = page.locator("#config [data-key=rows] td")
    expect(cells).to_have_text(["rows", "1", str(catalog.default.rows), meaning])
    expect(page.locator("#config tbody tr")).to_have_count(len(winner.config))
    for name, config in {"Copy config": winner.config, "Copy default": catalog.default}.items():
        page.get_by_role("button", name=name).click()
        assert json.loads(page.evaluate("navigator.clipboard.readText()")) == config
    expect(page.locator("#insight")).to_contain_text("too weak to trust: it needs 10 timed configs")


@pytest.mark.parametrize("is_noise", [False, True])
def test_why_describes_the_stored_winner_and_says_when_it_cannot(page, api, log, target, is_noise):
    rng, catalog = random.Random(0), Catalog(WORKLOAD, target)
    drawn = (catalog.space.parts[catalog.default.template].sample(rng) for _ in range(120))
    configs = {config_key(config): config for config in drawn}.values()
    times = [1e-3 * rng.uniform(0.1, 1) if is_noise else 1e-3 / c.unroll for c in configs]
    log.add_trials(
        [make_trial(WORKLOAD, target, *pair) for pair in zip(times, configs, strict=True)]
    )
    store_winner(log, WORKLOAD, target, {"unroll": 1, "rows": 1})  # not the fastest trial
    page.goto(f"{api.base_url}/#/schedules/{key_for(WORKLOAD, target)}")
    why = page.locator("#insight")
    expect(why.locator("[data-key=unroll] td").nth(1)).to_have_text("1")
    expect(why.get_by_text("too weak to trust")).to_have_count(int(is_noise))
    if not is_noise:
        expect(why.locator("td").first).to_have_text("unroll")
        expect(why).to_contain_text(re.compile(r"correlation (0\.9|1\.0)"))


def test_page_fetches_and_draws_only_a_page_of_many_schedules(page, api, log, target):
    trial = make_trial(WORKLOAD, target, 1e-3)
    many = [
        dataclasses.replace(trial, id=f"t{m}", workload=trial.workload | {"m": m})
        for m in range(1, 1001)
    ]
    log.add_trials(many)
    page.goto(f"{api.base_url}/#/schedules?sort=op")
    rows = page.locator("#schedules tbody tr")
    expect(page.locator("#schedules")).to_contain_text("1,000 schedules")
    expect(rows).to_have_count(50)
    first = rows.first.inner_text()
    page.get_by_role("link", name="Next page").click()
    expect(rows.first).not_to_have_text(first, use_inner_text=True)
    page.get_by_label("Search schedules").fill("m=777")
    expect(rows).to_have_text([re.compile("dense m=777 ")])
