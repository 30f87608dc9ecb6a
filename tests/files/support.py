"""Trees as dicts, and a filesystem whose reads and writes a test can watch or break."""

import threading
from contextlib import contextmanager, nullcontext

import tensorvfs as tv
from tensorvfs.filesystem_api import FilesystemWrapper, RandomAccessFile, WritableFile
from tests.support.minimal_plugins import registered
from tests.support.stores import read


def make(root, files):
    """Store ``{name: bytes}``. A name that ends in a slash is an empty folder."""
    filesystem, top = tv.resolve(root)
    for name, content in files.items():
        if name.endswith("/") or filesystem.guarantees.real_directories:
            filesystem.recursively_create_dir(f"{top}/{name}".rpartition("/")[0])
        if not name.endswith("/"):
            with filesystem.new_writable_file(f"{top}/{name}") as file:
                file.append(content)


def contents(root):
    """The opposite of ``make``. It fails on anything left half written."""
    filesystem, top = tv.resolve(root)
    listing = dict(filesystem.scan(top, recursive=True))
    assert not filesystem.list_unfinished_writes(top)
    parents = {name.rpartition("/")[0] for name in listing}
    return {
        name + "/" * found.is_directory: None if found.is_directory else read(f"{root}/{name}")
        for name, found in listing.items()
        if name not in parents
    }


class RecordingFile(RandomAccessFile):
    """Bytes in memory that note each read, and the most reads there were at once."""

    def __init__(self, content, on_read=lambda offset: None):
        self.content, self.on_read = content, on_read
        self.reads = []
        self.active = self.most_active = 0
        self.is_closed = False
        self._lock = threading.Lock()

    def stat(self):
        return tv.filesystem_api.FileStatistics(
            length=len(self.content), mtime_nsec=0, is_directory=False
        )

    def read_into(self, offset, buffer):
        with self._lock:
            self.reads.append((offset, len(buffer)))
            self.active += 1
            self.most_active = max(self.most_active, self.active)
        try:
            self.on_read(offset)
            piece = self.content[offset : offset + len(buffer)]
            buffer[: len(piece)] = piece
            return len(piece)
        finally:
            with self._lock:
                self.active -= 1

    def close(self):
        assert not self.active, "closed under a read"
        self.is_closed = True


@contextmanager
def hooked(hook, inner="memory://", scheme="hooked"):
    """Serve a view of a filesystem that calls ``hook(operation, path)`` before each step."""

    class Writer(WritableFile):
        def __init__(self, path, file):
            self.path, self.file = path, file

        def append(self, data):
            hook("append", self.path)
            self.file.append(data)

        def sync(self):
            hook("sync", self.path)
            self.file.sync()

        def close(self):
            hook("close", self.path)
            self.file.close()

        def abort(self):
            self.file.abort()

    class Hooked(FilesystemWrapper):
        is_transparent = True

        def around(self, operation, *paths):
            for path in paths:
                hook(operation, path)
            return nullcontext()

        def wrap_writer(self, path, file):
            return Writer(path, file)

    with registered(scheme, lambda options: Hooked(tv.resolve(inner)[0])):
        yield lambda uri: f"{scheme}://{tv.resolve(uri)[1]}"
