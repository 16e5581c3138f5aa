"""The entry points of the commands, which import the package with the garbage collector off.

Importing makes little garbage, and looking for it takes a tenth of an empty run. This module is
outside the package because importing any part of that imports nearly all of it.
"""

import gc
from pkgutil import resolve_name


def queue_cron() -> None:
    _launch("queue_service.cli.run:queue_cron")


def queue_service() -> None:
    _launch("queue_service.cli.main:main")


def _launch(name: str) -> None:
    gc.disable()
    command = resolve_name(name)
    gc.freeze()
    gc.enable()
    command()
