"""What a format provides in order to be written. The commit does all the rest."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Protocol, TypeVar

from tensorvfs.checkpoint.model.arrays import Array
from tensorvfs.checkpoint.model.boxes import Box
from tensorvfs.checkpoint.model.chunks import Spec
from tensorvfs.checkpoint.model.dtypes import DType
from tensorvfs.errors import InvalidArgumentError
from tensorvfs.filesystem_api import WritableFile

MAX_FILES = 99_999


class _HasSize(Protocol):
    @property
    def size(self) -> int: ...


_Item = TypeVar("_Item", bound=_HasSize)


class Piece(NamedTuple):
    """A tensor, or a rectangular part of one, that is to be written."""

    name: str
    spec: Spec
    """That of the whole tensor."""
    box: Box
    size: int
    """The bytes of its values; for strings, close to that."""
    arrays: Callable[[], Iterator[Array]]
    """Reads its values, as flat arrays in C order. Strings come as one array of objects."""

    @property
    def is_whole(self) -> bool:
        """Whether the piece covers its whole tensor."""
        return self.box.shape == self.spec.shape


class Writer(ABC):
    """Encodes a format's files. It is sent to workers, so it has to be picklable."""

    keeps_metadata: bool = False
    """Whether the format has a place for free text."""
    task_size: int | None = None
    """The size at which a tool starts another file, unless the user gives one."""

    @abstractmethod
    def refusal(self, piece: Piece, names: Mapping[str, Spec]) -> str | None:
        """Return why the format cannot store this piece, or None if it can.

        ``names`` has the spec of every tensor that is being saved, by name.
        """

    @abstractmethod
    def write(
        self, file: WritableFile, pieces: Sequence[Piece], metadata: Mapping[str, str]
    ) -> Any:
        """Append the pieces to a new file, which the caller closes.

        What you return is passed on to ``manifest``. The pieces are fastest to read in their order.
        """

    def manifest(self, files: Mapping[str, Any]) -> bytes:
        """Encode the manifest, from each data file's name and what ``write`` returned for it.

        Only a format with a layout needs this.
        """
        raise NotImplementedError

    def stored_type(self, dtype: DType) -> str:
        """Return the name of the type that such a tensor has when it is read back."""
        return dtype.name.removeprefix("q") if dtype.is_quantized else dtype.name

    def can_cut(self, spec: Spec) -> bool:
        """Tell whether such a tensor may be cut into pieces that go to several files."""
        return False

    def share_out(
        self, pieces: Iterable[Piece], limit: int | None, count: int
    ) -> list[list[Piece]]:
        """Divide the pieces among files, and return a list of pieces for each file.

        There are at least ``count`` files, each of at most ``limit`` bytes. A piece that is larger
        than the limit gets a file to itself. A file is empty only if it is the only one.
        """
        return spread(pack(pieces, limit), count)


class Packer:
    """Fills files in turn, each up to a limit."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._number = self._filled = 0

    def place(self, piece: _HasSize) -> int:
        """Return the number of the file that the next piece goes to."""
        if self._limit and self._filled and piece.size > max(0, self._limit - self._filled):
            self._number, self._filled = self._number + 1, 0
        if self._number >= MAX_FILES:
            raise InvalidArgumentError(
                f"shards of {self._limit} bytes would be more than {MAX_FILES:,}, the limit"
            )
        self._filled += piece.size
        return self._number


def pack(pieces: Iterable[_Item], limit: int | None) -> list[list[_Item]]:
    """Return the pieces of each file, in their order. There is at least one file."""
    packer = Packer(limit)
    files: list[list[_Item]] = [[]]
    for piece in pieces:
        if packer.place(piece) == len(files):
            files.append([])
        files[-1].append(piece)
    return files


def spread(files: Iterable[list[_Item]], count: int) -> list[list[_Item]]:
    """Halve the fullest file until there are so many, or none has two pieces."""
    files = list(files)
    sizes = [sum(piece.size for piece in each) for each in files]
    while len(files) < count and (divisible := [n for n, each in enumerate(files) if each[1:]]):
        place = max(divisible, key=sizes.__getitem__)
        fullest, filled = files[place], list(accumulate(piece.size for piece in files[place]))
        cut = min(range(1, len(fullest)), key=lambda n: abs(2 * filled[n - 1] - filled[-1]))
        files[place : place + 1] = fullest[:cut], fullest[cut:]
        sizes[place : place + 1] = filled[cut - 1], filled[-1] - filled[cut - 1]
    return files
