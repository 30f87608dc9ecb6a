"""Forks, event loops and exits."""

import asyncio
import os
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.cloud.conftest import LARGE, on
from tests.servers import proxy

PRELUDE = """
import atexit, multiprocessing, os, sys, threading, time
import tensorvfs as tv
scheme, endpoint, folder = sys.argv[1:]
tv.configure(scheme, endpoint=endpoint, part_size="5MiB", read_size="1MiB")
fs = tv.resolve(f"{scheme}://{folder}")[0]
"""


def run(cloud, script, first=""):
    command = [sys.executable, "-X", "dev", "-W", "ignore::DeprecationWarning", "-c"]
    command += [
        first + PRELUDE + textwrap.dedent(script),
        cloud.scheme,
        cloud.proxy.endpoint,
        cloud.folder,
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=50)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_inside_a_running_event_loop(cloud):
    async def cell():
        cloud.write("a", b"content")
        return cloud.read("a")

    assert asyncio.run(cell()) == b"content"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
@pytest.mark.sweep(1)
def test_forked_children_read_and_write_and_leave_the_parents_upload_alone(cloud):
    cloud.put("a", LARGE)
    script = """
        opened = fs.new_random_access_file(folder + "/a")
        content = opened.read(0, opened.stat().length)
        unfinished = fs.new_atomic_file(folder + "/parent")
        unfinished.append(content)

        def work(name):
            atexit._clear()  # As multiprocessing does itself, from Python 3.13 on.
            unfinished.abort()
            with fs.new_atomic_file(f"{folder}/{name}") as file:
                file.append(opened.read(0, len(content)))

        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(work, "xy", 1)
        unfinished.close()
    """
    run(cloud, script)
    assert [cloud.read(name) == LARGE for name in ("x", "y", "parent")] == [True] * 3


@pytest.mark.sweep(1)
def test_exit_with_reads_in_flight_and_a_file_left_open(cloud):
    cloud.put("a", LARGE)
    cloud.proxy.inject(proxy.stall, lambda each: each.is_read)
    script = """
        unfinished = fs.new_writable_file(folder + "/b")
        unfinished.append(bytes(6 << 20))
        opened = fs.new_random_access_file(folder + "/a")
        before = tv.metrics.get("requests")
        for _ in range(8):
            threading.Thread(target=opened.read, args=(0, 8 << 20), daemon=True).start()
        while tv.metrics.get("requests") < before + 8:
            time.sleep(0.01)
    """
    run(cloud, script)
    assert cloud.names() == ["a"]


@on("gcs")
def test_writes_that_outlive_the_main_thread(cloud):
    script = """
        def write(name):
            with fs.new_atomic_file(f"{folder}/{name}") as file:
                file.append(bytes(11 << 20))

        atexit.register(write, "at-exit")
        threading.Thread(target=lambda: (threading.main_thread().join(), write("late"))).start()
    """
    run(cloud, script)
    assert cloud.read("at-exit") == cloud.read("late") == bytes(11 << 20)


@on("gcs")
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere libraries keep their symbols apart")
def test_tensorflows_own_curl_and_tls_do_not_take_the_place_of_ours(cloud, monkeypatch):
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")  # It would print a notice.
    if not (spec := find_spec("tensorflow")):
        pytest.skip("TensorFlow is not installed")
    library = Path(spec.origin).with_name("libtensorflow_framework.so.2")
    cloud.put("a", b"content")
    first = f"import ctypes; ctypes.CDLL({str(library)!r}, ctypes.RTLD_GLOBAL)"
    script = 'print(fs.new_random_access_file(folder + "/a").read(0, 7).decode())'
    assert run(cloud, script, first) == "content\n"
