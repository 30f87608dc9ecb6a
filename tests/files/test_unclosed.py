"""A file that nobody closes is kept as the built-in would keep it, unless the program failed."""

import bz2
import gc
import gzip
import io
import json
import pickle
import subprocess
import sys
import zipfile
from contextlib import suppress

import fsspec
import pytest

import tensorvfs as tv
import tensorvfs.runtime.fsspec
from tensorvfs.records import RecordWriter, read_records
from tests.support.shared import PROJECT
from tests.support.stores import read, write

LARGE = "x" * 300_000


def test_a_dropped_file_is_there_at_once(root):
    def in_a_function(uri):
        file = tv.open(uri, "a")
        file.write("!")

    json.dump([LARGE], tv.open(uri := f"{root}/a", "w"))
    assert read(uri) == json.dumps([LARGE]).encode()
    pickle.dump(1, tv.open(uri, "wb"))
    assert read(uri) == pickle.dumps(1)
    tv.open(uri, "w")
    assert read(uri) == b""
    in_a_function(uri)
    tv.open(uri, "a").detach().write(b"?")
    assert read(uri) == b"!?"
    RecordWriter(uri, "GZIP").write(b"record")
    assert list(read_records(uri)) == [b"record"]
    print(tv.open(f"{root}/b", "w"), tv.open(f"{root}/c", "w"), file=io.StringIO())
    assert tv.gfile.listdir(root) == ["a", "b", "c"] and not sys.gettrace()


# Later Pythons' GzipFile cannot finish itself in a cycle, whatever file it wraps.
@pytest.mark.parametrize("codec", [bz2, gzip] if sys.version_info < (3, 12) else [bz2])
def test_a_collected_file_gets_the_end_of_its_wrapper(root, codec):
    def leave_in_a_cycle():
        cycle = [
            codec.open(tv.open(f"{root}/a", "wb"), "wb"),
            tv.gfile.GFile(f"{root}/b", "w"),
        ]
        for file in cycle:
            file.write(b"text")
        cycle.append(cycle)

    leave_in_a_cycle()
    gc.collect()
    assert (codec.decompress(read(f"{root}/a")), read(f"{root}/b")) == (b"text", b"text")


@pytest.mark.parametrize(
    "fail",
    [
        lambda uri: tv.open(uri, "w").write(1 / 0),
        lambda uri: pickle.dump([LARGE, LARGE + "y", lambda: 0], tv.open(uri, "wb")),
    ],
)
def test_a_file_dropped_by_an_exception_leaves_the_old_object(s3_root, fail):
    write(uri := f"{s3_root}/a", b"old")
    with pytest.warns(RuntimeWarning, match="discarded"), suppress(Exception):
        fail(uri)
    with pytest.warns(RuntimeWarning, match="discarded"):
        try:  # noqa: SIM105
            tv.open(uri, "w").write(1 / 0)
        except ZeroDivisionError:
            pass
    assert read(uri) == b"old"


def run(program, root):
    start = f"import atexit, gzip, io, json, os, sys, zipfile, tensorvfs as tv\nroot = {root!r}\n"
    command = [sys.executable, "-Wignore:This process:DeprecationWarning", "-c", start + program]
    return subprocess.run(command, cwd=PROJECT, capture_output=True, text=True)


LEFT_OPEN = """
atexit.register(lambda: log.write(" last"))
log = tv.open(f"{root}/log", "w"); log.write("first")
gfile = tv.gfile.GFile(f"{root}/gfile", "w"); gfile.write("first")
large = tv.open(f"{root}/large", "wb"); large.write(bytes(20 << 20))
text = gzip.open(tv.open(f"{root}/gz", "wb"), "wt"); text.write("packed")
archive = zipfile.ZipFile(tv.open(f"{root}/zip", "wb"), "w"); archive.writestr("a", "member")
records = tv.records.RecordWriter(f"{root}/records", "GZIP"); records.write(b"record")
"""


@pytest.mark.parametrize("place", ["local_root", "s3_root"])
@pytest.mark.sweep(1)
def test_files_open_at_a_clean_exit_are_whole(request, place):
    root = request.getfixturevalue(place)
    done = run(LEFT_OPEN, root)
    assert (done.returncode, done.stderr) == (0, "")
    assert (read(f"{root}/log"), read(f"{root}/gfile")) == (b"first last", b"first")
    assert tv.gfile.stat(f"{root}/large").length == 20 << 20
    assert gzip.decompress(read(f"{root}/gz")) == b"packed"
    assert zipfile.ZipFile(io.BytesIO(read(f"{root}/zip"))).read("a") == b"member"
    assert list(read_records(f"{root}/records")) == [b"record"]


@pytest.mark.parametrize(
    "end",
    [
        "raise KeyboardInterrupt",
        "json.dump([1, object()], tv.open(f'{root}/json', 'w'))",
    ],
)
@pytest.mark.sweep(1)
def test_an_uncaught_exception_publishes_nothing(s3_root, end):
    write(f"{s3_root}/log", b"old")
    assert run(LEFT_OPEN + end, s3_root).returncode
    assert (tv.gfile.listdir(s3_root), read(f"{s3_root}/log")) == (["log"], b"old")


def test_an_atomic_file_needs_its_close(local_root):
    done = run("file = tv.open(f'{root}/a', 'w', atomic=True); file.write('half')", local_root)
    assert "never closed" in done.stderr and "Traceback" not in done.stderr
    assert tv.gfile.listdir(local_root) == []


FULL = """
from tests.support.minimal_plugins import PutFile, PutFilesystem
def refuse(*_):
    raise OSError(28, "No space left")
PutFile.close = PutFile.sync = refuse
tv.register_filesystem("full", PutFilesystem)
"""


@pytest.mark.parametrize("opening", ["tv.open", "tv.gfile.GFile"])
@pytest.mark.parametrize("holder", ["", "held = "])
def test_a_last_write_that_fails_unseen_fails_the_program(opening, holder):
    done = run(f"{FULL}{holder}(lambda f: (f.write('a'), f))({opening}('full://a', 'w'))", "")
    assert done.returncode == 120 and "Traceback" not in done.stderr
    assert "error: full://a was left open and not stored" in done.stderr


def test_a_failure_that_the_program_saw_is_its_own_affair():
    program = "file = tv.open('full://a', 'w')\ntry: file.sync()\nexcept Exception: print('seen')"
    done = run(FULL + program, "")
    assert (done.returncode, done.stdout, done.stderr) == (0, "seen\n", "")


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_child_adds_to_a_log_and_leaves_the_rest_to_its_parent(local_root):
    program = """
log, held = tv.open(f"{root}/log", "a"), tv.gfile.GFile(f"{root}/held", "w")
tv.kept = log, held  # Which makes them outlive the modules.
held.write("once")
if not os.fork():
    log.write("child ")
    sys.exit()
os.wait()
assert tv.gfile.listdir(root) == ["log"]
log.write("parent")
"""
    done = run(program, local_root)
    assert (done.returncode, done.stderr) == (0, "")
    assert (read(f"{local_root}/log"), read(f"{local_root}/held")) == (b"child parent", b"once")


def test_a_block_that_is_left_early_without_a_failure_stores_its_file(s3_root):
    def lines(file):
        with file:
            file.write(b"kept")
            yield

    for opening in (tv.open, tv.gfile.GFile, lambda uri, _: RecordWriter(uri, "GZIP")):
        write(whole := f"{s3_root}/whole", b"")
        list(lines(opening(whole, "wb")))
        for code in (None, 0, 1, "message"):
            write(uri := f"{s3_root}/a", b"old")
            with pytest.raises(SystemExit), opening(uri, "wb") as file:
                file.write(b"kept")
                sys.exit(code)
            assert read(uri) == (b"old" if code else read(whole))
        next(lines(opening(uri, "wb")))
        assert read(uri) == read(whole)


@pytest.mark.parametrize(
    "start",
    [
        lambda uri: tv.open(uri, "w", atomic=True),
        lambda uri: RecordWriter(uri, atomic=True),
        tv.transaction,
        tv.CheckpointWriter,
        lambda uri: tv.CheckpointCoordinator(uri, 1),
    ],
)
def test_what_is_whole_or_nothing_says_that_an_early_exit_discards_it(local_root, start):
    warns = pytest.warns(RuntimeWarning, match="discarded")
    with warns as said, pytest.raises(SystemExit), start(f"{local_root}/a"):
        sys.exit(0)
    assert len(said) == 1 and tv.gfile.listdir(local_root) == []


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_child_that_exits_inside_the_block_publishes_nothing(s3_root):
    program = """
with tv.open(f"{root}/a", "w") as file, tv.gfile.GFile(f"{root}/b", "w") as gfile:
    file.write("half"), gfile.write("half")
    os.fork() or sys.exit()
    assert os.wait()[1] == 0 and not tv.gfile.glob(f"{root}/*")
"""
    done = run(program, s3_root)
    assert (done.returncode, done.stderr) == (0, "")


CHILDREN = """
import multiprocessing, sys, threading, tensorvfs as tv
from concurrent.futures import ProcessPoolExecutor
def start(uri):
    global file
    file = tv.open(uri, "w")
    print("kept", end="", file=file, flush=True)
def fail(uri):
    start(uri), 1 / 0
def go_on(uri):
    start(uri)
    sys.stderr = file
    threading.Thread(target=lambda: (threading.main_thread().join(), file.write(" late"))).start()
if __name__ == "__main__":
    context, root = multiprocessing.get_context(sys.argv[1]), sys.argv[2]
    for target in (fail, go_on):
        child = context.Process(target=target, args=[f"{root}/{target.__name__}"])
        child.start(), child.join(), print(child.exitcode, flush=True)
    with ProcessPoolExecutor(1, context) as pool:
        pool.submit(start, f"{root}/pool").result()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.sweep(1)
def test_a_multiprocessing_child_ends_its_files_as_a_program_does(s3_root, tmp_path, method):
    (tmp_path / "program.py").write_text(CHILDREN)
    command = [sys.executable, tmp_path / "program.py", method, s3_root]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["1", "0"])
    stored = {name: read(f"{s3_root}/{name}") for name in tv.gfile.listdir(s3_root)}
    assert stored == {"go_on": b"kept late", "pool": b"kept"}


OWNER = """
class Owner:
    def __del__(self):
        self.files[0].write("kept")
        self.files[0].close()
owner = Owner()
owner.files = [tv.open(f"{root}/a", "w")]
"""
HANDLER = """
@atexit.register
def write():
    global file
    file = tv.open(f"{root}/a", "w")
    file.write("kept")
"""


@pytest.mark.parametrize("program", [OWNER, HANDLER], ids=["__del__", "first use in atexit"])
def test_what_is_written_at_the_exit_is_stored(s3_root, program):
    done = run(program, s3_root)
    assert (done.returncode, done.stderr, read(f"{s3_root}/a")) == (0, "", b"kept")


def test_an_owner_whose_last_write_fails_fails_the_program():
    assert run(FULL + OWNER, "full://b").returncode == 120


SAVE = """
import multiprocessing, numpy, time
from concurrent.futures import ProcessPoolExecutor
from tensorvfs.plugins.local import LocalFilesystem as Disk
def slowly(*arguments, start=Disk.new_atomic_file, **conditions):
    time.sleep(0.1), 1 / ("fails" not in root)
    return start(*arguments, **conditions)
def save():
    tv.CheckpointDirectory(root).save({"w": numpy.ones(3)}, 1, background=True)
Disk.new_atomic_file, fork = slowly, multiprocessing.get_context("fork")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.parametrize(
    "start",
    [
        "atexit.register(save)",
        "with fork.Pool(1) as pool: pool.apply(save)",
        "with ProcessPoolExecutor(1, fork) as pool: pool.submit(save).result()",
    ],
)
@pytest.mark.sweep(1)
def test_a_background_save_that_nothing_would_wait_for_is_stored_or_fails(local_root, start):
    done = run(SAVE + start, local_root)
    assert (done.returncode, done.stderr) == (0, "")
    assert tv.latest_checkpoint(local_root).endswith("ckpt-1")
    assert run(SAVE + start, f"{local_root}/fails").returncode


def test_an_exception_inside_fsspecs_open_leaves_the_old_object(s3_root):
    for mode, content in [("w", "half"), ("wb", b"half")]:
        write(uri := f"{s3_root}/a", b"old")
        with suppress(ZeroDivisionError), fsspec.open(f"tvfs://{uri}", mode) as file:
            file.write(content), 1 / 0
        assert read(uri) == b"old"
        try:
            raise KeyError
        except KeyError:
            with fsspec.open(f"tvfs://{uri}", mode) as file:
                file.write(content)
        assert read(uri) == b"half"
