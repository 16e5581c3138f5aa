"""The frameworks that `test_guarantees.py` runs on. To add one, write its site and list it here.

A site is one file in `sites/`, which is copied to `jobs.py` and run in processes of its own. Its
database, `$SITE_DATABASE_URL`, has the table `ledger (n)`. In its framework's own way, it declares:

- the worker "credit", with `backoff=0`, which in its item's transaction calls
  `reach("before", n)`, adds `n` to the ledger, enqueues `n + 1000` for "echo", and calls
  `reach("after", n)`;
- the worker "echo", with `backoff=0`, which adds its `n` in its item's transaction;
- the hook "credit_tick", due once a year, which does the same as "credit" for `TICK`;
- the operation "credit_rows" of `numbers: list[int]`, which does the same for each, as a row;
- if `has("beat")`, the hook "beat", due every 0.2 s, which reads the ledger on the app's own
  connection, outside any transaction of ours, and then calls `note("beat")`.

Run as a script with a number, it adds that number and enqueues it for "echo" in one transaction of
its own, as a view would, and rolls that back if the number is negative.
"""

import shutil
from pathlib import Path

from tests.support.site import Site

SITES = Path(__file__).parent / "sites"


class FrameworkSite(Site):
    #: The name of its file in `sites/`.
    source: str

    def __init__(self, folder, url):
        super().__init__(folder, url)
        shutil.copy(SITES / self.source, self.app)
        shutil.copy(SITES / "probes.py", folder)

    def start(self, program, *arguments, **options):
        environment = {"SITE_DATABASE_URL": self.url, "PYTHONDONTWRITEBYTECODE": "1"}
        return super().start(program, *arguments, env=environment, **options)


class FlaskSite(FrameworkSite):
    source = "flask_site.py"


class AsyncioSite(FrameworkSite):
    source = "asyncio_site.py"


class DjangoSite(FrameworkSite):
    source = "django_site.py"

    def __init__(self, folder, url):
        super().__init__(folder, url)
        shutil.copy(SITES.parent / "django_project/databases.py", folder)


FRAMEWORKS = {"flask": FlaskSite, "django": DjangoSite, "asyncio": AsyncioSite}
