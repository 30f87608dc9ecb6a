"""Atomic files, and each guarantee that a filesystem may declare."""

from __future__ import annotations

from contextlib import suppress
from functools import partial

from tensorvfs.errors import AbortedError, AlreadyExistsError, UnimplementedError
from tensorvfs.filesystem_api import paths
from tensorvfs.testing.threads import together, while_watching
from tensorvfs.testing.trial import NotApplicable, Topic, Trial, raises, read_head, require, same

topic = Topic(writes=True)


@topic.check("new_atomic_file", guarantee="atomic_writes")
def appears_at_close(trial: Trial) -> None:
    """An atomic file is invisible until its close, even after flush, sync and stage."""
    top = trial.folder({"file": b"old"})
    with trial.filesystem.new_atomic_file(paths.join(top, "file")) as file:
        file.append(b"new ")
        file.flush()
        file.sync()
        file.append(b"content")
        same(file.tell(), 11, "tell after 11 bytes")
        file.stage()
        same(trial.tree(top), {"file": b"old"}, "the folder before the close")
    same(trial.tree(top), {"file": b"new content"}, "the folder after the close")
    same(trial.filesystem.list_unfinished_writes(top), [], "what is left unfinished")


@topic.check("new_atomic_file", guarantee="atomic_writes")
def aborts_cleanly(trial: Trial) -> None:
    """An aborted atomic file, staged or not, changes nothing and leaves nothing."""
    top = trial.folder({"file": b"old"})
    for name, is_staged in (("file", False), ("file", True), ("fresh", True)):
        file = trial.filesystem.new_atomic_file(paths.join(top, name))
        file.append(b"new")
        if is_staged:
            file.stage()
        file.abort()
        file.close()
    same(trial.tree(top), {"file": b"old"}, "the folder")
    same(trial.filesystem.list_unfinished_writes(top), [], "what is left unfinished")


@topic.check("list_unfinished_writes", "discard_unfinished_write", guarantee="atomic_writes")
def finds_unfinished_writes(trial: Trial) -> None:
    """What a dead writer left is listed in its directory, and discarding it harms no file."""
    top = trial.folder({"file": b"old"})
    file = trial.filesystem.new_atomic_file(paths.join(top, "file"))
    try:
        file.append(b"new")
        file.stage()
        for write in trial.filesystem.list_unfinished_writes(top):
            same(paths.split(write.path)[0], top, "the directory of an unfinished write")
            trial.filesystem.discard_unfinished_write(write)
        same(trial.filesystem.list_unfinished_writes(top), [], "what is left unfinished")
    finally:
        file.abort()
    same(trial.tree(top), {"file": b"old"}, "the folder")


@topic.check("new_writable_file", guarantee="atomic_put")
def puts_atomically(trial: Trial) -> None:
    """With atomic_put, a writable file changes nothing before sync or close, or if aborted."""
    old, fresh = trial.new_file(b"old"), trial.new_file()
    for path, content in ((old, b"old"), (fresh, None)):
        file = trial.filesystem.new_writable_file(path)
        try:
            file.append(b"new")
            file.flush()
            same(trial.read(path), content, "the content before the close")
        finally:
            file.abort()
        same(trial.read(path), content, "the content after an abort")


@topic.check("rename_file", guarantee="atomic_rename")
def renames_atomically(trial: Trial) -> None:
    """With atomic_rename, a file that is being replaced is always there, and always whole."""
    target = trial.new_file(b"0" * 5000)

    def look() -> None:
        same(trial.filesystem.path_exists(target), True, "path_exists during a rename")
        same(trial.filesystem.get_file_size(target), 5000, "the length during a rename")

    for content in (b"1", b"2"):
        source = trial.new_file(content * 5000)
        while_watching(look, partial(trial.filesystem.rename_file, source, target))


@topic.check("new_random_access_file", guarantee="pinned_reads")
def pins_reads(trial: Trial) -> None:
    """With pinned_reads, a replaced file that is open gives its old bytes or AbortedError."""
    filesystem, old = trial.filesystem, b"old" * 50_000
    path = trial.new_file(old)
    with (
        filesystem.new_random_access_file(path) as started,
        filesystem.new_random_access_file(path) as untouched,
    ):
        started.read(0, 3)
        atomic = filesystem.guarantees.atomic_writes
        with (filesystem.new_atomic_file if atomic else filesystem.new_writable_file)(path) as file:
            file.append(b"new" * 60_000)
        for reader in (started, untouched):
            with suppress(AbortedError):
                same(read_head(reader), old, "the open file's content")
                same(reader.stat().length, len(old), "the open file's length")


@topic.check("new_atomic_file", guarantee="conditional_writes")
def creates_only(trial: Trial) -> None:
    """if_absent creates a file, and gives AlreadyExistsError if one is there at the close."""
    path = trial.new_file()
    with raises(AlreadyExistsError, "the slower of two creations"):
        _lose_race(trial, path, if_absent=True)
    with raises(AlreadyExistsError, "creating a file that exists"):
        trial.filesystem.new_atomic_file(path, if_absent=True).close()
    same(trial.read(path), b"winner", "the content")


@topic.check("new_atomic_file", guarantee="conditional_writes")
def replaces_a_version(trial: Trial) -> None:
    """if_version replaces that version, and gives AbortedError if it is gone at the close."""
    path = trial.new_file(b"first")
    version = trial.filesystem.stat(path).version
    require(version is not None, "stat gives no version")
    with raises(AbortedError, "the slower of two replacements"):
        _lose_race(trial, path, if_version=version)
    with raises(AbortedError, "replacing a missing file"):
        trial.filesystem.new_atomic_file(trial.new_file(), if_version=version).close()
    same(trial.read(path), b"winner", "the content")


@topic.check("new_atomic_file", guarantee="conditional_writes")
def lets_one_racer_win(trial: Trial) -> None:
    """Of several threads that create one file with if_absent, exactly one succeeds."""
    path = trial.new_file()

    def create(thread: int) -> bytes | None:
        content = b"thread %d" % thread
        with suppress(AlreadyExistsError, AbortedError):
            with trial.filesystem.new_atomic_file(path, if_absent=True) as file:
                file.append(content)
            return content
        return None

    winners = [content for content in together(4, create) if content]
    same(winners, [trial.read(path)], "the list of winners")


@topic.check("new_atomic_file", guarantee="atomic_writes")
def never_drops_a_condition(trial: Trial) -> None:
    """Without conditional_writes, a condition gives UnimplementedError."""
    if trial.filesystem.guarantees.conditional_writes:
        raise NotApplicable("conditions are honoured")
    with raises(UnimplementedError, "a conditional write"):
        trial.filesystem.new_atomic_file(trial.new_file(), if_absent=True).abort()


def _lose_race(
    trial: Trial, path: str, *, if_absent: bool = False, if_version: str | None = None
) -> None:
    """Start a conditional write, and let another with the same condition finish first."""
    start = trial.filesystem.new_atomic_file
    with start(path, if_absent=if_absent, if_version=if_version) as loser:
        loser.append(b"loser")
        with start(path, if_absent=if_absent, if_version=if_version) as winner:
            winner.append(b"winner")


@topic.check("rename_file_if")
def renames_on_a_condition(trial: Trial) -> None:
    """It moves a file onto a free name or the version given, and onto nothing else."""
    rename = trial.filesystem.rename_file_if
    first, second, target = trial.new_file(b"first"), trial.new_file(b"second"), trial.new_file()
    rename(first, target, version=None)
    with raises(AlreadyExistsError, "a rename onto a name that is taken"):
        rename(second, target, version=None)
    with raises(AbortedError, "a rename onto another version"):
        rename(second, target, version="another")
    same(trial.read(target), b"first", "the content")
    if version := trial.filesystem.stat(target).version:
        rename(second, target, version=version)
        same(trial.read(target), b"second", "the content")


@topic.check("renew_version")
def renews_a_version(trial: Trial) -> None:
    """The content stays, and a version that was replaced is refused."""
    filesystem, path = trial.filesystem, trial.new_file(b"old")
    old = filesystem.stat(path)
    if not old.version:
        raise NotApplicable("its files have no versions")
    filesystem.renew_version(path, old.version)
    if filesystem.implements("renew_version") and not filesystem.guarantees.recurring_versions:
        filesystem.delete_unchanged_files({path: old})
    same(trial.read(path), b"old", "the content")
    trial.write(path, b"longer")
    with raises(AbortedError, "renewing a version that was replaced"):
        filesystem.renew_version(path, old.version)


@topic.check("delete_unchanged_files")
def deletes_only_what_is_unchanged(trial: Trial) -> None:
    """It deletes the versions described; a changed or missing file is no failure."""
    unchanged, changed, missing = (trial.new_file(b"old") for _ in range(3))
    listed = {path: trial.filesystem.stat(path) for path in (unchanged, changed, missing)}
    trial.write(changed, b"longer")
    trial.filesystem.delete_file(missing)
    same(trial.filesystem.delete_unchanged_files(listed), {}, "the failures")
    same(trial.filesystem.paths_exist([unchanged, changed]), [False, True], "which files remain")
