"""``tvfs presign`` and fsspec's ``sign``. MinIO and Azurite check the signatures themselves."""

import base64
import hashlib
import json
import time
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.parse import parse_qsl, urlsplit
from urllib.request import Request, urlopen

import pytest
from azure.core.credentials import AccessToken
from azure.storage.blob import UserDelegationKey, generate_blob_sas
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.runtime.fsspec import TensorVFSFileSystem
from tests.servers.azure import ACCOUNT, ACCOUNT_KEY, sas
from tests.servers.proxy import faulty_proxy, pass_on
from tests.servers.tls import certificate, service_account
from tests.servers.web import Handler, serving
from tests.support.stores import write

NAME = "a b+%2F&é?#.bin"


def fetch(url, **request):
    try:
        with urlopen(Request(url, **request)) as response:
            return response.read()
    except HTTPError as error:
        error.close()
        return error.code


def query_of(url):
    return dict(parse_qsl(urlsplit(url).query))


@pytest.mark.parametrize("store", ["minio", "azure"])
def test_a_url_reads_one_file_until_it_expires(store, request, tvfs, monkeypatch):
    root = request.getfixturevalue(f"{store}_root")
    monkeypatch.setenv("TENSORVFS_AZ_ACCOUNT_KEY", ACCOUNT_KEY)
    write(f"{root}/{NAME}", b"content")
    write(f"{root}/other", b"another")
    (brief,) = tvfs("presign", f"{root}/other", "--expires-in", 1).lines
    url, other = tvfs("presign", f"{root}/*").lines
    assert (fetch(url), fetch(other)) == (b"content", b"another")
    assert fetch(f"{other.partition('?')[0]}?{urlsplit(url).query}") == 403
    assert fetch(url, method="DELETE") == 403
    assert fetch(TensorVFSFileSystem().sign(f"{root}/{NAME}", expiration=60)) == b"content"
    time.sleep(2.1)
    assert fetch(brief) == 403


def test_what_cannot_be_signed_is_named(s3_root, tvfs, tmp_path):
    write(file := f"{s3_root}/a", b"content")
    (record,) = tvfs("presign", file, "--json", "--expires", "2d").json
    assert (record["uri"], query_of(record["url"])["X-Amz-Expires"]) == (file, "172800")
    assert fetch(record["url"]) == b"content"
    for expires in ("0", "8d"):
        assert "7 days" in tvfs("presign", file, "--expires", expires, status=1).stderr
    assert "folder" in tvfs("presign", s3_root, status=1).stderr
    assert "no such file" in tvfs("presign", f"{s3_root}/b", status=1).stderr
    write(str(tmp_path / "a"), b"")
    assert "does not offer presigned" in tvfs("presign", tmp_path / "a", status=1).stderr
    with pytest.raises(errors.InvalidArgumentError, match="takes no method"):
        TensorVFSFileSystem().sign(file, method="PUT")


@pytest.fixture
def gcs_key(tmp_path, monkeypatch):
    class Tokens(Handler):
        def answer(self, body):
            self.reply(200, {}, b'{"access_token": "token", "expires_in": 3600}')

    with serving(Tokens) as endpoint:
        key = service_account(endpoint)
        (tmp_path / "key.json").write_text(json.dumps(key))
        monkeypatch.setenv("TENSORVFS_GS_CREDENTIALS_FILE", str(tmp_path / "key.json"))
        yield key


def test_gcs_gets_a_v4_signature_by_the_service_account(gcs_root, gcs_key, tvfs):
    write(f"{gcs_root}/{NAME}", b"content")
    (url,) = tvfs("presign", f"{gcs_root}/{NAME}", "--expires", "15m").lines
    parts, query = urlsplit(url), query_of(url)
    assert (fetch(url), query["X-Goog-Expires"]) == (b"content", "900")
    unsigned = parts.query.rpartition("&X-Goog-Signature")[0]
    request = f"GET\n{parts.path}\n{unsigned}\nhost:{parts.netloc}\n\nhost\nUNSIGNED-PAYLOAD"
    scope = query["X-Goog-Credential"].removeprefix(gcs_key["client_email"] + "/")
    digest = hashlib.sha256(request.encode()).hexdigest()
    signed = f"GOOG4-RSA-SHA256\n{query['X-Goog-Date']}\n{scope}\n{digest}".encode()
    key = serialization.load_pem_private_key(gcs_key["private_key"].encode(), None).public_key()
    key.verify(
        bytes.fromhex(query["X-Goog-Signature"]), signed, padding.PKCS1v15(), hashes.SHA256()
    )


def test_gcs_asks_iam_to_sign_for_an_account_without_a_key(gcs_root, gcs_key, tvfs, monkeypatch):
    import google.auth.transport.requests
    from google.oauth2.credentials import Credentials

    from tensorvfs.plugins.gcs.account import GCSAccount

    def iam(url, headers, **_):
        assert "/machine@example.com:signBlob" in url
        assert headers["Authorization"] == "Bearer token"
        body = json.dumps({"signedBlob": base64.b64encode(b"\xab\xcd").decode()}).encode()
        return SimpleNamespace(status=statuses.pop(0), data=body)

    statuses, credentials = [200, 403], Credentials("token")
    monkeypatch.setattr(GCSAccount, "_find", lambda _: SimpleNamespace(credentials=credentials))
    monkeypatch.setattr(google.auth.transport.requests, "Request", lambda: iam)
    write(file := f"{gcs_root}/a", b"")
    assert "only for a service account" in tvfs("presign", file, status=1).stderr
    credentials.service_account_email = "machine@example.com"
    assert query_of(tvfs("presign", file).lines[0])["X-Goog-Signature"] == "abcd"
    assert "Token Creator" in tvfs("presign", file, status=1).stderr


def test_azure_never_gives_its_own_sas_away(azure_root, tvfs):
    write(f"{azure_root}/a", b"")
    result = tvfs("presign", f"{azure_root}/a", status=1)
    assert "a SAS cannot sign" in result.stderr
    assert "sig=" not in result.output


def test_azure_signs_for_a_token_with_a_delegation_key(azure_root, azure_server, monkeypatch):
    key = UserDelegationKey()
    key.signed_oid, key.signed_tid, key.signed_service = "oid", "tid", "b"
    key.signed_start, key.signed_expiry = "2025-01-01T00:00:00Z", "2025-01-02T00:00:00Z"
    key.signed_version, key.value = "2023-11-03", ACCOUNT_KEY
    fields = {n.title().replace("_", ""): v for n, v in vars(key).items() if v}

    def serve(exchange):
        assert exchange.headers["Authorization"] == "Bearer token"
        if exchange.query.get("comp") == "userdelegationkey":
            assert exchange.target.startswith(f"/{ACCOUNT}/?")
            assert exchange.body.startswith(b"<KeyInfo><Start>")
            body = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
            return exchange.reply(
                200, {}, f"<UserDelegationKey>{body}</UserDelegationKey>".encode()
            )
        del exchange.headers["Authorization"]
        exchange.target += f"?{sas()}"
        pass_on(exchange)

    write(f"{azure_root}/a", b"")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate().public))
    credential = SimpleNamespace(get_token=lambda _: AccessToken("token", int(time.time()) + 3600))
    with faulty_proxy(azure_server.endpoint, certificate().server) as proxy:
        proxy.inject(serve)
        options = {"credential": credential}
        tv.configure("az", endpoint=f"{proxy.endpoint}/{ACCOUNT}", storage_options=options)
        try:
            filesystem, path = tv.resolve(f"{azure_root}/a")
            url = filesystem.presign(path, 60)
        finally:
            tv.unregister_filesystem("az")
    terms = {"permission": "r", "start": query_of(url)["st"], "expiry": query_of(url)["se"]}
    expected = generate_blob_sas(ACCOUNT, *path.split("/", 1), user_delegation_key=key, **terms)
    assert urlsplit(url).query == expected
