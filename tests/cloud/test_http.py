"""The HTTP client under every scheme: its policy, its log, and what it leaves to the program."""

import gc
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing
from email.utils import formatdate
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.base.threads import Cancellation, Job
from tensorvfs.cli.main import tvfs
from tensorvfs.files.ranges.window import Window
from tensorvfs.plugins.http import authorities, client, connections, handles, libcurl, retries
from tensorvfs.plugins.http.messages import Headers, Request, Response
from tests.cloud.conftest import LARGE, PART, on
from tests.servers import proxy
from tests.servers.tls import certificate
from tests.servers.web import Handler, serving
from tests.support import isolation
from tests.support.stores import read

pytestmark = pytest.mark.usefixtures("forgets_settings")


@pytest.fixture(params=["native", "callbacks"])
def each_handle(request, monkeypatch):
    if request.param == "callbacks":
        monkeypatch.setattr(libcurl, "functions", lambda: None)


@pytest.fixture
def clock(monkeypatch):
    """Makes the waits between attempts pass at once, and gives the list of them."""
    waits = []
    monkeypatch.setattr(retries, "_FIRST_DELAY", 0.05)
    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=lambda: sum(waits)))
    event = SimpleNamespace(wait=waits.append)
    monkeypatch.setattr(retries, "threading", SimpleNamespace(Event=lambda: event))
    return waits


@pytest.mark.skipif(sys.platform == "win32", reason="there, pycurl has libcurl built in")
def test_pycurls_extension_leads_to_the_functions_of_libcurl():
    assert libcurl.functions(), "pycurl._pycurl has moved, so every transfer now takes the GIL"


@on("minio")
def test_a_transfer_calls_no_python_for_its_bytes(cloud):
    cloud.configure(part_size="1GiB")
    cloud.write("a", b"opens the connection")
    counts, ours = [0], os.path.dirname(libcurl.__file__)

    def count(frame, event, _):
        counts[-1] += event == "call" and frame.f_code.co_filename.startswith(ours)

    def transfer():
        sys.setprofile(count)
        for content in (LARGE[:200_000], LARGE):
            counts.append(0)
            cloud.write("a", content)
            file, buffer = cloud.open("a"), bytearray(min(len(content), 8 << 20))
            file.read_into(0, memoryview(buffer))

    thread = threading.Thread(target=transfer)
    thread.start()
    thread.join()
    assert 0 < counts[2] <= counts[1] + 10


@on("minio", "gcs")
def test_either_handle_writes_reads_and_resumes(cloud, each_handle):
    cloud.write("a", LARGE)
    cloud.proxy.inject(proxy.cut_short, lambda each: each.is_read, times=1)
    assert cloud.read("a") == LARGE
    cloud.proxy.inject(proxy.answer(403, "Refused"), lambda each: each.is_read)
    with pytest.raises(errors.PermissionDeniedError, match="Refused: On purpose"):
        cloud.open("a").read(500_000, 1)


@on("gcs")
def test_a_write_is_never_repeated_behind_our_back(cloud, each_handle):
    cloud.configure(max_attempts=1)
    cloud.write("opens the connection", b"")
    cloud.proxy.inject(proxy.lose_answer, lambda each: each.publishes)
    with cloud.requests() as made, pytest.raises(errors.UnavailableError):
        cloud.write("a", b"content")
    assert sum(each.publishes for each in made) == 1


@on("gcs")
def test_either_handle_notices_a_stall(cloud, each_handle):
    cloud.configure(request_timeout=0.05, max_attempts=1)
    cloud.proxy.inject(proxy.stall)
    with pytest.raises(errors.DeadlineExceededError):
        cloud.open("a")


@on("gcs")
def test_ctrl_c_ends_a_request_and_the_next_one_works(cloud):
    def interrupt(exchange):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        proxy.stall(exchange)

    cloud.put("a", b"content")
    cloud.proxy.inject(interrupt, times=1)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            cloud.read("a")
    finally:
        signal.signal(signal.SIGINT, before)
    assert not connections._watchdog.watches
    assert cloud.read("a") == b"content"


@on("gcs")
@pytest.mark.parametrize("fault", [proxy.stall, proxy.answer(503, headers={"Retry-After": "50"})])
def test_an_interruption_ends_a_request_on_another_thread_but_not_its_clean_up(cloud, fault):
    cancellation, arrived = Cancellation(), threading.Event()

    def work():
        try:
            cloud.read("a")
        finally:
            cloud.fs.delete_file(cloud.path("a"))

    cloud.put("a", b"content")
    cloud.proxy.inject(lambda each: (arrived.set(), fault(each)), times=1)
    job = Job(lambda: cancellation.cover(work))
    assert arrived.wait(30)
    threading.Timer(0.1, cancellation.interrupt).start()
    job.wait()
    assert job.failure and not isinstance(job.failure, Exception)
    assert cloud.names() == []


@on("gcs")
def test_ctrl_c_does_not_wait_for_the_reads_of_a_stalled_copy(cloud, tmp_path):
    stalled = []

    def interrupt_the_last(exchange):
        stalled.append(exchange)
        if len(stalled) == 4 and stalled[-1] is exchange:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        proxy.stall(exchange)

    for name in "ab":
        cloud.put(name, LARGE)
    cloud.proxy.inject(interrupt_the_last, lambda each: each.is_read, times=4)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()  # A finalizer of an earlier test's garbage would swallow the interruption.
    try:
        result = CliRunner().invoke(tvfs, ["cp", "-r", cloud.uri, str(tmp_path / "copy")])
    finally:
        gc.enable()
        signal.signal(signal.SIGINT, before)
    assert "Aborted" in result.output
    reads = [(each.target, each.headers["Range"]) for each in cloud.proxy.seen if each.is_read]
    assert len(set(reads)) == len(reads), "none timed out and was repeated"
    assert not list(tmp_path.glob("copy/*"))


@on("gcs")
def test_a_read_ahead_that_was_interrupted_is_made_again_for_the_next_reader(cloud):
    cloud.put("a", LARGE)
    cancellation = Cancellation()
    cancellation.interrupt()
    with cloud.open("a") as file, closing(Window(file)) as window:
        cancellation.cover(lambda: window.start(PART, memoryview(bytearray(10))))
        assert window.reads[0].content() == LARGE[PART : PART + 10]
        assert window.reads[0].job.was_stopped


def test_a_wait_beyond_the_deadline_is_named(cloud):
    cloud.proxy.inject(proxy.answer(503, headers={"Retry-After": "500"}))
    with pytest.raises(errors.UnavailableError, match=r"wait of 500 s.*retry_deadline"):
        cloud.open("a")


@on("s3")
@pytest.mark.parametrize("variable", ["AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_an_empty_variable_names_no_authority(cloud, variable, monkeypatch):
    monkeypatch.setenv(variable, "")
    cloud.configure(parallelism=3)
    cloud.write("a", b"content")
    assert cloud.read("a") == b"content"


@on("s3")
def test_plain_http_to_a_port_that_wants_tls_is_explained(cloud):
    cloud.proxy.inject(lambda each: each.reply(400, {}, b"This port speaks HTTPS."))
    with pytest.raises(errors.InvalidArgumentError, match="https://"):
        cloud.open("a")


def test_retries_last_for_the_deadline(cloud, clock):
    cloud.put("a", b"content")
    cloud.proxy.inject(proxy.answer(503), lambda _: sum(clock) < 59)
    assert cloud.read("a") == b"content"
    assert len(clock) > 10


@on("gcs")
def test_a_store_that_is_down_gets_one_attempt_for_each_file_until_it_answers(cloud, clock):
    cloud.proxy.inject(proxy.answer(503))
    with pytest.raises(errors.UnavailableError, match=r"times in 60\.0 s"):
        cloud.open("a")
    with cloud.requests() as made:
        for name in "bcd":
            with pytest.raises(errors.UnavailableError, match="503"):
                cloud.open(name)
    assert len(made) == 3
    cloud.proxy.heal()
    cloud.write("a", b"content")
    cloud.proxy.inject(proxy.answer(503), times=2)
    assert cloud.read("a") == b"content"


def test_a_store_that_times_out_is_not_waited_for_again_and_again(clock):
    policy = retries.RetryPolicy(60, None)
    silence = retries.Transient(errors.DeadlineExceededError("silent"), is_timeout=True)
    for _ in range(2):
        policy.check("origin")
        policy.note_outage("origin", silence, seconds_lost=20)
    with pytest.raises(errors.UnavailableError, match="not tried: silent"):
        policy.check("origin")
    policy.check("another")
    clock.append(21)
    policy.check("origin")


@pytest.fixture
def deaf_endpoint():
    with socket.socket() as bound_but_deaf:
        bound_but_deaf.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound_but_deaf.getsockname()[1]}"


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_only_the_command_gives_up_early_on_an_endpoint(scheme, deaf_endpoint, clock):
    tv.configure(scheme, endpoint=deaf_endpoint)
    result = CliRunner().invoke(tvfs, ["cat", f"{scheme}://bucket/a"])
    for part in (f"cannot reach the endpoint {deaf_endpoint}", f"{scheme}.endpoint", "3 times"):
        assert part in result.stderr
    with pytest.raises(errors.UnavailableError, match=r"cannot reach.*times in 60\.0 s"):
        read(f"{scheme}://bucket/a")


@pytest.mark.parametrize(("is_command", "stalls"), [(False, 3), (True, 1)])
def test_first_connections_that_stall_are_tried_again(is_command, stalls, monkeypatch):
    class Stalling(Content):
        def setup(self):
            self.server.seen = getattr(self.server, "seen", 0) + 1
            if self.server.seen <= stalls:
                over.wait(60)
            super().setup()

    over = threading.Event()
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate().public))
    with serving(Stalling, certificate().server) as origin:
        tv.configure(origin, timeout=0.3)
        try:
            if is_command:
                assert CliRunner().invoke(tvfs, ["cat", f"{origin}/a"]).stdout == "content"
            else:
                assert read(f"{origin}/a") == b"content"
        finally:
            over.set()
            tv.unregister_filesystem("https")


@on("gcs")
def test_a_rate_limit_is_waited_for_beyond_the_default_deadline_but_not_a_set_one(
    cloud, clock, caplog
):
    limited = proxy.answer(429, headers={"RateLimit": '"api";r=7;t=900, "resolvers";r=0;t=280'})
    cloud.put("a", b"content")
    cloud.proxy.inject(limited, times=1)
    assert cloud.read("a") == b"content"
    assert clock == [280]
    assert "waiting 280 s" in caplog.text
    cloud.proxy.inject(limited)
    with pytest.raises(errors.UnavailableError, match="tried 3 times"):
        cloud.read("a")
    cloud.configure(retry_deadline=59)
    with pytest.raises(errors.UnavailableError, match="wait of 280 s"):
        cloud.read("a")
    assert clock == [280] * 3


@on("s3", "gcs")
def test_a_206_that_holds_less_than_was_asked_for_is_continued(cloud, clock):
    def shorten(exchange):
        first, last = map(int, exchange.headers["Range"].removeprefix("bytes=").split("-"))
        exchange.headers.replace_header("Range", f"bytes={first}-{min(last, first + 299_999)}")
        exchange.reply(*exchange.forward())

    cloud.configure(max_attempts=1)
    cloud.put("a", LARGE[:2_000_000])
    cloud.proxy.inject(shorten, lambda each: each.is_read)
    assert cloud.read("a") == LARGE[:2_000_000]
    assert not clock


@pytest.mark.parametrize("setting", [{handles.pycurl.HTTP_VERSION: 77}, {handles.pycurl.PORT: -9}])
def test_a_setting_that_libcurl_refuses_is_an_error_at_once(
    setting, each_handle, clock, monkeypatch
):
    monkeypatch.setattr(connections, "_FIXED", connections._FIXED | setting)
    with serving(Content) as origin:
        tv.configure(origin, timeout=17)
        with pytest.raises(errors.UnimplementedError, match=r"refuses the setting .*(VERS|PORT)"):
            read(f"{origin}/a")
    tv.unregister_filesystem("http")
    assert not clock


@on("gcs")
def test_no_other_thread_calls_libcurl_on_a_handle_that_is_at_work(cloud, monkeypatch):
    real, workers, intruders = libcurl.functions(), {}, []

    def watched(name):
        def call(easy, *arguments):
            if workers.get(easy, threading.get_ident()) != threading.get_ident():
                intruders.append(name)
            if name != "curl_easy_perform":
                return getattr(real, name)(easy, *arguments)
            workers[easy] = threading.get_ident()
            code = real.curl_easy_perform(easy)
            del workers[easy]
            return code

        return call

    names = {name for name in vars(real) if "_easy_" in name} - {"curl_easy_init"}
    spy = SimpleNamespace(**vars(real) | {name: watched(name) for name in names})
    monkeypatch.setattr(libcurl, "functions", lambda: spy)
    cloud.configure(request_timeout=0.2, max_attempts=1)
    cloud.proxy.inject(proxy.stall)
    with pytest.raises(errors.DeadlineExceededError):
        cloud.open("a")
    assert not intruders


@pytest.mark.parametrize("counts", [True, False], ids=["with our C", "without"])
def test_a_slow_answer_goes_on_and_a_silent_one_ends(counts, monkeypatch):
    class Trickle(Handler):
        def answer(self, body):
            self.reply(200, {"Content-Length": 12_000}, b"")
            for _ in range(12 if self.path == "/slow" else 0):
                self.wfile.write(bytes(1000))
                over.wait(0.1)
            over.wait(60)

    over = threading.Event()
    if not counts:
        monkeypatch.setattr(libcurl, "_counters", dict)
    pool = connections.Connections(
        connect_timeout=30, request_timeout=0.6, verify=True, ca_bundle=None
    )
    with serving(Trickle) as origin, closing(pool):
        try:
            with pytest.raises(connections.NetworkFailure) as caught:
                pool.send(Request("GET", origin=origin), f"{origin}/silent", {})
            assert pool.send(Request("GET", origin=origin), f"{origin}/slow", {}).received == 12_000
        finally:
            over.set()
    assert caught.value.is_timeout and not caught.value.is_connecting
    assert (caught.value.reason == "timed out") == bool(libcurl._counters()), "by the watchdog"


def test_debug_says_when_the_slower_path_is_in_use(each_handle):
    with serving(Content) as origin:
        result = CliRunner().invoke(tvfs, ["cat", f"{origin}/a", "--debug", "-o", "http.timeout=9"])
    tv.unregister_filesystem("http")
    assert ("callbacks, which are slower" in result.stderr) == (libcurl.functions() is None)


@on("s3")
def test_retry_after_is_honoured_with_s3s_own_code_too(cloud, clock):
    cloud.proxy.inject(proxy.answer(503, "SlowDown", {"Retry-After": "7"}), times=1)
    cloud.fs.get_children(cloud.folder)
    assert clock == [7]


def test_retry_after_may_be_a_date():
    dates = [f"Date: {formatdate(100, usegmt=True)}", f"Retry-After: {formatdate(130)}"]
    assert client.retry_after(Response(503, Headers(dates))) == 30
    assert client.retry_after(Response(503, Headers(["Retry-After: soon"]))) == 0


@on("s3")
@pytest.mark.parametrize("kept", [0, 1, 20, 60, -5])
def test_a_200_whose_xml_is_cut_short_is_repeated(cloud, kept):
    def cut(exchange):
        status, headers, body = exchange.forward()
        exchange.reply(status, headers, b"  " + body.strip()[:kept])

    cloud.put("a", b"content")
    cloud.proxy.inject(cut, lambda each: "x-amz-copy-source" in each.headers, times=1)
    cloud.fs.copy_file(cloud.path("a"), cloud.path("b"))
    cloud.proxy.inject(cut, times=1)
    assert cloud.fs.get_children(cloud.folder) == ["a", "b"]


@on("s3")
def test_a_file_that_holds_half_a_document_is_read_as_it_is(cloud):
    cloud.put("a", b"<?xml version='1.0'?><Notes>")
    cloud.proxy.inject(proxy.without_header("Range"))
    assert cloud.read("a") == b"<?xml version='1.0'?><Notes>"


@on("s3")
def test_a_region_redirect_costs_no_attempt(cloud):
    moved = proxy.answer(301, "PermanentRedirect", {"x-amz-bucket-region": "eu-west-2"})
    cloud.configure(max_attempts=1)
    cloud.proxy.inject(moved, times=1)
    assert cloud.fs.is_directory(cloud.folder)


@on("minio")
def test_errors_and_the_log_carry_the_request_id_and_no_secret(cloud, caplog):
    cloud.configure(access_key_id="some-id", secret_access_key="hunter2", session_token="hunter3")
    cloud.proxy.inject(proxy.answer(503), times=1)
    with caplog.at_level(logging.DEBUG, "tensorvfs"), pytest.raises(errors.OpError) as caught:
        cloud.open("a")
    first, second = (each.message for each in caplog.records if each.name == "tensorvfs")
    assert first.startswith(f"GET {cloud.proxy.endpoint}/{cloud.path('a')} 503, ")
    assert first.endswith(" ms, attempt 1")
    assert second.partition("attempt 2")[2].startswith(" (request id ")
    assert second.partition("attempt 2")[2] in str(caught.value)
    assert "hunter" not in first + second


class Content(Handler):
    def answer(self, body):
        self.reply(200, {}, b"content")


def test_debug_prints_each_request():
    with serving(Content) as origin:
        url = origin.replace("//", "//me:hunter2@") + "/a?X-Amz-Signature=hunter2"
        result = CliRunner().invoke(tvfs, ["cat", url, "--debug"])
        assert not CliRunner().invoke(tvfs, ["cat", url]).stderr
    assert result.stdout == "content"
    assert f"GET {origin}/a?X-Amz-Signature=<hidden> 200, " in result.stderr
    assert "hunter2" not in result.stderr


def test_an_untrusted_certificate_is_the_same_error_on_every_scheme():
    kinds = set()
    with serving(Content, certificate().server) as origin:
        for scheme in ("s3", "gs"):
            tv.configure(scheme, endpoint=origin, anonymous=True)
        for uri in ("s3://bucket/a", "gs://bucket/a", f"{origin}/a"):
            cure = rf"not trusted.*{uri.partition(':')[0]}\.ca_bundle"
            with pytest.raises(errors.UnavailableError, match=cure) as caught:
                read(uri)
            kinds.add(caught.type)
    assert len(kinds) == 1


@pytest.mark.parametrize(
    "source", ["SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "certifi"]
)
def test_the_customary_authorities(source, monkeypatch, tmp_path):
    path = certificate().public
    if source == "SSL_CERT_DIR":
        if not shutil.which("openssl"):
            pytest.skip("openssl names the certificates in a folder")
        shutil.copy(path, tmp_path)
        subprocess.run(["openssl", "rehash", path := tmp_path], check=True)
    if source == "certifi":
        monkeypatch.setattr(authorities.certifi, "where", lambda: str(path))
    else:
        monkeypatch.setenv(source, str(path))
    with serving(Content, certificate().server) as origin:
        tv.configure(origin, retries=0)
        assert read(f"{origin}/a") == b"content"
    tv.unregister_filesystem("https")  # Its client would go on trusting this source.


@on("minio")
def test_the_aws_bundle_replaces_the_other_authorities(cloud, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", authorities.certifi.where())
    with pytest.raises(errors.UnavailableError, match="not trusted"):
        cloud.open("a")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate().public))
    monkeypatch.delenv("SSL_CERT_FILE")
    cloud.configure(max_attempts=1)
    assert cloud.fs.is_directory(cloud.folder)


@pytest.mark.parametrize(
    ("url", "proxy_url"),
    [("http://far.invalid/a", ""), ("http://127.0.0.1:9/a", "far.invalid:3128")],
)
def test_tests_fail_if_the_client_is_pointed_beyond_loopback(url, proxy_url, monkeypatch):
    transfers = []
    monkeypatch.setattr(connections.Connections, "_transfer", lambda *call: transfers.append(call))
    monkeypatch.setenv("http_proxy", proxy_url)
    monkeypatch.setenv("no_proxy", "")
    tv.configure("http", retries=0)
    with pytest.raises(Exception, match="loopback only"):
        read(url)
    tv.unregister_filesystem("http")
    assert isolation.escapes.pop() == "far.invalid"
    assert not transfers
