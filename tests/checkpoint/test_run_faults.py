"""Keeping the best, rolling back and incremental saves: killed at every operation, and raced."""

import itertools
import os
import random
import uuid
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import tasks, tools
from tensorvfs.testing import FaultyFilesystem
from tests.checkpoint import interleaving
from tests.checkpoint.interleaving import CHANGES, NOW, Actor, schedule, tensors, value_at
from tests.checkpoint.test_faults import Unprefixed
from tests.checkpoint.test_runs import LOSS, numbers, on_disk
from tests.checkpoint.test_upkeep import killed, operations_of
from tests.support.minimal_plugins import registered

FROZEN = np.arange(8)
settings = {}
pytestmark = pytest.mark.filterwarnings("ignore:ckpt-.* is saved after")


@pytest.fixture(autouse=True, params=["full", "incremental"])
def kind_of_saves(request, monkeypatch):
    monkeypatch.setitem(settings, "incremental", request.param == "incremental")


@pytest.fixture
def faulty(memory_root, monkeypatch):
    """A wrapper that can kill, and the URI of ``memory_root`` through it."""
    monkeypatch.setattr(tasks, "THREADS", 1)
    inner, path = tv.resolve(memory_root)
    wrapper = FaultyFilesystem(inner.inner)
    with registered("faulty", lambda options: Unprefixed(wrapper)):
        yield wrapper, f"faulty://{path}"


def open_run(run, max_to_keep=2):
    return tv.CheckpointDirectory(run, max_to_keep, keep_best=LOSS, keep_every=70, **settings)


def save(run, step, loss, max_to_keep=2):
    """The weights equal the loss, so metrics that are not their checkpoint's own would show."""
    open_run(run, max_to_keep).save(
        tensors(loss) | {"frozen": FROZEN}, step, metrics={"loss": loss}
    )


def whole_saves(run):
    """Return each loss by its step, having read all that the state file lists."""
    state = tv.get_checkpoint_state(run)
    for path in state.all_model_checkpoint_paths if state else ():
        value_at(path)
        assert np.array_equal(tv.load_variable(path, "frozen"), FROZEN)
    losses = {each.number: each.metrics["loss"] for each in open_run(run).history()}
    assert all(value_at(f"{run}/ckpt-{step}") == loss for step, loss in losses.items())
    return losses


def assert_no_litter(run):
    tools.collect_garbage(run, older_than=NOW, unindexed=True)
    listed = map(os.path.basename, tv.get_checkpoint_state(run).all_model_checkpoint_paths)
    names = tv.gfile.listdir(run)
    assert {name.partition(".")[0] for name in names} == {"checkpoint", *listed}, names
    assert not any(name.endswith(".unlisted") for name in names)


SCRIPT = [
    *(partial(save, step=s, loss=n) for s, n in {10: 5, 20: 3, 30: 6, 40: 7}.items()),
    partial(save, step=50, loss=90, max_to_keep=3),
    lambda run: open_run(run).roll_back(30),
    *(partial(save, step=s, loss=n) for s, n in {50: 4, 60: 2, 70: 8, 80: 9, 90: 9}.items()),
]


@pytest.mark.parametrize("place", range(len(SCRIPT) - 2))
@pytest.mark.sweep(2)
def test_a_job_that_is_killed_and_started_again_ends_as_if_it_was_not(faulty, memory_root, place):
    wrapper, through = faulty

    def play(name, steps):
        for step in steps:
            step(f"{memory_root}/{name}")
        return partial(SCRIPT[place], f"{through}/{name}")

    struck = play("trial", SCRIPT[:place])
    before = whole_saves(f"{memory_root}/trial")
    operations, after = operations_of(wrapper, struck), whole_saves(f"{memory_root}/trial")
    for number in range(len(operations)):
        run = f"{memory_root}/{number}"
        killed(wrapper, number, play(number, SCRIPT[:place]))
        assert whole_saves(run) in (before, after)
        play(number, SCRIPT[place:])
        assert whole_saves(run) == {30: 6, 60: 2, 70: 8, 80: 9, 90: 9}
        assert_no_litter(run)


@pytest.mark.parametrize("step", [35, 45, 50, 55])
@pytest.mark.sweep(2)
def test_a_killed_save_after_a_rollback_is_ranked_or_pruned(faulty, memory_root, step):
    wrapper, through = faulty

    def prepare(name):
        for each in SCRIPT[:6]:
            each(f"{memory_root}/{name}")
        save(f"{memory_root}/{name}", 31, 7, max_to_keep=1)  # This prunes what was set aside.
        return partial(save, f"{through}/{name}", step, 1)

    for number in range(len(operations_of(wrapper, prepare("trial")))):
        run = f"{memory_root}/{number}"
        killed(wrapper, number, prepare(number))
        best = step if step in on_disk(run) else 20
        for later in (56, 57, 58):
            save(run, later, 9)
        assert numbers(open_run(run)) == on_disk(run) == sorted([30, best, 57, 58])


def test_a_rollback_sets_aside_a_save_that_was_killed_before_it_was_listed(faulty, memory_root):
    wrapper, through = faulty

    def prepare(name):
        for step in (10, 20):
            save(f"{memory_root}/{name}", step, 5)
        return partial(save, f"{through}/{name}", 30, 1, None)

    for number in range(len(operations_of(wrapper, prepare("trial")))):
        run = f"{memory_root}/{number}"
        killed(wrapper, number, prepare(number))
        open_run(run).roll_back(20)
        save(run, 40, 9)
        assert numbers(open_run(run)) == on_disk(run) == [10, 20, 40]


JOBS = ("train", "train again", "roll back", "gc", "sync")
PAIRS = [
    pair
    for pair in itertools.combinations_with_replacement(JOBS, 2)
    if pair[0] in JOBS[:3] and pair != ("train again", "train again")
]


def race(root, pair, seed):
    """Run two jobs on one run, and look at it after every change."""
    chance, run = random.Random(f"{seed} {pair}"), f"{root}/{uuid.uuid4().hex}/run"
    for step, loss in {10: 50, 20: 60, 30: 70, 40: 80}.items():
        save(run, step, loss, max_to_keep=3)
    is_rolled_back = "train again" in pair
    if is_rolled_back:
        open_run(run).roll_back(20)
    protected, best, story = {20} if is_rolled_back else set(), 50, []

    def roll_back(step):
        with suppress(errors.NotFoundError):  # It was pruned first.
            open_run(run).roll_back(step)
            if step == 20 or pair != ("roll back", "roll back"):  # The other may set 30 aside.
                protected.add(step)

    def jobs_of(kind, side):
        if kind.startswith("train"):
            steps = (30, 40) if kind == "train again" else (51 + side, 61 + side)
            return [partial(save, run, step, chance.randrange(40, 60)) for step in steps]
        if kind == "roll back":
            return [partial(roll_back, 30 if side or is_rolled_back else 20)]
        if kind == "gc":
            return [partial(tools.collect_garbage, run, older_than=NOW)]
        return [partial(tv.transfer.sync, run, f"{run}-copy", delete=True, jobs=1)] * 2

    def work(jobs):
        for job in jobs:
            # A sync also says so if a file that it has listed is gone.
            vanished = [errors.NotFoundError] * (job.func is tv.transfer.sync)
            with suppress(errors.AbortedError, *vanished):
                job()

    def look(*, after_rollback=False):
        nonlocal best
        losses = whole_saves(run)
        assert protected <= set(on_disk(run))
        assert min(losses.values()) <= best or after_rollback
        best = min(losses.values())
        assert value_at(open_run(run).best_checkpoint) == best
        assert value_at(run) == list(losses.values())[-1]
        if tv.gfile.exists(f"{run}-copy/checkpoint"):
            value_at(f"{run}-copy")

    actors = [Actor(kind, partial(work, jobs_of(kind, side))) for side, kind in enumerate(pair)]
    try:
        for actor in schedule(actors, chance):
            operation = actor.next
            story.append(f"{actors.index(actor)}: {'killed' if actor.is_killed else operation}")
            actor.step()
            if actor.failure:
                raise actor.failure
            if operation[0] in CHANGES:
                look(after_rollback=actor.name == "roll back")
        for step in (101, 102):
            save(run, step, 99)
        look()
        assert_no_litter(run)
    except Exception as error:
        raise AssertionError("\n".join([f"{pair}, seed {seed}: {error!r}", *story])) from error
    finally:
        for actor in actors:
            actor.is_killed = True
            if actor.next:
                actor.step()


@pytest.mark.parametrize("pair", PAIRS, ids=" + ".join)
@pytest.mark.sweep(2)
def test_two_jobs_lose_neither_the_best_nor_the_step_rolled_back_to(memory_root, local_root, pair):
    count = 100 if os.getenv("STRESS") else 2
    for root, has_etags in [(memory_root, False), (memory_root, True), (local_root, False)]:
        with interleaving.stepped(root, has_etags=has_etags) as stepped:
            for seed in range(count):
                race(stepped, pair, f"{seed} {root == local_root} {has_etags}")


@pytest.mark.parametrize(
    ("pair", "seed"),
    [
        (("train", "roll back"), "64 True False"),
        (("train again", "roll back"), "87 False False"),
        (("train again", "gc"), "12 True False"),
    ],
    ids=["pruned", "saved again", "mark collected"],
)
def test_the_loser_of_a_race_does_not_report_damage(local_root, pair, seed):
    with interleaving.stepped(local_root) as stepped:
        race(stepped, pair, seed)
