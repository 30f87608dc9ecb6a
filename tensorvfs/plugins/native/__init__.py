"""Hosts the shared libraries that export ``TF_InitPlugin``, which were written for TensorFlow."""

from __future__ import annotations

import sys
from functools import cache

from tensorvfs.base.exits import after_exit_handlers
from tensorvfs.filesystem_api import Filesystem, Option, Options
from tensorvfs.filesystem_api.errors import UnimplementedError
from tensorvfs.plugins.native import linking
from tensorvfs.plugins.native.filesystem import NativeFilesystem
from tensorvfs.plugins.native.handles import Handle
from tensorvfs.plugins.native.options import HOST_OPTIONS, read_options
from tensorvfs.plugins.native.tables import Tables, read_tables


@cache
def load(path: str, content: bytes | None) -> dict[str, NativeScheme]:
    """Return a library's schemes. ``content`` serves if the file is not, or no longer, that."""
    if sys.platform != "linux" or sys.maxsize < 1 << 32:
        raise UnimplementedError("native plugins are hosted on 64-bit Linux only")
    library = linking.link(path, content)
    return {tables.scheme: NativeScheme(tables) for tables in read_tables(library)}


class NativeScheme:
    """Each configuration gets a ``TF_Filesystem`` of its own."""

    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        self.declared_options: list[Option] = list(HOST_OPTIONS)
        self._spares: list[Handle] = []
        if "get_filesystem_configuration" in tables.filesystem:
            # Only a started filesystem lists its options. The first one in use takes it over.
            self._spares.append(handle := self.start())
            after_exit_handlers(handle.release)
            self.declared_options[:0] = read_options(handle, tables.allocator)

    def __call__(self, options: Options) -> Filesystem:
        return NativeFilesystem(self.tables, self.start, options)

    def start(self) -> Handle:
        """Return a ``TF_Filesystem`` that ``init`` has run on, and nothing has changed."""
        if self._spares and (spare := self._spares.pop()).origin.is_here():
            return spare
        handle = Handle(self.tables.filesystem)
        handle.call("init")
        return handle
