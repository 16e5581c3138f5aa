"""Lets a test see what a site does, and stop it at a chosen moment, through files."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

HERE = Path(__file__).parent
URL = os.environ["SITE_DATABASE_URL"]
TICK = 500


def has(flag):
    return (HERE / flag).exists()


def note(*words):
    with open(HERE / "notes", "a") as notes:
        notes.write(" ".join(map(str, words)) + "\n")


def reach(moment, n):
    """The flag `kill-MOMENT-N` kills this process once, and `hold-MOMENT-N` holds it until "go"."""
    with suppress(FileNotFoundError):
        (HERE / f"kill-{moment}-{n}").unlink()
        note("killed")
        os.kill(os.getpid(), signal.SIGKILL)
    if has(f"hold-{moment}-{n}") and not has("go"):
        note("held", os.getpid())
        while not has("go"):
            time.sleep(0.01)
