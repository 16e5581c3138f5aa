"""An operator's work in headless Chromium, in each of the ways in which the app is deployed."""

import os
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from selenium.webdriver import ActionChains, Keys

from queue_service import QueueService
from queue_service.web import progress_path
from tests.support import browser as support
from tests.support.browser import wait_for_words, words
from tests.support.operating import failed_item
from tests.support.servers import free_port
from tests.support.site import BIN
from tests.support.waiting import wait_until
from tests.web.sites import jobs

SITES = Path(jobs.__file__).parent
STANDALONE = f"queue-service --app {SITES}/standalone.py web --token t --port"
#: For each deployment: its database, its command without the port, and how many processes run.
DEPLOYMENTS = {
    "standalone-sqlite": ("sqlite", STANDALONE, 1),
    "https-mysql": ("mysql", STANDALONE, 2),
    "flask-postgresql": ("postgresql", "flask --app flask_site run --port", 1),
    "fastapi-mysql": ("mysql", "uvicorn fastapi_site:app --port", 1),
    "django-postgresql": ("postgresql", f"python {SITES}/django_site.py runserver --noreload", 1),
}
#: For what happens in the browser alone, one deployment is enough.
only_standalone = pytest.mark.parametrize("deployment", ["standalone-sqlite"], indirect=True)
#: A page refreshes only when the test calls `refresh`.
MANUAL_REFRESH = """
const wait = setTimeout;
window.setTimeout = (then, ms) => (ms === 5000 ? (window.refresh = then) : wait(then, ms));
"""
#: After this many seconds, a second click is no longer a part of the first.
DOUBLE_CLICK = 0.5


@pytest.fixture(scope="module")
def chromium():
    with support.chromium(MANUAL_REFRESH) as browser:
        yield browser


@contextmanager
def web_process(command, port, url, folder):
    def is_listening():
        assert process.poll() is None, (folder / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    program, *arguments = command.split()
    environment = os.environ | {"DATABASE": url, "PYTHONPATH": str(SITES)}
    with (folder / "log").open("a") as log:
        options = {"cwd": folder, "env": environment, "stdout": log, "stderr": log}
        process = subprocess.Popen([BIN / program, *arguments, str(port)], **options)
    try:
        wait_until(is_listening)
        yield process
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module", params=DEPLOYMENTS)
def deployment(request, servers, tmp_path_factory):
    database, command, count = DEPLOYMENTS[request.param]
    folder, ports = tmp_path_factory.mktemp("site"), [free_port() for _ in range(count)]
    with ExitStack() as stack:
        url = f"sqlite:///{folder}/site.db"
        if database != "sqlite":
            url = servers(database).create_database()
            stack.callback(servers(database).drop_database, url)
        processes = [stack.enter_context(web_process(command, n, url, folder)) for n in ports]
        host = f"http://127.0.0.1:{ports[0]}"
        if count > 1:
            host = stack.enter_context(support.serving(support.balancer(ports), https=True))
        has_token = command == STANDALONE
        yield SimpleNamespace(
            url=url,
            folder=folder,
            processes=processes,
            root=host if has_token else f"{host}/queues",
            sign_in=f"{host}/?token=t" if has_token else f"{host}/sign-in",
            has_token=has_token,
        )


@pytest.fixture
def service(deployment):
    with jobs.register(QueueService(deployment.url)) as service:
        service.backend.clear()
        yield service


@pytest.fixture
def browser(chromium, deployment, service):
    """It is signed in, and on the first page."""
    support.emulate(chromium, 1100, 800)
    chromium.get(deployment.sign_in)
    yield chromium
    chromium.execute_script("sessionStorage.clear()")
    chromium.get("about:blank")
    support.reset(chromium)


@pytest.fixture
def visit(browser, deployment):
    return lambda path: browser.get(deployment.root + path)


def control(browser, label):
    path = f'//*[self::button or self::a or self::input][@aria-label="{label}"'
    return browser.find_element("xpath", f'{path} or normalize-space()="{label}"]')


def wait_for_page(browser, wanted):
    wait_for_words(browser, wanted)
    wait_until(lambda: browser.execute_script("return document.readyState") == "complete")


def type_keys(browser, *keys):
    ActionChains(browser).send_keys(*keys).perform()


def focused(browser):
    script = "const e = document.activeElement; return e.ariaLabel ?? e.innerText"
    return browser.execute_script(script)


def press(browser, label, most_tabs=20):
    """Reach a control with the Tab key, and press Enter on it."""
    for _ in range(most_tabs):
        type_keys(browser, Keys.TAB)
        if focused(browser) == label:
            return type_keys(browser, Keys.ENTER)
    pytest.fail(f"The Tab key does not reach {label!r}")


def middle(element):
    box = element.rect
    return {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}


def click_at(browser, place, count=1):
    for kind in ("mousePressed", "mouseReleased"):
        event = {"type": kind, "button": "left", "clickCount": count, **place}
        browser.execute_cdp_cmd("Input.dispatchMouseEvent", event)


def refresh(browser):
    wait_until(lambda: browser.execute_script("return Boolean(window.refresh)"))
    browser.execute_script("const now = window.refresh; window.refresh = null; now()")
    wait_until(lambda: browser.execute_script("return Boolean(window.refresh)"))


def failed_ids(queue):
    return [item.item_id for item in queue.failed_items()]


@pytest.mark.parametrize("means", ["keyboard", "phone"])
def test_three_actions_lead_from_a_customers_name_to_a_retried_item(queue, browser, means):
    wanted = failed_item(queue, {"notes": "x" * 300, "customer": "Müller & Söhne"})
    other = failed_item(queue, {"customer": "Miller"})
    queue.create_items([{"customer": "Müller & Söhne"}] * 60)
    if means == "keyboard":
        type_keys(browser, "/", "müller & s")
    else:
        support.emulate(browser, 360, 640)
        control(browser, "Search items").send_keys("müller & s")
    type_keys(browser, Keys.ENTER)
    wait_for_page(browser, "Failed 1 item")
    assert browser.find_element("tag name", "mark").text == "Müller & S"
    if means == "keyboard":
        time.sleep(DOUBLE_CLICK)
        type_keys(browser, Keys.ENTER)
    else:
        place = middle(control(browser, f"Retry item {wanted}"))
        assert place["y"] < 640
        for kind, points in (("touchStart", [place]), ("touchEnd", [])):
            event = {"type": kind, "touchPoints": points}
            browser.execute_cdp_cmd("Input.dispatchTouchEvent", event)
    wait_for_words(browser, "Queued 1 item again.")
    assert failed_ids(queue) == [other]


def test_ticks_stay_on_their_items_after_going_back(queue, browser, visit):
    first, second, third = (failed_item(queue) for _ in range(3))
    visit("/queue?name=q")
    for item_id in (second, third):
        control(browser, f"Select item {item_id}").click()
    browser.execute_script("addEventListener('unload', () => {})")  # The page must load again.
    control(browser, f"#{third}").click()
    wait_for_page(browser, "Priority")
    later = [failed_item(queue) for _ in range(2)]
    browser.back()
    wait_for_page(browser, f"#{later[0]}")
    control(browser, "Delete selected").click()
    wait_for_page(browser, "Delete 2 items?")
    control(browser, "Delete 2 items").click()
    wait_for_page(browser, "Deleted 2 items.")
    assert failed_ids(queue) == [first, *later]
    browser.back()
    wait_for_words(browser, "Nothing is left to delete")


@only_standalone
def test_a_whole_page_is_selected_and_deleted_by_keyboard(queue, browser, visit):
    ids = [queue.create_item(n) for n in range(52)]
    visit("/queue?name=q")
    assert words(browser).count(" UTC") >= 50
    control(browser, f"Select item {ids[40]}").send_keys(Keys.ESCAPE)
    type_keys(browser, Keys.SPACE)
    press(browser, "Delete selected", most_tabs=2)
    wait_for_page(browser, "Delete 50 items?")
    press(browser, "Delete 50 items")
    wait_for_words(browser, "Deleted 50 items.")
    assert [item.item_id for item in queue.find_items()] == ids[:49:-1]


def test_a_double_click_is_one_click(service, queue, browser, visit, deployment):
    def click_twice(label, then):
        """The second half comes at once, and again on the next page as a slow hand's would."""
        browser.execute_script("sessionStorage.clear()")
        place = middle(control(browser, label))
        click_at(browser, place)
        click_at(browser, place, count=2)
        wait_for_page(browser, then)
        click_at(browser, middle(control(browser, again[label])), count=2)

    older, newer = failed_item(queue), failed_item(queue)
    again = {f"Retry item {newer}": f"Retry item {older}", "Run now": "Run now", "Cancel": "Resume"}
    visit("/queue?name=q&state=failed")
    click_twice(f"Retry item {newer}", then="Queued 1 item again.")
    visit("/schedules")
    click_twice("Run now", then="report ran.")
    batch_id = service.batch("Import").add_operation("endless").start()
    visit(f"/batches/{batch_id}")
    click_twice("Cancel", then="Resume")
    visit("/")
    assert failed_ids(queue) == [older]
    assert (deployment.folder / "runs").read_text() == "ran\n"
    assert service.batch_progress(batch_id).state == "cancelled"


def test_a_batch_runs_to_its_end_on_the_page_behind_its_link(service, browser, visit):
    batch_id = service.batch("Import").add_operation("brief").start()
    browser.delete_all_cookies()
    visit(progress_path(service, batch_id))
    wait_for_words(browser, "Finished.")
    assert service.batch_progress(batch_id).success


@pytest.mark.parametrize("deployment", ["standalone-sqlite", "https-mysql"], indirect=True)
def test_signing_in_works_behind_an_old_link_and_signing_out_ends_it(browser, visit, deployment):
    is_https = deployment.root.startswith("https:")
    assert {cookie["secure"] for cookie in browser.get_cookies()} == {is_https}
    press(browser, "Sign out")
    wait_for_page(browser, "Sign in to")
    visit("/failures?token=old")
    wait_until(lambda: browser.switch_to.active_element.tag_name == "input")
    type_keys(browser, "t", Keys.ENTER)
    wait_for_words(browser, "Nothing has failed")
    assert {cookie["secure"] for cookie in browser.get_cookies()} == {is_https}


@only_standalone
def test_two_taps_or_two_enters_are_one_even_across_pages(queue, browser, visit):
    ids = [failed_item(queue, "acme") for _ in range(2)]
    source = {"source": "Date.now = () => 1e12"}  # However slow this machine is, no time passes.
    script = browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", source)
    try:
        visit("/")
        type_keys(browser, "/", "acme", Keys.ENTER)
        wait_for_page(browser, "Failed 2 items")
        wait_until(lambda: focused(browser) == f"Retry item {ids[1]}")
        type_keys(browser, Keys.ENTER)
        visit("/queue?name=q")
        click_at(browser, place := middle(control(browser, "Pause")))
        wait_for_page(browser, "Resume")
        click_at(browser, place)
        visit("/")
    finally:
        browser.execute_cdp_cmd("Page.removeScriptToEvaluateOnNewDocument", script)
    assert (failed_ids(queue), queue.stats().paused) == (ids, True)


@only_standalone
def test_a_refresh_moves_neither_the_focus_nor_the_pointer_to_another_item(queue, browser, visit):
    first = failed_item(queue, "first")
    visit("/queue?name=q")
    button = control(browser, f"Retry item {first}")
    browser.execute_script("arguments[0].focus()", button)
    ActionChains(browser, duration=0).move_to_element(button).perform()
    place = middle(button)
    second = failed_item(queue, "second")
    refresh(browser)
    assert (middle(button), '"second"' in words(browser)) == (place, False)
    assert "Not refreshing" in words(browser)

    ActionChains(browser, duration=0).move_by_offset(-300, 0).perform()
    browser.execute_script("Date.now = () => 1e12")
    refresh(browser)
    assert '"second"' in words(browser)
    assert focused(browser) == f"Retry item {first}"
    click_at(browser, place)  # It was on its way as the rows moved.
    ActionChains(browser, duration=0).move_by_offset(-1, 0).perform()
    browser.execute_script("arguments[0].focus()", button)
    queue.discard_failed(first)
    refresh(browser)
    assert browser.switch_to.active_element.tag_name == "body"
    assert failed_ids(queue) == [second]


@only_standalone
def test_a_refresh_keeps_the_tab_and_waits_while_a_row_is_ticked(queue, browser, visit):
    first = failed_item(queue, "first")
    visit("/queue?name=q")
    queue.create_item("waiting")
    refresh(browser)
    assert "Waiting 1" in words(browser)
    box = control(browser, f"Select item {first}")
    box.send_keys(Keys.SPACE)
    second = failed_item(queue, "second")
    refresh(browser)
    assert '"second"' not in words(browser)
    box.send_keys(Keys.ENTER)
    wait_for_words(browser, "Queued 1 item again.")
    assert failed_ids(queue) == [second]


@only_standalone
def test_a_page_stops_saying_what_is_no_longer_so(service, queue, browser, visit, deployment):
    visit("/queue?name=q")
    control(browser, "Pause").click()
    wait_for_page(browser, "paused")
    queue.resume()
    refresh(browser)
    assert "paused" not in words(browser).lower()

    service.run_cron()
    visit("/")
    assert "healthy" in words(browser)
    browser.execute_script(
        "const real = AbortSignal.timeout; AbortSignal.timeout = () => real.call(AbortSignal, 200)"
    )
    [server] = deployment.processes
    server.send_signal(signal.SIGSTOP)
    try:
        refresh(browser)
    finally:
        server.send_signal(signal.SIGCONT)
    assert "cannot be updated" in words(browser)
    assert "healthy" not in words(browser)
