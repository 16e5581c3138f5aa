"""The pages in headless Chromium, on a real server."""

import threading

import pytest
from sqlalchemy import text
from werkzeug import Response
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from queue_service import CsvRows
from queue_service.web import create_app, progress_path
from tests.support import browser as support
from tests.support.browser import wait_for_words
from tests.support.operating import failed_item, one_in_each_state

pytestmark = pytest.mark.only("sqlite")

#: Lets the five seconds between refreshes pass in a twentieth of one.
HASTE = "const wait = setTimeout; window.setTimeout = (then, ms) => wait(then, ms / 100);"


@pytest.fixture(scope="module")
def browser():
    with support.chromium(HASTE) as browser:
        yield browser


@pytest.fixture
def outage():
    """While it is set, the server answers as a proxy does whose app is down."""
    return threading.Event()


@pytest.fixture
def root(service, browser, outage):
    """The URL of the app, which is mounted in a site that has one page."""
    site = DispatcherMiddleware(Response("The site"), {"/queues": create_app(service, token="t")})
    down = Response(status=502)
    with support.serving(lambda *call: (down if outage.is_set() else site)(*call)) as url:
        support.emulate(browser, 1100, 800)
        yield f"{url}/queues"
        browser.get("about:blank")
    support.reset(browser)


def test_a_csv_import_runs_to_its_end_through_a_reload_and_an_outage(
    service, browser, root, outage, ledger, tmp_path
):
    hurry = threading.Event()

    @service.operation
    def import_numbers(context, path):
        def add(row):
            hurry.wait(0.2)  # too slow to end before the test lets it
            context.connection.execute(text("INSERT INTO ledger VALUES (:n)"), {"n": int(row["n"])})

        context.message = "Adding numbers"
        context.each(CsvRows(path, columns=["n"]), add)

    file = tmp_path / "numbers.csv"
    file.write_text("n\n" + "".join(f"{n}\n" for n in range(1000)))
    batch = service.batch("Import", redirect="/done").add_operation(import_numbers, str(file))
    browser.get(root + progress_path(service, batch.start()))
    wait_for_words(browser, "left Adding numbers")

    browser.refresh()
    assert 0 < browser.execute_script("return document.querySelector('progress').value") < 100
    outage.set()
    wait_for_words(browser, "cannot be updated")
    browser.delete_all_cookies()
    outage.clear()
    hurry.set()
    wait_for_words(browser, "The site")
    assert browser.current_url.endswith("/done")
    assert ledger() == list(range(1000))


def test_a_batch_with_no_redirect_shows_its_outcome_in_place(service, browser, root):
    broken = service.operation(name="broken")(lambda context: 1 / 0)
    browser.get(root + progress_path(service, service.batch("B").add_operation(broken).start()))
    wait_for_words(browser, "An error stopped this job.")
    assert "division" not in browser.page_source


def test_every_page_fits_a_phone_turns_dark_and_stays_on_its_host(service, browser, root):
    long = "long" * 40
    one_in_each_state(service.queue(long))
    failed = failed_item(service.queue(long), long, long)
    service.queue(long).create_item(long, key=long, group=long, repeat="@daily")
    service.cron(name=long)(lambda: {}[long])
    batch_id = service.batch(long).start()
    service.run_cron()
    support.emulate(browser, 340, 700, "dark")
    browser.get(f"{root}/?token=t")
    for path in (
        *("/", "/failures", "/schedules", "/batches", f"/queue?name={long}"),
        *("/search?q=long", "/search?q=a", f"/queue?name={long}&state=failed"),
        *(f"/items/{failed}", f"/batches/{batch_id}", progress_path(service, batch_id)),
    ):
        browser.get(root + path)
        spilt, scrolls, background, loaded = browser.execute_script(
            """return [
              [...document.querySelectorAll("body *:not(.unseen)")]
                .filter((e) => e.getBoundingClientRect().right > innerWidth).map((e) => e.tagName),
              [...document.querySelectorAll("pre")].some((e) => e.scrollWidth > e.clientWidth),
              getComputedStyle(document.body).backgroundColor.match(/\\d+/g).map(Number),
              performance.getEntriesByType("resource").map((entry) => entry.name)]"""
        )
        assert (spilt, scrolls) == ([], False), path
        assert max(background) < 50
        assert {name.startswith(root) for name in loaded} == {True}
