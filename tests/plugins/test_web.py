import random
import shutil
import ssl
import subprocess

import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.files.location import Location
from tensorvfs.testing import check_filesystem
from tests.plugins.web_server import web_server
from tests.support.stores import read, write

BIG = random.Random(0).randbytes(200_000)
FILES = {"big": BIG, "empty": b"", "d [1]/a?#%41+é": b"odd", "d [1]/e/f": b"deep"}


@pytest.fixture
def server(tmp_path):
    for name, content in FILES.items():
        write(f"{tmp_path}/site/top/{name}", content)
    with web_server(tmp_path / "site") as server:
        tv.configure(server.url, retries=1)
        yield server


@pytest.mark.parametrize("lacks", ["nothing", "ranges", "ranges lengths"])
def test_a_server_with_listings_conforms(server, lacks):
    for feature in lacks.split():
        setattr(server, f"has_{feature}", False)
    report = check_filesystem(f"{server.url}/top", expected=FILES)
    report.assert_passed()
    assert report.operations["get_children"] == report.operations["stat"] == "native"


def test_a_server_without_listings_says_that_it_cannot_list(server):
    server.has_listings = False
    check_filesystem(f"{server.url}/top/big").assert_passed()
    filesystem, top = tv.resolve(f"{server.url}/top")
    assert filesystem.is_directory(top)
    for path in (top, f"{top}/unknown"):
        with pytest.raises(errors.UnimplementedError, match="does not list"):
            filesystem.get_children(path)


def test_without_ranges_a_file_is_downloaded_once(server):
    server.has_ranges = False
    filesystem, path = tv.resolve(f"{server.url}/top/big")
    with filesystem.new_random_access_file(path) as file:
        for offset in (100_000, 5, 199_990, 0):
            assert file.read(offset, 10) == BIG[offset : offset + 10]
    assert len(server.requests) == 2  # The open, and the download.


def test_a_server_that_stops_honouring_ranges_gives_no_wrong_bytes(server):
    server.has_etags = False
    filesystem, path = tv.resolve(f"{server.url}/top/big")
    with filesystem.new_random_access_file(path) as file:
        server.has_ranges = False
        assert file.read(1000, 10) == BIG[1000:1010]


def test_names_derived_from_a_url_keep_its_query(server):
    server.refuse = lambda request: None if request.path.endswith("?sig=a%2Fb/c") else 403
    folder = Location.of(f"{server.url}/top/d%20%5B1%5D?sig=a%2Fb/c#fragment")
    assert folder.name == "d [1]"
    odd = folder.child("a?#").plus("%41+é")
    assert read(odd.uri) == b"odd"
    assert folder.parent.child("big").uri == f"{server.url}/top/big?sig=a%2Fb/c"


def test_an_escaped_slash_stays_escaped(server):
    assert read(f"{server.url}/top%2Fbig") == BIG
    assert {path for path, _ in server.requests} == {"/top%2Fbig"}


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (401, errors.UnauthenticatedError),
        (403, errors.PermissionDeniedError),
        (503, errors.UnavailableError),
    ],
)
def test_a_refusal_is_not_taken_for_a_missing_file(server, status, kind):
    server.refuse = lambda request: status
    filesystem, path = tv.resolve(f"{server.url}/top/big")
    with pytest.raises(kind, match=f"{server.url}/top/big: the server answered {status}"):
        filesystem.path_exists(path)
    assert len(server.requests) == (2 if status == 503 else 1)


@pytest.mark.parametrize("has_ranges", [True, False])
def test_an_answer_that_breaks_off_is_asked_for_again(server, has_ranges):
    server.has_ranges = has_ranges
    filesystem, path = tv.resolve(f"{server.url}/top/big")
    with filesystem.new_random_access_file(path) as file:
        server.cuts = 3
        with pytest.raises(errors.UnavailableError, match="cut short"):
            file.read(0, len(BIG))
        assert file.read(0, len(BIG)) == BIG


def test_a_file_that_changes_while_open_is_never_mixed(server, tmp_path):
    filesystem, path = tv.resolve(f"{server.url}/top/big")
    with filesystem.new_random_access_file(path) as file:
        (tmp_path / "site/top/big").write_bytes(BIG[::-1])
        with pytest.raises(errors.AbortedError):
            file.read(0, 10)


def test_credentials_do_not_follow_a_redirect(server, tmp_path):
    with web_server(tmp_path / "site") as other:
        server.redirects["/moved"] = f"{other.url}/top/big"
        tv.configure(server.url, headers={"X-Token": "secret"})
        assert read(f"{server.url}/moved") == BIG
        assert read(f"{server.url}/moved".replace("//", "//me:pass@")) == BIG
    assert server.requests[0][1]["X-Token"] == "secret"
    assert server.requests[-1][1]["Authorization"] == "Basic bWU6cGFzcw=="
    assert not any("X-Token" in each or "Authorization" in each for _, each in other.requests)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_https_checks_the_certificate(server, tmp_path, monkeypatch):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    with web_server(tmp_path / "site", tls) as secure:
        with pytest.raises(errors.UnauthenticatedError, match="certificate"):
            read(f"{secure.url}/top/big")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        tv.unregister_filesystem("https")
        assert read(f"{secure.url}/top/big") == BIG
    tv.unregister_filesystem("https")
