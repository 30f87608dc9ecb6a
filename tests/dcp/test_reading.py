"""Folders that PyTorch's writers made, sound and damaged."""

import json
import os
import pickle
import random
import shutil
import warnings
from contextlib import suppress

import pytest
import torch
import torch.distributed.checkpoint as dcp

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import tools
from tensorvfs.checkpoint.commit.register import Register
from tensorvfs.checkpoint.frameworks.torch_tensors import share
from tensorvfs.loader.hosted import HostedReader
from tensorvfs.runtime.torch import StorageReader
from tests.dcp.ranks import WRITERS, cut, rows, save
from tests.files.support import hooked
from tests.support.stores import upload

pytestmark = pytest.mark.filterwarnings("ignore:.*(single process|first rank's files)")

TYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.float8_e4m3fn, torch.uint8]
W = torch.arange(4096.0).reshape(64, 64)


def same(one, two):
    copies = (each.clone(memory_format=torch.contiguous_format) for each in (one, two))
    as_bytes = [each.reshape(-1).view(torch.uint8).tolist() for each in copies]
    return (one.dtype, one.shape, as_bytes[0]) == (two.dtype, two.shape, as_bytes[1])


def two_ranks(folder, variant="plain", w=W):
    values = {} if variant == "hugging face" else {"step": 123456789}
    return save(folder, [{"w": piece, "b": w[0], **values} for piece in rows(w)], variant)


def flip(folder, content):
    """Flip a bit in the middle of these bytes, in the file that has them."""
    (file,) = (each for each in folder.glob("*.distcp") if content in each.read_bytes())
    damaged = bytearray(file.read_bytes())
    damaged[damaged.index(content) + len(content) // 2] ^= 1
    file.write_bytes(damaged)


@pytest.mark.parametrize("variant", WRITERS)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sweep(7)
def test_random_shardings_read_back_whole_sliced_and_resharded(variant, seed, tmp_path):
    chance, tensors = random.Random(f"{variant}{seed}"), {}
    torch.manual_seed(seed)
    states = [{} for _ in range(chance.randint(1, 5))]
    for name in map("layer.{}".format, range(8)):
        shape = [chance.choice([1, 2, 7, 20]) for _ in range(chance.randint(0, 3))]
        whole = (torch.randn(shape) * 9).to(chance.choice(TYPES))
        if "safe" not in variant and "face" not in variant:  # Those refuse other strides.
            whole = whole.permute(chance.sample(range(whole.ndim), whole.ndim))
        tensors[name], pieces = whole, cut(whole, chance, len(states))
        for state, piece in zip(chance.sample(states, len(pieces)), pieces, strict=False):
            state[name] = piece
    if variant != "hugging face":
        states[-1]["step"] = seed
    save(tmp_path, states, variant)

    with tv.load_checkpoint(tmp_path) as checkpoint:
        assert (checkpoint.format, set(checkpoint)) == ("dcp", set(tensors))
        for name, whole in tensors.items():
            for part in cut(whole, chance, 3) if whole.ndim else ():
                assert same(share(checkpoint[name][part.slices]), part.local)
        arrays = pickle.loads(pickle.dumps(checkpoint)).read()
        assert all(same(share(arrays[name]), whole) for name, whole in tensors.items())
        assert tools.verify(checkpoint).ok
    state = {name: cut(torch.zeros_like(w), chance, 3)[0] for name, w in tensors.items()}
    values = {} if variant == "hugging face" else {"step": None}
    dcp.load(loaded := state | values, storage_reader=StorageReader(tmp_path))
    assert all(same(part.local, tensors[name][part.slices]) for name, part in state.items())
    assert loaded.get("step", seed) == seed


@pytest.mark.parametrize("variant", ["plain", "no collectives", "hugging face"])
def test_a_data_file_stands_for_the_whole_checkpoint(variant, tmp_path):
    for file in two_ranks(tmp_path, variant).iterdir():
        with tv.load_checkpoint(file) as checkpoint:
            if file.name.startswith("__") and file.suffix == ".metadata":
                with pytest.raises(errors.UnimplementedError, match="only a piece"):
                    checkpoint.read(["w"])
            else:
                assert same(share(checkpoint["w"].numpy()), W)


def test_a_piece_of_safetensors_never_passes_for_the_tensor(tmp_path):
    first, second = sorted(two_ranks(tmp_path / "run", "hugging face").iterdir())
    shutil.copy(second, tmp_path / "renamed.safetensors")
    with pytest.raises(errors.DataLossError, match="one rank's pieces"):
        tv.load_checkpoint(tmp_path / "renamed.safetensors")
    first.rename(tmp_path / first.name)
    with pytest.raises(errors.DataLossError, match=r"no slice covers \[0:32"):
        tv.load_variable(second, "w")
    with pytest.warns(UserWarning, match="only the first rank's files"):
        tv.load_checkpoint(tmp_path / first.name).close()


def test_a_value_ahead_of_a_safetensors_header_is_explained(tmp_path):
    save(tmp_path, [{"w": piece, "step": 1} for piece in rows(W)], "hugging face")
    with pytest.raises(errors.DataLossError, match="no tensor was saved ahead"):
        tv.load_checkpoint(tmp_path)


def test_an_undistributed_save_and_an_export_are_plain_safetensors(tmp_path):
    dcp.save({"w": W}, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path / "hub")))
    tools.convert(two_ranks(tmp_path / "run"), tmp_path / "run/model.safetensors")
    for folder in ("hub", "run"):
        with tv.load_checkpoint(tmp_path / folder) as checkpoint:
            assert checkpoint.format == "safetensors"
            assert same(share(checkpoint["w"].numpy()), W)


def test_a_flipped_bit_fails_its_tensor_alone(tmp_path):
    flip(two_ranks(tmp_path), W[40].numpy().tobytes())
    (damage,) = tools.verify(tmp_path).damage
    assert (damage.kind, damage.tensor) == ("flipped bits", "w")
    assert same(share(tv.load_variable(tmp_path, "b")), W[0])
    with pytest.raises(dcp.CheckpointException, match="fails its checksum"):
        dcp.load({"w": torch.zeros_like(W)}, storage_reader=StorageReader(tmp_path))
    with pytest.raises(errors.DataLossError, match="fails its checksum"):
        tools.copy_checkpoint(tmp_path, tmp_path / "copy")
    assert not (tmp_path / "copy/.metadata").exists()


def test_a_flipped_bit_in_a_plain_value_is_found(tmp_path):
    flip(two_ranks(tmp_path), (123456789).to_bytes(4, "little"))
    assert [each.kind for each in tools.verify(tmp_path).damage] == ["flipped bits"]
    with pytest.raises(errors.DataLossError, match=r"'step'.*fails its checksum"):
        tv.load_state(tmp_path)
    with pytest.raises(dcp.CheckpointException, match="fails its checksum"):
        dcp.load({"step": 0}, storage_reader=StorageReader(tmp_path))


@pytest.mark.parametrize("variant", ["plain", "zstd"])
@pytest.mark.sweep(1)
def test_no_damage_to_a_data_file_gives_a_wrong_answer(variant, tmp_path):
    chance, w = random.Random(0), W[:2, :8]
    file = two_ranks(tmp_path, variant, w) / "__0_0.distcp"
    sound = file.read_bytes()
    for _ in range(150):
        damaged = bytearray(sound)
        damaged[chance.randrange(len(sound))] ^= 1 << chance.randrange(8)
        file.write_bytes(damaged[: chance.choice([None, None, chance.randrange(len(sound))])])
        try:
            state = tv.load_state(tmp_path)
        except errors.DataLossError:
            continue
        assert same(state["w"], w) and same(state["b"], w[0]) and state["step"] == 123456789


@pytest.mark.parametrize(
    ("variant", "lost"), [("plain", ".metadata"), ("no collectives", "__1.metadata")]
)
def test_an_unfinished_save_is_refused(variant, lost, tmp_path):
    (two_ranks(tmp_path, variant) / lost).unlink()
    with pytest.raises(errors.NotFoundError, match=f"has not finished, or has lost its {lost}"):
        tv.load_checkpoint(tmp_path)


def test_a_lost_file_fails_only_its_own_tensors(tmp_path):
    (save(tmp_path, [{"a": W}, {"b": W}]) / "__1_0.distcp").unlink()
    (damage,) = tools.verify(tmp_path).damage
    assert (damage.kind, damage.tensor) == ("missing shard", "b")


@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
@pytest.mark.parametrize("variant", ["plain", "zstd"])
def test_a_save_over_an_open_checkpoint_is_noticed(variant, tmp_path):
    with tv.load_checkpoint(two_ranks(tmp_path, variant, torch.ones(4, 4))) as checkpoint:
        two_ranks(tmp_path, variant, torch.ones(4, 4) * 2)
        with pytest.raises(errors.AbortedError):
            checkpoint.read()


class MCoreMetadata(dcp.Metadata):
    pass


def rewrite_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    (folder / ".metadata").write_bytes(pickle.dumps(change(metadata) or metadata))


def test_unknown_classes_are_tolerated_and_nothing_is_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    def change(metadata):
        return MCoreMetadata(**vars(metadata) | {"planner_data": [Payload()]})

    rewrite_metadata(two_ranks(tmp_path), change)
    dcp.load(state := {"w": torch.zeros_like(W)}, storage_reader=StorageReader(tmp_path))
    assert same(state["w"], W) and same(tv.load_state(tmp_path)["w"], W)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("relative_path", "../__0_0.distcp", "not the name of a file beside it"),
        ("transform_descriptors", ["stream.rot13/1"], "rot13.*cannot be undone"),
        ("offset", -1, "not a count"),
    ],
)
def test_what_the_metadata_must_not_say(field, value, message, tmp_path):
    def change(metadata):
        for info in metadata.storage_data.values():
            setattr(info, field, value)

    rewrite_metadata(two_ranks(tmp_path), change)
    with pytest.raises(errors.OpError, match=message):
        tv.load_variable(tmp_path, "w")


def test_a_rank_fetches_only_its_slices(tmp_path, monkeypatch):
    whole = torch.arange(4 << 20, dtype=torch.int32).reshape(4096, -1)
    two_ranks(tmp_path, w=whole)
    sizes, read_into = [], HostedReader.read_into
    monkeypatch.setattr(
        HostedReader, "read_into", lambda *given: sizes.append(len(given[2])) or read_into(*given)
    )
    piece = rows(torch.zeros_like(whole), 8)[5]
    dcp.load({"w": piece}, storage_reader=StorageReader(tmp_path))
    assert torch.equal(piece.local, whole[piece.slices])
    assert piece.local.nbytes <= sum(sizes) < 1.1 * piece.local.nbytes


def test_without_collectives_a_rank_gets_its_own_values(tmp_path):
    states = [{"w": piece, "seed": n, "own": W[n]} for n, piece in enumerate(rows(W))]
    reader = StorageReader(save(tmp_path, states, "no collectives"))
    state = {"w": torch.zeros_like(W), "seed": None, "own": torch.zeros(64)}
    planner, metadata = dcp.DefaultLoadPlanner(), reader.read_metadata()
    planner.set_up_planner(state, metadata)
    reader.set_up_storage_reader(metadata, False, rank=1)
    reader.read_data(planner.create_local_plan(), planner).wait()
    assert state["seed"] == 1 and same(state["own"], W[1]) and same(state["w"], W)


def test_the_reader_fills_tied_strided_and_planned_targets(tmp_path):
    class OneAtATime(dcp.DefaultLoadPlanner):
        def resolve_tensor(self, item):
            self.room = torch.empty(item.lengths)
            return self.room

        def commit_tensor(self, item, tensor):
            super().resolve_tensor(item).copy_(self.room)

    save(tmp_path, [dict.fromkeys("abc", piece) for piece in rows(W)])
    for planner in (dcp.DefaultLoadPlanner(), OneAtATime()):
        state = dict.fromkeys("ab", torch.zeros_like(W)) | {"c": torch.zeros_like(W).T}
        dcp.load(state, storage_reader=StorageReader(tmp_path), planner=planner)
        assert all(same(each, W) for each in state.values())


def test_the_reader_takes_other_formats_too(tmp_path):
    tv.save_checkpoint(tmp_path / "model.safetensors", {"a.w": W, "none": W[:0]})
    state = {"a": {"w": torch.zeros_like(W).double()}, "none": W[:0].clone()}
    dcp.load(state, storage_reader=StorageReader(tmp_path))
    assert same(state["a"]["w"], W.double())


@pytest.mark.parametrize("variant", ["plain", "no collectives", "hugging face"])
def test_ckpt_cp_copies_the_folder(variant, tmp_path, s3_root):
    source = two_ranks(tmp_path, variant)
    if variant == "plain":
        (source / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    assert tools.copy_checkpoint(source, f"{s3_root}/copy") == f"{s3_root}/copy"
    assert sorted(tv.gfile.listdir(f"{s3_root}/copy")) == sorted(os.listdir(source))
    assert same(tv.runtime.torch.read(f"{s3_root}/copy")["w"], W)
    with pytest.raises(errors.AlreadyExistsError):
        tools.copy_checkpoint(source, f"{s3_root}/copy", overwrite=False)


@pytest.mark.parametrize("job", ["copy", "sync", "move"])
def test_the_metadata_is_published_last(job, tmp_path, monkeypatch):
    source, target = two_ranks(tmp_path / "from/step"), tmp_path / "to/step"
    upload(source, root := f"memory://dcp-{job}/step")
    seen, swap = [], Register.swap
    monkeypatch.setattr(
        Register, "swap", lambda *given: seen.append(sorted(os.listdir(target))) or swap(*given)
    )
    keywords = {"recursive": True} if job == "copy" else {}
    getattr(tv.transfer, job)(root, target, **keywords)
    assert seen == [["__0_0.distcp", "__1_0.distcp"]]
    assert same(share(tv.load_variable(target, "w")), W)


@pytest.mark.parametrize("variant", ["plain", "no collectives", "safetensors"])
@pytest.mark.sweep(1)
def test_sync_replaces_an_earlier_save(variant, tmp_path, s3_root):
    for number in (1, 2):
        tv.transfer.sync(two_ranks(tmp_path / str(number), variant, W * number), s3_root)
        assert same(tv.runtime.torch.read(s3_root)["w"], W * number)


@pytest.mark.parametrize("variant", ["plain", "no collectives", "hugging face"])
def test_a_replacement_never_opens_as_a_mix(variant, tmp_path, memory_root):
    tv.transfer.sync(two_ranks(tmp_path / "1", variant, W), memory_root)
    seen = []

    def look(operation, path):
        with suppress(errors.OpError), warnings.catch_warnings(action="ignore"):
            seen.append(tv.runtime.torch.read(memory_root)["w"])

    with hooked(look) as view:
        tv.transfer.sync(two_ranks(tmp_path / "2", variant, W * 2), view(memory_root), jobs=1)
    look(None, None)
    assert same(seen[0], W) and same(seen[-1], W * 2)
    assert all(same(each, W) or same(each, W * 2) for each in seen)


@pytest.mark.parametrize("variant", ["plain", "no collectives", "hugging face"])
def test_a_save_that_lacks_a_rank_does_not_replace_a_whole_one(variant, tmp_path, memory_root):
    tv.transfer.sync(two_ranks(tmp_path / "1", variant, W), memory_root)
    source = two_ranks(tmp_path / "2", variant, W * 2)
    max([*source.glob("*.distcp"), *source.glob("*.safetensors")]).unlink()
    with pytest.raises(errors.FailedPreconditionError, match="stays"):
        tv.transfer.sync(source, memory_root)
    assert same(tv.runtime.torch.read(memory_root)["w"], W)


def test_the_tools_know_the_optimizer_and_the_plain_values(tmp_path):
    for step in (1, 2):
        optimizer = {"state": {"w": {"m": W}}, "param_groups": [{"lr": 0.1}]}
        save(tmp_path / str(step), [{"net": {"state": W}, "adam": optimizer, "step": step}])
    result = tools.edit(tmp_path / "1", tmp_path / "out.safetensors", strip_optimizer=True)
    assert list(tv.load_checkpoint(tmp_path / "out.safetensors")) == ["net.state"]
    assert "step" in result.skipped
    assert [each.name for each in tools.diff(tmp_path / "1", tmp_path / "2").values] == ["step"]


def test_deepspeed_is_named_and_its_placeholders_are_not_weights(tmp_path):
    file = tmp_path / "zero_pp_rank_0_mp_rank_00_model_states.pt"
    module = {"w": torch.empty(0), "buffer": W}
    torch.save({"module": module, "param_shapes": [{"w": W.shape}]}, file)
    with pytest.raises(errors.NotFoundError, match="a DeepSpeed ZeRO checkpoint"):
        tv.load_checkpoint(tmp_path)
    with pytest.raises(errors.InvalidArgumentError, match="ZeRO placeholder"):
        tools.convert(file, tmp_path / "out.safetensors")
    assert same(share(tv.load_variable(file, "module/buffer")), W)
