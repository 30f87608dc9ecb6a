"""Where a plugin gets TensorFlow's functions from: with it, without it, before it and after it."""

import functools
import importlib.util
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.servers.programs import BUCKET
from tests.support.c_plugins import EXAMPLE, build
from tests.support.shared import PROJECT, cases

FRAMEWORK = "libtensorflow_framework.so.2"
PRELUDE = """
import sys
from pathlib import Path
import tensorvfs as tv
folder = Path(sys.argv[1])

def use(scheme):
    with tv.open(f"{scheme}://{folder}/file", "w") as file:
        file.write(scheme)
    assert tv.open(f"{scheme}://{folder}/file").read() == scheme
    assert not tv.gfile.exists(f"{scheme}://{folder}/missing")
"""
WITHOUT_TENSORFLOW = "sys.modules['tensorflow'] = None"


def run(python, program, *arguments, **variables):
    command = [python, "-c", PRELUDE + textwrap.dedent(program), *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, cwd=PROJECT, env=os.environ | variables
    )


def succeeds(*arguments, **variables):
    result = run(*arguments, **variables)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


@functools.cache
def package_folder(python, name):
    program = f"import importlib.util as u; print(u.find_spec({name!r}).origin)"
    return Path(subprocess.check_output([python, "-c", program], text=True).strip()).parent


@pytest.fixture
def python_216(built):
    reason = "TF216_PYTHON does not name an interpreter that has TensorFlow 2.16"
    return os.environ.get("TF216_PYTHON") or pytest.skip(reason)


@pytest.fixture(params=["newest", "2.16"])
def python(request):
    if request.param == "2.16":
        return request.getfixturevalue("python_216")
    if not importlib.util.find_spec("tensorflow"):
        pytest.skip("TensorFlow is not installed")
    return sys.executable


def bound(python, library, *flags, source=EXAMPLE):
    """Build a plugin as TensorFlow needs it."""
    folder = package_folder(python, "tensorflow")
    return build(source, library, *flags, f"-L{folder}", f"-l:{FRAMEWORK}")


@pytest.mark.slow
def test_tensorflow_can_come_afterwards_and_use_the_same_libraries(python, example, tmp_path):
    program = """
    unbound, bound = sys.argv[2:]
    tv.load_plugin(unbound, schemes={"disk": "unbound"})
    assert "libtensorflow" not in Path("/proc/self/maps").read_text()
    tv.load_plugin(bound, schemes={"disk": "bound"})
    assert "libtensorflow" in Path("/proc/self/maps").read_text()
    use("unbound"), use("bound")
    assert "tensorflow" not in sys.modules

    import tensorflow as tf
    tf.experimental.register_filesystem_plugin(unbound)
    assert tf.io.gfile.GFile(f"disk://{folder}/file").read() == "bound"
    assert not tf.io.gfile.exists(f"disk://{folder}/missing")
    use("unbound"), use("bound")
    """
    succeeds(python, program, tmp_path, example, bound(python, tmp_path / "bound.so"))


@pytest.mark.slow
def test_the_example_works_in_tensorflow_and_then_here(python, probes, tmp_path):
    program = """
    import tensorflow as tf
    library, logging = sys.argv[2:]
    tf.experimental.register_filesystem_plugin(library)
    prefix = tf.train.Checkpoint(w=tf.Variable([1.0, 2.0])).save(f"disk://{folder}/run/ckpt")
    assert tf.train.latest_checkpoint(f"disk://{folder}/run") == prefix
    name = "w/.ATTRIBUTES/VARIABLE_VALUE"
    assert tf.train.load_variable(prefix, name).tolist() == [1, 2]

    tv.load_plugin(library)
    tv.load_plugin(logging, schemes={"disk": "logging"})
    assert tv.load_variable(prefix, name).tolist() == [1, 2]
    use("disk"), use("logging")
    tf.io.gfile.rmtree(f"disk://{folder}/run")
    assert not (folder / "run").exists()
    """
    succeeds(python, program, tmp_path, bound(python, tmp_path / "bound.so"), probes["today"])


@pytest.mark.slow
def test_one_that_is_bound_but_needs_only_statuses_loads_without_tensorflow(
    python, built, tmp_path
):
    library = bound(python, tmp_path / "bound.so", source=Path(__file__).with_name("probe.c"))
    program = f"{WITHOUT_TENSORFLOW}; tv.load_plugin(sys.argv[2]); use('disk')"
    succeeds(python, program, tmp_path, library)


@pytest.mark.parametrize("symbol", ["TF_NowSeconds", "_ZN3tsl5mutex4lockEv", "some_library_call"])
def test_a_missing_symbol_is_named(built, tmp_path, symbol):
    source = tmp_path / "needy.c"
    source.write_text(f'#include "disk.c"\nvoid {symbol}(void);\nvoid f(void) {{ {symbol}(); }}')
    program = f"{WITHOUT_TENSORFLOW}; tv.load_plugin(sys.argv[2])"
    result = run(sys.executable, program, tmp_path, build(source, tmp_path / "needy.so"))
    last = result.stderr.splitlines()[-1]
    assert "FailedPreconditionError: load the plugin" in last
    assert symbol in last
    assert ("install the TensorFlow" in last) == (symbol != "some_library_call")


STATUSES = """
import errno
from ctypes import CDLL, CFUNCTYPE, c_char_p, c_void_p
library = CDLL(sys.argv[2])
library.TF_NewStatus.restype, library.TF_Message.restype = c_void_p, c_char_p
status = c_void_p(library.TF_NewStatus())
visit = CFUNCTYPE(None, c_char_p, c_char_p, c_void_p)(lambda key, value, _: print(key, value))
for number in [*sorted(errno.errorcode), 0]:
    library.TF_SetStatusFromIOError(status, number, b"context")
    library.TF_ForEachPayload(status, visit, None)
    library.TF_SetPayload(status, b"key", b"first"), library.TF_SetPayload(status, b"key", b"last")
    library.TF_ForEachPayload(status, visit, None)
    print(number, library.TF_GetCode(status), library.TF_Message(status))
library.TF_DeleteStatus(status)
"""


def test_the_stand_ins_answer_as_tensorflow_does(python_216, tmp_path):
    ours = importlib.util.find_spec("tensorvfs.plugins.native._stand_ins").origin
    theirs = package_folder(python_216, "tensorflow") / FRAMEWORK
    ours, theirs = (succeeds(sys.executable, STATUSES, tmp_path, each) for each in (ours, theirs))
    assert "2 5 b'context; No such file or directory'" in ours
    assert ours.splitlines() == theirs.splitlines()


READ_THE_CORPUS = """
import json, multiprocessing
from tensorvfs.records import read_records
from tests.support.expected import assert_matches

library, root, *folders = sys.argv[2:]
tv.load_plugin(library, schemes={"s3": "tfio"})
for case in map(Path, folders):
    expected = json.loads((case / "expected.json").read_text())
    uri = f"{root}/{case.name}/{expected['open']}"
    if expected["kind"] == "tfrecord":
        assert list(read_records(uri)) == list(read_records(case / expected["open"]))
    else:
        assert_matches(uri, expected)

with tv.open(f"{root}/note", "w") as file:
    file.write("old")
left_open = tv.open(f"{root}/note")
forks = multiprocessing.get_context("fork")
child = forks.Process(target=lambda: sys.exit(left_open.read() != "old"), daemon=True)
child.start()
child.join(60)
assert child.exitcode == 0

for name in ("a", "ab"):
    with tv.open(f"{root}/{name}", "w") as file:
        file.write(name)
tv.gfile.rename(f"{root}/a", f"{root}/c")
assert [tv.open(f"{root}/{name}").read() for name in ("ab", "c")] == ["ab", "a"]

tv.open(f"{root}/note", "w").close()
tv.gfile.rename(f"{root}/note", f"{root}/empty")
assert tv.gfile.stat(f"{root}/empty").length == 0
assert tv.gfile.isdir(root.rpartition("/")[0])
assert "tensorflow" not in sys.modules
"""


@pytest.mark.slow
def test_tensorflow_io_reads_the_corpus_from_minio(python_216, minio_server, tmp_path):
    # The edge cases beside it have types that are too new for this environment's ml_dtypes.
    found = [case.values[0] for case in cases("v1", "v2", "tfrecord")]
    folders = [folder for folder in found if folder and folder.parent.name == "corpus"]
    if not folders:
        pytest.skip("the public corpus (../shared) is not beside the project")
    for folder in folders:
        for file in filter(Path.is_file, folder.rglob("*")):
            key = f"native/{file.relative_to(folder.parent).as_posix()}"
            minio_server.put(BUCKET, key, file.read_bytes())
    ops = package_folder(python_216, "tensorflow_io") / "python/ops"
    # Its sockets are native, so only these variables keep it on loopback.
    assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"
    succeeds(
        python_216,
        READ_THE_CORPUS,
        tmp_path,
        ops / "libtensorflow_io_plugins.so",
        f"tfio://{BUCKET}/native",
        *folders,
        S3_ENDPOINT=minio_server.endpoint,
        AWS_ENDPOINT_URL=minio_server.endpoint,
        AWS_REGION="us-east-1",
    )
