"""What jobs really hold: keys of any plain kind, sets, paths, enums, dataclasses and namespaces."""

import dataclasses
import enum
import json
import os
import sys
import types

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import tools
from tests.stored.write_state_v1 import assert_same_tree
from tests.stored.write_state_v2 import Phase, shared_tree

ran = []


@dataclasses.dataclass
class Watched:
    width: int

    def __post_init__(self):
        ran.append("post_init")
        self.area = self.width**2

    def __setattr__(self, name, value):
        ran.append("setattr")
        super().__setattr__(name, value)


@dataclasses.dataclass
class Finalized:
    def __del__(self):
        ran.append("del")


def load_node(tmp_path, node):
    document = json.dumps({"version": 2, "tree": node}).encode()
    tv.save_checkpoint(tmp_path / "s", {"_TENSORVFS_STATE": np.frombuffer(document, np.uint8)})
    return tv.load_state(tmp_path / "s")


@pytest.mark.parametrize("like", [None, shared_tree()])
def test_they_come_back_as_they_were(tmp_path, like):
    assert_same_tree(
        tv.load_state(tv.save_state(tmp_path / "s", shared_tree()), like), shared_tree()
    )


def test_the_tools_keep_them(tmp_path):
    tv.save_state(tmp_path / "s", shared_tree())
    tools.edit(tmp_path / "s", tmp_path / "t", drop=["schedule/rates/0.5"], rename=[("^fro", "un")])
    expected = shared_tree()
    del expected["schedule"].rates[0.5]
    back = tv.load_state(tmp_path / "t")
    assert back["schedule"] == expected["schedule"] and back["arguments"] == expected["arguments"]


def test_only_a_new_kind_raises_the_layouts_version(tmp_path):
    for tree, version in (({"a": [1, np.ones(1)], 2: 1j}, 1), ({0.5: 1}, 2), ([{1}], 2)):
        stored = tv.load_variable(tv.save_state(tmp_path / "s", tree), "_TENSORVFS_STATE")
        assert json.loads(stored.tobytes())["version"] == version


def test_loading_runs_no_code_of_a_class_and_imports_nothing(tmp_path):
    prefix = tv.save_state(tmp_path / "w", Watched(3))
    ran.clear()
    back = tv.load_state(prefix)
    assert type(back) is Watched and vars(back) == {"width": 3, "area": 9}
    for name in (f"{__name__}:Finalized", "this:Anything", "os:system", "builtins:dict"):
        node = {"type": "dataclass", "class": name, "keys": [], "values": []}
        assert load_node(tmp_path, node) == types.SimpleNamespace()
        node = {"type": "enum", "class": name, "name": "A", "value": 1}
        assert load_node(tmp_path, node).name == "A"
    assert not ran and "this" not in sys.modules


def test_a_class_that_cannot_be_found_comes_from_the_template(tmp_path):
    level = enum.IntEnum("Level", "LOW HIGH")
    point = dataclasses.make_dataclass("Point", ["x"])
    tree = {level.HIGH: point(level.LOW)}
    prefix = tv.save_state(tmp_path / "s", tree)
    assert tv.load_state(prefix) == {2: types.SimpleNamespace(x=1)}
    ((key, back),) = tv.load_state(prefix, {level.HIGH: point(level.HIGH)}).items()
    assert key is level.HIGH and type(back) is point and back.x is level.LOW


def test_a_member_that_its_enum_has_lost_is_an_error(tmp_path):
    with pytest.raises(errors.InvalidArgumentError, match=r"Phase\.MAIN.*no such member"):
        tv.load_state(tv.save_state(tmp_path / "s", Phase.MAIN), enum.Enum("Phase", "WARM").WARM)


def test_pytorchs_types_and_devices(tmp_path):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    tree = {torch.bfloat16: torch.device("cuda", 3), "cpu": [torch.device("cpu"), torch.int8]}
    assert tv.load_state(tv.save_state(tmp_path / "s", tree)) == tree
    with pytest.raises(errors.InvalidArgumentError, match="no type 'onnx'"):
        load_node(tmp_path, {"type": "torch.dtype", "text": "onnx"})


def test_a_partial_load_reads_only_what_the_template_names(tmp_path):
    tree = {"model": {"w": np.ones(3), "b": np.ones(1 << 18)}, "moments": np.zeros(1 << 18)}
    prefix = tv.save_state(tmp_path / "s", tree)
    tv.metrics.reset()
    assert_same_tree(
        tv.load_state(prefix, {"model": {"w": None}}, partial=True), {"model": {"w": np.ones(3)}}
    )
    assert tv.metrics.get("bytes_read") < 10_000
    with pytest.raises(errors.InvalidArgumentError, match="missing from the checkpoint: modle"):
        tv.load_state(prefix, {"modle": None}, partial=True)


def test_an_optimizers_template_neither_drops_moments_nor_demands_any_that_never_were(tmp_path):
    def optimizer(*names):
        state = {name: {"moment": np.ones(2)} for name in names}
        return {"state": state, "param_groups": [{"params": ["used", "idle"]}]}

    prefix = tv.save_state(tmp_path / "s", optimizer("used"))
    assert_same_tree(tv.load_state(prefix, optimizer("used", "idle")), optimizer("used"))
    for like, fault in ((optimizer(), "extra .*state/used"), (optimizer("new"), "missing .*new")):
        with pytest.raises(errors.InvalidArgumentError, match=fault):
            tv.load_state(prefix, like, partial=True)


def test_a_shard_that_is_cut_within_the_plain_values_is_not_taken_for_json(tmp_path):
    prefix = tv.save_state(tmp_path / "s", {"w": np.ones(99)})
    os.truncate(f"{prefix}.data-00000-of-00001", 10)
    with pytest.raises(errors.DataLossError, match="cut short at 10"):
        tv.load_state(prefix)
