"""How the files of a checkpoint hang together. A format supplies this, and commits ask it."""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tensorvfs.checkpoint.model.faults import Malformed

STAMP_SIZE = 16
NO_STAMP = bytes(STAMP_SIZE)
MAX_MANIFEST_BYTES = 100_000_000
_FRESH_ATTEMPTS = 10


class Owner(NamedTuple):
    """What the name of a data file tells: its checkpoint, and which save of it wrote the file."""

    checkpoint: str
    save: int


class Layout(ABC):
    """A checkpoint of several files: data files, and one manifest that lists them.

    All names are those of files in one folder. With ``is_manifest`` and ``files``, copies publish
    the manifest last. With ``fresh_names`` and ``renamed`` too, a replacement is atomic.
    """

    has_single_file: bool = False
    """Whether a checkpoint can also be one file with its own name, which readers then prefer."""
    shares_files: bool = True
    """Whether two manifests may list the same file."""
    needs_companions: bool = False
    """Whether its companions hold state. A copy that replaces them cannot be atomic, and deletes
    the old manifest first."""
    ignores_trailing_bytes: bool = False
    """Whether readers ignore what follows the data in a data file, so that a nonce can go there."""
    pointer: str | None = None
    """The name of a file that tells which of a folder's checkpoints is the latest."""

    @abstractmethod
    def is_manifest(self, name: str) -> bool:
        """Tell whether a file of this name may be a manifest."""

    @abstractmethod
    def files(self, checkpoint: str, manifest: bytes) -> Sequence[str]:
        """Return the names of the data files that a manifest lists, or raise ``Malformed``."""

    def read(self, read: Callable[[int, int], bytes], length: int) -> bytes:
        """Read a manifest, given ``read(offset, size)``. Raise ``Malformed`` if it is too large."""
        if length > MAX_MANIFEST_BYTES:
            raise Malformed("it passes the limit of 100 MB for a manifest")
        return read(0, length)

    # A checkpoint's name is what people call it, such as a prefix. By default it is the manifest's.

    def checkpoint_name(self, manifest: str) -> str:
        """Return the name of the checkpoint that a manifest's name stands for."""
        return manifest

    def manifest_names(self, checkpoint: str) -> Sequence[str]:
        """Return the names that a checkpoint's manifest may have. A new one gets the first."""
        return [checkpoint]

    def common_start(self, checkpoint: str) -> str:
        """Return what the names of a checkpoint's files usually start with, to list only those."""
        return ""

    def companions(self, checkpoint: str) -> Sequence[str]:
        """Return the names of optional files that are copied and deleted with a checkpoint."""
        return ()

    # Replacing

    def names(self, checkpoint: str, count: int) -> Sequence[str] | None:
        """Return the customary names of so many data files. A format that is written needs it."""
        return None

    def fresh_names(
        self, checkpoint: str, files: Sequence[str], seed: bytes
    ) -> Iterable[Sequence[str]]:
        """Yield lists of other names for these data files. Files past their number stay empty.

        Take any randomness from the seed, by which an interrupted copy finds its files again.
        """
        return ()

    def renamed(self, manifest: bytes, old: Sequence[str], new: Sequence[str]) -> bytes:
        """Return a manifest that finds the same data under the new names."""
        raise NotImplementedError

    def manifest_for(self, single: str, size: int, tensors: Collection[str]) -> bytes:
        """Return a manifest that lists just this single file. ``has_single_file`` needs it."""
        raise NotImplementedError

    # Collecting what killed writers left

    def owner(self, name: str) -> Owner | None:
        """Tell whose data file this is, if the name alone proves it. Only such files are swept."""
        return None

    def stamp(self, manifest: bytes) -> bytes:
        """Return the 16 bytes that ``stamped`` put in a manifest, or zeros."""
        return NO_STAMP

    def stamped(self, manifest: bytes, stamp: bytes) -> bytes:
        """Return the manifest with 16 bytes in a place that no reader looks at."""
        return manifest

    def listed_by_renamed(
        self, names: Collection[str], read: Callable[[str], bytes]
    ) -> Container[str]:
        """Return the data files that a renamed manifest among these files of a folder may need."""
        return ()

    def latest(self, pointer: bytes) -> str:
        """Return the name of the checkpoint that a pointer names, or raise ``Malformed``."""
        raise NotImplementedError

    def kept(self, pointer: bytes) -> Sequence[str]:
        """Return the names of all the checkpoints that a pointer lists, oldest first."""
        return [self.latest(pointer)]

    def later(self, pointer: bytes, other: bytes) -> Mapping[str, str]:
        """Return those of a pointer's checkpoints that come after another's, each with why."""
        return {}


def fresh_tags(seed: bytes) -> Iterator[str]:
    """Yield tags of eight hexadecimal digits. Each has a letter, so that no date passes for one."""
    tags = (f"{zlib.crc32(seed, attempt):08x}" for attempt in range(_FRESH_ATTEMPTS))
    return (tag for tag in tags if not tag.isdigit())


def can_rename(layout: Layout) -> bool:
    """Tell whether a checkpoint's data files can be given other names."""
    return type(layout).renamed is not Layout.renamed


class SelfContained(Layout):
    """A checkpoint with no manifest. Its last file takes that place, and is never read as one."""

    shares_files = False

    def is_manifest(self, name: str) -> bool:
        return False

    def files(self, checkpoint: str, manifest: bytes) -> Sequence[str]:
        return ()

    def common_start(self, checkpoint: str) -> str:
        return checkpoint
