"""The cache of ``local_copy`` rests on locks, links and renames, which differ between systems."""

import subprocess
import sys

import tensorvfs as tv
from tests.support.stores import write

USER = """
import sys, tensorvfs as tv
tv.register_filesystem("models", tv.layered(sys.argv[1]))
print(tv.local_copy("models://m", cache_dir=sys.argv[2], cache_size=1).name, flush=True)
sys.stdin.read()
"""


def test_a_copy_stays_while_its_process_lives_and_no_longer(local_root, tmp_path):
    cache = tmp_path / "cache"

    def user(step):
        write(f"{local_root}/m/step", step)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen([sys.executable, "-c", USER, local_root, cache], **pipes)
        assert process.stdout.readline(), process.communicate()
        return process

    def kept():
        return sorted(each.read_bytes() for each in cache.rglob("step"))

    write(f"{local_root}/m/frozen", b"weights")
    with user(b"1") as first:
        user(b"2").communicate()
        user(b"3").communicate()
        assert kept() == [b"1", b"3"]
        one, other = cache.rglob("frozen")
        assert one.samefile(other)
        first.kill()
    user(b"4").communicate()
    assert kept() == [b"4"] and tv.local_copy(local_root) == tmp_path / "root"
