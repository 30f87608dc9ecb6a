"""Runs the checks, as a plain function or as a pytest class, and reports what they found."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, TypeAlias

from tensorvfs.base.secrets import hide_secrets
from tensorvfs.errors import InvalidArgumentError, OpError, UnimplementedError
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import WRITING_OPERATIONS
from tensorvfs.filesystem_api.filesystem import OPERATIONS
from tensorvfs.filesystem_api.paths import PathLike
from tensorvfs.testing import checks
from tensorvfs.testing.checks import TOPICS
from tensorvfs.testing.trial import Check, Doubt, NotApplicable, Trial, Violation

Status: TypeAlias = Literal["native", "default", "unsupported", "failing", "unchecked"]

# Without these nothing can be read. A listing is optional: a web server has none.
_INDISPENSABLE = ("stat", "new_random_access_file")


@dataclass(frozen=True)
class Result:
    """The outcome of checking one rule."""

    operations: tuple[str, ...]
    rule: str
    outcome: Literal["passed", "failed", "warned", "unsupported", "skipped"]
    detail: str = ""
    error: Exception | None = field(default=None, repr=False, compare=False)
    name: str = ""
    """What to pass as one of the ``rules``, to try this one alone."""

    def __str__(self) -> str:
        return f"{', '.join(self.operations)}: {self.rule} {self.detail}".rstrip()


@dataclass(frozen=True)
class Report:
    """What ``check_filesystem`` found."""

    uri: str
    read_only: bool
    results: list[Result]
    _native: frozenset[str] = field(repr=False)
    """The operations that the plugin has its own version of."""

    @property
    def failures(self) -> list[Result]:
        """The rules that were broken."""
        return [result for result in self.results if result.outcome == "failed"]

    @property
    def warnings(self) -> list[Result]:
        """The rules that seem to be broken, which only the plugin's author can decide."""
        return [result for result in self.results if result.outcome == "warned"]

    @property
    def operations(self) -> dict[str, Status]:
        """The verdict on each operation. ``unchecked`` means that there was no way to try it."""
        outcomes: dict[str, set[str]] = {}
        for result in self.results:
            for operation in result.operations:
                outcomes.setdefault(operation, set()).add(result.outcome)
        return {name: self._status(name, outcomes[name]) for name in outcomes}

    def _status(self, operation: str, outcomes: set[str]) -> Status:
        if "failed" in outcomes:
            return "failing"
        if outcomes & {"passed", "warned"}:
            return "native" if operation in self._native else "default"
        return "unsupported" if "unsupported" in outcomes else "unchecked"

    def assert_passed(self) -> None:
        """Raise ``AssertionError`` with every broken rule, if there is one."""
        if failures := self.failures:
            lines = "".join(f"\n- {failure}" for failure in failures)
            raise AssertionError(f"{self.uri} breaks the contract:{lines}") from failures[0].error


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
    chosen = select_checks(topics, rules)
    root = Location.of(uri)
    filesystem = root.filesystem
    read_only = read_only or expected is not None or not filesystem.implements("new_writable_file")
    trial = Trial(root, read_only=read_only, expected=expected)
    trial.open()
    results: list[Result] = []
    try:
        for check in chosen:
            if progress:
                progress(check.name, len(results), len(chosen))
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

    It has a test for each topic, such as ``test_reading``. ``read_only`` and ``expected`` are
    passed to ``check_filesystem``.
    """

    read_only: ClassVar[bool] = False
    expected: ClassVar[Mapping[str, bytes] | None] = None


def _test_of(topic: str) -> Callable[[FilesystemConformance, str], None]:
    def test(self: FilesystemConformance, uri: str) -> None:
        import pytest

        report = check_filesystem(
            uri, read_only=self.read_only, expected=self.expected, topics=[topic]
        )
        for doubt in report.warnings:
            warnings.warn(str(doubt), stacklevel=1)
        report.assert_passed()
        if not any(result.outcome == "passed" for result in report.results):
            pytest.skip(report.results[0].detail)

    test.__name__, test.__doc__ = f"test_{topic}", getattr(checks, topic).__doc__
    return test


for _topic in TOPICS:
    setattr(FilesystemConformance, f"test_{_topic}", _test_of(_topic))
