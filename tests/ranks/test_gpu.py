"""State on a CUDA device. As a program, this is one of two ranks that share it: ``RANK FOLDER``."""

import sys

import pytest

import tensorvfs as tv
from tests.ranks.test_real_jobs import finish, fsdp_job, started

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="Here is no GPU")


def state_on_gpu():
    torch.manual_seed(0)
    large = torch.rand(4096, 4096, device="cuda")
    odd = [
        large[::2, 1:].T,
        large.bfloat16(),
        large.to(torch.complex64).conj(),
        large[0, 0],
        large[:0],
    ]
    return {"large": large, "tied": large, "odd": odd, "on the host": torch.ones(3)}


def test_a_background_save_copies_at_once_and_into_the_same_pinned_memory(tmp_path):
    folder, addresses = tv.CheckpointDirectory(tmp_path), []
    for number in (1, 2):
        with torch.cuda.stream(torch.cuda.Stream()), torch.inference_mode(number == 1):
            state = state_on_gpu()
            folder.save_state(state, background=True)
        state["large"].data.zero_()
        buffers = folder._snapshot._pinned._buffers.values()
        assert all(each.is_pinned() for each in buffers if each.numel())
        addresses.append([each.data_ptr() for each in buffers])
        back = folder.load_state(expected := state_on_gpu())
        torch.testing.assert_close(back, expected, rtol=0, atol=0)
    assert addresses[0] == addresses[1] and back["tied"].data_ptr() == back["large"].data_ptr()


def test_other_ways_onto_the_device(tmp_path):
    import torch.distributed.checkpoint as dcp

    state = {"w": state_on_gpu()["large"]}
    prefix = tv.save_state(tmp_path / "s", state)
    torch.testing.assert_close(tv.runtime.torch.read(prefix, ["w"], device="cuda"), state)
    dcp.save(state, checkpoint_id=tmp_path / "dcp", no_dist=True)
    back = {"w": torch.zeros_like(state["w"])}
    dcp.load(back, storage_reader=tv.runtime.torch.StorageReader(tmp_path / "dcp"), no_dist=True)
    torch.testing.assert_close(back, state, rtol=0, atol=0)


def test_the_fsdp_example_resumes_on_nccl(tmp_path):
    def run(name, steps):
        with fsdp_job(tmp_path / name, steps, 1, tmp_path) as job:
            return finish(job)

    run("resumed", 20)
    ours, theirs = run("resumed", 40), run("whole", 40)
    assert "starting after step 20\n" in ours and ours[-3:] == theirs[-3:]


def test_two_ranks(tmp_path):
    with started((["-m", __name__, rank, tmp_path], {}) for rank in (0, 1)) as job:
        finish(job)
    assert torch.equal(tv.load_state(tmp_path)["rows"], state_on_gpu()["large"].cpu())


def one_of_two_ranks(rank, path):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    torch.distributed.init_process_group("gloo", f"file://{path}/meet", rank=rank, world_size=2)
    torch.cuda.set_device(0)
    mesh, whole = DeviceMesh("cuda", [0, 1]), state_on_gpu()["large"]

    def tree(*placements):
        spread = [
            distribute_tensor(whole.clone(), mesh, [p], src_data_rank=None) for p in placements
        ]
        return dict(zip(("rows", "copies"), spread, strict=True)) | {"plain": whole + 1}

    folder, state = tv.CheckpointDirectory(path), tree(Shard(0), Replicate())
    folder.save_state(state, background=True)
    for each in state.values():
        each.zero_()
    like = tree(Shard(1), Shard(0))
    like["copies"] = like["copies"].cpu()  # As FSDP offloads it.
    back = folder.load_state(like)
    for name in ("rows", "copies"):
        torch.testing.assert_close(back[name].to_local(), like[name].to_local(), rtol=0, atol=0)
    assert torch.equal(back["plain"], whole + 1)


if __name__ == "__main__":
    one_of_two_ranks(int(sys.argv[1]), sys.argv[2])
