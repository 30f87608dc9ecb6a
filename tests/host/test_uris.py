"""A URI that has been through a path library is understood, or refused."""

import os
from pathlib import Path

import pytest
from upath import UPath

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.loader.uris import uri_text
from tests.support.stores import read


@pytest.mark.parametrize("mangle", [Path, os.path.normpath, os.path.abspath])
@pytest.mark.parametrize("uri", ["s3://bucket/run/m", "gcs://b/m", "sftp://host/m", "file:///m"])
@pytest.mark.parametrize(
    "use", [tv.gfile.makedirs, tv.gfile.exists, lambda path: tv.save_checkpoint(path, {"w": 1})]
)
def test_a_uri_that_lost_its_slash_is_refused(tmp_path, monkeypatch, mangle, uri, use):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(errors.InvalidArgumentError, match=f"{uri.partition('/')[0]}//. pathlib"):
        use(mangle(uri))
    assert not os.listdir(tmp_path)


@pytest.mark.skipif(os.name == "nt", reason="no name has a colon there")
def test_real_folders_with_a_colon_stay_within_reach(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("s3:", "notes:"):
        os.mkdir(folder)
        Path(folder, "a").write_bytes(b"kept")
    assert read(f"{tmp_path}/s3:/a") == read("notes:/a") == b"kept"
    with pytest.raises(errors.InvalidArgumentError):
        read("s3:/a")


@pytest.mark.parametrize("through_fsspec", [False, True])
def test_a_upath_is_its_uri(s3_root, through_fsspec):
    folder = UPath(f"tvfs://{s3_root.replace('://', '/')}" if through_fsspec else s3_root)
    with tv.open(folder / "a", "w") as file:
        file.write("text")
    assert tv.gfile.GFile(folder / "a").read() == "text"
    assert tv.gfile.glob(folder / "*") == [f"{s3_root}/a"]


def test_a_upath_keeps_its_server_and_its_options_are_not_dropped():
    assert uri_text(UPath("sftp://me:pw@host:22/a") / "b") == "sftp://me:pw@host:22/a/b"
    assert uri_text(UPath("tvfs://file/tmp/a")) == "file:///tmp/a"
    with pytest.raises(errors.InvalidArgumentError, match=r"options \(endpoint_url\)"):
        tv.open(UPath("s3://bucket/a", endpoint_url="http://127.0.0.1:9"))
