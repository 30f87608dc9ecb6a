"""Commands on folders that share a file's name, have no name, or hold bytes in their marker."""

import pytest

import tensorvfs as tv
from tensorvfs.errors import OpError
from tensorvfs.files.listing import Walker, measure, raise_error
from tensorvfs.files.matching import expand


@pytest.fixture
def twins(cloud):
    for name in ("t/log", "t/log/1"):
        cloud.put(name, b"content")
    return cloud


@pytest.mark.parametrize(("pattern", "left"), [("*/", ["t/log"]), ("**/", ["t/log"]), ("*", [])])
def test_a_pattern_for_folders_deletes_no_file(twins, pattern, left):
    tv.transfer.remove(f"{twins.uri}/t/{pattern}", recursive=True)
    assert twins.names() == left


def test_a_folder_moves_away_from_the_file_of_its_name(twins):
    tv.transfer.move(f"{twins.uri}/t/*/", f"{twins.uri}/moved/")
    assert twins.names() == ["moved/log/1", "t/log"]


@pytest.mark.parametrize("kept", ["log", "log/1"])
def test_sync_deletes_whichever_of_the_two_is_extra(twins, kept):
    twins.put(f"s/{kept}", b"content")
    tv.transfer.sync(f"{twins.uri}/s", f"{twins.uri}/t", delete=True)
    assert twins.names() == [f"s/{kept}", f"t/{kept}"]


def test_a_file_on_disk_is_not_taken_for_a_folder(tmp_path):
    (tmp_path / "f").write_text("content")
    with pytest.raises(OpError, match="not a folder"):
        tv.transfer.remove(f"{tmp_path}/f/", recursive=True)
    with pytest.raises(OpError, match="not a folder"):
        tv.transfer.move(f"{tmp_path}/f/", f"{tmp_path}/g")
    assert (tmp_path / "f").exists()


def test_a_move_keeps_a_marker_that_holds_bytes(cloud):
    cloud.put("t/d/", b"precious")
    with pytest.raises(OpError, match="8 bytes"):
        tv.transfer.move(f"{cloud.uri}/t/d", f"{cloud.uri}/moved")
    assert "t/d/" in cloud.names()


def test_a_folder_without_a_name_is_listed_and_measured(cloud):
    cloud.put("t//x", b"content")
    (top,) = expand(f"{cloud.uri}/t").entries
    assert [entry.name for entry in Walker(max_depth=1).walk(top.location)] == ["/"]
    assert [usage.length for usage in measure(top, 1, raise_error)] == [7, 7]
