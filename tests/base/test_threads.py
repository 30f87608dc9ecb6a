import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from tensorvfs.base.threads import Cancellation, Job, map_all, run_all


def test_results_keep_their_order_and_jobs_may_wait_for_jobs():
    def row(number):
        return map_all(lambda other: number * other, range(5), 4)

    assert map_all(row, range(20), 3) == [[n * m for m in range(5)] for n in range(20)]


def test_no_more_run_at_once_than_were_asked_for_and_no_fewer():
    meeting, running, seen = threading.Barrier(3, timeout=30), set(), []

    def work(number):
        running.add(number)
        meeting.wait()
        seen.append(len(running))
        meeting.wait()
        running.remove(number)

    run_all(work, range(12), 3)
    assert set(seen) == {3}


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_a_failure_stops_the_rest_and_waits_for_their_clean_up(kind):
    cancellation, meeting, cleaned = Cancellation(), threading.Barrier(3, timeout=30), []

    def work(number):
        meeting.wait()
        if not number:
            raise kind
        try:
            while True:
                cancellation.check()
        finally:
            cleaned.append(number)

    with pytest.raises(kind):
        run_all(work, range(100), 3, cancellation)
    assert sorted(cleaned) == [1, 2]


def test_ctrl_c_never_lands_in_work_that_others_may_wait_for():
    meeting, threads = threading.Barrier(3, timeout=30), set()

    def work(_):
        threads.add(threading.current_thread())
        meeting.wait()

    run_all(work, range(12), 3, Cancellation())
    assert len(threads) == 3
    assert threading.main_thread() not in threads


def test_work_goes_on_here_when_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert Job(threading.get_ident, holds_exit=True).result() == threading.get_ident()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_repeats_a_job_whose_thread_it_lacks():
    parent, release = os.getpid(), threading.Event()
    job = Job(lambda: 7 if os.getpid() != parent or release.wait(30) else 0)
    if not (child := os.fork()):
        try:
            os._exit(job.result() + sum(map_all(abs, [-1, -2], 2)))
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    release.set()
    assert (status, job.result()) == (10, 7)


def test_a_glob_over_several_folders_works_after_the_main_thread_has_ended(tmp_path):
    for name in "abc":
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").touch()
    program = """if True:
        import sys, threading
        from tensorvfs import gfile

        def late():
            threading.main_thread().join()
            print(len(gfile.glob(sys.argv[1] + "/*/f*")))

        threading.Thread(target=late).start()
    """
    run = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True)
    assert (run.stdout.strip(), run.stderr) == (b"3", b"")


def test_a_ctrl_c_that_does_not_wake_the_main_thread_still_ends_its_wait():
    is_guarded, was_interrupted = threading.Event(), threading.Event()

    def work():
        is_guarded.wait()
        time.sleep(0.1)
        signal.raise_signal(signal.SIGINT)  # To this thread.
        return was_interrupted.wait(10)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        job = Job(work)
        with pytest.raises(KeyboardInterrupt):
            is_guarded.set()
            job.wait()
    finally:
        signal.signal(signal.SIGINT, before)
    was_interrupted.set()
    assert job.result()
