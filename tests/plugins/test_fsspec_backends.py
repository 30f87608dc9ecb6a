"""The bridge on other people's backends, each against a server."""

import os
import random
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.testing import check_filesystem
from tests.plugins.fake_hub import hub
from tests.servers.programs import free_port
from tests.support.stores import read, write

FILES = {"big": random.Random(0).randbytes(100_000), "empty": b"", "d/e/f": b"deep"}


@contextmanager
def serving(protocol, folder, port=None):
    port = port or free_port()
    if protocol == "ftp":
        command = [sys.executable, "-m", "pyftpdlib", "-i", "127.0.0.1", "-p", str(port)]
        command += ["-d", folder, "-u", "me", "-P", "sesame", "--write"]
    elif shutil.which("rclone"):
        command = ["rclone", "serve", protocol, folder, "--addr", f"127.0.0.1:{port}"]
        command += ["--user", "me", "--pass", "sesame", "--dir-cache-time", "0", "--quiet"]
    else:
        pytest.skip("rclone is not on PATH")
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.05)
            yield f"{protocol}://me:sesame@127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture
def on_hub(tmp_path):
    (tmp_path / "owner/model").mkdir(parents=True)
    with hub(tmp_path) as endpoint:
        tv.configure("hf", storage_options={"endpoint": endpoint, "token": False})
        yield "hf://owner/model", f"{tmp_path}/owner/model"
        tv.unregister_filesystem("hf")


@pytest.fixture
def on_s3fs(s3_root):
    return s3_root.replace("s3://", "s3a://"), s3_root


@pytest.fixture
def on_sftp(local_root):
    login = {"look_for_keys": False, "allow_agent": False, "host_key_policy": "auto_add"}
    tv.configure("sftp", storage_options=login, known_hosts=os.devnull)
    with serving("sftp", local_root) as root:
        yield f"{root}/top", f"{local_root}/top"
    tv.unregister_filesystem("sftp")


@pytest.fixture
def on_ftp(local_root):
    with serving("ftp", local_root) as root:
        yield f"{root}/top", f"{local_root}/top"


@pytest.mark.parametrize("backend", ["on_hub", "on_s3fs", "on_sftp", "on_ftp"])
@pytest.mark.sweep(1)
def test_it_conforms_opens_checkpoints_and_sees_changes(request, backend):
    uri, behind = request.getfixturevalue(backend)
    for name, content in FILES.items():
        write(f"{behind}/{name}", content)
    check_filesystem(uri, expected=FILES).assert_passed()

    tv.save_checkpoint(f"{behind}/run/model", {"w": np.arange(5)})
    for spelling in ("run", "run/model"):
        assert tv.load_checkpoint(f"{uri}/{spelling}")["w"][1:3].tolist() == [1, 2]
    with pytest.raises(errors.NotFoundError):
        tv.load_checkpoint(f"{uri}/absent")
    write(f"{behind}/d/e/f", b"changed")
    assert read(f"{uri}/d/e/f") == b"changed"


@pytest.mark.parametrize("backend", ["on_sftp", "on_ftp"])
def test_a_server_takes_a_checkpoint_and_tells_its_time(request, backend):
    uri, behind = request.getfixturevalue(backend)
    tv.save_checkpoint(f"{uri}/run/model", {"w": np.arange(5)})
    assert tv.load_variable(f"{behind}/run", "w").tolist() == [0, 1, 2, 3, 4]
    times = [tv.gfile.stat(f"{each}/run/model.index").mtime_nsec / 1e9 for each in (uri, behind)]
    assert times[0] == pytest.approx(times[1], abs=2)


@pytest.mark.parametrize("backend", ["on_hub", "on_s3fs"])
@pytest.mark.parametrize(
    "new", [b"b" * (6 << 20), b"short", None], ids=["as long", "short", "gone"]
)
@pytest.mark.sweep(2)
def test_a_file_replaced_while_open_is_never_mixed(request, backend, new):
    uri, behind = request.getfixturevalue(backend)
    write(f"{behind}/file", b"a" * (6 << 20))
    filesystem, path = tv.resolve(f"{uri}/file")
    with filesystem.new_random_access_file(path) as file:
        assert file.read(0, 2) == b"aa"
        write(f"{behind}/file", new) if new else tv.gfile.remove(f"{behind}/file")
        with pytest.raises(errors.AbortedError):
            file.read((6 << 20) - 2, 2)


def test_a_model_on_the_hub_opens_by_its_name_and_revision(on_hub, tmp_path):
    with pytest.raises(errors.NotFoundError):
        tv.load_checkpoint("hf://owner/later")
    tv.save_checkpoint(tmp_path / "owner/later/model", {"w": 3})
    for uri in ("hf://owner/later", "hf://owner/later@main", "hf://owner/later@main/model"):
        assert tv.load_variable(uri, "w") == 3


def test_a_gated_model_and_a_wrong_password_are_named_for_what_they_are(on_hub, on_sftp, tmp_path):
    write(f"{tmp_path}/owner/gated/file", b"content")
    with pytest.raises(errors.PermissionDeniedError):
        read("hf://owner/gated/file")
    with pytest.raises(errors.UnauthenticatedError):
        tv.gfile.stat(on_sftp[0].replace("sesame", "wrong"))


def test_a_lost_connection_is_made_again(local_root):
    write(f"{local_root}/file", b"content")
    port = free_port()
    with serving("ftp", local_root, port) as root:
        assert read(f"{root}/file") == b"content"
    with pytest.raises(errors.OpError) as failure:
        read(f"{root}/file")
    assert not isinstance(failure.value, errors.DataLossError)
    with serving("ftp", local_root, port):
        assert read(f"{root}/file") == b"content"
