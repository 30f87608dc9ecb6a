"""Sorts the steps into one folder by checkpoint, and looks at the checkpoints that are there."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

from tensorvfs.checkpoint.finding import (
    STEP,
    deciding_file,
    sole_model,
)
from tensorvfs.checkpoint.formats import possible_heads
from tensorvfs.checkpoint.formats.layout import Layout
from tensorvfs.checkpoint.formats.registry import is_claimed, layouts
from tensorvfs.checkpoint.formats.weight_map import shards_named_for
from tensorvfs.checkpoint.model.names import CONFIG
from tensorvfs.checkpoint.survey import Survey, read_manifest
from tensorvfs.errors import FailedPreconditionError, OpError
from tensorvfs.files.listing import Entry
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import paths
from tensorvfs.transfer.copier import Copier
from tensorvfs.transfer.destinations import above, heads_around, marks_above
from tensorvfs.transfer.plan import Plan, Step
from tensorvfs.transfer.roles import (
    Residents,
    is_shard,
    manifest_layout,
    may_be_data,
    require_one_save,
    tree_marks,
)


@dataclass
class Group:
    """The files of one checkpoint in the source."""

    layout: Layout
    head: str
    """Its manifest, or the one file that it is."""
    members: list[str] = field(default_factory=list)
    """The others that the source's listing has."""
    has_gaps: bool = False
    """Whether its manifest lists a file that is not among them."""

    @property
    def is_single(self) -> bool:
        return not self.layout.is_manifest(self.head)

    @property
    def name(self) -> str:
        return self.head if self.is_single else self.layout.checkpoint_name(self.head)


@dataclass
class FolderPair:
    """The files that go from one folder to another and keep their names."""

    plan: Plan
    source: Location
    target: Location
    steps: dict[str, Step] = field(default_factory=dict)
    is_alone: bool = False
    """Its one step copies no part of a checkpoint as such, but may land on one all the same."""
    unmatched: set[str] = field(default_factory=set)
    """The names that only the target of a sync has."""
    doomed: set[str] = field(default_factory=set)
    """Those of them that ``--delete`` is to delete, and such folders."""
    has_other_manifest: bool = False
    """Whether the target has one that is not copied."""
    succeeds_step: bool = False
    """Whether it is part of a step folder, beside which ``--delete`` is to delete another."""
    _before: Survey | None = None
    _residents: Residents | None = None
    _listing: threading.Lock = field(default_factory=threading.Lock)
    _comparing: threading.Lock = field(default_factory=threading.Lock)
    _compared: set[str] = field(default_factory=set)

    @property
    def is_tree(self) -> bool:
        return self._sample.is_in_tree and not self.is_alone

    @cached_property
    def pointers(self) -> list[str]:
        return [each.pointer for each in layouts() if each.pointer and each.pointer in self.steps]

    @property
    def is_run(self) -> bool:
        """Whether a pointer is copied, or is to be deleted."""
        return bool(self.pointers) or any(each.pointer in self.doomed for each in layouts())

    @property
    def before(self) -> Survey:
        """The target, as it was before anything was copied."""
        with self._listing:  # cached_property has one lock for all folders, or from 3.12 none.
            self._before = self._before or Survey(self.target)
        return self._before

    def wants(self, name: str) -> bool:
        """Tell whether a file was asked for, even if it came too late to be listed."""
        filters = self._sample.filters
        return name in self.steps or (
            filters is not None and not filters.cover(self._path(name), is_directory=False)
        )

    def is_due(self) -> bool:
        """Tell whether checkpoints may have to be copied."""
        is_changed = self.unmatched or any(step.writes for step in self.steps.values())
        return bool(is_changed or self.succeeds_step) and not self.is_alone

    def look_again(self, name: str) -> Step:
        """Return a file's step as the source stands now. ``NotFoundError`` if it lacks the file."""
        source = self.source.child(name)
        entry = replace(
            self._sample.source, location=source, statistics=source.stat(), name=self._path(name)
        )
        return replace(
            self._sample, source=entry, target=self.target.child(name), need="copy", old=None
        )

    def groups(self) -> list[Group]:
        """Find the checkpoints. A file that only has a manifest's name makes a group too."""
        if self.source.parent.name == ".no_exist":
            return []  # Hugging Face's cache notes there, in empty files, what a model lacks.
        survey = Survey(
            self.source, entries={n: s.source.statistics for n, s in self.steps.items()}
        )
        groups = []
        for name in self.steps:
            if layout := manifest_layout(name):
                group = Group(layout, name)
                saves = survey.saves(layout).get(group.name, {}).values()
                members = [file for files in saves for file in files]
                is_complete = any(layout.names(group.name, len(each)) == each for each in saves)
                if layout.shares_files or not is_complete:
                    with suppress(OpError):  # Its copy will meet the same error, and report it.
                        manifest = read_manifest(self.source.child(name), layout)
                        members += manifest.files if manifest else ()
                        if manifest and not manifest.content and layout.shares_files:
                            members += shards_named_for(group.name, self.steps)
                group.has_gaps = any(each not in self.steps for each in members)
                members += layout.companions(group.name)
                group.members = [each for each in dict.fromkeys(members) if each in self.steps]
                groups.append(group)
        # A model in one file goes before an index that it hides.
        grouped = {name for each in groups for name in (each.head, *each.members)}
        models = {self.model or "", *(each.name for each in groups if each.layout.has_single_file)}
        singles = sorted(n for n in models - grouped if n in self.steps and is_claimed(n))
        layout = next((each for each in layouts() if each.has_single_file), None)
        return [Group(layout, name) for name in singles if layout] + groups

    def other_form(self, group: Group) -> list[str]:
        """Return the names of a model's single file if shards are copied, and the reverse.

        A copy retires them, so there are none if the filters leave out any.
        """
        layout, names = group.layout, [group.name]
        if not layout.has_single_file:
            return []
        if group.is_single:
            names = list(layout.manifest_names(group.name))
            for name in self.before.among(names):
                manifest = read_manifest(self.target.child(name), layout)
                names += set(manifest.files if manifest else ()).difference([group.name])
        return names if all(map(self.wants, names)) and names[0] not in self.steps else []

    @property
    def residents(self) -> Residents:
        self._residents = self._residents or Residents(self.before)
        return self._residents

    def may_touch_checkpoint(self, name: str) -> bool:
        """Tell whether a file may replace a model, or be one that a manifest there lists."""
        if not may_be_data(name) or self.has_other_manifest:
            return may_be_data(name)
        if self.plan.mirrors and self.steps[name].old is None:  # A sync has listed its target.
            return False
        return (self.is_tree or self._has_manifest) and name in self.before.files

    def require_one_save(self, head: str, copier: Copier) -> None:
        """Raise if the source folder holds another save than a manifest at the target does."""
        with self._comparing:  # However many shards are put back, the rest is read once.
            if head not in self._compared:
                present = self.before.among([head, *self.residents.files_of(head)])
                require_one_save(copier, self.source, self.target, head, present)
                self._compared.add(head)

    def require_unshared(self, head: str, names: Iterable[str]) -> None:
        """Raise if a checkpoint that stays at the target lists any of these files."""
        for other in self.residents.sharing_manifests:
            stays = other != head and other not in self.steps and other not in self.doomed
            if stays and (shared := self.residents.files_of(other).intersection(names)):
                raise FailedPreconditionError(
                    f"not copied, since the target's {other} needs the {min(shared)} that is "
                    "there; delete that checkpoint, or copy to another folder",
                    uri=self.source.child(head).uri,
                )

    @cached_property
    def _has_manifest(self) -> bool:
        return any(map(manifest_layout, self.steps))

    @cached_property
    def model(self) -> str | None:
        """The file that the source folder opens as, or would if it were whole."""
        if not self.is_tree:
            return None
        found = deciding_file(self.steps) or sole_model(self.steps)
        heads = {name: layout for name in self.steps if (layout := manifest_layout(name))}
        if found or CONFIG not in self.steps or len(heads) != 1:
            return found
        name, layout = heads.popitem()
        manifest = read_manifest(self.source.child(name), layout)
        return name if manifest and (manifest.content or any(map(is_shard, self.steps))) else None

    @property
    def _sample(self) -> Step:
        return next(iter(self.steps.values()))

    def _path(self, name: str) -> str:
        return paths.join(self._sample.source.name.rpartition("/")[0], name)


def other_heads(copier: Copier) -> list[Location]:
    """Return what may be manifests and marks around the targets, but for those that are copied."""
    plan = copier.plan
    # A sync has listed its target. The others list the folders that they write to here.
    found = [*(each.location for each in plan.unmatched if not each.is_directory), *plan.excluded]

    def list_below(folder: Location) -> None:
        with plan.journal.attempt(folder):
            survey = Survey(folder)
            found.extend(map(folder.child, possible_heads(survey.files)))
            pending.extend(inner.intersection(map(folder.child, survey.folders)))

    # From the top down, since a folder that the target lacks needs no listing.
    inner = {each for each in plan.folders if each.name and each.parent in plan.folders}
    tops = pending = list(plan.folders.keys() - inner)
    while pending and plan.merges:
        level, pending = pending, []
        copier.each(list_below, level)
    writing = [step for step in plan.steps.values() if step.writes and not step.source.is_directory]
    if named := [(step.source.location, step.target) for step in writing if not step.is_in_tree]:
        found += heads_around(named, may_be_data, tree_marks())
    if writing and (plan.merges or plan.mirrors):
        found += marks_above(tops, tree_marks())
    # The folders above are found by their real paths, and a target may be typed in another way.
    real, names = cache(Location.canonical), {each.name for each in found}
    copied = {(real(to.parent), to.name) for to in plan.steps if to.name in names}
    names = {name for _, name in copied}
    return [
        each
        for each in dict.fromkeys(found)
        if not (each.name in names and (real(each.parent), each.name) in copied)
    ]


def sort_by_folder(plan: Plan, heads: list[Location]) -> list[FolderPair]:
    """Pair the folders. A file that gets another name is no part of a checkpoint, and is alone."""
    pairs: dict[object, FolderPair] = {}
    unmatched, doomed = names_by_folder(plan.unmatched), defaultdict[Location, set[str]](set)
    for each in plan.extras:
        doomed[each.location.parent].add(each.location.name)
    guarded = {each.parent for each in heads if manifest_layout(each.name)}
    leaving = (each.location for each in plan.extras if each.is_directory)
    runs = {each.parent for each in leaving if STEP.fullmatch(each.name)}
    for step in plan.steps.values():
        source, name, folder = step.source, step.target.name, step.target.parent
        is_alone = (
            name != source.location.name or source.is_directory or source.statistics.is_special
        )
        key = step.target if is_alone else (source.location.parent, folder)
        if key not in pairs:
            pair = pairs[key] = FolderPair(plan, source.location.parent, folder, is_alone=is_alone)
            pair.unmatched, pair.has_other_manifest = set(unmatched[folder]), folder in guarded
            pair.doomed = doomed[folder]
            places = (folder, *above(folder)) if runs else ()
            pair.succeeds_step = any(p.parent in runs and STEP.fullmatch(p.name) for p in places)
        pairs[key].steps[name] = step
    return list(pairs.values())


def names_by_folder(entries: Iterable[Entry]) -> dict[Location, dict[str, Entry]]:
    folders: dict[Location, dict[str, Entry]] = defaultdict(dict)
    for entry in entries:
        if not entry.is_directory:
            folders[entry.location.parent][entry.location.name] = entry
    return folders
