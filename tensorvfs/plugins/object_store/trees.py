"""Deleting and moving many objects, in batches and in parallel."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby

from tensorvfs.base.threads import map_all, run_all
from tensorvfs.filesystem_api import FileStatistics
from tensorvfs.filesystem_api.errors import NotFoundError, OpError
from tensorvfs.plugins.object_store.directories import file_named
from tensorvfs.plugins.object_store.session import StoreSession
from tensorvfs.plugins.object_store.store import Key, replaced

_KEYS_PER_ROUND = 10_000


def delete_keys(session: StoreSession, keys: Iterable[Key]) -> dict[Key, OpError]:
    """Delete objects and give the failures."""
    if not session.store.deletes_only_empty_directories:
        return _delete_at_once(session, keys)

    def depth(key: Key) -> float:
        return math.inf if key.can_be_file else key.name.count("/")

    failures: dict[Key, OpError] = {}
    for _, level in groupby(sorted(keys, key=depth, reverse=True), depth):
        failures |= _delete_at_once(session, level)
    return failures


def _delete_at_once(session: StoreSession, keys: Iterable[Key]) -> dict[Key, OpError]:
    store, failures = session.store, {}
    by_bucket = defaultdict(list)
    for key in dict.fromkeys(keys):
        by_bucket[key.bucket].append(key)
    size = store.delete_batch_size
    batches = [
        each[at : at + size] for each in by_bucket.values() for at in range(0, len(each), size)
    ]

    def delete_batch(batch: list[Key]) -> list[Key]:
        if len(batch) == 1:
            return batch
        bucket = batch[0].bucket
        try:
            with session.changing(*batch):
                left = store.delete_batch(bucket, [key.name for key in batch])
        except OpError as error:
            failures.update({key: type(error)(error.message) for key in batch})
            return []
        return [Key(bucket, name) for name in left]

    def delete_one(key: Key) -> None:
        try:
            with session.changing(key):
                store.delete(key)
        except OpError as error:
            failures[key] = error

    # What a batch leaves is tried singly, which retries it and gives each failure its own reason.
    left = map_all(delete_batch, batches, session.parallelism)
    run_all(delete_one, (key for batch in left for key in batch), session.parallelism)
    return failures


def delete_tree(session: StoreSession, top: Key) -> None:
    """Delete a directory's content and marker, and a file of the same name. A bucket stays."""
    failures: dict[Key, OpError] = {}
    files: list[Key] = []
    markers: list[Key] = []

    def delete_round(position: str) -> None:
        """Delete the files so far, and then the markers of the directories that they emptied."""
        failures.update(delete_keys(session, files))
        kept = _directories_above([*failures, Key(top.bucket, position)], top)
        failures.update(delete_keys(session, (each for each in markers if each.name not in kept)))
        files[:], markers[:] = [], [each for each in markers if each.name in kept]

    try:
        is_found = not top.name
        if top.can_be_file and file_named(session, top):
            files.append(top)
        for page in session.store.pages(top.as_directory, recursive=True):
            for name, _ in page.objects:
                (markers if name.endswith("/") else files).append(Key(top.bucket, name))
            if page.objects and not page.is_last and len(files) + len(markers) >= _KEYS_PER_ROUND:
                delete_round(page.objects[-1][0])
                is_found = True
        if not (is_found or files or markers or _delete_emptied(session, top)):
            raise NotFoundError("no such file or directory")
    except OpError as error:
        error.undeleted_files, error.undeleted_dirs = len(failures), 1
        raise
    delete_round("")
    if failures:
        key, failure = next(iter(failures.items()))
        failure.undeleted_files = sum(each.can_be_file for each in failures)
        failure.undeleted_dirs = len(_directories_above(failures, top))
        failure.message = (
            f"{key}: {failure.message} ({failure.undeleted_files} files and "
            f"{failure.undeleted_dirs} directories are left)"
        )
        raise failure
    _delete_emptied(session, top)


def _delete_emptied(session: StoreSession, top: Key) -> bool:
    """Delete the directories that a store has kept without keys, and tell whether it had any.

    Such a store refuses to delete one that holds something.
    """
    if not session.store.keeps_emptied_directories():
        return False
    found = [top.as_directory]
    for directory in found:
        for page in session.store.pages(directory, recursive=False):
            found += (Key(top.bucket, name) for name in page.prefixes if name != directory.name)
    for directory in reversed(found):
        if directory.name:
            session.store.delete(directory)
    return len(found) > 1


def move_tree(session: StoreSession, source: Key, target: Key) -> None:
    """Copy every object, and only then delete the versions that were copied."""
    source, target = source.as_directory, target.as_directory
    objects = [
        (Key(source.bucket, name), statistics)
        for page in session.store.pages(source, recursive=True)
        for name, statistics in page.objects
    ]

    def copy(entry: tuple[Key, FileStatistics]) -> None:
        key, statistics = entry
        moved = target.plus(key.name[len(source.name) :])
        if moved.can_be_file or statistics.length:
            if not (described := session.store.describe(key)):
                raise replaced()
            session.copy(key, statistics, described[1], moved)
        elif moved.name:
            session.mark(moved)

    run_all(copy, objects, session.parallelism)
    # A batch takes no condition, so a second listing tells which were written again meanwhile.
    copied = {key.name: statistics.version for key, statistics in objects}
    unchanged = (
        Key(source.bucket, name)
        for page in session.store.pages(source, recursive=True)
        for name, statistics in page.objects
        if name in copied and copied[name] == statistics.version
    )
    for key, failure in delete_keys(session, unchanged).items():
        failure.message = f"all is copied, but {key} is not deleted: {failure.message}"
        raise failure
    _delete_emptied(session, source)


def _directories_above(keys: Iterable[Key], top: Key) -> set[str]:
    start = len(top.as_directory.name)
    return {
        key.name[:end]
        for key in keys
        for end in range(start, len(key.name) + 1)
        if key.name[end - 1 : end] == "/" or not end
    }
