"""Timing, peak memory and the rows of the report."""

import gc
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

MIB = 1 << 20
PROJECT = Path(__file__).resolve().parents[1]
TVFS = str(Path(sys.executable).with_name("tvfs"))
DATA = Path(os.environ.get("BENCH_DATA") or Path(tempfile.gettempdir(), "tensorvfs-benchmarks"))
"""Workloads are made here once, and kept."""


@dataclass
class Row:
    """One comparison. ``met`` is None for a peer that is only reported."""

    job: str
    ours: str
    peer: str
    ratio: str
    target: str = ""
    met: bool | None = None


def _seconds(value):
    return f"{value * 1000:.0f} ms" if value < 1 else f"{value:.2f} s"


def faster(job, ours, peer_name, peer, at_least=None):
    """We must be ``at_least`` times as fast as the peer."""
    row = Row(job, _seconds(ours), f"{peer_name} {_seconds(peer)}", f"{peer / ours:.2f}x as fast")
    if at_least:
        row.target, row.met = f">= {at_least}x", peer / ours >= at_least
    return row


def within(job, ours, peer_name, peer, at_most):
    """We may take ``at_most`` times the peer's time."""
    ratio = ours / peer
    peer_text = f"{peer_name} {_seconds(peer)}"
    return Row(
        job, _seconds(ours), peer_text, f"{ratio:.2f}x the time", f"<= {at_most}x", ratio <= at_most
    )


def memory(job, peak, limit, basis=""):
    """Our peak, in bytes, must stay under a limit."""
    ratio = f"{peak / limit:.2f}x the limit"
    return Row(
        job, f"{peak / MIB:.0f} MiB", basis, ratio, f"<= {limit / MIB:.0f} MiB", peak <= limit
    )


def best_times(*contenders, rounds=5, before=None):
    """Give each function's best time. They take turns, so drift hits all of them alike."""
    best = [float("inf")] * len(contenders)
    for _ in range(rounds):
        for number, contender in enumerate(contenders):
            if before:
                before()
            gc.collect()
            start = time.perf_counter()
            result = contender()
            best[number] = min(best[number], time.perf_counter() - start)
            del result  # Freeing it is not part of the job.
    return best


_MEASURE = """
import os, sys, time
start = time.perf_counter()
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(child, 0)
print(time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(os.waitstatus_to_exitcode(status))
"""


def run_process(*command, env=None):
    """Give a whole process's seconds and peak resident bytes.

    A small parent starts it, because a child's peak starts from its parent's size.
    """
    launcher = [sys.executable, "-S", "-c", _MEASURE, *map(str, command)]
    result = subprocess.run(launcher, capture_output=True, text=True, env=env, cwd=PROJECT)
    if result.returncode:
        raise RuntimeError(f"{command} failed:\n{result.stderr[-2000:]}")
    seconds, peak = result.stdout.split()
    return float(seconds), int(peak)


def run_python(code, *arguments, env=None):
    """As ``run_process``, for a few lines of Python."""
    return run_process(sys.executable, "-c", code, *arguments, env=env)
