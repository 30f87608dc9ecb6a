import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.plugins.local.files import LocalWriter
from tests.files.support import contents, make
from tests.support.minimal_plugins import (
    PutFilesystem,
    ReadOnlyFilesystem,
    RenameFilesystem,
    registered,
)
from tests.support.stores import read, write

BEFORE = {"log": b"one", "old": b"old", "doomed": b"doomed"}
AFTER = {"log": b"one two", "renamed": b"old", "new": "é".encode(), "twin": "é".encode()}


def stage_everything(txn, root):
    with txn.open(f"{root}/new", "x") as file:
        file.write("é")
    with txn.open(f"{root}/log", "ab") as file:
        file.write(b" two")
        file.sync()
    txn.copy(f"{root}/new", f"{root}/twin")
    txn.rename(f"{root}/old", f"{root}/renamed")
    txn.remove(f"{root}/doomed")


def visible(root):
    return {name: read(f"{root}/{name}") for name in tv.gfile.listdir(root)}


def test_nothing_is_seen_before_the_end(root):
    make(root, BEFORE)
    with tv.transaction(root) as txn:
        stage_everything(txn, root)
        assert visible(root) == BEFORE
    assert contents(root) == AFTER


def test_an_exception_changes_nothing(root):
    make(root, BEFORE)
    with pytest.raises(KeyboardInterrupt), tv.transaction(root) as txn:
        stage_everything(txn, root)
        unclosed = txn.open(f"{root}/unclosed")
        raise KeyboardInterrupt
    assert unclosed.closed
    assert contents(root) == BEFORE


def test_a_file_that_nobody_closed_fails_the_whole(root):
    with (
        pytest.raises(errors.FailedPreconditionError, match="forgotten is still open"),
        tv.transaction(root) as txn,
    ):
        txn.open(f"{root}/forgotten").write("data")
        txn.open(f"{root}/DONE").close()
    assert contents(root) == {}


def test_a_file_whose_block_failed_is_left_out(root):
    with tv.transaction(root) as txn:
        with pytest.raises(ZeroDivisionError), txn.open(f"{root}/half") as file:
            file.write("half")
            raise ZeroDivisionError
        txn.open(f"{root}/whole").close()
    assert contents(root) == {"whole": b""}


def test_threads_in_one_folder_are_independent(root):
    all_staged = threading.Barrier(3, timeout=60)

    def work(name):
        with tv.transaction(root) as txn:
            with txn.open(f"{root}/{name}") as file:
                file.write(name)
            write(f"{root}/plain-{name}", b"")
            all_staged.wait()
            if name == "b":
                raise ZeroDivisionError

    with ThreadPoolExecutor(3) as pool:
        failures = [job.exception() for job in [pool.submit(work, name) for name in "abc"]]
    assert [type(each) for each in failures] == [type(None), ZeroDivisionError, type(None)]
    assert contents(root) == {"a": b"a", "c": b"c"} | {f"plain-{name}": b"" for name in "abc"}


def test_a_file_is_in_one_transaction_at_a_time(root):
    with tv.transaction(root) as first, tv.transaction(root) as second:
        first.open(f"{root}/a").close()
        with pytest.raises(errors.FailedPreconditionError, match="another transaction"):
            second.open(f"{root}/a")


def test_a_failure_at_the_end_says_what_was_published(root):
    with pytest.raises(errors.AlreadyExistsError) as failure, tv.transaction(root) as txn:
        for name, mode in [("first", "w"), ("claimed", "x"), ("DONE", "w")]:
            txn.open(f"{root}/{name}", mode).close()
        write(f"{root}/claimed", b"theirs")
    filesystem, path = tv.resolve(root)
    published = [] if filesystem.guarantees.atomic_transactions else ["first"]
    assert failure.value.published == tuple(f"{path}/{name}" for name in published)
    assert contents(root) == {"claimed": b"theirs"} | dict.fromkeys(published, b"")


def test_a_copy_may_come_from_another_filesystem(root):
    with (
        registered("least", lambda options: ReadOnlyFilesystem(files={"a": b"foreign"})),
        tv.transaction(root) as txn,
    ):
        txn.copy("least://a", f"{root}/a")
        with pytest.raises(errors.InvalidArgumentError, match="not on the filesystem"):
            txn.remove("least://a")
        assert visible(root) == {}
    assert contents(root) == {"a": b"foreign"}


def test_mistakes_are_refused_at_once(memory_root):
    with tv.transaction(memory_root) as txn:
        txn.open(f"{memory_root}/a").close()
        with pytest.raises(errors.NotFoundError):
            txn.remove(f"{memory_root}/missing")
        with pytest.raises(ValueError, match="only writes"):
            txn.open(f"{memory_root}/a", "r")
        with pytest.raises(errors.FailedPreconditionError, match="this transaction changes"):
            txn.open(f"{memory_root}/a", "a")
    with pytest.raises(errors.FailedPreconditionError, match="has ended"):
        txn.remove(f"{memory_root}/a")


def test_relative_names_outlast_a_change_of_directory(local_root, monkeypatch):
    make(local_root, {"old": b"outer", "inner/old": b"inner"})
    monkeypatch.chdir(local_root)
    with tv.transaction(".") as txn:
        txn.rename("old", "new")
        os.chdir("inner")
    assert contents(local_root) == {"new": b"outer", "inner/old": b"inner"}


@pytest.mark.parametrize("plugin", [PutFilesystem, RenameFilesystem])
def test_an_atomic_put_or_rename_is_enough(plugin, local_root):
    with registered("least", plugin):
        root = f"least://{local_root}"
        with tv.transaction(root) as txn:
            txn.open(f"{root}/a").close()
            assert not tv.gfile.exists(f"{root}/a")
        assert visible(root) == {"a": b""}


def test_a_plugin_with_neither_has_no_transactions():
    with (
        registered("least", ReadOnlyFilesystem),
        pytest.raises(errors.UnimplementedError, match="transactions"),
        tv.transaction("least://"),
    ):
        pass


@pytest.mark.parametrize("mode", ["w", "wb", "x", "a"])
@pytest.mark.parametrize("way", ["transaction", "atomic", "plain"])
def test_a_small_write_that_fails_at_the_close_raises_its_cause(tmp_path, monkeypatch, way, mode):
    def append(self, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(LocalWriter, "append", append)
    with (
        pytest.raises(errors.ResourceExhaustedError, match="new: No space left"),
        tv.transaction(tmp_path) as txn,
    ):
        start = txn.open if way == "transaction" else partial(tv.open, atomic=way == "atomic")
        with start(tmp_path / "new", mode) as file:
            file.write(b"small" if "b" in mode else "small")
    assert os.listdir(tmp_path) == ["new"] * (way == "plain")
