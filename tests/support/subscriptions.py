"""The subscriptions example, copied out of the checkout and run by its real commands."""

import shutil
import subprocess
from pathlib import Path

from tests.support.site import BIN

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "subscriptions"


class Subscriptions:
    def __init__(self, folder, url=None, programs=BIN):
        self.folder = folder / "site"
        self._programs = programs
        self._environment = {"SITE_DATABASE_URL": url} if url else {}
        self.folder.mkdir()
        for file in EXAMPLE.glob("*.py"):
            shutil.copy(file, self.folder)

    def script(self, name, *arguments):
        return self._run("python", self.folder / name, *arguments)

    def command(self, program, *arguments):
        return self._run(program, "--app", self.folder / "jobs.py", *arguments)

    def notified(self):
        """The address in each notice, in order."""
        notices = self.folder.glob("outbox/*.txt")
        return sorted(notice.read_text().split()[1].rstrip(",") for notice in notices)

    def summaries(self):
        return [each.read_text().strip() for each in self.folder.glob("outbox/admin/*.txt")]

    def _run(self, program, *arguments):
        command = [self._programs / program, *map(str, arguments)]
        done = subprocess.run(
            command, cwd="/", env=self._environment, capture_output=True, text=True
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout


def addresses(numbers):
    return sorted(f"member{number}@example.org" for number in numbers)
