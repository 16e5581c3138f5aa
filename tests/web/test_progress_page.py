"""A batch's pages in headless Chromium, as its own user and an operator see them."""

import signal
import threading
from urllib.parse import urlsplit

import pytest
from werkzeug import Response
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from queue_service import CsvRows, Fail
from queue_service.web import create_app, progress_path
from tests.support import browser as support
from tests.support.batches import write_workbook
from tests.support.browser import wait_for_words, words
from tests.support.waiting import wait_until

pytestmark = pytest.mark.only("sqlite")

#: The page's waits and time limits pass ten times as fast.
HASTE = """{
  const wait = setTimeout, timeout = AbortSignal.timeout, now = Date.now, began = now();
  window.setTimeout = (then, ms) => wait(then, ms / 10);
  AbortSignal.timeout = (ms) => timeout.call(AbortSignal, ms / 10);
  Date.now = () => began + 10 * (now() - began);
}"""


@pytest.fixture(scope="module")
def chromium():
    with support.chromium(HASTE) as browser:
        yield browser


@pytest.fixture
def browser(chromium):
    support.emulate(chromium, 340, 700)
    yield chromium
    chromium.get("about:blank")
    support.reset(chromium)


@pytest.fixture
def root(service, browser):
    site = DispatcherMiddleware(Response("The site"), {"/queues": create_app(service, token="t")})
    with support.serving(site) as url:
        yield f"{url}/queues"
        browser.get("about:blank")


@pytest.fixture
def upload(service):
    """Starts the import of a file, whose rows need an address."""

    @service.operation
    def load(context, path):
        def add(row):
            if "@" not in row["email"]:
                raise Fail(f"{row['email']} is not an address.")
            context.results.append(row["phone"])

        context.each(CsvRows(path, columns=["email", "phone"]), add, max_errors=None)

    return lambda path: service.batch("Import", redirect="/done").add_operation(load, path).start()


def let_polls_pass(browser):
    browser.execute_async_script("setTimeout(arguments[0], 5000)")


def fits(browser):
    script = "return [...document.querySelectorAll('main *')].map((e) => e.getBoundingClientRect())"
    return all(box["right"] <= 340 for box in browser.execute_script(script))


@pytest.mark.only("sqlite", "postgresql", "mysql")
def test_the_user_stays_to_read_downloads_the_failed_rows_and_uploads_them_again(
    service, browser, root, upload, tmp_path
):
    long = "x" * 200
    (path := tmp_path / "in.csv").write_text(f"Email;Phone\na@example.org;1\n{long};+49 30\n")
    browser.get(root + progress_path(service, upload(path)))
    wait_for_words(browser, f"1 row could not be processed. Row 3: {long} is not an address.")
    let_polls_pass(browser)
    browser.refresh()
    assert ("Download the failed rows Continue" in words(browser), fits(browser)) == (True, True)

    behavior = {"behavior": "allow", "downloadPath": str(tmp_path)}
    browser.execute_cdp_cmd("Browser.setDownloadBehavior", behavior)
    browser.find_element("link text", "Download the failed rows").click()
    saved = tmp_path / "failed-rows.csv"
    # Chromium reserves the name with an empty file, and then moves the whole download there.
    wait_until(lambda: saved.exists() and saved.stat().st_size)
    assert saved.read_bytes().endswith(b";'+49 30\r\n")
    saved.write_bytes(saved.read_bytes().replace(long.encode(), b"b@example.org"))
    browser.get(root + progress_path(service, second := upload(saved)))
    wait_for_words(browser, "The site")
    assert service.batch_results(second) == ["+49 30"]


def test_the_user_reads_the_fault_in_their_file_and_the_page_follows_a_resume(
    service, browser, root, upload, tmp_path
):
    (path := tmp_path / "in.csv").write_text("Email\na@example.org\n")
    browser.get(root + progress_path(service, batch_id := upload(path)))
    wait_for_words(browser, "The file is missing the column 'phone'.")
    assert tmp_path.name not in browser.page_source
    path.write_text("Email,Phone\na@example.org,1\n")
    service.resume_batch(batch_id)
    wait_for_words(browser, "The site")


@pytest.mark.parametrize("email", ["a@example.org", "nobody"])
def test_an_operator_stays_on_their_page_and_sees_a_failed_rows_cells(
    browser, root, upload, tmp_path, email
):
    (path := tmp_path / "in.csv").write_text(f"Email,Phone\n{email},{'1' * 200}\n")
    browser.get(f"{root}/batches/{upload(path)}?token=t")
    wait_for_words(browser, "Finished.")
    let_polls_pass(browser)
    assert "/batches/" in browser.current_url
    if email == "nobody":
        browser.find_element("tag name", "summary").click()
        assert "Row 2 of in.csv nobody is not an address. Email nobody Phone 111" in words(browser)
        assert fits(browser)


def test_a_long_step_shows_its_reports_and_says_that_it_goes_on(service, browser, root):
    release = threading.Event()

    @service.operation
    def long(context):
        context.report(0.4, "Copying")
        release.wait(30)

    browser.get(root + progress_path(service, service.batch("B").add_operation(long).start()))
    try:
        wait_for_words(browser, "40% Working. Copying This part is taking a while.")
    finally:
        release.set()
    wait_for_words(browser, "Finished.")


def test_a_workbook_import_goes_on_when_the_killed_server_is_back(
    service, browser, site, ledger, tmp_path
):
    site.write("""
        @service.operation
        def load(context):
            def add(row):
                if row["n"] == "50":
                    note("halfway")
                    wait_for("restarted")
                context.connection.execute(text("INSERT INTO ledger VALUES (:n)"), row)

            context.each(XlsxRows(HERE / "in.xlsx"), add)
    """)
    write_workbook(tmp_path / "in.xlsx", [["n"], *([n] for n in range(100))])
    site.run("queue-service", "batch", "run", "load", "--detach")
    server = site.start("queue-service", "web", "--port", 0)
    address = urlsplit(server.stdout.readline().split()[-1])
    browser.get(f"http://{address.netloc}{progress_path(service, 1)}")
    site.wait_for_notes()
    site.signal_all(server, signal.SIGKILL)
    wait_for_words(browser, "cannot be updated")
    site.raise_flag("restarted")
    site.start("queue-service", "web", "--port", address.port)
    wait_for_words(browser, "Completed 100 of 100.")
    assert "cannot be updated" not in words(browser)
    assert ledger() == list(range(100))
