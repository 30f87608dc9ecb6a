"""The one path grammar: ``scheme://path``, with ``/`` between names and no special characters."""

from __future__ import annotations

import os
import posixpath
import re
import zlib
from typing import TypeAlias

PathLike: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]

SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+._-]*")
_URI = re.compile(rf"({SCHEME.pattern})://(.*)", re.DOTALL)
_UNFOLDABLE = re.compile(r"[/%*?[\\]")
_FOLDED = re.compile(r"%([0-9A-F]{2})")
_STAGING_NAME = re.compile(r"\.tvfs-[0-9a-f]{16}\.tmp")


def split_uri(uri: str) -> tuple[str, str]:
    """Split into the scheme (empty for a plain path) and all that follows ``://``."""
    match = _URI.fullmatch(uri)
    return (match[1], match[2]) if match else ("", uri)


def is_uri(text: str) -> bool:
    """Tell a URI from a path. What ``translate_name`` gives never starts with a scheme."""
    return _URI.fullmatch(text) is not None


def clean(path: str) -> str:
    """Drop repeated and trailing slashes and resolve ``.`` and ``..`` by name."""
    cleaned = posixpath.normpath(path)
    return "" if cleaned == "." else cleaned.replace("//", "/", 1)


def join(directory: str, name: str) -> str:
    """Put a name under a directory. Unlike ``os.path.join``, the directory is never dropped."""
    if not directory or directory.endswith("/"):
        return directory + name
    return f"{directory}/{name}"


def split(path: str) -> tuple[str, str]:
    """Split into the directory and the last name. The root is its own directory."""
    return posixpath.split(path.rstrip("/") or path[:1])


def is_within(path: str, directory: str) -> bool:
    """Tell whether a path is the directory or lies below it, by name."""
    return path == directory or path.startswith(join(directory, ""))


def fold(start: str, name: str) -> str:
    """Make a path whose first name holds any text, such as a host with a query, or an archive.

    The host derives a file's neighbours by editing the end of its path, so whatever follows the
    name in a URI has to come before it in the path. ``name`` is cleaned, and stays below the start.
    """
    escaped = _UNFOLDABLE.sub(lambda match: f"%{ord(match[0]):02X}", start)
    return escaped + clean(f"/{name}").rstrip("/")


def unfold(path: str) -> tuple[str, str]:
    """Give back the start and the name that ``fold`` made a path of."""
    escaped, _, name = path.partition("/")
    return _FOLDED.sub(lambda match: chr(int(match[1], 16)), escaped), name


def staging_path(path: str) -> str:
    """Return a fresh name beside ``path`` for content that is not published yet."""
    return join(split(path)[0], f".tvfs-{staging_tag(path)}{os.urandom(5).hex()}.tmp")


def staging_tag(path: str) -> str:
    """Return what a file shares with its staging names, by which its next writer can find those.

    Names that differ only in the digits of their extension, as shards do, have one tag.
    """
    name = split(path)[1]
    if is_staging(name):
        return name.removeprefix(".tvfs-")[:6]
    stem, extension = posixpath.splitext(name)
    return f"{zlib.crc32(os.fsencode(stem + re.sub('[0-9]', '', extension))) >> 8:06x}"


def is_staging(path: str) -> bool:
    """Tell whether ``staging_path`` made this name. The host keeps such names out of listings."""
    return path.endswith(".tmp") and _STAGING_NAME.fullmatch(path.rpartition("/")[2]) is not None
