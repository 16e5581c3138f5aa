"""Words that the commands and the web pages share."""

import msgspec

from queue_service.backends.records import State

#: What `ItemInfo.moment` is in each state.
MOMENTS: dict[State, str] = {
    "waiting": "Due since",
    "delayed": "Due",
    "leased": "Lease ends",
    "failed": "Failed",
    "done": "Done",
    "cancelled": "Cancelled",
    "expired": "Expired",
}


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def indented(json: str) -> str:
    """A stored payload laid out for reading or, if it is damaged, as it is."""
    try:
        return msgspec.json.format(json)
    except (msgspec.DecodeError, RecursionError):
        return json
