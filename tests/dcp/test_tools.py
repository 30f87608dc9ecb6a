"""The tools that examine, on PyTorch checkpoints of several files."""

import json

import pytest
import torch

from tensorvfs.checkpoint import tools
from tests.dcp.ranks import save


@pytest.mark.filterwarnings("ignore:.*unfinished")
def test_a_run_is_examined_as_its_latest_step_alone(tmp_path):
    for step in (1, 2, 3):
        save(tmp_path / f"step-{step}", [{"weight": torch.full((3,), float(step))}])
    (tmp_path / "step-3/.metadata").unlink()
    verified = tools.verify(tmp_path)
    assert verified.ok and verified.tensors == 1
    assert len(tools.stats(tmp_path).tensors) == 1
    assert tools.diff(tmp_path, tmp_path / "step-2").ok


def test_diff_compares_the_plain_values_in_shards(tmp_path):
    def sharded(name, *shards):
        (folder := tmp_path / name).mkdir()
        homes = {}
        for number, shard in enumerate(shards, 1):
            torch.save(shard, folder / (file := f"pytorch_model-{number:05}-of-00002.bin"))
            homes |= {key: file for key, value in shard.items() if torch.is_tensor(value)}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
        return folder

    state = torch.nn.Linear(2, 2).state_dict()
    weight, bias = ({name: tensor} for name, tensor in state.items())
    first = sharded("first", weight, bias | {"epoch": 1})
    (found,) = tools.diff(first, sharded("later", weight | {"epoch": 2}, bias)).values
    assert (found.name, found.first, found.second) == ("epoch", "1", "2")
    assert not tools.diff(first, sharded("twice", weight | {"epoch": 1}, bias | {"epoch": 2})).ok
    state["epoch"] = 1
    torch.save(state, tmp_path / "whole.pt")
    assert tools.diff(first, tmp_path / "whole.pt").ok
