"""What the host and the defaults do for every plugin."""

import array
import errno

import pytest

from tensorvfs import errors, metrics
from tensorvfs.filesystem_api import RandomAccessFile, progress
from tests.support.minimal_plugins import (
    DiskFile,
    PutFile,
    PutFilesystem,
    ReadOnlyFilesystem,
    RenameFilesystem,
)


@pytest.fixture
def host(registry):
    def host(plugin):
        registry.register("hosted", lambda options: plugin)
        return registry.resolve("hosted://")[0]

    return host


def test_no_predicate_turns_a_denial_into_false(host):
    class Locked(ReadOnlyFilesystem):
        def stat(self, path):
            raise PermissionError(errno.EACCES, "locked")

    filesystem = host(Locked())
    for ask in (filesystem.path_exists, filesystem.is_directory, filesystem.get_matching_paths):
        with pytest.raises(errors.PermissionDeniedError, match="hosted://a: locked"):
            ask("a")


def test_any_buffer_is_taken_and_bytes_are_counted(host):
    filesystem = host(PutFilesystem())
    before = [metrics.get(name, "hosted") for name in ("bytes_written", "bytes_read")]
    with filesystem.new_writable_file("a") as file:
        file.append(memoryview(array.array("i", range(6)))[::2])
    numbers = array.array("i", [9] * 4)
    with filesystem.new_random_access_file("a") as file:
        assert file.read_into(0, numbers) == 12
    assert list(numbers) == [0, 2, 4, 9]
    assert metrics.get("bytes_written", "hosted") - before[0] == 12
    assert metrics.get("bytes_read", "hosted") - before[1] == 12


def test_a_length_that_cannot_be_there_is_not_allocated(host):
    file = host(ReadOnlyFilesystem(files={"a": b"abc"})).new_random_access_file("a")
    with file, pytest.raises(errors.OutOfRangeError):
        file.read(0, 1 << 60)
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        file.read(0, 1)


def test_a_count_that_makes_no_sense_is_the_plugins_fault(host):
    class Forgetful(RandomAccessFile):
        def read_into(self, offset, buffer):
            pass

    class Plugin(ReadOnlyFilesystem):
        def new_random_access_file(self, path):
            return Forgetful()

    with pytest.raises(errors.InternalError, match="answered None"):
        host(Plugin()).new_random_access_file("a").read(0, 1)


def test_a_file_that_failed_a_write_is_never_published(host):
    class Full(PutFile):
        def append(self, data):
            raise OSError(errno.ENOSPC, "full")

    class Plugin(PutFilesystem):
        def new_writable_file(self, path):
            return Full(self.files, path)

    plugin = Plugin(files={"a": b"old"})
    file = host(plugin).new_writable_file("a")
    with pytest.raises(errors.ResourceExhaustedError):
        file.append(b"new")
    with pytest.raises(errors.FailedPreconditionError, match="earlier write"):
        file.close()
    assert plugin.files == {"a": b"old"}


def test_tell_counts_from_the_old_end_for_a_plugin_that_cannot(host, tmp_path):
    class Plugin(RenameFilesystem):
        def new_appendable_file(self, path):
            return DiskFile(path, "ab")

    (tmp_path / "log").write_bytes(b"old")
    with host(Plugin()).new_appendable_file(str(tmp_path / "log")) as file:
        file.append(b"er")
        assert file.tell() == 5


class Undeletable(PutFilesystem):
    def delete_file(self, path):
        if "stuck" in path:
            raise PermissionError("held")
        super().delete_file(path)


@pytest.mark.parametrize("before", [{"stuck": b"1"}, {"stuck": b"1", "target": b"2"}])
def test_the_default_rename_loses_nothing_if_it_cannot_delete(host, before):
    plugin = Undeletable(files=before)
    with pytest.raises(errors.PermissionDeniedError):
        host(plugin).rename_file("stuck", "target")
    assert plugin.files == dict.fromkeys(before, b"1")


def test_the_default_tree_delete_goes_on_and_counts_what_is_left(host):
    plugin = Undeletable(files={"d/a": b"", "d/e/stuck": b"", "d/f/z": b""})
    with pytest.raises(errors.PermissionDeniedError) as caught:
        host(plugin).delete_recursively("d")
    assert (caught.value.undeleted_files, caught.value.undeleted_dirs) == (1, 2)
    assert list(plugin.files) == ["d/e/stuck"]


def test_a_copy_reports_progress_and_can_be_cancelled(host):
    def cancel(count):
        raise errors.CancelledError(f"after {count}")

    plugin = PutFilesystem(files={"a": b"12345"})
    with progress.watching(cancel), pytest.raises(errors.CancelledError, match="after 5"):
        host(plugin).copy_file("a", "b")
    assert list(plugin.files) == ["a"]


def test_a_failed_memory_transaction_is_undone_entirely(registry):
    memory, _ = registry.resolve("memory://")
    for name in "abc":
        with memory.new_writable_file(name) as file:
            file.append(name.encode())
    token = memory.start_transaction()
    token.rename_file("a", "b")
    token.copy_file("b", "d")
    token.delete_file("c")
    memory.delete_file("c")
    with pytest.raises(errors.NotFoundError, match="undone"):
        memory.end_transaction(token)
    content = {name: memory.new_random_access_file(name).read(0, 1) for name, _ in memory.scan("")}
    assert content == {"a": b"a", "b": b"b"}
