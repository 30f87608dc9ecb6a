"""Only the right server gets a password, and a write that fails leaves the old file."""

import os
import stat

import pytest

import tensorvfs as tv
from tensorvfs import errors
from tests.files.support import contents
from tests.plugins.file_servers import ftp_server
from tests.servers.tls import certificate
from tests.support.command import tvfs
from tests.support.stores import read, write

OTHER_KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"


def record(sftp, lines):
    from paramiko import HostKeys

    hashed = HostKeys.hash_host(sftp.host)
    text = lines.format(*sftp.keys, host=sftp.host, hashed=hashed, other=OTHER_KEY)
    sftp.known_hosts.write_bytes(text.encode())


@pytest.mark.parametrize(
    "lines",
    [
        "{hashed} {0}",
        "{host} {1}",
        "{host} {other}\nelsewhere,{host} {0} a comment",
        "\ufeff# mine\r\n\r\n@cert-authority * {other}\r\n|1|?|? {other}\r\n[127.0.0.?]:* {0}\r\n",
    ],
    ids=["hashed", "its second kind of key", "after an old key", "as people save it"],
)
def test_a_known_host_is_trusted(sftp, lines):
    record(sftp, lines)
    assert tv.gfile.listdir(sftp.uri) == []


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("", "is not in ~/.ssh/known_hosts; connect once"),
        ("127.0.0.1 {0}", "is not in"),
        ("*,!{host} {0}", "is not in"),
        ("# {host} {0}", "is not in"),
        ("{host} {other}", "is not the one in"),
        ("{host} {0}\n@revoked * {0}", "is revoked"),
    ],
)
def test_any_other_host_gets_no_password(sftp, lines, cause):
    record(sftp, lines)
    for uri in (sftp.uri.replace("sftp", "ssh"), f"zip://::{sftp.uri}/a.zip", sftp.uri):
        with pytest.raises(errors.UnauthenticatedError, match=cause):
            tv.gfile.listdir(uri)
    assert not sftp.passwords


def test_accepting_unknown_hosts_does_not_accept_a_changed_key(sftp):
    tv.configure("sftp", storage_options={"host_key_policy": "auto_add"})
    record(sftp, "{host} {other}")
    with pytest.raises(errors.UnauthenticatedError):
        tv.gfile.listdir(sftp.uri)
    record(sftp, "")
    assert tv.gfile.listdir(sftp.uri) == []


@pytest.mark.parametrize("tls", [True, "tls"], ids=["explicit", "implicit"])
def test_ftp_over_tls_needs_a_trusted_certificate_for_that_name(local_root, tls):
    pytest.importorskip("OpenSSL")
    from pyftpdlib.handlers import TLS_FTPHandler

    class Implicit(TLS_FTPHandler):
        def handle(self):
            self.secure_connection(self.ssl_context)

        def handle_ssl_established(self):
            super().handle()

    public, private, _ = certificate()
    files = {"certfile": str(public), "keyfile": str(private), "tls_data_required": True}
    with ftp_server(local_root, TLS_FTPHandler if tls is True else Implicit, **files) as ftp:
        tv.configure("ftp", storage_options={"tls": tls})
        with pytest.raises(errors.UnauthenticatedError, match=r"self.signed"):
            tv.gfile.listdir(ftp.uri)
        tv.configure("ftp", ca_bundle=public)
        with pytest.raises(errors.UnauthenticatedError, match="not valid for 'localhost'"):
            tv.gfile.listdir(ftp.uri.replace("127.0.0.1", "localhost"))
        assert not ftp.passwords
        write(f"{ftp.uri}/a", b"private")
        assert read(f"{ftp.uri}/a") == b"private"


@pytest.fixture(params=["sftp", "ftp"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.mark.sweep(1)
def test_a_full_disk_leaves_the_old_file(server, local_root, tmp_path):
    write(f"{local_root}/a", b"old")
    (tmp_path / "new").write_bytes(bytes(1 << 20))
    server.full.add(500_000)
    tvfs("cp", tmp_path / "new", f"{server.uri}/a", check=1)
    for name in "ab":
        with pytest.raises(errors.OpError), tv.open(f"{server.uri}/{name}", "wb") as file:
            file.write(bytes(1 << 20))
    assert contents(local_root) == {"a": b"old"}


@pytest.mark.parametrize(
    "lacks", [{"replace"}, {"replace", "rename"}], ids=lambda names: "+".join(sorted(names))
)
@pytest.mark.sweep(2)
def test_a_server_that_cannot_replace_takes_only_new_files(server, local_root, lacks):
    server.lacks |= lacks
    write(f"{server.uri}/a", b"old")
    tv.gfile.rename(f"{server.uri}/a", f"{server.uri}/b")
    with pytest.raises(errors.FailedPreconditionError, match="delete it first"):
        write(f"{server.uri}/b", b"new")
    assert contents(local_root) == {"b": b"old"}
    tv.configure(server.uri.partition(":")[0], atomic_rename=False)
    write(f"{server.uri}/b", b"new")
    assert contents(local_root) == {"b": b"new"}


@pytest.mark.skipif(os.name == "nt", reason="needs links and permissions")
@pytest.mark.parametrize("mode", [0o600, 0o400])
def test_a_write_goes_through_a_link_and_a_private_file_stays_private(server, local_root, mode):
    write(target := f"{local_root}/run/a", b"old")
    os.chmod(target, mode)
    os.symlink("run/a", link := f"{local_root}/latest")
    write(f"{server.uri}/latest", b"new")
    assert os.path.islink(link) and read(target) == b"new"
    assert stat.S_IMODE(os.stat(target).st_mode) == mode


@pytest.mark.skipif(os.name == "nt", reason="needs permissions")
def test_a_copy_over_a_private_file_keeps_it_private(server, local_root, memory_root):
    write(target := f"{local_root}/a", b"old")
    os.chmod(target, 0o600)
    write(f"{memory_root}/a", b"new")
    tv.gfile.copy(f"{memory_root}/a", f"{server.uri}/a", overwrite=True)
    assert (read(target), stat.S_IMODE(os.stat(target).st_mode)) == (b"new", 0o600)


def test_an_exception_leaves_the_old_file(server, local_root):
    write(f"{local_root}/a", b"old")
    with pytest.raises(KeyError), tv.open(f"{server.uri}/a", "w") as file:
        file.write("half")
        raise KeyError
    assert contents(local_root) == {"a": b"old"}


@pytest.mark.parametrize("has_facts", [True, False], ids=["MLST", "an older server"])
@pytest.mark.parametrize("extra", [0, 1])
def test_a_file_replaced_while_open_over_ftp_is_never_a_mix(local_root, has_facts, extra):
    from pyftpdlib.handlers import FTPHandler

    known = {k: v for k, v in FTPHandler.proto_cmds.items() if has_facts or k[:3] != "MLS"}
    for name, content in [("a", b"A" * (1 << 20)), ("b", b"B" * ((1 << 20) + extra))]:
        write(f"{local_root}/{name}", content)
        os.utime(f"{local_root}/{name}", (0, 60 + (name == "b" and not has_facts)))
    with ftp_server(local_root, proto_cmds=known) as ftp, tv.open(f"{ftp.uri}/a", "rb", 0) as file:
        assert file.read(4) == b"AAAA"
        file.seek(500_000)
        assert file.read(4) == b"AAAA"
        os.replace(f"{local_root}/b", f"{local_root}/a")
        file.seek(900_000)
        with pytest.raises(errors.AbortedError):
            file.read(4)


@pytest.mark.parametrize(
    "options",
    [
        {"verify_tls": True},
        {"verify_tls": False},
        {"ca_bundle": "."},
        {"storage_options": {"ssl": True}},
    ],
)
@pytest.mark.sweep(2)
def test_whoever_speaks_of_tls_sends_no_password_without_it(ftp, options):
    tv.configure("ftp", **options)
    with pytest.raises(errors.OpError, match=r"(?i)tls"):
        tv.gfile.listdir(ftp.uri)
    assert not ftp.passwords
    tv.configure("ftp", storage_options={"tls": False})
    assert tv.gfile.listdir(ftp.uri) == []


def test_a_missing_file_is_called_missing(server):
    for name in ("no", "no/such"):
        with pytest.raises(errors.NotFoundError, match=r"(?i)no such file"):
            read(f"{server.uri}/{name}")
