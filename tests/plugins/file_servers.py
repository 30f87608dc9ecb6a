"""An SFTP and an FTP server on the test's local folder, which a test can make refuse things."""

import asyncio
import errno
import io
import os
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from fsspec.asyn import get_loop

import tensorvfs as tv


@pytest.fixture
def sftp(local_root, tmp_path, monkeypatch):
    """The server is out of space at the offsets in ``full``, and lacks the calls in ``lacks``."""
    asyncssh = pytest.importorskip("asyncssh")
    keys = [asyncssh.generate_private_key(kind) for kind in ("ssh-ed25519", "ecdsa-sha2-nistp256")]
    state = SimpleNamespace(full=set(), lacks=set(), passwords=[])
    state.keys = [key.export_public_key().decode().strip() for key in keys]

    class Login(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            state.passwords.append(password)
            return True

    class Files(asyncssh.SFTPServer):
        def __init__(self, channel):
            super().__init__(channel, chroot=os.fsencode(local_root))

        def write(self, file, offset, data):
            if any(offset <= each < offset + len(data) for each in state.full):
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(file, offset, data)

        def readlink(self, path):
            return os.readlink(self.map_path(path))  # Its own starts at the wrong folder.

        def posix_rename(self, old, new):
            if "replace" in state.lacks:
                raise asyncssh.SFTPOpUnsupported("unsupported")
            return super().posix_rename(old, new)

        def rename(self, old, new):
            if "rename" in state.lacks:
                raise asyncssh.SFTPOpUnsupported("unsupported")
            return super().rename(old, new)

    async def listen():
        return await asyncssh.listen(
            "127.0.0.1", 0, server_factory=Login, server_host_keys=keys, sftp_factory=Files
        )

    server = asyncio.run_coroutine_threadsafe(listen(), loop := get_loop()).result()
    state.host = f"[127.0.0.1]:{server.get_port()}"
    state.uri = f"sftp://me:sesame@127.0.0.1:{server.get_port()}"
    (tmp_path / "home/.ssh").mkdir(parents=True)
    state.known_hosts = tmp_path / "home/.ssh/known_hosts"
    state.known_hosts.write_text(f"{state.host} {state.keys[0]}\n")
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    tv.resolve(state.uri)
    yield state
    tv.unregister_filesystem("sftp")
    loop.call_soon_threadsafe(server.close)


@pytest.fixture
def ftp(local_root):
    with ftp_server(local_root) as state:
        yield state


@contextmanager
def ftp_server(root, handler=None, **settings):
    """As ``sftp``. Its ``rights`` decide what the account may do."""
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.filesystems import AbstractedFS
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.ioloop import IOLoop
    from pyftpdlib.servers import FTPServer

    class Rights(DummyAuthorizer):
        def validate_authentication(self, username, password, handler):
            state.passwords.append(password)
            super().validate_authentication(username, password, handler)

    class File(io.FileIO):
        def write(self, data):
            if any(self.tell() <= each < self.tell() + len(data) for each in state.full):
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    class Files(AbstractedFS):
        def open(self, name, mode):
            return File(name, mode)

        def rename(self, old, new):
            if "rename" in state.lacks or ("replace" in state.lacks and os.path.exists(new)):
                raise PermissionError(errno.EACCES, "Permission denied")
            super().rename(old, new)

    state = SimpleNamespace(full=set(), lacks=set(), passwords=[], rights=Rights())
    state.rights.add_user("me", "sesame", root, perm="elradfmwM")
    settings |= {"authorizer": state.rights, "abstracted_fs": Files}
    handler = type("Handler", (handler or FTPHandler,), settings)
    server, is_over = FTPServer(("127.0.0.1", 0), handler, IOLoop()), threading.Event()

    def serve():
        while not is_over.is_set():
            server.ioloop.loop(0.01, blocking=False)
        server.close_all()

    state.uri = f"ftp://me:sesame@127.0.0.1:{server.address[1]}"
    tv.resolve(state.uri)
    (thread := threading.Thread(target=serve)).start()
    try:
        yield state
    finally:
        tv.unregister_filesystem("ftp")
        is_over.set()
        thread.join()
