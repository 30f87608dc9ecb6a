"""``load_state`` on what ``torch.save`` and ``torch.distributed.checkpoint`` wrote."""

import argparse
import collections
import pathlib
import random

import numpy as np
import pytest
import torch

import tensorvfs as tv
from tests.dcp.ranks import rows, save
from tests.weights.samples import FIXTURES


def job():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 3])
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


def train(parts):
    parts["model"](torch.arange(6.0).reshape(2, 3)).pow(3).sum().backward()
    parts["optimizer"].step()
    parts["optimizer"].zero_grad()
    parts["schedule"].step()
    return {name: part.state_dict() for name, part in parts.items()}


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        got, expected = list(got.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor | np.ndarray):
        assert (got.dtype, got.tolist()) == (expected.dtype, expected.tolist())
    else:
        assert got == expected


@pytest.mark.parametrize("kind", ["zip", "legacy", "dcp"])
def test_a_job_resumes(kind, tmp_path):
    saved, resumed, like = train(first := job()), job(), None
    if kind == "dcp":
        save(tmp_path / "last", [saved])
        like = train(resumed)  # Only a template knows which keys were integers.
    else:
        torch.save(saved, tmp_path / "last", _use_new_zipfile_serialization=kind == "zip")
    assert_same(state := tv.load_state(tmp_path / "last", like), saved)
    assert state["model"]._metadata == saved["model"]._metadata
    for name, part in resumed.items():
        part.load_state_dict(state[name])
    assert_same(train(resumed), train(first))


def random_tree(chance, depth=0):
    leaves = [
        *(None, True, 7, 1 << 70, 0.5, 1j, "é", b"\xff\0", {1, 2}, (), np.arange(3.0)),
        *(torch.arange(6).reshape(2, 3).T, torch.tensor(2.0).bfloat16(), torch.empty(0, 2)),
    ]
    if depth and (depth > 3 or chance.random() < 0.4):
        return chance.choice(leaves)
    children = [random_tree(chance, depth + 1) for _ in range(chance.randint(1, 4))]
    kind = chance.choice([dict, list, tuple]) if depth else dict
    return {f"k.{n}": each for n, each in enumerate(children)} if kind is dict else kind(children)


@pytest.mark.parametrize("seed", range(20))
def test_random_trees_come_back_as_they_were(seed, tmp_path):
    tree = random_tree(random.Random(seed))
    torch.save(tree, tmp_path / "tree.pt")
    assert_same(tv.load_state(tmp_path / "tree.pt"), tree)
    assert_same(tv.load_state(save(tmp_path / "dcp", [tree], ["plain", "zstd"][seed % 2])), tree)


def test_objects_come_back_as_plain_values(tmp_path):
    w, loop = torch.ones(2), []
    loop.append(loop)
    module = torch.nn.Sequential(torch.nn.Linear(1, 1))
    saved = [argparse.Namespace(lr=0.1), pathlib.PurePosixPath("/a/b"), torch.float16, w.shape]
    saved += [w.device, np.float32(2), collections.defaultdict(list, a=[1]), loop, module]
    torch.save([*saved, w, w.detach()], tmp_path / "odd.pt")
    *state, one, two = tv.load_state(tmp_path / "odd.pt")
    expected = [{"lr": 0.1}, "/a/b", "torch.float16", (2,), "cpu", 2.0, {"a": [1]}, [None]]
    assert_same(state, [*expected, dict(module.state_dict())])
    assert one.data_ptr() == two.data_ptr()


def test_a_template_is_filled_from_pieces_or_told_what_does_not_fit(tmp_path):
    w = torch.arange(8.0).reshape(4, 2)
    save(tmp_path, [{"w": piece, "hooks": {}, "pair": (w[0], 1)} for piece in rows(w)])
    like = {"w": np.zeros((4, 2)), "hooks": {}, "pair": (np.zeros(2), 0)}
    expected = {"w": w.numpy(), "hooks": {}, "pair": (w[0].numpy(), 1)}
    assert_same(tv.load_state(tmp_path, like), expected)
    with pytest.raises(tv.errors.InvalidArgumentError, match="of another shape: w"):
        tv.load_state(tmp_path, like | {"w": np.zeros(3)})


def test_a_sharded_model_gives_tensors_as_its_shards_do():
    state = tv.load_state(FIXTURES / "hub/pytorch_model.bin.index.json")
    assert {type(each) for each in state.values()} == {torch.Tensor}
