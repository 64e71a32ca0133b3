"""The dashboard of a real service, through good times and bad, in Chromium."""

import re
import signal

import pytest
from playwright.sync_api import expect

from benchmarks import networks
from scripts.cluster.service import Server
from tests.compiler.onnx_models import checked
from tests.dashboard.pages import PHONE, assert_fits_its_window
from tests.server.api import Api

pytestmark = pytest.mark.slow("drives a browser")


def test_real_model_is_uploaded_followed_through_an_outage_and_built_from_its_lock_file(
    page, running, tmp_path, broker, postgres, start_worker
):
    model, inputs = networks.minilm(), ("input_ids", "attention_mask", "token_type_ids")
    server = running(Server(tmp_path, broker | {"TUNER_DB": postgres.new_database()}))
    api = running(Api(server.url))
    start_worker(), start_worker()
    workers = {worker["name"] for worker in api.workers(2)}

    page.set_viewport_size(PHONE)
    page.goto(server.url)
    page.get_by_label("ONNX model").set_input_files(model)
    page.get_by_label("Typical shapes").fill("\n".join(f"{name}=1,32" for name in inputs))
    page.get_by_label("Threads").fill("1")
    page.get_by_label("Trials", exact=True).fill("8")
    assert_fits_its_window(page)
    page.get_by_role("button", name="Tune").click()
    expect(page.locator("#job .state")).to_have_text("running", timeout=90_000)
    expect(page.locator("#results")).to_contain_text("provisional", timeout=90_000)

    postgres.kill()
    try:
        expect(page.get_by_role("status")).to_contain_text("database is unavailable")
        expect(page.get_by_role("status")).to_be_in_viewport()
        expect(page.locator("#job h2")).to_have_text("model.onnx")
    finally:
        postgres.start()
    expect(page.get_by_role("status")).to_be_empty()

    expect(page.locator("#job .state")).to_have_text("done", timeout=180_000)
    times = r"input_ids=1,32.*[\d.]+ .s[\d.]+ .s\d\.\d\d.The sum"
    expect(page.locator("#estimate")).to_contain_text(re.compile(times))
    expect(page.locator("#results [data-title=uses]").first).to_have_text(re.compile("^6.$"))
    assert_fits_its_window(page)
    assert {trial["worker"] for trial in api.trials(page.url.rpartition("/")[2])} == workers
    with page.expect_download() as download:
        page.get_by_role("button", name="Download lock file").click()
    download.value.save_as(lock := tmp_path / download.value.suggested_filename)
    assert lock.name == "model.lock"

    feed = dict(zip(inputs, networks.tokens(1, 32), strict=True))
    built = checked(model, feed, lock=lock, strict=True)
    assert built.target.threads == 1
    assert {entry.reason for entry in built.report if entry.op == "dense"} == {f"pinned by {lock}"}


def test_trouble_is_reported_in_view_until_it_is_over(page, server, running):
    api = running(Api(server.url))
    for _ in range(12):
        api.post(f"/v1/jobs/{api.submit()}/cancel")
    page.goto(server.url)
    page.locator("#jobs article").last.scroll_into_view_if_needed()
    status, refusal = page.get_by_role("status"), page.locator("#submit").get_by_role("alert")

    def assert_reported(text, end):
        try:
            expect(status).to_contain_text(text)
            expect(status).to_be_in_viewport()
            expect(page.locator("#jobs article")).to_have_count(12)
        finally:
            end()
        expect(status).to_be_empty()

    for code in (502, 401, 200):
        page.route(
            "**/v1/**", lambda route, _, code=code: route.fulfill(status=code, body="<html>")
        )
        assert_reported(f"perhaps a proxy ({code}", page.unroute_all)

    server.process.send_signal(signal.SIGSTOP)
    assert_reported("has not answered", lambda: server.process.send_signal(signal.SIGCONT))

    server.kill()
    page.get_by_role("button", name="Tune").click()
    expect(refusal).to_contain_text("cannot be reached")
    assert_reported("cannot be reached", server.start)
    expect(refusal).to_have_text("No job was confirmed. Press Tune to try again.")
