"""A child never hangs on a lock that another thread of its parent held during a first use."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="Here there is no fork.")

PROGRAM = """
import faulthandler, os, sys, threading, time
import tensorvfs as tv
from tensorvfs.base.threads import Job

def fork_and(check):
    if not (child := os.fork()):
        faulthandler.dump_traceback_later(10, exit=True)
        os._exit(0 if Job(check).result() else 1)
    assert os.waitpid(child, 0)[1] == 0

has_begun = threading.Event()
"""


def run(code, folder):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PROGRAM + code]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    result = subprocess.run(command, capture_output=True, text=True, timeout=25, env=env)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_fork_lets_a_late_import_end_also_one_that_logs(tmp_path):
    (tmp_path / "late.py").write_text(
        "import __main__, time\n__main__.has_begun.set()\ntime.sleep(0.3)\n"
        "import concurrent.futures.thread, logging\nlogging.getLogger('late')\nis_whole = True"
    )
    code = """
Job(lambda: __import__("late"))
has_begun.wait()
fork_and(lambda: __import__("late").is_whole)
Job(lambda: __import__("wave")).result()  # The parent may import again, too.
"""
    run(code, tmp_path)


def test_a_fork_does_not_wait_for_a_program_that_runs_inside_its_own_import(tmp_path):
    (tmp_path / "train.py").write_text(
        "import __main__, threading\n__main__.has_begun.set()\n"
        "__main__.Job(threading.Event().wait).wait()"
    )
    code = """
threading.Thread(target=__import__, args=["train"], daemon=True).start()
has_begun.wait()
fork_and(lambda: True)
"""
    run(code, tmp_path)


def test_a_child_computes_a_cached_property_that_its_parent_was_computing(tmp_path):
    code = """
from functools import cached_property

class Client:
    @cached_property
    def token(self, parent=os.getpid()):
        has_begun.set()
        return os.getpid() != parent or threading.Event().wait()

Job(lambda: Client().token)
has_begun.wait()
fork_and(lambda: Client().token)
"""
    run(code, tmp_path)


def test_a_fork_lets_a_tls_handshake_end(tmp_path):
    code = """
from tests.servers.tls import certificate
from tests.servers.web import Handler, serving

answered = []

class Slow(Handler):
    def setup(self):
        has_begun.set()
        time.sleep(0.3)
        answered.append(self)
        super().setup()

    def answer(self, body):
        self.reply(200, {"Connection": "close"}, b"")

with serving(Slow, certificate().server) as origin:
    tv.configure("https", ca_bundle=str(certificate().public))
    job = Job(lambda: tv.gfile.stat(f"{origin}/a"))
    has_begun.wait()
    fork_and(lambda: answered)
    job.result()
"""
    run(code, tmp_path)


@pytest.mark.parametrize(
    "call",
    [
        "botocore.httpsession.URLLib3Session()",  # As in a search for S3's credentials.
        "urllib3.util.create_urllib3_context()",  # As in a request for Google's or Azure's token.
        "context.load_default_certs()",
    ],
)
def test_a_fork_lets_a_tls_context_be_made(tmp_path, call):
    code = f"""
import botocore.httpsession, ssl, types, urllib3

ended, context, native = [], ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl._SSLContext

def pause():
    has_begun.set()
    time.sleep(0.3)
    ended.append(True)

ssl._SSLContext = types.SimpleNamespace(__new__=lambda *given: pause() or native.__new__(*given))
context.set_default_verify_paths = pause
Job(lambda: {call})
has_begun.wait()
fork_and(lambda: ended)
"""
    run(code, tmp_path)


def test_a_fork_survives_a_thread_that_ends_while_its_stack_is_being_read(tmp_path):
    """Python 3.11 collects garbage as it makes a frame object, and a finalizer lets others run."""
    code = """
import gc

def descend(depth):
    return descend(depth - 1) if depth else (has_begun.set(), may_end.wait())

def let_it_end(*_):
    may_end.set()
    if threading.current_thread() is not thread:
        thread.join()

may_end = threading.Event()
(thread := threading.Thread(target=descend, args=[800], daemon=True)).start()
has_begun.wait()
gc.collect()
gc.set_threshold(200)
gc.callbacks.append(let_it_end)
fork_and(gc.isenabled)
assert gc.isenabled()
"""
    run(code, tmp_path)
