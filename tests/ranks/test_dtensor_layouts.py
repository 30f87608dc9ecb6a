"""Where we take a DTensor's values to lie, against where PyTorch puts them."""

import random
from contextlib import contextmanager

import pytest

import tensorvfs as tv
from tensorvfs import errors

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor  # noqa: E402
from torch.distributed.tensor.placement_types import _StridedShard  # noqa: E402
from torch.testing._internal.distributed.fake_pg import FakeStore  # noqa: E402


@contextmanager
def as_rank(rank, size):
    torch.distributed.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("grid", [(3,), (2, 3), (2, 2, 2)])
def test_every_rank_loads_the_piece_that_pytorch_gives_it(tmp_path, grid):
    chance, wholes, placements = random.Random(0), [], []
    for _ in range(30):
        shape = [chance.choice([1, 2, 5, 12, 13]) for _ in range(chance.randint(1, 3))]
        wholes.append(torch.rand(shape).to(chance.choice([torch.float32, torch.bfloat16])))
        axes = [chance.randrange(len(shape)) for _ in grid]
        kinds = [[Replicate(), Shard(a), Shard(a), _StridedShard(a, split_factor=2)] for a in axes]
        placements.append([chance.choice(each[: 3 + (not n)]) for n, each in enumerate(kinds)])
    prefix = tv.save_state(tmp_path / "s", wholes)
    for rank in range(size := torch.Size(grid).numel()):
        with as_rank(rank, size):
            mesh = init_device_mesh("cpu", grid)
            pairs = zip(wholes, placements, strict=True)
            likes = [distribute_tensor(w, mesh, each, src_data_rank=None) for w, each in pairs]
            backs = tv.load_state(prefix, likes, collective=False)
            for back, like in zip(backs, likes, strict=True):
                assert (back.placements, back.shape) == (like.placements, like.shape)
                assert back.to_local().flatten().tolist() == like.to_local().flatten().tolist()
                assert back.to_local().shape == like.to_local().shape or not like.to_local().numel()


def test_a_rank_reads_only_its_slices(tmp_path):
    prefix = tv.save_state(
        tmp_path / "s", {"w": (whole := torch.rand(4096, 1024)), "more": whole + 1}
    )
    with as_rank(1, 4):
        like = distribute_tensor(
            whole, init_device_mesh("cpu", (4,)), [Shard(0)], src_data_rank=None
        )
        tv.metrics.reset()
        tv.load_state(prefix, {"w": like}, partial=True, collective=False)
    assert tv.metrics.get("bytes_read") == pytest.approx(whole.nbytes / 4, rel=0.01)


def test_what_is_refused(tmp_path):
    prefix = tv.save_state(tmp_path / "s", {"w": torch.ones(2)})
    with as_rank(0, 2):
        mesh = init_device_mesh("cpu", (2,))
        sums = DTensor.from_local(torch.ones(2), mesh, [Partial()])
        odd = DTensor.from_local(torch.ones(3), mesh, [Shard(0)], shape=(4,), stride=(1,))
        spread = DTensor.from_local(torch.ones(1), mesh, [Shard(0)])
        for value, cause in ((sums, "partial sums"), (odd, "imply .2."), (spread, "together")):
            with pytest.raises(errors.InvalidArgumentError, match=f"'w'.*{cause}"):
                tv.save_state(tmp_path / "t", {"w": value}, collective=False)
        with pytest.raises(errors.InvalidArgumentError, match=r"w .*partial sums"):
            tv.load_state(prefix, {"w": sums}, collective=False)


def test_a_job_without_a_store_still_saves_from_one_rank(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.distributed.ProcessGroup, "get_group_store", lambda group: None)
    with as_rank(0, 2):
        assert tv.load_state(tv.save_state(tmp_path / "s", {"step": 1})) == {"step": 1}
        with pytest.raises(errors.UnimplementedError, match="key-value store"):
            tv.save_state(tmp_path / "s", tv.PerRank(1))
