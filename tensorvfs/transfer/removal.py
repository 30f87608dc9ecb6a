"""Deleting what was named, or what was listed."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import compress, groupby, islice

from tensorvfs.base.threads import Cancellation, run_all
from tensorvfs.files.allowances import files_at_once
from tensorvfs.files.journal import Change, Journal
from tensorvfs.files.listing import Entry, Walker, folders_above
from tensorvfs.files.location import Location
from tensorvfs.files.matching import ends_in_dots, expand
from tensorvfs.files.patterns import Exclusions
from tensorvfs.filesystem_api import FileStatistics, Filesystem
from tensorvfs.filesystem_api.errors import (
    AbortedError,
    FailedPreconditionError,
    InvalidArgumentError,
    IsADirectory,
    NoSuchBucket,
    NotADirectory,
    NotFoundError,
    OpError,
)
from tensorvfs.filesystem_api.versions import is_same_content
from tensorvfs.transfer.filtering import list_filtered, name_checkpoints

_BATCH = 4000
_IF_BUSY = "if a program is still writing there, run the command again once that has ended"
_ALTERNATIVES = re.compile(r"(?<!\\)\{[^{}]*,[^{}]*\}")


def remove(
    names: Sequence[str],
    journal: Journal,
    *,
    recursive: bool = False,
    missing_ok: bool = False,
    preserve_root: bool = True,
    exclude: Sequence[str] = (),
    include: Sequence[str] = (),
    itemize: bool = False,
) -> None:
    """Delete files, patterns and trees. With ``itemize`` the journal names all within a tree.

    The filters see the names that they would in ``cp``.
    """
    if not all(exclude):  # An unset variable must not take away what it was to keep.
        raise InvalidArgumentError("a pattern to exclude is empty")
    if braced := next(filter(_ALTERNATIVES.search, exclude), None):
        message = f"{braced!r} would keep nothing: a filter has no {{a,b}}, so give one for each"
        raise InvalidArgumentError(message)
    filters = Exclusions(exclude, include)
    files: dict[Location, Entry] = {}
    trees: list[tuple[Entry, Exclusions]] = []
    named: set[tuple[Location, tuple[str, ...]]] = set()
    for name in names:
        with journal.attempt(name), _excusing_absence(missing_ok):
            if ends_in_dots(name):
                raise FailedPreconditionError("refusing to delete . or ..", uri=name)
            matches = expand(name, journal.fail)
            are_several = matches.is_pattern or len(names) > 1
            for entry in matches.selected(recursive):
                if exclude:
                    named.add(_top_of(entry, name, are_several))
                if not entry.is_real_directory:
                    files[entry.location] = entry
                    continue
                if are_several and filters.cover(entry.name, is_directory=True):
                    continue
                with journal.attempt(entry.location):
                    if not recursive:
                        raise IsADirectory("it is a folder; add -r", uri=entry.location.uri)
                    if preserve_root:
                        refuse_root(entry.location, "add --no-preserve-root to empty it")
                    trees.append((entry, filters.within(entry.name) if are_several else filters))
    for folder, spellings in named:  # Before anything is deleted.
        refuse_full_paths(exclude, folder, *spellings)
    name_checkpoints(filters, files.values())
    for entry, own in trees:
        with journal.attempt(entry.location), _excusing_absence(missing_ok):
            if filters:
                _remove_part(entry, journal, own)
            else:
                _remove_tree(entry, journal, itemize)
    delete_entries([e for e in files.values() if not filters.cover(e.name, False)], journal)


@contextmanager
def _excusing_absence(is_excused: bool) -> Iterator[None]:
    try:
        yield
    except NotFoundError as error:
        if isinstance(error, NoSuchBucket) or not is_excused:  # A bucket's name is mistyped.
            raise


def _top_of(entry: Entry, typed: str, are_several: bool) -> tuple[Location, tuple[str, ...]]:
    """Return the folder in which the filters start, and how else a pattern might spell that."""
    if entry.is_directory and not are_several:
        return entry.location, (typed, entry.location.name, entry.location.anchored().path)
    top = entry.location.at(entry.location.path.removesuffix(entry.name))
    return top, (top.uri,)


def refuse_full_paths(exclude: Sequence[str], folder: Location, *spellings: str) -> None:
    """Raise for a pattern that names a file from outside of the folder, and so keeps nothing."""
    spellings += (folder.canonical().uri, folder.anchored().uri)
    starts = sorted({each.rstrip("/") + "/" for each in spellings if each.strip("/")}, key=len)
    for pattern in exclude:
        if start := next((each for each in reversed(starts) if pattern.startswith(each)), None):
            raise InvalidArgumentError(
                f"a filter starts inside the folder, so write '/{pattern.removeprefix(start)}' "
                f"for {pattern!r}",
                uri=folder.uri,
            )


def refuse_root(location: Location, advice: str) -> None:
    """Raise for the top of a disk or a whole bucket."""
    if location.filesystem.is_root(location.path):
        raise FailedPreconditionError(f"it is a root or a whole bucket; {advice}", uri=location.uri)


def _remove_tree(top: Entry, journal: Journal, itemize: bool) -> None:
    """Files go as their listing arrives, so that memory does not grow with their number."""
    location, folders, failed_before = top.location, [top], len(journal.failures)
    entries = Walker(journal.fail).walk(location) if itemize or journal.dry_run else iter(())
    while batch := list(islice(entries, _BATCH)):
        folders += (each for each in batch if each.is_real_directory)
        _delete_files([each for each in batch if not each.is_real_directory], journal)
        if len(batch) == _BATCH and len(journal.failures) == failed_before:
            above = {batch[-1].name, *folders_above(batch[-1].name)}
            passed = [each for each in folders[1:] if each.name not in above]
            folders = [top, *(each for each in folders[1:] if each.name in above)]
            if location.filesystem.guarantees.real_directories:
                delete_entries(passed, journal)
            else:  # Their markers, if they have any, go at the end.
                for folder in reversed(passed):
                    journal.record(deletion(folder))
    if len(journal.failures) == failed_before:
        if not journal.dry_run:
            # In a store, a folder may have gone with its content.
            with suppress(*[NotFoundError] * itemize):
                location.filesystem.delete_recursively(_path_of_folder_alone(top))
        for folder in reversed(folders):
            journal.record(deletion(folder))


def _remove_part(top: Entry, journal: Journal, filters: Exclusions) -> None:
    """Delete what the filters let through. A folder goes if it is asked for and nothing stays."""
    walker, failed_before = Walker(journal.fail, exclude=filters), len(journal.failures)
    entries = [replace(top, name=""), *list_filtered(walker, top.location)]
    # The walk lets every folder through, and takes a link to one for a folder.
    staying = {
        *walker.excluded,
        *(e.name for e in entries if not filters.includes(e.name, e.is_real_directory)),
    }
    staying |= {above for name in staying for above in ("", *folders_above(name))}
    doomed = [each for each in entries if each.name not in staying]
    delete_entries([each for each in doomed if not each.is_real_directory], journal)
    if len(journal.failures) == failed_before:
        delete_entries([each for each in doomed if each.is_real_directory], journal)


def _path_of_folder_alone(folder: Entry) -> str:
    """In a store, a file may share a matched folder's name. Then only a slash spares it."""
    location = folder.location
    if folder.is_named or location.filesystem.guarantees.real_directories:
        return location.path
    found = location.stat_if_exists()
    return f"{location.path}/" if found and not found.is_directory else location.path


def _delete_files(
    files: list[Entry], journal: Journal, *, record: bool = True, as_listed: bool = False
) -> list[Location]:
    """Delete files of one filesystem, and return those that stay."""
    failures: dict[str, OpError] = {}
    if files and not journal.dry_run:
        filesystem = files[0].location.filesystem
        listed = {entry.location.path: entry.statistics for entry in files}
        failures = (
            _delete_as_listed(filesystem, listed) if as_listed else filesystem.delete_files(listed)
        )
    for entry in files:
        if error := failures.get(entry.location.path):
            journal.fail(entry.location, error)
        elif record:
            journal.record(deletion(entry))
    return [entry.location for entry in files if entry.location.path in failures]


def delete_entries(
    entries: Sequence[Entry], journal: Journal, *, record: bool = True, as_listed: bool = False
) -> None:
    """Delete files in batches, then folders from the deepest up. Nothing unlisted is touched.

    With ``as_listed``, a file that is no longer the version listed stays, as a failure.
    """
    delete_files = partial(_delete_files, journal=journal, record=record, as_listed=as_listed)

    def delete_folder(entry: Entry) -> None:
        with journal.attempt(entry.location):
            if not journal.dry_run:
                _delete_empty_folder(entry.location)
            if record:
                journal.record(deletion(entry))

    for filesystem in dict.fromkeys(entry.location.filesystem for entry in entries):
        own = [entry for entry in entries if entry.location.filesystem is filesystem]
        files = [entry for entry in own if not entry.is_real_directory]
        if files[1:]:
            from tensorvfs.transfer.roles import files_that_go_with, rank

            # What names others goes first, so a stop leaves litter, not a checkpoint with holes.
            undeleted: list[Location] = []
            for _, group in groupby(sorted(files, key=rank), rank):
                needed = files_that_go_with(undeleted, [])
                undeleted += delete_files([each for each in group if each.location not in needed])
        else:
            delete_files(files)
        folders = [entry for entry in own if entry.is_real_directory]
        for _, level in groupby(sorted(folders, key=_depth, reverse=True), _depth):
            run_all(delete_folder, level, files_at_once(filesystem), Cancellation())


def _delete_as_listed(
    filesystem: Filesystem, listed: Mapping[str, FileStatistics]
) -> dict[str, OpError]:
    links = [path for path, each in listed.items() if each.is_symlink]  # They hold no content.
    files = {path: each for path, each in listed.items() if not each.is_symlink}
    failures = filesystem.delete_unchanged_files(files) | filesystem.delete_files(links)
    names_by_version = Counter(each.version for each in files.values())
    rest = [path for path in files if path not in failures]
    for path in compress(rest, filesystem.paths_exist(rest)):
        try:
            then, now = files[path], filesystem.stat(path)
        except NotFoundError:  # Its other writer has just deleted it.
            continue
        # Deleting one hard link changes the version of the others, but not their time.
        if then.ctime_nsec and names_by_version[then.version] > 1 and is_same_content(then, now):
            failures |= filesystem.delete_unchanged_files({path: now})
        elif not now.is_directory:  # In a store, a folder may share the name.
            failures[path] = changed_since_listed()
    return failures


def changed_since_listed() -> AbortedError:
    return AbortedError(f"it is kept, since it has changed; {_IF_BUSY}")


def _delete_empty_folder(folder: Location) -> None:
    # On a store it may have gone with its content, leaving a file that shares its name. And there
    # may be no operation for it.
    is_prefix = not folder.filesystem.guarantees.real_directories
    try:
        with suppress(NotFoundError, *[NotADirectory] * is_prefix):
            if folder.filesystem.implements("delete_dir") or folder.stat():
                folder.filesystem.delete_dir(folder.path)
    except FailedPreconditionError as error:
        with suppress(OpError):
            if folder.filesystem.list_unfinished_writes(folder.path):
                error.message = (
                    f"it is kept, since it holds an unfinished write; {_IF_BUSY}, and if that was "
                    "killed, run 'tvfs ckpt gc' first"
                )
            elif added := folder.filesystem.get_children(folder.path):
                error.message = f"it is kept, since it now holds {min(added)}; {_IF_BUSY}"
        raise


def _depth(entry: Entry) -> int:
    return entry.location.path.rstrip("/").count("/")


def deletion(entry: Entry) -> Change:
    length = None if entry.is_real_directory else entry.statistics.length
    return Change("delete", entry.location, length=length)
