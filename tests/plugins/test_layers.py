import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.filesystem_api import FilesystemWrapper, Option
from tensorvfs.loader.default import layered
from tensorvfs.testing import FilesystemConformance, check_filesystem
from tests.support.minimal_plugins import PutFilesystem
from tests.support.stores import read, write


class TestCachedViewOfTheDisk(FilesystemConformance):
    @pytest.fixture
    def uri(self, serve, local_root, tmp_path):
        return serve(layered(local_root, "cache"), cache_dir=tmp_path / "cache")


class TestCachedViewOfABucket(FilesystemConformance):
    @pytest.fixture
    def uri(self, serve, gcs_root, tmp_path):
        return serve(layered(gcs_root, "cache"), cache_dir=tmp_path / "cache")


def test_a_layer_offers_only_what_it_wraps_does(serve):
    report = check_filesystem(serve(layered(serve(PutFilesystem))))
    report.assert_passed()
    assert report.operations["create_dir"] == "unsupported"
    assert report.operations["delete_recursively"] == "default"


def test_a_read_only_view_conforms_and_refuses_every_change(serve, memory_root):
    write(f"{memory_root}/d/a", b"content")
    root = serve(layered(memory_root, "read_only"))
    report = check_filesystem(root)
    report.assert_passed()
    assert report.read_only
    view, _ = tv.resolve(root)
    changes = {
        "new_writable_file new_appendable_file new_atomic_file delete_file": ["d/a"],
        "create_dir recursively_create_dir delete_dir delete_recursively": ["d"],
        "copy_file rename_file rename_dir": ["d/a", "b"],
        "delete_files": [["d/a"]],
    }
    for operations, arguments in changes.items():
        for operation in operations.split():
            with pytest.raises(errors.PermissionDeniedError, match="read-only"):
                getattr(view, operation)(*arguments)
    with pytest.raises(errors.OpError), tv.transaction(root) as transaction:
        transaction.remove(f"{root}d/a")
    assert read(f"{memory_root}/d/a") == b"content"


@pytest.mark.parametrize("way_out", ["../secret", "/../secret", "d/../../secret", r"..\secret"])
def test_dots_cannot_leave_a_rooted_view(serve, tmp_path, way_out):
    write(f"{tmp_path}/secret", b"secret")
    write(f"{tmp_path}/inside/d/a", b"a")
    root = serve(layered(tmp_path / "inside"))
    view, _ = tv.resolve(root)
    for attempt in (
        lambda: read(root + way_out),
        lambda: view.stat(way_out),
        lambda: view.rename_file("d/a", way_out),
        lambda: view.get_matching_paths(way_out.replace("\\", "/")),
    ):
        with pytest.raises(errors.PermissionDeniedError, match="cannot leave"):
            attempt()
    assert read(f"{root}d/../d/a") == b"a"
    assert not view.path_exists(f"{tmp_path}/secret")  # An absolute path starts at the root too.


def test_the_config_file_defines_schemes_and_follows_edits(config, tmp_path):
    write(f"{tmp_path}/settings/one/a", b"1")
    write(f"{tmp_path}/two/a", b"2")
    config("[models]\nwraps = 'one'\nlayers = ['cache', 'read_only']\ncache_size = '1MiB'")
    filesystem, _ = tv.resolve("models://")
    assert (read("models://a"), filesystem.options["cache_size"]) == (b"1", 1 << 20)
    with pytest.raises(errors.PermissionDeniedError, match="models://b"):
        tv.open("models://b", "w")
    config(f"[models]\nwraps = '{tmp_path / 'two'}'")
    assert read("models://a") == b"2"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[a]\nwraps = 'b://x'\n[b]\nwraps = 'a://y'", "wraps itself: a > b > a"),
        ("[a]\nwraps = 'memory://x'\nlayers = 'cash'", "'cash' is not a layer; use cache"),
        ("[a]\nwraps = 'memory://x'\nlayers = 'gone:Layer'", "No module named 'gone'"),
        ("[a]\nwraps = 'memory://x'\ncache_size = 1", "unknown option 'cache_size'"),
        ("[a]\nwraps = 'nowhere://x'", "no filesystem serves the scheme 'nowhere'"),
    ],
)
def test_a_faulty_definition_names_its_fault_and_spares_other_schemes(config, text, cause):
    config(text)
    with pytest.raises(errors.OpError, match=cause):
        tv.resolve("a://file")
    assert tv.resolve("memory://")[0].is_directory("")


class Tagging(FilesystemWrapper):
    declared_options = (Option("tag", str, "plain"),)

    def around(self, operation, *paths):
        raise errors.CancelledError(f"{self.options['tag']} {operation} {paths[0]}")


def test_anyone_can_write_a_layer_with_options(config):
    config(f"[mine]\nwraps = 'memory://top'\nlayers = ['{__name__}:Tagging']\ntag = 'first'")
    filesystem, path = tv.resolve("mine://a")
    with pytest.raises(errors.CancelledError, match="first stat top/a"):
        filesystem.stat(path)
    filesystem.set_filesystem_configuration_option("tag", "second")
    with pytest.raises(errors.CancelledError, match="second stat"):
        filesystem.stat(path)


def test_a_layer_over_a_whole_scheme_follows_each_buckets_options(serve):
    class Echo(PutFilesystem):
        declared_options = (Option("word", str, "usual"),)

        def __init__(self, options):
            super().__init__(files=dict.fromkeys(("a/f", "b/f"), options["word"].encode()))

    inner = serve(Echo)
    outer = serve(layered(inner, "read_only"))
    assert read(f"{outer}b/f") == b"usual"
    tv.configure(f"{inner}b", word="special")
    assert (read(f"{outer}a/f"), read(f"{outer}b/f")) == (b"usual", b"special")
