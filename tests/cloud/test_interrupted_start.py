"""Ctrl-C between the server's start of an upload and its answer, which alone names the upload."""

import signal
import threading
import time

import pytest

from tensorvfs.base.threads import Cancellation, run_all
from tests.cloud.conftest import LARGE


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="it sends a POSIX signal")
@pytest.mark.parametrize("threads", [1, 2], ids=["on the main thread", "on another"])
def test_the_upload_is_aborted(cloud, threads):
    def answer_late(exchange):
        answer = exchange.forward()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.5)
        exchange.reply(*answer)

    cloud.proxy.inject(answer_late, lambda each: each.method == "POST" and "uploads" in each.query)
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_all(lambda n: n and cloud.write(n, LARGE), ["a", ""], threads, Cancellation())
    finally:
        signal.signal(signal.SIGINT, inherited)
    assert cloud.names() == []
