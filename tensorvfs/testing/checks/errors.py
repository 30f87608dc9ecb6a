"""The table of errors: what each operation raises when it is given the wrong kind of path."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from tensorvfs.errors import AlreadyExistsError, FailedPreconditionError, NotFoundError, OpError
from tensorvfs.filesystem_api import WRITING_OPERATIONS
from tensorvfs.testing.trial import Check, Sample, Topic, Trial, raises, same


class _Situation(NamedTuple):
    name: str
    description: str
    find: Callable[[Sample], str]
    guarantee: str | None = None


MISSING = _Situation("missing", "a missing path", lambda sample: sample.missing)
FILE = _Situation("file", "a file", lambda sample: sample.file.path)
DIRECTORY = _Situation("directory", "a directory with content", lambda sample: sample.directory)
ORPHAN = _Situation(
    "orphan",
    "a path whose parent is missing",
    lambda sample: f"{sample.missing}/name",
    "real_directories",
)
THROUGH_FILE = _Situation(
    "path_through_file",
    "a path that runs through a file",
    lambda sample: f"{sample.file.path}/name",
    "real_directories",
)

NF, FP, AE = NotFoundError, FailedPreconditionError, AlreadyExistsError
_NEEDS_FILE: dict[_Situation, type[OpError]] = {MISSING: NF, DIRECTORY: FP}
_NEEDS_DIRECTORY: dict[_Situation, type[OpError]] = {MISSING: NF, FILE: FP}
_NEEDS_ROOM: dict[_Situation, type[OpError]] = {ORPHAN: NF, DIRECTORY: FP}

# Every row also gives FP for a path that runs through a file.
_TABLE: dict[str, dict[_Situation, type[OpError]]] = {
    "stat": {MISSING: NF},
    "path_exists": {},
    "is_directory": {MISSING: NF},
    "get_file_size": _NEEDS_FILE,
    "get_children": _NEEDS_DIRECTORY,
    "scan": _NEEDS_DIRECTORY,
    "new_random_access_file": _NEEDS_FILE,
    "new_read_only_memory_region_from_file": _NEEDS_FILE,
    "new_writable_file": _NEEDS_ROOM,
    "new_appendable_file": _NEEDS_ROOM,
    "new_atomic_file": _NEEDS_ROOM,
    "create_dir": {ORPHAN: NF, FILE: AE, DIRECTORY: AE},
    "recursively_create_dir": {FILE: FP},
    "delete_file": _NEEDS_FILE,
    "delete_dir": {MISSING: NF, FILE: FP, DIRECTORY: FP},
    "delete_recursively": {MISSING: NF},
    "copy_file from": _NEEDS_FILE,
    "copy_file to": _NEEDS_ROOM,
    "rename_file from": _NEEDS_FILE,
    "rename_file to": _NEEDS_ROOM,
    "rename_dir from": _NEEDS_DIRECTORY,
}


def _call(trial: Trial, row: str, path: str) -> None:
    operation, _, role = row.partition(" ")
    arguments = [path]
    if role == "from":
        arguments.append(trial.new_file())
    elif role == "to":
        arguments.insert(0, trial.sample.file.path)
    result = getattr(trial.filesystem, operation)(*arguments)
    if isinstance(result, Iterator):
        list(result)
    elif hasattr(result, "close"):
        result.close()  # A store may learn of the obstacle only now.


def _refuses(row: str, situation: _Situation, kind: type[OpError], trial: Trial) -> None:
    with raises(kind, "it"):
        _call(trial, row, situation.find(trial.sample))
    if row.endswith(" to") or (situation is FILE and row.split()[0] in WRITING_OPERATIONS):
        file = trial.sample.file
        same(trial.read(file.path), file.head, "the file, after the error,")


def _checks() -> Iterator[Check]:
    for row, kinds in _TABLE.items():
        operation, _, role = row.partition(" ")
        for situation, kind in (kinds | {THROUGH_FILE: FP}).items():
            yield Check(
                f"{operation}_{role or 'on'}_{situation.name}",
                (operation,),
                f"{(role or 'on').title()} {situation.description}, it raises {kind.__name__}.",
                partial(_refuses, row, situation, kind),
                writes=operation in WRITING_OPERATIONS,
                guarantee=situation.guarantee,
            )


topic = Topic()
topic += _checks()
