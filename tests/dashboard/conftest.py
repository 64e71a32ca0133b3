import shutil

import pytest

import tuner
from tests.server.api import Api
from tests.server.conftest import broker, routes_only, running, server, start_worker  # noqa: F401
from tests.support import require

_QUIET = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    require("chromium")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)
        yield launched
        launched.close()


@pytest.fixture
def page(browser):
    """A test fails if the page's script raises."""
    with browser.new_context(permissions=["clipboard-read"]) as context:
        opened, errors = context.new_page(), []
        opened.on("pageerror", lambda error: errors.append(error))
        yield opened
    assert errors == []


@pytest.fixture
def api(routes_only, db, running):  # noqa: F811
    """A service with no job runner, so that its jobs change only as a test changes them."""
    return running(Api(routes_only(db)))


@pytest.fixture
def log(db):
    with tuner.Log(db) as opened:
        yield opened
