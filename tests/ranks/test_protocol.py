"""Saves and loads of several ranks, whatever goes wrong between them. No framework is needed."""

import os
import threading
import time

import numpy as np
import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.checkpoint import tools
from tensorvfs.checkpoint.training import ranks, saving
from tests.ranks.simulated import Job
from tests.stored.write_state_v1 import assert_same_tree
from tests.support.stores import write

WEIGHTS = np.random.default_rng(0).random((1000, 1000), np.float32)


def tree_of(rank, step=1):
    own = {"position": rank * 10, "order": np.arange(rank + 1)}
    return {"w": WEIGHTS + step, "step": step, "loader": tv.PerRank(own)}


def names_in(folder):
    return sorted(tv.gfile.listdir(str(folder)))


def test_each_rank_gets_its_own_value_back(root):
    job, prefix = Job(3), f"{root}/state"
    assert job.run(lambda rank: tv.save_state(prefix, tree_of(rank))) == [prefix] * 3
    for rank, back in enumerate(job.run(lambda rank: tv.load_state(prefix, tree_of(rank, 0)))):
        assert_same_tree(back.pop("loader").value, tree_of(rank)["loader"].value)
        assert_same_tree(back, {"w": WEIGHTS + 1, "step": 1})
    assert names_in(root) == [*(f"state.data-0000{n}-of-00003" for n in range(3)), "state.index"]
    assert tools.verify(prefix).ok
    assert not [key for key in job.store if "hello" not in key and "welcome" not in key]


def test_another_number_of_ranks_is_told_what_to_do(tmp_path):
    prefix = Job(2).run(lambda rank: tv.save_state(tmp_path / "s", tree_of(rank)))[0]
    for size in (1, 3):
        for error in Job(size).outcomes(lambda _: tv.load_state(prefix)):
            assert isinstance(error, errors.FailedPreconditionError)
            assert f"loader was saved as a PerRank by 2 ranks, and this job has {size}" in str(
                error
            )
    assert tv.load_state(prefix, {"step": 0}, partial=True) == {"step": 1}
    every = tv.load_state(prefix, {"loader": tv.PerRank.ALL}, partial=True)["loader"]
    assert [each["position"] for each in every] == [0, 10]


def test_equal_arrays_are_shared_out_and_differing_ones_come_from_rank_0(tmp_path):
    def save(name, differs):
        def tree(rank):
            return {"w": WEIGHTS + differs * (np.arange(1000) == rank)[::-1, None], "rank": rank}

        Job(3).run(lambda rank: tv.save_state(tmp_path / name, tree(rank), collective=True))
        assert_same_tree(tv.load_state(tmp_path / name), tree(0))
        return [file.stat().st_size / 1e6 for file in sorted(tmp_path.glob(f"{name}.data*"))]

    assert save("equal", 0) == pytest.approx([8 / 3] * 3, rel=0.01)
    assert save("differing", 1) == pytest.approx([16 / 3, 8 / 3], rel=0.01)


def test_a_plain_tree_is_saved_by_one_rank_alone(tmp_path):
    Job(2).run(lambda rank: rank and tv.save_state(tmp_path / "s", {"rank": rank}, timeout=1))
    assert tv.load_state(tmp_path / "s") == {"rank": 1}


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"w": WEIGHTS[1:]}, "rank 2 brings another tree than rank 0: at 'w' it has an array of"),
        ({"more": 1}, "rank 2 brings another tree than rank 0: at 'more'"),
        ({"step": tv.PerRank(1)}, "rank 2 brings another tree than rank 0: at 'step'"),
        ({"step": print}, "'step' cannot be saved"),
    ],
)
def test_another_tree_is_an_error_on_every_rank(tmp_path, change, text):
    job, prefix = Job(3), tmp_path / "s"
    job.run(lambda rank: tv.save_state(prefix, tree_of(rank)))
    before = names_in(tmp_path)
    outcomes = job.outcomes(
        lambda r: tv.save_state(prefix, tree_of(r, 2) | (change if r > 1 else {}))
    )
    for error in outcomes:
        assert isinstance(error, errors.InvalidArgumentError) and text in str(error)
    assert all("rank 2" in str(error) for error in outcomes[:2])
    assert names_in(tmp_path) == before
    job.run(lambda rank: tv.save_state(prefix, tree_of(rank, 3)))  # The job can go on.
    assert tv.load_state(prefix, {"step": 0}, partial=True) == {"step": 3}


def test_another_name_or_number_is_an_error(tmp_path):
    for work in (
        lambda rank: tv.save_state(tmp_path / f"s{rank}", tree_of(rank)),
        lambda rank: tv.CheckpointDirectory(tmp_path).save_state(tree_of(rank), rank + 1),
    ):
        assert all("rank 1 has come to save" in str(each) for each in Job(2).outcomes(work))
    assert not names_in(tmp_path)


def test_a_refusal_of_rank_0_has_its_type_on_every_rank(tmp_path):
    tv.save_state(tmp_path / "s", {})
    outcomes = Job(2).outcomes(lambda r: tv.save_state(tmp_path / "s", tree_of(r), overwrite=False))
    assert list(map(type, outcomes)) == [errors.AlreadyExistsError] * 2


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("how", ["fails", "stalls before", "stalls after"])
def test_a_rank_in_trouble_is_named_and_the_last_checkpoint_stands(
    tmp_path, monkeypatch, culprit, how
):
    job, fill, others_are_done = Job(3), saving.Member.write, threading.Semaphore(0)
    folders = [tv.CheckpointDirectory(tmp_path, 1, timeout=1) for _ in range(3)]
    job.run(lambda rank: folders[rank].save_state(tree_of(rank), 1))
    before, have_written = names_in(tmp_path), threading.Semaphore(0)

    def troubled(member, orders):
        if member._rank != culprit:
            report = fill(member, orders)
            have_written.release()
            return report
        report = how == "stalls after" and fill(member, orders)
        if how == "fails":
            assert have_written.acquire(timeout=60) and have_written.acquire(timeout=60)
            raise OSError("the disk is full")
        assert others_are_done.acquire(timeout=60) and others_are_done.acquire(timeout=60)
        return report or fill(member, orders)

    def save(rank):
        try:
            folders[rank].save_state(tree_of(rank, 2), 2)
        finally:
            others_are_done.release()

    monkeypatch.setattr(saving.Member, "write", troubled)
    outcomes = job.outcomes(save)
    del outcomes[culprit]
    text = "reports: OSError: the disk is full" if how == "fails" else "made no progress for 1 s"
    assert all(f"rank {culprit} {text}" in str(error) for error in outcomes), outcomes
    assert names_in(tmp_path) == before


@pytest.mark.parametrize("culprit", [0, 2])
def test_a_rank_that_fails_while_others_write_leaves_nothing_for_good(
    tmp_path, monkeypatch, culprit
):
    job, fill = Job(3), saving.Member.write
    folders = [tv.CheckpointDirectory(tmp_path, 1) for _ in range(3)]

    def troubled(member, orders):
        if member._rank == culprit:
            raise OSError("the disk is full")
        return fill(member, orders)

    with monkeypatch.context() as patch:
        patch.setattr(saving.Member, "write", troubled)
        outcomes = job.outcomes(lambda rank: folders[rank].save_state(tree_of(rank), 1))
    assert all("the disk is full" in str(error) for error in outcomes), outcomes
    job.run(lambda rank: folders[rank].save_state(tree_of(rank), 2))
    assert {name.partition(".")[0] for name in names_in(tmp_path)} == {"checkpoint", "ckpt-2"}


def test_a_slow_rank_that_makes_progress_is_waited_for(tmp_path, monkeypatch):
    fill = saving.Member.write

    def slow(member, orders):
        for _ in range(30 * (member._rank == 1)):
            time.sleep(0.1)
            member._beat()
        return fill(member, orders)

    monkeypatch.setattr(saving.Member, "write", slow)
    Job(3).run(lambda rank: tv.save_state(tmp_path / "s", tree_of(rank), timeout=2))


def test_a_late_rank_does_not_join_the_next_save(tmp_path):
    job, is_late = Job(2), threading.Event()
    job.run(lambda rank: tv.save_state(tmp_path / "s", tree_of(rank)))

    def work(rank):
        assert not rank or is_late.wait(60)
        with pytest.raises(errors.DeadlineExceededError, match="rank 1 made no progress"):
            tv.save_state(tmp_path / "s", {"step": tv.PerRank(2)}, timeout=0.3 + 60 * rank)
        is_late.set()
        tv.save_state(tmp_path / "s", {"step": tv.PerRank(3)})

    job.run(work)
    assert tv.load_state(tmp_path / "s", {"step": tv.PerRank.ALL}) == {"step": [3, 3]}


def test_the_keys_of_a_killed_job_do_not_disturb_its_restart(tmp_path, monkeypatch):
    first = Job(2)
    with monkeypatch.context() as patch:
        patch.setattr(type(first.store), "delete", lambda store, key: None)
        first.run(lambda rank: tv.save_state(tmp_path / "s", tree_of(rank)))
        first.outcomes(lambda rank: tv.save_state(tmp_path / "s", [tv.PerRank(0), *[print] * rank]))

    def work(rank):
        for step in (2, 3):
            time.sleep(0.2 * (rank == step % 2))
            tv.save_state(tmp_path / "s", {"step": tv.PerRank(step)})

    Job(2, first.store).run(work)
    assert tv.load_state(tmp_path / "s", {"step": tv.PerRank.ALL}) == {"step": [3, 3]}


@pytest.mark.parametrize("next_number", [2, 3])
def test_what_a_killed_attempt_left_is_cleared_away(root, monkeypatch, next_number):
    def save(number):
        folder = tv.CheckpointDirectory(root)
        return lambda rank: folder.save_state(tree_of(rank, number), number)

    def killed(leader, reports):
        slot = leader._commit.slots[-1].location
        slot.filesystem.delete_file(slot.path)
        raise RuntimeError("killed")

    Job(2).run(save(1))
    write(f"{root}/ckpt-0.data-00000-of-00001", b"Someone's only copy, without its index.")
    with monkeypatch.context() as patch:
        patch.setattr(saving.Leader, "commit", killed)
        patch.setattr(saving.Leader, "abort", lambda *_: None)
        Job(2).outcomes(save(2))
    assert "ckpt-2.data-00000-of-00002" in names_in(root)
    Job(2).run(save(next_number))
    used = [f"{root}/ckpt-{number}" for number in (1, next_number)]
    files = [name for each in used for name in tv.load_checkpoint(each)._handle.source.index.files]
    assert names_in(root) == sorted(["checkpoint", "ckpt-0.data-00000-of-00001", *files])


@pytest.mark.sweep(2)
def test_background_saves_are_numbered_pruned_and_resumed_alike(root):
    def work(rank):
        with tv.CheckpointDirectory(root, 2) as folder:
            assert folder.load_state(tree_of(rank)) is None
            prefixes = []
            for step in (1, 2, 3):
                tree = tree_of(rank, step)
                prefixes.append(folder.save_state(tree, metrics={"loss": rank}, background=True))
                tree["w"][:] = 0
            return prefixes, folder.load_state(tree_of(rank))

    for prefixes, back in Job(2).run(work):
        assert prefixes == [f"{root}/ckpt-{n}" for n in (1, 2, 3)]
        assert_same_tree(back["w"], WEIGHTS + 3)
    history = tv.CheckpointDirectory(root).history()
    assert [(each.number, each.metrics, each.is_finite) for each in history] == [
        (2, {"loss": 0}, True),
        (3, {"loss": 0}, True),
    ]


def test_all_ranks_load_the_checkpoint_that_rank_0_found(tmp_path, monkeypatch):
    folder, leader_has_looked = tv.CheckpointDirectory(tmp_path), ranks.Meeting.from_leader
    folder.save_state({"step": 1})

    def overtaken(meeting, decide):
        return leader_has_looked(meeting, lambda: (decide(), other.save({"x": 1}))[0])

    other = tv.CheckpointDirectory(tmp_path)
    monkeypatch.setattr(
        ranks.Meeting,
        "from_leader",
        lambda m, decide: overtaken(m, decide) if m.size > 1 else decide(),
    )
    assert Job(2).run(lambda _: tv.load_state(tmp_path, collective=True)) == [{"step": 1}] * 2
    assert folder.latest_checkpoint.endswith("ckpt-2")


def test_damage_that_one_rank_meets_fails_the_load_of_all(tmp_path):
    def tree(rank):
        return tv.PerRank(np.full(1000, rank))

    prefix = Job(2).run(lambda rank: tv.save_state(tmp_path / "s", tree(rank)))[0]
    with open(f"{prefix}.data-00001-of-00002", "r+b") as shard:
        shard.write(b"\xff")
    outcomes = Job(2).outcomes(lambda rank: tv.load_state(prefix, tree(rank)))
    assert list(map(type, outcomes)) == [errors.DataLossError] * 2 and "rank 1" in str(outcomes[0])


def test_a_message_larger_than_the_stores_limit(tmp_path):
    texts = [os.urandom(9 << 20).hex() for _ in range(2)]
    Job(2).run(lambda rank: tv.save_state(tmp_path / "s", tv.PerRank(texts[rank])))
    assert tv.load_state(tmp_path / "s", tv.PerRank.ALL) == texts


def test_the_tools_keep_each_ranks_value(tmp_path):
    Job(2).run(lambda rank: tv.save_state(tmp_path / "s", tree_of(rank)))
    tools.edit(tmp_path / "s", tmp_path / "t.safetensors", rename=[("^loader/", "data/")])
    back = tv.load_state(tmp_path / "t.safetensors", {"data": tv.PerRank.ALL}, partial=True)
    assert_same_tree(back["data"], [tree_of(rank)["loader"].value for rank in (0, 1)])


@pytest.mark.parametrize("kind", [int, np.int32, np.array])
def test_a_background_save_of_different_steps_is_refused(tmp_path, kind):
    def work(rank):
        with tv.CheckpointDirectory(tmp_path) as folder:
            folder.save_state(tree_of(rank) | {"global_step": kind(2 + rank)}, 1, background=True)

    for error in Job(2).outcomes(work):
        assert "at 'global_step' it has the step 3, and rank 0 has the step 2" in str(error)


def test_names_that_depend_on_the_order_of_keys_are_not_mixed_up(tmp_path):
    def tree(rank):
        return dict([(1, np.zeros(2)), ("1", np.ones(2))][:: 1 - 2 * rank])

    for error in Job(2).outcomes(lambda r: tv.save_state(tmp_path / "s", tree(r), collective=True)):
        assert "rank 1 brings another tree than rank 0: at '1~2'" in str(error)


def test_a_tree_that_contains_itself_is_refused_at_once(tmp_path):
    loop = []
    loop += [loop, loop]
    for error in Job(2).outcomes(lambda _: tv.save_state(tmp_path / "s", loop)):
        assert "contains itself" in str(error)


@pytest.mark.parametrize("name", ["model", "model.safetensors", "model.npz"])
@pytest.mark.parametrize("by_folder", [False, True])
def test_ranks_load_any_format_together(tmp_path, name, by_folder):
    limit = None if name.endswith("npz") else "1MB"
    tv.save_checkpoint(tmp_path / name, {"a": WEIGHTS, "b": WEIGHTS[0]}, max_shard_size=limit)
    path = tmp_path if by_folder else tmp_path / name
    for back in Job(2).run(lambda _: tv.load_state(path, collective=True)):
        assert_same_tree(back, {"a": WEIGHTS, "b": WEIGHTS[0]})
