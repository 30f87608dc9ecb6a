"""Damage gives the right values or one of our errors: never a wrong value or a shorter list."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint.formats.tensorflow import table
from tensorvfs.checkpoint.formats.tensorflow.messages import encode_shape, slice_key
from tensorvfs.checkpoint.model.boxes import Box, cover_fault
from tests.checkpoint import crafting, samples
from tests.checkpoint.crafting import edit_entry, setting
from tests.checkpoint.oracle import assert_same
from tests.fuzz import checkpoint_targets, model_targets
from tests.support.stores import upload, write


def contents(prefix):
    checkpoint = tv.load_checkpoint(prefix)
    names = checkpoint.get_variable_to_shape_map()
    return checkpoint.debug_string(), checkpoint.read(names)


def damaged_versions(content):
    for offset in range(len(content)):
        yield content[:offset]
        for bits in (1 << offset % 8, 0xFF):
            yield content[:offset] + bytes([content[offset] ^ bits]) + content[offset + 1 :]
    yield content + b"\0"


@pytest.mark.parametrize(
    ("sample", "file", "layout"),
    [
        ("v1", "model", None),
        ("v1", "model", {"per_block": 3, "snappy": True}),
        ("v1-sharded", "model-00001-of-00002", None),
        ("v2", "model.index", None),
        ("v2", "model.index", {"per_block": 3, "snappy": True}),
        ("v2", "model.data-00000-of-00001", None),
        ("object", "model.data-00000-of-00001", None),
    ],
    ids=str,
)
@pytest.mark.slow
def test_each_flipped_byte_and_each_truncation(tmp_path, memory_root, sample, file, layout):
    samples.copy_of(sample, tmp_path)
    if layout:
        crafting.rewrite_table(tmp_path / file, **layout)
    upload(tmp_path, memory_root)
    listing, arrays = contents(f"{memory_root}/model")
    content, refused = (tmp_path / file).read_bytes(), 0
    for version in damaged_versions(content):
        write(f"{memory_root}/{file}", version)
        try:
            found_listing, found = contents(f"{memory_root}/model")
        except errors.DataLossError as error:
            assert error.uri.endswith(file)
            refused += 1
        else:
            assert found_listing == listing
            for name, array in arrays.items():
                assert_same(found[name], array)
    assert refused > 2 * len(content)  # Only a footer's padding and the metaindex may pass.


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"size": 1 << 50}, "has 1125899906842624 bytes for 3"),
        ({"size": 1 << 50, "shape": encode_shape((1 << 48,))}, "cut short"),
        ({"offset": -1}, "offset -1"),
        ({"shard_id": 7}, "names shard 7 of 1"),
        ({"dtype": 7, "shape": encode_shape((1 << 40,))}, "bytes for 1099511627776 string"),
        ({"crc32c": 1}, r"00001: tensor 'bias' at offset 0 fails its checksum"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_entry_that_lies_fails_alone_and_before_allocating(tmp_path, fields, cause):
    prefix = samples.copy_of("v2", tmp_path)
    edit_entry(prefix, b"bias", setting(**fields))
    checkpoint = tv.load_checkpoint(prefix)
    with pytest.raises(errors.DataLossError, match=cause):
        checkpoint.get_tensor("bias")
    assert checkpoint.get_tensor("step") == 7


@pytest.mark.parametrize(
    ("key", "change", "kind", "cause"),
    [
        (b"", setting(num_shards=1 << 30), errors.DataLossError, "the limit is 99,999"),
        (b"", setting(endianness=5), errors.DataLossError, "byte order"),
        (
            b"",
            lambda header: setting(min_consumer=2)(header.version),
            errors.UnimplementedError,
            "newer",
        ),
        (b"bias", setting(shape=encode_shape((-1,))), errors.DataLossError, "tensor 'bias'"),
        (b"bias", setting(shape=encode_shape((0, 1 << 62))), errors.DataLossError, "too many"),
        (b"bias", setting(dtype=99), errors.UnimplementedError, "unknown99"),
        (b"bias", setting(shape=encode_shape((3,) + (1,) * 99)), errors.UnimplementedError, "axes"),
        (
            b"grid",
            lambda entry: entry.slices.pop(0),
            errors.DataLossError,
            r"no slice covers \[2:4, 0:",
        ),
        (
            b"grid",
            lambda entry: entry.slices.append(entry.slices[1]),
            errors.DataLossError,
            r"overlap in \[0:2, 0:1\]",
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_unsound_index_names_the_cause(tmp_path, key, change, kind, cause):
    prefix = samples.copy_of("v2", tmp_path)
    edit_entry(prefix, key, change)
    with pytest.raises(kind, match=cause):
        tv.load_checkpoint(prefix).read()


@pytest.mark.parametrize(("sample", "file"), [("v1", "model"), ("v2", "model.index")])
def test_a_listed_slice_that_is_not_stored(tmp_path, sample, file):
    prefix = samples.copy_of(sample, tmp_path)
    crafting.rewrite_table(
        tmp_path / file, lambda entries: entries.pop(slice_key(b"grid", [(2, 2), (0, 3)]))
    )
    with pytest.raises(errors.DataLossError, match=r"'grid'.*\[2:4, 0:3\]"):
        tv.load_variable(prefix, "grid")


def test_many_entries_over_the_same_bytes_cannot_multiply_the_memory(tmp_path):
    prefix = tv.save_checkpoint(tmp_path / "model", {"w": np.zeros(1000)})
    crafting.rewrite_table(f"{prefix}.index", lambda entries: entries.update({b"x": entries[b"w"]}))
    with pytest.raises(errors.DataLossError, match="shares its bytes"):
        tv.load_checkpoint(prefix).read()


def test_a_huge_index_is_refused_unread(tmp_path):
    with open(tmp_path / "model.index", "wb") as sparse:
        sparse.truncate(table.MAX_INDEX_BYTES + 1)
    before = tv.metrics.get("bytes_read")
    with pytest.raises(errors.DataLossError, match="1 GiB"):
        tv.load_checkpoint(tmp_path / "model")
    assert tv.metrics.get("bytes_read") - before < 10_000


@given(st.lists(st.tuples(*[st.integers(0, 2)] * 4), max_size=5))
def test_the_cover_check_agrees_with_counting(corners):
    boxes = [Box((a, b), (min(c + 1, 3 - a), min(d + 1, 3 - b))) for a, b, c, d in corners]
    counts = np.zeros((3, 3), int)
    for box in boxes:
        counts[box.slices()] += 1
    assert (cover_fault((3, 3), boxes) is None) == (counts == 1).all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("target", checkpoint_targets.TARGETS)
@pytest.mark.slow
def test_seeded_fuzzing_behind_the_checksums(target):
    generator = random.Random(0)
    outcomes = set()
    for _ in range(40 if target in model_targets.TARGETS else 300):
        edits = generator.randbytes(generator.choice([3, 3, 6, 12]))
        outcomes.add(checkpoint_targets.run(target, edits))
    assert outcomes == {"read", "refused"}
