"""A copy that fails on a filesystem with no atomic writes."""

import pytest
from click.testing import CliRunner
from fsspec.implementations.local import LocalFileSystem

from tensorvfs import errors, gfile
from tensorvfs.cli.main import tvfs
from tensorvfs.filesystem_api import Guarantees, ReadHints
from tests.files.support import RecordingFile
from tests.support.minimal_plugins import (
    InPlaceFilesystem,
    PutFilesystem,
    ReadOnlyFilesystem,
    registered,
)
from tests.support.stores import read

OLD = b"o" * 1000


class BreaksMidway(ReadOnlyFilesystem):
    """It gives as many bytes as the old file has, so that length cannot tell the two apart."""

    read_hints = ReadHints(piece_size=len(OLD), parallelism=1)

    def new_random_access_file(self, path):
        def on_read(offset):
            if offset:
                raise errors.UnavailableError("the source is down")

        return RecordingFile(self.files[path], on_read)


class UndeclaredPut(PutFilesystem):
    guarantees = Guarantees()


def copy_in_python(source, target):
    with pytest.raises(errors.OpError, match="is down"):
        gfile.copy(source, target, overwrite=True)


def copy_by_command(source, target):
    result = CliRunner().invoke(tvfs, ["cp", source, target])
    assert result.exit_code == 1
    assert "is down" in result.output


@pytest.fixture(params=[copy_in_python, copy_by_command])
def fail_to_copy(request):
    return request.param


@pytest.fixture
def broken_source():
    with registered("broken", lambda _: BreaksMidway(files={"new": b"n" * 5000})) as root:
        yield f"{root}new"


@pytest.mark.parametrize("name", ["local://{}/old", "undeclared://old"])
def test_an_old_file_that_was_not_touched_stays(tmp_path, fail_to_copy, broken_source, name):
    with registered("undeclared", UndeclaredPut):
        with gfile.GFile(target := name.format(tmp_path), "wb") as file:
            file.write(OLD)
        fail_to_copy(broken_source, target)
        assert read(target) == OLD


def test_half_a_file_in_place_of_the_old_one_goes(tmp_path, fail_to_copy, broken_source):
    (tmp_path / "old").write_bytes(OLD)
    with registered("inplace", InPlaceFilesystem) as root:
        fail_to_copy(broken_source, f"{root}{tmp_path}/old")
    assert not (tmp_path / "old").exists()


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_put_that_fails_leaves_the_old_file_or_none(
    tmp_path, monkeypatch, fail_to_copy, has_begun
):
    old, new = tmp_path / "old", tmp_path / "new"
    old.write_bytes(OLD)
    new.write_bytes(b"n" * 5000)

    def put_file(*arguments, **options):
        if has_begun:
            old.write_bytes(b"n" * 10)
        raise ConnectionError("the target is down")

    monkeypatch.setattr(LocalFileSystem, "put_file", put_file)
    fail_to_copy(str(new), f"local://{old}")
    assert not old.exists() if has_begun else old.read_bytes() == OLD
