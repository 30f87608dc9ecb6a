"""What a format provides. The engine does all the rest."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from tensorvfs.checkpoint.formats.layout import Layout
from tensorvfs.checkpoint.formats.probe import Probe
from tensorvfs.checkpoint.formats.writer import Writer
from tensorvfs.checkpoint.model.chunks import Chunk, Spec
from tensorvfs.checkpoint.model.chunks import ReadRanges as ReadRanges
from tensorvfs.checkpoint.model.dtypes import VARIANT
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.checkpoint.model.names import OBJECT_GRAPH_KEY

_MOST_GAPS = 1_000_000


class Match(NamedTuple):
    """A checkpoint that a format has recognised."""

    probe: Probe
    """Stands for the checkpoint's name, which need not be a file's. Its files lie beside it."""


class Leaf(NamedTuple):
    """An array's place in ``Index.tree``."""

    tensor: Any
    """A name in ``specs``, or a numpy array for one that is not listed."""
    kind: Literal["numpy", "number", "torch", "jax", "jax.key"] = "numpy"
    """What it comes back as, unless a template says otherwise. A ``number`` is Python's own."""
    impl: str | None = None
    """The generator of a ``jax.key``; None for JAX's default."""


class Index(ABC):
    """What a checkpoint holds, and where. It keeps no file open, and threads share it."""

    specs: Mapping[str, Spec]
    """Each tensor's type and shape, in the order to list them."""
    unlisted: Collection[str] = ()
    """Those of ``specs`` that are no part of the model. Only the tools that examine see them."""
    files: Sequence[str]
    """The checkpoint's files, as paths inside its folder. One that lists the others is last."""
    metadata: Mapping[str, str] = {}
    """The free text of a format that has a place for it."""
    lists_metadata: bool = False
    """Whether that describes the model, so that a listing shows it."""
    version: int = 1
    """That of the format."""
    crc: Literal["crc32c", "crc32"] | None = None
    """The kind of the chunks' CRCs, if they have any."""
    has_stale_checksums: bool = False
    """Whether a file carries checksums of values that it no longer holds, which are ignored."""
    shares_bytes: bool = False
    """Whether chunks may overlap, as views of one storage do. Otherwise that counts as damage."""
    defers_checks: bool = False
    """Whether a large checksum around several tensors may wait until half of it has been read."""
    has_linked_files: bool = False
    """Whether later saves link to its files, which on a disk gives those other versions."""
    listing: bytes | None = None
    """The content of the last file, if that only lists the others. It then stands for them: the
    checkpoint is the same while it is."""

    def listed(self) -> Mapping[str, Spec]:
        """Return ``specs`` without those that are ``unlisted``."""
        if not self.unlisted:
            return self.specs
        return {name: spec for name, spec in self.specs.items() if name not in self.unlisted}

    @abstractmethod
    def chunks(self, name: str) -> Sequence[Chunk]:
        """Return the chunks that together hold a tensor, without reading anything.

        You may raise ``Malformed``, or ``UnimplementedError`` for a form that cannot be read. That
        fails only this tensor, which stays listed.
        """

    def locate(self, chunks: Sequence[Chunk], read: ReadRanges) -> Sequence[Chunk]:
        """Make chunks exact just before they are read, where that takes reading some headers."""
        return chunks

    def significant(self, listing: bytes) -> bytes:
        """Return a manifest without the bytes that may change while the checkpoint does not."""
        return listing

    def stored_size(self, name: str) -> int | None:
        """Return the size of a tensor whose type has no fixed size, or None if it is not known."""
        return sum(max(chunk.size, 0) for chunk in self.chunks(name))

    def quantization(self, name: str) -> str | None:
        """Return the name of the scheme in which a tensor's values are stored, if there is one."""
        return None

    def optimizer_state(self) -> Collection[str] | None:
        """Return the names of the optimizer's tensors, or None to use TensorFlow's conventions."""
        return None

    def tree(self, read: ReadRanges) -> Any:
        """Return the nested state that ``load_state`` gives. By default it is a flat dict.

        It is made of dicts, lists, tuples, plain values, and a ``Leaf`` for each array.
        """
        names = (name for name, spec in self.listed().items() if spec.dtype is not VARIANT)
        return {name: Leaf(name) for name in names if name != OBJECT_GRAPH_KEY}


class Format(ABC):
    """A kind of checkpoint.

    Give an instance to ``tensorvfs.register_format``, or name the class in the entry point group
    ``tensorvfs.formats``.
    """

    name: str
    """What ``Checkpoint.format`` gives."""
    suffixes: tuple[str, ...] = ()
    """Endings, in lower case, of the names for which this format is asked first.
    A save to such a name is written in this format."""
    layout: Layout | None = None
    """How its files hang together, if a checkpoint can have several."""
    is_folder: bool = False
    """Whether a checkpoint has a folder to itself, so that a copy's name is a folder's."""
    commit_marks: tuple[str, ...] = ()
    """Shell patterns for the files without which a checkpoint that has no manifest does not open.
    They vouch for its files or, if the format has no suffixes, for all below their folder.
    Copies write them last, in this order."""
    data_names: tuple[str, ...] = ()
    """Shell patterns for the usual names of the files that such a mark vouches for, where the
    suffixes do not cover them. ``cp`` searches even a large folder for their mark."""

    @abstractmethod
    def detect(self, probe: Probe) -> Match | None:
        """Tell by content whether a path bears this format's marks, sound or not."""

    @abstractmethod
    def open(self, match: Match) -> Index:
        """Read the index through the match's probe. Raise ``Malformed`` if it is damaged."""

    def writer(self) -> Writer | None:
        """Return what writes the format, or None if it can only be read."""
        return None


class _Branch(dict[str | int, Any]):
    """A dict or list on the way to a leaf, which may itself be a dict."""


def nested(leaves: Iterable[tuple[Sequence[str | int], Any]]) -> Any:
    """Return a tree for ``Index.tree``, given each leaf with its path. Positions make lists."""
    root, gaps = _Branch(), 0
    for path, leaf in leaves:
        branch, path = root, ("", *path)
        for key in path[:-1]:
            if not isinstance(branch := branch.setdefault(key, _Branch()), _Branch):
                break
        if not isinstance(branch, _Branch) or path[-1] in branch:
            raise Malformed(f"two of its values have the place {list(path[1:])}")
        branch[path[-1]] = leaf

    def finished(node: Any) -> Any:
        nonlocal gaps
        if not isinstance(node, _Branch):
            return node
        if not node or any(isinstance(key, str) for key in node):
            return {key: finished(child) for key, child in node.items()}
        length = int(max(node)) + 1  # An empty dict was not saved, and leaves a gap in its list.
        if (gaps := gaps + length - len(node)) > _MOST_GAPS:
            raise Malformed("its lists have places that nothing was saved in")
        return [finished(node.get(place, _Branch())) for place in range(length)]

    return finished(root).get("", {})
