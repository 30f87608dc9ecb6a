import csv
import gc
import gzip
import io
import os
import pickle
import random
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tests.files.support import contents, make
from tests.support.minimal_plugins import PutFilesystem, ReadOnlyFilesystem, registered
from tests.support.stores import read, write


def test_objects_are_real_and_truthful(root):
    with tv.open(f"{root}/a", "wb") as file:
        assert isinstance(file, io.BufferedWriter)
        assert (file.readable(), file.writable(), file.seekable()) == (False, True, False)
        assert (file.write(b"0123456789"), file.tell()) == (10, 10)
        with pytest.raises(io.UnsupportedOperation):
            file.seek(0)
    with tv.open(f"{root}/a", "rb") as file:
        assert isinstance(file, io.BufferedReader)
        assert (file.readable(), file.writable(), file.seekable()) == (True, False, True)
        assert (file.name, file.mode) == (f"{root}/a", "rb")
    with tv.open(f"{root}/a", "a") as file:
        assert isinstance(file, io.TextIOWrapper)
        file.write("é")
        assert (file.tell(), file.seekable(), file.mode) == (12, False, "a")
    with pytest.raises(ValueError, match="closed"):
        file.write("more")


def test_random_reads_match_the_built_in(root):
    chance = random.Random(1)
    content = chance.randbytes(300_000)
    write(f"{root}/a", content)
    with tv.open(f"{root}/a", "rb") as ours, io.BytesIO(content) as theirs:
        for _ in range(150):
            name, *arguments = chance.choice(
                [
                    ("read", chance.choice([0, 1, 100, 70_000, -1])),
                    ("readline",),
                    ("seek", chance.randrange(310_000)),
                    ("seek", -chance.randrange(1000), os.SEEK_END),
                    ("seek", chance.randrange(1000), os.SEEK_CUR),
                    ("tell",),
                ]
            )
            assert getattr(ours, name)(*arguments) == getattr(theirs, name)(*arguments)


@pytest.mark.parametrize(
    "options", [{}, {"newline": "\r\n"}, {"encoding": "utf-16"}, {"encoding": "utf-8-sig"}]
)
def test_text_matches_the_built_in(memory_root, tmp_path, options):
    theirs = {"encoding": "utf-8", **options}
    for mode in "wa":
        with (
            tv.open(f"{memory_root}/a", mode, **options) as one,
            open(tmp_path / "a", mode, **theirs) as other,
        ):
            assert one.write("größe\r\nzwei\n") == other.write("größe\r\nzwei\n")
    assert read(f"{memory_root}/a") == (tmp_path / "a").read_bytes()
    with tv.open(f"{memory_root}/a", **options) as one, open(tmp_path / "a", **theirs) as other:
        assert list(one) == list(other)


def test_numpy_and_pickle(root):
    array = np.arange(12.0).reshape(3, 4)
    for save, load in [
        (np.save, np.load),
        (np.savez, lambda file: np.load(file)["arr_0"]),
        (np.savez_compressed, lambda file: np.load(file)["arr_0"]),
        (np.savetxt, np.loadtxt),
        (lambda file, value: pickle.dump(value, file, protocol=5), pickle.load),
    ]:
        with tv.open(f"{root}/a", "wb") as file:
            save(file, array)
        with tv.open(f"{root}/a", "rb") as file:
            np.testing.assert_array_equal(load(file), array)


def test_archives_and_csv(root):
    with tv.open(f"{root}/z", "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("inner", b"zip")
    with tv.open(f"{root}/z", "rb") as file, zipfile.ZipFile(file) as archive:
        assert archive.read("inner") == b"zip"

    for mode in ("w", "w:gz"):
        with tv.open(f"{root}/t", "wb") as file, tarfile.open(fileobj=file, mode=mode) as archive:
            member = tarfile.TarInfo("inner")
            member.size = 3
            archive.addfile(member, io.BytesIO(b"tar"))
        with tv.open(f"{root}/t", "rb") as file, tarfile.open(fileobj=file) as archive:
            assert archive.extractfile("inner").read() == b"tar"

    with tv.open(f"{root}/g", "wb") as file, gzip.open(file, "wt") as text:
        text.write("gzip")
    with tv.open(f"{root}/g", "rb") as file, gzip.open(file, "rt") as text:
        assert text.read() == "gzip"

    rows = [["a,b", "line\r\nbreak"], ["é", ""]]
    with tv.open(f"{root}/c", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    with tv.open(f"{root}/c", newline="") as file:
        assert list(csv.reader(file)) == rows


@pytest.mark.parametrize("atomic", [False, True])
def test_create_and_append(root, atomic):
    for name, mode in [("x", "x"), ("x", "a"), ("a", "a")]:
        with tv.open(f"{root}/{name}", mode, atomic=atomic) as file:
            file.write(mode)
    with pytest.raises(FileExistsError):
        tv.open(f"{root}/x", "x", atomic=atomic)
    assert contents(root) == {"x": b"xa", "a": b"a"}


def test_of_two_creators_one_wins(root):
    with pytest.raises(FileExistsError), tv.open(f"{root}/a", "x", atomic=True) as late:
        late.write("late")
        with tv.open(f"{root}/a", "x") as early:
            early.write("early")
    assert contents(root) == {"a": b"early"}


def test_an_atomic_append_never_drops_another(root):
    write(f"{root}/a", b"old")
    with pytest.raises(errors.AbortedError), tv.open(f"{root}/a", "a", atomic=True) as file:
        file.write("ours")
        write(f"{root}/a", b"theirs")
    assert contents(root) == {"a": b"theirs"}


@pytest.mark.parametrize(("mode", "data"), [("w", "new"), ("wb", b"new"), ("ab", b"new")])
def test_only_a_clean_close_publishes(root, mode, data):
    write(f"{root}/a", b"old")
    atomic = not tv.resolve(root)[0].guarantees.atomic_put
    with pytest.raises(KeyboardInterrupt), tv.open(f"{root}/a", mode, atomic=atomic) as file:
        file.write(data)
        file.flush()
        raise KeyboardInterrupt
    assert file.closed

    with pytest.warns(RuntimeWarning, match="never closed"):
        tv.open(f"{root}/a", mode, atomic=True).write(data)

    with tv.open(f"{root}/a", mode, atomic=atomic) as file:
        file.write(data)
        file.abort()
    assert contents(root) == {"a": b"old"}


def test_an_atomic_file_in_a_reference_cycle_is_not_published(local_root):
    file = tv.open(f"{local_root}/a", "w", atomic=True)
    file.write("half")
    file.cycle = file
    with pytest.warns(RuntimeWarning, match="never closed"):
        del file
        gc.collect()
    assert os.listdir(local_root) == []


def test_a_log_on_disk_can_be_followed_and_survives_an_exception(local_root):
    with pytest.raises(ZeroDivisionError), tv.open(Path(local_root, "log"), "w") as log:
        with tv.open(f"{local_root}/log") as follower:
            assert follower.read() == ""
            print("one", file=log, flush=True)
            assert follower.readline() == "one\n"
        log.write("two")
        raise ZeroDivisionError
    tv.open(f"{local_root}/log", "a").write(" three")
    assert read(f"{local_root}/log") == b"one\ntwo three"


def test_sync_makes_bytes_visible(root):
    with tv.open(f"{root}/a", "w") as file:
        file.write("one")
        file.sync()
        assert read(f"{root}/a") == b"one"
        file.write(" two")
    assert read(f"{root}/a") == b"one two"


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"mode": "w+"}, io.UnsupportedOperation),
        ({"mode": "wbt"}, ValueError),
        ({"mode": "rw"}, ValueError),
        ({"mode": "wb", "encoding": "utf-8"}, ValueError),
        ({"mode": "w", "encoding": "nonsense"}, LookupError),
        ({"mode": "w", "newline": "x"}, ValueError),
        ({"mode": "w", "buffering": 0}, ValueError),
        ({"mode": "w", "buffering": "1"}, TypeError),
        ({"mode": "r", "atomic": True}, ValueError),
    ],
)
def test_a_wrong_argument_empties_nothing(local_root, options, error):
    write(f"{local_root}/a", b"old")
    with pytest.raises(error):
        tv.open(f"{local_root}/a", **options)
    assert read(f"{local_root}/a") == b"old"


def test_errors_are_the_built_in_kinds(root):
    make(root, {"folder/a": b""})
    with pytest.raises(FileNotFoundError, match="missing"):
        tv.open(f"{root}/missing")
    for mode in "rwa":
        with pytest.raises(IsADirectoryError):
            tv.open(f"{root}/folder", mode)


def test_minimal_plugins():
    with registered("least", lambda options: ReadOnlyFilesystem(files={"a": b"1\n2\n"})):
        with tv.open("least://a") as file:
            assert list(file) == ["1\n", "2\n"]
        with pytest.raises(errors.UnimplementedError):
            tv.open("least://a", "w")
    with registered("put", PutFilesystem):
        for mode in "wa":
            with tv.open("put://a", mode, atomic=True) as file:
                file.write(mode)
        assert read("put://a") == b"wa"
        with pytest.raises(errors.UnimplementedError, match="conditional"):
            tv.open("put://b", "x")


@pytest.mark.skipif(not os.path.exists("/proc/version"), reason="needs Linux")
def test_a_file_that_reports_no_length():
    with tv.open("/proc/version", "rb") as file:
        assert file.read() == Path("/proc/version").read_bytes()


def test_buffering_decides_when_a_write_is_handed_on(local_root):
    for mode, buffering, data, seen in [
        ("wb", 0, b"a", b"a"),
        ("w", 1, "line\n", b"line\n"),
        ("wb", 1 << 20, bytes(100_000), b""),
    ]:
        with tv.open(f"{local_root}/a", mode, buffering) as file:
            file.write(data)
            assert read(f"{local_root}/a") == seen


@pytest.mark.parametrize(("buffering", "most"), [(0, 2000), (4096, 4096), (-1, 64 << 10)])
def test_buffering_decides_what_a_scattered_read_fetches(s3_root, buffering, most):
    write(f"{s3_root}/a", content := random.Random(0).randbytes(4 << 20))
    before = tv.metrics.get("bytes_read", "s3")
    with tv.open(f"{s3_root}/a", "rb", buffering) as file:
        for offset in (3 << 20, 1 << 20, 2 << 20):
            file.seek(offset)
            assert file.read(2000) == content[offset : offset + 2000]
    assert tv.metrics.get("bytes_read", "s3") - before == 3 * most
