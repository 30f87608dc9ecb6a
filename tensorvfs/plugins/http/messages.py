"""Requests and responses."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any

from tensorvfs.base.threads import Cancellation, cancellations, check_interruptions
from tensorvfs.filesystem_api.errors import CancelledError
from tensorvfs.filesystem_api.files import Bytes

_STATUS_LINE = re.compile(r"HTTP/[\d.]+ (\d{3})")
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-(\d+)|\*)/(\d+)")


def _not_yet_interrupted() -> tuple[Cancellation, ...]:
    """A request that is made after an interruption cleans up, and has to go through."""
    return tuple(each for each in cancellations() if not each.is_interrupted)


@dataclass
class Request:
    """What is asked, over all its attempts. Each service adds what it is asked of."""

    method: str
    _: KW_ONLY
    headers: dict[str, str] = field(default_factory=dict)
    body: Bytes = field(default=b"", repr=False)
    cancelled: threading.Event | None = None
    """Set this to make the request give up."""
    part_of: tuple[Cancellation, ...] = field(default_factory=_not_yet_interrupted, repr=False)
    """It gives up too when one of these is interrupted."""
    is_slow: bool = False
    """The server may work on it for minutes before it answers."""
    is_download: bool = False
    """Its answer is known to fill the buffer that it is given."""
    attempts: int = 0
    origin: str = ""
    """The scheme, host and port that the last attempt went to."""

    @property
    def may_have_run_before(self) -> bool:
        """Whether an earlier attempt, whose answer was lost, may have taken effect."""
        return self.attempts > 1

    @property
    def is_wanted(self) -> bool:
        is_cancelled = self.cancelled and self.cancelled.is_set()
        return not (is_cancelled or any(each.is_interrupted for each in self.part_of))

    def check_wanted(self) -> None:
        check_interruptions(self.part_of)
        if not self.is_wanted:
            raise CancelledError("the request was cancelled")


class Headers(dict[str, str]):
    """A response's headers. Names are held in lower case, and found in any."""

    def __init__(self, lines: Iterable[str] = ()) -> None:
        self._parts = [line.partition(":") for line in lines if ":" in line]
        super().__init__((name.lower(), value.strip()) for name, _, value in self._parts)

    def as_spelt(self) -> list[str]:
        """Return the names in the server's own case."""
        return [name for name, _, _ in self._parts]

    def __getitem__(self, name: str) -> str:
        return super().__getitem__(name.lower())

    def get(self, name: str, default: Any = "") -> str:
        return super().get(name.lower(), default)

    def time(self, name: str) -> float | None:
        """Return a date in seconds since 1970, if the header holds one."""
        try:
            return parsedate_to_datetime(self.get(name)).timestamp()
        except (ValueError, OverflowError):
            return None


@dataclass
class Response:
    """An answer. ``code`` and ``message`` are the service's own words for a failure."""

    status: int
    headers: Headers
    body: bytes = field(default=b"", repr=False)
    received: int = 0
    """How many bytes of the body came, also if they went elsewhere than to ``body``."""
    code: str = ""
    message: str = ""

    @classmethod
    def parse(cls, head: bytes) -> Response | None:
        """Read a status line and headers, after any interim ones. None unless they are whole."""
        text = head.decode(errors="surrogateescape").replace("\r\n", "\n")
        for block in text.split("\n\n")[:-1]:
            if (match := _STATUS_LINE.match(block)) and int(match[1]) >= 200:
                return cls(int(match[1]), Headers(block.split("\n")[1:]))
        return None

    @property
    def is_ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def range(self) -> tuple[int, int] | None:
        """The first and last byte of the file that the body holds, if the response tells."""
        if self.status == 200:
            return None if self.total_length is None else (0, self.total_length - 1)
        match = _CONTENT_RANGE.fullmatch(self.headers.get("Content-Range"))
        return (int(match[1]), int(match[2])) if match and match[1] else None

    @property
    def total_length(self) -> int | None:
        """The length of the whole file, if the response tells."""
        if self.status == 200:
            length = self.headers.get("Content-Length")
            return int(length) if length.isdecimal() else None
        match = _CONTENT_RANGE.fullmatch(self.headers.get("Content-Range"))
        return int(match[3]) if match else None
