"""Each operation of a save fails, or is cut off by a power loss, in turn."""

import itertools
import os
from contextlib import suppress
from datetime import timedelta
from functools import partial

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import tasks, tools
from tensorvfs.testing import Crash, FaultyFilesystem
from tests.checkpoint.test_writer import files_of, names_in
from tests.stress import kill_saves
from tests.support.minimal_plugins import registered
from tests.support.stores import read


def tensors(value):
    return {"a": np.full(4, value), "b": np.full(4, value)}


def stream(prefix, value):
    with tv.CheckpointWriter(prefix, max_shard_size=32) as writer:
        for name, array in tensors(value).items():
            writer.add(name, array)


def value_at(path):
    (value,) = set(np.concatenate(list(tv.load_checkpoint(path).read(["a", "b"]).values())))
    return value


SAVES = {
    "whole": lambda folder, value: tv.save_checkpoint(f"{folder}/model", tensors(value)),
    "streamed": lambda folder, value: stream(f"{folder}/model", value),
    "rotated": lambda folder, value: tv.CheckpointDirectory(folder, 1).save(tensors(value)),
}
LAYOUT_CHANGES = {"to shards": (None, 32), "shards": (32, 32), "to one file": (32, None)}

STORES = ("s3", "gcs", "azure")
ON_AZURITE = {("whole", "fail"), ("rotated", "crash")}


@pytest.fixture
def faulty(root, monkeypatch):
    """The wrapper, and the root's URI through it."""
    monkeypatch.setattr(tasks, "THREADS", 1)  # So that a number is the same operation each time.
    inner, path = tv.resolve(root)
    wrapper = FaultyFilesystem(inner.inner)
    with registered("faulty", lambda options: Unprefixed(wrapper)):
        yield wrapper, f"faulty://{path}"


class Unprefixed(tv.filesystem_api.FilesystemWrapper):
    """The local plugin would read ``faulty://`` as it does ``file://``."""

    def translate_name(self, uri):
        return uri.removeprefix("faulty://")

    def format_uri(self, scheme, path):
        return f"faulty://{path}"


@pytest.mark.parametrize(
    "root",
    ["local", "memory", *(pytest.param(name, marks=pytest.mark.slow) for name in STORES)],
    indirect=True,
)
@pytest.mark.parametrize("strike", ["fail", "crash"])
@pytest.mark.parametrize("style", SAVES)
@pytest.mark.sweep(3)
def test_the_old_or_the_new_checkpoint_stands_and_the_next_save_works(root, faulty, style, strike):
    if root.startswith("az:") and (style, strike) not in ON_AZURITE and not os.getenv("STRESS"):
        pytest.skip("Azurite is slow, so `make stress` runs this one")
    (wrapper, through), save = faulty, SAVES[style]
    save(f"{root}/trial", 1)
    save(f"{through}/trial", 2)
    operations, outcomes = list(wrapper.operations), set()
    writing = {"close", "rename_file", "delete_files"}
    for number, after in itertools.product(range(len(operations)), (False, True)):
        if after and operations[number][0] not in writing:
            continue  # The same as a strike before the next one.
        name = f"{number}-{after}"
        save(f"{root}/{name}", 1)
        wrapper.recover()
        getattr(wrapper, strike)(number, after=after)
        has_returned = False
        with suppress(errors.ResourceExhaustedError, Crash):
            save(f"{through}/{name}", 2)
            has_returned = True
        wrapper.recover()

        value = value_at(f"{root}/{name}")
        assert value in ({2} if has_returned else {1, 2}), operations[number]
        outcomes.add(value)
        if strike == "fail" and value == 1 and style != "rotated":
            assert names_in(f"{root}/{name}") == files_of(2 if style == "streamed" else 1), (
                operations[number]
            )
        save(f"{root}/{name}", 3)
        assert value_at(f"{root}/{name}") == 3
        if style != "rotated":
            tools.collect_garbage(f"{root}/{name}", older_than=timedelta(0))
            count = tv.load_checkpoint(f"{root}/{name}").num_shards
            assert names_in(f"{root}/{name}") == files_of(count)
    assert outcomes == {1, 2}


@pytest.mark.parametrize(
    "root",
    ["local", "memory", *(pytest.param(name, marks=pytest.mark.slow) for name in STORES)],
    indirect=True,
)
@pytest.mark.parametrize("job", ["save", "ckpt cp", "sync"])
@pytest.mark.parametrize("change", LAYOUT_CHANGES)
@pytest.mark.sweep(3)
def test_a_kill_leaves_the_old_or_the_new_model_of_either_layout(
    root, faulty, tmp_path, job, change
):
    is_sample = list(LAYOUT_CHANGES).index(change) == ["ckpt cp", "sync", "save"].index(job)
    if "://" in root and not (root.startswith("memory") or is_sample or os.getenv("STRESS")):
        pytest.skip("stores are slow, so `make stress` runs this one")
    (wrapper, through), (old, new) = faulty, LAYOUT_CHANGES[change]
    source = tv.save_checkpoint(tmp_path / "new/model.safetensors", tensors(2), max_shard_size=new)

    def replace(name, strike=lambda: None):
        tv.save_checkpoint(f"{root}/{name}/model.safetensors", tensors(1), max_shard_size=old)
        wrapper.recover()
        strike()
        target = f"{through}/{name}/model.safetensors"
        with suppress(Crash):
            if job == "save":
                tv.save_checkpoint(target, tensors(2), max_shard_size=new)
            elif job == "ckpt cp":
                tools.copy_checkpoint(source, target)
            else:
                tv.transfer.sync(tmp_path / "new", f"{through}/{name}", jobs=1)
        operations = list(wrapper.operations)
        wrapper.recover()
        return operations, value_at(f"{root}/{name}")

    operations, outcomes = replace("trial")[0], set()
    changing = ("close", "rename", "link", "delete")
    for number, operation in enumerate(operations):
        if operation[0].startswith(changing):
            outcomes.add(replace(number, partial(wrapper.crash, number))[1])
            tv.transfer.sync(tmp_path / "new", f"{root}/{number}", delete=True)
            assert tv.transfer.diff(tmp_path / "new", f"{root}/{number}", checksum=True).ok
    assert 1 in outcomes and outcomes <= {1, 2}


def test_a_crash_drops_the_bytes_that_were_not_synced(local_root):
    inner, path = tv.resolve(local_root)
    wrapper = FaultyFilesystem(inner)
    with wrapper.new_writable_file(f"{path}/log") as file:
        file.append(b"kept")
        file.sync()
        file.append(b"lost")
    with wrapper.new_atomic_file(f"{path}/hasty") as file:
        file.append(b"lost")
    wrapper.crash(len(wrapper.operations))
    for _ in range(2):
        with pytest.raises(Crash):
            wrapper.stat(path)
    wrapper.recover()
    assert (read(f"{path}/log"), read(f"{path}/hasty")) == (b"kept", b"")


def test_a_commit_that_got_no_answer_keeps_its_shards(root, faulty):
    wrapper, through = faulty
    SAVES["whole"](f"{through}/trial", 1)
    commit = wrapper.operations.index(("close", f"{tv.resolve(root)[1]}/trial/model.index"))
    wrapper.recover()
    wrapper.fail(commit, errors.UnavailableError("timed out"))
    with pytest.raises(errors.UnavailableError):
        SAVES["whole"](f"{through}/run", 1)
    assert names_in(f"{root}/run") == files_of(1)[:1]


@pytest.mark.slow
def test_a_few_real_kills(tmp_path):
    assert kill_saves.run(f"{tmp_path}/model", kills=4, check=lambda prefix, step: None).saves >= 4
