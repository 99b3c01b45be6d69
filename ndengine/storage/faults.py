"""How generated code reports data that it must refuse, without a return to Python for each check.

A check writes a record of three float64: the number of a message, and two values to show in it.
The runtime stops at a record whose number is not zero. A GPU keeps one record, which the host reads
when it next has to wait for that GPU anyway.
"""

from __future__ import annotations

import struct
from typing import NoReturn

from ndengine.errors import IndexingError

FIELDS = 3

_messages = [""]


def declare(message: str) -> int:
    """The number of a message, which has a `{}` for each of the two values."""
    _messages.append(message)
    return len(_messages) - 1


def fail(number: float, *values: float) -> NoReturn:
    """Raise the error that the fields of a record describe."""
    shown = (int(x) if x.is_integer() and abs(x) < 2**53 else f"{x:.7g}" for x in values)
    raise IndexingError(_messages[int(number)].format(*shown))


def report(record: bytes) -> NoReturn:
    """Raise the error that a record describes."""
    fail(*struct.unpack(f"{FIELDS}d", record))
