"""A setting is honoured or refused, never ignored."""

import fsspec
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.runtime.fsspec import TensorVFSFileSystem
from tests import servers
from tests.servers.programs import BUCKET
from tests.support.stores import read, write


@pytest.mark.parametrize("wraps", ["", "wraps = '{}://'"])
def test_a_layer_stands_in_front_of_a_built_in_scheme(root, registry, config, wraps):
    write(f"{root}/keep", b"content")
    scheme = root.partition("://")[0] if "://" in root else "file"
    config(f"[{scheme}]\nlayers = ['read_only']\n{wraps.format(scheme)}\n[view]\nwraps = '{root}'")
    for uri in (f"{root}/keep", f"{root}/keep", "view://keep"):
        filesystem, path = registry.resolve(uri)
        with pytest.raises(errors.PermissionDeniedError, match="keep: this is a read-only"):
            filesystem.delete_file(path)
    config("")
    assert read(f"{root}/keep") == b"content"


def test_a_bucket_has_its_own_layers_which_take_their_options(s3_root, config, tmp_path):
    config(f"""
        [s3]
        layers = ["read_only"]
        ["s3://{BUCKET}"]
        layers = ["cache"]
        cache_dir = '{tmp_path}/blocks'
    """)
    write(f"{s3_root}/a", b"x" * 500_000)
    with pytest.raises(errors.PermissionDeniedError):
        write("s3://another/a", b"")
    fetched = []
    for _ in range(2):
        before = tv.metrics.snapshot()["s3"].get("bytes_read", 0)
        assert read(f"{s3_root}/a") == b"x" * 500_000
        fetched.append(tv.metrics.snapshot()["s3"]["bytes_read"] - before)
    assert fetched == [500_000, 0] and (tmp_path / "blocks").exists()


def test_layers_on_no_scheme_ask_for_wraps(registry, config):
    config("[models]\nlayers = ['cache']")
    with pytest.raises(errors.UnimplementedError, match="wraps ="):
        registry.resolve("models://a")


def test_a_plugin_of_the_config_file_replaces_a_built_in_scheme(registry, config, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import tensorvfs\nfrom tests.support.minimal_plugins import PutFilesystem\n"
        "tensorvfs.register_filesystem('s3', PutFilesystem, replace=True)"
    )
    config(f"plugins = ['{tmp_path}/mine.py']")
    assert type(registry.resolve("s3://bucket")[0].inner).__name__ == "PutFilesystem"


def test_storage_options_reach_the_scheme_and_no_other_caller(gcs_root, gcs_server, monkeypatch):
    monkeypatch.setenv("TENSORVFS_GS_ENDPOINT", gcs_server.endpoint)
    with servers.fake_gcs() as other:
        theirs = TensorVFSFileSystem(endpoint=other.endpoint)
        with fsspec.open(f"tvfs://{gcs_root}/a", "wb", endpoint=other.endpoint) as file:
            file.write(b"elsewhere")
        with theirs.transaction:
            theirs.pipe_file(f"{gcs_root}/b", b"too")
        assert [theirs.cat_file(f"{gcs_root}/{name}") for name in "ab"] == [b"elsewhere", b"too"]
        assert not tv.gfile.glob(f"{gcs_root}/*")


def test_a_storage_option_that_the_scheme_lacks_is_refused(root):
    tv.resolve(root)
    uri = root if "://" in root else f"file://{root}"
    with pytest.raises(errors.InvalidArgumentError, match="unknown option 'endpoint_ur'"):
        TensorVFSFileSystem(endpoint_ur="http://127.0.0.1:9").pipe_file(f"{uri}/a", b"")
    assert not tv.gfile.exists(f"{root}/a")


@pytest.mark.parametrize("table", ["s3", f'"s3://{BUCKET}"'])
def test_s3a_stands_behind_the_layers_of_s3(s3_root, registry, config, table, tmp_path):
    pytest.importorskip("s3fs")
    write(f"{s3_root}/a", b"x" * 500_000)
    config(f"[{table}]\nlayers = ['cache', 'read_only']\ncache_dir = '{tmp_path}/blocks'")
    filesystem, path = registry.resolve(s3_root.replace("s3:", "s3a:") + "/a")
    with pytest.raises(errors.PermissionDeniedError, match="read-only"):
        filesystem.delete_file(path)
    with filesystem.new_random_access_file(path) as file:
        assert file.read(0, 1) == b"x" and (tmp_path / "blocks").exists()


@pytest.mark.parametrize("scope", ["s3://b*", "s3://b?", "s3://*"])
def test_a_pattern_is_no_bucket(registry, config, scope):
    config(f"['{scope}']\nlayers = ['read_only']")
    with pytest.raises(errors.InvalidArgumentError, match="pattern"):
        registry.resolve("s3://bk/a")
