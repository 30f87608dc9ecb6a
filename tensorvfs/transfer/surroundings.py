"""Looks for the manifests and commit marks around files that were named, at a bounded cost.

It goes by names alone, and does not load the formats.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import compress, islice

from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint.formats import TREE_MARK, possible_heads
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api.errors import OpError
from tensorvfs.filesystem_api.splitting import reads_are_cheap
from tensorvfs.transfer.destinations import look_at

_MOST_LOOKS = 16
_PAGE = 1000


def heads_around(
    files: Collection[tuple[Location | None, Location]],
    is_data: Callable[[str], bool] = lambda name: False,
    tree_marks: Sequence[str] = (TREE_MARK,),
) -> list[Location]:
    """Return what may be heads of the checkpoints that these sources' targets belong to.

    A far folder costs one page of its listing, unless a file that ``is_data`` is replaced there. An
    upload to a free name costs none, unless the source lies in a checkpoint.
    """
    by_folder = defaultdict(list)
    for source, target in files:
        by_folder[source and source.parent, target.parent].append(target)
    whole_listings: dict[Location, bool] = defaultdict(bool)
    for (home, folder), targets in by_folder.items():
        if not _is_near(folder) and len(files) <= _MOST_LOOKS:
            targets = list(filter(look_at, targets))
        is_upload = home and _is_near(home) and not targets
        if not (home and is_upload) or _heads_in(home) or marks_above([home], tree_marks):
            whole_listings[folder] |= any(is_data(each.name) for each in targets)
    beside = map_all(lambda item: _heads_in(*item), whole_listings.items(), _MOST_LOOKS)
    return [*(head for heads in beside for head in heads), *marks_above(whole_listings, tree_marks)]


def marks_above(folders: Iterable[Location], names: Sequence[str]) -> list[Location]:
    """Return the files of these names in the folders above these."""
    parents = {each for folder in folders for each in above(folder.canonical())}
    marks = [parent.child(name) for parent in parents for name in names]
    threads = 1 if all(map(_is_near, parents)) else _MOST_LOOKS
    return list(compress(marks, map_all(_is_file, marks, threads)))


def above(file: Location) -> Iterator[Location]:
    while file.parent != file and file.name and not file.filesystem.is_root(file.path):
        yield (file := file.parent)


def _heads_in(folder: Location, is_whole: bool = False) -> list[Location]:
    filesystem, names = folder.filesystem, list[str]()
    with suppress(OpError):  # It is missing, or we may only write.
        if _is_near(folder):
            names += filesystem.get_children(folder.path)
        else:
            listing = islice(filesystem.scan(folder.path), None if is_whole else _PAGE)
            names += (name for name, _ in listing)
    return list(map(folder.child, possible_heads(names)))


def _is_file(file: Location) -> bool:
    with suppress(OpError):
        return not file.stat().is_directory
    return False


def _is_near(place: Location) -> bool:
    return reads_are_cheap(place.filesystem.read_hints)
