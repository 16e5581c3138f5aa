"""Headless Chromium, and a real server on loopback for it to visit."""

import itertools
import os
import shutil
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection

from selenium import webdriver
from werkzeug import Request, Response
from werkzeug.serving import WSGIRequestHandler, make_server

from tests.support.servers import require
from tests.support.waiting import wait_until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
DRIVER = shutil.which("chromedriver")
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--disable-dev-shm-usage"),
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
]


def chromium(script=""):
    """`script` runs at the start of every page."""
    require(CHROMIUM and DRIVER, "chromium or chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    options.accept_insecure_certs = True  # Our HTTPS proxy signs its own.
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in FLAGS:
        options.add_argument(flag)
    browser = webdriver.Chrome(options, webdriver.ChromeService(DRIVER))
    browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": script})
    return browser


def reset(browser):
    """Sign out, and fail if a script has thrown or the content security policy was breached."""
    browser.execute_cdp_cmd("Network.clearBrowserCookies", {})
    faults = ("javascript", "security")
    assert [entry for entry in browser.get_log("browser") if entry["source"] in faults] == []


def words(browser):
    return " ".join(browser.execute_script("return document.body?.innerText ?? ''").split())


def wait_for_words(browser, wanted):
    wait_until(lambda: wanted in words(browser))


def emulate(browser, width, height, scheme="light", scale=1):
    metrics = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})


class _Handler(WSGIRequestHandler):
    timeout = 3  # Chromium opens connections that it may never use, and closing waits for them


@contextmanager
def serving(app, *, https=False):
    """Yields the server's URL."""
    options = {"request_handler": _Handler, "ssl_context": "adhoc" if https else None}
    server = make_server("127.0.0.1", 0, app, threaded=True, **options)
    server.daemon_threads = False  # closing it then waits for the requests in flight
    thread = threading.Thread(target=server.serve_forever, args=[0.01])
    thread.start()
    try:
        yield f"http{'s' * https}://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        thread.join()


def balancer(ports):
    """A reverse proxy for HTTPS, which sends each request to the next of these ports in turn."""
    turns = itertools.cycle(ports)

    @Request.application
    def forward(request):
        headers = dict(request.headers) | {"X-Forwarded-Proto": "https"}
        with closing(HTTPConnection("127.0.0.1", next(turns))) as server:
            server.request(request.method, request.environ["RAW_URI"], request.get_data(), headers)
            answer = server.getresponse()
            return Response(answer.read(), answer.status, answer.getheaders())

    return forward
