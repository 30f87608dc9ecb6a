"""Somebody's backend meets a refusal, a link, Ctrl-C or the program's end."""

import errno
import os
import random
import signal
import subprocess
import sys
import threading

import fsspec
import pytest
from click.testing import CliRunner
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractFileSystem
from pyftpdlib.filesystems import AbstractedFS
from pyftpdlib.handlers import FTPHandler

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.cli.main import tvfs
from tensorvfs.testing import FilesystemConformance
from tests.files.support import contents, make
from tests.support.stores import read, write

CONTENT = random.Random(0).randbytes(1 << 20)


def run(command):
    return CliRunner().invoke(tvfs, command.split(), catch_exceptions=False)


@pytest.mark.parametrize("refused", ["run", "run/model"])
def test_a_refused_listing_is_not_an_empty_folder(ftp, local_root, memory_root, refused):
    uri, rights = ftp.uri, ftp.rights
    make(f"{local_root}/run", files := {"model/weights": b"1", "notes": b"2"})
    make(memory_root, files)
    os.mkdir(f"{local_root}/empty")
    rights.override_perm("me", f"{local_root}/{refused}", "e", recursive=True)
    result = run(f"sync --delete {uri}/run {memory_root}")
    assert (result.exit_code, contents(memory_root)) == (1, files)
    assert "refuses to list" in result.output
    assert tv.gfile.listdir(f"{uri}/empty") == []


@pytest.mark.parametrize("server", ["ftp", "sftp"])
@pytest.mark.parametrize(
    ("command", "leads_to", "status"),
    [
        ("rm -r {there}/latest", "keep", 0),
        ("rm -r {there}", "keep", 0),
        ("sync --delete {file} {there}", "keep/weights", 0),
        ("sync --delete {folder} {there}", "keep", 0),
        ("cp -r {file}/. {there}", "keep/weights", 0),
        ("cp -r {folder}/. {there}", "keep", 1),
        ("mv {there} {file}/moved", "keep/weights", 0),
    ],
)
@pytest.mark.sweep(8)
def test_what_a_link_leads_to_stays(
    request, local_root, memory_root, server, command, leads_to, status
):
    uri = request.getfixturevalue(server).uri
    make(local_root, {"keep/weights": b"the only copy", "run/notes": b""})
    os.symlink(f"../{leads_to}", link := f"{local_root}/run/latest")
    make(memory_root, {"file/latest": b"new", "folder/latest/weights": b"new"})
    places = {name: f"{memory_root}/{name}" for name in ("file", "folder")}
    result = run(command.format(there=f"{uri}/run", **places))
    assert result.exit_code == status, result.output
    assert contents(f"{local_root}/keep") == {"weights": b"the only copy"}
    assert os.path.islink(link) == bool(status)


@pytest.mark.parametrize("command", ["cp", "mv"])
def test_no_clobber_sees_a_file_that_no_listing_shows(
    ftp, local_root, memory_root, monkeypatch, command
):
    def list_unless_drop(path):
        if path.endswith("drop"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return os.listdir(path)

    uri = ftp.uri
    make(local_root, old := {"drop/a": b"old"})
    write(f"{memory_root}/a", b"new")
    monkeypatch.setattr(AbstractedFS, "listdir", lambda _, path: list_unless_drop(path))
    run(f"{command} -n {memory_root}/a {uri}/drop/a")
    assert (contents(local_root), contents(memory_root)) == (old, {"a": b"new"})


def test_a_link_of_unknown_length_is_not_read_short(ftp, local_root, monkeypatch):
    monkeypatch.delitem(FTPHandler.proto_cmds, "MLSD")
    write(f"{local_root}/w", CONTENT)
    os.symlink("w", f"{local_root}/latest")
    assert read(f"{ftp.uri}/w") == CONTENT
    with pytest.raises(errors.UnimplementedError, match="name its target"):
        read(f"{ftp.uri}/latest")


def test_a_program_ends_with_an_sftp_file_still_open(sftp, local_root):
    write(f"{local_root}/a", CONTENT)
    program = (
        "import sys, tensorvfs as tv; file = tv.open(sys.argv[1] + '/a', 'rb'); file.read(1);"
        "log = tv.open(sys.argv[1] + '/log', 'w'); log.write('kept')"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, sftp.uri], capture_output=True, timeout=60
    )
    assert (done.returncode, done.stderr, read(f"{local_root}/log")) == (0, b"", b"kept")


@pytest.mark.parametrize("length", [0, 1, 2, 32 << 10, (256 << 10) + 1, len(CONTENT)])
def test_sftp_stores_any_length_under_any_name(sftp, local_root, length):
    write(f"{sftp.uri}/d [1]/a?#%41", CONTENT[:length])
    assert contents(local_root) == {"d [1]/a?#%41": CONTENT[:length]}


@pytest.mark.parametrize("offset", [0, 500_000, len(CONTENT) - 2, len(CONTENT) - 1])
@pytest.mark.parametrize("has_rename", [False, None])
@pytest.mark.sweep(4)
def test_one_refused_write_fails_the_copy(sftp, local_root, memory_root, offset, has_rename):
    uri, full = sftp.uri, sftp.full
    tv.configure("sftp", atomic_rename=has_rename)
    write(f"{local_root}/a", b"old")
    write(source := f"{memory_root}/a", CONTENT)
    full.add(offset)
    with pytest.raises(errors.OpError, match="space"):
        tv.gfile.copy(source, f"{uri}/a", overwrite=True)
    assert contents(local_root) == ({"a": b"old"} if has_rename is None else {})
    full.clear()
    tv.gfile.copy(source, f"{uri}/a", overwrite=True)
    assert contents(local_root) == {"a": CONTENT}


class TestSftp(FilesystemConformance):
    @pytest.fixture
    def uri(self, sftp):
        tv.gfile.makedirs(top := f"{sftp.uri}/top")
        return top


def test_a_rename_that_copies_cannot_be_declared_atomic():
    fsspec.register_implementation("no-rename", type("NoRename", (AbstractFileSystem,), {}))
    with pytest.raises(errors.InvalidArgumentError, match="has no rename"):
        tv.configure("no-rename", atomic_rename=True)
        tv.resolve("no-rename://a")
    tv.unregister_filesystem("no-rename")


class Interrupted(LocalFileSystem):
    """Ctrl-C comes as a file is opened for its put, which goes on once that has been raised."""

    protocol = "interrupted"
    blocksize = 1000
    put_file = AbstractFileSystem.put_file
    was_raised = threading.Event()

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("interrupted://")

    def _open(self, path, mode="rb", **options):
        if mode == "wb":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert self.was_raised.wait(30)
        return super()._open(path, mode, **options)


fsspec.register_implementation("interrupted", Interrupted)


@pytest.mark.parametrize("is_atomic", [False, True])
def test_ctrl_c_cuts_a_put_between_blocks_unless_that_would_publish_half(local_root, is_atomic):
    tv.configure("interrupted", atomic_put=is_atomic)
    filesystem, path = tv.resolve(f"interrupted://{local_root}/a")
    Interrupted.was_raised.clear()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), filesystem.new_writable_file(path) as file:
            file.append(CONTENT)
    finally:
        signal.signal(signal.SIGINT, handler)
        Interrupted.was_raised.set()
    assert filesystem.get_file_size(path) == (len(CONTENT) if is_atomic else 1000)
    assert CONTENT.startswith(read(f"{local_root}/a"))
    tv.unregister_filesystem("interrupted")
