"""No saved value hides behind another's name, and no format loads what only another needs."""

import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs.checkpoint import tools
from tests.weights.samples import FIXTURES


def differences(save, tmp_path, one, two):
    for name, value in (("one", one), ("two", two)):
        save(value, tmp_path / name)
    found = tools.diff(tmp_path / "one", tmp_path / "two").values
    return [(each.name, each.first, each.second) for each in found]


def test_diff_sees_both_flax_values_whose_paths_read_alike(tmp_path):
    msgpack = pytest.importorskip("msgpack", reason="it writes the files")
    w = msgpack.ExtType(1, msgpack.packb([[1], "int8", b"\1"]))

    def save(value, path):
        path.write_bytes(msgpack.packb({"w": w, "a/b": value, "a": {"b": 0}}))

    assert differences(save, tmp_path, 1, 2) == [("a/b", "1", "2")]


def test_diff_sees_a_key_named_as_a_state_dicts_versions(tmp_path):
    torch = pytest.importorskip("torch", reason="PyTorch writes the files")
    state = torch.nn.Linear(1, 1).state_dict()

    def save(value, path):
        state._metadata[""]["version"] = value
        torch.save({"model": state, "_metadata": {"epoch": value}}, path)

    assert differences(save, tmp_path, 1, 2) == [("_metadata/epoch", "1", "2")]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_diff_sees_both_dcp_values_whose_names_read_alike(tmp_path):
    torch = pytest.importorskip("torch", reason="PyTorch writes the files")
    from torch.distributed import checkpoint as dcp

    def save(value, path):
        state = {"w": torch.ones(1), "a/b": value, "a": SimpleNamespace(b=0)}
        dcp.save(state, checkpoint_id=path, no_dist=True)

    assert differences(save, tmp_path, 1, 2) == [("a/b", "1", "2")]


def test_a_shard_lists_no_more_of_a_module_than_its_own_file_does(tmp_path):
    torch = pytest.importorskip("torch", reason="PyTorch writes the files")
    module = torch.nn.Linear(1, 1, bias=False)
    module.register_buffer("cache", torch.ones(1), persistent=False)
    torch.save(module, tmp_path / (shard := "pytorch_model-00001-of-00001.bin"))
    index = json.dumps({"weight_map": {"weight": shard}})
    (tmp_path / "pytorch_model.bin.index.json").write_text(index)
    assert list(tv.load_checkpoint(tmp_path)) == list(tv.load_state(tmp_path)) == ["weight"]
    assert tools.verify(tmp_path).tensors == 2


def test_only_tensorflows_files_load_protobuf(tmp_path):
    path = tv.save_checkpoint(tmp_path / "model.safetensors", {"w": np.ones(3)})
    program = (
        "import sys, tensorvfs as tv\n"
        "assert all(tv.load_checkpoint(path).read() for path in sys.argv[1:])\n"
        "assert 'google.protobuf' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, path, FIXTURES / "training.pt"], check=True)
