"""The example site for Django passes its own tests, on each database."""

import json

from tests.contrib.django_project.databases import settings_for
from tests.support.django import ROOT, assert_tests_pass, manage


def test_the_site_passes_its_tests(url):
    options = {
        "project": ROOT / "examples/django_site",
        "SITE_DATABASE": json.dumps(settings_for(url)),
    }
    assert_tests_pass(manage(url, "test", "--noinput", **options))
