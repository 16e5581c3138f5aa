"""The example sites pass their own tests, on each database."""

import subprocess
from pathlib import Path

import pytest

from tests.support.asynchronous import async_url
from tests.support.site import BIN

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(("name", "spelling"), [("flask_site", str), ("fastapi_site", async_url)])
def test_a_site_passes_its_tests(name, spelling, url):
    environment = {
        "TEST_DATABASE_URL": spelling(url),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [BIN / "pytest", "-p", "no:cacheprovider"]
    done = subprocess.run(
        command, cwd=EXAMPLES / name, env=environment, capture_output=True, text=True
    )
    assert " 3 passed" in done.stdout, done.stdout + done.stderr
