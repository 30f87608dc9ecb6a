"""Slices verify the blocks that they touch, and stale checksums are not taken for damage."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorvfs as tv
from tensorvfs.base.crc32c import crc32c, mask
from tensorvfs.checkpoint import tools
from tensorvfs.checkpoint.formats.tensorflow.messages import MESSAGES
from tensorvfs.checkpoint.formats.tensorflow.table import build_table, read_table
from tensorvfs.checkpoint.model.block_checksums import BLOCK_SIZE, BlockChecksums, BlockSummer
from tensorvfs.errors import DataLossError
from tests.checkpoint import oracle

ROW = 4000  # In bytes. It does not divide a block.
TABLE = np.random.default_rng(0).integers(0, 1 << 30, (300, ROW // 4), np.int32)
TENSORS = {"small": TABLE[:3] + 1, "table": TABLE}
SECOND_BLOCK = slice(BLOCK_SIZE // ROW, 2 * BLOCK_SIZE // ROW + 1)
"""The rows that touch it."""


@pytest.fixture(params=["model", "model.safetensors"])
def saved(request, tmp_path):
    return tv.save_checkpoint(tmp_path / request.param, TENSORS)


def flip(path, name, position):
    with tv.load_checkpoint(path) as checkpoint:
        (chunk,) = checkpoint._handle.source.chunks(name)
    content = bytearray((file := Path(path).with_name(chunk.file)).read_bytes())
    content[chunk.offset + position] ^= 1
    file.write_bytes(content)


@given(st.lists(st.sampled_from([0, 1, 999, BLOCK_SIZE - 1, BLOCK_SIZE]), max_size=4), st.data())
def test_any_run_of_blocks_has_the_crc_of_its_bytes(sizes, data):
    content, summer, size = TABLE.tobytes(), BlockSummer(), 0
    for each in [*sizes, data.draw(st.sampled_from([1, BLOCK_SIZE // 2]))]:
        summer.add(content[size : (size := size + each)])
    blocks = BlockChecksums(0, size, BLOCK_SIZE, summer.stored())
    assert len(blocks) == -(-size // BLOCK_SIZE)
    assert blocks.crc == crc32c(content[:size])
    run = range(data.draw(st.integers(0, len(blocks) - 1)), len(blocks))
    for offset, length, crc in [*blocks, blocks.joined(run)]:
        assert crc == crc32c(content[offset : offset + length])


INDICES = [
    *(0, -1, 100, SECOND_BLOCK.start - 1, SECOND_BLOCK.start, SECOND_BLOCK.stop - 1),
    *(SECOND_BLOCK.stop, [3, 290, 4], [3, 100, 290], np.s_[::149], np.s_[::100], np.s_[1:299]),
    *(np.s_[140:], np.s_[:60, 5:9], np.s_[:, 0], np.s_[200:, ::-7], np.s_[70, 3]),
]


def test_a_slice_fails_just_when_it_touches_the_damaged_block(saved):
    flip(saved, "table", BLOCK_SIZE + 50_000)
    with tv.load_checkpoint(saved) as checkpoint:
        for index in INDICES:
            rows = np.arange(300)[index[0] if isinstance(index, tuple) else index]
            if np.isin(rows, np.arange(300)[SECOND_BLOCK]).any():
                with pytest.raises(DataLossError, match="'table'"):
                    checkpoint["table"][index]
            else:
                assert np.array_equal(checkpoint["table"][index], TABLE[index])
    assert [each.kind for each in tools.verify(saved).damage] == ["flipped bits"]


@pytest.mark.parametrize(("name", "row"), [("small", 0), ("table", 280)])
def test_the_last_short_block_is_verified(saved, name, row):
    flip(saved, name, TENSORS[name].nbytes - 1)
    with pytest.raises(DataLossError):
        tv.load_checkpoint(saved)[name][row]


@pytest.mark.parametrize("name", ["w.npz", "w.pt"])
def test_without_blocks_no_slice_is_cut_from_a_tensor_that_has_failed(tmp_path, name):
    values = {"w": np.arange(200_000, dtype="f"), "sound": np.ones(200_000, "f")}
    if name == "w.npz":
        np.savez(tmp_path / name, **values)
    else:
        torch = pytest.importorskip("torch")
        tensors = {key: torch.from_numpy(each) for key, each in values.items()}
        torch.save(tensors | {"view": tensors["w"][:100_000]}, tmp_path / name)
    content = bytearray((tmp_path / name).read_bytes())
    content[content.index(values["w"][1:9].tobytes())] ^= 1
    (tmp_path / name).write_bytes(content)
    with tv.load_checkpoint(tmp_path / name) as checkpoint:
        with pytest.raises(DataLossError):
            checkpoint.get_tensor("w")
        for damaged in set(checkpoint) - {"sound"}:
            with pytest.raises(DataLossError):
                checkpoint[damaged][:2]
        assert checkpoint["sound"][:2].tolist() == [1, 1]


def test_stored_slices_have_blocks_of_their_own(tmp_path):
    saved = tv.save_checkpoint(tmp_path / "cut", {"table": TABLE}, max_shard_size=700_000)
    assert np.array_equal(tv.load_checkpoint(saved)["table"][100:250], TABLE[100:250])
    shard = tmp_path / "cut.data-00001-of-00002"
    shard.write_bytes(shard.read_bytes()[:-1] + b"\xff")
    assert np.array_equal(tv.load_checkpoint(saved)["table"][180], TABLE[180])
    with pytest.raises(DataLossError):
        tv.load_checkpoint(saved)["table"][290]


def test_a_dask_chunk_verifies_its_blocks(saved):
    pytest.importorskip("dask.array")
    from tensorvfs.runtime.dask import as_array

    flip(saved, "table", 0)
    array = as_array(tv.load_checkpoint(saved)["table"], chunks=(10, 500))
    assert np.array_equal(array[100:120].compute(), TABLE[100:120])
    with pytest.raises(DataLossError):
        array[20:30].compute()


def test_a_jax_shard_verifies_its_blocks(saved):
    pytest.importorskip("jax")
    pytest.importorskip("tests.runtime.test_jax")  # It sets the devices before their first use.
    import jax

    from tensorvfs.checkpoint.frameworks.jax_arrays import place

    class OneHost(jax.sharding.SingleDeviceSharding):
        def addressable_devices_indices_map(self, shape):
            return {jax.devices()[0]: np.s_[10:20, :]}

    flip(saved, "table", 0)
    with pytest.raises(DataLossError):
        place(tv.load_checkpoint(saved), {"table": OneHost(jax.devices()[0])})


def test_a_row_costs_one_block_in_one_request(s3_root):
    table = tv.load_checkpoint(tv.save_checkpoint(f"{s3_root}/model", {"table": TABLE}))["table"]
    table[0]
    tv.metrics.reset()
    assert np.array_equal(table[100], TABLE[100])
    assert (tv.metrics.get("bytes_read"), tv.metrics.get("requests")) == (BLOCK_SIZE, 1)


def test_a_v2_entry_with_new_values_under_old_blocks_is_sound(tmp_path):
    saved = tv.save_checkpoint(tmp_path / "model", {"table": TABLE})
    keys, values = read_table((index := tmp_path / "model.index").read_bytes())
    entry, new = MESSAGES["Entry"].FromString(values[1]), TABLE + 1
    assert entry.block_crcs
    entry.crc32c = mask(crc32c(new.tobytes()))
    index.write_bytes(build_table([(b"", values[0]), (keys[1], entry.SerializeToString())]))
    (tmp_path / "model.data-00000-of-00001").write_bytes(new.tobytes())
    assert np.array_equal(tv.load_checkpoint(saved)["table"][100], new[100])
    assert tools.verify(saved).ok


@pytest.mark.xdist_group("oracle")
def test_blocks_still_hold_after_tensorflow_has_merged_the_index(tf, tmp_path):
    parts = [tv.save_checkpoint(tmp_path / name, {name: TENSORS[name]}) for name in TENSORS]
    merged = str(tmp_path / "out" / "merged")
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=parts, destination_prefix=merged, delete_old_dirs=False
    )
    assert np.array_equal(oracle.restore(tf, merged, "table", "int32"), TABLE)
    flip(merged, "table", 0)
    assert np.array_equal(tv.load_checkpoint(merged)["table"][100], TABLE[100])
    with pytest.raises(DataLossError):
        tv.load_checkpoint(merged)["table"][1]


@pytest.mark.skipif(not os.environ.get("TF216_PYTHON"), reason="TF216_PYTHON is not set")
@pytest.mark.slow
def test_tensorflow_2_16_reads_an_index_with_blocks(tmp_path):
    saved = tv.save_checkpoint(tmp_path / "model", TENSORS, max_shard_size=700_000)
    script = (
        "import sys, numpy, tensorflow as tf\n"
        "numpy.save(sys.argv[1], tf.train.load_variable(sys.argv[1], 'table'))"
    )
    subprocess.run([os.environ["TF216_PYTHON"], "-c", script, saved], check=True)
    assert np.array_equal(np.load(f"{saved}.npy"), TABLE)


def resave_with_the_library(path, tensors):
    library = pytest.importorskip("safetensors.numpy")
    with library.safe_open(path, "np") as file:
        metadata = file.metadata()
    library.save_file(tensors, path, metadata)


def resave_by_hand(path, tensors):
    """As compactly as we do, and with every key in its place."""
    content = Path(path).read_bytes()
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    text = json.dumps(header, separators=(",", ":")).encode()
    data = b"".join(each.tobytes() for each in tensors.values())
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + data)


@pytest.mark.parametrize("resave", [resave_with_the_library, resave_by_hand])
def test_new_values_under_old_metadata_are_stale_and_not_damaged(tmp_path, resave):
    saved = tv.save_checkpoint(tmp_path / "model.safetensors", TENSORS)
    result = tools.verify(saved)
    assert (result.ok, result.has_stale_checksums, result.without_checksum) == (True, False, [])
    new = {"small": TENSORS["small"], "table": TABLE.copy()}
    new["table"][100, 0] ^= 1  # No different from a flipped bit, but for who wrote the header.
    resave(saved, new)
    oracle.assert_holds(tv.load_checkpoint(saved), new)
    assert np.array_equal(tv.load_checkpoint(saved)["table"][100], new["table"][100])
    result = tools.verify(saved)
    assert (result.ok, result.has_stale_checksums) == (True, True)
    assert result.without_checksum == list(new)

    tools.convert(saved, renewed := tmp_path / "renewed.safetensors")
    result = tools.verify(renewed)
    assert (result.ok, result.has_stale_checksums, result.without_checksum) == (True, False, [])
    assert dict(tv.load_checkpoint(renewed).metadata) == {"format": "pt"}
