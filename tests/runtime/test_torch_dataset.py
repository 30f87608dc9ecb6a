import json
import pickle
import traceback
from itertools import islice

import pytest

import tensorvfs as tv
from tensorvfs import errors
from tests.records.support import framed
from tests.support.minimal_plugins import RenameFilesystem
from tests.support.shared import PROJECT
from tests.support.stores import write

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
DataLoader = torch.utils.data.DataLoader
RecordDataset = tv.runtime.torch.RecordDataset

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

LENGTHS = [30, 4, 11, 9, 6]  # Uneven, so that some workers end before the others.
ALL = list(range(sum(LENGTHS)))


def fill(root):
    numbers = (str(number).encode() for number in ALL)
    for file, length in enumerate(LENGTHS):
        write(f"{root}/part-{file}", framed(islice(numbers, length)))
    return f"{root}/part-*"


@pytest.fixture
def shuffled(local_root):
    pattern = fill(local_root)
    return lambda **options: RecordDataset(pattern, int, **{"shuffle_buffer": 8} | options)


def lists(batches):
    return [batch.tolist() for batch in batches]


def flat(batches):
    return [number for batch in lists(batches) for number in batch]


def test_ranks_and_forked_workers_share_a_bucket(s3_root):
    pattern = fill(s3_root)
    ranks = [RecordDataset(pattern, int, rank=rank, world_size=2) for rank in range(2)]
    assert sorted(n for each in ranks for n in flat(DataLoader(each, 4, num_workers=2))) == ALL


@pytest.mark.slow
def test_a_spawned_worker_has_our_plugins(local_root):
    fill(local_root)
    tv.register_filesystem("spawned", RenameFilesystem)
    try:
        dataset = RecordDataset(f"spawned://{local_root}/part-*", int)
        assert flat(dataset.batches(8, num_workers=1, multiprocessing_context="spawn")) == ALL
    finally:
        tv.unregister_filesystem("spawned")


@pytest.mark.parametrize(("workers", "drop_last"), [(0, False), (3, False), (2, True)])
@pytest.mark.slow
def test_batches_are_a_loaders_and_resume_exactly(shuffled, workers, drop_last):
    options = {"num_workers": workers, "drop_last": drop_last}
    dataset = shuffled()
    dataset.set_epoch(2)
    seen = [(batch.tolist(), dataset.state_dict()) for batch in dataset.batches(7, **options)]
    expected = lists(DataLoader(dataset, 7, **options))
    assert [batch for batch, _ in seen] == expected
    for done, (_, state) in enumerate(seen, 1):
        resumed = shuffled()
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert resumed.state_dict() == state
        resumed.set_epoch(resumed.epoch)
        assert lists(resumed.batches(7, **options)) == expected[done:]
    assert lists(resumed.batches(7, **options)) == expected  # A state serves for one pass.


def test_batches_leave_the_global_generator_alone(shuffled):
    before = torch.get_rng_state()
    next(shuffled().batches(4))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_loader_without_workers_resumes_across_epochs(shuffled):
    dataset = shuffled(repeat=True)
    loader = iter(DataLoader(dataset, 10))
    first = flat(islice(loader, 8))
    assert sorted(first[: len(ALL)]) == ALL
    resumed = pickle.loads(pickle.dumps(shuffled(repeat=True)))
    resumed.load_state_dict(dataset.state_dict())
    assert flat(islice(DataLoader(resumed, 10), 8)) == flat(islice(loader, 8))


def test_torchdata_resumes_it(shuffled):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    loader = stateful(shuffled(), 7, num_workers=2)
    batches = iter(loader)
    list(islice(batches, 3))
    resumed = stateful(shuffled(), 7, num_workers=2)
    resumed.load_state_dict(loader.state_dict())
    assert lists(resumed) == lists(batches) != []


def test_persistent_workers_follow_the_epoch(shuffled):
    dataset = shuffled()
    loader = DataLoader(dataset, 7, num_workers=1, persistent_workers=True)
    first = flat(loader)
    dataset.set_epoch(1)
    assert flat(loader) == list(dataset) != first


def test_a_state_that_cannot_be_known_is_refused(shuffled):
    dataset = shuffled()
    next(iter(DataLoader(dataset, 7, num_workers=1)))
    with pytest.raises(errors.FailedPreconditionError, match=r"dataset\.batches"):
        dataset.state_dict()


def test_a_state_of_another_dataset_is_refused(shuffled, local_root):
    dataset = shuffled()
    next(iter(dataset))
    state = dataset.state_dict()
    others = {
        "seed": shuffled(seed=1),
        "shuffle_buffer": shuffled(shuffle_buffer=9),
        "world_size": shuffled(rank=0, world_size=2),
        "files": RecordDataset(f"{local_root}/part-[0-3]", shuffle_buffer=8),
    }
    for name, other in others.items():
        with pytest.raises(errors.InvalidArgumentError, match=name):
            other.load_state_dict(state)
    dataset.load_state_dict(state)
    with pytest.raises(errors.InvalidArgumentError, match="1 worker"):
        next(dataset.batches(4, num_workers=2))


@pytest.mark.parametrize(
    "options",
    [{"rank": 2, "world_size": 2}, {"rank": 0}, {"shuffle_buffer": True}, {"shuffle_buffer": -1}],
)
def test_bad_arguments_are_refused(shuffled, options):
    with pytest.raises(errors.InvalidArgumentError):
        shuffled(**options)


def test_ranks_never_all_get_the_same_records_by_mistake(shuffled, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(errors.FailedPreconditionError, match="init_process_group"):
        shuffled()


@pytest.mark.parametrize("name", ["record_dataset_state", "record_dataset_state_with_lengths"])
def test_a_stored_state_goes_on_with_the_same_records(shuffled, name):
    stored = json.loads((PROJECT / f"tests/stored/{name}.json").read_text())
    dataset = shuffled(rank=1, world_size=2)
    dataset.load_state_dict(stored["state"])
    assert flat(dataset.batches(4, num_workers=2)) == stored["rest"]


def test_a_loaders_workers_refuse_a_state_that_they_would_use_in_every_pass(shuffled):
    dataset = shuffled()
    next(iter(dataset))
    dataset.load_state_dict(dataset.state_dict())
    with pytest.raises(errors.FailedPreconditionError, match=r"dataset\.batches") as caught:
        list(DataLoader(dataset, 7, num_workers=1))
    traceback.clear_frames(caught.tb)  # Left to the collector, the worker takes 5 s to end.


@pytest.mark.parametrize("shuffle_buffer", [0, 5, 8, 100])
def test_a_state_past_the_end_of_rewritten_files_is_refused(local_root, shuffle_buffer):
    write(f"{local_root}/part", framed([b"1"] * 20))
    dataset = RecordDataset(f"{local_root}/part", int, shuffle_buffer=shuffle_buffer)
    next(dataset.batches(10))
    dataset.load_state_dict(dataset.state_dict())
    write(f"{local_root}/part", framed([b"2"] * 9))
    with pytest.raises(errors.InvalidArgumentError, match="have changed"):
        list(dataset)


def test_a_state_is_refused_once_a_file_is_rewritten(shuffled, local_root):
    dataset = shuffled()
    next(iter(dataset))
    state = dataset.state_dict()
    write(f"{local_root}/part-0", framed([b"1"] * 100))
    with pytest.raises(errors.InvalidArgumentError, match="files have changed"):
        shuffled().load_state_dict(state)
    del state["lengths"]  # As release 0.2 stored it.
    shuffled().load_state_dict(state)
