import signal
import subprocess
import sys

import pytest

IN_A_FINALIZER = """
import signal, sys, time
from tensorvfs.cli.main import main, tvfs

class Dropped:
    def __del__(self):
        {finalizer}

@tvfs.command()
def work():
    try:
        Dropped()
        for _ in range({ticks}):
            time.sleep(0.01)
    finally:
        print("unwound", flush=True)

signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""


def run(finalizer, ticks):
    program = IN_A_FINALIZER.format(finalizer=finalizer, ticks=ticks)
    return subprocess.run([sys.executable, "-c", program, "work"], capture_output=True, text=True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_lands_in_a_finalizer_still_stops_the_command(number):
    result = run(f"signal.raise_signal({number:d})", ticks=1000)
    assert (result.returncode, result.stdout, result.stderr) == (-number, "unwound\n", "")


def test_another_failure_in_a_finalizer_is_still_shown():
    result = run("1 / 0", ticks=0)
    assert result.returncode == 0
    assert "ZeroDivisionError" in result.stderr
