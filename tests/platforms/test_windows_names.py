"""The names that Windows refuses or takes for others."""

import os

import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.files.location import Location
from tensorvfs.plugins.local.windows_names import unusable_name

UNUSABLE = ["a:b", "a::$DATA", "NUL", "nul.txt", "Com1 .x", "a.", "a ", "b\\a", "a*", "a\n", "a./b"]
on_windows = pytest.mark.skipif(os.name != "nt", reason="Here these are names like any other.")


def test_which_names_are_unusable():
    assert all(unusable_name(f"{start}/{name}") for name in UNUSABLE for start in ("C:", "."))
    assert unusable_name("a:b") and unusable_name("./c:/x")
    for path in ("C:", "C:/a.b/.c", "../a b", "//host/share/a", "null", "com10", "é [1]#%", ""):
        assert unusable_name(path) is None


@on_windows
@pytest.mark.parametrize("name", UNUSABLE)
def test_such_a_name_is_neither_created_nor_taken_for_its_neighbour(name, tmp_path):
    (tmp_path / "b").mkdir()
    for neighbour in ("a", "b/a"):
        (tmp_path / neighbour).write_text("precious")
    folder = Location.of(tmp_path)
    disk, path, source = folder.filesystem, folder.child(name).path, folder.child("a").path
    for create in (
        *(disk.new_writable_file, disk.new_appendable_file, disk.new_atomic_file),
        *(disk.create_dir, disk.recursively_create_dir),
        lambda path: disk.copy_file(source, path),
        lambda path: disk.link_file(source, path),
        lambda path: disk.rename_file(source, path),
    ):
        with pytest.raises(errors.InvalidArgumentError, match="Windows"):
            create(path)
    for find in (disk.stat, disk.new_random_access_file, disk.delete_file, disk.delete_recursively):
        with pytest.raises((errors.NotFoundError, errors.FailedPreconditionError)):
            find(path)
    assert [each.read_text() for each in tmp_path.rglob("*") if each.is_file()] == ["precious"] * 2


@on_windows
def test_the_parent_of_a_file_at_the_top_of_a_drive_is_not_the_working_directory(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    top = Location.of(f"{tmp_path.drive}\\model").parent
    assert top.filesystem.is_root(top.path)
    assert sorted(top.filesystem.get_children(top.path)) == sorted(os.listdir(tmp_path.anchor))


@on_windows
@pytest.mark.parametrize("form", ["{}\\b\\a", "{}/b/a", "file:///{}/b/a", "b\\..\\b\\a", "B/A"])
def test_paths_as_people_type_them(form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "b").mkdir()
    (tmp_path / "b/a").write_text("content")
    with tv.open(Location.of(form.format(tmp_path)).uri) as file:
        assert file.read() == "content"
