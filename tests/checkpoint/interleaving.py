"""Runs two jobs and a reader one filesystem operation at a time, in an order drawn from a seed.

``python -m tests.checkpoint.interleaving SEEDS`` runs a long campaign.
"""

import hashlib
import itertools
import random
import sys
import threading
import uuid
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from unittest import mock

import numpy as np

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import tasks, tools
from tensorvfs.filesystem_api import WRITING_OPERATIONS, FilesystemWrapper, WritableFile
from tensorvfs.plugins import memory
from tests.support.minimal_plugins import registered

NOW = timedelta(0)
CHANGES = {*WRITING_OPERATIONS, "close"} - {
    "new_atomic_file",
    "start_copy",
    "recursively_create_dir",
}
this = threading.local()


class Killed(BaseException):
    pass


class Actor:
    """A process. It stops before each operation, until it is told to take that step."""

    def __init__(self, name, work):
        self.name, self.next = name, ("start",)
        self.is_killed, self.failure = False, None
        self._go, self._stopped = threading.Semaphore(0), threading.Semaphore(0)
        threading.Thread(target=self._run, args=[work], daemon=True).start()

    def _run(self, work):
        this.actor = self
        self._go.acquire()
        try:
            work()
        except Killed:
            pass
        except BaseException as error:
            self.failure = error
        self.next = None
        self._stopped.release()

    def pause(self, operation):
        if not self.is_killed:
            self.next = operation
            self._stopped.release()
            self._go.acquire()
        if self.is_killed:
            raise Killed

    def step(self):
        self._go.release()
        assert self._stopped.acquire(timeout=60), f"{self.name} hangs"


class Stepped(FilesystemWrapper):
    is_transparent = True

    def __init__(self, inner, has_etags=False):
        super().__init__(inner)
        if has_etags:
            self.guarantees = replace(self.guarantees, recurring_versions=True)
        self.read_hints = replace(inner.read_hints, parallelism=1)

    def translate_name(self, uri):
        return uri.removeprefix("stepped://")

    def format_uri(self, scheme, path):
        return f"stepped://{path}"

    @contextmanager
    def around(self, operation, *paths):
        if actor := getattr(this, "actor", None):
            actor.pause((operation, *(path.rpartition("/")[2] for path in paths)))
        yield

    def scan(self, path, **choices):
        return iter(sorted(super().scan(path, **choices), key=lambda entry: entry[0]))

    def wrap_writer(self, path, file):
        return SteppedFile(self, path, file)


class SteppedFile(WritableFile):
    def __init__(self, owner, path, file):
        self._owner, self._path, self._file = owner, path, file

    def append(self, data):
        self._file.append(data)

    def close(self):
        with self._owner.around("close", self._path):
            self._file.close()
        self.published = self._file.published

    def abort(self):
        if not (getattr(this, "actor", None) and this.actor.is_killed):
            self._file.abort()


def tensors(value):
    return {"a": np.full(4, value), "b": np.full(4, value)}


def save_streamed(prefix, value, **layout):
    with tv.CheckpointWriter(prefix, **layout) as writer:
        for name, array in tensors(value).items():
            writer.add(name, array)


def save_coordinated(prefix, value):
    with tv.CheckpointCoordinator(prefix, 2) as coordinator:
        for writer, item in zip(coordinator.shard_writers, tensors(value).items(), strict=True):
            writer.add(*item)
        coordinator.commit([writer.close() for writer in coordinator.shard_writers])


SAVES = [
    lambda prefix, value: tv.save_checkpoint(prefix, tensors(value)),
    lambda prefix, value: tv.save_checkpoint(prefix, tensors(value), max_shard_size=32),
    partial(save_streamed, num_shards=2),
    partial(save_streamed, max_shard_size=32),
    save_coordinated,
]


def value_at(path):
    """Read a checkpoint whole, with its checksums. All its elements must be one value."""
    with tv.load_checkpoint(path) as checkpoint:
        (value,) = set(np.concatenate(list(checkpoint.read(["a", "b"]).values())))
    return value


class Scenario:
    """A checkpoint, and the jobs that work on it. Each job that writes has a value of its own."""

    def __init__(self, root, name, chance):
        self.folder, self._sources = f"{root}/target", f"{root}/sources"
        self.path, self._name, self._chance = f"{self.folder}/{name}", name, chance
        tv.gfile.makedirs(self.folder)

    def job(self, kind, value):
        """Prepare a job's input now, and return the work that is to be stepped."""
        limit = self._chance.choice([None, 32])
        if kind == "save":
            saves = SAVES[:-1] if self._name.endswith(".safetensors") else SAVES
            return partial(self._chance.choice(saves), self.path, value)
        if kind == "gc":
            return partial(tools.collect_garbage, self.folder, older_than=NOW)
        if kind == "prune":
            folder = tv.CheckpointDirectory(self.folder, max_to_keep=1)
            return partial(folder.save, tensors(value), 100 + value)
        folder = f"{self._sources}/{value}"
        source = tv.save_checkpoint(f"{folder}/{self._name}", tensors(value), max_shard_size=limit)
        if kind == "tool":
            return partial(tools.convert, source, self.path, max_shard_size=limit, overwrite=True)
        if kind == "ckpt cp":
            return partial(tools.copy_checkpoint, source, self.path)
        if self._name.startswith("ckpt-"):
            self.point_at_checkpoint(folder, "ckpt-999")  # Or the trainer would be too far ahead.
        # Without a limit, it would refuse to delete a trainer's higher steps.
        deletion = {"delete": True, "max_delete": 1000} if "--delete" in kind else {}
        return partial(tv.transfer.sync, folder, self.folder, jobs=1, **deletion)

    def point_at_checkpoint(self, folder, *set_aside):
        with tv.open(f"{folder}/checkpoint", "w") as file:
            file.write(f'model_checkpoint_path: "{self._name}"\n')
            file.writelines(f"# tensorvfs sets-aside {name} 1\n" for name in set_aside)

    def exists(self):
        ends = (".index", "", ".index.json")
        return any(tv.gfile.exists(self.path + each) for each in ends)

    def usual_files(self):
        with tv.load_checkpoint(self.path) as checkpoint:
            return set(checkpoint._handle.source.index.files)


WRITERS = ("save", "tool", "ckpt cp", "sync", "sync --delete")
CASES = [
    *(
        (name, pair)
        for name in ("model", "model.safetensors")
        for pair in itertools.combinations_with_replacement((*WRITERS, "gc"), 2)
        if pair != ("gc", "gc")
    ),
    *(("ckpt-1", ("prune", other)) for other in (*WRITERS, "gc", "prune")),
]
"""A checkpoint's name, and two kinds of job. Only training folders, which are V2, are pruned."""


def run(root, name, pair, seed):
    chance = random.Random(f"{seed} {name} {pair}")
    scenario = Scenario(f"{root}/{uuid.uuid4().hex}", name, chance)
    is_pruned = "prune" in pair
    # To delete all else from a folder is to delete a trainer's saves too, as rm would.
    keeps_latest = is_pruned and "sync --delete" not in pair
    seen, history = [], []

    def look():
        if (seen and not is_pruned) or scenario.exists():
            seen.append(value_at(scenario.path))
        if keeps_latest:
            value_at(scenario.folder)

    if is_pruned or chance.random() < 0.8:
        scenario.job("save", 0)()
    if is_pruned:
        scenario.point_at_checkpoint(scenario.folder)
    look()

    def keep_working(kind, jobs):
        for work in jobs:
            before = set(seen)
            with suppress(errors.AbortedError):
                work()
                if kind in WRITERS and not is_pruned:
                    this.actor.pause(("return",))
                    assert seen[-1] not in before, f"{kind} succeeded, and changed nothing"

    def keep_reading():
        for _ in range(2):
            # Until the first save is complete, or once it is pruned, there is no checkpoint.
            excused = errors.AbortedError if seen and not is_pruned else errors.OpError
            with suppress(excused), tv.load_checkpoint(scenario.path) as checkpoint:
                values = np.concatenate([checkpoint["a"][:2], checkpoint["b"][1:]])
                assert len(set(values)) == 1, f"a reader got the mix {values}"

    actors = [Actor("reader", keep_reading)]
    for first, kind in zip((1, 11), pair, strict=True):
        jobs = [scenario.job(kind, value) for value in (first, first + 1)]
        actors.append(Actor(f"{kind} from {first}", partial(keep_working, kind, jobs)))
    try:
        for actor in schedule(actors, chance):
            operation = actor.next
            history.append(f"{actor.name}: {'killed' if actor.is_killed else ' '.join(operation)}")
            actor.step()
            if actor.failure:
                raise actor.failure
            if operation[0] in CHANGES:
                look()
        scenario.job("save", 99)()
        assert value_at(scenario.path) == 99
        tools.collect_garbage(scenario.folder, older_than=NOW)
        if not is_pruned:  # Shards that are named as other programs name them may be theirs.
            litter = set(tv.gfile.listdir(scenario.folder)) - scenario.usual_files()
            assert all(each.endswith("-of-00002.safetensors") for each in litter), litter
    except Exception as error:
        story = f"{name}, {pair}, seed {seed}: {error!r} after"
        raise AssertionError("\n".join([story, *history])) from error
    finally:
        for actor in actors:
            actor.is_killed = True
            if actor.next:
                actor.step()


def schedule(actors, chance):
    """Let one actor run on, and stall it now and then, most often just before a change."""
    while running := [actor for actor in actors if actor.next]:
        actor = chance.choice(running)
        stall = chance.choice([0.05, 0.3, 0.6])
        actor.is_killed = actor.next[0] in CHANGES and chance.random() < 0.03
        yield actor
        while actor.next and chance.random() > (stall if actor.next[0] in CHANGES else stall / 6):
            yield actor


def version_by_content(file):
    file.mtime_nsec, file.version = 0, hashlib.md5(file.content).hexdigest()


@contextmanager
def stepped(root, *, has_etags=False):
    """Yield a root whose operations are stepped. ``has_etags`` gives memory versions like S3's."""
    filesystem, path = tv.resolve(root)
    touch = version_by_content if has_etags else memory._File.touch
    with (
        registered("stepped", lambda options: Stepped(filesystem.inner, has_etags)),
        mock.patch.object(memory._File, "touch", touch),
        mock.patch.object(tasks, "THREADS", 1),
    ):
        yield f"stepped://{path}"


if __name__ == "__main__":
    for has_etags in (False, True):
        with stepped("memory://root", has_etags=has_etags) as root:
            for seed, (name, pair) in itertools.product(range(int(sys.argv[1])), CASES):
                run(root, name, pair, seed)
        print(f"{len(CASES)} pairs of jobs, {sys.argv[1]} interleavings of each: no loss")
