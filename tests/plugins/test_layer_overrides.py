"""No operation goes around a method that a layer overrides."""

import codecs
from dataclasses import replace

import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.filesystem_api import (
    CopyDetails,
    Filesystem,
    FilesystemWrapper,
    Option,
    RandomAccessFile,
    WritableFile,
    wrapper,
)
from tensorvfs.filesystem_api.atomic import create_file
from tensorvfs.plugins.layers.cache import CacheLayer
from tensorvfs.plugins.memory import MemoryFilesystem
from tensorvfs.testing import check_filesystem
from tests.commands.conftest import tvfs  # noqa: F401
from tests.support.minimal_plugins import PutFilesystem
from tests.support.stores import read, write


def rot13(data):
    return codecs.encode(bytes(data).decode("latin-1"), "rot13").encode("latin-1")


class Reader(RandomAccessFile):
    def __init__(self, file):
        self.file, self.stat, self.close = file, file.stat, file.close

    def read_into(self, offset, buffer):
        count = self.file.read_into(offset, buffer)
        buffer[:count] = rot13(buffer[:count])
        return count


class Writer(WritableFile):
    def __init__(self, file):
        self.file, self.flush, self.sync, self.abort = file, file.flush, file.sync, file.abort

    def append(self, data):
        self.file.append(rot13(data))

    def close(self):
        self.file.close()


class Hooks:
    def wrap_reader(self, path, file):
        return Reader(file)

    def wrap_writer(self, path, file):
        return Writer(file)


class ByMixin(Hooks, FilesystemWrapper):
    pass


class ByOperations(FilesystemWrapper):
    def new_random_access_file(self, path):
        return Reader(super().new_random_access_file(path))

    def new_writable_file(self, path):
        return Writer(super().new_writable_file(path))


class OverATransparentClass(Hooks, CacheLayer):
    pass


class UnderATransparentClass(ByMixin):
    is_transparent = True


CHANGING = [ByMixin, ByOperations, OverATransparentClass, UnderATransparentClass]


@pytest.mark.parametrize("layer", CHANGING)
@pytest.mark.sweep(2)
def test_a_layer_that_changes_bytes_conforms(serve, memory_root, layer):
    check_filesystem(serve(tv.layered(memory_root, layer))).assert_passed()


@pytest.mark.parametrize("layer", CHANGING)
def test_every_byte_passes_through_it(gcs_root, layer):
    inner, top = tv.resolve(gcs_root)
    view, tokens = layer(inner), []
    with create_file(view, f"{top}/a", if_absent=True) as file:
        file.append(b"abc")
    with view.start_copy(f"{top}/b", CopyDetails(on_token=tokens.append)) as file:
        file.append(b"abc")
    assert (read(f"{gcs_root}/a"), read(f"{gcs_root}/b"), tokens) == (b"nop", b"nop", [])
    listed = dict(view.scan(top))["a"]
    with view.open_listed_file(f"{top}/a", listed) as file:
        assert file.read(0, 3) == b"abc"
        assert not (listed.checksums or file.stat().checksums)
    assert view.get_checksums(f"{top}/a", listed) == view.get_attributes(f"{top}/a") == {}
    assert view.new_read_only_memory_region_from_file(f"{top}/a").data() == b"abc"


def test_an_operation_that_is_added_later_is_withheld(monkeypatch):
    monkeypatch.setattr(wrapper, "OPERATIONS", (*wrapper.OPERATIONS, "local_path"))
    monkeypatch.setattr(Filesystem, "local_path", lambda self: None, raising=False)
    monkeypatch.setattr(FilesystemWrapper, "local_path", lambda self: "/stored", raising=False)

    class Changing(Hooks, FilesystemWrapper):
        pass

    class Moving(FilesystemWrapper):
        def inner_path(self, path):
            return path.lower()

    assert Changing(MemoryFilesystem()).local_path() is None
    assert Moving(MemoryFilesystem()).local_path() == "/stored"


@pytest.mark.parametrize(
    ("refused", "attempt"),
    [
        ("delete_file", lambda fs: fs.delete_recursively("d")),
        ("delete_file", lambda fs: throw(fs.delete_files(["d/a"]))),
        ("delete_file", lambda fs: throw(fs.delete_unchanged_files({"d/a": fs.stat("d/a")}))),
        ("rename_file", lambda fs: fs.rename_dir("d", "e")),
        ("rename_file", lambda fs: fs.rename_file_if("d/a", "b", version=None)),
        ("copy_file", lambda fs: fs.link_file("d/a", "b")),
        ("create_dir", lambda fs: fs.recursively_create_dir("e/f")),
        ("stat", lambda fs: list(fs.scan("d"))),
        ("stat", lambda fs: fs.paths_exist(["d/a"])),
        ("stat", lambda fs: fs.get_file_size("d/a")),
        ("get_children", lambda fs: list(fs.scan("d"))),
    ],
)
def test_a_refusal_holds_for_every_form_of_an_operation(serve, local_root, refused, attempt):
    def refuse(self, *paths):
        raise errors.PermissionDeniedError("refused by the layer")

    write(f"{local_root}/d/a", b"a")
    view, _ = tv.resolve(serve(tv.layered(local_root)))
    with pytest.raises(errors.PermissionDeniedError, match="refused by the layer"):
        attempt(type("Refusing", (FilesystemWrapper,), {refused: refuse})(view))
    assert read(f"{local_root}/d/a") == b"a"


def throw(failures):
    for error in failures.values():
        raise error


def test_a_layer_that_only_watches_keeps_the_shortcuts(gcs_root):
    class Watching(FilesystemWrapper):
        def around(self, operation, *paths):
            return super().around(operation, *paths)

    inner, _ = tv.resolve(gcs_root)
    for layer in (Watching(inner), CacheLayer(inner)):
        assert layer.guarantees == inner.guarantees
        assert all(map(layer.implements, ["copy_file", "start_copy", "get_checksums", "scan"]))


def test_files_without_versions_are_deleted_though_their_lengths_differ():
    class Shorter(FilesystemWrapper):
        def outer_length(self, length):
            return length - 1

    view = Shorter(PutFilesystem(files={"a": b"12"}))
    assert view.stat("a").version is None
    assert view.delete_unchanged_files({"a": view.stat("a")}) == {}
    assert not view.path_exists("a")


def test_a_layer_may_give_lengths_by_its_own_stat():
    class Padded(FilesystemWrapper):
        def stat(self, path):
            return replace(super().stat(path), length=9)

        def wrap_reader(self, path, file):
            reader = Reader(file)
            reader.stat = lambda: self.stat(path)
            return reader

    view = Padded(PutFilesystem(files={"d/a": b"12"}))
    found = dict(view.scan("d"))["a"], view.new_random_access_file("d/a").stat()
    assert [each.length for each in found] == [view.get_file_size("d/a")] * 2 == [9, 9]


def test_a_stored_md5_is_no_proof_through_a_layer(serve, s3_root, tmp_path, tvfs):  # noqa: F811
    write(f"{tmp_path}/source/a", b"abc")
    write(f"{s3_root}/a", b"abc")
    view = serve(tv.layered(s3_root, ByMixin))
    tvfs("sync", tmp_path / "source", view)
    assert read(f"{view}a") == b"abc"


def test_the_cache_keeps_apart_what_other_options_make_of_a_file(serve, local_root, tmp_path):
    class Switched(FilesystemWrapper):
        declared_options = (Option("rotate", bool, False),)

        def wrap_reader(self, path, file):
            return Reader(file) if self.options["rotate"] else file

    write(f"{local_root}/a", b"abc")
    layers = tv.layered(local_root, Switched, "cache")
    views = [serve(layers, rotate=each, cache_dir=tmp_path / "cache") for each in (False, True)]
    assert [read(f"{view}a") for view in views] == [b"abc", b"nop"]
