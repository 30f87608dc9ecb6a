"""``read_records``, and the survey that checks a file and keeps nothing."""

from __future__ import annotations

import warnings
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from typing import cast

from tensorvfs.files.copying import OnProgress
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import RandomAccessFile
from tensorvfs.filesystem_api.errors import DataLossError, ResourceExhaustedError
from tensorvfs.records.compression import Content
from tensorvfs.records.opening import Sources, open_in_turn
from tensorvfs.records.scanning import RecordFault, TooLong, scan

MAX_RECORD_SIZE = 2 << 30
_MOST_LISTED = 100


def read_records(
    uris: Sources, *, salvage: bool = False, max_record_size: int = MAX_RECORD_SIZE
) -> Generator[bytes, None, None]:
    """Yield the records of TFRecord files, given as a URI, a pattern, or a list of either.

    GZIP and ZLIB are detected, and every checksum is verified. A damaged or truncated file raises
    ``DataLossError`` after the records before the damage have been yielded.

    With ``salvage``, damage is a warning instead. Reading then goes on at the next whole record, or
    with the next file if the damaged one is compressed.
    """
    with closing(read_runs(uris, salvage, max_record_size)) as runs:
        for _, records in runs:
            yield from records


def read_runs(
    uris: Sources, salvage: bool, max_record_size: int = MAX_RECORD_SIZE
) -> Generator[tuple[Location, Iterable[bytes]], None, None]:
    """As ``read_records``, but yield runs of records with their file."""
    with closing(open_in_turn(uris)) as files:
        for location, file in files:
            with closing(scan(Content(file), max_record_size)) as items:
                for item in items:
                    if isinstance(item, RecordFault):
                        _complain(item, location, salvage)
                    elif isinstance(item[0], bytes):
                        yield location, cast(list[bytes], item)
                    else:
                        yield location, map(bytes, item)


@dataclass
class Survey:
    """What a file holds."""

    uri: str
    compression: str | None
    records: int = 0
    """The good ones."""
    faults: int = 0
    damage: list[RecordFault] = field(default_factory=list)
    """The first of the faults."""


def survey(
    location: Location,
    file: RandomAccessFile,
    report: OnProgress,
    *,
    salvage: bool = False,
    collect: bool = False,
) -> Survey:
    """Check a file. Damage is listed with ``collect``, and otherwise met as in ``read_records``."""
    length, content = file.stat().length, Content(file)
    found = Survey(location.uri, content.compression)
    with closing(scan(content, MAX_RECORD_SIZE)) as items:
        for item in items:
            report(content.stored_bytes, length)
            if not isinstance(item, RecordFault):
                found.records += len(item)
            elif collect:
                found.faults += 1
                found.damage += [item] if found.faults <= _MOST_LISTED else []
            else:
                _complain(item, location, salvage)
    return found


def _complain(damage: RecordFault, location: Location, salvage: bool) -> None:
    if not salvage:
        kind = ResourceExhaustedError if isinstance(damage, TooLong) else DataLossError
        raise kind(str(damage), operation="read_records", uri=location.uri)
    warnings.warn(f"{location}: skipped {damage}", stacklevel=4)
