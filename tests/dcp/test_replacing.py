"""A copy replaces a folder that has one ``.metadata`` in one step, for PyTorch as for us."""

import os
import pickle
import random
import uuid
from contextlib import suppress
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import tools
from tensorvfs.checkpoint.formats.dcp.format import DcpFormat
from tensorvfs.testing.faults import Crash
from tests.checkpoint.interleaving import CHANGES, Actor, schedule, stepped
from tests.commands.test_backups import faulty, is_change
from tests.dcp.ranks import rows, save
from tests.files.support import contents, make

JOBS = {
    "sync": lambda *ends: tv.transfer.sync(*ends, jobs=1),
    "mv": lambda source, target: tv.transfer.move(f"{source}/.", target, jobs=1),
    "ckpt cp": tools.copy_checkpoint,
}
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def files_at(step, folder, variant="plain"):
    states = [{"w": piece, "step": step} for piece in rows(torch.full((4, 2), float(step)))]
    return contents(str(save(folder / f"saved-{step}", states, variant)))


def step_in(folder):
    """Load it with PyTorch and with our reader."""
    dcp.load(state := {"w": torch.zeros(4, 2), "step": 0}, checkpoint_id=folder)
    assert (state["w"] == state["step"]).all()
    assert (tv.load_variable(folder, "w") == state["step"]).all()
    return state["step"]


def crashes(job, old, new, root):
    """Yield the target after a crash at each change that a job makes, and after its whole run."""

    def attempt(number):
        make(source := f"{root}/source{number}", new)
        make(target := f"{root}/target{number}", old)
        with faulty(root) as (injector, view), suppress(Crash):
            if number is not None:
                injector.crash(number, after=True)
            JOBS[job](view(source), view(target))
        return source, target, injector.operations

    *ends, operations = attempt(None)
    assert contents(ends[1]) == new
    yield from (attempt(n)[:2] for n, each in enumerate(operations) if is_change(each))
    yield ends


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.sweep(1)
def test_a_crash_leaves_one_save_or_the_other(job, tmp_path):
    old, new, seen = files_at(1, tmp_path), files_at(2, tmp_path), set()
    for source, target in crashes(job, old, new, str(tmp_path)):
        seen.add((step_in(target), "__0_0.distcp" in os.listdir(target)))
        if job == "sync":
            tools.collect_garbage(target, older_than=timedelta(0))
            manifest = pickle.loads(contents(target)[".metadata"])
            used = {each.relative_path for each in manifest.storage_data.values()}
            assert {name for name in os.listdir(target) if "-" in name} <= used
            step_in(target)
            tv.transfer.sync(source, target)
            assert contents(target) == new
    assert seen == {(1, True), (2, False), (2, True)}


@pytest.mark.slow
def test_megatrons_own_file_never_lies_beside_another_save(tmp_path):
    old, new = (files_at(step, tmp_path) | {"common.pt": b"%d" % step} for step in (1, 2))
    for _, target in crashes("sync", old, new, str(tmp_path)):
        if os.path.exists(f"{target}/.metadata"):
            assert tv.gfile.GFile(f"{target}/common.pt").read() == str(step_in(target))


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.sweep(1)
def test_renaming_changes_only_the_names(protocol, tmp_path):
    states = [{f"w{rank}.{n}": torch.zeros(1) for n in range(300)} for rank in range(2)]
    expected = pickle.loads((save(tmp_path, states) / ".metadata").read_bytes())
    layout, content = DcpFormat.layout, pickle.dumps(expected, protocol)
    assert len(content) > 1 << 16  # It has several frames.
    old, new = layout.files(".metadata", content), ["a", "é" * 200]
    for each in expected.storage_data.values():
        each.relative_path = new[old.index(each.relative_path)]
    renamed = layout.renamed(layout.stamped(content, b"s" * 16), old, new)
    assert pickle.loads(stamped := layout.stamped(renamed, b"t" * 16)) == expected
    assert (layout.stamp(stamped), layout.stamped(stamped, bytes(16))) == (b"t" * 16, renamed)


@pytest.mark.parametrize("variants", [("plain", "hugging face"), ("no collectives", "plain")])
@pytest.mark.filterwarnings("ignore:.*first rank")
def test_ckpt_cp_is_not_hidden_by_another_kind_of_save(variants, tmp_path):
    old, new = (save(tmp_path / each, [{"w": torch.ones(2)}], each) for each in variants)
    before = contents(str(old))
    with pytest.raises(errors.FailedPreconditionError, match="another kind"):
        tools.copy_checkpoint(new, old)
    assert contents(str(old)) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "pair", [("sync", "sync"), ("sync", "ckpt cp"), ("sync --delete", "sync"), ("gc", "sync")]
)
def test_two_jobs_at_once_never_leave_a_mix(pair, tmp_path):
    saves = [files_at(step, tmp_path) for step in range(3)]
    jobs = JOBS | {
        "sync --delete": partial(tv.transfer.sync, delete=True, jobs=1),
        "gc": lambda source, target: tools.collect_garbage(target, older_than=timedelta(0)),
    }

    def work(job, *ends):
        with suppress(errors.AbortedError):
            jobs[job](*ends)

    for seed in range(100 if os.environ.get("STRESS") else 12):
        with stepped(f"memory://{uuid.uuid4().hex}", has_etags=seed % 2) as root:
            for step, files in enumerate(saves):
                make(f"{root}/{step}", files)
            actors = [
                Actor(job, partial(work, job, f"{root}/{step}", f"{root}/0"))
                for step, job in enumerate(pair, 1)
            ]
            for actor in schedule(actors, random.Random(seed)):
                operation = actor.next[0]
                actor.step()
                assert not actor.failure, seed
                if operation in CHANGES:
                    assert len(set(tv.load_variable(f"{root}/0", "w").flat)) == 1, seed
