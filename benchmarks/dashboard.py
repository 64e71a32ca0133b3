"""How long the dashboard takes to load and to answer a search, with 10,000 schedules in the log.

python -m benchmarks.dashboard [--postgres]
"""

import argparse
import shutil
import statistics
import time
from contextlib import ExitStack

from playwright.sync_api import Browser, sync_playwright

import tuner
from benchmarks.lookups import fill, layer
from benchmarks.markdown import print_header, print_row
from scripts.cluster.postgres import Postgres
from scripts.cluster.service import Server, scratch_folder
from tuner.client.jobs import JobClient

_SCHEDULES, _TRIALS_EACH, _JOBS, _TURNS = 10_000, 10, 100, 10
_SHOWS = "(text) => document.querySelector('#schedules').textContent.includes(text)"


def name_the_schedules(url: str) -> None:
    """Each is asked for by one job, under a name of its own."""
    client, each = JobClient(url), _SCHEDULES // _JOBS
    for job in range(_JOBS):
        named = [layer(n) | {"name": f"layer-{n}."} for n in range(job * each, (job + 1) * each)]
        client.cancel(client.submit(workloads=named, name=f"model-{job}", threads=1, trials=1).id)


def visit(browser: Browser, url: str, number: int) -> dict[str, float]:
    """Time a first visit, with nothing cached. Searches include the pause after a keystroke."""
    with browser.new_context() as context:
        page, seconds = context.new_page(), {}
        began = time.perf_counter()
        page.goto(f"{url}/#/schedules")
        page.wait_for_function(_SHOWS, arg=f"{_SCHEDULES:,} schedules")
        seconds["load the schedules"] = time.perf_counter() - began
        for action, text, shown in [
            ("search by name", f"layer-{number}.", "1 schedule"),
            ("search by shape", f"dense m={layer(number)['m']} k=256", "100 schedules"),
        ]:
            began = time.perf_counter()
            page.get_by_label("Search schedules").fill(text)
            page.wait_for_function(_SHOWS, arg=shown)
            seconds[action] = time.perf_counter() - began
    with browser.new_context() as context:
        page, began = context.new_page(), time.perf_counter()
        page.goto(url)
        page.wait_for_function("() => document.querySelector('#jobs article')")
        return seconds | {"load the jobs": time.perf_counter() - began}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--postgres", action="store_true", help="and not SQLite")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        db = str(folder / "log.db")
        if arguments.postgres:
            db = stack.enter_context(Postgres(folder)).new_database()
        fill(db, _SCHEDULES, _TRIALS_EACH)
        server = stack.enter_context(Server(folder, {"TUNER_DB": db}))
        name_the_schedules(server.url)
        chromium = stack.enter_context(sync_playwright()).chromium
        browser = chromium.launch(executable_path=shutil.which("chromium"))
        visits = [visit(browser, server.url, 997 * turn) for turn in range(_TURNS)]
    print(f"{tuner.devices()[0].name}; {_TURNS} visits\n")
    print_header("action", "median", "slowest")
    for action in visits[0]:
        times = [each[action] for each in visits]
        print_row(action, f"{statistics.median(times):.2f} s", f"{max(times):.2f} s")


if __name__ == "__main__":
    main()
