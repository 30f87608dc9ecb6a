import random

import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.files.location import Location
from tensorvfs.testing import check_filesystem
from tests.plugins.web_server import Handler, web_server
from tests.servers.tls import certificate
from tests.support.stores import read, write

BIG = random.Random(0).randbytes(200_000)
FILES = {"big": BIG, "empty": b"", "d [1]/a?#%41+é": b"odd", "d [1]/e/f": b"deep"}


@pytest.fixture(params=["http", "https"])
def server(request, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate().public))
    for name, content in FILES.items():
        write(f"{tmp_path}/site/top/{name}", content)
    tls = certificate().server if request.param == "https" else None
    with web_server(tmp_path / "site", tls) as server:
        tv.configure(server.url, retries=1)
        yield server
    tv.unregister_filesystem(request.param)


@pytest.mark.parametrize("lacks", ["nothing", "ranges", "ranges lengths"])
@pytest.mark.sweep(1)
def test_a_server_with_listings_conforms(server, lacks):
    for feature in lacks.split():
        setattr(server, f"has_{feature}", False)
    report = check_filesystem(f"{server.url}/top", expected=FILES)
    report.assert_passed()
    assert report.operations["get_children"] == report.operations["stat"] == "native"


@pytest.mark.sweep(1)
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
@pytest.mark.sweep(3)
def test_a_refusal_is_not_taken_for_a_missing_file(server, status, kind):
    server.refuse = lambda request: status
    filesystem, path = tv.resolve(f"{server.url}/top/big")
    with pytest.raises(kind, match=f"{server.url}/top/big: the server answered {status}"):
        filesystem.path_exists(path)
    assert len(server.requests) == (2 if status == 503 else 1)


def test_an_answer_that_breaks_off_is_resumed(server):
    filesystem, path = tv.resolve(f"{server.url}/top/big")
    with filesystem.new_random_access_file(path) as file:
        server.cuts = 3
        assert file.read(0, len(BIG)) == BIG
    ranges = [headers["Range"] for _, headers in server.requests[1:]]
    assert ranges == [f"bytes={first}-199999" for first in (0, 100_000, 150_000, 175_000)]


def test_without_ranges_an_answer_that_breaks_off_is_asked_for_again(server):
    server.has_ranges = False
    filesystem, path = tv.resolve(f"{server.url}/top/big")
    with filesystem.new_random_access_file(path) as file:
        server.cuts = 3
        with pytest.raises(errors.UnavailableError, match="cut short"):
            file.read(0, len(BIG))
        assert file.read(0, len(BIG)) == BIG


def test_one_connection_serves_file_after_file(server):
    assert read(f"{server.url}/top/big") == read(f"{server.url}/top/big") == BIG
    assert len(server.clients) == 1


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


def test_credentials_follow_a_redirect_within_the_origin_but_not_back_to_it(server, tmp_path):
    with web_server(tmp_path / "site") as other:
        server.redirects |= {"/near": "/top/big", "/far": f"{other.url}/back"}
        other.redirects["/back"] = f"{server.url}/top/empty"
        tv.configure(server.url, headers={"X-Token": "secret"})
        assert read(f"{server.url}/near") == BIG
        assert read(f"{server.url}/far") == b""
    sent = {path: headers["X-Token"] for path, headers in server.requests}
    assert (sent["/top/big"], sent["/top/empty"]) == ("secret", None)
    assert read(f"{server.url}/near".replace("//", "//me:pass@")) == BIG
    assert server.requests[-1][1]["Authorization"] == "Basic bWU6cGFzcw=="


def test_a_redirects_target_is_used_until_it_expires(server):
    server.redirects["/moved"] = "/top/big?turn=1"
    filesystem, path = tv.resolve(f"{server.url}/moved")
    with filesystem.new_random_access_file(path) as file:
        assert file.read(0, 5) + file.read(5, 5) == BIG[:10]
        server.redirects["/moved"] = "/top/big?turn=2"
        server.refuse = lambda request: 403 if request.path.endswith("=1") else None
        assert file.read(0, 5) + file.read(5, 5) == BIG[:10]
    assert "".join(path[-1] for path, _ in server.requests) == "d1111d22"


def test_bad_redirects_and_headers_are_refused(server, tmp_path):
    server.redirects |= {"/loop": "/loop", "/local": f"file://{tmp_path}/site/top/big"}
    with pytest.raises(errors.UnknownError, match="redirects"):
        tv.load_checkpoint(f"{server.url}/loop")
    with pytest.raises(errors.UnknownError, match="redirects"):
        read(f"{server.url}/loop")
    with pytest.raises(errors.InvalidArgumentError, match="not http"):
        read(f"{server.url}/local")
    tv.configure(server.url, headers={"X-Token": "one\r\nX-Other: two"})
    with pytest.raises(errors.InvalidArgumentError, match="'X-Token' holds a line break"):
        read(f"{server.url}/top/big")


@pytest.mark.parametrize(
    "typed", ["/step%3D7/w", "/step=7/a+b", "//a///b%2bc", "/%41%7e/%c3%a9%C3%A9", "/a%2fb%20(1)"]
)
def test_a_path_goes_out_as_typed_and_so_do_the_names_derived_from_it(typed):
    location = Location.of(f"https://host{typed}?sig=1")
    assert location.uri == f"https://host{typed}?sig=1"
    assert location.plus(".index").uri == f"https://host{typed}.index?sig=1"
    assert location.child("x y").uri == f"https://host{typed}/x%20y?sig=1"
    assert "%" not in location.name
    folder = typed.rpartition("/")[0].rstrip("/")
    assert location.parent.uri == f"https://host{folder or '/'}?sig=1"


def test_the_server_sees_the_path_as_typed(server):
    assert read(f"{server.url}/top//d%20%5b1%5D/a%3F%23%2541+%C3%A9") == b"odd"
    assert {path for path, _ in server.requests} == {"/top//d%20%5b1%5D/a%3F%23%2541+%C3%A9"}


def test_what_no_url_can_hold_is_escaped_and_dots_are_resolved():
    assert Location.of("http://host/a b/é/100%").uri == "http://host/a%20b/%C3%A9/100%25"
    assert Location.of("http://host/a%3D/b/.././c").uri == "http://host/a%3D/c"


def test_https_checks_the_certificate(tmp_path):
    with web_server(tmp_path, certificate().server) as secure:
        with pytest.raises(errors.UnauthenticatedError, match="certificate"):
            read(f"{secure.url}/a")
        assert not secure.requests


@pytest.mark.parametrize("first_length", [1, 100_000, 65_536])
@pytest.mark.sweep(3)
def test_a_cut_in_an_answer_of_no_length_is_not_taken_for_the_end(server, tmp_path, first_length):
    server.has_ranges = server.has_lengths = False
    write(f"{tmp_path}/site/cut", BIG[: 2 * first_length])
    server.cuts = 2  # The look at the first byte, and the download that finds the length.
    filesystem, path = tv.resolve(f"{server.url}/cut")
    with filesystem.new_random_access_file(path) as file:
        assert file.stat().length == first_length
        with pytest.raises(errors.AbortedError, match="cut short"):
            file.read(0, first_length)
    assert read(f"{server.url}/cut") == BIG[: 2 * first_length]


def test_an_answer_that_breaks_off_after_its_last_byte_is_asked_for_again(server, monkeypatch):
    server.has_ranges = server.has_lengths = False
    filesystem, path = tv.resolve(f"{server.url}/top/big")
    whole = b"0\r\n\r\n"
    endings = [whole, whole, b"", whole]  # Opening takes two answers.

    def send_chunked(handler):
        head = b"HTTP/1.1 200 OK\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n"
        handler.wfile.write(head + b"%x\r\n%b\r\n" % (len(BIG), BIG) + endings.pop(0))
        handler.close_connection = True

    monkeypatch.setattr(Handler, "do_GET", send_chunked)
    with filesystem.new_random_access_file(path) as file:
        assert file.read(0, len(BIG)) == BIG
    assert not endings


@pytest.mark.parametrize("lacks", ["nothing", "ranges", "ranges lengths"])
@pytest.mark.sweep(3)
def test_an_answer_of_not_yet_is_not_taken_for_the_file(server, lacks):
    for feature in lacks.split():
        setattr(server, f"has_{feature}", False)
    server.refuse = lambda request: 202 * (len(server.requests) % 2)
    assert read(f"{server.url}/top/big") == BIG
    server.refuse = lambda request: 202
    with pytest.raises(errors.UnavailableError, match="202 Accepted"):
        read(f"{server.url}/top/big")


@pytest.mark.parametrize("status", [201, 203, 204, 205, 207])
@pytest.mark.parametrize("lacks", ["nothing", "ranges"])
@pytest.mark.sweep(3)
def test_only_a_200_or_a_206_is_a_file(server, status, lacks):
    setattr(server, f"has_{lacks}", False)
    filesystem, path = tv.resolve(f"{server.url}/top/big")
    with filesystem.new_random_access_file(path) as file:
        server.refuse = lambda request: status
        for operation in (lambda: file.read(0, 5), lambda: filesystem.stat(path)):
            with pytest.raises(errors.FailedPreconditionError, match=f"{status} .*not a file"):
                operation()


def test_a_refused_range_is_not_taken_for_an_empty_file(server):
    server.refuse = lambda request: 416 * ("Range" in request.headers)
    assert tv.gfile.stat(f"{server.url}/top/big").length == len(BIG)
    assert read(f"{server.url}/top/empty") == b""


@pytest.mark.parametrize(
    ("name", "signs_any_range", "asked"),
    [("model/resolve/main/big", True, 1), ("moved", True, 2), ("model/resolve/main/big", False, 8)],
)
@pytest.mark.sweep(3)
def test_a_redirect_that_is_signed_for_one_range(server, tmp_path, name, signs_any_range, asked):
    def sign(request):
        server.redirects[request.path] = f"{cdn.url}/top/big?{request.headers.get('Range', '')}"

    def verify(request):
        signed = request.path.partition("?")[2]
        return 403 * (signed != request.headers["Range"] and not (signs_any_range and not signed))

    with web_server(tmp_path / "site") as cdn:
        server.refuse, cdn.refuse = sign, verify
        filesystem, path = tv.resolve(f"{server.url}/{name}")
        with filesystem.new_random_access_file(path) as file:
            for offset in (10, 5000, 70):
                assert file.read(offset, 9) == BIG[offset : offset + 9]
    assert len(server.requests) == asked


def test_a_mirror_of_the_hub_that_serves_files_itself_is_read_by_ranges(server, tmp_path):
    write(f"{tmp_path}/site/model/resolve/main/big", BIG)
    filesystem, path = tv.resolve(f"{server.url}/model/resolve/main/big")
    with filesystem.new_random_access_file(path) as file:
        assert file.read(90_000, 5) + file.read(0, 5) == BIG[90_000:90_005] + BIG[:5]
    assert ["Range" in headers for _, headers in server.requests] == [False, True, True, True]
