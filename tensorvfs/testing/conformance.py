"""Runs the checks: as a plain function, or as a pytest class."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import ClassVar

from tensorvfs.base.secrets import hide_secrets
from tensorvfs.errors import InvalidArgumentError, OpError, UnimplementedError
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import WRITING_OPERATIONS
from tensorvfs.filesystem_api.filesystem import OPERATIONS
from tensorvfs.filesystem_api.paths import PathLike
from tensorvfs.testing.checks import TOPICS
from tensorvfs.testing.report import Report, Result
from tensorvfs.testing.rules import Check, Doubt, NotApplicable, Violation
from tensorvfs.testing.trial import Trial

# Without these nothing can be read. A listing is optional: a web server has none.
_INDISPENSABLE = ("stat", "new_random_access_file")


def check_filesystem(
    uri: PathLike,
    *,
    read_only: bool = False,
    expected: Mapping[str, bytes] | None = None,
    topics: Iterable[str] | None = None,
    rules: Iterable[str] | None = None,
    progress: Callable[[str, int, int], object] | None = None,
) -> Report:
    """Try every rule of the contract in a scratch folder under ``uri``, and remove the folder.

    With ``read_only``, and on a plugin that cannot write, nothing is changed: the rules are tried
    on the file or tree at ``uri``. ``expected`` then gives that tree's content by relative name;
    without it, the operations can only be compared with each other.

    ``rules`` narrows the run to some rules, by their names or by a topic or an operation.
    ``progress`` is called before each rule with its name, the number done, and the total.
    """
    checks = select_checks(topics, rules)
    root = Location.of(uri)
    filesystem = root.filesystem
    read_only = read_only or expected is not None or not filesystem.implements("new_writable_file")
    trial = Trial(root, read_only=read_only, expected=expected)
    trial.open()
    results: list[Result] = []
    try:
        for check in checks:
            if progress:
                progress(check.name, len(results), len(checks))
            results.append(replace(_run(check, trial), name=check.name))
    finally:
        leftovers = _clean_up(trial)
    native = frozenset(filter(filesystem.implements, OPERATIONS))
    return Report(hide_secrets(root.uri), read_only, results + leftovers, native)


def select_checks(topics: Iterable[str] | None, rules: Iterable[str] | None) -> list[Check]:
    """Return the checks of some topics that some names select. None stands for all."""
    names = list(TOPICS if topics is None else topics)
    if unknown := [name for name in names if name not in TOPICS]:
        raise InvalidArgumentError(f"no topic {unknown[0]!r}; there are {', '.join(TOPICS)}")
    labelled = [
        (check, {check.name, topic, *check.operations})
        for topic in names
        for check in TOPICS[topic]
    ]
    known = {label for _, labels in labelled for label in labels}
    wanted = known if rules is None else {rules} if isinstance(rules, str) else set(rules)
    for name in sorted(wanted - known):
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise InvalidArgumentError(f"no rule, topic or operation is called {name!r}{hint}")
    return [check for check, labels in labelled if labels & wanted]


def _run(check: Check, trial: Trial) -> Result:
    filesystem, about = trial.filesystem, (check.operations, check.rule)
    if check.needs and not filesystem.implements(check.needs):
        return Result(*about, "unsupported", f"It has no {check.needs}.")
    is_basic = check.guarantee == "atomic_writes"  # The operation cannot exist without it.
    if check.writes and not filesystem.implements("new_writable_file"):
        is_writer = is_basic or WRITING_OPERATIONS.issuperset(check.operations)
        return Result(*about, "unsupported" if is_writer else "skipped", "It cannot write.")
    if check.guarantee and not getattr(filesystem.guarantees, check.guarantee):
        detail = f"It does not declare {check.guarantee}."
        return Result(*about, "unsupported" if is_basic else "skipped", detail)
    if check.writes and trial.read_only:
        return Result(*about, "skipped", "The run is read-only.")
    try:
        check.run(trial)
    except NotApplicable as reason:
        return Result(*about, "skipped", f"Here {reason}.")
    except Doubt as doubt:
        return Result(*about, "warned", f"But {doubt}.")
    except Exception as error:
        if isinstance(error, UnimplementedError) and not _was_promised(error, check):
            return Result(*about, "unsupported", f"{error}.")
        trial.distrust_sample()
        return _failure(*about, error)
    return Result(*about, "passed")


def _was_promised(error: UnimplementedError, check: Check) -> bool:
    """Tell whether the plugin had no right to refuse the operation."""
    is_declared = check.guarantee not in (None, "real_directories")
    return error.operation in _INDISPENSABLE or (
        is_declared and error.operation in check.operations
    )


def _clean_up(trial: Trial) -> list[Result]:
    about = ("delete_recursively",), "The scratch folder can be removed."
    try:
        trial.close()
    except UnimplementedError as error:
        return [Result(*about, "unsupported", f"{error}.")]
    except Exception as error:
        return [_failure(*about, error)]
    return []


def _failure(operations: tuple[str, ...], rule: str, error: Exception) -> Result:
    if isinstance(error, Violation):
        return Result(operations, rule, "failed", hide_secrets(f"But {error}."), error)
    kind = "" if isinstance(error, OpError) else ", which is neither an OpError nor an OSError"
    detail = f"But it raised {type(error).__name__}{kind}: {error}"
    return Result(operations, rule, "failed", hide_secrets(detail), error)


class FilesystemConformance:
    """The suite as pytest tests. Subclass it as ``TestSomething``, with a fixture named ``uri``.

    ``read_only`` and ``expected`` are passed to ``check_filesystem``.
    """

    read_only: ClassVar[bool] = False
    expected: ClassVar[Mapping[str, bytes] | None] = None

    def test_reading(self, uri: str) -> None:
        """Statistics, random-access files and memory regions."""
        self._check(uri, "reading")

    def test_listing(self, uri: str) -> None:
        """Listings and patterns."""
        self._check(uri, "listing")

    def test_writing(self, uri: str) -> None:
        """Writable files, and copying, renaming and deleting files."""
        self._check(uri, "writing")

    def test_directories(self, uri: str) -> None:
        """Creating, deleting and moving directories."""
        self._check(uri, "directories")

    def test_errors(self, uri: str) -> None:
        """What each operation raises when it is given the wrong kind of path."""
        self._check(uri, "errors")

    def test_names(self, uri: str) -> None:
        """URIs and paths, and names that other systems take for patterns, queries or escapes."""
        self._check(uri, "names")

    def test_hosts(self, uri: str) -> None:
        """A host is a root, and ``..`` cannot leave it."""
        self._check(uri, "hosts")

    def test_guarantees(self, uri: str) -> None:
        """Atomic files, and each guarantee that a filesystem may declare."""
        self._check(uri, "guarantees")

    def test_transactions(self, uri: str) -> None:
        """The transaction operations."""
        self._check(uri, "transactions")

    def test_versions(self, uri: str) -> None:
        """Listing, reading and copying earlier versions of files."""
        self._check(uri, "versions")

    def test_configuration(self, uri: str) -> None:
        """The configuration operations. No check leaves an option changed."""
        self._check(uri, "configuration")

    def test_overrides(self, uri: str) -> None:
        """Each operation that a plugin overrides, against the default that it replaces."""
        self._check(uri, "overrides")

    def _check(self, uri: str, topic: str) -> None:
        import pytest

        report = check_filesystem(
            uri, read_only=self.read_only, expected=self.expected, topics=[topic]
        )
        for doubt in report.warnings:
            warnings.warn(str(doubt), stacklevel=1)
        report.assert_passed()
        if not any(result.outcome == "passed" for result in report.results):
            pytest.skip(report.results[0].detail)
