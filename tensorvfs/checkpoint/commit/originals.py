"""The source of a checkpoint's copy: one version of its files, verified as they pass."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial

from tensorvfs.base.crc32c import CRCS
from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint.commit.slots import Slot
from tensorvfs.checkpoint.engine.handle import open_source
from tensorvfs.checkpoint.engine.source import Source
from tensorvfs.checkpoint.engine.validating import sound_chunks
from tensorvfs.checkpoint.formats import foreign, registry
from tensorvfs.checkpoint.formats.probe import files_of, look, probe_at
from tensorvfs.checkpoint.model.chunks import Checksum, Chunk, has_checksum
from tensorvfs.checkpoint.model.faults import CHECKSUM_FAILS, Altered
from tensorvfs.errors import AbortedError, DataLossError, NotFoundError, UnimplementedError
from tensorvfs.files.copying import CopyOptions, Inspect, Pieces, is_on_server
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileStatistics
from tensorvfs.filesystem_api.versions import is_same_version


class SourceChanged(AbortedError):
    """The source was saved again or deleted while it was copied."""


def open_at(location: Location) -> Source:
    """Open the checkpoint that has this very name, and not one that a folder of it holds."""
    probe = probe_at(location, is_likely=True)
    try:
        if found := registry.detect(probe):
            return open_source(found)
        if not probe.is_file:
            raise NotFoundError("no such checkpoint", uri=location.uri)
        with probe.naming_faults():
            raise foreign.refusal(probe)
    except BaseException:
        files_of(probe).close()
        raise


def opens(location: Location) -> bool:
    """Tell whether a checkpoint has this name, and all of its files have the right lengths."""
    try:
        source = open_at(location)
        with closing(source.files):
            sound_chunks(source)
    except UnimplementedError:  # Such as Keras's without h5py.
        return True
    except (DataLossError, NotFoundError):
        return False
    return True


class Original:
    """Files of one folder, each at one version. Given the opened checkpoint, it verifies them."""

    def __init__(
        self, folder: Location, versions: Mapping[str, FileStatistics], source: Source | None
    ) -> None:
        self.folder, self.versions, self._source = folder, dict(versions), source
        self._is_same = source.files.is_same if source else is_same_version
        self._unverified: dict[str, list[Chunk]] = defaultdict(list)
        for chunk in filter(has_checksum, sound_chunks(source) if source else ()):
            self._unverified[chunk.file].append(chunk)

    def fill(self, slot: Slot, name: str, options: CopyOptions) -> None:
        """Copy a file into a slot. If its bytes pass through us, damage keeps it from appearing."""
        options = replace(
            options, inspect=self.inspector(name), confirm=lambda version: self.confirm([name])
        )
        try:
            copied = slot.copy(self.folder.child(name), self.versions[name], options)
        except AbortedError:
            self.confirm([name])  # It may be the source that has gone.
            raise
        if not self._is_same(copied, self.versions[name]):
            raise self._changed()
        if is_on_server(self.folder, slot.location):  # That copied whatever was there by then.
            self.confirm([name])

    def inspector(self, name: str) -> Inspect | None:
        """Return what verifies a file in passing, if it has checksums."""
        return partial(self._inspect, name) if name in self._unverified else None

    def verify(self, is_wanted: Callable[[str], bool] = lambda name: True) -> None:
        """Read and check those of the files that are wanted, and have not been verified."""
        for name in filter(is_wanted, list(self._unverified)):
            self._read(self._unverified.pop(name))

    def confirm(self, names: Iterable[str] | None = None) -> None:
        """Raise ``SourceChanged`` unless the files, by default all, are still the same."""

        def confirm(name: str) -> None:
            now = look(self.folder.child(name))
            if not (now and self._is_same(now, self.versions[name])):
                raise self._changed()

        threads = self.folder.filesystem.read_hints.parallelism
        map_all(confirm, self.versions if names is None else names, threads)

    def _inspect(self, name: str, pieces: Pieces) -> Pieces:
        """Check the CRCs of plain runs of bytes in passing, and read the few others apart."""
        assert self._source
        chunks, runs, others = self._unverified[name], {}, []
        for chunk in chunks:
            whole = () if chunk.crc is None else [Checksum(chunk.offset, chunk.size, chunk.crc)]
            runs.update(dict.fromkeys(whole or chunk.checksums, chunk))
            if chunk.codec and chunk.codec.verifies:
                others.append(chunk)
        crc_of = CRCS[self._source.index.crc or "crc32c"].of
        waiting, start = sorted(runs, reverse=True), 0
        crcs: dict[Checksum, int] = {}
        for piece in pieces:
            view, stop = memoryview(piece), start + len(piece)
            while waiting and waiting[-1].offset < stop:
                crcs[waiting.pop()] = 0
            for run, crc in list(crcs.items()):
                end = run.offset + run.size
                crcs[run] = crc_of(view[max(run.offset - start, 0) : end - start], crc)
                if end <= stop and crcs.pop(run) != run.crc:
                    self.confirm([name])
                    raise self._source.mismatch(runs[run], Altered(CHECKSUM_FAILS))
            del view
            yield piece
            start = stop
        self._read(others)
        del self._unverified[name]

    def _read(self, chunks: list[Chunk]) -> None:
        if chunks and self._source:
            from tensorvfs.checkpoint.engine.chunk_reader import read_chunks

            read_chunks(self._source, chunks, {}, discard=True)

    def _changed(self) -> SourceChanged:
        message = "its checkpoint was saved again or deleted while it was copied"
        return SourceChanged(message, operation="copy", uri=self.folder.uri)
