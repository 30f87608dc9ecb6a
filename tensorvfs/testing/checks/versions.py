"""Earlier versions of files, where a filesystem keeps them."""

from __future__ import annotations

from tensorvfs.errors import AlreadyExistsError, NotFoundError
from tensorvfs.filesystem_api import FileVersion, paths
from tensorvfs.testing.trial import NotApplicable, Topic, Trial, raises, read_head, require, same

topic = Topic(writes=True, needs="scan_versions")

_FIRST, _SECOND = b"first", b"the second"


def _history(trial: Trial, path: str) -> list[FileVersion]:
    folder, name = paths.split(path)
    return dict(trial.filesystem.scan_versions(folder, prefix=name)).get(name, [])


def _overwritten(trial: Trial) -> tuple[str, list[FileVersion]]:
    """Return a file that was written twice, and its history."""
    path = trial.new_file(_FIRST)
    trial.write(path, _SECOND)
    history = _history(trial, path)
    if len(history) == 1:
        raise NotApplicable("no earlier versions are kept")
    same(_lengths(history), [len(_SECOND), len(_FIRST)], "the lengths in the history")
    return path, history


def _lengths(history: list[FileVersion]) -> list[int | None]:
    return [each.statistics.length if each.statistics else None for each in history]


@topic.check("scan_versions")
def lists_histories_by_name(trial: Trial) -> None:
    """Histories have the names that scan gives, and a missing directory has none."""
    top = trial.folder({"a": b"1", "ab": b"22", "d/c": b"333"})

    def listed(path: str, prefix: str = "", recursive: bool = False) -> object:
        histories = trial.filesystem.scan_versions(path, prefix=prefix, recursive=recursive)
        return sorted((name, _lengths(history)) for name, history in histories)

    same(listed(top), [("a", [1]), ("ab", [2]), ("d", [])], "the listing")
    same(listed(top, recursive=True), [("a", [1]), ("ab", [2]), ("d/c", [3])], "the whole tree")
    same(listed(top, prefix="ab"), [("ab", [2])], "the listing of a prefix")
    same(listed(paths.join(top, "missing")), [], "the listing of a missing directory")


@topic.check("scan_versions")
def keeps_the_history_of_a_deleted_file(trial: Trial) -> None:
    """A history is newest first, and starts with the deletion if the file is deleted."""
    path, (second, first) = _overwritten(trial)
    require(first.time_nsec and second.time_nsec, "a version has no time")
    require((first.time_nsec or 0) <= (second.time_nsec or 0), "the older version is timed later")
    trial.filesystem.delete_file(path)
    history = _history(trial, path)
    same(_lengths(history), [None, len(_SECOND), len(_FIRST)], "the lengths after a deletion")
    same([each.id for each in history[1:]], [second.id, first.id], "the ids after a deletion")


@topic.check("open_version")
def reads_each_version(trial: Trial) -> None:
    """Each version reads as it was written, even after a deletion, and only under its own name."""
    path, history = _overwritten(trial)
    trial.filesystem.delete_file(path)
    for version, content in zip(history, (_SECOND, _FIRST), strict=True):
        with trial.filesystem.open_version(path, version.id) as file:
            same(read_head(file), content, "a version's content")
            same(file.stat().length, len(content), "a version's length")
    with raises(NotFoundError, "opening a version under a name that never had it"):
        trial.filesystem.open_version(trial.new_file(), history[0].id).close()


@topic.check("copy_version")
def restores_a_version_and_loses_none(trial: Trial) -> None:
    """A version can be copied to its own name or to another, and every version stays."""
    path, (second, first) = _overwritten(trial)
    with raises(AlreadyExistsError, "a copy with if_absent onto a file"):
        trial.filesystem.copy_version(path, first.id, path, if_absent=True)
    for target, if_absent in ((trial.new_file(), True), (path, False)):
        trial.filesystem.copy_version(path, first.id, target, if_absent=if_absent)
        same(trial.read(target), _FIRST, "the copy")
    older = [each.id for each in _history(trial, path)[1:]]
    same(older, [second.id, first.id], "the earlier versions after a copy onto the file")
