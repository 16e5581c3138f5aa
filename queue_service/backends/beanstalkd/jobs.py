"""How an item is written as a job.

A job's body is `qs1`, a `Header` in JSON, a newline and the payload. Any other body is taken as a
bare payload from another producer. A body cannot be changed, so to store an error or an attempt we
put a new job and then delete the old one.
"""

import re
import zlib
from contextlib import suppress
from typing import NamedTuple, Self

import greenstalk
import msgspec
from msgspec.structs import replace

from queue_service.backends.records import KEPT_ERRORS, StoredError
from queue_service.errors import UsageError

#: The prefixes of the tubes that hold a queue's failed items and its pause.
FAILED, PAUSE = "qs;failed;", "qs;pause;"
#: A new payload leaves this many bytes of a job free, for the header and the end of an error.
HEADER_ROOM = 512
#: beanstalkd runs lower numbers first, and has no negative ones. This is our priority 0.
NORMAL_PRIORITY = 2**31 - 1
#: An item's id is the id of its first job, and then seven digits of a checksum of that job's body.
#: So it names another item neither in a SQL database nor after a restart that reuses job ids.
ID_FACTOR = 10**7

_MARK = b"qs1"
_LONGEST_NAME = 200 - len(FAILED)
_NAME = re.compile(rf"(?!-|qs;)[A-Za-z0-9+/;.$_()-]{{1,{_LONGEST_NAME}}}")


class Header(msgspec.Struct, omit_defaults=True, frozen=True):
    created: int = 0
    #: The item's id, unless this is its first job.
    id: int = 0
    attempts: int = 0
    suspicion: int = 0
    errors: tuple[StoredError, ...] = ()
    #: Another producer's payload is compressed if it leaves no room for a header.
    compressed: bool = False


_decode_header = msgspec.json.Decoder(Header).decode
_NO_HEADER = Header()


class Job(NamedTuple):
    raw: greenstalk.Job[bytes]
    stats: greenstalk.StatsJob
    item_id: int
    header: Header
    payload: bytes

    @classmethod
    def of(cls, raw: greenstalk.Job[bytes], stats: greenstalk.StatsJob) -> Self:
        return cls(raw, stats, *read(raw))

    @property
    def attempts(self) -> int:
        """A claim by hand is counted by kicking the job, which keeps its place in the tube."""
        return self.header.attempts + self.stats["kicks"]

    @property
    def lapses(self) -> int:
        """For a job that we have just reserved, how many earlier holders vanished."""
        return max(0, self.stats["reserves"] - self.stats["releases"] - self.stats["buries"] - 1)

    @property
    def claims(self) -> int:
        """This grows with each claim, except one that a runner gives back untouched."""
        return self.stats["reserves"] - self.stats["releases"] + self.stats["kicks"]

    def created(self, now: int) -> int:
        return self.header.created or now - self.stats["age"] * 10**6


def is_tube_name(queue: str) -> bool:
    return bool(_NAME.fullmatch(queue))


def check_tube_name(queue: str) -> None:
    if not is_tube_name(queue):
        raise UsageError(
            f"beanstalkd cannot keep a queue named {queue!r}. Use at most {_LONGEST_NAME} of the"
            " characters A-Z a-z 0-9 - + / ; . $ _ ( ), and start with neither '-' nor 'qs;'."
        )


def first_id(job_id: int, body: bytes) -> int:
    return job_id * ID_FACTOR + zlib.crc32(body) % ID_FACTOR


def read(raw: greenstalk.Job[bytes]) -> tuple[int, Header, bytes]:
    """The item's id, its header and its payload."""
    if raw.body.startswith(_MARK):
        text, _, payload = raw.body[len(_MARK) :].partition(b"\n")
        with suppress(msgspec.DecodeError, UnicodeDecodeError, zlib.error):
            header = _decode_header(text)
            payload = zlib.decompress(payload) if header.compressed else payload
            return header.id or first_id(raw.id, raw.body), header, payload
    return first_id(raw.id, raw.body), _NO_HEADER, raw.body


def write(header: Header, payload: bytes) -> bytes:
    return b"%b%b\n%b" % (_MARK, msgspec.json.encode(header), payload)


def write_within(size: int, header: Header, payload: bytes) -> bytes | None:
    """Drop errors, the first and the latest last, until the body fits. None if it never does."""
    header = replace(header, compressed=len(payload) > size - HEADER_ROOM)
    payload = zlib.compress(payload) if header.compressed else payload
    errors = list(header.errors)
    del errors[1 : max(1, len(errors) - KEPT_ERRORS + 1)]
    while len(body := write(replace(header, errors=tuple(errors)), payload)) > size:
        if len(errors) > 1:
            del errors[1 if len(errors) > 2 else 0]
        elif errors and len(text := errors[0].text) > 8:
            # The end of a traceback names the exception.
            errors[0] = replace(errors[0], text="…" + text[len(text) // 4 :])
        else:
            return None
    return body
