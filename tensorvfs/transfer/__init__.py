"""``tvfs cp``, ``mv``, ``sync``, ``rm`` and ``diff`` as functions. Keywords are their flags.

One failed file does not stop the rest. Afterwards the first failure is raised, and its ``result``
attribute tells what was done. ``progress`` is called with the bytes done and the bytes in all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tensorvfs.base.secrets import hide_secrets
from tensorvfs.files.copying import ignore_progress
from tensorvfs.files.journal import Journal
from tensorvfs.files.matching import locate
from tensorvfs.files.patterns import Exclusions
from tensorvfs.filesystem_api.errors import InvalidArgumentError, OpError
from tensorvfs.filesystem_api.paths import PathLike
from tensorvfs.loader.uris import uri_text
from tensorvfs.transfer import removal
from tensorvfs.transfer.executor import carry_out
from tensorvfs.transfer.planning import plan_copy, plan_move, plan_sync
from tensorvfs.transfer.proofs import Differences, compare_trees

__all__ = ["Differences", "File", "Result", "copy", "diff", "move", "remove", "sync"]

_Paths: TypeAlias = PathLike | Iterable[PathLike]
_Patterns: TypeAlias = str | Iterable[str]
_Progress: TypeAlias = Callable[[int, int], None] | None


class File(NamedTuple):
    """A file or folder that was worked on. Its URIs show no password or signature."""

    uri: str
    target: str | None
    size: int | None
    """None for a folder."""


@dataclass
class Result:
    """What was done, or in a dry run what would be."""

    copied: list[File] = field(default_factory=list)
    moved: list[File] = field(default_factory=list)
    deleted: list[File] = field(default_factory=list)
    created: list[File] = field(default_factory=list)
    """Empty folders."""
    skipped: int = 0
    """How many files needed no copy."""
    failures: list[OpError] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def copy(
    source: _Paths,
    target: PathLike,
    *,
    recursive: bool = False,
    no_clobber: bool = False,
    preserve: bool = False,
    version_id: str | None = None,
    include: _Patterns = (),
    exclude: _Patterns = (),
    jobs: int | None = None,
    dry_run: bool = False,
    progress: _Progress = None,
    _journal: Journal | None = None,
) -> Result:
    """Copy files, folders or the matches of patterns, as ``tvfs cp`` does."""
    with _reporting(dry_run, _journal) as (journal, result):
        plan = plan_copy(
            _texts(source),
            uri_text(target),
            journal,
            recursive=recursive,
            no_clobber=no_clobber,
            version_id=version_id,
            exclude=_patterns(exclude),
            include=_patterns(include),
            preserve=preserve,
        )
        carry_out(plan, jobs=_jobs(jobs), on_progress=progress or ignore_progress)
    return result


def move(
    source: _Paths,
    target: PathLike,
    *,
    no_clobber: bool = False,
    jobs: int | None = None,
    dry_run: bool = False,
    progress: _Progress = None,
    _journal: Journal | None = None,
) -> Result:
    """Move files and folders, as ``tvfs mv`` does. Only the versions copied are deleted."""
    with _reporting(dry_run, _journal) as (journal, result):
        plan = plan_move(_texts(source), uri_text(target), journal, no_clobber=no_clobber)
        carry_out(plan, jobs=_jobs(jobs), on_progress=progress or ignore_progress)
    return result


def sync(
    source: PathLike,
    target: PathLike,
    *,
    delete: bool = False,
    max_delete: int | None = None,
    update: bool = False,
    checksum: bool = False,
    preserve: bool = False,
    include: _Patterns = (),
    exclude: _Patterns = (),
    jobs: int | None = None,
    dry_run: bool = False,
    progress: _Progress = None,
    _journal: Journal | None = None,
) -> Result:
    """Make one folder hold what another does, as ``tvfs sync`` does."""
    with _reporting(dry_run, _journal) as (journal, result):
        plan = plan_sync(
            uri_text(source),
            uri_text(target),
            journal,
            delete=delete,
            max_delete=max_delete,
            by_checksum=checksum,
            update=update,
            exclude=_patterns(exclude),
            include=_patterns(include),
            preserve=preserve,
        )
        carry_out(plan, jobs=_jobs(jobs), on_progress=progress or ignore_progress)
    return result


def remove(
    path: _Paths,
    *,
    recursive: bool = False,
    force: bool = False,
    no_preserve_root: bool = False,
    include: _Patterns = (),
    exclude: _Patterns = (),
    dry_run: bool = False,
    _journal: Journal | None = None,
) -> Result:
    """Delete files, folders or the matches of patterns, as ``tvfs rm`` does."""
    with _reporting(dry_run, _journal) as (journal, result):
        removal.remove(
            _texts(path),
            journal,
            recursive=recursive,
            missing_ok=force,
            preserve_root=not no_preserve_root,
            exclude=_patterns(exclude),
            include=_patterns(include),
            itemize=True,
        )
    return result


def diff(
    first: PathLike,
    second: PathLike,
    *,
    checksum: bool = False,
    include: _Patterns = (),
    exclude: _Patterns = (),
    jobs: int | None = None,
    progress: _Progress = None,
    _journal: Journal | None = None,
) -> Differences:
    """Compare two folders or two files, as ``tvfs diff`` does."""
    with _reporting(False, _journal) as (journal, _):
        return compare_trees(
            locate(uri_text(first)),
            locate(uri_text(second)),
            journal,
            filters=Exclusions(_patterns(exclude), _patterns(include)),
            trusts_record=not checksum,
            jobs=_jobs(jobs),
            on_progress=progress or ignore_progress,
        )


@contextmanager
def _reporting(dry_run: bool, given: Journal | None) -> Iterator[tuple[Journal, Result]]:
    """A command brings its own journal, and reports from that."""
    journal, result = given or Journal(dry_run), Result()
    yield journal, result
    if given:
        return
    lists = {"copy": result.copied, "move": result.moved, "delete": result.deleted}
    for change in sorted(journal.changes, key=lambda change: str(change.subject)):
        target = str(change.target) if change.target else None
        file = File(hide_secrets(str(change.subject)), target, change.length)
        lists.get(change.action, result.created).append(file)
    result.skipped, result.warnings = journal.skipped, journal.warnings
    for failure in journal.failures:
        failure.error.uri = failure.error.uri or str(failure.subject)
        result.failures.append(failure.error)
    for error in result.failures[:1]:
        if more := len(result.failures) - 1:
            error.add_note(f"{more:,} more failed; see this error's result.failures")
        error.result = result  # type: ignore[attr-defined]
        raise error


def _texts(given: _Paths) -> list[str]:
    is_many = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    return list(map(uri_text, given if is_many else [given]))  # type: ignore[arg-type]


def _patterns(given: _Patterns) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _jobs(jobs: int | None) -> int | None:
    if jobs is not None and jobs < 1:
        raise InvalidArgumentError(f"jobs must be at least 1, not {jobs}")
    return jobs
