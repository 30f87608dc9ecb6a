"""h5py holds a lock while it reads a file, which a collection on another thread would wait for."""

import gc
import io
import os
import subprocess
import sys
import threading
import time

import pytest

import tensorvfs as tv
from tensorvfs.base.collector import collector_paused
from tensorvfs.base.threads import Job
from tensorvfs.checkpoint.formats.probe import ProbeFile

READER = """
import gc, sys, time, h5py, tensorvfs as tv
from tensorvfs.plugins.http.connections import _watchdog
uri = sys.argv[1]
gc.set_threshold(20, 1, 1)
for _ in range(30):
    with tv.open(uri, "rb", buffering=int(sys.argv[2])) as file, h5py.File(file, "r") as root:
        for name in "3102":
            cycle = [root[name]]
            cycle.append(cycle)
            dataset, cycle = root[name], None
            assert (dataset[:] == int(name)).all()
with tv.open(uri, "rb", buffering=0) as file:
    file.read(8)
    while _watchdog._on_duty.locked():  # So that it starts again under a pause.
        time.sleep(0.1)
    file.seek(2_000_000)
    file.read(8)
while not gc.isenabled():  # Other requests must not keep it paused.
    tv.gfile.stat(uri)
"""
FORKER = """
import faulthandler, os, sys, threading, time, h5py, tensorvfs as tv
faulthandler.dump_traceback_later(30, exit=True)

def read():
    with tv.open(sys.argv[1], "rb") as file, h5py.File(file, "r") as root:
        return (root["3"][:] == 3).all()

def keep_reading():
    while not is_done:
        assert read()

is_done = not read()
(thread := threading.Thread(target=keep_reading)).start()
for _ in range(8):
    time.sleep(0.05)
    if not (child := os.fork()):
        os._exit(0 if read() else 1)
    assert os.waitpid(child, 0)[1] == 0
is_done = True
"""


@pytest.fixture
def hdf5_file(s3_root):
    h5py, content = pytest.importorskip("h5py"), io.BytesIO()
    with h5py.File(content, "w") as root:
        for number in range(4):
            root[str(number)] = [number] * 100_000
    with tv.open(uri := f"{s3_root}/data.h5", "wb") as file:
        file.write(content.getvalue())
    return uri


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="Here there is no fork.")
def test_a_fork_does_not_hang_while_h5py_waits_for_a_connection(hdf5_file):
    subprocess.run([sys.executable, "-c", FORKER, hdf5_file], check=True, timeout=60)


@pytest.mark.slow
@pytest.mark.parametrize("buffering", [-1, 0])
def test_h5py_does_not_hang_when_its_objects_are_left_to_the_collector(hdf5_file, buffering):
    command = [sys.executable, "-c", READER, hdf5_file, str(buffering)]
    subprocess.run(command, check=True, timeout=60)


def test_the_collector_is_paused_while_h5py_lists_a_keras_file(tmp_path, monkeypatch):
    with pytest.importorskip("h5py").File(tmp_path / "model.h5", "w") as root:
        root["w"] = [1.0]
    states, readinto = set(), ProbeFile.readinto
    monkeypatch.setattr(
        ProbeFile, "readinto", lambda *given: states.add(gc.isenabled()) or readinto(*given)
    )
    assert list(tv.load_checkpoint(tmp_path / "model.h5")) == ["w"]
    assert states == {False} and gc.isenabled()


def test_a_pause_lasts_until_its_jobs_end_but_not_into_a_forked_child():
    go_on = threading.Event()
    with collector_paused():
        job = Job(go_on.wait)
    assert not gc.isenabled()
    if hasattr(os, "fork"):
        if not (child := os.fork()):
            os._exit(0 if gc.isenabled() else 1)
        assert os.waitpid(child, 0)[1] == 0
    go_on.set()
    job.wait()
    deadline = time.monotonic() + 10  # A job counts as ended just before it lets go.
    while not gc.isenabled():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_a_collector_that_was_off_stays_off():
    gc.disable()
    try:
        with collector_paused():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_settings_that_a_program_reads_during_a_pause_and_puts_back_leave_it_collecting():
    with collector_paused():
        thresholds = gc.get_threshold()
    assert thresholds == gc.get_threshold()
