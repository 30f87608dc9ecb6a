"""The plain values that a filesystem gives: statistics, guarantees and hints."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

_NO_CHECKSUMS: Mapping[str, str] = {}  # Shared, since a listing may hold millions of entries.


@dataclass(frozen=True, kw_only=True, slots=True)
class FileStatistics:
    """What ``stat`` and ``scan`` tell of a file or directory."""

    length: int
    mtime_nsec: int
    is_directory: bool
    version: str | None = None
    """Opaque; it differs whenever the content does. None if the filesystem cannot tell."""
    is_symlink: bool = False
    """The name is a link. The other fields describe its target, if it has one."""
    is_special: bool = False
    """It is a pipe, socket or device: it has no stored content, and must not be replaced."""
    ctime_nsec: int | None = None
    """When the file last changed or came to its name, if ``mtime_nsec`` can be older than that."""
    original_mtime_nsec: int | None = field(default=None, compare=False)
    """The time of the file that an object was made of, from its metadata. A listing may lack it."""
    permissions: int | None = field(default=None, compare=False)
    """The POSIX permission bits, where the filesystem has them. Copies are kept within them."""
    checksums: Mapping[str, str] = field(default_factory=lambda: _NO_CHECKSUMS, compare=False)
    """The stored checksums that came at no cost. ``get_checksums`` may know more."""
    content_encoding: str | None = field(default=None, compare=False)
    """``gzip`` if the stored bytes are a compressed form of the file, which a download undoes.
    Reads, ``length`` and ``checksums`` are of the stored bytes."""


DIRECTORY = FileStatistics(length=0, mtime_nsec=0, is_directory=True)
"""A directory of which nothing more is known, as on a store."""


@dataclass(frozen=True, kw_only=True, slots=True)
class FileVersion:
    """One step in the history of a name: a content that it had, or its deletion."""

    id: str
    """What ``open_version`` and ``copy_version`` take. A deletion may have an empty one."""
    time_nsec: int | None
    """When the step was taken. None for a deletion whose time the service does not record."""
    statistics: FileStatistics | None
    """None for a deletion."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Guarantees:
    """What a filesystem promises. Code above the loader asks this, never the scheme."""

    atomic_rename: bool = False
    """``rename_file`` replaces its target in one step."""
    atomic_put: bool = False
    """A writable file changes nothing until ``sync`` or ``close``, and then appears whole."""
    real_directories: bool = False
    """A missing parent, and a path that runs through a file, are errors."""
    conditional_writes: bool = False
    """``new_atomic_file`` honours ``if_absent`` and ``if_version``."""
    pinned_reads: bool = False
    """If an open file is replaced, reads give the old bytes or raise ``AbortedError``."""
    atomic_transactions: bool = False
    """Ending a transaction publishes all of its files in one step."""
    shared_staging: bool = False
    """A warning: if a path changes while an atomic file is open on it, its ``close`` may fail."""
    recurring_versions: bool = False
    """A warning: a file that gets its old bytes back may get its old ``version`` back too."""
    ordered_scans: bool = False
    """``scan`` gives each directory just before its content, and no links. Its names come sorted
    as a store sorts keys, so they are shown as they arrive."""

    @property
    def atomic_writes(self) -> bool:
        """Whether a file can be made to appear whole or not at all."""
        return self.atomic_rename or self.atomic_put


@dataclass(frozen=True, kw_only=True, slots=True)
class ReadHints:
    """How a filesystem likes to be read."""

    piece_size: int = 4 << 20
    """The most bytes worth asking for in one read."""
    max_gap: int = 64 << 10
    """The most unwanted bytes worth reading to save a second read."""
    parallelism: int = 4
    """How many reads are worth having in flight."""


@dataclass(frozen=True, kw_only=True, slots=True)
class UnfinishedWrite:
    """A staging file or open upload: a writer's work in progress, or what a dead one left."""

    path: str
    mtime_nsec: int
    length: int = 0
    upload_id: str | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class CopyDetails:
    """What ``start_copy`` is told. A plugin may ignore any of it but ``if_absent``."""

    if_absent: bool = False
    will_sync: bool = False
    """The caller will ``sync`` before it closes, so storing the bytes early saves time."""
    original_mtime_nsec: int | None = None
    """To give back from ``stat``, in a filesystem that has no ``set_mtime``."""
    on_token: Callable[[str], None] | None = None
    """Asks for a copy that can be resumed. Call it with a text by which to find the unfinished
    file again, whenever that text changes. From the first call on, ``abort`` keeps the file."""
    token: str | None = None
    """The last such text of an earlier copy of the same bytes, to the same path."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """What ``get_attributes`` gives for the source, if this filesystem has that operation too."""
    is_same_service: bool = False
    """The source has the same scheme and endpoint, so its tags and metadata fit here."""
