"""Sorts the steps into one folder by checkpoint, and looks at the checkpoints that are there."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from tensorvfs.checkpoint.finding import deciding_file, is_addition
from tensorvfs.checkpoint.formats.layout import Layout
from tensorvfs.checkpoint.formats.probe import look
from tensorvfs.checkpoint.formats.registry import is_claimed, layouts
from tensorvfs.checkpoint.survey import Survey, read_manifest
from tensorvfs.errors import FailedPreconditionError, OpError
from tensorvfs.files.listing import Entry
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import paths
from tensorvfs.transfer.plan import Plan, Step
from tensorvfs.transfer.residents import Residents, may_be_data
from tensorvfs.transfer.roles import latest_of, manifest_layout, pointer_layout

_MOST_LOOKS = 16


@dataclass
class Group:
    """The files of one checkpoint in the source."""

    layout: Layout
    head: str
    """Its manifest, or the one file that it is."""
    members: list[str] = field(default_factory=list)
    """The others that the source's listing has."""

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
    unmatched: set[str] = field(default_factory=set)
    """The names that only the target of a sync has."""
    _before: Survey | None = None
    _residents: Residents | None = None
    _listing: threading.Lock = field(default_factory=threading.Lock)

    @property
    def is_tree(self) -> bool:
        return self._sample.is_in_tree

    @cached_property
    def is_settled(self) -> bool:
        """Whether the listings show nothing to copy and nothing left over."""
        return not self.unmatched and not any(step.writes for step in self.steps.values())

    @cached_property
    def pointers(self) -> list[str]:
        return [each.pointer for each in layouts() if each.pointer and each.pointer in self.steps]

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

    def filtered_out(self, pointer: str) -> str | None:
        """Return the checkpoint that a new pointer would name in vain, owing to the filters."""
        layout = pointer_layout(pointer)
        if not (layout and self._sample.filters) or self.before.get(pointer):
            return None
        latest = latest_of(self.source.child(pointer), layout)
        for head in (*layout.manifest_names(latest), latest) if latest else ():
            if look(self.source.child(head)):
                return None if self.wants(head) or look(self.target.child(head)) else latest
        return None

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
        survey = Survey(
            self.source, entries={n: s.source.statistics for n, s in self.steps.items()}
        )
        groups = []
        for name in self.steps:
            if layout := manifest_layout(name):
                group = Group(layout, name)
                saves = survey.saves(layout).get(group.name, {}).values()
                members = [file for files in saves for file in files]
                if layout.shares_files or not members:
                    with suppress(OpError):  # Its copy will meet the same error, and report it.
                        manifest = read_manifest(self.source.child(name), layout)
                        members += manifest.files if manifest else ()
                members += layout.companions(group.name)
                group.members = [each for each in dict.fromkeys(members) if each in self.steps]
                groups.append(group)
        model = self._model
        if model and not any(model in (each.head, each.name, *each.members) for each in groups):
            layout = next((each for each in layouts() if each.has_single_file), None)
            if layout and is_claimed(model):
                groups.append(Group(layout, model))
        return groups

    @cached_property
    def doomed(self) -> set[str]:
        """The names at the target that ``--delete`` is to delete."""
        return {e.location.name for e in self.plan.extras if e.location.parent == self.target}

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

    def require_unhidden(self) -> None:
        """Raise if the target would go on opening as an older checkpoint than the one copied."""
        if not self._model or self.plan.no_clobber or is_addition(self._model):
            return
        doomed = set(self.doomed)
        if (layout := manifest_layout(self._model)) and layout.has_single_file:
            single = layout.checkpoint_name(self._model)
            doomed |= {single} if self.wants(single) else set()  # The commit retires it.
        hider = deciding_file(self.before.files.keys() - doomed | self.steps.keys())
        if hider and hider not in self.steps and (self.wants(hider) or not pointer_layout(hider)):
            raise FailedPreconditionError(
                f"nothing was copied, since this folder would go on opening as what its {hider} "
                f"stands for, and not as {self._model}; delete that, or sync with --delete",
                uri=self.target.uri,
            )

    @property
    def residents(self) -> Residents:
        self._residents = self._residents or Residents(self.before)
        return self._residents

    def may_replace_data(self, name: str) -> bool:
        """Tell whether a file could replace one that a checkpoint at the target needs."""
        if self.plan.mirrors and self.steps[name].old is None:  # A sync has listed its target.
            return False
        return may_be_data(name) and name in (self.before if self.is_tree else self._named).files

    def require_unshared(self, head: str, names: Iterable[str]) -> None:
        """Raise if a checkpoint that stays at the target lists any of these files."""
        for other, layout in self.residents.sharing_manifests:
            stays = other != head and other not in self.steps and other not in self.doomed
            if stays and (shared := self.residents.files_of(other, layout).intersection(names)):
                raise FailedPreconditionError(
                    f"not copied, since the target's {other} needs the {min(shared)} that is "
                    "there; delete that checkpoint, or copy to another folder",
                    uri=self.source.child(head).uri,
                )

    @cached_property
    def _named(self) -> Survey:
        """The targets of files that were named. For a few, that takes no listing of the folder."""
        names = list(filter(may_be_data, self.steps))
        survey = self.before if len(names) > _MOST_LOOKS else Survey(self.target, is_listed=False)
        survey.among(names)
        return survey

    @cached_property
    def _model(self) -> str | None:
        return deciding_file(self.steps) if self.is_tree else None

    @property
    def _sample(self) -> Step:
        return next(iter(self.steps.values()))

    def _path(self, name: str) -> str:
        return paths.join(self._sample.source.name.rpartition("/")[0], name)


def sort_by_folder(plan: Plan) -> tuple[list[FolderPair], list[Step]]:
    """Return the pairs of folders, and the steps that copy no part of a checkpoint as such."""
    pairs: dict[tuple[Location, Location], FolderPair] = {}
    others, unmatched = [], names_by_folder(plan.unmatched)
    for step in plan.steps.values():
        source, name = step.source, step.target.name
        if name != source.location.name or source.is_directory or source.statistics.is_special:
            others.append(step)
            continue
        ends = source.location.parent, step.target.parent
        if ends not in pairs:
            pairs[ends] = FolderPair(plan, *ends, unmatched=set(unmatched[ends[1]]))
        pairs[ends].steps[name] = step
    return list(pairs.values()), others


def names_by_folder(entries: Iterable[Entry]) -> dict[Location, dict[str, Entry]]:
    folders: dict[Location, dict[str, Entry]] = defaultdict(dict)
    for entry in entries:
        if not entry.is_directory:
            folders[entry.location.parent][entry.location.name] = entry
    return folders
