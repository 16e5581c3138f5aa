"""The temporary folders that hold `memory://` databases."""

import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

_shared_folders: Iterator[str] | None = None


@contextmanager
def sharing_memory() -> Iterator[None]:
    """Within this, forked children that import the same app get the same `memory://` databases."""
    global _shared_folders
    root = os.path.join(tempfile.gettempdir(), f"queue-service-{os.urandom(12).hex()}")
    _shared_folders = (os.path.join(root, str(number)) for number in itertools.count())
    try:
        yield
    finally:
        _shared_folders = None
        shutil.rmtree(root, ignore_errors=True)


class MemoryFolder:
    """Unless the folder is shared, it is deleted together with this object."""

    def __init__(self) -> None:
        if _shared_folders:
            self.path = next(_shared_folders)
            os.makedirs(self.path, 0o700, exist_ok=True)
        else:
            self.path = tempfile.mkdtemp(prefix="queue-service-")
            weakref.finalize(self, _remove, self.path, os.getpid())


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
