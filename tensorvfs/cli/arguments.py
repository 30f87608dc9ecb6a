"""The arguments and options that several file commands share."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import click
from click.shell_completion import CompletionItem

from tensorvfs.cli.global_options import apply_global_options
from tensorvfs.errors import OpError
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api.options import parse_size

Command = TypeVar("Command", bound=Callable[..., Any])

_MOST_COMPLETIONS = 1000
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


class _Uri(click.ParamType[str]):
    name = "uri"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return str(value)

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        # Bash splits s3://bucket at the colon, and wants back only what follows it.
        words = os.environ.get("COMP_WORDS", "")
        split = re.search(rf"(\S+)\s:\s{re.escape(incomplete)}(?:\s|$)", words)
        scheme = f"{split[1]}:" if split and incomplete.startswith("//") else ""
        if "://" not in scheme + incomplete:
            return [CompletionItem(incomplete, type="file")]
        with suppress(OpError, click.BadParameter):
            apply_global_options(ctx)
        names = _completions(scheme + incomplete)
        if len(names) == 1 and names[0].endswith("/"):
            names += _completions(names[0])  # A sole match would get a space after it.
        return [CompletionItem(name.removeprefix(scheme)) for name in names]


def _completions(start: str) -> list[str]:
    folder, _, prefix = start.rpartition("/")
    names = []
    with suppress(OpError):
        location = Location.of(f"{folder}/")
        for name, statistics in location.filesystem.scan(location.path, prefix=prefix):
            if re.fullmatch(r"[\w@%+=:,.-]+", name):  # The shell inserts these without quoting.
                names.append(f"{folder}/{name}{'/' * statistics.is_directory}")
            if len(names) == _MOST_COMPLETIONS:
                break
    return sorted(names)


URI = _Uri()
"""A URI or local path, as text, with shell completion."""


def size(text: str) -> int:
    """Read ``4096`` or ``8MiB``, perhaps with a minus sign."""
    return -parse_size(text[1:]) if text.startswith("-") else parse_size(text)


def age(text: str) -> float:
    """Read ``90s``, ``15m``, ``2h``, ``7d`` or ``1w`` as seconds."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text.strip())
    if not match:
        raise ValueError(f"{text!r} is not an age such as 90s, 15m, 2h, 7d or 1w")
    return float(match[1]) * _SECONDS[match[2]]


def moment(text: str) -> int:
    """Read an age, or an ISO 8601 date or time, as nanoseconds since 1970. Zones are optional."""
    from datetime import datetime

    with suppress(ValueError, OverflowError):
        return time.time_ns() - round(age(text) * 1e9)
    try:
        # `tvfs stat` prints a space before the zone.
        parsed = datetime.fromisoformat(re.sub(r" (?=[+-]\d\d:?\d\d$)", "", text.strip().upper()))
        seconds, if_repeated = parsed.timestamp(), parsed.replace(fold=1).timestamp()
    except (ValueError, OverflowError, OSError):
        raise ValueError(
            f"{text!r} is neither an age such as 90s, 2h or 7d, nor a time such as 2025-03-01, "
            "'2025-03-01 14:30' or 2025-03-01T14:30:00Z"
        ) from None
    if if_repeated > seconds:
        both = (parsed.replace(fold=fold).astimezone().isoformat() for fold in (0, 1))
        raise ValueError(f"the clocks went back, so {text!r} came twice; write {' or '.join(both)}")
    return round(seconds * 1e6) * 1000


exclude_option = click.option(
    "--exclude",
    multiple=True,
    metavar="PATTERN",
    help="Leave out what matches this .gitignore pattern, such as '*.tmp' or 'logs/old'. A "
    "pattern that starts with ! makes an exception. Repeatable.",
)
include_option = click.option(
    "--include",
    multiple=True,
    metavar="PATTERN",
    help="Take only the files that match this pattern, or lie in a folder that does. Repeatable.",
)
jobs_option = click.option(
    "-j", "--jobs", type=click.IntRange(1, 1024), metavar="N", help="Work on N files at once."
)
version_option = click.option(
    "--version-id",
    metavar="ID",
    help="Read this version of the file. `tvfs ls --versions` shows the ids.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
human_option = click.option(
    "-h", "--human-readable", "human", is_flag=True, help="Print sizes with units, as in 1.5 GiB."
)


def recursive_option(description: str) -> Callable[[Command], Command]:
    """Return ``-r``, with the spellings that other tools have taught people."""
    return click.option("-r", "-R", "--recursive", is_flag=True, help=description)
