"""The filesystem table for the local disk."""

from __future__ import annotations

import errno
import io
import mmap
import os
import stat
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

from tensorvfs.filesystem_api import (
    CopyDetails,
    FileStatistics,
    Filesystem,
    Guarantees,
    RandomAccessFile,
    ReadHints,
    ReadOnlyMemoryRegion,
    WritableFile,
    paths,
    permissions,
    progress,
    refuse_paths_through_files,
    trees,
)
from tensorvfs.filesystem_api.errors import (
    InvalidArgumentError,
    IsADirectory,
    NotFoundError,
    OpError,
    translate,
)
from tensorvfs.filesystem_api.versions import is_same_content, is_same_version
from tensorvfs.plugins.local import system
from tensorvfs.plugins.local.files import (
    LocalAtomicWriter,
    LocalReader,
    LocalWriter,
    PipeReader,
    narrow_to,
    open_for_reading,
)

if sys.platform == "win32":
    from tensorvfs.plugins.local import windows_names

_COPY_BUFFER_BYTES = 1 << 20
_MOST_LINKED_FILES = 100_000
_earlier_versions: dict[str | None, set[str | None]] = {}
"""By a linked file's version, those that it had before we deleted its other names."""


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class LocalFilesystem(Filesystem):
    """Plain paths and ``file://`` URIs. A relative path follows the working directory."""

    guarantees = Guarantees(
        atomic_rename=True, real_directories=True, conditional_writes=True, pinned_reads=True
    )
    # A piece of this size is still in the core's cache when it is checksummed.
    read_hints = ReadHints(
        piece_size=512 << 10, max_gap=16 << 10, parallelism=max(2, min(_usable_cores(), 16))
    )

    def translate_name(self, uri: str) -> str:
        scheme, path = paths.split_uri(uri)
        if scheme:
            host, slash, rest = path.partition("/")
            if host not in ("", "localhost"):
                raise InvalidArgumentError(
                    f"{host!r} would be a host name; write {scheme}:///an/absolute/path"
                )
            path = rest if os.path.splitdrive(rest)[0] else slash + rest
        if not path:
            raise NotFoundError("the path is empty")
        return _clean(path).replace(os.sep, "/")

    def format_uri(self, scheme: str, path: str) -> str:
        if not scheme:
            return path or os.curdir
        return f"{scheme}:///{_absolute(path).replace(os.sep, '/').lstrip('/')}"

    def canonical_path(self, path: str) -> str:
        return os.path.realpath(path).replace(os.sep, "/")

    def is_root(self, path: str) -> bool:
        real = os.path.realpath(path)
        return os.path.dirname(real) == real

    def stat(self, path: str) -> FileStatistics:
        return system.describe(path or os.curdir)

    def get_children(self, path: str) -> list[str]:
        return system.list_directory(path or os.curdir)

    def scan(
        self, path: str, *, prefix: str = "", recursive: bool = False
    ) -> Iterator[tuple[str, FileStatistics]]:
        if recursive:
            yield from super().scan(path, prefix=prefix, recursive=True)
            return
        for name in self.get_children(path):
            if name.startswith(prefix):
                try:
                    statistics = _describe_entry(paths.join(path, name))
                except FileNotFoundError:
                    continue  # Deleted since the listing.
                yield name, statistics

    def new_random_access_file(self, path: str) -> RandomAccessFile:
        _refuse_directory(path)
        return LocalReader(path)

    def open_listed_file(self, path: str, statistics: FileStatistics) -> RandomAccessFile:
        """Whoever has seen that it is a pipe, and still opens it, means to read it in order."""
        is_pipe = statistics.is_special and not stat.S_ISBLK(os.stat(path).st_mode)
        return PipeReader(path) if is_pipe else self.new_random_access_file(path)

    def new_read_only_memory_region_from_file(self, path: str) -> ReadOnlyMemoryRegion:
        if not self.get_file_size(path):
            raise InvalidArgumentError("an empty file has no memory region")
        with open_for_reading(path) as file:
            return ReadOnlyMemoryRegion(
                memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            )

    def new_writable_file(self, path: str) -> WritableFile:
        _refuse_directory(path)
        return LocalWriter(system.open_file(path, "w"))

    def new_appendable_file(self, path: str) -> WritableFile:
        _refuse_directory(path)
        return LocalWriter(system.open_file(path, "a"))

    def new_atomic_file(
        self, path: str, *, if_absent: bool = False, if_version: str | None = None
    ) -> WritableFile:
        if not if_absent and if_version is None and _is_special(path):
            return LocalWriter(system.open_file(path, "w"))
        return LocalAtomicWriter(path, if_absent, if_version)

    def start_copy(self, path: str, details: CopyDetails) -> WritableFile:
        if _is_special(path):
            return super().start_copy(path, details)
        if details.on_token is None:
            writer = LocalAtomicWriter(path, details.if_absent, None)
        else:
            from tensorvfs.plugins.local.resumable import ResumableWriter

            writer = ResumableWriter(path, details.if_absent, details.token, details.on_token)
        writer.mtime_nsec, writer.will_sync = details.original_mtime_nsec, details.will_sync
        return writer

    def discard_copy(self, path: str, token: str) -> None:
        from tensorvfs.plugins.local.resumable import staging_of

        with suppress(FileNotFoundError):
            system.delete(staging_of(path, token))

    def copy_file(self, source: str, target: str) -> None:
        _refuse_directory(source)
        with open_for_reading(source) as reader:
            found = os.fstat(reader.fileno())
            with suppress(FileNotFoundError):
                if os.path.samestat(found, os.stat(target)):
                    return
            size = min(max(found.st_size, io.DEFAULT_BUFFER_SIZE), _COPY_BUFFER_BYTES)
            buffer = memoryview(bytearray(size))
            with (
                LocalWriter(system.open_file(target, "w"))
                if _is_special(target)
                else LocalAtomicWriter(target, False, None, mode=found.st_mode)
            ) as writer:
                while count := reader.readinto(buffer):
                    writer.append(buffer[:count])
                    progress.copied(count)
                writer.sync()

    def link_file(self, source: str, target: str) -> None:
        self.get_file_size(source)
        mode = os.stat(source).st_mode & 0o777  # A link would share it.
        if mode == permissions.limited(mode) and system.try_link(os.path.realpath(source), target):
            system.sync_directory(_folder_of(target))
        else:
            super().link_file(source, target)

    def set_mtime(self, path: str, mtime_nsec: int) -> None:
        os.utime(path, ns=(os.stat(path).st_atime_ns, mtime_nsec))

    def rename_file(self, source: str, target: str) -> None:
        if _is_real_directory(source):
            raise IsADirectory("the source is a directory")
        _refuse_directory(target)
        if os.path.islink(source) and os.path.realpath(source) == _entry_path(target):
            raise InvalidArgumentError("the source is a link to the target, which would be lost")
        if _are_hard_links(source, target):  # The system would leave both, and report success.
            system.delete(source)
            return
        if paths.is_staging(source):
            narrow_to(source, target)
        try:
            system.replace(source, target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            super().rename_file(source, target)
        if paths.is_staging(source):  # This publishes a file, as an atomic file's close does.
            system.sync_directory(_folder_of(target))

    def rename_file_if(self, source: str, target: str, *, version: str | None) -> None:
        folder = _folder_of(target)
        if version is None and _folder_of(source) == folder:
            self.get_file_size(source)
            system.rename_if_absent(source, target)
            system.sync_directory(folder)
        else:
            with system.directory_lock(folder):
                super().rename_file_if(source, target, version=version)

    def rename_dir(self, source: str, target: str) -> None:
        if not trees.check_directory_move(self, _entry_path(source), _entry_path(target)):
            return
        try:
            os.rename(source, target)
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.EEXIST):  # Windows keeps an empty target.
                raise
            super().rename_dir(source, target)

    def delete_file(self, path: str) -> None:
        if _is_real_directory(path):
            raise IsADirectory("it is a directory")
        system.delete(path)

    def delete_unchanged_files(self, listed: Mapping[str, FileStatistics]) -> dict[str, OpError]:
        failures = {}
        for path, statistics in listed.items():
            try:
                with system.directory_lock(_folder_of(path)):
                    now = _describe_entry(path)
                    if is_same_version(now, statistics) or _only_lost_names(now, statistics):
                        with _noting_lost_name(path, now):
                            self.delete_file(path)
            except FileNotFoundError:
                pass
            except OSError as error:
                failures[path] = translate(error)
        return failures

    def renew_version(self, path: str, version: str) -> None:
        with system.directory_lock(_folder_of(path)):
            super().renew_version(path, version)
            for pause in (0, 0.02):  # The clock of change times may tick slowly.
                time.sleep(pause)
                self.set_mtime(path, os.stat(path).st_mtime_ns)
                if self.stat(path).version != version:
                    return

    def create_dir(self, path: str) -> None:
        os.mkdir(path, permissions.limited(0o777))

    def recursively_create_dir(self, path: str) -> None:
        super().recursively_create_dir(path or os.curdir)

    def delete_dir(self, path: str) -> None:
        os.rmdir(path)

    def delete_recursively(self, path: str) -> None:
        if os.path.lexists(path) and system.is_link(os.lstat(path)):  # It may dangle.
            system.delete(path)
        else:
            super().delete_recursively(path)


if sys.platform == "win32":
    windows_names.check_names(LocalFilesystem)
    refuse_paths_through_files(LocalFilesystem)


def _clean(path: str) -> str:
    """Clean by name, but leave ``link/..`` to the system: it is not where the link lies."""
    if ".." in path:
        names = path.replace(os.sep, "/").split("/")
        for count, name in enumerate(names):
            if name == ".." and os.path.islink(before := os.path.normpath("/".join(names[:count]))):
                return _clean("/".join([os.path.realpath(before), *names[count:]]))
    cleaned = os.path.normpath(path)
    if os.path.splitdrive(cleaned)[0] and not os.path.splitdrive(path)[0]:  # As in "./a:/b".
        return os.curdir + os.sep + cleaned
    return cleaned[1:] if os.name == "posix" and cleaned.startswith("//") else cleaned


def _absolute(path: str) -> str:
    """As ``os.path.abspath``, which on Windows would respell names such as ``a.`` and ``NUL``."""
    return os.path.normpath(path if os.path.isabs(path) else os.path.join(os.getcwd(), path))


def _are_hard_links(one: str, other: str) -> bool:
    """Tell two entries of one file. Two spellings of one entry, as in another case, are not."""
    status = os.lstat(one)
    if status.st_nlink < 2 or not os.path.lexists(other):
        return False
    if not os.path.samestat(status, os.lstat(other)):
        return False
    if not os.path.samefile(_folder_of(one), _folder_of(other)):
        return True
    names = {os.path.basename(one), os.path.basename(other)}
    return len(names.intersection(os.listdir(_folder_of(one)))) == 2


def _folder_of(path: str) -> str:
    return os.path.dirname(path) or os.curdir


def _entry_path(path: str) -> str:
    """Resolve the links above a name, but not the name itself."""
    directory, name = os.path.split(os.path.abspath(path))
    return os.path.join(os.path.realpath(directory), name).replace(os.sep, "/")


def _describe_entry(path: str) -> FileStatistics:
    found = system.look_up(os.lstat, path)
    link = found if system.is_link(found) else None
    if link:
        with suppress(OSError):  # A dangling or looping link is listed as itself.
            found = os.stat(path)
    return system.statistics(path, found, link)


def _only_lost_names(now: FileStatistics, then: FileStatistics) -> bool:
    return then.version in _earlier_versions.get(now.version, ())


@contextmanager
def _noting_lost_name(path: str, before: FileStatistics) -> Iterator[None]:
    """Deleting one hard link changes the version of the others, which may be due to go too."""
    earlier = _earlier_versions.pop(before.version, set())
    earlier.add(before.version)
    with ExitStack() as stack:
        file = None
        if not (before.is_symlink or before.is_special) and os.stat(path).st_nlink > 1:
            with suppress(OSError):
                file = stack.enter_context(system.open_file(path))
        yield
        if file:
            after = system.statistics(file.fileno(), os.fstat(file.fileno()))
            if len(_earlier_versions) >= _MOST_LINKED_FILES:
                _earlier_versions.clear()
            if is_same_content(before, after):
                _earlier_versions[after.version] = earlier


def _is_real_directory(path: str) -> bool:
    found = os.lstat(path)
    return stat.S_ISDIR(found.st_mode) and not system.is_link(found)


def _is_special(path: str) -> bool:
    """Tell a device or pipe, which has no content to keep and must not be renamed over."""
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def _refuse_directory(path: str) -> None:
    # Windows would report a directory as a denied permission.
    if os.name == "nt" and os.path.isdir(path):
        raise IsADirectory("it is a directory")
