"""A failure that no caller saw fails the program, and nothing else is lost over it."""

import subprocess
import sys

import pytest

MESSAGE = "tensorvfs: error: lost https://me:<hidden>@host/a\n"
START = """
import atexit, multiprocessing, os, sys, threading
from tensorvfs.base.exits import after_exit_handlers, fail_at_exit
def lose():
    return fail_at_exit("lost https://me:pw@host/a")
def lose_late():
    threading.Thread(target=lambda: (threading.main_thread().join(), lose())).start()
def withdraw():
    lose()()
"""


def run(folder, program):
    (folder / "program.py").write_text(START + program)
    return subprocess.run(
        [sys.executable, folder / "program.py"], cwd=folder, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    "program",
    [
        "lose()",
        "lose(); sys.exit(0)",
        "lose_late()",
        "atexit.register(lose)",
        "after_exit_handlers(lose)",
    ],
)
def test_it_fails_the_program_whose_other_output_is_kept(tmp_path, program):
    done = run(tmp_path, f"log = open('log', 'w'); log.write('kept'); print('out'); {program}")
    assert (done.returncode, done.stdout, done.stderr) == (120, "out\n", MESSAGE)
    assert (tmp_path / "log").read_text() == "kept"


@pytest.mark.parametrize("change", ["sys.stderr.close()", "sys.stderr = None"])
def test_the_status_needs_no_standard_error(tmp_path, change):
    assert run(tmp_path, f"lose(); {change}").returncode == 120


def test_a_withdrawn_failure_is_forgotten(tmp_path):
    done = run(tmp_path, "withdraw()")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.sweep(1)
def test_a_child_answers_for_its_own_failures_only(tmp_path, method):
    program = f"""
if __name__ == "__main__":
    forget = lose()
    for target in (lose, lose_late, withdraw, int):
        child = multiprocessing.get_context({method!r}).Process(target=target)
        child.start(), child.join()
        print(child.exitcode != 0, flush=True)
    forget()
"""
    done = run(tmp_path, program)
    assert done.stdout.split() == ["True", "True", "False", "False"]
    assert (done.returncode, done.stderr.count(MESSAGE)) == (0, 2)
