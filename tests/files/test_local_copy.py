"""``local_copy`` gives one version of a source, and keeps it for as long as it is needed."""

import json
import os
import shutil
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.filesystem_api import FilesystemWrapper, RandomAccessFile
from tensorvfs.testing.faults import Crash
from tensorvfs.transfer.local_copies.cache import Copy
from tests.commands.test_backups import faulty
from tests.commands.test_model_backups import model
from tests.files.support import hooked, make, registered
from tests.support.stores import read, write

SIZE = 100_000
posix_only = pytest.mark.skipif(os.name != "posix", reason="Here there is no fork or file mode")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORVFS_COPIES_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "copies"


def held(folder):
    files = (each for each in Path(folder).rglob("*") if each.is_file())
    return {each.relative_to(folder).as_posix(): each.read_bytes() for each in files}


def usage(cache):
    return sum({(s := f.stat()).st_ino: s.st_size for f in cache.rglob("*.bin")}.values())


def fetching(uri, **options):
    """Return the copy, and the bytes that were read from its source."""
    count = partial(tv.metrics.get, "bytes_read", uri.partition(":")[0])
    before = count()
    return tv.local_copy(uri, **options), count() - before


def python(code, *arguments):
    command = [sys.executable, "-c", f"import os, sys, tensorvfs as tv\n{code}", *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@pytest.fixture(params=["s3", "gcs", "azure", "minio"])
def store(request):
    return request.getfixturevalue(f"{request.param}_root")


@pytest.fixture
def view(local_root):
    """A local folder under a scheme of its own, and the code with which a process gets that."""
    code = f"tv.register_filesystem('view', tv.layered({local_root!r}))\n"
    exec(code)
    yield code
    tv.unregister_filesystem("view")


def test_only_what_has_changed_is_fetched_and_the_old_path_stays(store):
    old = {"a.bin": os.urandom(SIZE), "sub/b.bin": os.urandom(SIZE), "gone": b"1", "config": b"1"}
    make(f"{store}/llama", old)
    first, fetched = fetching(f"{store}/llama")
    assert (first.name, held(first)) == ("llama", old) and fetched >= 2 * SIZE
    assert fetching(f"{store}/llama/") == (first, 0)

    new = {"a.bin": old["a.bin"], "sub/b.bin": os.urandom(SIZE), "config": b"2", "more/c": b""}
    tv.gfile.remove(f"{store}/llama/gone")
    make(f"{store}/llama", {name: each for name, each in new.items() if name != "a.bin"})
    second, fetched = fetching(f"{store}/llama")
    assert SIZE <= fetched < 1.1 * SIZE
    assert (held(first), held(second)) == (old, new)
    assert (first / "a.bin").samefile(second / "a.bin")


def test_a_file_that_was_uploaded_again_is_known_by_its_checksum(gcs_root):
    write(uri := f"{gcs_root}/w.bin", content := os.urandom(SIZE))
    tv.local_copy(uri)
    write(uri, content)
    path, fetched = fetching(uri)
    assert (path.read_bytes(), fetched) == (content, 0)


def test_a_file_keeps_its_name_even_if_that_looks_like_a_pattern(store):
    make(store, {"w[1].bin": b"one", "w1.bin": b"other"})
    first = tv.local_copy(f"{store}/w[1].bin")
    write(f"{store}/w[1].bin", b"two")
    assert tv.local_copy(f"{store}/w[1].bin").read_bytes() == b"two"
    assert (first.name, first.read_bytes()) == ("w[1].bin", b"one")


def test_a_sharded_model_arrives_byte_for_byte(s3_root):
    """Its index stays the same while the shards change."""
    for step in (1, 2):
        make(s3_root, model(step))
        assert held(tv.local_copy(s3_root)) == model(step)
    tv.gfile.remove(f"{s3_root}/{min(model(2))}")
    assert held(tv.local_copy(s3_root)).keys() == model(2).keys() - {min(model(2))}


def test_a_file_and_a_folder_may_trade_places(memory_root):
    for files in ({"a": b"1", "b/c": b"2"}, {"a/c": b"1", "b": b"2"}):
        make(f"{memory_root}/m", files)
        assert held(tv.local_copy(f"{memory_root}/m")) == files
        tv.gfile.rmtree(f"{memory_root}/m")
    write(f"{memory_root}/m", b"3")
    assert tv.local_copy(f"{memory_root}/m").read_bytes() == b"3"


@pytest.mark.parametrize("where", ["memory_root", "local_root"])
def test_filters(request, where):
    root = request.getfixturevalue(where) + "/model"
    make(root, {"w.bin": os.urandom(SIZE), "config.json": b"{}", "onnx/x.json": b"[]"})
    some = tv.local_copy(root, include="*.json", exclude=["onnx/"])
    assert os.listdir(some) == ["config.json"]
    assert len(held(tv.local_copy(root))) == 3 and os.listdir(some) == ["config.json"]
    with pytest.raises(errors.NotFoundError, match="leave no file"):
        tv.local_copy(root, include="*.gguf")


def test_a_local_path_is_its_own_copy(tmp_path, cache, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    assert tv.local_copy("model") == tv.local_copy((tmp_path / "model").as_uri())
    assert tv.local_copy(Path("model")) == tmp_path / "model" and not cache.exists()


def test_a_layer_that_changes_bytes_is_read_through(local_root):
    class Shouting(FilesystemWrapper):
        def wrap_reader(self, path, file):
            return Upper(file)

    class Upper(RandomAccessFile):
        def __init__(self, file):
            self.file = file

        def stat(self):
            return self.file.stat()

        def close(self):
            self.file.close()

        def read_into(self, offset, buffer):
            content = self.file.read(offset, min(len(buffer), max(0, 3 - offset))).upper()
            buffer[: len(content)] = content
            return len(content)

    with registered("loud", tv.layered(local_root, Shouting)):
        for content in (b"one", b"two"):
            write(f"{local_root}/m/w", content)
            assert held(tv.local_copy("loud://m")) == {"w": content.upper()}


def test_bad_input(memory_root, tmp_path, cache):
    for missing in (f"{memory_root}/absent", tmp_path / "absent"):
        with pytest.raises(errors.NotFoundError, match="absent"):
            tv.local_copy(missing)
    with pytest.raises(errors.InvalidArgumentError, match="cache_size"):
        tv.local_copy(memory_root, cache_size="lots")
    assert not cache.exists()
    (tmp_path / "file").touch()
    with pytest.raises(errors.OpError, match="file"):
        tv.local_copy(memory_root, cache_dir=tmp_path / "file")


@contextmanager
def site(folder, dropped=""):
    """Serve a folder on the web, where a file's only version is its time in seconds."""

    class Handler(SimpleHTTPRequestHandler):
        def send_header(self, name, value):
            if name != dropped:
                super().send_header(name, value)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_one_name_for_two_places_is_two_sources(tmp_path):
    with site(tmp_path) as host:
        for name in ("one", "two"):
            write(f"{tmp_path}/{name}/w", name.encode())
            os.utime(tmp_path / name / "w", (1000, 1000))
            with registered("models", tv.layered(f"http://{host}/{name}")):
                assert tv.local_copy("models://w").read_text() == name


@pytest.mark.parametrize("dropped", ["Last-Modified", ""], ids=["no time", "same second"])
def test_a_change_that_no_version_shows_is_fetched_all_the_same(tmp_path, dropped):
    with site(tmp_path, dropped) as host:
        now = time.time() + 1
        for content in ("one", "two"):
            (tmp_path / "w").write_text(content)
            os.utime(tmp_path / "w", (now, now))
            assert tv.local_copy(f"http://{host}/w").read_text() == content


@pytest.mark.parametrize("start", [{}, model(0)], ids=["empty", "warm"])
@pytest.mark.sweep(1)
def test_a_source_that_is_replaced_at_any_moment_is_never_mixed(memory_root, start):
    versions = [model(step) | {"a": b"%d" % step, "z/z": b"%d" % step} for step in (1, 2)]
    turn, moment, lock = 0, -1, threading.Lock()

    def hook(operation, path):
        nonlocal turn
        with lock:
            if (turn := turn + 1) == moment:
                make(source, versions[1])

    with hooked(hook) as through:
        for number in range(1, 1000):
            source, moment = f"{memory_root}/{number}", -1
            if start:
                make(source, start)
                tv.local_copy(through(source))
            make(source, versions[0])
            turn, moment = 0, number
            assert held(tv.local_copy(through(source))) in versions, number
            if turn < moment:
                break
    assert 10 < number < 999


def test_a_folder_that_is_deleted_during_its_download_is_not_given_as_empty(s3_root):
    def hook(operation, path):
        if path.endswith("w.bin") and tv.gfile.exists(f"{s3_root}/m"):
            tv.gfile.rmtree(f"{s3_root}/m")

    write(f"{s3_root}/m/w.bin", b"w")
    with hooked(hook, s3_root) as through, pytest.raises(errors.NotFoundError):
        tv.local_copy(through(f"{s3_root}/m"))


def test_a_source_that_never_rests_is_refused_by_name(memory_root):
    make(memory_root, {"w.bin": b"w", "log": b""})

    def hook(operation, path):
        if operation == "scan":
            write(f"{memory_root}/log", os.urandom(4))

    with hooked(hook) as through:
        with pytest.raises(errors.AbortedError, match=r"kept changing.*/log"):
            tv.local_copy(through(memory_root))
        assert held(tv.local_copy(through(memory_root), exclude="log")) == {"w.bin": b"w"}


def test_bytes_that_fail_their_checksum_are_never_given(memory_root, cache):
    class Lying(FilesystemWrapper):
        def get_checksums(self, path, statistics=None):
            return {"md5": "0" * 32}

    write(f"{memory_root}/w.bin", os.urandom(SIZE))
    filesystem, path = tv.resolve(memory_root)
    with (
        registered("lying", lambda options: Lying(filesystem)),
        pytest.raises(errors.DataLossError, match=r"w\.bin"),
    ):
        tv.local_copy(f"lying://{path}")
    assert usage(cache) == 0


@pytest.mark.parametrize("following", [1, 2], ids=["same", "changed"])
def test_a_crash_at_any_operation_leaves_a_draft_that_the_next_call_mends(memory_root, following):
    with faulty(memory_root) as (injector, through):
        for number in range(1000):
            make(source := f"{memory_root}/{number}", model(1) | {"old": b"1"})
            injector.crash(number)
            with suppress(Crash):
                tv.local_copy(through(source))
                break
            injector.recover()
            tv.gfile.remove(f"{source}/old")
            make(source, model(following))
            assert held(tv.local_copy(through(source))) == model(following), number
            injector.recover()
    assert 10 < number < 999


def test_the_draft_of_a_folder_does_not_take_in_a_file(memory_root, cache):
    def hook(operation, path):
        if operation == "scan" and list(cache.rglob("w.bin")):
            raise errors.UnavailableError("the store is down")

    write(f"{memory_root}/m/w.bin", b"in a folder")
    with hooked(hook) as through:
        with pytest.raises(errors.UnavailableError):
            tv.local_copy(through(f"{memory_root}/m"))
        tv.gfile.rmtree(f"{memory_root}/m")
        write(f"{memory_root}/m", b"a file")
        assert tv.local_copy(through(f"{memory_root}/m")).read_bytes() == b"a file"


def test_an_old_draft_does_not_keep_out_a_source_that_lacks_a_shard(memory_root):
    make(memory_root, model(1))
    with faulty(memory_root) as (injector, through):
        tv.local_copy(through(memory_root), cache_dir=os.environ["TENSORVFS_COPIES_DIR"] + "2")
        last = len(injector.operations) - 1
        injector.recover()
        injector.crash(last)
        with pytest.raises(Crash):
            tv.local_copy(through(memory_root))
        injector.recover()
        make(memory_root, new := model(2))
        tv.gfile.remove(f"{memory_root}/{min(new)}")
        del new[min(new)]
        assert held(tv.local_copy(through(memory_root))) == new


@pytest.mark.parametrize("harm", ["write", "swap", "delete", "add", "record", "all"])
def test_a_copy_that_was_tampered_with_is_not_given_again(memory_root, cache, harm):
    make(memory_root, files := {"w.bin": os.urandom(SIZE), "config": b"1"})
    first = tv.local_copy(memory_root)
    (first / "config").chmod(0o600)
    (twin := cache / "twin").write_bytes(b"2")
    shutil.copystat(first / "config", twin)
    {
        "swap": lambda: twin.replace(first / "config"),
        "write": lambda: (first / "config").write_bytes(b"2"),
        "delete": (first / "config").unlink,
        "add": (first / "extra").touch,
        "record": lambda: next(cache.rglob("record.json")).write_text(""),
        "all": lambda: shutil.rmtree(cache, ignore_errors=True),
    }[harm]()
    second, fetched = fetching(memory_root)
    assert held(second) == files and (fetched >= SIZE) == (harm in ("record", "all"))


def test_threads_share_one_download(memory_root):
    make(memory_root, {"w.bin": os.urandom(SIZE)})
    before = tv.metrics.get("bytes_read", "memory")
    with hooked(lambda *_: time.sleep(0.01)) as through, ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(tv.local_copy, [through(memory_root)] * 4))) == 1
    assert tv.metrics.get("bytes_read", "memory") - before == SIZE


def test_processes_share_one_download(s3_root):
    make(s3_root, {"w.bin": os.urandom(SIZE)})
    code = """
tv.local_copy, tv.gfile.exists(sys.argv[1]), print(flush=True), input()
print(tv.metrics.get("bytes_read", "s3") if (path := tv.local_copy(sys.argv[1])) else 0, path)
"""
    ranks = [python(code, s3_root) for _ in range(3)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    counts, paths = zip(*(rank.communicate()[0].split(" ", 1) for rank in ranks), strict=True)
    assert sorted(map(int, counts)) == [0, 0, SIZE] and len(set(paths)) == 1


def test_a_killed_download_frees_its_lock_and_is_taken_up(local_root, view, cache):
    make(local_root, files := {"m/a.bin": os.urandom(SIZE), "m/b.bin": os.urandom(SIZE)})
    code = """
import time
from tensorvfs.filesystem_api import FilesystemWrapper
class Stuck(FilesystemWrapper):
    def wrap_reader(self, path, file):
        if path.endswith("b.bin") and sys.argv[1:]:
            input()
        return file
inner = tv.resolve("view://")[0]
tv.register_filesystem("stuck", lambda options: Stuck(inner))
print(tv.local_copy("stuck://m"))
"""
    with python(view + code, "stall") as doomed:
        while not list(cache.rglob("a.bin")):
            assert doomed.poll() is None
            time.sleep(0.01)
        inode = next(cache.rglob("a.bin")).stat().st_ino
        doomed.kill()
    path = Path(python(view + code).communicate()[0].strip())
    assert held(path.parent) == files and (path / "a.bin").stat().st_ino == inode


def test_the_copies_used_longest_ago_make_room_unless_a_process_has_them(local_root, view, cache):
    make(local_root, {f"{name}.bin": os.urandom(SIZE) for name in "abcdef"})
    code = view + "print(*[tv.local_copy(f'view://{n}.bin') for n in sys.argv[1]], flush=True)\n"

    def kept():
        return "".join(sorted(each.stem for each in cache.rglob("*.bin")))

    with python(code + "input()", "a") as user:
        user.stdout.readline()
        python(code, "bcdb").communicate()
        tv.local_copy("view://e.bin", cache_size=4 * SIZE)
        assert kept() == "abde"
        tv.local_copy("view://f.bin", cache_size=SIZE // 2)
        assert kept() == "aef"
        user.kill()
    tv.local_copy("view://b.bin", cache_size=SIZE)
    assert kept() == "bef" and len(os.listdir(cache)) == 3 + 1


def test_versions_count_their_common_files_once(local_root, view, cache, monkeypatch):
    monkeypatch.setenv("TENSORVFS_COPIES_SIZE", str(6 * SIZE))
    write(f"{local_root}/m/frozen.bin", os.urandom(4 * SIZE))
    for _ in range(3):
        write(f"{local_root}/m/head.bin", os.urandom(SIZE))
        python(view + "tv.local_copy('view://m')").communicate()
    assert usage(cache) == 6 * SIZE and len(list(cache.rglob("head.bin"))) == 2


@posix_only
def test_a_forked_child_keeps_a_copy_after_its_parent_has_gone(local_root, view):
    make(local_root, {"a.bin": b"a", "b.bin": b"b"})
    code = """
path = tv.local_copy("view://a.bin")
if os.fork() == 0:
    input()
    print(path.read_text(), flush=True)
"""
    with python(view + code) as parent:
        parent.wait()
        tv.local_copy("view://b.bin", cache_size=1)
        assert parent.communicate("\n")[0] == "a\n"


def test_a_copy_that_cannot_fit_is_refused_before_it_is_fetched(memory_root, monkeypatch):
    write(f"{memory_root}/w.bin", os.urandom(SIZE))
    full = shutil.disk_usage(".")._replace(free=SIZE - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
    with pytest.raises(errors.ResourceExhaustedError, match="1 bytes more"):
        tv.local_copy(memory_root)


@posix_only
def test_many_copies_take_no_descriptor_each(memory_root):
    make(memory_root, {str(number): b"x" for number in range(30)})
    tv.local_copy(f"{memory_root}/0")
    before = len(os.listdir("/dev/fd"))
    for number in range(30):
        tv.local_copy(f"{memory_root}/{number}")
    assert len(os.listdir("/dev/fd")) <= before + 3


@posix_only
def test_the_cache_is_private_and_holds_no_secret(tmp_path, cache, monkeypatch):
    write(f"{tmp_path}/site/w.bin", b"weights")
    cache.mkdir(0o777, parents=True)
    with site(tmp_path / "site") as host:
        path = tv.local_copy(f"http://me:hunter2@{host}/w.bin?token=hunter2")
        assert tv.local_copy(f"http://me:hunter2@{host}?token=hunter2").name == "root"
    assert (path.name, path.read_bytes()) == ("w.bin", b"weights")
    assert "hunter2" not in json.dumps([*map(str, cache.rglob("*")), str(held(cache))])
    assert [stat.S_IMODE(each.stat().st_mode) for each in (cache, path)] == [0o700, 0o400]
    monkeypatch.setattr(os, "geteuid", lambda: cache.stat().st_uid + 1)
    with pytest.raises(errors.PermissionDeniedError, match="another user owns"):
        tv.local_copy("memory://")


@pytest.mark.parametrize("is_flushed", [False, True])
def test_after_a_restart_only_a_flushed_copy_is_trusted(memory_root, monkeypatch, is_flushed):
    write(uri := f"{memory_root}/a", b"content")
    first = tv.local_copy(uri)
    if is_flushed:
        Copy(first.parent.parent).flush()
    monkeypatch.setattr(time, "monotonic", lambda: -1.0)  # The machine has only just started.
    assert (tv.local_copy(uri) == first) == is_flushed


@pytest.mark.parametrize("name", ["model", "model.safetensors"])
@pytest.mark.parametrize("limit", [None, 400])
def test_a_checkpoint_that_is_damaged_in_its_source_is_not_given(memory_root, name, limit):
    tv.save_checkpoint(
        f"{memory_root}/{name}", {"a": [1.0] * 50, "b": [2] * 50}, max_shard_size=limit
    )
    shard = max(each for each in tv.gfile.glob(f"{memory_root}/*") if "index" not in each)
    write(shard, read(shard)[:-1] + b"x")
    with pytest.raises(tv.errors.DataLossError, match=f"{shard}.*checksum"):
        tv.local_copy(memory_root)


@pytest.mark.parametrize("name", ["ckpt-2", "model.safetensors"])
def test_a_checkpoints_prefix_gives_a_prefix_that_opens(root, name):
    tv.save_checkpoint(f"{root}/{name}", {"a": np.ones(4), "b": np.ones(4)}, max_shard_size=32)
    own = tv.gfile.listdir(root)
    make(root, {"ckpt-20.index": b"", "logs/a": b""})
    path = tv.local_copy(f"{root}/{name}")
    assert path.name == name and tv.load_checkpoint(path).read().keys() == {"a", "b"}
    if "copies" in path.parts:
        assert sorted(os.listdir(path.parent)) == sorted(own)
    tv.gfile.remove(f"{root}/{(shard := max(each for each in own if '-of-' in each))}")
    for missing, named in ((name, shard), ("ckpt-3", "ckpt-3")):
        with pytest.raises(errors.NotFoundError, match=named):
            tv.local_copy(f"{root}/{missing}")


@posix_only
def test_a_reader_of_one_copy_is_not_disturbed_by_the_next(memory_root):
    make(memory_root, model(1) | {"README.md": b"1"})
    with tv.load_checkpoint(tv.local_copy(memory_root)) as checkpoint:
        time.sleep(0.02)
        make(memory_root, {"README.md": b"2"})
        tv.local_copy(memory_root)
        assert checkpoint.read().keys() == {"a", "b"}
