"""A file's own time in an object's metadata, under the name and in the forms that rclone uses."""

from __future__ import annotations

import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal

MTIME = "mtime"
GSUTIL_MTIME = "goog-reserved-file-mtime"
NAMES = MTIME, GSUTIL_MTIME

_SECOND = 10**9
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SECONDS = re.compile(r"-?[0-9]{1,10}(\.[0-9]{1,20})?")
_FRACTION = re.compile(r"\.([0-9]+)")


def format_seconds(nanoseconds: int) -> str:
    """Return the form for S3, as in ``1700000000.25``."""
    return f"{Decimal(nanoseconds).scaleb(-9).normalize():f}"


def parse_seconds(text: str) -> int | None:
    return int(Decimal(text).scaleb(9)) if _SECONDS.fullmatch(text) else None


def format_rfc3339(nanoseconds: int) -> str:
    """Return the form for GCS and Azure, as in ``2023-11-14T22:13:20.250000000Z``."""
    seconds, fraction = divmod(nanoseconds, _SECOND)
    return f"{_EPOCH + timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%S}.{fraction:09d}Z"


def parse_rfc3339(text: str) -> int | None:
    try:
        seconds = (datetime.fromisoformat(text) - _EPOCH) // timedelta(seconds=1)
    except (ValueError, TypeError):  # The latter has no time zone.
        return None
    fraction = _FRACTION.search(text)
    return seconds * _SECOND + (int(fraction[1][:9].ljust(9, "0")) if fraction else 0)
