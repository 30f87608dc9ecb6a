"""Threads and forks at work on some folders. It prints what the process holds after each round.

python -m tests.everywhere.soak ROUNDS URI...
"""

import gc
import json
import os
import sys
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import tensorvfs as tv
from tensorvfs import gfile
from tensorvfs.files.journal import Journal
from tensorvfs.plugins.http import connections
from tensorvfs.transfer.executor import carry_out
from tensorvfs.transfer.planning import plan_move

CONTENT = os.urandom(1 << 20) + bytes(range(256)) * 1024
THREADS_PER_ROOT = 2


def work(root, name):
    """Finish some files, and leave others in each way that a program can."""
    folder = f"{root}/{name}"
    gfile.makedirs(folder)
    with tv.transaction(folder) as txn, txn.open(f"{folder}/a", "wb") as file:
        file.write(CONTENT)
    with tv.open(f"{folder}/a", "rb") as file:
        assert b"".join(iter(lambda: file.read(50_000), b"")) == CONTENT
    assert tv.open(f"{folder}/a", "rb").read(200_000) == CONTENT[:200_000]
    tv.open(f"{folder}/dropped", "wb", atomic=True).write(CONTENT)
    with suppress(ZeroDivisionError), tv.open(f"{folder}/failed", "wb", atomic=True) as file:
        file.write(CONTENT)
        raise ZeroDivisionError
    gfile.GFile(f"{folder}/b", "w").write("B")
    assert gfile.listdir(folder) == ["a", "b"]
    journal = Journal()
    carry_out(plan_move([folder], f"memory://soak/{name}", journal))
    assert not journal.failures, journal.failures
    gfile.rmtree(f"memory://soak/{name}")


def fork_with_open_files(root, name):
    """The child reads on in its parent's file, works, and drops its parent's half-written ones."""
    reader = tv.open(f"{root}/shared", "rb")
    assert reader.read(70_000) + reader.read(70_000) == CONTENT[:140_000]
    writers = [tv.open(f"{root}/one", "w", atomic=True), gfile.GFile(f"{root}/two", "w")]
    for writer in writers:
        writer.write(name)
        del writer
    if not (child := os.fork()):
        try:
            assert b"".join(iter(lambda: reader.read(50_000), b"")) == CONTENT[140_000:]
            reader.close()
            writers.clear()
            work(root, name)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    with reader:
        assert reader.read() == CONTENT[140_000:]
    for writer in writers:
        writer.close()
        assert gfile.GFile(writer.name).read() == name


def holdings():
    gc.collect()
    descriptors = []
    for number in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            descriptors.append(os.readlink(f"/proc/self/fd/{number}"))
    sockets = sum(each.startswith("socket:") for each in descriptors)
    wakers = descriptors.count("anon_inode:[eventfd]")  # libcurl's, some for each connection.
    with open("/proc/self/statm") as status:
        resident = int(status.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return {
        "files": len(descriptors) - sockets - wakers,
        "wakers": wakers,
        "sockets": sockets,
        "threads": threading.active_count(),
        "objects": len(gc.get_objects()),
        "resident": resident,
    }


def main(rounds, roots):
    warnings.filterwarnings("ignore", ".*never closed|.*multi-threaded")
    for scheme in ("s3", "gs"):  # Small pools, so that their bound is far below a leak.
        tv.configure(scheme, parallelism=2, read_size="512KiB")
    connections._MOST_IDLE = 4
    for root in roots:
        gfile.makedirs(root)
        gfile.GFile(f"{root}/shared", "wb").write(CONTENT)
    for number in range(rounds):
        jobs = [(root, f"{number}-{n}") for n, root in enumerate(roots * THREADS_PER_ROOT)]
        with ThreadPoolExecutor(len(jobs)) as pool:
            running = [pool.submit(work, *job) for job in jobs]
            fork_with_open_files(roots[number % len(roots)], f"{number}-child")
            for job in running:
                job.result()
        if number == rounds - 1:  # Idle threads end by themselves.
            for thread in set(threading.enumerate()) - {threading.current_thread()}:
                thread.join(20)
        print(json.dumps(holdings()), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
