"""The least that a plugin can be: read-only, with only an atomic put, or only an atomic rename."""

import os
from contextlib import contextmanager

import tensorvfs as tv
from tensorvfs.filesystem_api import (
    FileStatistics,
    Filesystem,
    Guarantees,
    RandomAccessFile,
    WritableFile,
)


@contextmanager
def registered(scheme, factory):
    """Serve a scheme for the length of a block."""
    tv.register_filesystem(scheme, factory)
    try:
        yield f"{scheme}://"
    finally:
        tv.unregister_filesystem(scheme)


class BytesFile(RandomAccessFile):
    def __init__(self, content):
        self.content = content

    def read_into(self, offset, buffer):
        piece = self.content[offset : offset + len(buffer)]
        buffer[: len(piece)] = piece
        return len(piece)


class ReadOnlyFilesystem(Filesystem):
    """Three methods over a dict. A directory is any start of a key."""

    def __init__(self, options=None, files=()):
        self.files = dict(files)

    def stat(self, path):
        content = self.files.get(path)
        if content is None and path and not self._below(path):
            raise FileNotFoundError(path)
        return FileStatistics(
            length=len(content or b""), mtime_nsec=0, is_directory=content is None
        )

    def get_children(self, path):
        if not self.stat(path).is_directory:
            raise NotADirectoryError(path)
        return sorted({rest.split("/")[0] for rest in self._below(path)})

    def new_random_access_file(self, path):
        self.get_file_size(path)
        return BytesFile(self.files[path])

    def _below(self, path):
        prefix = f"{path}/" if path else ""
        return [key.removeprefix(prefix) for key in list(self.files) if key.startswith(prefix)]


class PutFile(WritableFile):
    def __init__(self, files, path):
        self.files, self.path, self.content = files, path, bytearray()

    def append(self, data):
        self.content += data

    def close(self):
        self.files[self.path] = bytes(self.content)

    sync = close


class PutFilesystem(ReadOnlyFilesystem):
    """A key-value store: no directories, no rename, no versions."""

    guarantees = Guarantees(atomic_put=True)

    def new_writable_file(self, path):
        if self._below(path):
            raise IsADirectoryError(path)
        return PutFile(self.files, path)

    def delete_file(self, path):
        self.get_file_size(path)
        del self.files[path]


class DiskFile(WritableFile):
    def __init__(self, path, mode="wb"):
        self.file = open(path, mode, buffering=0)  # noqa: SIM115

    def append(self, data):
        self.file.write(data)

    def close(self):
        self.file.close()

    abort = close


class RenameFilesystem(Filesystem):
    """``scheme:///a/local/path``, written in place, with built-in errors."""

    guarantees = Guarantees(atomic_rename=True, real_directories=True)

    def stat(self, path):
        found = os.stat(path)
        return FileStatistics(
            length=found.st_size, mtime_nsec=found.st_mtime_ns, is_directory=os.path.isdir(path)
        )

    def get_children(self, path):
        return os.listdir(path)

    def new_random_access_file(self, path):
        with open(path, "rb") as file:
            return BytesFile(file.read())

    def new_writable_file(self, path):
        return DiskFile(path)

    def rename_file(self, source, target):
        self.get_file_size(source)
        if os.path.isdir(target):
            raise IsADirectoryError(target)
        os.replace(source, target)

    def delete_file(self, path):
        self.get_file_size(path)
        os.unlink(path)

    def create_dir(self, path):
        os.mkdir(path)

    def delete_dir(self, path):
        os.rmdir(path)


class InPlaceFilesystem(RenameFilesystem):
    """It declares no atomic write of either kind."""

    guarantees = Guarantees(real_directories=True)
