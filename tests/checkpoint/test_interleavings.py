"""After every operation of any two jobs and a reader, the checkpoint is whole."""

import itertools
import os
from contextlib import suppress

import pytest

import tensorvfs as tv
from tensorvfs.checkpoint import tools
from tests.checkpoint import interleaving
from tests.files.support import contents, hooked, make

CASES = [pytest.param(*case, id=f"{case[0]}: {' + '.join(case[1])}") for case in interleaving.CASES]


@pytest.mark.parametrize(("name", "pair"), CASES)
@pytest.mark.sweep(6)
def test_in_memory_and_on_disk(memory_root, local_root, name, pair):
    for root, has_etags, seeds in [
        (memory_root, False, range(3)),
        (memory_root, True, range(5, 8)),
        (local_root, False, range(9, 10)),
    ]:
        with interleaving.stepped(root, has_etags=has_etags) as stepped:
            for seed in seeds:
                interleaving.run(stepped, name, pair, seed)


@pytest.mark.slow
@pytest.mark.parametrize("store", ["s3", "gcs", "azure"])
@pytest.mark.parametrize("part", range(4))
def test_in_a_store(request, store, part):
    """Each store takes a third of the pairs, and under `make stress` all of them."""
    cases = interleaving.CASES[part::4]
    if not os.getenv("STRESS"):
        cases = cases[["s3", "gcs", "azure"].index(store) :: 3]
    with interleaving.stepped(request.getfixturevalue(f"{store}_root")) as stepped:
        for name, pair in cases:
            interleaving.run(stepped, name, pair, seed=10)


@pytest.mark.parametrize(
    ("pair", "seed"),
    [
        (("save", "sync --delete"), 31),
        (("save", "sync --delete"), 35),
        (("sync", "sync --delete"), 48),
        (("sync", "sync --delete"), 67),
        (("ckpt cp", "sync --delete"), 49),
        (("save", "sync --delete"), 135),
        (("sync --delete", "sync --delete"), 217),
    ],
)
def test_an_index_that_gets_its_old_etag_back_does_not_undo_a_fence(memory_root, pair, seed):
    with interleaving.stepped(memory_root, has_etags=True) as root:
        interleaving.run(root, "model.safetensors", pair, seed)


@pytest.mark.parametrize("seed", [0, 192])
def test_a_reader_is_not_told_that_a_shard_is_missing_once_it_is_back(memory_root, seed):
    with interleaving.stepped(memory_root, has_etags=True) as root:
        interleaving.run(root, "model.safetensors", ("sync --delete", "sync --delete"), seed)


def test_nor_is_a_reader_that_opens_its_shards_late(memory_root):
    prefix = tv.save_checkpoint(f"{memory_root}/m", {"w": [1, 2]})
    saved, gone = contents(memory_root), []

    def put_back(operation, path):
        if gone and path.endswith(".index"):
            make(memory_root, saved)

    with hooked(put_back) as view, tv.load_checkpoint(view(prefix)) as checkpoint:
        gone.append(tv.gfile.remove(f"{prefix}.data-00000-of-00001"))
        with pytest.raises(tv.errors.AbortedError):
            checkpoint.read()


def test_a_sync_that_tries_again_does_not_replace_one_that_finished_meanwhile(memory_root):
    with interleaving.stepped(memory_root, has_etags=True) as root:
        interleaving.run(root, "model", ("sync --delete", "sync --delete"), 39)


def test_an_extra_file_that_is_replaced_and_then_deleted_is_no_failure(memory_root):
    with interleaving.stepped(memory_root) as root:
        interleaving.run(root, "model.safetensors", ("sync", "sync --delete"), 41)


@pytest.mark.parametrize("name", ["/model.safetensors", ""])
@pytest.mark.parametrize("limits", [(None, 32), (32, None)])
def test_a_model_that_changes_form_twice_is_never_said_to_be_missing(memory_root, name, limits):
    def save(value):
        path, limit = f"{memory_root}/model.safetensors", limits[value % 2]
        tv.save_checkpoint(path, interleaving.tensors(value), max_shard_size=limit)

    def open_while_saving(moments):
        operations = itertools.count()

        def save_at_the_moments(operation, path):
            if (number := next(operations)) in moments:
                save(moments.index(number) + 1)

        save(0)
        with hooked(save_at_the_moments) as view, suppress(tv.errors.AbortedError):
            assert interleaving.value_at(view(memory_root + name)) in (0, 1, 2)
        return next(operations)

    longest = max(map(open_while_saving, itertools.combinations(range(20), 2)))
    assert longest <= 20, "the later operations were not tried"


def test_a_file_that_is_deleted_while_its_folder_is_verified_is_no_damage(memory_root):
    for name in ("model", "ema"):
        tv.save_checkpoint(f"{memory_root}/{name}.safetensors", {"w": [1, 2]})
    doomed = [f"{memory_root}/ema.safetensors"]

    def delete(operation, path):
        if doomed and operation == "new_random_access_file" and path.endswith("ema.safetensors"):
            tv.gfile.remove(doomed.pop())

    with hooked(delete) as view, pytest.raises(tv.errors.AbortedError):
        tools.verify(view(memory_root))
