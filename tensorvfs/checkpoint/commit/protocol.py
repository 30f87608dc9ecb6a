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
manifest without replacing its checkpoint is to fence: see ``register``. A mirror may then put the
old bytes back, and on S3 the old version with them. So there a writer first gives the manifest a
nonce of its own, before step 3. Data files that may have had their names before get a nonce too, or
a deleter that has stalled would take an unchanged one for the version that it listed. For the same
reason, a copy that resumes from a file gives it a new version.

A model may also be one file, which readers prefer to a manifest. Whoever writes the one form notes
the other first, and deletes that version last, so the form that was written last always stays.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from itertools import chain

from tensorvfs.checkpoint.commit.originals import open_at
from tensorvfs.checkpoint.commit.register import NONCE_SIZE, Register
from tensorvfs.checkpoint.commit.slots import (
    Slot,
    SlotLost,
    discard_quietly,
    make_folder,
    staging_files,
)
from tensorvfs.checkpoint.formats.layout import Layout, SelfContained, can_rename
from tensorvfs.checkpoint.survey import (
    ATTEMPTS,
    Manifest,
    Survey,
    delete_versions,
    may_yet_be_deleted,
)
from tensorvfs.errors import (
    AbortedError,
    FailedPreconditionError,
    OpError,
    ResourceExhaustedError,
)
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileStatistics, UnfinishedWrite
from tensorvfs.filesystem_api.versions import is_same_version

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
        manifest = folder.child(next(iter(present), spellings[0]))
        self.register = Register(manifest, self.layout, self.survey.is_listed)
        self.old: Manifest | None = None
        """The manifest that is to be replaced."""
        if present:
            self.old = self.register.read() if layout else Manifest(present[name])
        self.retires_single = self.layout.has_single_file and name != manifest.name
        self.single = self.survey.get(name) if self.retires_single else None
        """The model in one file, which readers prefer to the manifest."""
        old = map(self.survey.files.get, (name, manifest.name, *self._old_files))
        self.register.predecessors = tuple(
            {each.permissions: each for each in old if each}.values()
        )
        self._published = b""
        self._may_recur = folder.filesystem.guarantees.recurring_versions
        """Whether the manifest that was noted could be changed, and then be that version again."""
        self.is_name_reused = bool(self.old)
        """Whether a checkpoint has or had this name. Set it before any slot is made."""
        self.slots: list[Slot] = []
        self.accepts: Callable[[str, FileStatistics], bool] = lambda name, found: False
        """Whether another version will do for a slot, as when a like copy has taken it over."""
        self._has_placeholder = self._is_settled = False

    @property
    def manifest(self) -> Location:
        return self.register.location

    @property
    def exists(self) -> bool:
        """Whether there is a checkpoint to replace, sound or not."""
        return bool(self.old or self.single)

    @property
    def is_sound(self) -> bool:
        """Whether there is a manifest that can be read."""
        return bool(self.old and self.old.content)

    @property
    def needs_nonces(self) -> bool:
        """Whether a new file could get the version of one that is being deleted."""
        return self.is_name_reused and self.folder.filesystem.guarantees.recurring_versions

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
            self.survey, now = self._survey_again(), self.register.read()
            if now != self.old and not self.register.holds(now, self.old.content):
                raise self._overtaken()
            self.old = now
        # If a replacement is killed, gc has to be able to tell its files from other people's.
        is_usable = not self.exists or all(map(self.layout.owner, customary))
        fresh = self.layout.fresh_names(self.name, customary, os.urandom(8))
        for names in chain([customary] if is_usable else [], fresh, [customary]):
            if self._are_free(names):
                self.claim(names, is_remote=is_remote)
                if not is_remote or self._reserve(self.slots[0]):
                    return self.slots
        self.slots = []
        message = "no names are free for its files; choose another name, or run 'tvfs ckpt gc'"
        if self.exists and not can_rename(self.layout):
            message = (
                "its format cannot replace a checkpoint safely; delete it, or choose another name"
            )
            raise FailedPreconditionError(message, uri=self.manifest.uri)
        raise ResourceExhaustedError(message, uri=self.manifest.uri)

    def claim(self, names: Sequence[str], *, is_remote: bool = False) -> list[Slot]:
        """Return a slot for each of these very names."""
        self._prepare()
        self.slots = [self.slot(name, is_remote=is_remote) for name in names]
        return self.slots

    def slot(self, name: str, *, is_remote: bool = False) -> Slot:
        """Return a slot in the folder that the commit does not wait for, as for a staging file."""
        has_nonce = self.needs_nonces and self.layout.ignores_trailing_bytes
        nonce = os.urandom(NONCE_SIZE) if has_nonce else b""
        return Slot(self.folder.child(name), None, self.register.predecessors, is_remote, nonce)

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
        if (self.old or self.needs_nonces) and not is_exact:
            manifest = self.register.with_nonce(manifest)
        try:
            staging = [] if is_exact else self._staging_files()
            if self._may_recur:
                self._give_nonce()
            before = self._swap(manifest, clear)
        except BaseException:
            self._is_settled = self.register.is_in_doubt  # It would need the data files.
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
            if has_manifest and self.old and not self.register.has_nonce(self.old):
                self._give_nonce()  # Or a later save with the same manifest could be retired.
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
        is_reserved = any(slot.replaces for slot in self.slots[:1])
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
            if now and (
                now is old
                or (self.register.has_nonce(now) and self.register.holds(self.old, now.content))
            ):
                self.register.delete(now)
                now = self.register.read()
        if now is None:
            self._sweep(self.survey, spare, takes_strays, is_retired=True)
        return now is None

    def collect(
        self, names: Iterable[str], *, needs_manifest: bool = True, mirrored: bytes | None = None
    ) -> list[str]:
        """Delete these surveyed files, but for those that the manifest lists, and return them.

        The manifest is fenced first, and if it cannot be, nothing is deleted. For a mirror, which
        has to be exact, the files go all the same, and a manifest that had the ``mirrored`` bytes
        gets them back.
        """
        doomed = list(names)
        for _ in range(ATTEMPTS):
            now = self.register.read()
            doomed = sorted(set(doomed).difference(now.files if now else ()))
            fence = self.register.fenced(now, doomed) if now and doomed else None
            if fence and not self.register.swap(now, fence):
                continue
            if not (fence or mirrored is not None or (now is None and not needs_manifest)):
                break
            self.survey.delete(doomed)
            is_exact = now and now.content == mirrored
            if is_exact and now and (fenced := self.register.read()) and fenced.content == fence:
                self.register.swap(fenced, now.content)
            return doomed
        return []

    @property
    def is_placeholder(self) -> bool:
        """Whether the manifest is one that a writer put beside a single file, to be fenced by."""
        is_ours = self.single and self.old and self.register.has_nonce(self.old)
        return bool(is_ours) and self._old_files == [self.name]

    def follows(self, earlier: Commit) -> bool:
        """Tell whether the checkpoint that was noted is the one that another commit published."""
        if self.single and not (earlier.single and is_same_version(self.single, earlier.single)):
            return False
        if self.old and not self.old.content and earlier.register.written:  # It is archived.
            return is_same_version(self.old.statistics, earlier.register.written.statistics)
        is_ours = self.register.holds(self.old, earlier._published)
        self._may_recur &= not is_ours  # It has a nonce of ours already.
        return is_ours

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
            tensors: Collection[str] = ()
            with suppress(OpError):  # A damaged file can be replaced too.
                source = open_at(self.folder.child(self.name))
                source.files.close()
                tensors = source.index.specs
            listing = self.layout.manifest_for(self.name, self.single.length, tensors)
            listing = self.register.with_nonce(listing)
            is_ours = self.register.swap(None, listing)
            self.old = self.register.read()
            self._has_placeholder = is_ours and self.register.holds(self.old, listing)
            if not self.is_placeholder:
                raise self._overtaken()

    def _give_nonce(self) -> None:
        """Make the manifest that was noted unlike any that someone else has, or could write."""
        register, now = self.register, self.old
        if not (now and now.content):
            return
        noted, unique = now, register.with_nonce(now.content)
        for _ in range(ATTEMPTS):
            try:
                now = (register.swap(now, unique) and register.written) or register.read()
            finally:
                register.is_in_doubt = False  # This write needs no data files.
            if register.holds(now, unique):
                self.old = noted._replace(content=unique)
            if not (now and self.old and register.is_unfenced(now, self.old, self._names)):
                break
            if self.old.content == unique:
                self.old = now._replace(files=noted.files)
                return
        self._check()  # It names the shard, if one was deleted.
        raise self._overtaken()

    def _are_free(self, names: Sequence[str]) -> bool:
        if any(may_yet_be_deleted(self.folder.child(name)) for name in names):
            return False
        return not self.survey.among(names) and set(names).isdisjoint(self._old_files)

    def _reserve(self, first: Slot) -> bool:
        try:
            first.reserve()
        except BaseException as error:
            if isinstance(error, SlotLost) and not first.may_be_filled:
                return False
            self.abort()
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
            found = survey.files.get(name := slot.location.name)
            if not (slot.holds(found) or (found and self.accepts(name, found))):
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
            if self.register.swap(current, manifest):
                return survey
            current = self.register.read()
            if self.register.holds(current, manifest):
                return self._check(clear)  # A repeated request conflicts with its own first try.
            if not self.register.is_unfenced(current, self.old, self._names):
                break
        raise self._overtaken()

    def _confirm(self, manifest: bytes, before: Survey) -> Survey | None:
        """Take a commit back if its files went just before it, by a deleter that cannot fence."""

        def lacks(survey: Survey, names: Sequence[str]) -> bool:
            survey.look_at(names)
            return any(name not in survey.files for name in names)

        try:
            after = self._survey_again()
            now = self.register.read() if lacks(after, self._names) else None
            is_ours = self.register.holds(now, manifest)
            if not (now and is_ours and lacks(after := self._survey_again(), self._names)):
                return after
        except OpError:
            return None  # The commit stands, as far as anyone can tell.
        if not self.old:
            if self._may_recur:  # A copy may store the same bytes, and bring the files with it.
                self.register.swap(now, manifest := self.register.with_nonce(manifest))
                now = self.register.read()
                is_ours = self.register.holds(now, manifest)
            if now and is_ours and lacks(self._survey_again(), self._names):
                self.register.delete(now)
        elif self.old.content and not lacks(after, list(before.among(self.old.files))):
            self.register.swap(now, self.old.content)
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
        now = self.register.read()
        if now is None or self.register.is_unfenced(now, self.old, self._names):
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

    def _overtaken(self) -> AbortedError:
        return AbortedError(
            "another writer, or gc, changed this checkpoint meanwhile, so this one does not stand",
            operation="save_checkpoint",
            uri=self.folder.child(self.name).uri,
        )
