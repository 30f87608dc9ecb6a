"""A distributed PyTorch checkpoint that a copy left under tagged names opens, and is collected."""

import shutil
from datetime import timedelta
from pathlib import Path

import numpy as np

import tensorvfs as tv
from tensorvfs.checkpoint import tools
from tests.stored.write_dcp_v1 import FOLDER, WEIGHT


def test_it_opens_before_and_after_gc(tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "step")
    (stray := folder / "__0-0000000a.distcp").write_bytes(b"left by a killed copy")
    opened = tv.load_checkpoint(folder)
    garbage = tools.collect_garbage(folder, older_than=timedelta(0))
    assert [Path(each.uri) for each in garbage] == [stray]
    np.testing.assert_array_equal(opened["w"].numpy(), WEIGHT)
    assert tv.load_state(folder)["step"] == 7 and tools.verify(folder).ok
