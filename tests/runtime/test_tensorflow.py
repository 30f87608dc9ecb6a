"""``install()`` in real TensorFlow: the one installed here, and the one of ``TF216_PYTHON``."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import uuid
from pathlib import Path

import pytest

from tensorvfs.records import read_records
from tests.servers.programs import BUCKET
from tests.support.shared import PROJECT
from tests.support.stores import read

pytestmark = pytest.mark.slow
PROGRAMS = "tests.runtime.in_tensorflow"


def scenarios(module):
    """Find the names without importing TensorFlow."""
    source = Path(__file__).with_name("in_tensorflow").joinpath(f"{module}.py").read_text()
    return re.findall(r"^def check_(\w+)", source, re.MULTILINE)


def run(python, *arguments):
    command = [python, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=280, cwd=PROJECT)


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("newest", "2.16")],
)
def python(request):
    if request.param == "2.16":
        reason = "TF216_PYTHON does not name an interpreter that has TensorFlow 2.16"
        return os.environ.get("TF216_PYTHON") or pytest.skip(reason)
    if not importlib.util.find_spec("tensorflow"):
        pytest.skip("TensorFlow is not installed")
    return sys.executable


@pytest.fixture(scope="module")
def outcome(python, tmp_path_factory, s3_server):
    """Run every scenario in one process, since starting TensorFlow costs more than all of them."""
    folder = tmp_path_factory.mktemp("tensorflow")
    report = folder / "report"
    report.touch()
    result = run(python, "-m", PROGRAMS, report, folder, f"s3://{BUCKET}/{uuid.uuid4().hex}")
    failures = {
        (store, name): failure
        for store, name, failure, _ in map(json.loads, report.read_text().splitlines())
    }
    if result.returncode == 0:
        failures["once", "check_exit"] = None
    died = f"the process ended with status {result.returncode}:\n{result.stderr[-20_000:]}"
    return lambda store, name: failures.get((store, f"check_{name}"), died)


@pytest.mark.parametrize("name", scenarios("on_each_store"))
@pytest.mark.parametrize("store", ["custom", "s3"])
def test_on_each_store(outcome, store, name):
    if failure := outcome(store, name):
        pytest.fail(failure, pytrace=False)


@pytest.mark.parametrize("name", scenarios("keras_calls"))
def test_keras_on_s3(outcome, name):
    if failure := outcome("keras", name):
        pytest.fail(failure, pytrace=False)


@pytest.mark.parametrize("name", [*scenarios("once"), "exit"])
def test_the_plugin(outcome, name):
    if failure := outcome("once", name):
        pytest.fail(failure, pytrace=False)


def test_exit_with_reads_in_flight_is_clean_and_loses_no_write(python, tmp_path, s3_root):
    (tmp_path / "custom").mkdir()
    result = run(
        python, "-m", f"{PROGRAMS}.untidy_exit", tmp_path, f"custom://{tmp_path}/custom", s3_root
    )
    assert result.returncode == 0, result.stderr
    assert not re.search("Traceback|Exception ignored|UserWarning", result.stderr), result.stderr
    for root in (f"{tmp_path}/custom", s3_root):
        assert read(f"{root}/text") == b"written"
        assert list(read_records(f"{root}/records.gz")) == [b"written"]
        assert b"written" in list(read_records(f"{root}/logs/events*"))[-1]


@pytest.mark.parametrize("python", ["2.16"], indirect=True)
def test_under_tvfs_run_a_program_may_install_us_or_tensorflow_io_itself(python):
    program = """
import tensorvfs as tv
assert "memory" in tv.runtime.tensorflow.install().served
import tensorflow as tf, tensorflow_io
tf.io.write_file("memory://a/b", "text")
assert tv.gfile.GFile("memory://a/b").read() == "text"
assert "har" in tf.io.gfile.get_registered_schemes()
"""
    result = run(sys.executable, "-m", "tensorvfs", "run", python, "-c", program)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("missing", "advice"),
    [("tensorvfs.runtime.tensorflow._shim", "C extension"), ("tensorflow", "TensorFlow")],
)
def test_install_says_what_is_missing(missing, advice):
    program = f"import sys, tensorvfs; sys.modules[{missing!r}] = None\n"
    result = run(sys.executable, "-c", program + "tensorvfs.runtime.tensorflow.install()")
    assert re.search(f"UnimplementedError: install.. needs.*{advice}", result.stderr)


@pytest.mark.parametrize(
    ("others", "cause"),
    [
        (["setup.py", "site/tensorvfs/runtime/tensorflow/_shim.abi3.so"], "hides that copy"),
        (["setup.py"], "source tree in .* lacks"),
        ([], "was not built: install a C compiler"),
    ],
)
def test_install_tells_a_clone_from_a_missing_compiler(tmp_path, others, cause):
    unbuilt = shutil.ignore_patterns("*.so", "*.pyd", "__pycache__")
    shutil.copytree(PROJECT / "tensorvfs", tmp_path / "tensorvfs", ignore=unbuilt)
    for name in others:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    program = "import tensorvfs; tensorvfs.runtime.tensorflow.install()"
    result = subprocess.run(
        [sys.executable, "-S", "-c", program],  # Without site, no real installation is seen.
        env=os.environ | {"PYTHONPATH": os.pathsep.join([f"{tmp_path}/site", libraries(tmp_path)])},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert re.search(cause, result.stderr), result.stderr


def libraries(folder):
    """Give a folder that has all that is installed here, but for tensorvfs."""
    (folder / "libraries").mkdir()
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if each.name != "tensorvfs":
            (folder / "libraries" / each.name).symlink_to(each)
    return str(folder / "libraries")


def test_a_file_left_open_that_cannot_be_stored_fails_the_program(python):
    program = """
import tensorflow as tf, tensorvfs as tv
from tests.support.minimal_plugins import PutFile, PutFilesystem
def refuse(*_):
    raise OSError(28, "No space left")
PutFile.close = refuse
tv.register_filesystem("full", PutFilesystem)
tv.runtime.tensorflow.install("full")
log = tf.io.gfile.GFile("full://log", "w")
log.write("last words")
"""
    result = run(python, "-c", program)
    assert result.returncode == 120, result.stderr
    assert "error: full://log was left open and not stored: No space left" in result.stderr
