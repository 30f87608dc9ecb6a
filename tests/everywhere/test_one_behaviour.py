"""Random operations on every built-in backend at once. All must answer as the local disk does.

Stores declare that they have no real directories, which excuses three things and no more: a new
name's parent is not checked, a path through a file is merely missing, and a folder that was never
created goes with its last file.
"""

import uuid

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import tensorvfs as tv
from tensorvfs import errors, gfile
from tensorvfs.files.journal import Journal
from tensorvfs.transfer.executor import carry_out
from tensorvfs.transfer.planning import plan_sync
from tests.files.support import contents, make

START = {"a": b"file", "d/a": b"inner", "d/d/": None}
NAMES = st.sampled_from(["a", "d", "a.b", "é [1]#%2F+"])
PATHS = st.lists(NAMES, min_size=1, max_size=2).map("/".join)
DATA = st.binary(max_size=8) | st.sampled_from([b"\r\n", bytes(70_000)])


def outcome(action, root):
    try:
        return action(root)
    except errors.OpError as error:
        return type(error).__name__


class Backends(RuleBasedStateMachine):
    def __init__(self, roots):
        super().__init__()
        self.roots = [f"{root}/{uuid.uuid4().hex}" for root in roots]

    @initialize()
    def fill(self):
        for root in self.roots:
            gfile.makedirs(f"{root}/d")
            make(root, START)

    def has_parent(self, path):
        return gfile.isdir(f"{self.roots[0]}/{path}".rpartition("/")[0])

    def runs_through_a_file(self, path):
        parent = f"{self.roots[0]}/{path}".rpartition("/")[0]
        return gfile.exists(parent) and not gfile.isdir(parent)

    def compare(self, action, *, uses=(), creates=()):
        roots = self.roots
        if any(map(self.runs_through_a_file, uses)) or not all(map(self.has_parent, creates)):
            roots = [root for root in roots if tv.resolve(root)[0].guarantees.real_directories]
        answers = [outcome(action, root) for root in roots]
        assert answers == answers[:1] * len(roots)

    def teardown(self):
        self.everything_is_the_same()

    @rule()
    def everything_is_the_same(self):
        self.compare(contents)

    @rule(path=PATHS, data=DATA, mode=st.sampled_from(["wb", "ab", "xb"]), atomic=st.booleans())
    def write(self, path, data, mode, atomic):
        def action(root):
            with tv.open(f"{root}/{path}", mode, atomic=atomic) as file:
                return file.write(data), file.tell()

        self.compare(action, creates=[path])

    @rule(path=PATHS, offset=st.integers(0, 9), count=st.integers(-1, 9))
    def read(self, path, offset, count):
        def action(root):
            with tv.open(f"{root}/{path}", "rb") as file:
                return file.seek(offset), file.read(count), file.seek(0, 2)

        self.compare(action, uses=[path])

    @rule(path=PATHS, function=st.sampled_from([gfile.exists, gfile.isdir, gfile.listdir]))
    def look(self, path, function):
        self.compare(lambda root: function(f"{root}/{path}"))

    @rule(path=PATHS)
    def stat(self, path):
        def action(root):
            found = gfile.stat(f"{root}/{path}")
            return found.is_directory or found.length

        self.compare(action, uses=[path])

    @rule(pattern=st.sampled_from(["*", "*/*", "a*", "d/?", "[!a]*/a*", "é [[]*", "a/*"]))
    def glob(self, pattern):
        self.compare(
            lambda root: [uri.removeprefix(root) for uri in gfile.glob(f"{root}/{pattern}")]
        )

    @rule(path=PATHS)
    def mkdir(self, path):
        self.compare(lambda root: gfile.mkdir(f"{root}/{path}"), creates=[path])

    @rule(path=PATHS)
    def makedirs(self, path):
        self.compare(lambda root: gfile.makedirs(f"{root}/{path}"))

    @rule(
        path=PATHS, operation=st.sampled_from(["delete_file", "delete_dir", "delete_recursively"])
    )
    def delete(self, path, operation):
        def action(root):
            filesystem, inner = tv.resolve(f"{root}/{path}")
            getattr(filesystem, operation)(inner)

        self.compare(action, uses=[path])

    @rule(
        source=PATHS,
        to=PATHS,
        function=st.sampled_from([gfile.copy, gfile.rename]),
        overwrite=st.booleans(),
    )
    def copy_or_rename(self, source, to, function, overwrite):
        self.compare(
            lambda root: function(f"{root}/{source}", f"{root}/{to}", overwrite),
            uses=[source],
            creates=[to],
        )

    @rule(written=NAMES, data=DATA, source=NAMES, to=NAMES, commits=st.booleans())
    def transact(self, written, data, source, to, commits):
        def action(root):
            with tv.transaction(root) as txn:
                with txn.open(f"{root}/{written}", "wb") as file:
                    file.write(data)
                txn.rename(f"{root}/{source}", f"{root}/{to}")
                if not commits:
                    raise errors.CancelledError

        self.compare(action)

    @rule(source=NAMES, to=NAMES, delete=st.booleans())
    def sync(self, source, to, delete):
        def action(root):
            for folder, _, _ in gfile.walk(f"{root}/{source}"):  # They are to outlast their files.
                gfile.makedirs(folder.replace(f"{root}/{source}", f"{root}/{to}"))
            journal = Journal()
            ends = f"{root}/{source}", f"{root}/{to}"
            carry_out(plan_sync(*ends, journal, delete=delete, by_checksum=True))
            copies = sum(change.action == "copy" for change in journal.changes)
            return copies, journal.skipped, len(journal.failures)

        self.compare(action)


@pytest.mark.slow
def test_every_backend_answers_alike(local_root, memory_root, s3_root, gcs_root):
    run_state_machine_as_test(
        lambda: Backends([local_root, memory_root, s3_root, gcs_root]),
        settings=settings(max_examples=20, stateful_step_count=20),
    )
