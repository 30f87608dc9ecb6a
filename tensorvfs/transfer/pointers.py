"""Copies the file that names a run's latest checkpoint, once the target has what it names."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from tensorvfs.checkpoint.commit.originals import opens
from tensorvfs.checkpoint.commit.slots import Slot, SlotLost
from tensorvfs.checkpoint.formats.layout import Layout
from tensorvfs.checkpoint.formats.probe import look
from tensorvfs.checkpoint.formats.registry import layouts
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.errors import AbortedError, DataLossError, FailedPreconditionError, OpError
from tensorvfs.files.copying import ATTEMPTS
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileStatistics, paths
from tensorvfs.filesystem_api.versions import is_same_version
from tensorvfs.transfer.copier import Copier, kept_changing
from tensorvfs.transfer.folders import FolderPair, Group
from tensorvfs.transfer.mirror import Mirror, Mirrors, settle
from tensorvfs.transfer.plan import Step
from tensorvfs.transfer.roles import latest_of, pointer_layout, read_pointer


class PointerCopy:
    """Make it before any checkpoint is copied, since it notes the version at the target."""

    def __init__(self, folder: FolderPair, name: str, mirrors: Mirrors) -> None:
        layout = pointer_layout(name)
        assert layout
        self._folder, self._name, self._layout, self._mirrors = folder, name, layout, mirrors
        self._copier, self._plan = mirrors.copier, folder.plan
        self.source, self.target = folder.source.child(name), folder.target.child(name)
        self._old = folder.before.get(name)
        self.heads: set[str] = set()
        """The manifests that it lists, as it was copied."""

    def run(self) -> None:
        """A live writer may have saved since the listing, so this copies what is named by now."""
        copier, listed = self._copier, self._folder.steps[self._name]
        if listed.need == "keep":
            return copier.skip(listed)
        is_published, missed = False, list[str]()
        for _ in range(ATTEMPTS):
            step, content = self._folder.look_again(self._name), read_pointer(self.source)
            try:
                *earlier, latest = self._layout.kept(content)
            except Malformed as fault:
                if self._old and latest_of(self.target, self._layout):
                    message = "it is damaged, so the one at the target stays"
                    raise DataLossError(message, uri=self.source.uri) from fault
                return copier.take(listed)
            self._require_no_failure(latest)
            is_whole = not _has_changed(step) and self._catch_up(latest)
            # Unless it has changed, one that names nothing does so in the source too.
            if not is_whole and _has_changed(step):
                continue
            if not is_whole:
                self._require_not_lost(latest)
            missed = self._take_unlisted(earlier)
            is_new = not _holds(self.target, self._old, content)
            if is_new:
                if not is_whole:
                    self._require_sound_successor(latest)
                self._replace(step, content)
            settle(step, content, is_new, copier)
            self._old = look(self.target) if is_new else self._old
            if is_new or not (self._plan.mirrors or is_published):
                copier.note(step, step.source.statistics)
            elif not is_published:
                copier.skip(step)
            is_published, self.heads = True, set(map(self._head_of, (*earlier, latest)))
            if not _has_changed(step):  # So the source itself lacks any that were missed.
                return
        if not is_published:
            raise kept_changing(self.source)
        if missed:
            self._mirrors.has_gaps = True  # It may have been the best, so the former best stays.
            gone = self._folder.source.child(missed[0])
            self._plan.journal.warn(f"{gone}: deleted before it was copied")

    def _take_unlisted(self, names: list[str]) -> list[str]:
        """Copy those checkpoints that came after the listing, and return the ones that are gone."""
        folder, missed = self._folder, []

        def take(name: str) -> None:
            head = self._head_of(name)
            if head not in folder.steps and folder.target.child(head) not in self._mirrors.whole:
                with self._plan.journal.attempt(folder.source.child(head)):
                    if not self._catch_up(name) and folder.wants(head):
                        missed.append(name)

        self._copier.each(take, dict.fromkeys(names))
        return missed

    def _catch_up(self, name: str) -> bool:
        """Copy a checkpoint if it is newer than the listing. Tell whether the target's is whole."""
        folder, head = self._folder, self._head_of(name)
        is_new = head not in folder.steps or _has_changed(folder.steps[head])
        if is_new and "/" not in head and folder.wants(head):
            self._mirrors.run(Mirror(folder, Group(self._layout, head), self._copier))
        return folder.target.child(head) in self._mirrors.whole

    def _replace(self, step: Step, content: bytes) -> None:
        old = self._old
        self._copier.make_folder(self.target.parent)
        if old and old.is_symlink and not look(self.target):
            old = None  # A link that leads nowhere has no version to go by.
        try:
            Slot(self.target, old, (step.source.statistics,)).write(content)
        except SlotLost as error:
            if not _holds(self.target, look(self.target), content):
                message = "another writer has changed it meanwhile, so it was not replaced"
                raise AbortedError(message, uri=self.target.uri) from error

    def _require_no_failure(self, latest: str) -> None:
        home = self._folder.source.path
        for failure in list(self._plan.journal.failures):
            failed = failure.subject
            if isinstance(failed, Location) and paths.is_within(failed.path, home):
                rest = failed.name.removeprefix(paths.split(latest)[1])
                if rest != failed.name and rest[:1] in ("", ".", "-"):
                    raise self._refusal(f"not copied, since it names {failed.name}, which failed")

    def _require_not_lost(self, latest: str) -> None:
        """Raise if ``--delete`` would take the last whole copy of what the pointer names."""
        head = self._head_of(latest)
        if head in self._folder.doomed and opens(self._folder.target.child(head)):
            raise self._refusal(
                f"it names a checkpoint that has lost its {head}; the one at the target stays"
            )

    def _require_sound_successor(self, latest: str) -> None:
        """Raise if the target's pointer would leave a whole checkpoint for one that is not."""
        folder, flaw = self._folder, f"it names {latest}, which is missing or damaged"
        former = self._old and latest_of(self.target, self._layout)
        if former and former != latest and not opens(folder.target.child(latest)):
            why = "; the filters leave out part of it" if self._plan.exclude else ""
            if opens(folder.target.child(former)):
                raise self._refusal(f"not copied, since {flaw}{why}")
        # Of a manifest that the source has, its own copy has told.
        is_untold = folder.is_tree and self._head_of(latest) not in folder.steps
        if is_untold and not opens(folder.source.child(latest)):
            self._plan.journal.warn(f"{self.source}: {flaw}")

    def _head_of(self, checkpoint: str) -> str:
        return self._layout.manifest_names(checkpoint)[0]

    def _refusal(self, message: str) -> OpError:
        return FailedPreconditionError(message, uri=self.source.uri)


def examine_pointers(folder: FolderPair, copier: Copier) -> None:
    """Raise if a run would be wound back, and leave out a pointer that would name nothing."""
    for layout in layouts():
        if not (name := layout.pointer):
            continue
        if name in folder.steps and (latest := _filtered_out(folder, layout, name)):
            folder.steps[name] = replace(folder.steps[name], need="keep")
            folder.plan.journal.warn(
                f"{folder.source.child(name)}: left out, since the filters leave out the {latest} "
                "that it names"
            )
        elif not folder.plan.may_wind_back and (later := _later(folder, layout, name, copier)):
            raise FailedPreconditionError(
                f"not copied, since {later}; to go back, delete {folder.target.child(name)} first",
                uri=folder.source.uri,
            )


def _filtered_out(folder: FolderPair, layout: Layout, pointer: str) -> str | None:
    """Return the checkpoint that a new pointer would name in vain, owing to the filters."""
    if not folder.steps[pointer].filters or folder.before.get(pointer):
        return None
    latest = latest_of(folder.source.child(pointer), layout)
    for head in (*layout.manifest_names(latest), latest) if latest else ():
        if look(folder.source.child(head)):
            return None if folder.wants(head) or look(folder.target.child(head)) else latest
    return None


def _later(folder: FolderPair, layout: Layout, pointer: str, copier: Copier) -> str | None:
    """Describe how the target's run is ahead, if its pointer or one of its steps would change."""
    step, heads = folder.steps.get(pointer), set(filter(layout.is_manifest, folder.steps))
    if not (step.writes if step else heads and folder.is_tree) or not folder.before.get(pointer):
        return None
    with suppress(Malformed, OpError):  # Its copy deals with one that cannot be read.
        old, new = (read_pointer(each.child(pointer)) for each in (folder.target, folder.source))
        later = layout.later(old, new)
        if later and not step:
            listed = heads.intersection(layout.manifest_names(each)[0] for each in layout.kept(old))
            present = folder.before.among(head for head in listed if folder.steps[head].writes)
            if all(copier.holds(folder.steps[head], found) for head, found in present.items()):
                return None
        for name, why in reversed(list(later.items())):
            if opens(folder.target.child(name)):
                return f"the target's {name} comes after the source's {layout.latest(new)}, {why}"
    return None


def _has_changed(step: Step) -> bool:
    now = look(step.source.location)
    return not (now and is_same_version(now, step.source.statistics))


def _holds(file: Location, found: FileStatistics | None, content: bytes) -> bool:
    with suppress(OpError):  # It is archived, or we may only write.
        if found and found.length == len(content) and not found.is_symlink:
            return file.read_bytes(len(content) + 1) == content
    return False
