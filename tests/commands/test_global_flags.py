"""The flags of ``aws s3``, and ``--bwlimit``. Pacing is checked on a clock that only waits move."""

import sys
from types import SimpleNamespace

import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.filesystem_api import ReadHints, bandwidth
from tensorvfs.plugins.memory import MemoryFilesystem
from tests.servers.proxy import faulty_proxy
from tests.support import command
from tests.support.stores import read, write

MIB = 1 << 20


@pytest.fixture(autouse=True)
def forgets_settings():
    yield
    tv.unregister_filesystem("s3")
    tv.configure(bwlimit=None)


@pytest.fixture
def proxy(s3_server, tmp_path, monkeypatch):
    """The profile "lab" leads to it."""
    with faulty_proxy(s3_server.endpoint) as proxy:
        (tmp_path / "aws").write_text(
            "[profile lab]\naws_access_key_id = LAB\naws_secret_access_key = secret\n"
            f"region = eu-west-1\nendpoint_url = {proxy.endpoint}\n"
        )
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))
        yield proxy


def signatures(proxy):
    return {each.headers.get("Authorization", "").partition("/")[0] for each in proxy.seen}


def test_a_profile_brings_its_keys_region_and_endpoint(s3_root, proxy, tvfs, monkeypatch):
    for name in ("AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name)
    tvfs("--profile", "lab", "ls", s3_root)
    assert signatures(proxy) == {"AWS4-HMAC-SHA256 Credential=LAB"}
    assert "/eu-west-1/" in proxy.seen[0].headers["Authorization"]


def test_a_profile_whose_keys_are_refused_is_named(s3_root, proxy, tvfs):
    refusal = b"<Error><Code>InvalidAccessKeyId</Code></Error>"
    proxy.inject(lambda exchange: exchange.reply(403, {}, refusal))
    flags = "--profile", "lab", "--endpoint-url", proxy.endpoint
    error = tvfs("ls", s3_root, *flags, status=1).stderr
    assert "the profile 'lab'" in error and "AWS_ACCESS_KEY_ID" not in error


def test_the_flags_beat_what_is_configured_for_a_bucket(s3_root, proxy, tvfs, config):
    config(
        '["s3://bucket"]\nendpoint = "http://127.0.0.1:9"\nanonymous = true\n'
        'access_key_id = "OTHER"\nsecret_access_key = "other"'
    )
    tvfs("ls", s3_root, "--endpoint-url", proxy.endpoint, "--profile=lab")
    assert signatures(proxy) == {"AWS4-HMAC-SHA256 Credential=LAB"}


@pytest.mark.parametrize("step", [1, -1])
def test_no_sign_request_sends_no_credentials(s3_root, proxy, tvfs, step):
    flags = ["--no-sign-request", "--profile=lab", f"--endpoint-url={proxy.endpoint}"]
    tvfs("ls", s3_root, *flags[::step], status=None)
    assert signatures(proxy) == {""}


def test_a_bad_value_is_named(s3_root, tvfs):
    for flag in ("--profile=", "--endpoint-url=", "--bwlimit=5000", "--bwlimit=fast"):
        assert flag.partition("=")[0] in tvfs("ls", s3_root, flag, status=2).stderr
    assert "nobody" in tvfs("ls", s3_root, "--profile", "nobody", status=1).stderr


def test_run_passes_the_flags_on(s3_root, proxy):
    code = "import sys, tensorvfs as tv; tv.gfile.listdir(sys.argv[1]); "
    code += "print(tv.filesystem_api.bandwidth.limit)"
    flags = "--endpoint-url", proxy.endpoint, "--profile", "lab", "--bwlimit", "2MB/s"
    result = command.tvfs("run", *flags, "--", sys.executable, "-c", code, s3_root, check=0)
    assert (result.stdout, signatures(proxy)) == ("2000000\n", {"AWS4-HMAC-SHA256 Credential=LAB"})


def test_the_limit_comes_from_the_strongest_source(config, monkeypatch, tvfs):
    def limit():
        tv.resolve("s3://bucket")
        return bandwidth.limit

    config('bwlimit = "1M"\n[s3]\nanonymous = true')
    assert limit() == MIB
    monkeypatch.setenv("TENSORVFS_BWLIMIT", "2M")
    assert limit() == 2 * MIB
    assert tvfs("options", "--changed").lines[1].split()[:3] == [
        "bwlimit",
        "2MiB",
        "TENSORVFS_BWLIMIT",
    ]
    tv.configure(bwlimit=0)
    assert limit() == 0
    config('[s3]\nbwlimit = "1M"')
    with pytest.raises(errors.InvalidArgumentError, match="must come before"):
        limit()
    config("")


@pytest.fixture
def booked(monkeypatch):
    """The seconds that each direction has been booked for."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds + 1e-9)
    monkeypatch.setattr(bandwidth, "time", clock)
    monkeypatch.setattr(bandwidth, "_booked_until", seconds := {"down": 0.0, "up": 0.0})
    seconds["clock"] = clock
    return seconds


class Faraway(MemoryFilesystem):
    read_hints = ReadHints()


@pytest.fixture
def faraway_root():
    tv.register_filesystem("far", Faraway)
    yield "far://folder"
    tv.unregister_filesystem("far")


@pytest.mark.parametrize("store", ["s3", "gcs", "faraway"])
@pytest.mark.parametrize("is_layered", [False, True])
def test_each_byte_of_all_threads_counts_once(store, is_layered, request, booked, config):
    root = request.getfixturevalue(f"{store}_root")
    if is_layered:
        config(f'[view]\nwraps = "{root}"')
        root = "view://"
    tv.configure(bwlimit=100 * MIB)
    write(f"{root}/a", bytes(25 * MIB))
    assert booked["up"] == pytest.approx(0.25, rel=0.02)
    start = max(booked["down"], booked["clock"].now)
    assert len(read(f"{root}/a")) == 25 * MIB
    assert 0.14 < booked["down"] - start < 0.4


def test_a_copy_between_disks_waits_and_a_plain_read_does_not(tmp_path, booked, tvfs):
    (tmp_path / "a").write_bytes(bytes(3 * MIB))
    tvfs("cp", tmp_path / "a", tmp_path / "b", "--bwlimit", "1M")
    assert booked["clock"].now == pytest.approx(3)
    tvfs("checksum", tmp_path / "a", "--bwlimit", "1M")
    assert booked["clock"].now == pytest.approx(3)


def test_a_transfer_that_gives_up_frees_its_turn(booked):
    def cancel():
        raise errors.CancelledError

    tv.configure(bwlimit=1000)
    bandwidth.pace("down", 2000, is_ahead=True)
    with pytest.raises(errors.CancelledError):
        bandwidth.pace("down", 10**9, is_ahead=True, check=cancel)
    bandwidth.pace("down", 1000, is_ahead=True)
    assert booked["clock"].now == pytest.approx(2)
