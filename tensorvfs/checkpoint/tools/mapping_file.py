"""Reads a file of old and new names, as people type or export one."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterator

from tensorvfs.errors import InvalidArgumentError
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api.paths import PathLike

MAX_MAPPING_BYTES = 64 << 20

_ARROW = re.compile(r"\s*(?:-+>|=>|→)\s*")
_OLD_HEADINGS = {"old", "from", "source", "src", "before", "oldname"}
_NEW_HEADINGS = {"new", "to", "target", "dst", "after", "newname"}


def read_mapping(path: PathLike) -> dict[str, str]:
    """Read a JSON object, or lines of two names. Blank lines and ``#`` comments are skipped.

    A tab, ``->``, a comma, a semicolon, ``=`` or spaces part the names; quotes keep one together.
    """
    location = Location.of(path)
    content = location.read_bytes(MAX_MAPPING_BYTES + 1)
    mapping: dict[str, str] = {}
    try:
        if len(content) > MAX_MAPPING_BYTES:
            raise ValueError(f"it is larger than {MAX_MAPPING_BYTES >> 20} MiB, the limit")
        text = content.decode("utf-8-sig")
        for place, old, new in (
            _json_pairs(text) if text.lstrip()[:1] in ("{", "[") else _line_pairs(text)
        ):
            if mapping.setdefault(old, new) != new:
                raise ValueError(f"{place}: {old!r} already becomes {mapping[old]!r}")
        if not mapping:
            raise ValueError("it has no names")
    except (ValueError, csv.Error, RecursionError) as error:
        is_encoding = isinstance(error, UnicodeDecodeError)
        message = "it is not UTF-8 text; save it as that" if is_encoding else str(error)
        raise InvalidArgumentError(
            message, operation="read the mapping", uri=location.uri
        ) from error
    return mapping


def _json_pairs(text: str) -> Iterator[tuple[str, str, str]]:
    for number, pair in enumerate(json.loads(text, object_pairs_hook=list), 1):
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        if not is_pair or not all(isinstance(name, str) for name in pair):
            raise ValueError(f'entry {number} is not like "old": "new"')
        yield f"entry {number}", pair[0], pair[1]


def _line_pairs(text: str) -> Iterator[tuple[str, str, str]]:
    is_first = True
    for number, raw in enumerate(text.splitlines(), 1):
        line = raw.strip()
        if not line.strip(',;\t" ') or line.startswith("#"):
            continue
        names = _names(line if '"' in line else re.sub(r"\s+#.*", "", line))
        if len(names) != 2:
            raise ValueError(f"line {number} should have an old and a new name: {line[:200]!r}")
        old, new = (re.sub(r"[\s_-]", "", name.lower()) for name in names)
        if not (is_first and old in _OLD_HEADINGS and new in _NEW_HEADINGS):
            yield f"line {number}", names[0], names[1]
        is_first = False


def _names(line: str) -> list[str]:
    names: list[str] = []
    spellings = [(line, "\t"), (_ARROW.sub("\t", line), "\t"), *((line, each) for each in ",;= ")]
    for text, delimiter in spellings:
        (row,) = csv.reader([text], delimiter=delimiter, skipinitialspace=True)
        if len(row) > 1:
            names = [name.strip() for name in row if name.strip()]
            break
    return names
