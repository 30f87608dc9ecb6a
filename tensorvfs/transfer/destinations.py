"""Where each source of a copy or move goes, what stands there, and the targets that are refused."""

from __future__ import annotations

import ntpath
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress, islice

from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint.formats import TREE_MARK, possible_heads
from tensorvfs.files.copying import is_near, is_same, write_file
from tensorvfs.files.journal import Journal
from tensorvfs.files.listing import Entry
from tensorvfs.files.location import Location
from tensorvfs.files.matching import describe, ends_in_dots, expand_all, locate
from tensorvfs.filesystem_api import FileStatistics, Filesystem, FilesystemWrapper, paths
from tensorvfs.filesystem_api.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    IsADirectory,
    NotADirectory,
    NotFoundError,
    OpError,
    PermissionDeniedError,
    UnimplementedError,
)

_MOST_LOOKS = 16
_PAGE = 1000


@dataclass(frozen=True)
class Pair:
    """A file or folder that was named, and the name that it is to have."""

    source: Entry
    target: Location
    name: str = ""
    """The target's path below the one that was typed."""
    is_one_of_several: bool = False
    """It is a pattern's match or has company, so that filters see its own name too."""


def pair_up(
    sources: Sequence[str],
    target_text: str,
    journal: Journal,
    *,
    recursive: bool,
    version_id: str | None = None,
) -> Iterator[Pair]:
    """Apply the rules of ``cp``: sources go into the target if it is a folder, or has to be."""
    target = locate(target_text)
    found = list(expand_all(sources, journal, version_id))
    if not found:
        return
    existing = look_at(target)
    are_several = len(sources) > 1 or found[0].is_pattern
    must_be_folder = names_folder(target_text) or are_several
    if must_be_folder and existing and not existing.is_directory:
        raise NotADirectory("the target must be a folder, but is a file", uri=target.uri)
    goes_into = must_be_folder or (existing and existing.is_directory)
    for matches in found:
        means_content = not matches.is_pattern and ends_in_dots(matches.text)
        for entry in matches.selected(recursive):
            with journal.attempt(entry.location):
                if entry.is_directory and not recursive:
                    raise IsADirectory("it is a folder; add -r", uri=entry.location.uri)
                name = entry.name if goes_into and not means_content else ""
                place = place_under(target, entry) if name else target
                pair = Pair(entry, place, name, are_several and not means_content)
                refuse_overlap(pair)
                yield pair


def names_folder(text: str) -> bool:
    """Tell a name that can only be a folder's."""
    return text.endswith(("/", os.sep)) or ends_in_dots(text)


def look_at(target: Location) -> FileStatistics | None:
    """Give a target's statistics. Credentials that may only write see nothing there."""
    try:
        return target.canonical().stat_if_exists()  # A slash at the end would hide a file.
    except PermissionDeniedError:
        return None


def target_folder_exists(pair: Pair) -> bool:
    """Tell whether a folder's target is there already; raise if it is a file."""
    existing = look_at(pair.target)
    if existing and not existing.is_directory:
        raise NotADirectory(
            f"a folder cannot replace the file {pair.target}", uri=pair.source.location.uri
        )
    return existing is not None


def place_under(folder: Location, entry: Entry) -> Location:
    """Give an entry's place in a target folder. A store's keys can hold what would lead out."""
    for name in entry.name.split("/"):
        is_special = os.name == "nt" and ntpath.basename(name) != name
        if name in ("", ".", "..") or "\0" in name or is_special:
            raise InvalidArgumentError(
                f"the name {entry.name!r} has no safe place under {folder}", uri=entry.location.uri
            )
    return folder.child(entry.name)


def lies_within(inner: Location, outer: Location) -> bool:
    """Tell whether a place is a folder or lies below it, through links too."""
    return inner.filesystem is outer.filesystem and paths.is_within(
        inner.canonical().path, outer.canonical().path
    )


def unwrapped(location: Location) -> Location:
    """Give a place as the filesystem under all layers knows it."""
    filesystem, path = location.filesystem, location.path
    while isinstance(filesystem, FilesystemWrapper):
        path = filesystem.inner_path(path)
        filesystem = filesystem.inner
    return Location(filesystem, path)


def refuse_overlap(pair: Pair) -> None:
    """Raise if writing the target would change the source."""
    source = pair.source.location
    if is_same(source, pair.target):
        raise InvalidArgumentError(f"it is the same as the target, {pair.target}", uri=source.uri)
    if not pair.source.is_directory:
        return
    real_source, real_target = unwrapped(source), unwrapped(pair.target)
    if lies_within(real_target, real_source) and not is_same(real_source, real_target):
        raise InvalidArgumentError(
            f"a folder cannot go into itself, to {pair.target}", uri=source.uri
        )
    if lies_within(source, pair.target):
        way_down = source.canonical().path.removeprefix(pair.target.canonical().path).strip("/")
        if look_at(source.child(way_down)):
            raise InvalidArgumentError(
                f"its own {way_down!r} would replace it in {pair.target}", uri=source.uri
            )


def refuse_alias(pair: Pair) -> None:
    """Raise if two filesystems show the same place, where a move would delete the only copy."""
    source, target = pair.source.location, pair.target
    if source.filesystem is target.filesystem or not look_at(target):
        return
    if not pair.source.is_directory:
        if source.name != target.name:
            return
        source, target = source.parent, target.parent
    if is_alias(source, target):
        raise InvalidArgumentError(
            f"{pair.target} is another name for it", uri=pair.source.location.uri
        )


def is_alias(source: Location, target: Location) -> bool:
    """Tell whether folders on two filesystems are one.

    Names cannot tell, as with two remotes for one server, so this writes a hidden file in the
    target and looks for it in the source.
    """
    probe = target.child(paths.staging_path(""))
    write_file(probe, [])
    try:
        return source.child(probe.name).stat_if_exists() is not None
    finally:
        probe.filesystem.delete_file(probe.path)


class Occupants:
    """Looks below the target that was typed. That may be a link; nothing under it is followed."""

    def __init__(self, top: Location, *, looks_at_stores: bool) -> None:
        self._top = top
        self._looks_at_stores = looks_at_stores
        self._children: dict[str, set[str] | None] = {}

    def find(self, name: str) -> FileStatistics | None:
        """Describe what has a relative name, or for "" the top. Raises if a link lies above it."""
        if not name:
            found = look_at(self._top)
            return found and replace(found, is_symlink=False)
        if is_store(self._top.filesystem) and not self._looks_at_stores:
            return None
        folder, _, bare = name.rpartition("/")
        if folder not in self._children:
            self._children[folder] = self._list(folder)
        children = self._children[folder]
        with suppress(NotFoundError, PermissionDeniedError):  # A link to nothing counts too.
            return describe(self._top.child(name)) if children is None or bare in children else None
        return None

    def find_folder(self, name: str) -> FileStatistics | None:
        """As ``find``, for a name under which files are to go, and so cannot be a link's."""
        found = self.find(name)
        if found and found.is_symlink:
            raise FailedPreconditionError(
                "a link is in the way of a folder; to write through it, name it as the target",
                uri=self._top.child(name).uri,
            )
        return found

    def _list(self, name: str) -> set[str] | None:
        """Give None if the names cannot be had at once."""
        folder = self._top.child(name) if name else self._top
        if is_store(folder.filesystem):
            return None
        if not ((found := self.find_folder(name)) and found.is_directory):
            return set()
        try:
            return set(folder.filesystem.get_children(folder.path))
        except (PermissionDeniedError, UnimplementedError):
            return None


def leads_nowhere(entry: Entry) -> bool:
    return entry.statistics.is_symlink and not entry.location.stat_if_exists()


def broken_link(entry: Entry) -> NotFoundError:
    message = "it is a link to nothing; mend it, delete it, or leave it out with --exclude"
    return NotFoundError(message, uri=entry.location.uri)


def is_store(filesystem: Filesystem) -> bool:
    """Tell one where a name is only a key, so that nothing can be in a file's way."""
    return filesystem.guarantees.atomic_put and not filesystem.guarantees.real_directories


def has_folders(filesystem: Filesystem) -> bool:
    return filesystem.implements("create_dir") or filesystem.implements("recursively_create_dir")


def make_room(target: Location) -> None:
    """Create the folders above a new file, unless the file alone brings them about."""
    filesystem = target.filesystem
    if target.parent.path and has_folders(filesystem) and not is_store(filesystem):
        filesystem.recursively_create_dir(target.parent.path)


def heads_around(
    files: Collection[tuple[Location | None, Location]],
    is_data: Callable[[str], bool] = lambda name: False,
    tree_marks: Sequence[str] = (TREE_MARK,),
) -> list[Location]:
    """Return what may be heads of the checkpoints that these sources' targets belong to.

    Heads are manifests and commit marks. This goes by names alone, and does not load the formats.
    A far folder costs one page of its listing, unless a file that ``is_data`` is replaced there. An
    upload to a free name costs none, unless the source lies in a checkpoint.
    """
    by_folder = defaultdict(list)
    for source, target in files:
        by_folder[source and source.parent, target.parent].append(target)
    whole_listings: dict[Location, bool] = defaultdict(bool)
    for (home, folder), targets in by_folder.items():
        if not is_near(folder) and len(files) <= _MOST_LOOKS:
            targets = list(filter(look_at, targets))
        is_upload = home and is_near(home) and not targets
        if not (home and is_upload) or _heads_in(home) or marks_above([home], tree_marks):
            whole_listings[folder] |= any(is_data(each.name) for each in targets)
    beside = map_all(lambda item: _heads_in(*item), whole_listings.items(), _MOST_LOOKS)
    return [*(head for heads in beside for head in heads), *marks_above(whole_listings, tree_marks)]


def marks_above(folders: Iterable[Location], names: Sequence[str]) -> list[Location]:
    """Return the files of these names in the folders above these."""
    parents = {each for folder in folders for each in above(folder.canonical())}
    marks = [parent.child(name) for parent in parents for name in names]
    threads = 1 if all(map(is_near, parents)) else _MOST_LOOKS
    return list(compress(marks, map_all(_is_file, marks, threads)))


def above(file: Location) -> Iterator[Location]:
    while file.parent != file and file.name and not file.filesystem.is_root(file.path):
        yield (file := file.parent)


def _heads_in(folder: Location, is_whole: bool = False) -> list[Location]:
    filesystem, names = folder.filesystem, list[str]()
    with suppress(OpError):  # It is missing, or we may only write.
        if is_near(folder):
            names += filesystem.get_children(folder.path)
        else:
            listing = islice(filesystem.scan(folder.path), None if is_whole else _PAGE)
            names += (name for name, _ in listing)
    return list(map(folder.child, possible_heads(names)))


def _is_file(file: Location) -> bool:
    with suppress(OpError):
        return not file.stat().is_directory
    return False
