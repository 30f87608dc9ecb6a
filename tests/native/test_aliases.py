"""A plugin that declares nothing writes in place, and cannot tell that two names are one file."""

import os

import pytest
from click.testing import CliRunner

import tensorvfs as tv
from tensorvfs.cli.main import tvfs


@pytest.fixture
def disk(example, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real/file").write_text("precious")
    (tmp_path / "link").symlink_to("real")
    (tmp_path / "pointer").symlink_to("real/file")
    tv.load_plugin(example)
    yield f"disk://{tmp_path}"
    tv.unregister_filesystem("disk")


@pytest.mark.parametrize("target", ["link/file", "link/", "pointer"])
@pytest.mark.parametrize("scheme", ["", "disk://"])
@pytest.mark.parametrize(("command", "status"), [("cp", 0), ("mv", 1)])
@pytest.mark.sweep(3)
def test_a_command_keeps_a_file_that_is_its_own_target(
    disk, tmp_path, command, status, scheme, target
):
    arguments = [command, f"{scheme}{tmp_path}/real/file", f"{disk}/{target}"]
    assert CliRunner().invoke(tvfs, arguments).exit_code == status
    assert os.listdir(tmp_path / "real") == ["file"]
    assert (tmp_path / "real/file").read_text() == "precious"


def test_so_does_gfile(disk, tmp_path):
    for source in (tmp_path, disk):
        tv.gfile.copy(f"{source}/real/file", f"{disk}/link/file", overwrite=True)
    with pytest.raises(tv.errors.InvalidArgumentError, match="may be a link"):
        tv.gfile.rename(f"{disk}/real/file", f"{disk}/link/file", overwrite=True)
    assert (tmp_path / "real/file").read_text() == "precious"


def test_other_bytes_of_the_same_length_and_time_are_replaced(disk, tmp_path):
    (tmp_path / "other").write_text("replaced")
    for name in ("other", "real/file"):
        os.utime(tmp_path / name, (1, 1))
    tv.gfile.copy(tmp_path / "other", f"{disk}/real/file", overwrite=True)
    assert (tmp_path / "real/file").read_text() == "replaced"
