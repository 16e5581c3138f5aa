"""Opens a source's file, and words a fault in it for an operator and for the file's owner."""

import codecs
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from queue_service.batch.sources.base import SourceError

#: In characters. It bounds the memory that one row takes.
LONGEST_ROW = 2**22
#: In bytes. It holds for the contents of a workbook's archive, and again for the text of its rows.
LARGEST_WORKBOOK = 500_000_000
TOO_LARGE = f"unpacks to over {LARGEST_WORKBOOK // 10**6} MB. Split it into smaller workbooks."
#: Among a workbook's cells, this stands for a formula whose result was never saved.
NO_RESULT = "\0="

ZIP = "a workbook or another ZIP archive"
OLD_WORKBOOK = "a workbook in the old .xls format or with a password"
UTF_16 = "UTF-16 text"
_SIGNATURES = {
    b"PK\x03\x04": ZIP,
    b"\xd0\xcf\x11\xe0\xa1\xb1": OLD_WORKBOOK,
    b"\x1f\x8b\x08": "compressed with gzip",
    b"%PDF-": "a PDF document",
    codecs.BOM_UTF16_LE: UTF_16,
    codecs.BOM_UTF16_BE: UTF_16,
}


class FileFault(Exception):
    """Something that the file's owner can correct. `problem` goes on from the file's name."""

    def __init__(self, problem: str, *, row: int | None = None, option: str = "") -> None:
        super().__init__(f" {problem}" if row is None else f", row {row}, {problem}")
        #: What the programmer could do instead. The file's owner is not told.
        self.option = option


@contextmanager
def opened(folder: Path, path: Path) -> Iterator[BinaryIO]:
    """Within this, a `FileFault` becomes a `SourceError` that names the file."""
    whole = folder / path
    try:
        if not stat.S_ISREG(whole.stat().st_mode):
            raise SourceError(f"{whole} is not a file that can be read twice. Save it first.")
        with open(whole, "rb") as file:
            yield file
    except FileFault as fault:
        message = f"{path}{fault} {fault.option}".rstrip()
        raise SourceError(message, reason=f"The file{fault}") from None
    except OSError as error:
        raise SourceError(
            f"Cannot read {whole}: {error.strerror}. Every host that runs the batch needs it."
        ) from None


def kind_of(start: bytes) -> str | None:
    """Say what a file is, if its first bytes tell. This is only for the message of a refusal."""
    return next((kind for mark, kind in _SIGNATURES.items() if start.startswith(mark)), None)
