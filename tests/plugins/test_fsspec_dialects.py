"""Somebody's backend meets a refusal, a link, Ctrl-C or the program's end."""

import asyncio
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
from fsspec.asyn import get_loop
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractFileSystem
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.filesystems import AbstractedFS
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.servers import FTPServer

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.cli.main import tvfs
from tensorvfs.testing import FilesystemConformance
from tests.files.support import contents, make
from tests.support.stores import read, write

CONTENT = random.Random(0).randbytes(1 << 20)


@pytest.fixture
def sftp(local_root):
    """Gives a server's URI, and a set of the offsets at which it is out of space."""
    asyncssh = pytest.importorskip("asyncssh")
    full = set()

    class Login(asyncssh.SSHServer):
        def begin_auth(self, username):
            return True

        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            return True

    class Files(asyncssh.SFTPServer):
        def __init__(self, channel):
            super().__init__(channel, chroot=os.fsencode(local_root))

        def write(self, file, offset, data):
            if any(offset <= each < offset + len(data) for each in full):
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(file, offset, data)

    async def listen():
        keys = [asyncssh.generate_private_key("ssh-ed25519")]
        return await asyncssh.listen(
            "127.0.0.1", 0, server_factory=Login, server_host_keys=keys, sftp_factory=Files
        )

    server = asyncio.run_coroutine_threadsafe(listen(), loop := get_loop()).result()
    tv.configure("sftp", storage_options={"look_for_keys": False, "allow_agent": False})
    yield f"sftp://me:sesame@127.0.0.1:{server.get_port()}", full
    tv.unregister_filesystem("sftp")
    loop.call_soon_threadsafe(server.close)


@pytest.fixture
def ftp(local_root):
    """Gives a server's URI, and what decides the account's rights."""
    rights, is_over = DummyAuthorizer(), threading.Event()
    rights.add_user("me", "sesame", local_root, perm="elradfmw")
    server = FTPServer(("127.0.0.1", 0), type("Handler", (FTPHandler,), {"authorizer": rights}))

    def serve():
        while not is_over.is_set():
            server.ioloop.loop(0.01, blocking=False)
        server.close_all()

    (thread := threading.Thread(target=serve)).start()
    yield f"ftp://me:sesame@127.0.0.1:{server.address[1]}", rights
    is_over.set()
    thread.join()


def run(command):
    return CliRunner().invoke(tvfs, command.split(), catch_exceptions=False)


@pytest.mark.parametrize("refused", ["run", "run/model"])
def test_a_refused_listing_is_not_an_empty_folder(ftp, local_root, memory_root, refused):
    uri, rights = ftp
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
def test_what_a_link_leads_to_stays(
    request, local_root, memory_root, server, command, leads_to, status
):
    uri, _ = request.getfixturevalue(server)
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

    uri, _ = ftp
    make(local_root, old := {"drop/a": b"old"})
    write(f"{memory_root}/a", b"new")
    monkeypatch.setattr(AbstractedFS, "listdir", lambda _, path: list_unless_drop(path))
    run(f"{command} -n {memory_root}/a {uri}/drop/a")
    assert (contents(local_root), contents(memory_root)) == (old, {"a": b"new"})


def test_a_link_of_unknown_length_is_not_read_short(ftp, local_root, monkeypatch):
    monkeypatch.delitem(FTPHandler.proto_cmds, "MLSD")
    write(f"{local_root}/w", CONTENT)
    os.symlink("w", f"{local_root}/latest")
    assert read(f"{ftp[0]}/w") == CONTENT
    with pytest.raises(errors.UnimplementedError, match="name its target"):
        read(f"{ftp[0]}/latest")


def test_a_program_ends_with_an_sftp_file_still_open(sftp, local_root):
    write(f"{local_root}/a", CONTENT)
    program = (
        "import sys, tensorvfs as tv;"
        "tv.configure('sftp', storage_options={'look_for_keys': False, 'allow_agent': False});"
        "file = tv.open(sys.argv[1], 'rb'); file.read(1)"
    )
    subprocess.run([sys.executable, "-c", program, f"{sftp[0]}/a"], check=True, timeout=60)


@pytest.mark.parametrize("length", [0, 1, 2, 32 << 10, (256 << 10) + 1, len(CONTENT)])
def test_sftp_stores_any_length_under_any_name(sftp, local_root, length):
    write(f"{sftp[0]}/d [1]/a?#%41", CONTENT[:length])
    assert contents(local_root) == {"d [1]/a?#%41": CONTENT[:length]}


@pytest.mark.parametrize("offset", [0, 500_000, len(CONTENT) - 2, len(CONTENT) - 1])
@pytest.mark.parametrize("has_rename", [False, True])
def test_one_refused_write_fails_the_copy(sftp, local_root, memory_root, offset, has_rename):
    uri, full = sftp
    tv.configure("sftp", atomic_rename=has_rename)
    write(f"{local_root}/a", b"old")
    write(source := f"{memory_root}/a", CONTENT)
    full.add(offset)
    with pytest.raises(errors.OpError, match="space"):
        tv.gfile.copy(source, f"{uri}/a", overwrite=True)
    assert contents(local_root) == ({"a": b"old"} if has_rename else {})
    full.clear()
    tv.gfile.copy(source, f"{uri}/a", overwrite=True)
    assert contents(local_root) == {"a": CONTENT}


class TestBackendWithAtomicRename(FilesystemConformance):
    @pytest.fixture
    def uri(self, sftp):
        tv.configure("sftp", atomic_rename=True)
        tv.gfile.makedirs(top := f"{sftp[0]}/top")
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
