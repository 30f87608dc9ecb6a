"""Loading gpt2 over the far link through the cache layer: the first time, and again."""

import tempfile
from pathlib import Path

import tensorvfs as tv
from benchmarks import workloads
from benchmarks.far_link import far_link
from benchmarks.harness import DATA, best_times, faster, within


def load(uri):
    with tv.load_checkpoint(uri) as checkpoint:
        return checkpoint.read()


def run():
    local = workloads.gpt2()
    with tempfile.TemporaryDirectory(dir=DATA) as scratch, far_link() as link:
        for file in Path(local).parent.iterdir():
            link.upload(file, f"gpt2/{file.name}")
        tv.register_filesystem("models", tv.layered(f"s3://{link.bucket}", "cache"))
        tv.configure("models", cache_dir=scratch)
        remote, cached = f"s3://{link.bucket}/gpt2/model", "models://gpt2/model"

        direct, first = best_times(
            lambda: load(remote), lambda: load(cached), rounds=3, before=tv.flush_caches
        )
        yield faster("gpt2 over the far link, filling the cache", first, "no cache", direct)

        load(cached)
        filesystem, path = tv.resolve(remote)

        def check_versions():
            for suffix in (".index", ".data-00000-of-00001"):
                filesystem.stat(path + suffix)

        again, disk, checks = best_times(lambda: load(cached), lambda: load(local), check_versions)
        job = "gpt2 over the far link, from the cache"
        yield faster(job, again, "no cache", direct)
        yield faster(job, again, "local disk", disk)
        yield within(job, again, "local disk + 2 version checks", disk + checks, 1.25)
