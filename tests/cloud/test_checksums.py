"""Checksums of whole objects: stored by every kind of write, never stale, and shown."""

import base64
import gzip
import hashlib
import json
import re
import zlib

import google_crc32c
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import tensorvfs as tv
from tensorvfs.base import checksums
from tensorvfs.cli.main import tvfs
from tensorvfs.errors import AbortedError
from tensorvfs.filesystem_api import CopyDetails, FilesystemWrapper
from tensorvfs.plugins.s3.client import S3Client
from tests.cloud.conftest import LARGE, PART, everywhere, on
from tests.servers.programs import BUCKET
from tests.servers.proxy import answer

SIZES = pytest.mark.parametrize("content", [b"", b"small", LARGE], ids=["empty", "small", "large"])


def true_checksums(content):
    """Give them as other people's code computes them."""
    return {
        "crc32": f"{zlib.crc32(content):08x}",
        "crc32c": f"{google_crc32c.value(content):08x}",
        **{name: hashlib.new(name, content).hexdigest() for name in ("md5", "sha1", "sha256")},
    }


def stored(cloud, name):
    """Give an object's checksums, having made sure that each is that of its content."""
    path = cloud.path(name)
    listed = dict(cloud.fs.scan(cloud.folder))[name]
    found = cloud.fs.get_checksums(path, listed)
    with cloud.open(name) as file:
        for each in (listed.checksums, cloud.fs.stat(path).checksums, file.stat().checksums):
            assert each.items() <= found.items()
    assert found.items() <= true_checksums(cloud.read(name)).items()
    return set(found)


def test_the_algorithms_are_the_standard_ones():
    expected = true_checksums(b"123456789") | {"crc64nvme": "ae8b14860a799888"}
    assert {
        name: checksums.compute(name, b"123456789") for name in checksums.DIGEST_SIZES
    } == expected


@given(st.lists(st.binary(max_size=300)), st.sampled_from(sorted(checksums.DIGEST_SIZES)))
def test_pieces_give_the_checksum_of_the_whole(pieces, algorithm):
    whole, running = checksums.compute(algorithm, b"".join(pieces)), checksums.Checksum(algorithm)
    for piece in pieces:
        running.update(memoryview(piece))
    assert running.hexdigest() == whole
    if algorithm in checksums.CRCS:
        ranges = [(checksums.compute(algorithm, piece), len(piece)) for piece in pieces]
        assert checksums.combine(algorithm, ranges) == whole


def test_only_a_whole_digest_is_taken_from_a_store():
    texts = {"crc32": "NSRBwg==", "crc32c": "NSRBwg==-2", "md5": "NSRBwg==", "sha1": "é"}
    assert checksums.from_base64(**texts, sha256=None) == {"crc32": "352441c2"}


@SIZES
@pytest.mark.parametrize("condition", [{}, {"if_absent": True}])
@everywhere
def test_an_upload_stores_a_crc_of_the_whole(cloud, content, condition):
    cloud.write("a", content, **condition)
    assert stored(cloud, "a") & checksums.CRCS


@SIZES
@everywhere
def test_so_does_one_that_is_staged_unless_it_is_empty(cloud, content):
    with cloud.fs.new_atomic_file(cloud.path("a")) as file:
        file.append(content)
        file.stage()
    assert stored(cloud, "a") & checksums.CRCS or not content


@everywhere
def test_so_does_one_whose_first_part_goes_last(cloud):
    with cloud.fs.new_atomic_file(cloud.path("a")) as file:
        assert file.hold_start(4)
        file.append(LARGE)
        file.rewrite_start(b"head")
    assert stored(cloud, "a") & checksums.CRCS


@on("minio", "gcs")
def test_so_does_one_that_is_resumed(cloud):
    tokens = []
    with cloud.fs.start_copy(cloud.path("a"), CopyDetails(on_token=tokens.append)) as file:
        file.append(LARGE[: 2 * PART])
        file.stage()
        file.abort()
    resumed = CopyDetails(token=tokens[-1])
    with cloud.requests() as made, cloud.fs.start_copy(cloud.path("a"), resumed) as file:
        file.append(LARGE)
    assert sum(each.is_part for each in made) == 1
    assert stored(cloud, "a") & checksums.CRCS


@on("minio", "gcs")
def test_the_server_refuses_an_upload_that_lacks_a_part(cloud):
    def without_last_part(exchange):
        exchange.body = re.sub(rb"<Part><PartNumber>3<.*</Part>", b"", exchange.body)
        exchange.headers.replace_header("Content-Length", str(len(exchange.body)))
        exchange.reply(*exchange.forward())

    cloud.configure(max_attempts=2)
    cloud.proxy.inject(without_last_part, lambda each: each.publishes)
    with pytest.raises(tv.errors.OpError, match=r"(?i)checksum|crc"):
        cloud.write("a", LARGE)
    assert cloud.names() == []


@SIZES
@on("minio", "gcs")
def test_a_copy_keeps_a_checksum(cloud, content):
    cloud.write("a", content)
    cloud.fs.copy_file(cloud.path("a"), cloud.path("b"))
    assert stored(cloud, "b") & checksums.CRCS


@on("minio")
def test_a_large_copy_is_one_request_where_parts_would_lose_the_checksum(cloud):
    content = bytes((256 << 20) + 1)
    cloud.configure(endpoint=cloud.server.endpoint, part_size="64MiB")
    cloud.write("a", content)
    cloud.fs.copy_file(cloud.path("a"), cloud.path("b"))
    found = cloud.fs.get_checksums(cloud.path("b"), cloud.fs.stat(cloud.path("b")))
    assert found["crc32"] == f"{zlib.crc32(content):08x}"


@SIZES
@on("s3", "minio", "gcs", "seaweedfs")
@pytest.mark.sweep(2)
def test_an_append_and_a_copy_in_parts_leave_no_stale_checksum(cloud, content, request):
    store = request.node.callspec.params["cloud"]
    if cloud.scheme == "s3":
        cloud.configure(copy_part_size=PART)
    cloud.write("a", content)
    with cloud.fs.new_appendable_file(cloud.path("a")) as file:
        file.append(b"more")
    cloud.fs.copy_file(cloud.path("a"), cloud.path("b"))
    stored(cloud, "b")
    is_renewed = cloud.scheme == "gs" or (content is not LARGE and store != "seaweedfs")
    assert bool(stored(cloud, "a")) == is_renewed


@on("s3")
def test_amazon_renews_the_crc_from_those_of_the_copied_parts(cloud, monkeypatch):
    def with_crc(exchange):
        first, last = map(int, re.findall(r"\d+", exchange.headers["x-amz-copy-source-range"]))
        crc = base64.b64encode(zlib.crc32(LARGE[first : last + 1]).to_bytes(4))
        status, headers, body = exchange.forward()
        field = b"<ChecksumCRC32>%s</ChecksumCRC32></CopyPartResult>" % crc
        exchange.reply(status, headers, body.replace(b"</CopyPartResult>", field))

    monkeypatch.setattr(S3Client, "is_amazon", lambda self, bucket: True)
    cloud.configure(copy_part_size=PART)
    cloud.put("a", LARGE)
    cloud.proxy.inject(with_crc, lambda each: "x-amz-copy-source-range" in each.headers)
    cloud.fs.copy_file(cloud.path("a"), cloud.path("b"))
    with cloud.fs.new_appendable_file(cloud.path("a")) as file:
        file.append(b"more")
    assert stored(cloud, "a") == stored(cloud, "b") == {"crc32"}


@pytest.mark.parametrize(
    ("headers", "is_md5"),
    [
        ({"Server": "MinIO"}, True),
        ({"X-Rgw-Object-Type": "Normal"}, True),
        ({"Server": "Unheard of"}, False),
        ({"Server": "MinIO", "X-Amz-Server-Side-Encryption": "AES256"}, False),
        ({"Server": "MinIO", "X-Amz-Server-Side-Encryption": "aws:kms"}, False),
        ({"Server": "MinIO", "X-Amz-Server-Side-Encryption-Customer-Algorithm": "AES256"}, False),
        ({"Server": "MinIO", "Etag": f'"{"0" * 32}-2"'}, False),
    ],
)
@on("s3")
def test_an_etag_is_an_md5_only_where_that_is_certain(cloud, headers, is_md5):
    def altered(exchange):
        status, found, body = exchange.forward()
        exchange.reply(status, found | headers, body)

    cloud.put("a", b"x")
    cloud.proxy.inject(altered)
    assert ("md5" in cloud.fs.stat(cloud.path("a")).checksums) == is_md5


@on("minio")
def test_others_checksums_count_unless_they_are_of_parts(cloud):
    client, place = cloud.server.client, {"Bucket": BUCKET, "Key": cloud.key("a")}
    client.put_object(**place, Body=b"x", ChecksumAlgorithm="SHA256")
    assert stored(cloud, "a") == {"sha256", "md5"}
    place["UploadId"] = client.create_multipart_upload(**place, ChecksumAlgorithm="CRC32")[
        "UploadId"
    ]
    sent = client.upload_part(**place, PartNumber=1, Body=b"x", ChecksumAlgorithm="CRC32")
    part = {"PartNumber": 1, "ETag": sent["ETag"], "ChecksumCRC32": sent["ChecksumCRC32"]}
    client.complete_multipart_upload(**place, MultipartUpload={"Parts": [part]})
    assert stored(cloud, "a") == set()


@on("minio")
def test_whoever_may_not_decrypt_gets_what_a_plain_look_tells(cloud):
    cloud.write("a", b"x")
    cloud.proxy.inject(answer(403), lambda each: "x-amz-checksum-mode" in each.headers)
    assert stored(cloud, "a") == {"md5"}


@on("s3")
def test_the_checksum_of_a_later_version_is_never_given(cloud):
    cloud.write("a", b"old")
    old = cloud.fs.stat(cloud.path("a"))
    cloud.write("a", b"new")
    with pytest.raises(AbortedError):
        cloud.fs.get_checksums(cloud.path("a"), old)


@on("gcs")
def test_a_gcs_listing_tells_checksum_and_encoding(cloud):
    cloud.server.put(BUCKET, cloud.key("a"), gzip.compress(b"x"), {"contentEncoding": "gzip"})
    cloud.put("b", b"x")
    listed = dict(cloud.fs.scan(cloud.folder))
    assert [listed[name].content_encoding for name in "ab"] == ["gzip", None]
    with cloud.requests() as made:
        assert cloud.fs.get_checksums(cloud.path("b"), listed["b"]).keys() == {"crc32c", "md5"}
    assert not made


@on("gcs")
def test_a_layer_that_may_change_bytes_hides_the_checksums(cloud):
    class Changing(FilesystemWrapper):
        def wrap_reader(self, path, file):
            return file

    class Watching(FilesystemWrapper):
        is_transparent = True
        wrap_reader = Changing.wrap_reader

    cloud.put("a", b"x")
    for layer, expected in (Changing(cloud.fs), False), (Watching(cloud.fs), True):
        found, listed = layer.stat(cloud.path("a")), dict(layer.scan(cloud.folder))["a"]
        told = found.checksums, listed.checksums, layer.get_checksums(cloud.path("a"), found)
        assert set(map(bool, told)) == {expected}


def test_stat_shows_them(cloud):
    cloud.write("a", LARGE)
    name = "crc32" if cloud.scheme == "s3" else "crc32c"
    digest = true_checksums(LARGE)[name]
    text = CliRunner().invoke(tvfs, ["stat", f"{cloud.uri}/a"]).output
    assert f"{name}: {digest}" in " ".join(text.split())
    (record,) = json.loads(CliRunner().invoke(tvfs, ["stat", "--json", f"{cloud.uri}/*"]).output)
    assert record["checksums"] == {name: digest}
