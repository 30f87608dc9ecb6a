"""What a backend supplies: a handful of requests on a flat space of keys."""

from __future__ import annotations

import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from tensorvfs.filesystem_api import FileStatistics, FileVersion, Options, UnfinishedWrite
from tensorvfs.filesystem_api.errors import (
    AbortedError,
    AlreadyExistsError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    PermissionDeniedError,
)
from tensorvfs.filesystem_api.files import Bytes
from tensorvfs.plugins.object_store.attributes import Attributes

if TYPE_CHECKING:
    from tensorvfs.plugins.object_store.client import StoreClient

SMALLEST_PART = 5 << 20
LARGEST_PART = 5 << 30
MOST_PARTS = 10_000
MOST_BASE_PARTS = 1024
"""How many of an upload's parts may be copied from the object that it extends."""
UNVERSIONED = "null"
"""S3's id for an object that was written while its bucket kept no versions."""

_BUCKET_NAME = re.compile(r"\$?[A-Za-z0-9][\w.-]*(@[\w.-]+)?", re.ASCII)
"""Azure has ``$web``, and ``container@host``."""
_LONGEST_KEY = 1024
_SMALLEST_EQUAL_PART = 32 << 20
"""Where parts cannot grow, they start larger, so that 280 GiB fit."""


class PartLimits(NamedTuple):
    """What a service allows an upload. The defaults are those of S3 and GCS."""

    largest_part: int = LARGEST_PART
    most_parts: int = MOST_PARTS
    most_base_parts: int = MOST_BASE_PARTS


def equal_part_size(wanted: int, base_length: int) -> int:
    """Return the one size of all parts. It is the same for the base without its incomplete part."""
    size = max(wanted, _SMALLEST_EQUAL_PART)
    while base_length >= size * MOST_BASE_PARTS and size * 2 <= LARGEST_PART:
        size *= 2
    return size


class Key(NamedTuple):
    """An object's place. The name is empty for the bucket itself."""

    bucket: str
    name: str
    version_id: str = ""
    """Which of the versions that the bucket keeps is meant, if not the current one."""

    @classmethod
    def of(cls, path: str) -> Key:
        """Split ``bucket/name``, refusing what no store could hold."""
        bucket, _, name = path.partition("/")
        if not _BUCKET_NAME.fullmatch(bucket):
            raise InvalidArgumentError(
                "the URI needs a bucket name after '://', made of letters, digits and . _ -"
            )
        try:
            length = len(name.encode())
        except UnicodeEncodeError:
            raise InvalidArgumentError("a key must be valid Unicode") from None
        if length > _LONGEST_KEY:
            raise InvalidArgumentError(f"a key has at most {_LONGEST_KEY} bytes, not {length}")
        return cls(bucket, name)

    @property
    def can_be_file(self) -> bool:
        return bool(self.name) and not self.name.endswith("/")

    @property
    def as_directory(self) -> Key:
        """The key of this directory's marker, which all its content starts with."""
        return Key(self.bucket, self.name + "/") if self.can_be_file else self

    @property
    def parent(self) -> Key:
        """The key of the marker of the directory above."""
        return Key(self.bucket, self.name[: self.name.rfind("/", 0, -1) + 1])

    def plus(self, suffix: str) -> Key:
        return Key(self.bucket, self.name + suffix)

    def __str__(self) -> str:
        return f"{self.bucket}/{self.name}"


class Page(NamedTuple):
    """One answer to a listing, with whole names."""

    objects: list[tuple[str, FileStatistics]]
    prefixes: list[str]
    is_last: bool


class ListedVersion(NamedTuple):
    """One entry of a listing of versions, with its object's whole name."""

    name: str
    version: FileVersion
    is_current: bool
    end_nsec: int | None = None
    """When it was replaced or deleted, if the service tells."""


@dataclass(frozen=True)
class Condition:
    """What must hold for a write to go through, and what it stores besides the bytes."""

    absent: bool = False
    version: str | None = None
    write_id: str = field(default_factory=lambda: os.urandom(12).hex())
    """Stored with the object, so that a repeated request can recognise its own success."""
    attributes: Attributes = field(default_factory=Attributes)

    def __bool__(self) -> bool:
        return self.absent or self.version is not None

    def holds(self, stored: FileStatistics | None) -> bool:
        return not stored if self.absent else bool(stored and stored.version == self.version)

    def failure(self) -> OpError:
        if self.absent:
            return AlreadyExistsError("the file exists")
        return AbortedError("the file has changed since that version")


def replaced() -> OpError:
    """Return the error for a pinned version that is gone."""
    return AbortedError("the object was replaced or deleted while it was being read")


def no_such_version(key: Key) -> OpError:
    return NotFoundError(f"the file has no version {key.version_id!r} to read")


class Upload(ABC):
    """An object on its way, invisible until ``complete``."""

    is_parallel: ClassVar[bool] = True
    """Whether parts may be sent at the same time, and so out of order."""
    token: str | None = None
    """What ``resume_upload`` finds it by, in another process."""

    def __init__(self) -> None:
        self.cancelled = threading.Event()
        """Set this to make the parts in flight give up."""

    @abstractmethod
    def put_part(self, index: int, data: Bytes) -> None:
        """Send a part, counted from 0. All but the last have ``SMALLEST_PART`` bytes or more."""

    @abstractmethod
    def complete(self) -> str:
        """Publish the object and give its version."""

    @abstractmethod
    def abort(self) -> None:
        """Throw away what was sent."""

    @contextmanager
    def aborted_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with suppress(OpError):  # It must not hide the failure that led here.
                self.abort()
            raise


class Store(ABC):
    """A service. Each method retries for itself, and a missing bucket is ``NotFoundError``."""

    client: StoreClient
    delete_batch_size: ClassVar[int] = 1
    limits: ClassVar[PartLimits] = PartLimits()
    deletes_only_empty_directories: ClassVar[bool] = False
    """Whether a marker may have to outlast all that lies below it."""

    @abstractmethod
    def __init__(self, options: Options) -> None:
        """Make the client, and send no request."""

    @abstractmethod
    def checks_conditions(self, bucket: str) -> bool:
        """Tell whether the server is known to honour conditions. Some imitations ignore them."""

    def look_first(self, key: Key, condition: Condition) -> None:
        """Before a write, leave only a short race to a server that may ignore the condition."""
        if condition and not self.checks_conditions(key.bucket):
            with suppress(PermissionDeniedError):  # Without the right to list, a missing key.
                if not condition.holds(self.head(key)):
                    raise condition.failure()

    def keeps_emptied_directories(self) -> bool:
        """Tell whether a directory with no marker is still listed after its last key has gone."""
        return False

    def needs_equal_parts(self, bucket: str) -> bool:
        """Tell whether all of an upload's parts but the last, which may be smaller, must match."""
        return False

    @abstractmethod
    def buckets(self) -> list[str]:
        """Return the names of the account's buckets."""

    @abstractmethod
    def head(self, key: Key) -> FileStatistics | None:
        """Describe an object. None if it, or perhaps its bucket, is missing."""

    @abstractmethod
    def describe(self, key: Key) -> tuple[FileStatistics, Attributes] | None:
        """As ``head``, with what a copy of the object, or an append to it, must keep."""

    def checksums(self, key: Key, pinned: FileStatistics) -> Mapping[str, str]:
        """Return all the stored checksums of the whole of one version."""
        found = self.head(key)
        if not found or found.version != pinned.version:
            raise replaced()
        return found.checksums

    def open(self, key: Key) -> tuple[FileStatistics, bytes] | None:
        """As ``head``, with the object's first bytes if they come at no cost."""
        statistics = self.head(key)
        return (statistics, b"") if statistics else None

    @abstractmethod
    def pages(self, prefix: Key, *, recursive: bool, page_size: int = 1000) -> Iterator[Page]:
        """List the keys that start with a prefix: all, or grouped at their next ``/``."""

    @abstractmethod
    def versions(self, prefix: Key, *, recursive: bool) -> Iterator[ListedVersion | str]:
        """As ``pages``, with every version that is kept. A text is a group's prefix."""

    def has_directory(self, key: Key) -> bool:
        """Tell whether any key lies below this one. A bucket that exists counts."""
        pages = self.pages(key.as_directory, recursive=False, page_size=1)
        return any(page.objects or page.prefixes or not key.name for page in pages)

    def is_listed(self, key: Key) -> bool:
        """Tell by a listing whether an object exists. Its name sorts before all that extend it."""
        for page in self.pages(key, recursive=False, page_size=1):
            if page.objects or page.prefixes:
                return any(name == key.name for name, _ in page.objects)
        return False

    @abstractmethod
    def put(self, key: Key, data: Bytes, condition: Condition) -> str:
        """Write an object in one request, and give its version."""

    @abstractmethod
    def start_upload(
        self, key: Key, condition: Condition, base: FileStatistics | None, *, is_one_part: bool
    ) -> Upload:
        """Start an object, which begins with ``base``: a large version of the same key."""

    def resume_upload(self, key: Key, condition: Condition, token: str) -> Upload | None:
        """Take up an upload again, or give None if it is gone.

        It is handed every part anew, and sends those that the server lacks or has wrong.
        """
        return None

    @abstractmethod
    def copy(self, source: Key, pinned: FileStatistics, target: Key, condition: Condition) -> None:
        """Copy one version of an object within the service."""

    def renew(self, key: Key, pinned: FileStatistics, condition: Condition) -> None:
        """Give an object a new version, without sending its bytes."""
        self.copy(key, pinned, key, condition)

    @abstractmethod
    def delete(self, key: Key, version: str | None = None) -> None:
        """Delete an object if it exists, and is of the version given."""

    def delete_batch(self, bucket: str, names: Sequence[str]) -> list[str]:
        """Delete objects in one request, and give the names that are not known to be gone."""
        return list(names)

    @abstractmethod
    def open_uploads(self, directory: Key) -> list[UnfinishedWrite]:
        """Return the unfinished uploads directly in a directory."""

    @abstractmethod
    def abort_upload(self, key: Key, upload_id: str) -> None:
        """Throw away an unfinished upload, if it exists."""
