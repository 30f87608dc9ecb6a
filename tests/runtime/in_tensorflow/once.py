"""How the plugin itself behaves. Each ``check_`` gets the path of an empty local folder."""

import errno
import gc
import importlib.util
import os
import signal
import sys
import threading
import time
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import fsspec
import pytest
import tensorflow as tf

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.files import unclosed
from tensorvfs.records import RecordWriter
from tensorvfs.runtime.tensorflow import install
from tests.runtime.in_tensorflow.plugins import (
    CustomFilesystem,
    FailingFilesystem,
    SlowFile,
    read,
    write,
)
from tests.support.minimal_plugins import PutFile, PutFilesystem

gfile = tf.io.gfile


def check_tensorflows_own_schemes_are_left_alone_and_reported(folder):
    installation = install()
    assert {"s3", "gcs", "az", "abfs", "abfss", "memory", "custom"} <= set(installation.served)
    assert {"file", "gs"} <= set(installation.skipped) - set(installation.served)
    assert "its own" in installation.skipped["gs"]
    before = tv.metrics.get("operations", "file")
    assert gfile.isdir(f"file://{folder}")
    assert tv.metrics.get("operations", "file") == before


def check_installing_again_picks_up_new_schemes(folder):
    before = install()
    assert install() == before
    for scheme in ("late", "later", "not-for-tensorflow"):
        tv.register_filesystem(scheme, PutFilesystem)
    write("late://file", b"late")
    with pytest.raises(tf.errors.UnimplementedError):
        gfile.exists("late://file")
    assert set(install("late").served) == {*before.served, "late"}
    assert gfile.GFile("late://file").read() == "late"
    after = install()
    assert "later" in after.served
    assert "letters" in after.skipped["not-for-tensorflow"]
    with pytest.raises(errors.UnimplementedError, match="nonesuch"):
        install("nonesuch")
    tv.unregister_filesystem("late")
    with pytest.raises(tf.errors.UnimplementedError, match="no filesystem serves"):
        gfile.exists("late://file")


def check_fsspecs_schemes_are_served_or_reported(folder):
    fsspec.register_implementation("absent", "no_such_package.Filesystem")
    installation = install()
    assert "no_such_package" in installation.skipped["absent"]
    assert ("sftp" in installation.served) == bool(importlib.util.find_spec("paramiko"))
    with zipfile.ZipFile(f"{folder}/a.zip", "w") as archive:
        archive.writestr("inner", "text")
    assert gfile.GFile(f"zip://inner::{folder}/a.zip").read() == "text"


def check_each_exception_becomes_the_right_status(folder):
    names = set(errors.__all__) - {"OpError"}
    cases = [(getattr(errors, name)("the reason"), name) for name in names] + [
        (PermissionError("the reason"), "PermissionDeniedError"),
        (OSError(errno.ENOSPC, "the reason"), "ResourceExhaustedError"),
        (TimeoutError("the reason"), "DeadlineExceededError"),
        (ConnectionResetError("the reason"), "UnavailableError"),
        (NotImplementedError("the reason"), "UnimplementedError"),
        (ZeroDivisionError("the reason \udcff"), "InternalError"),
    ]
    for FailingFilesystem.error, name in cases:
        with pytest.raises(getattr(tf.errors, name), match="the reason"):
            gfile.stat("failing://entry")
        # A read that fails must never pass for the end of the file.
        name = name.replace("OutOfRange", "DataLoss")
        with pytest.raises(getattr(tf.errors, name), match="the reason"):
            gfile.GFile("failing://file").read()
    FailingFilesystem.error = PermissionError()
    with pytest.raises(tf.errors.PermissionDeniedError, match="failing://entry"):
        gfile.exists("failing://entry")


def check_a_signal_takes_effect_once_the_call_is_over(folder):
    class SignalledFile(PutFile):
        def append(self, data):
            signal.raise_signal(getattr(signal, self.path))
            super().append(data)

    class Signalled(PutFilesystem):
        def new_writable_file(self, path):
            return SignalledFile(self.files, path)

    tv.register_filesystem("signalled", Signalled)
    install()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
    content = bytes(1 << 20)
    write(f"{folder}/input", content)
    for name, kind in [("SIGINT", KeyboardInterrupt), ("SIGTERM", SystemExit)]:
        with pytest.raises(kind), gfile.GFile(f"signalled://{name}", "wb") as file:
            file.write(content)
        assert read(f"signalled://{name}") == content
        with pytest.raises(kind):  # Here TensorFlow goes on to close the file within the call.
            gfile.copy(f"{folder}/input", f"signalled://{name}", overwrite=True)
        assert read(f"signalled://{name}") == content
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def check_minimal_plugins_work(folder):
    assert gfile.GFile("fixed://a/b").read() == "text"
    assert gfile.glob("fixed://*/*") == ["fixed://a/b"]
    with pytest.raises(tf.errors.UnimplementedError, match="new_writable_file"):
        gfile.GFile("fixed://a/c", "w").write("text")
    with pytest.raises(tf.errors.UnimplementedError):
        gfile.makedirs("fixed://new")
    prefix = tf.train.Checkpoint(v=tf.Variable(5)).save("keys://run/ckpt")
    restored = tf.train.Checkpoint(v=tf.Variable(0))
    restored.restore(prefix).assert_consumed()
    assert int(restored.v) == 5


def check_a_failed_write_is_reported_and_publishes_nothing(folder):
    class FullFile(PutFile):
        def append(self, data):
            raise OSError(errno.ENOSPC, "no space left")

    class FullFilesystem(PutFilesystem):
        def new_writable_file(self, path):
            return FullFile(self.files, path)

    tv.register_filesystem("full", FullFilesystem)
    install()
    for size in (1, 1 << 20):
        with pytest.raises(tf.errors.ResourceExhaustedError, match="no space left"):
            tf.io.write_file("full://file", b"x" * size)
        assert not gfile.exists("full://file")
    with (
        patch.object(unclosed, "fail_at_exit"),
        pytest.warns(RuntimeWarning, match="left open.*no space left"),
    ):
        gfile.GFile("full://file", "w").write("x")


def slow_dataset(folder):
    with RecordWriter(f"{folder}/records") as writer:
        for _ in range(100):
            writer.write(bytes(10_000))
    files = [f"slow://{folder}/records"] * 4
    return tf.data.TFRecordDataset(files, num_parallel_reads=4).repeat().prefetch(10_000)


def check_dropping_an_iterator_mid_read_does_not_deadlock(folder):
    dataset = slow_dataset(folder)
    for _ in range(5):
        iterator = iter(dataset)
        assert next(iterator).numpy() == bytes(10_000)
        SlowFile.is_reading.clear()
        assert SlowFile.is_reading.wait(30)
        del iterator
        gc.collect(0)
    with tf.Graph().as_default():
        first = tf.compat.v1.data.make_one_shot_iterator(slow_dataset(folder)).get_next()
        session = tf.compat.v1.Session()
    assert session.run(first) == bytes(10_000)
    del session
    gc.collect()
    time.sleep(0.1)
    SlowFile.is_reading.clear()
    assert not SlowFile.is_reading.wait(0.1)


def check_an_iterator_in_a_cycle_is_not_collected_on_its_own_thread(folder):
    iterator = iter(slow_dataset(folder))
    next(iterator)
    gc.collect()
    cycle = [iterator]
    cycle.append(cycle)
    watched = weakref.ref(iterator)
    del iterator, cycle
    for _ in range(5):  # Its destructor would wait for the very thread that reads here.
        SlowFile.is_reading.clear()
        assert watched() is None or SlowFile.is_reading.wait(30)
    gc.collect()
    assert watched() is None


def check_garbage_is_still_collected_beside_readers_that_never_pause(folder):
    dataset = slow_dataset(folder)
    iterators = [iter(dataset) for _ in range(4)]
    for iterator in iterators:
        next(iterator)
    garbage = threading.Event()
    garbage.itself = garbage
    watched, litter = weakref.ref(garbage), []
    del garbage
    for _ in range(500):
        if watched() is None:
            break
        litter += [[] for _ in range(1000)]
        time.sleep(0.01)
    assert watched() is None
    del iterators, iterator
    gc.collect()
    time.sleep(0.1)
    assert gc.isenabled()


def check_an_exception_survives_the_files_that_close_as_it_unwinds(folder):
    slow_dataset(folder)
    with pytest.raises(ZeroDivisionError):
        for _ in tf.data.TFRecordDataset(f"custom://{folder}/records"):
            raise ZeroDivisionError


def check_threads_share_it_and_nothing_stays_open(folder):
    def work(number):
        name = f"custom://{folder}/{number}"
        tf.io.write_file(name, name)
        return gfile.GFile(name).read() == name and name in gfile.glob(f"custom://{folder}/*")

    gc.collect()
    descriptors = len(os.listdir("/dev/fd"))
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(100)))
    assert len(os.listdir("/dev/fd")) <= descriptors


def check_a_forked_child_reads_and_leaves_its_parents_files_alone(folder):
    write(f"{folder}/input", b"input")
    file = gfile.GFile(f"custom://{folder}/output", "w")
    file.write("once")
    if not (child := os.fork()):
        del file
        os._exit(gfile.GFile(f"custom://{folder}/input").read() != "input")
    assert os.waitpid(child, 0)[1] == 0
    file.close()
    assert read(f"{folder}/output") == b"once"


def check_a_state_file_that_could_not_be_read_keeps_its_folder_from_changing(folder):
    class Shaky(CustomFilesystem):
        is_down = False

        def new_random_access_file(self, path):
            if Shaky.is_down:
                raise errors.UnavailableError("the store is down")
            return super().new_random_access_file(path)

    def start():
        manager = tf.train.CheckpointManager(tf.train.Checkpoint(step=step), run, 3)
        manager.restore_or_initialize()
        return manager

    def stored():
        return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}

    tv.register_filesystem("shaky", Shaky)
    install("shaky")
    run, step = f"shaky://{folder}/run", tf.Variable(100)
    start().save()
    saved = stored()
    step.assign(0)
    Shaky.is_down = True
    manager = start()
    Shaky.is_down = False
    assert int(step) == 0 and gfile.exists(f"{run}/checkpoint")
    latest = tf.train.latest_checkpoint(run)  # To look is not to restore.
    assert tf.train.load_variable(latest, "step/.ATTRIBUTES/VARIABLE_VALUE") == 100
    for change in (manager.save, lambda: gfile.remove(f"{run}/ckpt-1.index")):
        with pytest.raises(tf.errors.FailedPreconditionError, match="the store is down"):
            change()
    assert stored() == saved
    tf.io.write_file(f"{run}/logs/events", "another folder")
    assert start().save().endswith("ckpt-2") and int(step) == 100


def check_a_store_gets_a_checkpoint_without_a_temporary_copy(folder):
    opened = []

    class Store(PutFilesystem):
        def new_writable_file(self, path):
            opened.append(path)
            return super().new_writable_file(path)

    tv.register_filesystem("store", Store)
    install("store")
    tf.raw_ops.SaveV2(prefix="store://m", tensor_names=["w"], shape_and_slices=[""], tensors=[1])
    assert sorted(opened) == ["m.data-00000-of-00001", "m.index"]
    with pytest.raises(tf.errors.InvalidArgumentError):
        tf.raw_ops.SaveV2(
            prefix="store://m", tensor_names=["w", "w"], shape_and_slices=["", ""], tensors=[2, 2]
        )
    assert tf.train.load_variable("store://m", "w") == 1
