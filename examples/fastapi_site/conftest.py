"""The site reads its settings when it is imported, so they are replaced before that."""

import os
from tempfile import TemporaryDirectory

folder = TemporaryDirectory()
default = f"sqlite+aiosqlite:///{folder.name}/test.db"
os.environ["SITE_FOLDER"] = folder.name
os.environ["SITE_DATABASE_URL"] = os.environ.get("TEST_DATABASE_URL", default)


def pytest_unconfigure():
    folder.cleanup()
