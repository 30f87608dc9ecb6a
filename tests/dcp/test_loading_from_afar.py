"""``StorageReader`` on a store, where small chunks come with their neighbours."""

import os

import pytest
import torch
import torch.distributed.checkpoint as dcp

import tensorvfs as tv
from tensorvfs.plugins.http.client import Client
from tensorvfs.runtime.torch import StorageReader
from tests.dcp.ranks import WRITERS, rows, save
from tests.dcp.test_reading import W, flip, same, two_ranks
from tests.support.stores import upload

pytestmark = pytest.mark.filterwarnings("ignore:.*(single process|first rank's files)")


class OwnPlanner(dcp.DefaultLoadPlanner):
    """Like a target on a GPU, it keeps the reader from filling the model in place."""


@pytest.mark.parametrize("variant", WRITERS)
def test_every_kind_of_chunk_arrives(variant, tmp_path, gcs_root):
    tensors = {"w": W, "half": W.bfloat16(), "flags": W > 9, "scalar": torch.tensor(3)}
    if variant == "plain":
        tensors["large"] = torch.arange(9 << 18, dtype=torch.int32).reshape(2, -1)
        tensors |= {"turned": W.T, "conjugate": (W * 1j).conj()}
    upload(save(tmp_path, [tensors], variant), gcs_root)
    for planner in (None, OwnPlanner()):
        state = {name: torch.zeros(each.shape, dtype=each.dtype) for name, each in tensors.items()}
        state["w"] = rows(state["w"])[1]
        dcp.load(state, storage_reader=StorageReader(gcs_root), planner=planner)
        assert same(state.pop("w").local, W[32:])
        assert all(torch.equal(each, tensors[name]) for name, each in state.items())


@pytest.mark.parametrize("planner", [dcp.DefaultLoadPlanner, OwnPlanner])
def test_many_chunks_take_one_request(planner, tmp_path, gcs_root, monkeypatch):
    tensors = {f"w{n}": torch.full((300_000,), float(n)) for n in range(6)}
    upload(save(tmp_path, [tensors]), gcs_root)
    state = {name: torch.ones_like(each) for name, each in tensors.items()}
    requests, exchange = [], Client._exchange
    monkeypatch.setattr(
        Client, "_exchange", lambda *given: requests.append(given[1]) or exchange(*given)
    )
    dcp.load(state, storage_reader=StorageReader(gcs_root), planner=planner())
    # The metadata is opened, read and confirmed. The data file is opened, and read in one request.
    names = sorted(each.path.rpartition("%2F")[2] for each in requests)
    assert names == [".metadata"] * 3 + ["__0_0.distcp"] * 2
    assert all(torch.equal(each, tensors[name]) for name, each in state.items())


@pytest.mark.parametrize("fault", ["fails its checksum", "cut short", "is missing", "replaced"])
def test_a_fault_is_told(fault, tmp_path, gcs_root):
    folder = two_ranks(tmp_path / "1")
    if fault == "fails its checksum":
        flip(folder, W[40].numpy().tobytes())
    elif fault == "cut short":
        os.truncate(folder / "__1_0.distcp", 3000)
    elif fault == "is missing":
        os.unlink(folder / "__1_0.distcp")
    upload(folder, gcs_root)
    reader, planner = StorageReader(gcs_root), dcp.DefaultLoadPlanner()
    planner.set_up_planner({"w": torch.zeros_like(W)}, reader.read_metadata())
    if fault == "replaced":
        tv.transfer.sync(two_ranks(tmp_path / "2", w=W * 2), gcs_root)
    with pytest.raises(tv.errors.OpError, match=fault):
        reader.read_data(planner.create_local_plan(), planner)
