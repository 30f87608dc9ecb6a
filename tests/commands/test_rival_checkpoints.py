"""After a copy that succeeds, the target opens as what was copied, whatever else was at work."""

import itertools
import random
import shutil
from functools import partial

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import tools
from tensorvfs.transfer import copy, move, sync
from tests.checkpoint.interleaving import CHANGES, Actor, stepped
from tests.commands import test_lone_shards as samples
from tests.commands.test_backups import tensors
from tests.commands.test_model_backups import model
from tests.files.support import contents, hooked, make
from tests.weights.samples import FIXTURES

V1 = FIXTURES.parent.parent / "checkpoint/fixtures"
MARKED = [samples.onnx_by_tensor, samples.split_gguf, samples.orbax, samples.pieces]
COMMANDS = {
    "sync": partial(sync, jobs=1),
    "cp": lambda source, target: copy(f"{source}/.", target, recursive=True, jobs=1),
    "mv": lambda source, target: move(f"{source}/.", target, jobs=1),
}


def built(folder, save, step):
    folder.mkdir(parents=True)
    save(folder, step)
    return folder


def values(path):
    """Return all that a path opens as, or None if it does not."""
    try:
        with tv.load_checkpoint(path) as checkpoint:
            return {name: np.asarray(each).tolist() for name, each in checkpoint.read().items()}
    except (errors.NotFoundError, errors.DataLossError, errors.InvalidArgumentError):
        return None


def two_saves(tmp_path, save):
    folders = [built(tmp_path / f"save{step}", save, step) for step in (1, 2)]
    return [contents(str(each)) for each in folders], [values(each) for each in folders]


class Race:
    """Two copies of different saves to one folder."""

    def __init__(self, root, saves, command, old):
        self.files, self.values = saves
        self.target, self.sources = f"{root}/target", [f"{root}/{name}" for name in "ab"]
        self.command, self.actors = command, []
        make(self.target, {"notes": b""} | old)
        for source, files in zip(self.sources, self.files, strict=True):
            make(source, files)
            self.actors.append(Actor(source, partial(COMMANDS[command], source, self.target)))

    def finish(self, actor):
        while actor.next:
            actor.step()

    def check(self):
        """Return the values that the target has in the end."""
        found, winners = values(self.target), []
        for actor, source, files, own in zip(
            self.actors, self.sources, self.files, self.values, strict=True
        ):
            if actor.failure:
                assert isinstance(actor.failure, errors.AbortedError), actor.failure
                assert contents(source) == files
            else:
                winners.append(own)
        assert found in (None, *winners)
        return found


@pytest.mark.parametrize("save", MARKED)
@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.sweep(4)
def test_a_copy_that_is_overtaken_at_any_change(tmp_path, memory_root, save, command):
    saves, aborted = two_saves(tmp_path, save), 0
    with stepped(memory_root) as root:
        for stall in itertools.count():
            race = Race(f"{root}/{stall}", saves, command, {})
            slow, fast = race.actors
            changes = 0
            while slow.next and (changes := changes + (slow.next[0] in CHANGES)) <= stall:
                slow.step()
            is_last = not slow.next
            race.finish(fast)
            assert not fast.failure and values(race.target) == race.values[1]
            race.finish(slow)
            race.check()
            aborted += bool(slow.failure)
            if is_last:
                break
    assert aborted


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("has_etags", [False, True])
@pytest.mark.parametrize("is_fresh", [False, True])
@pytest.mark.sweep(3)
def test_two_copies_in_any_order(tmp_path, memory_root, command, has_etags, is_fresh):
    saves = two_saves(tmp_path, samples.onnx_by_tensor)
    old = {} if is_fresh else contents(str(built(tmp_path / "old", samples.onnx_by_tensor, 3)))
    with stepped(memory_root, has_etags=has_etags) as root:
        for seed in range(12):
            race, chance = Race(f"{root}/{seed}", saves, command, old), random.Random(seed)
            while running := [each for each in race.actors if each.next]:
                actor = chance.choice(running)
                actor.step()
                while actor.next and chance.random() > (0.6 if actor.next[0] in CHANGES else 0.1):
                    actor.step()
            race.check()


def test_the_first_copy_to_finish_wins(tmp_path, local_root):
    saves = two_saves(tmp_path, samples.onnx_by_tensor)
    with stepped(local_root) as root:
        race = Race(f"{root}/race", saves, "mv", {})
        slow, fast = race.actors
        while slow.next[:2] != ("copy_file", "fc2"):
            slow.step()
        race.finish(fast)
        race.finish(slow)
        assert slow.failure and race.check() == race.values[1]


def saved_as(name, **layout):
    return lambda folder, step: tv.save_checkpoint(folder / name, tensors(step), **layout)


def fixture(path, name):
    return lambda folder, step: shutil.copy(path, folder / name)


def fixtures(path, pattern="*"):
    return lambda folder, step: [shutil.copy(each, folder) for each in path.glob(pattern)]


KINDS = {
    "run": lambda folder, step: tv.CheckpointDirectory(folder).save(tensors(step)),
    "v2": samples.tensorflow,
    "v1": fixture(V1 / "v1/model", "model.ckpt"),
    "v1 shards": fixtures(V1 / "v1-sharded"),
    "safetensors": saved_as("model.safetensors"),
    "shards": samples.hugging_face,
    "named shards": saved_as("best.safetensors", max_shard_size=1),
    "pickled shards": fixtures(FIXTURES / "hub", "pytorch*"),
    "torch": fixture(FIXTURES / "legacy.pt", "weights.pt"),
    "keras": fixture(FIXTURES / "model.keras", "model.keras"),
    "npz": saved_as("m.npz"),
    "flax": fixture(FIXTURES / "jax/state.msgpack", "state.msgpack"),
    "dcp": samples.distributed,
    "dcp pieces": samples.pieces,
    "orbax": samples.orbax,
    "gguf": samples.split_gguf,
    "onnx": samples.onnx,
}
WAYS = {
    "sync": sync,
    "cp": COMMANDS["cp"],
    "ckpt cp": lambda source, target: tools.copy_checkpoint(source, f"{target}/"),
}


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    """An older and a newer save of each kind."""
    root = tmp_path_factory.mktemp("kinds")
    return {
        kind: [built(root / kind / str(step), save, step) for step in (1, 2)]
        for kind, save in KINDS.items()
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", [*WAYS, "convert"])
def test_no_older_checkpoint_hides_a_copy(kinds, memory_root, way):
    """A folder with two models of equal standing does not open, and says which it has."""
    send = WAYS.get(way, lambda source, to: tools.convert(source, f"{to}/", overwrite=True))
    hidden, expected = [], {kind: values(folders[1]) for kind, folders in kinds.items()}
    for old, new in itertools.product(KINDS, ["npz"] if way == "convert" else KINDS):
        make(target := f"{memory_root}/{old}-{new}", before := contents(str(kinds[old][0])))
        try:
            send(kinds[new][1], target)
        except errors.FailedPreconditionError:
            assert contents(target) == before, (old, new)
            assert old != new or old == "v1 shards"
            continue
        try:
            tv.load_checkpoint(target).close()
        except errors.InvalidArgumentError as error:
            assert "name one of" in error.message
            continue
        if values(target) != expected[new]:
            hidden.append((old, new))
    assert not hidden


@pytest.mark.parametrize("pair", [("shards", "dcp"), ("orbax", "safetensors"), ("npz", "onnx")])
def test_a_folder_that_holds_both_is_copied(kinds, tmp_path, memory_root, pair):
    for step in (0, 1):
        source = tmp_path / str(step)
        for kind in pair:
            shutil.copytree(kinds[kind][step], source, dirs_exist_ok=True)
        sync(source, memory_root)
        assert values(memory_root) == values(source)


def test_what_a_filter_leaves_out_or_is_no_model_does_not_count(kinds, tmp_path, memory_root):
    make(memory_root, model(1))
    make(source := f"{tmp_path}/both", model(1) | contents(str(kinds["onnx"][0])))
    sync(source, memory_root, include="m.*")
    make(source := f"{tmp_path}/data", {"tokens.bin": b"not weights"})
    sync(source, memory_root)
    assert {"m.onnx", "tokens.bin"} < contents(memory_root).keys()


def test_an_export_is_synced_beside_a_model_that_has_changed(kinds, tmp_path, memory_root):
    make(memory_root, model(1))
    shutil.copytree(kinds["gguf"][1], source := tmp_path / "source")
    tv.save_checkpoint(
        source / "model.safetensors", {"other": np.ones(9)} | tensors(2), max_shard_size=1
    )
    sync(source, memory_root, include="*.gguf")
    assert contents(memory_root) == model(1) | contents(str(kinds["gguf"][1]))


@pytest.mark.parametrize("mishap", ["filter", "cut", "unreadable", "own part"])
def test_only_the_failure_of_its_own_files_keeps_an_export_unmarked(kinds, memory_root, mishap):
    source, target, first = (
        f"{memory_root}/source",
        f"{memory_root}/target",
        "m-00001-of-00002.gguf",
    )
    for step, folder in enumerate((target, source)):
        make(folder, contents(str(kinds["gguf"][step])) | contents(str(kinds["onnx"][step])))
    make(source, {"m.data": b"cut"} if mishap == "cut" else {"logs/a": b"a"})
    unreadable = {"unreadable": "target/logs/a", "own part": "target/m-00002-of-00002.gguf"}

    def hook(operation, path):
        if path.endswith(unreadable.get(mishap, "\0")) and operation in ("copy_file", "append"):
            raise errors.PermissionDeniedError("denied")

    with hooked(hook) as through, pytest.raises(errors.OpError):
        sync(through(source), through(target), exclude=["*.onnx"] if mishap == "filter" else [])
    expected = None if mishap == "own part" else values(kinds["gguf"][1])
    assert values(f"{target}/{first}") == expected
    assert values(f"{target}/m.onnx") == values(kinds["onnx"][mishap not in ("filter", "cut")])


@pytest.mark.parametrize("command", [["cp", "-r"], ["mv"]], ids=" ".join)
def test_all_of_an_orbax_folder_may_be_named(tvfs, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(samples.JAX / "ocdbt-2", "old")
    expected = values(shutil.copytree(samples.JAX / "ocdbt-3", "new"))
    tvfs(*command, "new/*", "old/")
    assert values("old") == expected


@pytest.mark.parametrize("is_taken", [False, True])
def test_a_renamed_model_does_not_take_the_data_of_another_save(tvfs, kinds, tmp_path, is_taken):
    old, new = kinds["onnx"]
    target = shutil.copytree(old, tmp_path / "target")
    if is_taken:
        from onnx import helper, save

        save(helper.make_model(helper.make_graph([], "g", [], [])), target / "new.onnx")
    before = contents(str(target))
    assert "another save" in tvfs("cp", new / "m.onnx", target / "new.onnx", status=1).stderr
    assert contents(str(target)) == before
    tvfs("cp", old / "m.onnx", target / "new.onnx")
    assert values(target / "new.onnx") == values(old)


@pytest.mark.parametrize("ending", ["", "/.metadata"])
def test_a_checkpoint_that_is_a_folder_is_not_told_to_take_a_name(tvfs, kinds, memory_root, ending):
    make(memory_root, model(1))
    result = tvfs("ckpt", "cp", kinds["dcp"][1], memory_root + ending, status=1)
    assert "another folder" in result.stderr and contents(memory_root) == model(1)


@pytest.mark.parametrize("command", ["cp", "mv"])
def test_a_config_stays_with_a_model_that_is_refused(tvfs, tmp_path, command):
    tv.save_checkpoint(tmp_path / "target/model.safetensors", tensors(1))
    make(source := f"{tmp_path}/source", files := model(2) | {"config.json": b"{}"})
    tvfs(command, f"{source}/*", tmp_path / "target", status=1)
    assert list(contents(f"{tmp_path}/target")) == ["model.safetensors"]
    assert contents(source) == files


@pytest.mark.parametrize("store", ["local", "s3", "gcs", "azure"])
def test_a_copy_by_itself_is_not_taken_for_a_rival(tmp_path, request, store):
    """A store tells the version of an upload, but not that of a copy on the server."""
    root = request.getfixturevalue(f"{store}_root")
    for turn, step in enumerate((1, 2, 2)):
        source = built(tmp_path / f"save{turn}", samples.onnx_by_tensor, step)
        sync(source, f"{root}/a")
        sync(f"{root}/a", f"{root}/b")
        COMMANDS["mv"](f"{root}/a", f"{root}/c")
        assert values(f"{root}/b") == values(f"{root}/c") == values(source)
