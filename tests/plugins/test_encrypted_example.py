"""The guide's layer, which changes every byte and every length."""

import runpy
import uuid

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors, gfile
from tensorvfs.loader.hosted import HostedWriter
from tensorvfs.testing import check_filesystem
from tests.commands.conftest import tvfs  # noqa: F401
from tests.support.shared import PROJECT
from tests.support.stores import read, write

pytest.importorskip("cryptography")
Encrypted = runpy.run_path(str(PROJECT / "examples/encrypted_layer.py"))["Encrypted"]

KEY = "5a" * 32
PLAIN = b"plain text here."


def files_in(root):
    filesystem, path = tv.resolve(root)
    listing = filesystem.scan(path, recursive=True)
    return {
        name: read(f"{root.removesuffix('/') if path else root[:-1]}/{name}")
        for name, found in listing
        if not found.is_directory
    }


@pytest.fixture(params=["local", "gcs", pytest.param("minio", marks=pytest.mark.slow)])
def storage(request):
    return request.getfixturevalue(f"{request.param}_root")


@pytest.fixture
def secret(serve, storage, monkeypatch):
    """The root of a view of ``storage``. No byte that is sent there may be plain text."""
    append, leaks = HostedWriter.append, []
    below, top = tv.resolve(storage)

    def watched(file, data):
        if file._host is below and file._path.startswith(top) and PLAIN in bytes(data):
            leaks.append(file._path)
        append(file, data)

    monkeypatch.setattr(HostedWriter, "append", watched)
    yield serve(tv.layered(storage, Encrypted), key=KEY)
    assert not leaks
    assert [name for name, content in files_in(storage).items() if PLAIN in content] == []


@pytest.mark.sweep(1)
def test_it_conforms(secret):
    report = check_filesystem(secret)
    report.assert_passed()
    assert not report.warnings


@pytest.mark.parametrize("name", ["model", "model.safetensors"])
def test_checkpoints(secret, storage, name, tvfs):  # noqa: F811
    weights = np.frombuffer(PLAIN * 400_000, np.uint8)
    for step in (1, 2):
        tv.save_checkpoint(f"{secret}run/{name}", {"w": weights, "step": np.int64(step)})
    tvfs("ckpt", "cp", f"{secret}run/{name}", f"{secret}copy/{name}")
    tvfs("ckpt", "verify", f"{secret}copy/{name}")
    with tv.load_checkpoint(f"{secret}copy/{name}") as checkpoint:
        assert checkpoint["step"].numpy() == 2
        assert checkpoint["w"].numpy().tobytes() == weights.tobytes()
    assert files_in(storage).keys() == files_in(secret).keys()


@pytest.mark.sweep(1)
def test_copying_syncing_and_moving(secret, storage, tmp_path_factory, tvfs):  # noqa: F811
    outside = tmp_path_factory.mktemp("outside")
    files = {"empty": b"", "small": PLAIN, "deep/large": PLAIN * 700_000}
    for name, content in files.items():
        write(f"{outside}/in/{name}", content)
    tvfs("cp", "-r", outside / "in", f"{secret}a")
    tvfs("cp", "-r", f"{secret}a", f"{secret}b")
    tvfs("mv", f"{secret}b", f"{secret}c")
    stored = files_in(storage)
    assert stored["a/small"] != stored["c/small"]  # Each copy has a counter of its own.

    tvfs("sync", outside / "in", f"{secret}c")
    stored = files_in(storage)
    tvfs("sync", outside / "in", f"{secret}c")
    assert files_in(storage) == stored
    files["small"] = PLAIN[::-1]
    write(f"{outside}/in/small", files["small"])
    write(f"{secret}c/extra", PLAIN)
    tvfs("sync", "--delete", outside / "in", f"{secret}c")
    tvfs("mv", f"{secret}c", outside / "out")
    assert files_in(str(outside / "out")) == files


def test_every_way_to_write_and_read(secret):
    with gfile.GFile(f"{secret}flushed", "wb") as file:
        file.write(PLAIN)
        file.flush()
        file.write(PLAIN)
    with tv.open(f"{secret}new", "xb") as file:
        file.write(PLAIN * 2)
    with tv.transaction(secret) as transaction, transaction.open(f"{secret}staged", "wb") as file:
        file.write(PLAIN * 2)
    filesystem, _ = tv.resolve(secret)
    filesystem.link_file("new", "linked")
    for name in ("flushed", "new", "staged", "linked"):
        with filesystem.new_read_only_memory_region_from_file(name) as region:
            assert region.data() == read(secret + name) == PLAIN * 2
    with pytest.raises(errors.UnimplementedError, match="appending"):
        tv.open(f"{secret}new", "ab")


def test_pandas_reaches_it_through_tvfs(secret):
    pandas = pytest.importorskip("pandas")
    uri = f"tvfs://{secret.removesuffix('://')}/table.csv"
    pandas.DataFrame({"text": [PLAIN.decode()]}).to_csv(uri)
    assert pandas.read_csv(uri)["text"][0] == PLAIN.decode()


@pytest.mark.slow
def test_versions_pass_through_it_and_no_url_does(serve, minio_root, minio_server, tvfs):  # noqa: F811
    minio_server.create_bucket(bucket := uuid.uuid4().hex)
    status = {"Status": "Enabled"}
    minio_server.client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration=status)
    secret = serve(tv.layered(f"s3://{bucket}/top", Encrypted), key=KEY)
    check_filesystem(secret, topics=["versions"]).assert_passed()
    write(f"{secret}a", PLAIN)
    tvfs("rm", f"{secret}a")
    tvfs("restore", f"{secret}a")
    assert read(f"{secret}a") == PLAIN and PLAIN not in read(f"s3://{bucket}/top/a")
    history = dict(tv.resolve(secret)[0].scan_versions(""))["a"]
    assert [each.statistics and each.statistics.length for each in history] == [16, None, 16]
    tvfs("presign", f"s3://{bucket}/top/a")
    assert "does not offer" in tvfs("presign", f"{secret}a", status=None).stderr


def test_a_local_copy_is_plain(secret, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    write(f"{secret}model/a", PLAIN)
    assert (tv.local_copy(f"{secret}model") / "a").read_bytes() == PLAIN


def test_a_wrong_or_missing_key_is_named_and_changes_nothing(serve, local_root, tmp_path_factory):
    layers = tv.layered(local_root, Encrypted, "cache")
    cache = tmp_path_factory.mktemp("cache")
    secret = serve(layers, key=KEY, cache_dir=cache)
    write(f"{secret}a", PLAIN)
    assert read(f"{secret}a") == PLAIN
    with pytest.raises(errors.PermissionDeniedError, match="not encrypted with this key"):
        read(serve(layers, key="00" * 32, cache_dir=cache) + "a")
    with pytest.raises(errors.OpError, match="64 hexadecimal digits"):
        write(serve(layers) + "a", b"lost")
    assert read(f"{secret}a") == PLAIN


@pytest.mark.parametrize("command", ["cp", "mv", "cp -r", "sync"])
def test_encrypting_in_place_is_refused(serve, local_root, command, tvfs):  # noqa: F811
    secret = serve(tv.layered(local_root, Encrypted), key=KEY)
    write(f"{local_root}/d/a", PLAIN * 9)
    names = ("d/a", "d/a") if command in ("cp", "mv") else ("d/.", "d")
    tvfs(*command.split(), f"{local_root}/{names[0]}", secret + names[1], status=1)
    assert files_in(local_root) == {"d/a": PLAIN * 9}
