"""Each operation that a plugin overrides, against the default that it replaces."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tensorvfs.errors import UnimplementedError
from tensorvfs.filesystem_api import Filesystem, RandomAccessFile, ReadOnlyMemoryRegion, paths
from tensorvfs.filesystem_api.errors import TRANSLATED, translate
from tensorvfs.filesystem_api.globbing import escape
from tensorvfs.testing.trial import HEAD_BYTES, Check, NotApplicable, Topic, Trial, read_head, same

_RULE = "It does what the default would."
_WITHOUT_DEFAULT = (
    "stat get_children new_random_access_file new_writable_file delete_file create_dir delete_dir"
)
_TREE = {"a": b"1", "d/b": b"22", "d/e/c": b"333"}
_CHANGES: dict[str, list[tuple[Any, ...]]] = {
    "copy_file": [("a", "d/b"), ("d/b", "d/e/new"), ("d", "x")],
    "rename_file": [("a", "d/b"), ("d/b", "d/e/new"), ("a", "x")],
    "rename_dir": [("d/e", "f"), ("d", "d"), ("f", "d")],
    "delete_files": [(["a", "x", "d/e/c"],)],
    "delete_recursively": [("d/e",), ("a",), ("a",)],
    "recursively_create_dir": [("d/x/y",), ("d",), ("a",)],
}


class _Defaults(Filesystem):
    """A filesystem with its overrides taken away."""

    def __init__(self, plugin: Filesystem) -> None:
        self.guarantees, self.read_hints = plugin.guarantees, plugin.read_hints
        self._kept = {*_WITHOUT_DEFAULT.split(), "canonical_path", "new_atomic_file"}
        for operation in self._kept:
            setattr(self, operation, getattr(plugin, operation))
        self._plugin = plugin

    def implements(self, operation: str) -> bool:
        return operation in self._kept and self._plugin.implements(operation)


def _outcome(filesystem: Filesystem, operation: str, *arguments: Any) -> object:
    """Return what a call returns or raises, in a form that can be compared."""
    try:
        result = getattr(filesystem, operation)(*arguments)
        if isinstance(result, Iterator):
            return sorted((name, each.is_directory or each.length) for name, each in result)
        if isinstance(result, RandomAccessFile):
            with result:
                return read_head(result)
        if isinstance(result, ReadOnlyMemoryRegion):
            with result:
                return bytes(result.data())
    except TRANSLATED as error:
        if isinstance(translate(error), UnimplementedError):
            raise NotApplicable(f"the two cannot be compared: {error}") from error
        return type(translate(error)).__name__
    return result


def _questions(trial: Trial, operation: str) -> list[tuple[Any, ...]]:
    sample = trial.sample
    small = [file.path for file in sample.files if file.length <= HEAD_BYTES][:2]
    asked = [*small, sample.directory, sample.missing]
    if operation == "paths_exist":
        return [(asked,)]
    if operation == "open_listed_file":
        return [(path, trial.filesystem.stat(path)) for path in small]
    if operation == "get_matching_paths":
        patterns = ("*", "?*[!a-m]", *(["*/*"] if sample.is_complete else []))
        return [(paths.join(escape(sample.directory), pattern),) for pattern in patterns]
    return [(path,) for path in asked]


def _answers_alike(operation: str, trial: Trial) -> None:
    defaults = _Defaults(trial.filesystem)
    for arguments in _questions(trial, operation):
        expected = _outcome(defaults, operation, *arguments)
        found = _outcome(trial.filesystem, operation, *arguments)
        same(found, expected, f"the answer for {arguments[0]}")


def _changes_alike(operation: str, trial: Trial) -> None:
    def under(top: str, relative: str | list[str]) -> str | list[str]:
        if isinstance(relative, str):
            return paths.join(top, relative)
        return [paths.join(top, each) for each in relative]

    def play(filesystem: Filesystem) -> tuple[list[object], object]:
        top = trial.folder(_TREE)
        outcomes = [
            _outcome(filesystem, operation, *(under(top, each) for each in arguments))
            for arguments in _CHANGES[operation]
        ]
        listing = trial.filesystem.scan(top, recursive=True)
        return outcomes, sorted((name, each.is_directory or each.length) for name, each in listing)

    expected, found = play(_Defaults(trial.filesystem)), play(trial.filesystem)
    same(found[0], expected[0], f"the outcome of {_CHANGES[operation]}")
    same(found[1], expected[1], f"the tree after {_CHANGES[operation]}")


def _compare(compare: Callable[[str, Trial], None], operation: str, trial: Trial) -> None:
    if not trial.filesystem.implements(operation):
        raise NotApplicable("the default is in use")
    compare(operation, trial)


topic = Topic()
topic += (
    Check(
        f"{operation}_as_default", (operation,), _RULE, partial(_compare, _answers_alike, operation)
    )
    for operation in (
        "path_exists",
        "paths_exist",
        "is_directory",
        "get_file_size",
        "scan",
        "get_matching_paths",
        "open_listed_file",
        "new_read_only_memory_region_from_file",
    )
)
topic += (
    Check(
        f"{operation}_as_default",
        (operation,),
        _RULE,
        partial(_compare, _changes_alike, operation),
        writes=True,
    )
    for operation in _CHANGES
)
