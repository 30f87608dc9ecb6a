"""Tests against the servers that ``python -m tests.platforms`` starts. Only that collects them."""

import json
import os
import platform
import random
import subprocess
import sys
import uuid

import numpy as np
import pytest
from click.testing import CliRunner

import tensorvfs as tv
from tensorvfs.base.native import kernels
from tensorvfs.cli.main import tvfs
from tensorvfs.plugins.http import libcurl
from tests.support.stores import read, write


@pytest.fixture
def folder(monkeypatch):
    """Return a function from a scheme to a new folder. Only the system trusts the servers."""
    for name, value in json.loads(os.environ["PLATFORM_SERVERS"]).items():
        monkeypatch.setenv(name, value)
    name = uuid.uuid4().hex
    return lambda scheme: f"{scheme}://bucket/{name}"


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_a_checkpoint_goes_there_and_back_over_tls(scheme, folder, tmp_path):
    large = np.frombuffer(random.Random(0).randbytes(20 << 20), np.uint32)  # In several parts.
    tensors = {"large": large} | {f"small/{n}": np.full(3, n) for n in range(300)}
    for _ in range(2):
        tv.save_checkpoint(f"{folder(scheme)}/model", tensors)
    assert CliRunner().invoke(tvfs, ["sync", folder(scheme), str(tmp_path / "back")]).exit_code == 0
    for place in (folder(scheme), tmp_path / "back"):
        with tv.load_checkpoint(f"{place}/model") as checkpoint:
            found = checkpoint.read()
        assert found.keys() == tensors.keys()
        assert all(np.array_equal(found[name], tensors[name]) for name in tensors)


@pytest.mark.skipif(sys.platform != "win32", reason="Here any key is a name.")
@pytest.mark.parametrize("command", ["cp -r", "sync", "mv"])
def test_a_key_that_windows_cannot_name_is_reported_and_lands_nowhere(
    command, folder, tmp_path, monkeypatch
):
    keys = ["a:b", "NUL", "dot.", "space ", "back\\slash", "d./x", "con.txt", "c:/x", "star*"]
    for number, key in enumerate(keys):
        write(f"{folder('gs')}/{number}/{key}", b"content")
        (target := tmp_path / str(number)).mkdir()
        monkeypatch.chdir(target)
        result = CliRunner().invoke(tvfs, [*command.split(), f"{folder('gs')}/{number}/", "."])
        assert result.exit_code == 1
        assert key.partition("/")[0] in result.stderr
        assert not [path for path in target.rglob("*") if not path.is_dir()]
        assert read(f"{folder('gs')}/{number}/{key}") == b"content"


@pytest.mark.skipif(platform.machine() != "aarch64", reason="Here no C is compiled.")
def test_the_c_code_and_libcurls_own_interface_are_in_use():
    assert kernels and libcurl.functions() and libcurl._counters()
    subprocess.run([sys.executable, "-c", "import tensorvfs.base._kernels"], check=True)
