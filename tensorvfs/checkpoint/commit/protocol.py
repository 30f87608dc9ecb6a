"""Replaces a checkpoint at a single commit point. Every writer and deleter goes through this.

The rule is LevelDB's: data files are never changed, and one manifest is replaced by
compare-and-swap.

1. Note the manifest, and choose names that are free.
2. Create each data file, only if it is absent.
3. Check that the data files are still the ones written.
4. Replace the manifest, if it is still the one noted. This is the commit.
5. Delete the old data files, each only if it is still the version that step 3 saw.

Whoever deletes data files lists them, changes the manifest, and then deletes only the versions
listed. A writer of any of those noted the earlier manifest, and so cannot commit. To change a
manifest without replacing its checkpoint is to *fence*. A manifest's stamp has a nonce, which makes
each save differ from all before it, and eight counters. A fence raises those of the saves whose
files it deletes, so that other saves can go on.

A model may also be one file, which readers prefer to a manifest. Whoever writes the one form notes
the other first, and deletes that version last, so the form that was written last always stays.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from tensorvfs.checkpoint.commit.slots import CONFLICTS, Slot, SlotLost
from tensorvfs.checkpoint.formats.layout import NO_STAMP, Layout, SelfContained
from tensorvfs.checkpoint.formats.probe import files_of, probe_at
from tensorvfs.checkpoint.survey import (
    ATTEMPTS,
    Manifest,
    Survey,
    delete_versions,
    read_manifest,
)
from tensorvfs.errors import (
    AbortedError,
    DeadlineExceededError,
    NotFoundError,
    OpError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnavailableError,
    UnimplementedError,
)
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import CopyDetails, FileStatistics, UnfinishedWrite, paths
from tensorvfs.filesystem_api.atomic import create_file
from tensorvfs.filesystem_api.permissions import no_wider_than
from tensorvfs.filesystem_api.versions import is_same_version

_NONCE_SIZE = _COUNTERS = 8
_MOST_STRAY_SAVES = 2
"""A save steps around this many other saves, dead or alive. If there are more, it clears them."""


class Commit:
    """One change to the checkpoint of a name in a folder. Making it changes nothing yet."""

    def __init__(
        self,
        folder: Location,
        name: str,
        layout: Layout | None,
        survey: Survey | None = None,
        manifest_name: str | None = None,
    ) -> None:
        self.folder, self.name, self.layout = folder, name, layout or SelfContained()
        self.survey = survey or Survey(folder, self.layout.common_start(name))
        spellings = [manifest_name] if manifest_name else self.layout.manifest_names(name)
        present = self.survey.among(spellings)
        self.manifest = folder.child(next(iter(present), spellings[0]))
        self.old = self._read() if present else None
        """The manifest that is to be replaced."""
        is_rival = self.layout.has_single_file and name != self.manifest.name
        self.single = self.survey.get(name) if is_rival else None
        """The model in one file, which readers prefer to the manifest."""
        self.retires_single = is_rival
        old = self.survey.files.keys() & {self.name, self.manifest.name, *self._old_files}
        by_permissions = {self.survey.files[name].permissions: name for name in old}
        self._predecessors = tuple(map(self.survey.files.__getitem__, by_permissions.values()))
        self._published = b""
        self._written: FileStatistics | None = None
        self.details: CopyDetails | None = None
        """What a first manifest takes along, if it is a copy."""
        self.slots: list[Slot] = []
        self._has_placeholder = self._is_settled = False

    @property
    def exists(self) -> bool:
        """Whether there is a checkpoint to replace, sound or not."""
        return bool(self.old or self.single)

    @property
    def is_sound(self) -> bool:
        """Whether there is a manifest that can be read."""
        return bool(self.old and self.old.content)

    # Writing

    def choose_slots(self, customary: Sequence[str], *, is_remote: bool = False) -> list[Slot]:
        """Return a slot for each of these names, or for other names if those are not free.

        There may be more than were asked for. The first has to be filled first: it decides between
        two writers who chose the same names. For remote writers, a placeholder does that at once.
        """
        self._prepare()
        strays = self._stray_saves(self.survey)
        if self.old and len(strays) > _MOST_STRAY_SAVES:
            spared = self.survey.listed_by_renamed(self.layout, [self.manifest.name])
            self.collect(name for each in strays for name in each if name not in spared)
            self.survey, now = self._survey_again(), self._read()
            if not (now and self._is_noted(now.content)) and now != self.old:
                raise self._overtaken()
            self.old = now
        # If a replacement is killed, gc has to be able to tell its files from other people's.
        is_usable = not self.exists or all(map(self.layout.owner, customary))
        fresh = self.layout.fresh_names(self.name, customary, os.urandom(8))
        for names in chain([customary] if is_usable else [], fresh, [customary]):
            if self._are_free(names):
                self.claim(names, is_remote=is_remote)
                if not is_remote or self._reserve():
                    return self.slots
        self.slots = []
        message = "no names are free for its files; choose another name, or run 'tvfs ckpt gc'"
        raise ResourceExhaustedError(message, uri=self.manifest.uri)

    def claim(self, names: Sequence[str], *, is_remote: bool = False) -> list[Slot]:
        """Return a slot for each of these very names."""
        self._prepare()
        self.slots = [self.slot(name, is_remote=is_remote) for name in names]
        return self.slots

    def slot(self, name: str, *, is_remote: bool = False) -> Slot:
        """Return a slot in the folder that the commit does not wait for, as for a staging file."""
        return Slot(self.folder.child(name), None, self._predecessors, is_remote)

    def publish(
        self,
        manifest: bytes,
        *,
        is_exact: bool = False,
        clear: Collection[str] = (),
        spare: Collection[str] = (),
    ) -> None:
        """Commit the filled slots, and delete what they replace. A failure aborts.

        An exact manifest gets no nonce, as in a mirror. The files in ``clear`` are deleted too, and
        those in ``spare`` are not.
        """
        if self.old and not is_exact:  # S3 derives versions from content, which could come back.
            manifest = self._with_nonce(manifest)
        try:
            staging = [] if is_exact else self._staging_files()
            before = self._swap(manifest, clear)
        except BaseException:
            self.abort()
            raise
        self._is_settled = True
        after = self._confirm(manifest, before)
        if self.retires_single and self.name not in self._names:
            self._retire_single(after)
        self._published = manifest
        discard_quietly(self.folder, staging)
        before.delete(clear)
        with suppress(OpError):  # The save has succeeded; what stays is for the next one, or gc.
            self._sweep(before, {*spare, *clear}, takes_strays=not is_exact)

    def publish_file(self, fill: Callable[[Slot], object], *, is_remote: bool = False) -> None:
        """Commit a checkpoint that is one file, or whose last file stands in for a manifest."""
        has_manifest = bool(self.old) and self.manifest.name != self.name
        old = self.single if self.layout.has_single_file else self.old and self.old.statistics
        slot = self.slot(self.name, is_remote=is_remote)
        slot.replaces = old
        try:
            make_folder(self.folder)
            if has_manifest:
                self._make_unique()
            if self.slots:
                self._check()
            staging = self._staging_files()
            fill(slot)
            if is_remote:  # The worker may have written to storage that only it can see.
                now = self.folder.child(self.name).stat_if_exists()
                if not now or (old and is_same_version(now, old) and not slot.holds(now)):
                    raise slot.lost()
        except BaseException:
            self._is_settled = slot.may_be_filled
            self.abort()
            raise
        self._is_settled = True
        discard_quietly(self.folder, staging)
        if has_manifest:
            with suppress(OpError):  # Readers prefer the new file anyway.
                self.retire(takes_strays=True)

    def abort(self) -> None:
        """Delete our files, unless they are or may yet become the checkpoint."""
        if self._is_settled:
            return
        self._is_settled = True
        is_reserved = any(slot.is_remote and slot.may_be_filled for slot in self.slots[:1])
        started = [slot for slot in self.slots if slot.may_be_filled or is_reserved]
        with suppress(OpError):
            if started:
                self._discard(started, is_reserved)
            if self._has_placeholder:
                self.retire()

    def leave(self) -> None:
        """Give up, and leave the filled slots for a later copy to take over."""
        self.slots = []
        self.abort()

    # Deleting

    def retire(self, spare: Collection[str] = (), *, takes_strays: bool = False) -> bool:
        """Delete the checkpoint that was noted. Return False if it has been replaced since.

        The manifest goes first, so that a kill leaves litter and not a checkpoint with holes.
        """
        now = old = self.old
        self.survey.among([*self._old_files, *self.layout.companions(self.name)])
        for _ in range(ATTEMPTS):
            # One that was only fenced is the same checkpoint, if a nonce proves that.
            if now and (now is old or (self._has_nonce(now) and self._is_noted(now.content))):
                delete_versions(self.folder, {self.manifest.name: now.statistics})
                now = self._read()
        if now is None:
            self._sweep(self.survey, spare, takes_strays, is_retired=True)
        return now is None

    def collect(
        self, names: Iterable[str], *, needs_manifest: bool = True, is_exact: bool = False
    ) -> list[str]:
        """Delete these surveyed files, but for those that the manifest lists, and return them.

        The manifest is fenced first, and if it cannot be, nothing is deleted. For a mirror, which
        has to be exact, the files go all the same, and the manifest gets its old bytes back.
        """
        doomed = list(names)
        for _ in range(ATTEMPTS):
            now = self._read()
            doomed = sorted(set(doomed).difference(now.files if now else ()))
            fence = self._fenced(now, doomed) if now and doomed else None
            if fence and not self._try_to_write(fence, now):
                continue
            if not (fence or is_exact or (now is None and not needs_manifest)):
                break
            self.survey.delete(doomed)
            if is_exact and now and (fenced := self._read()) and fenced.content == fence:
                self._try_to_write(now.content, fenced)
            return doomed
        return []

    @property
    def is_placeholder(self) -> bool:
        """Whether the manifest is one that a writer put beside a single file, to be fenced by."""
        is_ours = self.single and self.old and self._has_nonce(self.old)
        return bool(is_ours) and self._old_files == [self.name]

    def follows(self, earlier: Commit) -> bool:
        """Tell whether the manifest that was noted is the one that another commit published."""
        if self.old and not self.old.content and earlier._written:  # It is archived.
            return is_same_version(self.old.statistics, earlier._written)
        return self._is_noted(earlier._published)

    # The steps

    @property
    def _names(self) -> list[str]:
        return [slot.location.name for slot in self.slots]

    @property
    def _old_files(self) -> list[str]:
        return list(self.old.files) if self.old else []

    def _prepare(self) -> None:
        """Beside a single file, make a manifest that lists it, so that there is one to fence."""
        if not self.exists:
            make_folder(self.folder)
        elif self.single and not self.old:
            probe = probe_at(self.folder.child(self.name), is_likely=True)
            try:
                listing = self.layout.manifest_for(probe)
            finally:
                files_of(probe).close()
            listing = self._with_nonce(listing)
            is_ours = self._try_to_write(listing, None)
            self.old = self._read()
            self._has_placeholder = is_ours and self._is_noted(listing)
            if not self.is_placeholder:
                raise self._overtaken()

    def _make_unique(self) -> None:
        """Give the manifest a nonce, or a later save with the same one could be deleted for it."""
        if self.old and self.old.content and not self._has_nonce(self.old):
            unique = self._with_nonce(self.old.content)
            self._try_to_write(unique, self.old)
            before, self.old = self.old, self._read()
            if not (self._is_noted(unique) or self._is_noted(before.content)):
                raise self._overtaken()

    def _are_free(self, names: Sequence[str]) -> bool:
        return not self.survey.among(names) and set(names).isdisjoint(self._old_files)

    def _reserve(self) -> bool:
        first, mark = self.slots[0], b"tensorvfs claim " + os.urandom(16)
        try:
            first.write(mark)
            # A stat could describe the file of a later save, which a worker would then overwrite.
            with first.location.filesystem.new_random_access_file(first.location.path) as file:
                first.replaces, first.filled = file.stat(), None
                if first.replaces.length != len(mark) or file.read(0, len(mark)) != mark:
                    raise first.lost()
        except BaseException as error:
            if isinstance(error, SlotLost) and not first.may_be_filled:
                return False
            self.abort()
            if isinstance(error, CONFLICTS):
                raise first.lost() from error
            raise
        return True

    def _survey_again(self) -> Survey:
        start = self.layout.common_start(self.name)
        return Survey(self.folder, start, is_listed=self.survey.is_listed)

    def _check(self, others: Iterable[str] = ()) -> Survey:
        """Survey the folder, and raise unless it has our files and no newer single file."""
        survey = self._survey_again()
        survey.look_at(self._names)
        survey.among([*others, *self._old_files])
        for slot in self.slots:
            if not slot.holds(survey.files.get(slot.location.name)):
                message = "this shard is missing or changed, so nothing was committed"
                raise AbortedError(message, operation="save_checkpoint", uri=slot.location.uri)
        if self.retires_single and self.name not in self._names:
            now = survey.get(self.name)
            if now and not (self.single and is_same_version(now, self.single)):
                raise self._overtaken()
        return survey

    def _swap(self, manifest: bytes, clear: Collection[str]) -> Survey:
        current = self.old
        for _ in range(ATTEMPTS):
            survey = self._check(clear)
            if self._try_to_write(manifest, current, is_commit=True):
                return survey
            current = self._read()
            if current and self._is_same_save(current.content, manifest):
                return self._check(clear)  # A repeated request conflicts with its own first try.
            if not self._is_unfenced(current):
                break
        raise self._overtaken()

    def _confirm(self, manifest: bytes, before: Survey) -> Survey | None:
        """Take a commit back if its files went just before it, by a deleter that cannot fence."""

        def lacks(survey: Survey, names: Sequence[str]) -> bool:
            survey.look_at(names)
            return any(name not in survey.files for name in names)

        try:
            after = self._survey_again()
            now = self._read() if lacks(after, self._names) else None
            is_ours = now and self._is_same_save(now.content, manifest)
            if not (now and is_ours and lacks(after := self._survey_again(), self._names)):
                return after
        except OpError:
            return None  # The commit stands, as far as anyone can tell.
        if not self.old:
            delete_versions(self.folder, {self.manifest.name: now.statistics})
        elif self.old.content and not lacks(after, list(before.among(self.old.files))):
            self._try_to_write(self.old.content, now)
        raise self._overtaken()

    def _retire_single(self, after: Survey | None) -> None:
        if self.single:
            delete_versions(self.folder, {self.name: self.single})
        if self.single or after is None:
            after = Survey(self.folder, is_listed=False)
        if after.get(self.name):
            raise self._overtaken()

    def _sweep(
        self, survey: Survey, spare: Collection[str], takes_strays: bool, is_retired: bool = False
    ) -> None:
        layout, own = self.layout, self.manifest.name
        old = set(self._old_files)
        saves = self._stray_saves(survey) if takes_strays else []
        if not (self.old or is_retired) and len(saves) == 1:
            saves = []  # With no manifest, one save may be someone's weights. More are kills'.
        strays = {name for each in saves for name in each}.difference(spare)
        if is_retired and not layout.shares_files:
            old, strays = {*old, *strays, *layout.companions(self.name)}, set()
        old = set(survey.among(old)).difference(spare, self._names, [self.name])
        folder = survey
        if layout.shares_files and (old or strays):
            folder = Survey(self.folder)
            old.difference_update(folder.listed_by_manifests(layout, own))
        needed = folder.listed_by_renamed(layout, [own]) if strays else ()
        survey.delete(sorted([*old, *(name for name in strays if name not in needed)]))

    def _discard(self, slots: list[Slot], is_reserved: bool) -> None:
        self.survey = survey = self._survey_again()
        found = survey.among(slot.location.name for slot in slots)
        ours, doubtful = list[str](), list[str]()
        for slot in slots:
            if (name := slot.location.name) in found and slot.holds(found[name]):
                ours.append(name)
            elif name in found and not slot.filled:
                (ours if is_reserved else doubtful).append(name)
        now = self._read()
        if now is None or self._is_unfenced(now):
            survey.delete(ours)
        else:  # The names may have passed to another save.
            doubtful += ours
        if now and doubtful:
            self.collect(doubtful)

    def _stray_saves(self, survey: Survey) -> list[list[str]]:
        used = {*self._names, *self._old_files}
        saves = survey.saves(self.layout).get(self.name, {})
        return [names for names in saves.values() if used.isdisjoint(names)]

    def _staging_files(self) -> list[UnfinishedWrite]:
        names = {self.manifest.name, self.name, *self._names}
        return staging_files(self.folder, names)

    # The manifest

    def _read(self) -> Manifest | None:
        try:
            if isinstance(self.layout, SelfContained):
                statistics = self.survey.get(self.name)
                return Manifest(statistics) if statistics else None
            return read_manifest(self.manifest, self.layout)
        except PermissionDeniedError:
            if self.survey.is_listed:
                raise
            return None  # If a bucket hides one after all, creating ours fails.

    def _try_to_write(self, content: bytes, old: Manifest | None, is_commit: bool = False) -> bool:
        """Replace that version of the manifest, or with None create it. False if it has changed."""
        if old and old.statistics.version is None and self._read() != old:
            return False
        filesystem, path = self.folder.filesystem, self.manifest.path
        version, is_sent = old.statistics.version if old else None, False
        try:
            with no_wider_than(*self._predecessors):
                if self.details and not old:
                    file = filesystem.start_copy(path, replace(self.details, if_absent=True))
                else:
                    file = create_file(
                        filesystem, path, if_absent=not old, if_version=version, replace_link=True
                    )
            with file:
                file.append(content)
                file.sync()
                is_sent = True
        except CONFLICTS:
            return False
        except BaseException as error:
            # A request that got no answer may still take effect, and needs the data files.
            is_unanswered = isinstance(error, UnavailableError | DeadlineExceededError)
            if is_commit and is_sent:
                self._is_settled = is_unanswered or not isinstance(error, OpError)
            raise
        self._written = file.published
        return True

    def _with_nonce(self, content: bytes) -> bytes:
        return self.layout.stamped(content, os.urandom(_NONCE_SIZE) + bytes(_COUNTERS))

    def _fenced(self, manifest: Manifest, doomed: Iterable[str]) -> bytes | None:
        if not (manifest.content and self.folder.filesystem.guarantees.atomic_writes):
            return None
        stamp = bytearray(self.layout.stamp(manifest.content))
        for counter in self._counters(doomed):
            stamp[counter] = (stamp[counter] + 1) % 256
        fence = self.layout.stamped(manifest.content, bytes(stamp))
        return None if fence == manifest.content else fence

    def _has_nonce(self, manifest: Manifest) -> bool:
        stamp = self.layout.stamp(manifest.content) if manifest.content else NO_STAMP
        return any(stamp[:_NONCE_SIZE])

    def _is_same_save(self, one: bytes, other: bytes) -> bool:
        """Tell whether two manifests differ in nothing but their fences."""

        def unfenced(content: bytes) -> bytes:
            nonce = self.layout.stamp(content)[:_NONCE_SIZE]
            return self.layout.stamped(content, nonce + bytes(_COUNTERS))

        return bool(one and other) and unfenced(one) == unfenced(other)

    def _is_noted(self, content: bytes) -> bool:
        return bool(self.old and self._is_same_save(self.old.content, content))

    def _is_unfenced(self, now: Manifest | None) -> bool:
        """Tell whether this is still the manifest that was noted, with no fence against us."""
        if not (now and self.old and now.content):
            return now == self.old
        stamps = self.layout.stamp(now.content), self.layout.stamp(self.old.content)
        return self._is_noted(now.content) and all(
            stamps[0][counter] == stamps[1][counter] for counter in self._counters(self._names)
        )

    def _counters(self, names: Iterable[str]) -> set[int]:
        owners = map(self.layout.owner, names)
        return {_NONCE_SIZE + (owner.save if owner else 0) % _COUNTERS for owner in owners}

    def _overtaken(self) -> AbortedError:
        return AbortedError(
            "another writer, or gc, changed this checkpoint meanwhile, so this one does not stand",
            operation="save_checkpoint",
            uri=self.folder.child(self.name).uri,
        )


def make_folder(folder: Location) -> None:
    if folder.filesystem.guarantees.real_directories:
        folder.filesystem.recursively_create_dir(folder.path)


def staging_files(folder: Location, names: Iterable[str]) -> list[UnfinishedWrite]:
    """Return the staging files that earlier writers of these names left on a disk."""
    if not folder.filesystem.guarantees.atomic_rename:
        return []
    try:
        writes = folder.filesystem.list_unfinished_writes(folder.path)
    except (NotFoundError, UnimplementedError, PermissionDeniedError):
        return []
    tags = set(map(paths.staging_tag, names))
    return [each for each in writes if not each.upload_id and paths.staging_tag(each.path) in tags]


def discard_quietly(folder: Location, writes: Iterable[UnfinishedWrite]) -> None:
    for write in writes:
        with suppress(OpError):
            folder.filesystem.discard_unfinished_write(write)
