"""Reads a file of old and new names, as people type or export one."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tensorvfs.errors import InvalidArgumentError
from tensorvfs.files import opening
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api.paths import PathLike

MAX_MAPPING_BYTES = 64 << 20

NewName: TypeAlias = str | tuple[str, Sequence[int]]
"""A name, or a name and the order in which to take the tensor's axes."""
NameMapping: TypeAlias = Mapping[str, NewName]

_ARROW = re.compile(r"\s*(?:-+>|=>|→)\s*")
_IGNORED = re.compile(r"\s*(?:#|$)|sep=.$")  # The latter is for Excel.
_OLD_HEADINGS = {"old", "from", "source", "src", "before", "oldname"}
_NEW_HEADINGS = {"new", "to", "target", "dst", "after", "newname"}
_AXES_HEADING = re.compile(r"\W*t\W*\Z|.*(?:ax[ei]s|perm|transp|swap|flip)")
_TRANSPOSE_MARK = re.compile(
    r"(?:(?:^|[\s.^(\[])(?:m?T|transposed?|permuted?)[)\]]?|\.t\(\)|[ᵀ'])\Z"
    r"|(?i:transpose|permute)\(|[\s(\[](?i:t|transposed?)[)\]]?\Z"
)
_HOW_TO_WRITE_AXES = (
    'write the axes to transpose a tensor, as in \'old -> new (1, 0)\' or "old": ["new", [1, 0]]'
)
_AXES = r"""["']?[(\[]?\s*(-?\d+(?:[\s,;]+-?\d+)+),?\s*[)\]]?["']?"""
_TRAILING_AXES = re.compile(rf"[\s,;]{_AXES}[\s,;]*$")
_ENDS_LIKE_AXES = re.compile(r"\(\s*\d+(?:\s*,\s*\d+)+\s*\)$")
_LONGEST_AXES = 300


def read_mapping(path: PathLike) -> dict[str, NewName]:
    """Read a JSON object, or lines of two names. Blank lines and ``#`` comments are skipped.

    A tab, ``->``, a comma, a semicolon, ``=`` or spaces part the names; quotes keep one together.
    A header such as ``old,new`` says which columns hold them. Axes such as ``(1, 0)`` may follow.
    """
    location = Location.of(path)
    with opening.open(location, "rb") as file:  # It may be a pipe, which has no length.
        content = file.read(MAX_MAPPING_BYTES + 1)
    mapping: dict[str, NewName] = {}
    try:
        if len(content) > MAX_MAPPING_BYTES:
            raise ValueError(f"it is larger than {MAX_MAPPING_BYTES >> 20} MiB, the limit")
        text = content.decode("utf-8-sig")
        for place, old, new in (
            _json_pairs(text) if text.lstrip()[:1] in ("{", "[") else _line_pairs(text)
        ):
            if isinstance(new, str) and _ends_with_axes(new) and not _ends_with_axes(old):
                raise ValueError(
                    f"{place}: {new!r} would be the new name; set axes apart, as in "
                    '\'old -> new (1, 0)\' or "old": ["new", [1, 0]]'
                )
            name = new if isinstance(new, str) else new[0]
            if _has_mark(name) and not _has_mark(old):
                raise ValueError(f"{place}: {name!r} would be the new name; {_HOW_TO_WRITE_AXES}")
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


def _ends_with_axes(text: str) -> bool:
    """Axes that are taken for something else would leave a square kernel silently wrong."""
    found = _ENDS_LIKE_AXES.search(text[-_LONGEST_AXES:])
    axes = sorted(map(int, re.findall(r"\d+", found[0]))) if found else []
    return bool(axes) and axes == list(range(len(axes)))


def _has_mark(text: str) -> bool:
    return bool(_TRANSPOSE_MARK.search(text[-_LONGEST_AXES:]))


def _json_pairs(text: str) -> Iterator[tuple[str, str, NewName]]:
    for number, entry in enumerate(json.loads(text, object_pairs_hook=list), 1):
        match entry:
            case [str(old), str(new)]:
                yield f"entry {number}", old, new
            case [str(old), [str(new), [*axes]]] | [str(old), str(new), [*axes]] if all(
                type(axis) is int for axis in axes
            ):
                yield f"entry {number}", old, (new, tuple(axes))
            case _:
                raise ValueError(
                    f'entry {number} is not like "old": "new" or "old": ["new", [1, 0]]'
                )


class _Columns(NamedTuple):
    old: int
    new: int
    width: int
    separator: str
    axes: int | None


def _line_pairs(text: str) -> Iterator[tuple[str, str, NewName]]:
    columns, is_first = None, True
    for number, line in enumerate(text.splitlines(), 1):
        if not line.strip(',;\t" ') or _IGNORED.match(line):
            continue
        line = line if '"' in line else re.sub(r"\s+#.*", "", line)
        if is_first:
            is_first = False
            if columns := _header(line):
                continue
        names, axes = _by_columns(line, columns) if columns else _by_separators(line)
        shown = repr(line.strip()[:200])
        if len(names) < 2 or not all(names):
            raise ValueError(f"line {number} should have an old and a new name: {shown}")
        has_more_words = len(names[1].split()) > len(names[0].split())
        if names[2:] or (has_more_words and f'"{names[1]}"' not in line):
            raise ValueError(
                f"line {number} should have an old and a new name, and has a word left over: "
                f"{shown}. Put a name with spaces in quotes; {_HOW_TO_WRITE_AXES}"
            )
        if axes and not re.fullmatch(rf"{_AXES}|[(\[]?\d,?[)\]]?", axes[:_LONGEST_AXES]):
            raise ValueError(f"line {number} should have axes such as (1, 0), not {axes[:200]!r}")
        order = tuple(map(int, re.findall(r"-?\d+", axes)))
        yield f"line {number}", names[0], (names[1], order) if order else names[1]


def _by_separators(line: str) -> tuple[list[str], str]:
    """Return the names on a line, and the text of any axes."""
    if axes := _TRAILING_AXES.search(line, max(0, len(line) - _LONGEST_AXES)):
        names = list(filter(None, _split(line[: axes.start()].strip())[1]))
        if len(names) == 2:
            return names, axes[1]
    return list(filter(None, _split(line.strip())[1])), ""


def _by_columns(line: str, columns: _Columns) -> tuple[list[str], str]:
    cells, axes = _cells(line, columns.separator), ""
    if len(cells) <= max(columns.old, columns.new):
        return [], ""
    if columns.axes == columns.width - 1:  # Unquoted, they run on into further cells.
        cells, axes = cells[: columns.axes], " ".join(cells[columns.axes :]).strip()
    elif columns.axes is not None:
        axes = "".join(cells[columns.axes : columns.axes + 1])
    elif columns[:3] == (0, 1, 2) and (found := _by_separators(line))[1]:
        return found
    others = (cell for n, cell in enumerate(cells) if n not in (*columns[:2], columns.axes))
    if not axes and any(_ends_with_axes(cell) or _has_mark(cell) for cell in others):
        raise ValueError(
            "to transpose, a column needs the heading 'axes', and cells such as (1, 0)"
        )
    # A cell past the header's last is a sign that a name holds the separator.
    return [cells[columns.old], cells[columns.new], *filter(None, cells[columns.width :])], axes


def _header(line: str) -> _Columns | None:
    separator, cells = _split(line.rstrip())
    headings = [re.sub(r"[\s_-]", "", cell.lower()) for cell in cells]
    old = [n for n, heading in enumerate(headings) if heading in _OLD_HEADINGS]
    new = [n for n, heading in enumerate(headings) if heading in _NEW_HEADINGS]
    axes = next((n for n, heading in enumerate(headings) if _AXES_HEADING.match(heading)), None)
    is_header = len(old) == len(new) == 1
    return _Columns(old[0], new[0], len(cells), separator, axes) if is_header else None


def _split(line: str) -> tuple[str, list[str]]:
    """Return the first separator that parts a line, and the parts."""
    parted = ((separator, _cells(line, separator)) for separator in ("\t", "->", *",;= "))
    return next((each for each in parted if len(each[1]) > 1), ("", []))


def _cells(line: str, separator: str) -> list[str]:
    if separator == "->":
        line, separator = _ARROW.sub("\t", line), "\t"
    (row,) = csv.reader([line], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in row]
