"""What has to be alike on every platform, and takes work on Windows."""

import os
import shutil
import stat
import subprocess
import sys
import time

import certifi
import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.base.threads import run_all
from tests.servers.tls import certificate
from tests.servers.web import Handler, serving
from tests.support.command import tvfs
from tests.support.shared import PROJECT
from tests.support.stores import read, write

READER = """
import sys, tensorvfs as tv
with tv.load_checkpoint(sys.argv[1]) as checkpoint:
    print(checkpoint["a"][0], flush=True)
    sys.stdin.readline()
    try:
        print(checkpoint["b"][-1])
    except tv.errors.AbortedError:
        print("aborted")
"""


def tensors(value):
    return {"a": np.full(500_000, value), "b": np.full(500_000, value)}


def while_another_process_reads(path, change):
    command = [sys.executable, "-c", READER, path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as reader:
        assert reader.stdout.readline() == "1\n"
        change()
        assert reader.communicate("\n")[0] in ("1\n", "aborted\n")


@pytest.mark.parametrize("name", ["model", "model.safetensors", "model.npz"])
def test_a_checkpoint_is_replaced_while_it_is_open(tmp_path, name):
    def replace():
        for value in (2, 3):
            tv.save_checkpoint(path, tensors(value))
            assert tv.load_variable(path, "b")[-1] == value

    tv.save_checkpoint(path := tmp_path / name, tensors(1))
    count = len(os.listdir(tmp_path))
    while_another_process_reads(path, replace)
    assert sum(".tvfs-" in each for each in os.listdir(tmp_path)) == 0
    assert len(os.listdir(tmp_path)) <= count + 2


def test_a_checkpoint_is_pruned_while_it_is_open(tmp_path):
    def prune():
        folder.save(tensors(2), 2)
        assert not [name for name in tv.gfile.listdir(tmp_path) if name.startswith("ckpt-1")]

    folder = tv.CheckpointDirectory(tmp_path, 1)
    while_another_process_reads(folder.save(tensors(1), 1), prune)
    assert tv.load_variable(tmp_path, "a")[0] == 2


def test_a_name_is_free_as_soon_as_its_open_or_read_only_file_is_deleted(tmp_path):
    filesystem, path = tv.resolve(tmp_path / "file")
    write(path, b"old")
    os.chmod(path, stat.S_IREAD)
    with filesystem.new_random_access_file(path) as old:
        filesystem.delete_file(path)
        with filesystem.new_atomic_file(path, if_absent=True) as new:
            new.append(b"new")
        assert (old.read(0, 3), read(path)) == (b"old", b"new")
    assert os.listdir(tmp_path) == ["file"]


def test_a_file_that_is_replaced_while_open_is_never_missing(tmp_path):
    def work(is_writer):
        for _ in range(150):
            with filesystem.new_random_access_file(path):
                assert "file" in filesystem.get_children(str(tmp_path).replace(os.sep, "/"))
                if is_writer:
                    filesystem.new_atomic_file(path).close()

    filesystem, path = tv.resolve(tmp_path / "file")
    write(path, b"")
    run_all(work, [True, False, False], 3)


def test_a_version_changes_also_if_length_and_time_are_put_back(tmp_path):
    filesystem, path = tv.resolve(tmp_path / "file")
    versions = set()
    for content in (b"one", b"two"):
        time.sleep(0.05)  # The disk's clock is coarse.
        write(path, content)
        filesystem.set_mtime(path, 10**18)
        with filesystem.new_random_access_file(path) as file:
            assert file.stat() == filesystem.stat(path)
            versions.add(file.stat().version)
    assert len(versions) == 2


@pytest.mark.parametrize("encoding", ["", "cp1252", "utf-16"])
@pytest.mark.sweep(1)
def test_output_suits_a_pipe_of_any_encoding(tmp_path, encoding):
    (tmp_path / "模型-é").write_bytes(b"a\nb")
    example, env = PROJECT / "examples/checkpoint", os.environ | {"PYTHONIOENCODING": encoding}
    for *words, place in ("tree", tmp_path), ("find", tmp_path), ("ckpt", "stats", example):
        output = tvfs(*words, place, env=env, text=False, check=0).stdout
        text = output.decode(encoding or "utf-8")
        assert "\n" in text and "\r" not in text
        if place == tmp_path:
            assert "模型-é".encode(encoding or "utf-8", "backslashreplace")[2:] in output
    assert tvfs("cat", tmp_path / "模型-é", env=env, text=False).stdout == b"a\nb"


class Content(Handler):
    def answer(self, body):
        self.reply(200, {}, b"content")


@pytest.mark.parametrize("form", ["file", "folder"])
@pytest.mark.sweep(1)
def test_only_ca_bundle_makes_a_private_authority_trusted(tmp_path, form):
    bundle = shutil.copy(certificate().public, tmp_path / "autorité.pem")
    if form == "folder" and os.name != "nt":
        if not shutil.which("openssl"):
            pytest.skip("openssl names the certificates in a folder")
        subprocess.run(["openssl", "rehash", tmp_path], check=True)
    (tmp_path / "empty").mkdir()
    with serving(Content, certificate().server) as origin:
        for untrusting in (None, certifi.where(), str(tmp_path / "empty")):
            tv.configure(origin, ca_bundle=untrusting, retries=0)
            with pytest.raises(errors.UnauthenticatedError, match="not trusted"):
                read(f"{origin}/a")
        tv.configure(origin, ca_bundle=str(bundle if form == "file" else tmp_path))
        assert read(f"{origin}/a") == b"content"
        elsewhere = origin.replace("127.0.0.1", "localhost")  # The certificate lacks this name.
        tv.configure(elsewhere, ca_bundle=str(bundle), retries=0)
        with pytest.raises(errors.UnauthenticatedError, match="not trusted"):
            read(f"{elsewhere}/a")
        tv.configure(elsewhere, verify_tls=False)
        assert read(f"{elsewhere}/a") == b"content"
    tv.unregister_filesystem("https")
