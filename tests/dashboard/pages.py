"""What the dashboard's tests do again and again."""

from tests.support import wait_until

PHONE = {"width": 390, "height": 800}


def submit(page, workloads, trials=5):
    page.get_by_role("link", name="Jobs", exact=True).click()
    page.get_by_label("Workloads").fill(workloads)
    page.get_by_label("Trials", exact=True).fill(str(trials))
    page.get_by_role("button", name="Tune").click()


def change_result(log, job, **changes):
    log.jobs.save_results(job, [result | changes for result in log.jobs.get(job).results])


def assert_fits_its_window(page):
    """Nothing sticks out, whether or not it could be scrolled to."""
    script = """() => [...document.querySelectorAll("body *:not(svg *)")]
        .filter((node) => node.getBoundingClientRect().right > innerWidth + 0.5)
        .map((node) => node.outerHTML.slice(0, 80))"""
    assert page.evaluate(script) == []
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def tab_to(page, text):
    """Press Tab until the focus is on what has this label or text."""
    script = "(document.activeElement.labels?.[0] ?? document.activeElement).innerText"

    def step():
        page.keyboard.press("Tab")
        return page.evaluate(script).startswith(text)

    wait_until(step, 20)
