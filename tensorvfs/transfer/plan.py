"""What ``cp``, ``mv`` or ``sync`` has to do."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from tensorvfs.files.copying import own_mtime
from tensorvfs.files.journal import Journal
from tensorvfs.files.listing import Entry, Walker, folders_above
from tensorvfs.files.location import Location
from tensorvfs.files.patterns import Exclusions
from tensorvfs.filesystem_api import FileStatistics
from tensorvfs.filesystem_api.errors import AlreadyExistsError, InvalidArgumentError
from tensorvfs.transfer.destinations import Pair, is_store, place_under
from tensorvfs.transfer.filtering import list_filtered

Need: TypeAlias = Literal["copy", "compare", "skip", "keep"]
"""A target is skipped on proof that it equals its source, and kept because the user said so."""


@dataclass(frozen=True, slots=True)
class Step:
    """One file to copy, or one file or folder to rename."""

    source: Entry
    target: Location
    need: Need = "copy"
    old: FileStatistics | None = None
    """What the target holds now. A plan that needs no look at a store leaves this out."""
    is_rename: bool = False
    filters: Exclusions | None = None
    """Those of the source's tree, if a tree was asked for."""

    @property
    def writes(self) -> bool:
        return self.need in ("copy", "compare")

    @property
    def is_in_tree(self) -> bool:
        """Whether files that appear beside the source are wanted too."""
        return self.filters is not None


@dataclass
class Plan:
    """Obstacles are deleted first, then the steps are taken, and all other deleting comes last."""

    journal: Journal
    target: Location
    """As it was typed."""
    exclude: Exclusions = field(default_factory=Exclusions)
    moves: bool = False
    no_clobber: bool = False
    mirrors: bool = False
    """It is a sync, which later runs will compare with."""
    compares_content: bool = False
    """Nothing counts as proof but checksums, even if a file has to be downloaded for one."""
    updates: bool = False
    """Targets that are newer than their sources are kept."""
    preserves: bool = False
    """Copies get their sources' own times, through stores too."""
    may_wind_back: bool = False
    """A run may replace one that has gone further."""
    is_unseen: bool = False
    """Nobody reads the target until it is complete, so checkpoints are copied as plain files."""
    is_filtered: bool = False
    """Something in the sources was left out."""

    obstacles: list[Entry] = field(default_factory=list)
    """Files and links where folders must go, and folders where files must."""
    steps: dict[Location, Step] = field(default_factory=dict)
    """By target."""
    trees: list[tuple[Entry, list[Entry]]] = field(default_factory=list)
    """Each source folder, with all that was found in it."""
    folders: dict[Location, Entry] = field(default_factory=dict)
    """The source folders, by target."""
    merges: bool = False
    """Whether ``cp`` or ``mv`` puts a folder into one that exists, which it has not listed."""
    unmatched: list[Entry] = field(default_factory=list)
    """What the target of a sync holds and the source lacks."""
    excluded: list[Location] = field(default_factory=list)
    """What the target of a sync holds and the filters leave out."""
    extras: list[Entry] = field(default_factory=list)
    """Those of them that are to be deleted."""
    empty_folders: list[Location] = field(default_factory=list)
    moved_folders: list[Entry] = field(default_factory=list)
    """Source folders, and links to folders, to delete if all that they held has moved."""
    left_behind: list[Location] = field(default_factory=list)
    """Sources that are passed over, so that their folders have to stay."""

    def add(self, step: Step) -> None:
        """Add a step, unless another source has claimed its target."""
        other = self.steps.setdefault(step.target, step).source.location
        if other != step.source.location:
            error = AlreadyExistsError(
                f"{other} goes to the same target, {step.target}", uri=step.source.location.uri
            )
            self.journal.fail(step.source.location, error)

    def is_newer(self, target: Entry, source: Entry) -> bool:
        """Compare times for ``--update``. Listings of a store lack those of ``--preserve``."""

        def time(file: Entry) -> int:
            is_stored = self.preserves and is_store(file.location.filesystem)
            found = is_stored and file.location.stat_if_exists()
            return own_mtime(found) if found else file.statistics.mtime_nsec

        return time(target) > time(source)

    def warn_if_emptied(self) -> None:
        if self.is_filtered and not self.steps:
            self.journal.warn("--include and --exclude leave no file to copy")

    def add_empty_folders(self, pair: Pair, entries: list[Entry], lasting: Set[str]) -> None:
        """Add the folders that no file will bring about, and that the target will not have."""
        accounted = {entry.name.rpartition("/")[0] for entry in entries} | set(lasting)
        if "" not in accounted:
            self.empty_folders.append(pair.target)
        for entry in entries:
            if entry.is_directory and entry.name not in accounted:
                target = pair.target.child(entry.name)
                if target not in self.steps:  # A link that is renamed as it is.
                    self.empty_folders.append(target)

    def filters_of(self, pair: Pair) -> Exclusions:
        return self.exclude.within(pair.source.name) if pair.is_one_of_several else self.exclude

    def list_source(self, pair: Pair, *, follow_links: bool = True) -> list[Entry]:
        """List a source folder, without the names that have no place in the target."""
        filters = self.filters_of(pair)
        walker = Walker(self.journal.fail, exclude=filters, follows=lambda _: follow_links)
        entries = []
        for entry in list_filtered(walker, pair.source.location):
            try:
                place_under(pair.target, entry)
                entries.append(entry)
            except InvalidArgumentError as error:
                self.left_behind.append(entry.location)
                if not entry.is_directory:
                    self.journal.fail(entry.location, error)
        for loop in walker.loops:
            self.journal.warn(f"{loop.location}: skipped, since it links to a folder above itself")
            self.left_behind.append(loop.location)
        self.is_filtered |= bool(walker.excluded)
        if filters:
            entries = _without_unwanted_folders(entries, filters)
        return self.add_source(pair, entries)

    def add_source(self, pair: Pair, entries: list[Entry]) -> list[Entry]:
        """Note what a source folder holds, and return that."""
        self.trees.append((pair.source, entries))
        self.folders[pair.target] = pair.source
        self.folders |= {pair.target.child(e.name): e for e in entries if e.is_directory}
        return entries


def _without_unwanted_folders(entries: list[Entry], filters: Exclusions) -> list[Entry]:
    files = (each for each in entries if not each.is_directory)
    filled = {name for file in files for name in folders_above(file.name)}
    return [
        each
        for each in entries
        if each.name in filled or filters.includes(each.name, each.is_directory)
    ]
