"""Keeping a plan from destroying what it reads, through links and layers too."""

from __future__ import annotations

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from tensorvfs.files.copying import write_file
from tensorvfs.files.listing import Entry, folders_above
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import paths
from tensorvfs.filesystem_api.errors import AlreadyExistsError, FailedPreconditionError, OpError
from tensorvfs.filesystem_api.wrapper import may_change_bytes
from tensorvfs.transfer.destinations import is_alias, is_store, lies_within, look_at, unwrapped
from tensorvfs.transfer.plan import Plan, Step


def protect_sources(plan: Plan) -> Plan:
    """Raise if a step would replace a source, and take what the sources need off the extras."""
    _refuse_twins(plan)
    disk = unwrapped(plan.target).filesystem
    named = [step.source for step in plan.steps.values() if not step.is_in_tree]
    named += [top for top, _ in plan.trees]
    named += _archives_around(named)
    elsewhere = [each for each in named if unwrapped(each.location).filesystem is not disk]
    if not plan.journal.dry_run and any(_may_nest(e.location, plan.target) for e in elsewhere):
        _refuse_aliased_sources(plan)
    if len(elsewhere) == len(named):
        return plan
    sources = _Sources()
    for entry in (*named, *_exposed_entries(plan)):
        sources.add(entry.location, entry.statistics.is_symlink)
    if plan.target not in plan.steps and plan.target.canonical() not in plan.steps:
        sources.add(plan.target, is_link=True)  # A link on the way to it may lie within it.
    for failure in () if plan.mirrors else plan.journal.failures:
        if isinstance(failure.subject, Location):
            sources.add_unlisted(failure.subject)

    for step in list(plan.steps.values()):
        is_link = step.old is not None and step.old.is_symlink
        replaces_nothing = (
            step.old.is_directory and not is_link if step.old else disk.guarantees.real_directories
        )
        if not step.writes or replaces_nothing:
            continue
        if not plan.moves and _is_onto_itself(step, sources):
            plan.steps[step.target] = replace(step, need="keep")
        elif reader := sources.reader_of(step.target, is_link, step.source):
            raise _refusal(f"{step.source.location} would replace", step.target, reader)
    for obstacle in plan.obstacles:
        place, is_link = obstacle.location, obstacle.statistics.is_symlink
        if reader := sources.reader_of(place, is_link, plan.folders.get(place)):
            raise _refusal("making room would delete", place, reader)
    plan.extras = list(_unread(plan, sources))
    return plan


def _refuse_twins(plan: Plan) -> None:
    """Take out the steps whose names are one file at the target, as on a disk that ignores case."""
    if is_store(plan.target.filesystem) or plan.journal.dry_run:
        return
    alike = defaultdict(list)
    for step in plan.steps.values():
        alike[unicodedata.normalize("NFD", step.target.path).casefold()].append(step)
    for steps in (each for each in alike.values() if each[1:]):
        twins = {
            step.target: other.source.location
            for step in steps
            for other in steps
            if other is not step and _are_one_name(step.target, other.target)
        }
        for target, other in twins.items():
            source = plan.steps.pop(target).source.location
            message = f"at the target it would be one file with {other}, so neither is copied"
            plan.journal.fail(source, AlreadyExistsError(message, uri=source.uri))


def _are_one_name(one: Location, other: Location) -> bool:
    """Only trying tells, since a disk or even a folder may have rules of its own."""
    parts = one.path.split("/"), other.path.split("/")
    depth = next(n for n, (ours, theirs) in enumerate(zip(*parts, strict=True)) if ours != theirs)
    folder = one
    for _ in parts[0][depth:]:
        folder = folder.parent
    while folder.name and not look_at(folder):
        folder = folder.parent
    start = f".tvfs-{os.urandom(4).hex()}-"
    probe, twin = (folder.child(start + each[depth]) for each in parts)
    try:
        write_file(probe, [])
    except OpError:  # The name is too long for that. Without an answer, nothing is risked.
        return True
    try:
        return twin.stat_if_exists() is not None
    finally:
        probe.filesystem.delete_file(probe.path)


def _archives_around(sources: list[Entry]) -> list[Entry]:
    """Give ``a.zip`` for a source such as ``zip://folder::a.zip``."""
    starts = {paths.unfold(unwrapped(each.location).path)[0] for each in sources}
    archives = [Location.of(each.rpartition("::")[2]) for each in starts if each.startswith("::")]
    return [Entry(each, found, each.name) for each in archives if (found := look_at(each))]


def _refuse_aliased_sources(plan: Plan) -> None:
    """Raise if a second filesystem shows a source, by the same path, where it would be lost."""
    steps = plan.steps.values()
    readers = {_bare_path(step.source.location): step.source.location for step in steps}
    replaced = (
        step.target
        for step in steps
        if step.writes and _bare_path(step.target) != _bare_path(step.source.location)
    )
    apart = {unwrapped(plan.target).filesystem}  # Its own overlaps show in the names.
    for victim in (*replaced, *(each.location for each in (*plan.extras, *plan.obstacles))):
        reader = readers.get(_bare_path(victim))
        if reader and unwrapped(reader).filesystem not in apart and look_at(victim):
            if is_alias(reader.parent, victim.parent):
                raise FailedPreconditionError(
                    f"it is another name for the source {reader}; nothing was changed",
                    uri=victim.uri,
                )
            apart.add(unwrapped(reader).filesystem)


def _may_nest(source: Location, target: Location) -> bool:
    shorter, longer = sorted(map(_bare_path, (source, target)), key=len)
    return paths.is_within(longer, shorter)


def _bare_path(location: Location) -> str:
    """Give a path as any filesystem for the same storage would spell it."""
    location = unwrapped(location)
    return paths.split_uri(location.filesystem.format_uri("any", location.path))[1].strip("/")


def _exposed_entries(plan: Plan) -> Iterator[Entry]:
    """Of a tree that lies apart from the target, only links can lead there."""
    target = unwrapped(plan.target)
    for top, entries in plan.trees:
        source = unwrapped(top.location)
        is_apart = not (lies_within(source, target) or lies_within(target, source))
        for entry in entries:
            if not is_apart or entry.statistics.is_symlink or entry.is_behind_link:
                yield entry


class _Sources:
    """Every name that reading the sources passes through, with a source that needs it."""

    def __init__(self) -> None:
        self._readers: dict[Location, Location] = {}
        self._linked: dict[Location, Location] = {}
        """The same, for the places that are reached through a link."""
        self._unlisted: dict[Location, Location] = {}
        self._real_folder = cache(Location.canonical)
        self._seen: set[Location] = set()

    def real_name(self, location: Location) -> Location:
        """Give the place of the name itself, under all links and layers above it."""
        location = unwrapped(location)
        return self._real_folder(location.parent).child(location.name)

    def add(self, source: Location, is_link: bool) -> None:
        name = self.real_name(source)
        self._note(self._readers, name, source)
        if is_link:
            self._note_link(name, source)
        folder = unwrapped(source).parent
        while folder not in self._seen and folder.name not in ("", ".."):
            self._seen.add(folder)
            name = self.real_name(folder)
            self._note(self._readers, name, source)
            if name != self._real_folder(folder):
                self._note_link(name, source)
            folder = folder.parent

    def add_unlisted(self, source: Location) -> None:
        """What was named is a source even if it is going nowhere, and so is all that lies in it."""
        self.add(source, is_link=True)
        self._unlisted[unwrapped(source).canonical()] = source

    def reader_of(
        self, target: Location, is_link: bool, successor: Entry | None = None
    ) -> Location | None:
        """Give a source that needs the target, if that is deleted or replaced by ``successor``."""
        name = self.real_name(target)
        for folder in map(name.at, folders_above(name.path) if self._unlisted else ()):
            if folder in self._unlisted and look_at(target):
                return self._unlisted[folder]
        if name in self._readers or not is_link:
            return self._readers.get(name)
        # A link between two others does not show, so one that ends at the same place may be it.
        destination = name.canonical()
        is_unchanged = successor and unwrapped(successor.location).canonical() == destination
        return None if is_unchanged else self._linked.get(destination)

    def _note_link(self, link: Location, source: Location) -> None:
        destination = link.canonical()
        self._note(self._readers, destination, source)
        self._linked.setdefault(destination, source)

    @staticmethod
    def _note(readers: dict[Location, Location], place: Location, source: Location) -> None:
        for path in (place.path, *folders_above(place.path)):
            if place.at(path) in readers:
                break
            readers[place.at(path)] = source


def _is_onto_itself(step: Step, sources: _Sources) -> bool:
    """Tell a source that is its own target, or a link to it, and reads the same at both ends."""
    ends = {step.source.location.filesystem, step.target.filesystem}
    if len(ends) > 1 and any(map(may_change_bytes, ends)):
        return False
    source = sources.real_name(step.source.location)
    real = source.canonical() if step.source.statistics.is_symlink else source
    return real == sources.real_name(step.target)


def _unread(plan: Plan, sources: _Sources) -> Iterator[Entry]:
    kept: set[str] = set()
    for extra in reversed(plan.extras):
        if extra.name in kept:
            continue
        if reader := sources.reader_of(extra.location, extra.statistics.is_symlink):
            plan.journal.warn(f"{extra.location}: not deleted, since {reader} leads to it")
            kept.update(folders_above(extra.name))
        else:
            yield extra


def _refusal(what: str, victim: Location, reader: Location) -> FailedPreconditionError:
    is_reader = unwrapped(reader) == unwrapped(victim)
    role = "it is a source too" if is_reader else f"{reader} needs it"
    return FailedPreconditionError(f"{what} it, and {role}; nothing was changed", uri=victim.uri)
