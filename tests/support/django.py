"""Runs a Django project's manage.py, on this Python or on the one that has Django 6."""

import json
import os
import subprocess
import sys
from pathlib import Path

import django
import pytest

ROOT = Path(__file__).parents[2]
PROJECT = ROOT / "tests/contrib/django_project"
#: `make test` installs it, if it finds Python 3.12 or later.
_BESIDE = ROOT / ".venv/django6/bin/python"
DJANGO_6 = sys.executable if django.VERSION >= (6,) else _BESIDE if _BESIDE.exists() else None
NO_DJANGO_6 = "the tests on Django 6, which needs Python 3.12 or later"


def python_with_django_6():
    return DJANGO_6 or pytest.skip(NO_DJANGO_6)


def manage(url, *arguments, python=sys.executable, project=PROJECT, database=None, **environment):
    """`database` is added to the settings of the default database."""
    environment |= {
        "SITE_DATABASE_URL": url,
        "SITE_DATABASE_SETTINGS": json.dumps(database or {}),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), environment.get("PYTHONPATH")])),
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    command = [python, project / "manage.py", *map(str, arguments)]
    return subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)


def assert_tests_pass(done):
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stderr.rstrip().partition("\nOK")[1], done.stderr
    assert "Ran 0 tests" not in done.stderr
