"""Brings one version of a file or folder into the cache."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

from tensorvfs.base.threads import Job, run_all
from tensorvfs.errors import AbortedError, FailedPreconditionError, NotFoundError, OpError
from tensorvfs.files.allowances import files_at_once
from tensorvfs.files.copying import ATTEMPTS
from tensorvfs.files.journal import Journal
from tensorvfs.files.listing import Entry
from tensorvfs.files.location import Location
from tensorvfs.files.matching import locate
from tensorvfs.files.patterns import Exclusions
from tensorvfs.files.resumption import is_interruption
from tensorvfs.filesystem_api import ByteSize, Filesystem, FilesystemWrapper, Option, Options, paths
from tensorvfs.filesystem_api.declarations import DIRECTORY
from tensorvfs.filesystem_api.errors import translate
from tensorvfs.filesystem_api.wrapper import may_change_bytes
from tensorvfs.loader.uris import uri_text
from tensorvfs.transfer import proofs
from tensorvfs.transfer.destinations import Pair, is_store
from tensorvfs.transfer.executor import carry_out
from tensorvfs.transfer.local_copies.cache import Cache, Copy, Versions
from tensorvfs.transfer.plan import Plan
from tensorvfs.transfer.planning import plan_copy, plan_sync

Listing = Mapping[str, Entry]
"""The source and all that is below it, by the names that they have in a copy."""

_DIRECTORY_VARIABLE, _SIZE_VARIABLE = "TENSORVFS_COPIES_DIR", "TENSORVFS_COPIES_SIZE"
_SIZE = Option("cache_size", ByteSize, 50 << 30, minimum=1)


def local_copy(
    uri: paths.PathLike,
    *,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Path:
    """Return a local path with the verified content of a file or folder, for reading only.

    The path holds one version of the source, and stays as it is until this process ends. A later
    call fetches only the files that have changed, and returns another path if any has. Processes
    that ask at the same time share one download. A whole local file or folder is not copied.

    A checkpoint's prefix, such as ``run/ckpt-3``, gives a local prefix with just its files.

    ``include`` and ``exclude`` choose among a folder's files, as in ``tvfs sync``. ``cache_dir``
    defaults to ``TENSORVFS_COPIES_DIR``, or else the user's cache folder. ``cache_size`` defaults
    to ``TENSORVFS_COPIES_SIZE``, or else 50 GiB. Only copies that are in use can exceed it.
    """
    source = _Source(locate(uri_text(uri)), _patterns(include), _patterns(exclude))
    if cache_size is None:
        cache_size = os.environ.get(_SIZE_VARIABLE) or _SIZE.default
    limit = Options([_SIZE]).updated({_SIZE.name: cache_size})[_SIZE.name]
    if source.is_local:
        source.find()
        return Path(source.location.path).absolute()
    asking = Job(source.list)  # With the caller's own rights, whatever the cache holds.
    import_module("tensorvfs.transfer.local_copies.verifying")  # Only the store is busy meanwhile.
    listing = asking.result()
    folder = _cache_folder(cache_dir)
    try:
        cache = Cache(folder, limit)
        with cache.locked(source.key) as place:
            copy = _fetch(source, listing, cache, place)
            cache.hold(copy)
    except OpError:
        raise
    except OSError as error:
        failure = translate(error)
        failure.operation, failure.uri = "local_copy", str(error.filename or folder)
        raise failure from error
    path = copy.content / source.name
    return path if listing[source.name].location == source.location else path / source.name


class _Source:
    def __init__(self, location: Location, include: list[str], exclude: list[str]) -> None:
        self.location, self._include, self._exclude = location, include, exclude
        is_on_disk = location.scheme in ("", "file")
        is_altered = include or exclude or may_change_bytes(location.filesystem)
        self.is_local = is_on_disk and not is_altered
        identity = ascii(_identity(location.filesystem, location.path))
        self.key = hashlib.blake2b(identity.encode(), digest_size=16).hexdigest()
        # Libraries go by a file's suffix. The name of a root may hold a password.
        is_plain = location.name == Path(location.name).name not in ("", "..")
        is_named = is_plain and not location.filesystem.is_root(location.path)
        self.name = location.name if is_named else "root"

    def list(self) -> Listing:
        # A store takes two requests to say that this is a folder, so it is listed meanwhile.
        guess = Entry(self.location, DIRECTORY, self.name)
        early = (
            Job(partial(self._list_folder, guess)) if is_store(self.location.filesystem) else None
        )
        top, *files = self.find()
        if files:
            return self._listing(top, files)
        if top.is_directory:
            return early.result() if early else self._list_folder(top)
        top.require_readable()
        return {self.name: top}

    def find(self) -> Sequence[Entry]:
        """Return the file or folder, or for a checkpoint's prefix its folder and then its files."""
        try:
            return [Entry(self.location, self.location.stat(), self.name)]
        except NotFoundError:
            if not (files := _files_at_prefix(self.location)):
                raise
        return [Entry(self.location.parent, DIRECTORY, self.name), *files]

    def list_again(self, before: Listing) -> Listing:
        """As ``list``, without the two requests in which a store says that this is a folder."""
        if (top := before[self.name]).is_directory and top.location == self.location:
            with suppress(NotFoundError, FailedPreconditionError):
                if len(listing := self._list_folder(top)) > 1:
                    return listing
        return self.list()

    def _list_folder(self, top: Entry) -> Listing:
        plan = Plan(Journal(), self.location, Exclusions(self._exclude, self._include))
        entries = plan.list_source(Pair(top, self.location))
        _raise_first_failure(plan)
        if plan.is_filtered and not entries:
            raise NotFoundError("include and exclude leave no file to copy", uri=self.location.uri)
        return self._listing(top, entries)

    def _listing(self, top: Entry, entries: Iterable[Entry]) -> Listing:
        return {self.name: top} | {f"{self.name}/{each.name}": each for each in entries}

    def sync(self, listing: Listing, draft: Copy, present: set[Location]) -> None:
        """Download all but the files that are ``present``."""
        from tensorvfs.transfer.local_copies.verifying import verify_checkpoints

        uri, target = listing[self.name].location.uri, str(draft.content / self.name)
        if listing[self.name].is_directory:
            # It clears what is in the way. Other extra files go when the draft is published.
            plan = plan_sync(
                uri,
                target,
                Journal(),
                delete=True,
                max_delete=sys.maxsize,
                include=self._include,
                exclude=self._exclude,
                listed=[*listing.values()],
            )
        else:
            plan = plan_copy([uri], target, Journal())
        for file in present.intersection(plan.steps):
            plan.steps[file] = replace(plan.steps[file], need="skip")
        plan.is_unseen = True
        carry_out(plan)
        _raise_first_failure(plan)
        for name, entry in listing.items():
            if not (draft.content / name).exists():
                raise NotFoundError("it is listed, but could not be found", uri=entry.location.uri)
        fetched = {Location.of(draft.content / name): e for name, e in _files(listing).items()}
        verify_checkpoints({f: e for f, e in fetched.items() if f not in present})


def _files_at_prefix(prefix: Location) -> list[Entry]:
    """Return the files of the checkpoint that has this name, if any has. Nothing is listed."""
    from tensorvfs.checkpoint.commit.originals import opens
    from tensorvfs.checkpoint.formats.registry import layouts
    from tensorvfs.checkpoint.survey import Survey, read_manifest

    folder = prefix.parent
    survey = Survey(folder, is_listed=False)
    for layout in layouts() if prefix.name and not prefix.path.endswith("/") else ():
        for head in survey.among(filter(layout.is_manifest, layout.manifest_names(prefix.name))):
            if (manifest := read_manifest(folder.child(head), layout)) and manifest.content:
                files = survey.among([head, *manifest.files, *layout.companions(prefix.name)])
                if (missing := set(manifest.files) - files.keys()) and not opens(prefix):
                    raise NotFoundError(f"the checkpoint lacks {min(missing)}", uri=prefix.uri)
                return [Entry(folder.child(name), each, name) for name, each in files.items()]
    return []


def _identity(filesystem: Filesystem, path: str) -> object:
    """Return where a path leads. Options that are text, such as an endpoint, may decide that."""
    options = filesystem.get_filesystem_configuration()
    where = [(each.name, each.value) for each in options if isinstance(each.value, str | dict)]
    if isinstance(filesystem, FilesystemWrapper):
        below = _identity(filesystem.inner, filesystem.inner_path(path))
    else:
        below = filesystem.canonical_path(path)
    return type(filesystem).__name__, where, below


def _fetch(source: _Source, listing: Listing, cache: Cache, place: Path) -> Copy:
    """A draft is published only if the source's listing is the same before and after its sync."""
    for _ in range(ATTEMPTS):
        versions = {name: _version(entry) for name, entry in listing.items()}
        copies = cache.copies(place)
        if copy := next((each for each in copies if each.is_of(versions)), None):
            return copy
        draft, failure = cache.draft(place), None
        top = draft.content / source.name
        if top.exists() and top.is_dir() != listing[source.name].is_directory:
            cache.discard(draft)
            draft = cache.draft(place)
        try:
            present = _link_unchanged(listing, versions, copies, draft)
            cache.make_room(draft, sum(e.statistics.length for e in _files(listing).values()))
            source.sync(listing, draft, present)
        except OpError as error:
            if is_interruption(error):  # The next call goes on from here.
                raise
            failure = error
        before, listing = listing, source.list_again(listing)
        changed = [
            n for n in sorted({*before, *listing}) if _state(before, n) != _state(listing, n)
        ]
        if not (changed or failure):
            return cache.publish(draft, versions)
        if failure and not changed:
            cache.discard(draft)
            raise failure
    raise AbortedError(
        f"it kept changing while it was copied, last in {changed[-1]}; "
        "wait for its writer, or exclude that file",
        operation="local_copy",
        uri=source.location.uri,
    )


def _link_unchanged(
    listing: Listing, versions: Versions, copies: Sequence[Copy], draft: Copy
) -> set[Location]:
    """Link into a draft the files that earlier copies have, and return their places there."""
    linked, files = set(), _files(listing)

    def find(name: str) -> Location | None:
        holders = [copy for copy in copies if copy.has(name)]
        same = [copy for copy in holders if versions[name] and copy.version(name) == versions[name]]
        for copy in same or holders[:1]:
            file = Location.of(copy.content / name)
            # A file that was uploaded again may have a new version, and the same checksum.
            old = Entry(file, file.stat(), name)
            if same or proofs.are_equal(files[name], old, lambda count: None, may_download=False):
                return file
        return None

    def link(name: str) -> None:
        with suppress(OSError, OpError):  # Then it is downloaded.
            if file := find(name):
                (path := draft.content / name).parent.mkdir(parents=True, exist_ok=True)
                path.unlink(missing_ok=True)
                file.filesystem.link_file(file.path, (target := Location.of(path)).path)
                linked.add(target)

    if copies and files:
        run_all(link, files, files_at_once(next(iter(files.values())).location.filesystem))
    return linked


def _files(listing: Listing) -> Listing:
    return {name: entry for name, entry in listing.items() if not entry.is_directory}


def _version(entry: Entry) -> str | None:
    """Return what will differ once a file does, or None if its filesystem cannot promise that."""
    found = entry.statistics
    if entry.is_directory:
        return ""
    if (found.version or found.mtime_nsec) and proofs.stands_still(entry):
        return f"{found.length} {found.version or found.mtime_nsec}"
    return None


def _state(listing: Listing, name: str) -> object:
    """A file's time counts too: one that was changed and changed back may have its old version."""
    entry = listing.get(name)
    return entry and (entry.is_directory or entry.statistics)


def _raise_first_failure(plan: Plan) -> None:
    for failure in plan.journal.failures:
        failure.error.uri = failure.error.uri or str(failure.subject)
        raise failure.error


def _cache_folder(given: str | os.PathLike[str] | None) -> Path:
    folder = given or os.environ.get(_DIRECTORY_VARIABLE)
    if not folder:
        import platformdirs

        folder = platformdirs.user_cache_dir("tensorvfs", appauthor=False)
    return Path(folder).expanduser().resolve() / "copies"


def _patterns(given: str | Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)
