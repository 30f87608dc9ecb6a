"""Whatever people have in hand opens, or gets an error that says what it is."""

import io
import pickle
import shutil
import threading
import zipfile
from itertools import islice

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import runs
from tests.checkpoint import samples
from tests.checkpoint.samples import FIXTURES
from tests.support.stores import upload, write


def save(prefix, value=1):
    return tv.save_checkpoint(prefix, {"v": value})


def value_at(path):
    return tv.load_checkpoint(path).get_tensor("v")


def state(folder, path):
    write(f"{folder}/checkpoint", f'model_checkpoint_path: "{path}"\n'.encode())


def test_every_name_of_a_v2_checkpoint(root):
    folder = f"{root}/run[1] é"
    save(f"{folder}/m[a].ckpt-5", 5)
    write(f"{folder}/m[a].ckpt-5.meta", b"graph")
    write(f"{folder}/notes", b"not a checkpoint" * 10)
    write(f"{folder}/._m[a].ckpt-5.index", b"left by macOS")
    suffixes = ["", "/", ".index", ".meta", ".data-00000-of-00001", ".data-?????-of-00001"]
    for path in [
        folder,
        f"{folder}/",
        f"{folder}/m*",
        *(f"{folder}/m[a].ckpt-5{s}" for s in suffixes),
    ]:
        assert value_at(path) == 5, path
    save(f"{folder}/other", 6)
    state(folder, "other")
    assert value_at(folder) == value_at(f"{folder}/checkpoint") == 6


def test_every_name_of_v1_shards(root):
    upload(FIXTURES / "v1-sharded", f"{root}/[run]")
    write(f"{root}/[run]/model.meta", b"graph")
    for name in (
        "",
        "model",
        "model.meta",
        "model-00001-of-00002",
        "model-?????-of-00002",
        "model-*",
    ):
        assert len(tv.load_checkpoint(f"{root}/[run]/{name}")) == len(samples.TENSORS), name


def test_a_missing_v1_shard_is_an_error_and_not_a_shorter_list(tmp_path):
    samples.copy_of("v1-sharded", tmp_path)
    (tmp_path / "model-00001-of-00002").unlink()
    with pytest.raises(errors.NotFoundError, match="00001-of-00002: this shard is missing"):
        tv.list_variables(tmp_path / "model-00000-of-00002")


def test_saved_model(root):
    save(f"{root}/export/variables/variables", 3)
    write(f"{root}/export/saved_model.pb", b"graph")
    assert {value_at(f"{root}/export{end}") for end in ("", "/saved_model.pb", "/variables")} == {3}
    write(f"{root}/frozen/saved_model.pb", b"graph")
    with pytest.raises(errors.NotFoundError, match="stores no variables"):
        tv.load_checkpoint(f"{root}/frozen/saved_model.pb")


def test_a_trailing_slash_picks_the_folder_over_the_prefix(root):
    save(f"{root}/model", 1)
    save(f"{root}/model/inner", 2)
    assert (value_at(f"{root}/model"), value_at(f"{root}/model/")) == (1, 2)


def test_several_candidates_are_listed(tmp_path):
    samples.copy_of("v1", tmp_path)
    save(tmp_path / "ckpt-1"), save(tmp_path / "ckpt-2")
    with pytest.raises(errors.InvalidArgumentError, match="name one of: ckpt-1, ckpt-2, model"):
        tv.load_checkpoint(tmp_path)
    with pytest.raises(errors.NotFoundError, match="that folder has ckpt-1, ckpt-2, model"):
        tv.load_checkpoint(tmp_path / "ckpt-3")
    (tmp_path / "ckpt-1.index").rename(tmp_path / "renamed")
    with pytest.raises(errors.NotFoundError, match=r"ckpt-1\.index is missing"):
        tv.load_checkpoint(tmp_path / "ckpt-1.data-00000-of-00001")
    with pytest.raises(errors.DataLossError, match=r"must end in \.index"):
        tv.load_checkpoint(tmp_path / "renamed")


def archive(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        for name in names:
            file.writestr(name, "{}")
    return buffer.getvalue()


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1\n"
FOREIGN = {
    "Git LFS pointer": LFS,
    "HTML": b"\n<!DOCTYPE html><html><body>404 Not Found</body></html>",
    "XML": b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>',
    "TorchScript": archive("m/data.pkl", "m/constants.pkl"),
    "Orbax": b'{"tree_metadata": {}}',
    "Python pickle": pickle.dumps({"w": [1.0]}, 2),
    "zip archive": archive("notes.txt"),
    "index of shards": b'{"metadata": {}, "weight_map": {"a": "m-00001-of-00002.pdparams"}}',
    "graph in text form": b'node {\n  name: "x"\n  op: "Placeholder"\n}\n' * 4,
    "empty": b"",
}


@pytest.mark.parametrize("kind", FOREIGN)
@pytest.mark.parametrize("name", ["weights", "weights.index", "w.safetensors", "w-00000-of-00001"])
def test_another_kind_of_file_is_named(tmp_path, name, kind):
    (tmp_path / name).write_bytes(FOREIGN[kind])
    with pytest.raises(
        errors.DataLossError, match=f"{name}: not a format that tensorvfs reads.*{kind}"
    ):
        tv.load_checkpoint(tmp_path / name)


@pytest.mark.parametrize("length", [1, 1000], ids=["longer than the shard", "shorter"])
def test_a_pointer_in_place_of_a_shard_is_named(tmp_path, length):
    prefix = save(tmp_path / "model", np.zeros(length))
    (tmp_path / "model.data-00000-of-00001").write_bytes(LFS)
    with pytest.raises(errors.DataLossError, match="Git LFS pointer"):
        value_at(prefix)


@pytest.mark.parametrize(
    "content",
    [
        'model_checkpoint_path: "modèle-1"'.encode(),
        b'model_checkpoint_path: "mod\\303\\250le-1"\r\nall_model_checkpoint_paths: "x"\r\n',
        "\ufeff# typed by hand\r\n\r\n  model_checkpoint_path:'modèle-1'  \r\n\r\n".encode(),
        'all_model_checkpoint_paths: "x"\rmodel_checkpoint_path: "modèle-1"\r'.encode(),
        'model_checkpoint_path: "C:\\\\Users\\\\me\\\\modèle-1"'.encode(),
        'model_checkpoint_path: "./old/folder/modèle-1"'.encode(),
    ],
)
def test_state_files_as_people_save_them(tmp_path, content):
    prefix = save(tmp_path / "modèle-1")
    (tmp_path / "checkpoint").write_bytes(content)
    assert (
        tv.latest_checkpoint(tmp_path)
        == tv.get_checkpoint_state(tmp_path).model_checkpoint_path
        == prefix
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        ('model_checkpoint_path: "a"'.encode("utf-16"), "not UTF-8"),
        (b'\nmodel_checkpoint_path: "a', "line 2"),
        (b'model_chekpoint_path: "a"', "model_chekpoint_path"),
        (b'all_model_checkpoint_paths: "a"', "no model_checkpoint_path"),
        (b'model_checkpoint_path: "C:\\0\\a"', "backslash"),
        (b"#" * (17 << 20), "16 MiB"),
        (LFS, "Git LFS"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_damaged_state_file_names_the_cause(tmp_path, content, cause):
    (tmp_path / "checkpoint").write_bytes(content)
    with pytest.raises(errors.DataLossError, match=cause):
        tv.latest_checkpoint(tmp_path)


def test_a_relative_path_wins_and_an_absolute_one_loses_to_the_checkpoint_beside(tmp_path):
    save(tmp_path / "other/ckpt", 1), save(tmp_path / "run/ckpt", 2)
    state(tmp_path / "run", "../other/ckpt")
    assert value_at(tmp_path / "run") == 1
    state(tmp_path / "run", tmp_path / "other/ckpt")
    assert value_at(tmp_path / "run") == 2
    (tmp_path / "run/ckpt.index").unlink()
    assert value_at(tmp_path / "run") == 1


def test_a_state_file_never_leads_to_another_scheme(tmp_path, memory_root):
    local, in_memory = save(tmp_path / "far/a"), save(f"{memory_root}/far/b")
    for folder, path in (
        (memory_root, local),
        (memory_root, f"file://{local}"),
        (tmp_path, in_memory),
    ):
        state(folder, path)
        with pytest.raises(errors.NotFoundError, match="which is not there"):
            tv.load_checkpoint(folder)
        assert tv.get_checkpoint_state(folder).model_checkpoint_path.startswith(str(folder))


def test_latest_is_none_only_on_a_new_run(root):
    assert tv.latest_checkpoint(root) is None
    assert tv.latest_checkpoint(f"{root}/new") is tv.get_checkpoint_state(f"{root}/new") is None
    save(f"{root}/pretrained")
    with pytest.warns(UserWarning, match="though it holds pretrained"):
        assert tv.latest_checkpoint(root) is None
    for number in (1, 10, 9):
        save(f"{root}/ckpt-{number}")
    folder = tv.CheckpointDirectory(root)
    assert tv.latest_checkpoint(root) == folder.latest_checkpoint == f"{root}/ckpt-10"
    assert folder.checkpoints == [f"{root}/ckpt-{number}" for number in (1, 9, 10)]
    save(f"{root}/best-3")
    with pytest.raises(errors.InvalidArgumentError, match="could mean 5 checkpoints"):
        tv.latest_checkpoint(root)
    state(root, "ckpt-2")
    with pytest.raises(errors.NotFoundError, match=r"'ckpt-2'.*the folder has best-3, ckpt-1"):
        tv.latest_checkpoint(root)


@pytest.mark.parametrize(
    "function", [tv.latest_checkpoint, tv.get_checkpoint_state, tv.load_checkpoint]
)
def test_a_store_that_is_not_there_is_an_error(function, s3_server, gcs_server):
    with pytest.raises(errors.UnimplementedError, match="nowhere"):
        function("nowhere://bucket/run")
    for scheme in ("s3", "gs"):
        with pytest.raises(errors.NotFoundError, match=r"bucket.*exist|no.*bucket"):
            function(f"{scheme}://absent-one/run")


def test_a_denied_state_file_is_an_error(tmp_path, monkeypatch):
    def deny(self, path):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(type(tv.resolve(tmp_path)[0].inner), "new_random_access_file", deny)
    with pytest.raises(errors.PermissionDeniedError):
        tv.latest_checkpoint(tmp_path)


def test_the_iterator_waits_through_a_missing_and_a_dangling_state_file(tmp_path):
    run = tmp_path / "run"
    steps = iter(
        [
            lambda: state(run, "a"),
            lambda: save(run / "a"),
            lambda: (save(run / "b"), state(run, "b")),
        ]
    )

    def act():
        step = next(steps, None)
        return step is None or (step() and False)

    seen = list(tv.checkpoints_iterator(run, timeout=0, timeout_fn=act))
    assert seen == [str(run / "a"), str(run / "b")]


def test_the_iterator_outlasts_an_outage_of_a_store_that_has_answered(tmp_path, monkeypatch):
    down = errors.UnavailableError("the store is down")
    answers = [down, "a", down, down, "b"]

    def poll(folder, name):
        if (answer := answers.pop(0) if answers else down) is down:
            raise down
        return answer

    monkeypatch.setattr(runs, "_latest_uri", poll)
    monkeypatch.setattr(runs, "_POLL_SECONDS", 0)
    with pytest.raises(errors.UnavailableError):
        next(tv.checkpoints_iterator(tmp_path))
    assert list(islice(tv.checkpoints_iterator(tmp_path), 2)) == ["a", "b"]
    answers.append("c")
    with pytest.raises(errors.UnavailableError):
        list(tv.checkpoints_iterator(tmp_path, timeout=0))


def test_the_iterator_polls(tmp_path):
    timer = threading.Timer(0.1, tv.CheckpointDirectory(tmp_path).save, [{"v": 1}])
    timer.start()
    assert next(tv.checkpoints_iterator(tmp_path, timeout=60)) == str(tmp_path / "ckpt-1")
    timer.join()


def test_an_open_checkpoint_outlasts_a_moved_link(tmp_path):
    save(tmp_path / "one/model", 1), save(tmp_path / "two/model", 2)
    (tmp_path / "best").symlink_to("one")
    checkpoint = tv.load_checkpoint(tmp_path / "best/model")
    (tmp_path / "best").unlink()
    shutil.move(tmp_path / "two", tmp_path / "best")
    assert checkpoint.get_tensor("v") == 1
