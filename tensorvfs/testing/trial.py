"""What a check is, what it is handed, and the assertions that it is written with."""

from __future__ import annotations

import inspect
import os
import random
import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TypeAlias

from tensorvfs.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    UnimplementedError,
)
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import RandomAccessFile, paths

CheckFunction: TypeAlias = Callable[["Trial"], None]

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 120
_brief.maxlist = _brief.maxdict = _brief.maxset = 16

HEAD_BYTES = 256 << 10
"""How much of a file the checks look at."""
_SURVEYED_ENTRIES = 48

_WRITTEN_SAMPLE = {
    "big": random.Random(0).randbytes(200_003),
    "empty": b"",
    "sub.txt": b"its name starts like the directory's",
    "sub/small": b"0123456789",
    "sub/deep/leaf": b"\r\n\0\xff",
}


class Violation(AssertionError):
    """The filesystem broke a rule."""


class Doubt(Exception):
    """The filesystem may have broken a rule. Only its author can tell."""


class NotApplicable(Exception):
    """There is nothing here to try the rule on."""


@dataclass(frozen=True)
class Check:
    """One rule of the contract, and the function that tries it."""

    name: str
    """What selects it."""
    operations: tuple[str, ...]
    rule: str
    run: CheckFunction
    writes: bool = False
    guarantee: str | None = None
    """The rule binds only a filesystem that declares this."""
    needs: str | None = None
    """The rule binds only a filesystem that has this optional operation."""


class Topic(list[Check]):
    """The checks of one part of the contract."""

    def __init__(self, *, writes: bool = False, needs: str | None = None) -> None:
        super().__init__()
        self._writes, self._needs = writes, needs

    def check(
        self, *operations: str, guarantee: str | None = None, writes: bool | None = None
    ) -> Callable[[CheckFunction], CheckFunction]:
        """Add a function as a check of some operations. Its docstring is the rule."""

        def add(function: CheckFunction) -> CheckFunction:
            rule = " ".join((inspect.getdoc(function) or function.__name__).split())
            changes_files = self._writes if writes is None else writes
            conditions = changes_files, guarantee, self._needs
            self.append(Check(function.__name__, operations, rule, function, *conditions))
            return function

        return add


def require(condition: object, otherwise: str) -> None:
    """Assert in a way that ``python -O`` does not remove."""
    if not condition:
        raise Violation(otherwise)


def same(found: object, expected: object, what: str) -> None:
    """Require that ``what`` turned out as expected."""
    if found != expected:
        raise Violation(f"{what} is {_brief.repr(found)}, not {_brief.repr(expected)}")


@contextmanager
def raises(kind: type[OpError], what: str) -> Iterator[list[OpError]]:
    """Require that the block raises ``kind``. The list then holds the error."""
    caught: list[OpError] = []
    try:
        yield caught
    except kind as error:
        caught.append(error)
    except (UnimplementedError, Violation, NotApplicable):
        raise
    except Exception as error:
        raise Violation(
            f"{what} raised {type(error).__name__} ({error}), not {kind.__name__}"
        ) from error
    else:
        raise Violation(f"{what} succeeded, where {kind.__name__} is due")


@dataclass(frozen=True)
class SampleFile:
    path: str
    length: int
    head: bytes


@dataclass
class Sample:
    """Files that no check changes, with what is known of them."""

    top: str
    files: list[SampleFile] = field(default_factory=list)
    listings: dict[str, list[str]] = field(default_factory=dict)
    """The sorted names in each directory that is known."""
    is_complete: bool = True
    """Nothing lies under ``top`` but these."""

    @classmethod
    def holding(cls, top: str, contents: Mapping[str, bytes]) -> Sample:
        """Describe a tree whose content is known."""
        sample = cls(top)
        for relative, content in contents.items():
            path = top
            for name in relative.split("/"):
                sample.listings[path] = sorted({*sample.listings.get(path, ()), name})
                path = paths.join(path, name)
            sample.files.append(SampleFile(path, len(content), content[:HEAD_BYTES]))
        return sample

    @property
    def file(self) -> SampleFile:
        """The largest file."""
        return max(self.files, key=lambda file: file.length)

    @property
    def directory(self) -> str:
        """A directory with something in it: the nearest to the top that is cheap to list."""
        for path, names in self.listings.items():
            if 0 < len(names) <= _SURVEYED_ENTRIES:
                return path
        raise NotApplicable("there is no small directory to list")

    @property
    def missing(self) -> str:
        """A free name in a directory that exists."""
        return paths.join(paths.split(self.files[0].path)[0], "tvfs-no-such-name")


class Trial:
    """What a check is handed. Unless read-only, it works in a scratch folder under ``root``."""

    def __init__(
        self, root: Location, *, read_only: bool, expected: Mapping[str, bytes] | None
    ) -> None:
        self.filesystem = root.filesystem
        self.root = root
        self.read_only = read_only
        self._expected = expected
        self._scratch = paths.join(root.path, f"tvfs-check-{os.urandom(4).hex()}")
        self._folders = 0
        self._sample: Sample | None = None

    def open(self) -> None:
        """Raise now if the root cannot be used at all."""
        if not self.read_only:
            self.make_dir(self._scratch)
        elif not any(file.length for file in self.sample.files):
            raise FailedPreconditionError(
                "a read-only check needs something to read, and found no file with content here",
                uri=self.root.uri,
            )

    def close(self) -> None:
        """Remove the scratch folder."""
        if not self.read_only:
            with suppress(NotFoundError):
                self.filesystem.delete_recursively(self._scratch)

    @property
    def sample(self) -> Sample:
        if self._sample is None:
            if not self.read_only:
                self._sample = Sample.holding(self.folder(_WRITTEN_SAMPLE), _WRITTEN_SAMPLE)
            elif self._expected is None:
                self._sample = self._survey()
            else:
                self._sample = Sample.holding(self.root.path, self._expected)
        return self._sample

    def distrust_sample(self) -> None:
        """Start afresh after a failed check, which may have damaged the sample."""
        if not self.read_only:
            self._sample = None

    def folder(self, contents: Mapping[str, bytes] | None = None) -> str:
        """Make a new folder that holds these files."""
        self._folders += 1
        top = paths.join(self._scratch, str(self._folders))
        for directory in Sample.holding(top, contents or {}).listings or [top]:
            self.make_dir(directory)
        for relative, content in (contents or {}).items():
            self.write(paths.join(top, relative), content)
        return top

    def new_file(self, content: bytes | None = None) -> str:
        """Return a fresh name, with a file there if it has content."""
        self._folders += 1
        path = paths.join(self._scratch, f"{self._folders}.bin")
        if content is not None:
            self.write(path, content)
        return path

    def make_dir(self, path: str) -> None:
        """Create a directory, if files need one."""
        if self.filesystem.guarantees.real_directories:
            self.filesystem.create_dir(path)

    def write(self, path: str, content: bytes) -> None:
        with self.filesystem.new_writable_file(path) as file:
            file.append(content)

    def write_if_legal(self, path: str, content: bytes) -> bool:
        """Write, unless this is Windows and the name is one that its disks refuse."""
        try:
            self.write(path, content)
        except InvalidArgumentError:
            if os.name == "nt" and not {"*", "?"}.isdisjoint(path):
                return False
            raise
        return True

    def read(self, path: str) -> bytes | None:
        """Return the head of a file, or None if it is missing."""
        try:
            with self.filesystem.new_random_access_file(path) as file:
                return read_head(file)
        except NotFoundError:
            return None

    def tree(self, top: str) -> dict[str, bytes | None]:
        """Return every file under a directory, by relative name."""
        try:
            entries = list(self.filesystem.scan(top, recursive=True))
        except NotFoundError:
            return {}
        return {
            name: self.read(paths.join(top, name))
            for name, statistics in entries
            if not statistics.is_directory
        }

    def _survey(self) -> Sample:
        """Learn a few of the files that are there. Depth first, so that a wide tree yields some."""
        sample = Sample(self.root.path)
        pending = [sample.top]
        for _ in range(_SURVEYED_ENTRIES):
            if pending:
                path = pending.pop()
                try:
                    pending += self._learn(path, sample)
                except NotFoundError:  # A dangling link; otherwise the listing checks will tell.
                    if path == sample.top:
                        raise
                    sample.is_complete = False
        sample.is_complete &= not pending
        return sample

    def _learn(self, path: str, sample: Sample) -> list[str]:
        """Add a path to the sample, and give its children."""
        statistics = self.filesystem.stat(path)
        if not statistics.is_directory:
            sample.files.append(SampleFile(path, statistics.length, self.read(path) or b""))
        elif statistics.is_symlink and path != sample.top:
            sample.is_complete = False
        else:
            with suppress(UnimplementedError):
                names = sample.listings[path] = sorted(self.filesystem.get_children(path))
                return [paths.join(path, name) for name in reversed(names)]
        return []


def read_head(file: RandomAccessFile) -> bytes:
    """Read up to ``HEAD_BYTES``, forgiving short reads, so that they fail only their own check."""
    buffer = memoryview(bytearray(HEAD_BYTES))
    filled = 0
    while filled < HEAD_BYTES and (count := file.read_into(filled, buffer[filled:])):
        filled += count
    return bytes(buffer[:filled])
