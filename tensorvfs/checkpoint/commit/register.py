"""A checkpoint's manifest, as the one register that all who change it compare and swap.

A manifest's stamp has a nonce, which makes each save differ from all before it, and eight counters.
To *fence* is to raise the counters of the saves whose files are about to be deleted. No such save
that began earlier can then commit, and other saves can go on.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace

from tensorvfs.checkpoint.commit.slots import CONFLICTS
from tensorvfs.checkpoint.formats.layout import Layout
from tensorvfs.checkpoint.survey import Manifest, delete_versions, read_manifest
from tensorvfs.errors import (
    DeadlineExceededError,
    OpError,
    PermissionDeniedError,
    UnavailableError,
)
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import CopyDetails, FileStatistics, WritableFile
from tensorvfs.filesystem_api.atomic import create_file
from tensorvfs.filesystem_api.permissions import no_wider_than

NONCE_SIZE = _COUNTERS = 8


@dataclass
class Register:
    location: Location
    layout: Layout
    is_listed: bool = True
    """Whether its folder may be listed. If not, a bucket denies the names that it lacks."""
    predecessors: tuple[FileStatistics, ...] = ()
    """Files that it is to be as private as."""
    details: CopyDetails | None = None
    """What a first manifest takes along, if it is a copy."""
    written: Manifest | None = None
    """What was written last, if the filesystem told its version."""
    is_in_doubt: bool = False
    """The last write got no answer, and may yet take effect."""

    def read(self) -> Manifest | None:
        try:
            return read_manifest(self.location, self.layout)
        except PermissionDeniedError:
            if self.is_listed:
                raise
            return None  # If the bucket hides one after all, creating ours fails.

    def swap(self, old: Manifest | None, content: bytes) -> bool:
        """Replace that version, or with None create the file. False if it has changed."""
        if old and old.statistics.version is None and self.read() != old:
            return False
        is_sent = False
        try:
            with self._create(old) as file:
                file.append(content)
                file.sync()
                is_sent = True
        except CONFLICTS:
            return False
        except BaseException as error:
            is_unanswered = isinstance(error, UnavailableError | DeadlineExceededError)
            self.is_in_doubt = is_sent and (is_unanswered or not isinstance(error, OpError))
            raise
        self.written = Manifest(file.published, content) if file.published else None
        return True

    def delete(self, old: Manifest) -> None:
        """Delete that version, and no later one."""
        delete_versions(self.location.parent, {self.location.name: old.statistics})

    def with_nonce(self, content: bytes) -> bytes:
        """Make a manifest unique. S3 derives versions from content, so one could come back."""
        return self.layout.stamped(content, os.urandom(NONCE_SIZE) + bytes(_COUNTERS))

    def has_nonce(self, manifest: Manifest) -> bool:
        return bool(manifest.content) and any(self.layout.stamp(manifest.content)[:NONCE_SIZE])

    def fenced(self, manifest: Manifest, doomed: Iterable[str]) -> bytes | None:
        """Return a manifest with a fence against the writers of these files, if it can have one."""
        if not (manifest.content and self.location.filesystem.guarantees.atomic_writes):
            return None
        stamp = bytearray(self.layout.stamp(manifest.content))
        for counter in self._counters(doomed):
            stamp[counter] = (stamp[counter] + 1) % 256
        fence = self.layout.stamped(manifest.content, bytes(stamp))
        return None if fence == manifest.content else fence

    def holds(self, manifest: Manifest | None, content: bytes) -> bool:
        """Tell whether a manifest has this content, whatever fences were raised in either."""

        def unfenced(content: bytes) -> bytes:
            nonce = self.layout.stamp(content)[:NONCE_SIZE]
            return self.layout.stamped(content, nonce + bytes(_COUNTERS))

        stored = manifest.content if manifest else b""
        return bool(stored and content) and unfenced(stored) == unfenced(content)

    def is_unfenced(self, now: Manifest | None, then: Manifest | None, files: list[str]) -> bool:
        """Tell whether this is still that manifest, with no new fence against these files."""
        if not (now and then and now.content):
            return now == then
        stamps = self.layout.stamp(now.content), self.layout.stamp(then.content)
        return self.holds(now, then.content) and all(
            stamps[0][counter] == stamps[1][counter] for counter in self._counters(files)
        )

    def _counters(self, files: Iterable[str]) -> set[int]:
        owners = map(self.layout.owner, files)
        return {NONCE_SIZE + (owner.save if owner else 0) % _COUNTERS for owner in owners}

    def _create(self, old: Manifest | None) -> WritableFile:
        filesystem, path = self.location.filesystem, self.location.path
        version = old.statistics.version if old else None
        with no_wider_than(*self.predecessors):
            if self.details and not old:
                return filesystem.start_copy(path, replace(self.details, if_absent=True))
            return create_file(
                filesystem, path, if_absent=not old, if_version=version, replace_link=True
            )
