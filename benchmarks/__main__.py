"""Runs every ``bench_*.py``, or those named, each in a fresh process, and prints one table.

A suite is a module whose ``run()`` yields ``harness.Row`` objects.
"""

import argparse
import compileall
import importlib
import json
import multiprocessing
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks.harness import PROJECT
from tests.support.isolation import isolate

SUITES = sorted(
    path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py")
)


def run_suite(name, results):
    isolate()
    rows = []
    for row in importlib.import_module(f"benchmarks.bench_{name}").run():
        verdict = {True: "met", False: "MISSED", None: ""}[row.met]
        cells = f"{row.job:<46} {row.ours:>9}  {row.peer:<38} {row.ratio:<17}"
        print(f"{cells} {row.target:<12} {verdict}".rstrip(), flush=True)
        rows.append(row)
    results.send(rows)


def in_fresh_process(name):
    """Not in a pool, whose workers save in the foreground."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=run_suite, args=(name, theirs))
    process.start()
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        sys.exit(f"the suite {name} has failed")
    finally:
        process.join()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    compileall.compile_dir(PROJECT / "tensorvfs", quiet=1)  # As an install would.
    rows = []
    for name in arguments.suites or SUITES:
        print(f"\n{name}", flush=True)
        rows += in_fresh_process(name)
    if arguments.json:
        arguments.json.write_text(json.dumps([asdict(row) for row in rows], indent=1) + "\n")
    missed = sum(row.met is False for row in rows)
    print(f"\n{sum(row.met is True for row in rows)} targets met, {missed} missed")
    return 1 if missed else 0


if __name__ == "__main__":
    from benchmarks.__main__ import main as importable_main  # Spawned workers import it by name.

    sys.exit(importable_main())
