"""Orbax and Flax, on files that those libraries wrote. No test here imports them."""

import json
import pickle
import shutil
import struct
import subprocess
import sys

import cramjam
import msgpack
import numpy as np
import pytest
from click.testing import CliRunner

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.base.crc32c import crc32c
from tensorvfs.checkpoint import tools
from tensorvfs.checkpoint.formats.wire import varint
from tensorvfs.cli.main import tvfs
from tests.support.stores import upload
from tests.weights.jax_samples import JAX, KERNEL, LAYOUTS, TENSORS


def copy_of(layout, target):
    return shutil.copytree(JAX / layout, target)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def assert_holds_the_sample(path):
    with tv.load_checkpoint(path) as checkpoint:
        arrays = checkpoint.read()
        assert list(arrays) == list(TENSORS)
        for name, array in TENSORS.items():
            np.testing.assert_array_equal(arrays[name], array, strict=True)
            assert arrays[name].flags.writeable
        np.testing.assert_array_equal(checkpoint["params/kernel"][3::5, 10:20], KERNEL[3::5, 10:20])


def array_extension(array):
    return msgpack.ExtType(1, msgpack.packb([array.shape, array.dtype.name, array.tobytes()]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_read_on_every_scheme(layout, root):
    upload(JAX / layout, f"{root}/model")
    assert_holds_the_sample(f"{root}/model")


@pytest.mark.parametrize("layout", ["ocdbt-2", "files-3"])
def test_a_folder_that_cannot_be_listed_is_read(layout, monkeypatch, memory_root):
    def refuse(*arguments, **options):
        raise errors.UnimplementedError("it cannot list")

    upload(JAX / layout, memory_root)
    monkeypatch.setattr(type(tv.resolve(memory_root)[0]), "scan", refuse)
    assert_holds_the_sample(memory_root)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tools_work_and_it_travels(layout, tmp_path):
    checkpoint = pickle.loads(pickle.dumps(tv.load_checkpoint(JAX / layout)))
    assert checkpoint.format == "orbax"
    verdict = tools.verify(checkpoint)
    assert verdict.ok and "params/kernel" in verdict.without_checksum
    tools.edit(checkpoint, tmp_path / "m.safetensors", strip_optimizer=True)
    assert list(tv.load_checkpoint(tmp_path / "m.safetensors")) == ["params/kernel", "step"]
    assert tools.copy_checkpoint(JAX / layout, tmp_path / "copy") == str(tmp_path / "copy")
    assert_holds_the_sample(tmp_path / "copy")


@pytest.mark.parametrize(
    "command",
    ["ls", "ls --tree", "ls --json", "stats", "stats --html OUT", "verify", "convert OUT"],
)
def test_half_of_a_surrogate_pair_in_a_name_crashes_nothing(command, tmp_path):
    tree = copy_of("files-2", tmp_path / "model") / "_METADATA"
    tree.write_text(tree.read_text().replace('"key": "mu"', '"key": "\\ud800"'))
    assert "opt_state/0/\ufffd".encode() in tv.load_checkpoint(tree.parent).debug_string()
    verb, *flags = command.replace("OUT", str(tmp_path / "out")).split()
    result = CliRunner().invoke(tvfs, ["ckpt", verb, str(tree.parent), *flags])
    assert isinstance(result.exception, SystemExit | None)


def test_no_framework_is_imported():
    code = (
        f"import sys, tensorvfs as tv; tv.load_checkpoint({str(JAX / 'ocdbt-3')!r}).read(); "
        "assert not {'jax', 'orbax', 'tensorstore'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_load_state_gives_the_tree_and_fills_a_template():
    state = tv.load_state(JAX / "ocdbt-2")
    assert (state["step"], type(state["step"]), state["note"]) == (7, int, "é")
    assert isinstance(state["opt_state"], list) and state["opt_state"][1] is None
    template = {**state, "opt_state": tuple(state["opt_state"]), "step": 0}
    template["params"] = {"kernel": np.zeros_like(KERNEL)}
    for path in (JAX / "files-3", JAX / "state.msgpack"):
        filled = tv.load_state(path, like=template)
        assert isinstance(filled["opt_state"], tuple) and filled["step"] == 7
        np.testing.assert_array_equal(filled["params"]["kernel"], KERNEL)


def make_step(folder, *items):
    for item in items:
        copy_of("ocdbt-2", folder / item)
        for mark in ("_CHECKPOINT_METADATA", "commit_success.txt"):
            (folder / item / mark).replace(folder / mark)
    handlers = dict.fromkeys(items, "orbax.checkpoint.StandardCheckpointHandler")
    edit_json(folder / "_CHECKPOINT_METADATA", item_handlers=handlers)
    return folder


def test_a_step_is_its_only_tree_and_several_are_named_by_item(tmp_path):
    assert_holds_the_sample(make_step(tmp_path / "one", "state"))
    assert "ema/params/kernel" in tv.load_checkpoint(make_step(tmp_path / "two", "ema", "state"))
    assert tv.load_state(tmp_path / "two")["state"]["step"] == 7
    shutil.rmtree(tmp_path / "two/ema")
    with pytest.raises(errors.DataLossError, match="ema/_METADATA is missing"):
        tv.load_checkpoint(tmp_path / "two")


def test_diff_compares_json_items_and_custom_metadata(tmp_path):
    def step(name, data, **custom):
        folder = make_step(tmp_path / name, "state")
        (folder / "data").mkdir()
        (folder / "data/metadata").write_text(json.dumps(data))
        edit_json(folder / "_CHECKPOINT_METADATA", item_handlers=None, custom_metadata=custom)
        return folder

    first = step("first", {"pos": 0, "seed": 5}, run="a")
    assert tools.diff(first, step("reordered", {"seed": 5, "pos": 0}, run="a")).ok
    found = tools.diff(first, step("later", {"pos": 2, "seed": 5}, run="b")).values
    assert [(each.name, each.first, each.second) for each in found] == [
        ("custom_metadata/run", "'a'", "'b'"),
        ("data/pos", "0", "2"),
    ]
    with pytest.raises(errors.DataLossError, match="levels"):
        tools.diff(first, step("deep", {"pos": json.loads("[" * 300 + "]" * 300)}))


def test_an_unfinished_save_is_refused_as_a_step_and_as_an_item(tmp_path):
    temporary = make_step(tmp_path / "7.orbax-checkpoint-tmp-12", "default")
    uncommitted = make_step(tmp_path / "8", "default")
    (uncommitted / "commit_success.txt").unlink()
    assert_holds_the_sample(uncommitted)  # Older versions write that file only on GCS.
    edit_json(uncommitted / "_CHECKPOINT_METADATA", commit_timestamp_nsecs=None)
    for path in (temporary, temporary / "default", uncommitted, uncommitted / "default"):
        with pytest.raises(errors.DataLossError, match="not finished"):
            tv.load_checkpoint(path)


def test_the_root_of_a_run_gives_its_latest_finished_step(tmp_path):
    for step in ("9", "10", "11", "12.orbax-checkpoint-tmp"):
        make_step(tmp_path / step, "default")
    (tmp_path / "11/commit_success.txt").unlink()
    edit_json(tmp_path / "11/_CHECKPOINT_METADATA", commit_timestamp_nsecs=None)
    with pytest.warns(UserWarning, match="11 .*not finished"):
        assert tv.load_checkpoint(tmp_path).uri.rstrip("/").endswith("10")


def test_a_save_without_marks_counts_as_finished_except_on_gcs(tmp_path, gcs_root):
    old = make_step(tmp_path / "3", "default")
    (old / "commit_success.txt").unlink()
    (old / "_CHECKPOINT_METADATA").unlink()
    assert_holds_the_sample(old)
    upload(old, gcs_root)
    with pytest.raises(errors.DataLossError, match="not finished"):
        tv.load_checkpoint(gcs_root)


def test_a_missing_chunk_is_zeros_only_where_orbax_would_have_left_it_out(tmp_path):
    folder = copy_of("files-2", tmp_path / "model")
    (folder / "params.kernel/0.1").unlink()
    with pytest.raises(errors.DataLossError, match=r"params\.kernel/0\.1 is missing"):
        tv.load_checkpoint(folder).read()
    assert tv.load_variable(folder, "step") == 7
    edit_json(folder / "_METADATA", store_array_data_equal_to_fill_value=False)
    kernel = tv.load_variable(folder, "params/kernel")
    assert (kernel[:, :16] == KERNEL[:, :16]).all() and not kernel[:, 16:].any()


def test_a_checkpoint_that_is_saved_over_is_not_read_mixed(tmp_path):
    folder = copy_of("files-2", tmp_path / "model")
    checkpoint = tv.load_checkpoint(folder, fetch_ahead=0)
    (folder / "params.kernel/0.0").replace(folder / "params.kernel/0.1")
    with pytest.raises(errors.AbortedError):
        checkpoint["params/kernel"][:, 16:]


@pytest.mark.parametrize("size", [100, 64 << 20])
def test_a_chunk_must_decompress_to_its_own_size(size, tmp_path):
    folder = copy_of("files-2", tmp_path / "model")
    (folder / "params.kernel/0.0").write_bytes(bytes(cramjam.zstd.compress(bytes(size))))
    with pytest.raises(errors.DataLossError, match="1,536"):
        tv.load_variable(folder, "params/kernel")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"shape": [1 << 40, 32]}, errors.DataLossError, "limit of 2,000,000 chunks"),
        ({"shape": [1 << 40, 32], "chunks": [1 << 40, 16]}, errors.UnimplementedError, "limit"),
        ({"chunks": [1 << 40, 16]}, errors.DataLossError, "do not suit the shape"),
        ({"chunks": [0, 16]}, errors.DataLossError, "no shape"),
        ({"compressor": {"id": "blosc"}}, errors.UnimplementedError, "blosc float32"),
        ({"dtype": ">f4"}, errors.UnimplementedError, ">f4"),
    ],
)
def test_a_header_that_asks_too_much_is_refused(changes, error, message, tmp_path):
    folder = copy_of("files-2", tmp_path / "model")
    edit_json(folder / "params.kernel/.zarray", **changes)
    with pytest.raises(error, match=message):
        tv.load_variable(folder, "params/kernel")


def test_a_flipped_bit_in_the_ocdbt_is_caught(tmp_path):
    (node,) = (copy_of("ocdbt-2", tmp_path / "model") / "d").iterdir()
    node.write_bytes((content := node.read_bytes())[:50] + bytes([content[50] ^ 1]) + content[51:])
    with pytest.raises(errors.DataLossError, match="fails its checksum") as caught:
        tv.load_checkpoint(tmp_path / "model")
    assert caught.value.uri.endswith(node.name)


def framed(magic, body):
    start = bytes.fromhex(magic) + struct.pack("<Q", len(body) + 18) + b"\0\0" + body
    return start + struct.pack("<I", crc32c(start))


@pytest.mark.parametrize("path", ["../secret", "/secret", "d/../../secret", "..\\secret", "a::b"])
def test_no_path_leads_out_of_the_folder(path, tmp_path):
    folder = copy_of("ocdbt-2", tmp_path / "model")
    table = b"\1" + varint(len(path)) + b"\0" + path.encode()
    body = bytes(16) + b"\0\0\0\4\0" + table + b"\1\1\0\0\0\x20"
    (folder / "manifest.ocdbt").write_bytes(framed("0cdb3a2a", body))
    step = make_step(tmp_path / "step", "state")
    edit_json(step / "_CHECKPOINT_METADATA", item_handlers={path: "PyTreeHandler"})
    for each in (folder, step):
        with pytest.raises(errors.DataLossError, match="not a path inside its folder"):
            tv.load_checkpoint(each)


def test_the_oldest_layout_is_not_taken_for_a_state_file(tmp_path):
    folder = tmp_path / "model"
    shutil.copytree(JAX / "files-2/params.kernel", folder / "params.kernel")
    pair = msgpack.ExtType(4, msgpack.packb([array_extension(np.ones(2)), 0.5]))
    tree = {"params": {"kernel": "PLACEHOLDER://params.kernel"}, "pair": pair}
    (folder / "checkpoint").write_bytes(msgpack.packb(tree))
    state = tv.load_state(folder)
    np.testing.assert_array_equal(state["params"]["kernel"], KERNEL)
    assert (state["pair"][0].tolist(), state["pair"][1:]) == ([1, 1], (0.5,))
    with pytest.raises(errors.DataLossError, match="only a part of an Orbax checkpoint"):
        tv.load_checkpoint(folder / "checkpoint")


def test_flax_is_known_by_content_and_reads_only_what_is_asked(tmp_path):
    large = np.arange(1 << 20, dtype=np.float32)
    tree = {name: array_extension(large) for name in "abcd"}
    (tmp_path / "checkpoint_100").write_bytes(msgpack.packb(tree))
    before = tv.metrics.get("bytes_read")
    checkpoint = tv.load_checkpoint(tmp_path / "checkpoint_100")
    assert (checkpoint.format, checkpoint["d"][77]) == ("flax", 77)
    assert 0 < tv.metrics.get("bytes_read") - before < 1 << 20


def test_a_sharded_flax_model_opens_by_its_folder(tmp_path):
    homes = {
        f"{name}/w": f"flax_model-0000{n}-of-00002.msgpack" for n, name in ((1, "a"), (2, "b"))
    }
    for name, file in homes.items():
        (tmp_path / file).write_bytes(msgpack.packb({name[0]: {"w": array_extension(KERNEL)}}))
    (tmp_path / "flax_model.msgpack.index.json").write_text(json.dumps({"weight_map": homes}))
    assert list(tv.load_checkpoint(tmp_path).read()) == ["a/w", "b/w"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ((JAX / "state.msgpack").read_bytes()[:2000], "cut short"),
        ((JAX / "state.msgpack").read_bytes() + b"\0", "goes on after"),
        (b"\x81\xa1a" * 200 + b"\0", "100 levels"),
        (b"\x82\xa1a\1\xa1a\2", "repeated"),
        (b"\x81\xa1a\xdd\xff\xff\xff\xff", "cut short"),
    ],
    ids=range(5),
)
def test_damaged_msgpack_is_refused(content, message, tmp_path):
    (tmp_path / "m.msgpack").write_bytes(content)
    with pytest.raises(errors.DataLossError, match=message):
        tv.load_checkpoint(tmp_path / "m.msgpack")
