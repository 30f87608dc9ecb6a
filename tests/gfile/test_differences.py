"""Where gfile departs from TensorFlow on purpose, and what it promises on every backend."""

import io
import os
import subprocess
import sys

import numpy as np
import pytest

from tensorvfs import errors, gfile, metrics
from tests.files.support import contents, hooked, make
from tests.support.minimal_plugins import PutFilesystem, RenameFilesystem, registered
from tests.support.stores import read, write


def test_rmtree_never_follows_a_link(local_root):
    make(local_root, {"kept/a": b"A", "d/": None})
    os.symlink("../kept", f"{local_root}/d/link")
    os.symlink("kept", f"{local_root}/top")
    gfile.rmtree(f"{local_root}/d")
    gfile.rmtree(f"{local_root}/top")
    assert contents(local_root) == {"kept/a": b"A"}


def test_copying_or_renaming_onto_itself_keeps_the_file(root):
    write(f"{root}/a", b"A")
    gfile.copy(f"{root}/a", f"{root}/a", overwrite=True)
    gfile.rename(f"{root}/a", f"{root}/a", overwrite=True)
    assert contents(root) == {"a": b"A"}


def test_copying_a_directory_leaves_the_target_alone(root):
    make(root, {"d/a": b"", "b": b"B"})
    with pytest.raises(errors.InvalidArgumentError):
        gfile.copy(f"{root}/d", f"{root}/b", overwrite=True)
    assert read(f"{root}/b") == b"B"


def test_mkdir_on_a_file_is_an_error(root):
    write(f"{root}/a", b"A")
    with pytest.raises(errors.AlreadyExistsError):
        gfile.mkdir(f"{root}/a")


def test_a_failure_is_never_an_answer(memory_root):
    def deny(operation, path):
        raise PermissionError("denied")

    with hooked(deny) as view:
        for ask in (gfile.exists, gfile.isdir, gfile.listdir, lambda uri: list(gfile.walk(uri))):
            with pytest.raises(errors.PermissionDeniedError):
                ask(view(memory_root))
            with pytest.raises(errors.UnimplementedError):
                ask("no-such-scheme://a")
        heard = []
        assert list(gfile.walk(view(memory_root), onerror=heard.append)) == []
        assert [type(error) for error in heard] == [errors.PermissionDeniedError]


def test_walk_can_be_pruned_and_ends_at_a_loop(local_root):
    make(local_root, {"d/a": b"", "pruned/b": b""})
    os.symlink("..", f"{local_root}/d/loop")
    seen = []
    for top, folders, _ in gfile.walk(local_root):
        seen.append(top)
        folders[:] = [name for name in folders if name != "pruned"]
    assert seen == [local_root, f"{local_root}/d"]


def test_carriage_returns_and_characters_stay_whole(root):
    write(f"{root}/a", "é€\r\nx\ry".encode())
    assert list(gfile.GFile(f"{root}/a")) == ["é€\r\n", "x\ry"]
    with gfile.GFile(f"{root}/a") as file:
        assert (file.read(1), file.read(2), file.tell()) == ("é", "€", 5)
        assert file.read(1 << 60) == "\r\nx\ry"


def test_broken_text_is_an_error(memory_root):
    write(f"{memory_root}/a", "€".encode()[:2])
    with pytest.raises(UnicodeDecodeError):
        gfile.GFile(f"{memory_root}/a").read(1)


def test_flush_makes_data_visible(root):
    write(f"{root}/log", b"old")
    with gfile.GFile(f"{root}/log", "w") as file:
        file.write("one")
        assert (read(f"{root}/log"), file.size()) == (b"old", 3)
        file.flush()
        assert read(f"{root}/log") == b"one"
        requests = metrics.get("requests")
        file.flush()
        assert metrics.get("requests") == requests
        file.write(b" two")
        file.flush()
        assert (read(f"{root}/log"), file.tell()) == (b"one two", 7)
        file.write(" three")
    assert contents(root) == {"log": b"one two three"}


@pytest.mark.parametrize(
    ("mode", "flushes", "left"),
    [
        ("w", False, b"old"),
        ("w+", False, b"old"),
        ("r+", False, b"old"),
        ("w", True, b"12"),
        ("a", False, b"old12"),
    ],
)
def test_an_exception_keeps_old_content_and_the_end_of_a_log(root, mode, flushes, left):
    write(f"{root}/a", b"old")
    with pytest.raises(ZeroDivisionError), gfile.GFile(f"{root}/a", mode) as file:
        file.write("1")
        if flushes:
            file.flush()
        file.write("2")
        raise ZeroDivisionError
    assert contents(root) == {"a": left}


def test_a_closed_file_stays_closed(memory_root):
    with gfile.GFile(f"{memory_root}/a", "w") as file:
        file.write("A")
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        file.write("B")
    file.close()
    assert read(f"{memory_root}/a") == b"A"


@pytest.mark.parametrize("mode", ["r+b", "w+b", "a+b"])
def test_update_modes_match_the_built_in(root, tmp_path, mode):
    def use(file):
        seen = [file.tell(), file.read(2), file.write(b"XY"), file.flush(), file.tell()]
        seen += [file.seek(1), file.read(), file.seek(0), file.write(b"Z"), file.flush()]
        return [*seen, file.tell(), file.seek(0), file.readline()]

    write(f"{root}/a", b"0123456789")
    (tmp_path / "a").write_bytes(b"0123456789")
    with gfile.GFile(f"{root}/a", mode) as ours, open(tmp_path / "a", mode) as theirs:
        assert use(ours) == use(theirs)
    assert read(f"{root}/a") == (tmp_path / "a").read_bytes()


@pytest.mark.parametrize("mode", ["wb", "w+b"])
def test_savez_and_text_wrappers_work(root, mode):
    with gfile.GFile(f"{root}/a.npz", mode) as file:
        np.savez(file, x=np.arange(3))
    assert np.load(gfile.GFile(f"{root}/a.npz", "rb"))["x"].tolist() == [0, 1, 2]
    with io.TextIOWrapper(gfile.GFile(f"{root}/t", mode), "latin-1") as text:
        text.write("é\n")
    assert list(io.TextIOWrapper(gfile.GFile(f"{root}/t", "rb"), "latin-1")) == ["é\n"]


def test_dropping_a_file_closes_it(root):
    gfile.GFile(f"{root}/a", "w").write("A")
    assert contents(root) == {"a": b"A"}


@pytest.mark.sweep(1)
def test_so_does_the_end_of_the_program(shared_root):
    code = f"import tensorvfs; (f := tensorvfs.gfile.GFile('{shared_root}/a', 'w'))"
    subprocess.run([sys.executable, "-c", code + ".write('A' * (9 << 20))"], check=True)
    assert gfile.stat(f"{shared_root}/a").length == 9 << 20


@pytest.mark.parametrize("plugin", [PutFilesystem, RenameFilesystem])
def test_a_minimal_plugin_is_enough(plugin, local_root, memory_root):
    with registered("my-fs", plugin):
        assert {"", "file", "gs", "s3", "my-fs"} <= set(gfile.get_registered_schemes())
        top = f"my-fs://{local_root}"
        with gfile.GFile(gfile.join(top, "a"), "w") as file:
            file.write("one")
            file.flush()
            file.write(" two")
        gfile.rename(f"{top}/a", f"{top}/b")
        assert gfile.glob(f"{top}/*") == [f"{top}/b"]
        gfile.copy(f"{top}/b", f"{memory_root}/b")
    assert contents(memory_root) == {"b": b"one two"}
