"""Sources that change under their copy, and what later syncs make of it."""

import os
import time

import pytest

from tests.files.support import contents, hooked, make


def replace_with_older(path, content):
    with open(f"{path}.new", "wb") as file:
        file.write(content)
    os.utime(f"{path}.new", (time.time() - 1000,) * 2)
    os.replace(f"{path}.new", path)


@pytest.mark.parametrize("command", ["sync", "cp -r", "mv"])
@pytest.mark.parametrize("moment", ["new_atomic_file", "append", "close"])
def test_a_source_replaced_during_its_copy_is_copied_again(tvfs, tmp_path, root, command, moment):
    make(f"{tmp_path}/s", {"a": b"old"})
    versions = [b"new"]

    def save(operation, path):
        if operation == moment and path.endswith("/a") and versions:
            replace_with_older(f"{tmp_path}/s/a", versions.pop())

    with hooked(save, root) as view:
        tvfs(*command.split(), tmp_path / "s", view(f"{root}/t"))
    assert contents(f"{root}/t") == {"a": b"new"}


def test_a_source_that_never_rests_leaves_the_old_copy(tvfs, tmp_path, memory_root):
    make(f"{tmp_path}/s", {"a": b"000"})
    make(memory_root, {"a": b"old copy"})

    def rewrite(operation, path):
        if operation == "append":
            replace_with_older(f"{tmp_path}/s/a", os.urandom(3))

    with hooked(rewrite) as view:
        result = tvfs("sync", tmp_path / "s", view(memory_root), status=1)
    assert "kept changing" in result.stderr
    assert contents(memory_root) == {"a": b"old copy"}


def test_a_growing_log_is_copied_as_far_as_it_went(tvfs, tmp_path, memory_root):
    make(f"{tmp_path}/s", {"log": b"."})

    def log(operation, path):
        if operation == "append":
            with open(tmp_path / "s/log", "ab") as file:
                file.write(b".")

    with hooked(log) as view:
        assert "growing" in tvfs("sync", tmp_path / "s", view(memory_root)).stderr
    assert contents(memory_root) == {"log": b"..."}
    tvfs("sync", tmp_path / "s", memory_root)
    assert contents(memory_root) == {"log": b"...."}


def test_between_disks_an_older_replacement_is_seen(tvfs, tmp_path):
    make(f"{tmp_path}/s", {"a": b"one"})
    os.utime(tmp_path / "s/a", (time.time() - 100,) * 2)
    tvfs("sync", tmp_path / "s", tmp_path / "t")
    replace_with_older(f"{tmp_path}/s/a", b"two")
    tvfs("sync", tmp_path / "s", tmp_path / "t")
    assert contents(f"{tmp_path}/t") == {"a": b"two"}
