"""Plugins that keep the contract pass the suite, and are excused no more than they declare."""

import os

import pytest

from tensorvfs.errors import InvalidArgumentError, NotFoundError
from tensorvfs.filesystem_api.filesystem import OPERATIONS
from tensorvfs.testing import FilesystemConformance, check_filesystem
from tests.support.minimal_plugins import (
    PutFilesystem,
    ReadOnlyFilesystem,
    RenameFilesystem,
    registered,
)

FILES = {"a.bin": bytes(range(256)) * 9, "empty": b"", "d/b": b"bee", "d/e [1]/c?": b"sea"}


class TestLocal(FilesystemConformance):
    @pytest.fixture
    def uri(self, local_root):
        yield local_root
        assert os.listdir(local_root) == []


class TestLocalByRelativePath(FilesystemConformance):
    @pytest.fixture
    def uri(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        return "."


class TestMemory(FilesystemConformance):
    @pytest.fixture
    def uri(self, memory_root):
        return memory_root


class TestOnlyAtomicPut(FilesystemConformance):
    @pytest.fixture
    def uri(self):
        with registered("put", PutFilesystem) as root:
            yield root


class TestOnlyAtomicRename(FilesystemConformance):
    @pytest.fixture
    def uri(self, local_root):
        with registered("rename", RenameFilesystem) as root:
            yield root + local_root


@pytest.fixture
def three_methods():
    with registered("three", lambda options: ReadOnlyFilesystem(files=FILES)) as root:
        yield root


@pytest.mark.parametrize("expected", [FILES, None], ids=["known content", "what is there"])
def test_three_methods_pass_and_the_rest_is_default_or_unsupported(three_methods, expected):
    report = check_filesystem(three_methods, expected=expected)
    report.assert_passed()
    verdicts = report.operations
    native = {name for name in verdicts if verdicts[name] == "native"}
    assert native == {"stat", "get_children", "new_random_access_file"}
    assert verdicts["scan"] == verdicts["get_matching_paths"] == "default"
    assert verdicts["copy_file"] == verdicts["start_transaction"] == "unsupported"
    assert "unchecked" not in verdicts.values()


def test_a_single_file_can_be_checked(three_methods):
    report = check_filesystem(three_methods + "a.bin")
    report.assert_passed()
    assert report.operations["new_random_access_file"] == "native"
    assert report.operations["get_matching_paths"] == "unchecked"


def test_every_operation_has_a_check_and_memory_passes_each(memory_root):
    verdicts = check_filesystem(memory_root).operations
    assert set(verdicts) == set(OPERATIONS) - {"init", "cleanup"}  # The loader calls these two.
    for name in ("presign", "scan_versions", "open_version", "copy_version"):  # Only stores have.
        assert verdicts.pop(name) == "unsupported"
    assert set(verdicts.values()) == {"native", "default"}


def test_without_real_directories_only_parents_and_paths_through_files_are_excused():
    with registered("put", PutFilesystem) as root:
        results = check_filesystem(root, topics=["errors"]).results
    excused = {result.rule for result in results if result.outcome == "skipped"}
    assert excused
    assert all("parent is missing" in rule or "through a file" in rule for rule in excused)


def test_trees_can_be_moved_and_deleted_with_no_directory_operations():
    with registered("put", PutFilesystem) as root:
        verdicts = check_filesystem(root).operations
    assert verdicts["create_dir"] == "unsupported"
    assert verdicts["delete_recursively"] == verdicts["rename_dir"] == "default"
    assert verdicts["end_transaction"] == "default"


def test_a_read_only_run_changes_nothing(tmp_path):
    (tmp_path / "d").mkdir()
    (tmp_path / "d" / "file").write_bytes(b"content")
    before = tmp_path.stat().st_mtime_ns, (tmp_path / "d").stat().st_mtime_ns
    report = check_filesystem(tmp_path, read_only=True)
    report.assert_passed()
    assert report.operations["new_writable_file"] == "unchecked"
    assert (tmp_path.stat().st_mtime_ns, (tmp_path / "d").stat().st_mtime_ns) == before


@pytest.mark.parametrize("read_only", [False, True])
def test_a_missing_folder_is_an_error_and_not_a_verdict(tmp_path, read_only):
    with pytest.raises(NotFoundError):
        check_filesystem(tmp_path / "missing", read_only=read_only)


def test_an_unknown_topic_is_refused(memory_root):
    with pytest.raises(InvalidArgumentError, match="reading, listing"):
        check_filesystem(memory_root, topics=["raeding"])
