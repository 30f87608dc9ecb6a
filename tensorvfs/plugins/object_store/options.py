"""The options that every object store has."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

from tensorvfs.filesystem_api import ByteSize, EnvironmentVariable, Option
from tensorvfs.filesystem_api.errors import InvalidArgumentError
from tensorvfs.plugins.http.client import CLIENT_OPTIONS, DAY
from tensorvfs.plugins.object_store.store import LARGEST_PART, SMALLEST_PART

MIB = 1 << 20
_ENDPOINT = re.compile(r"https?://([\w.-]+|\[[\da-fA-F:.]+\])(:\d{1,5})?(/[\w./~-]*)?", re.ASCII)

_COMMON = (
    *CLIENT_OPTIONS,
    Option("connect_timeout", float, 5.0, "Seconds to connect.", minimum=0.001, maximum=DAY),
    Option(
        "request_timeout",
        float,
        20.0,
        "Seconds of silence after which a request has stalled.",
        minimum=0.001,
        maximum=DAY,
    ),
    Option("max_attempts", int, None, "A limit on attempts that make no progress.", minimum=1),
    Option("parallelism", int, 32, "Requests in flight for one job.", minimum=1, maximum=1024),
    Option("read_size", ByteSize, 8 * MIB, "Bytes in one ranged read.", minimum=1),
    Option(
        "part_size",
        ByteSize,
        8 * MIB,
        "Bytes in each of an upload's first parts; later ones grow.",
        minimum=SMALLEST_PART,
        maximum=LARGEST_PART,
    ),
    Option("upload_memory", ByteSize, 192 * MIB, "Memory for all uploads together.", minimum=0),
    Option("stat_cache_seconds", float, 0.0, "How long to keep statistics; 0 is off.", minimum=0),
    Option("stat_cache_entries", int, 1024, "How many statistics to keep.", minimum=0),
    Option("block_cache_size", ByteSize, 0, "Memory for blocks read; 0 is off.", minimum=0),
    Option("block_size", ByteSize, 4 * MIB, "Bytes in a block of that cache.", minimum=0),
)


def common_options(**environment: tuple[str | EnvironmentVariable, ...]) -> tuple[Option, ...]:
    """Return the shared options, with the variables that one service's users set for them."""
    return tuple(replace(each, environment=environment.get(each.name, ())) for each in _COMMON)


def scaled(factor: float, kind: type = float) -> Callable[[str], object]:
    """Return the conversion of a variable that counts in another unit."""
    return lambda text: kind(float(text) * factor)


def checked_endpoint(text: str | None) -> str | None:
    """Return an endpoint as a whole URL."""
    if not text:
        return None
    url = text.strip().rstrip("/") if "://" in text else f"https://{text.strip().rstrip('/')}"
    if not _ENDPOINT.fullmatch(url):
        # The value is left out of the message, since it may hold a password.
        raise InvalidArgumentError(
            "option 'endpoint' must be a URL such as https://host:9000, with no user or query"
        )
    return url
