"""Copying a training folder's state file, once the target has the checkpoint that it names."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress

from tensorvfs.files.copying import may_be_its_source
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileStatistics, paths
from tensorvfs.filesystem_api.errors import (
    AbortedError,
    FailedPreconditionError,
    NotFoundError,
    PermissionDeniedError,
)
from tensorvfs.filesystem_api.splitting import reads_are_cheap
from tensorvfs.filesystem_api.versions import is_same_version
from tensorvfs.transfer import manifests
from tensorvfs.transfer.copier import ATTEMPTS, Copier
from tensorvfs.transfer.groups import FolderPair
from tensorvfs.transfer.staging import Staging


def copy_pointer(
    folder: FolderPair, name: str, copier: Copier, catch_up: Callable[[FolderPair, str], bool]
) -> None:
    """A live writer may have saved since the listing, so ``catch_up`` copies what is named now.

    It tells whether the target then has that checkpoint.
    """
    listed, source = folder.steps[name], folder.source(name)
    if listed.need == "skip" and (copier.plan.no_clobber or folder.is_settled):
        return copier.skip(listed)
    is_published = False
    for _ in range(ATTEMPTS):
        step = folder.look_again(name)
        latest = manifests.read_pointer(source)
        if latest is None:
            return copier.take(listed)
        _require_no_failure(folder, latest, source)
        with ExitStack() as stack:
            version, copy = step.source.statistics, None
            is_current = copier.plan.mirrors and copier.is_current(step)
            if not is_current and (copier.plan.moves or not may_be_its_source(source, step.target)):
                staging = Staging(True, copier.plan.no_clobber and not is_published, is_pinned=True)
                copy = stack.enter_context(copier.staged(step, staging))
                if not is_same_version(version, copy.version):
                    continue
                version = copy.version
            if _has_changed(source, version):
                continue
            # Unless it has changed, one that names nothing does so in the source too.
            if not catch_up(folder, latest) and _has_changed(source, version):
                continue
            if copy:
                if step.old:
                    _require_sound_successor(folder, name, latest)
                copier.publish(step, copy)
                copier.record(step, version)
            elif not is_published:
                copier.skip(step)
        is_published = True
        if not _has_changed(source, version):
            return
    if not is_published:
        raise AbortedError("it kept changing while it was copied", uri=source.uri)


def _has_changed(source: Location, version: FileStatistics) -> bool:
    return not is_same_version(source.stat(), version)


def _require_sound_successor(folder: FolderPair, name: str, latest: str) -> None:
    """Raise if the target's pointer would leave a whole checkpoint for one that is not."""
    with suppress(NotFoundError, AbortedError, PermissionDeniedError):
        former = manifests.read_pointer(folder.target(name))
        if former is None or former == latest:
            return
        flaw = _left_out_part(folder, latest) or _damage(folder, latest)
        if flaw and not manifests.read_manifest(folder.target(former)).find_damage():
            raise FailedPreconditionError(
                f"not copied, since it names {latest}, {flaw}", uri=folder.source(name).uri
            )


def _left_out_part(folder: FolderPair, latest: str) -> str | None:
    if folder.plan.exclude:
        with suppress(NotFoundError, AbortedError):  # It is V1, or a live writer has pruned it.
            for part in (latest, *manifests.read_manifest(folder.source(latest)).data_names):
                if not (folder.wants(part) or folder.target(part).stat_if_exists()):
                    return f"and the filters leave out {part}"
    return None


def _damage(folder: FolderPair, latest: str) -> str | None:
    source, damage = folder.source(latest), None
    if is_source_near := reads_are_cheap(source.filesystem.read_hints):
        with suppress(NotFoundError, AbortedError):  # A live writer has pruned it.
            damage = manifests.read_manifest(source).find_damage()
    if damage or not is_source_near:  # The copy is what counts, and it stands still.
        damage = manifests.read_manifest(folder.target(latest)).find_damage(is_doubted=bool(damage))
    return f"which is damaged: {damage.message}" if damage else None


def _require_no_failure(folder: FolderPair, latest: str, pointer: Location) -> None:
    for failure in list(folder.plan.journal.failures):
        failed = failure.subject
        if (
            isinstance(failed, Location)
            and manifests.is_part_of(failed.name, latest)
            and paths.is_within(failed.path, pointer.parent.path)
        ):
            raise FailedPreconditionError(
                f"not copied, since it names {failed.name}, which failed", uri=pointer.uri
            )
