"""A real Trainer keeps its checkpoints in a store, and resumes from there on an empty disk."""

import json
import math
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from contextlib import suppress

import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.testing.faults import Crash
from tests.commands.test_backups import faulty, is_change
from tests.files.support import hooked, make
from tests.files.test_local_copy import held
from tests.support.shared import PROJECT
from tests.support.stores import read, upload

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from tensorvfs.runtime.huggingface import Checkpoints  # noqa: E402
from tests.runtime.trainer_job import Hooks, trainer, weights  # noqa: E402

STATE = "trainer_state.json"
DISTILGPT2 = PROJECT / ".models" / "distilgpt2"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORVFS_COPIES_DIR", str(tmp_path / "cache"))


def steps_in(run):
    return sorted(name.strip("/").removeprefix("checkpoint-") for name in tv.gfile.listdir(run))


def last_step_in(run):
    with suppress(errors.NotFoundError):  # Its first upload has not arrived yet.
        return max(map(int, filter(str.isdecimal, steps_in(run))), default=0)
    return 0


def resume(run, output, **options):
    job = trainer(output, checkpoints := Checkpoints(run), **options)
    job.train(resume_from_checkpoint=checkpoints.latest())
    return job


@pytest.mark.sweep(1)
def test_a_resumed_run_ends_as_an_uninterrupted_one(root, tmp_path):
    assert Checkpoints(f"{root}/run").latest() is None
    resume(f"{root}/run", tmp_path / "first", steps=2)
    assert held(Checkpoints(f"{root}/run").latest()) == held(tmp_path / "first/checkpoint-2")
    assert sorted(os.listdir(tmp_path / "first")) == ["checkpoint-1", "checkpoint-2"]
    resumed = resume(f"{root}/run", tmp_path / "second")
    assert sorted(os.listdir(tmp_path / "second")) == ["checkpoint-3", "checkpoint-4"]
    (whole := trainer(tmp_path / "whole")).train()
    assert weights(resumed) == weights(whole) and steps_in(f"{root}/run") == list("1234")
    assert tv.latest_checkpoint(f"{root}/run").endswith("checkpoint-4")


@pytest.mark.parametrize(
    ("limit", "best", "kept"), [(1, None, "5"), (2, None, "45"), (1, 2, "25"), (3, 1, "145")]
)
@pytest.mark.sweep(1)
def test_pruning_keeps_the_latest_and_the_best(memory_root, tmp_path, limit, best, kept):
    make(memory_root, {"notes/a": b"", "checkpoint-final/a": b""})
    resume(memory_root, tmp_path, steps=5, save_total_limit=limit, best=best)
    assert steps_in(memory_root) == [*kept, "final", "notes"]


@pytest.mark.parametrize("limit", [1, 2])
@pytest.mark.slow
def test_the_best_model_outlives_two_resumes_on_empty_disks(memory_root, tmp_path, limit):
    options = {"best": 2, "save_total_limit": limit, "load_best_model_at_end": True}
    for steps in (3, 4, 5):
        job = resume(memory_root, tmp_path / f"disk{steps}", steps=steps, **options)
        shutil.rmtree(tmp_path / f"disk{steps}")
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    (whole := trainer(tmp_path / "whole", steps=5, **options)).train()
    assert weights(job) == weights(whole) and steps_in(memory_root) == ["2", "5"]


def test_another_runs_folder_is_not_taken_for_the_best_model(memory_root, tmp_path):
    options = {"best": 2, "load_best_model_at_end": True}
    best = weights(resume(memory_root, tmp_path / "first", steps=3, **options))
    shutil.copytree(tmp_path / "first/checkpoint-1", tmp_path / "shared/checkpoint-2")
    assert weights(resume(memory_root, tmp_path / "shared", steps=5, **options)) == best


def test_training_goes_on_and_may_delete_a_folder_during_its_upload(memory_root, tmp_path):
    rotated, saved = threading.Event(), {}

    def on_save(args, state, control):
        saved[state.global_step] = held(tmp_path / f"checkpoint-{state.global_step}")
        if state.global_step == 2:
            assert not (tmp_path / "checkpoint-1").exists()
            assert {*tv.gfile.listdir(memory_root)} <= {".uploading-1"}
            rotated.set()
        if state.global_step == 3:
            saved["stored"] = held(tv.local_copy(f"{memory_root}/checkpoint-1"))
            pruning.set()

    def hook(operation, path):
        if "checkpoint-1" in path or "checkpoint-2" in path:
            assert (pruning if "checkpoint-2" in path else rotated).wait(60)

    pruning = threading.Event()
    with hooked(hook) as through:
        callbacks = Hooks(on_save=on_save), Checkpoints(through(memory_root))
        trainer(tmp_path, *callbacks, steps=3, save_total_limit=1).train()
    assert saved["stored"] == saved[1] and steps_in(memory_root) == ["3"]


@pytest.mark.parametrize("steps", [1, 10**9], ids=["at the end", "on the way"])
def test_a_failed_upload_is_raised(memory_root, tmp_path, steps):
    def hook(operation, path):
        if operation == "append" and "optimizer" in path:
            raise errors.ResourceExhaustedError("the quota is used up")

    def save_once(args, state, control):
        control.should_save = state.global_step == 1

    with hooked(hook) as through:
        callbacks = Hooks(on_step_end=save_once), Checkpoints(through(memory_root))
        with pytest.raises(errors.ResourceExhaustedError, match="upload of checkpoint-1"):
            trainer(tmp_path, *callbacks, steps=steps).train()
    assert Checkpoints(memory_root).latest() is None


def test_a_step_that_is_saved_again_during_its_upload(memory_root, tmp_path):
    saves, again = [], threading.Event()

    def on_step_end(args, state, control):
        control.should_save = state.global_step == 3  # The end of the epoch then saves it too.

    def on_save(args, state, control):
        saves.append(state.global_step)
        (tmp_path / "checkpoint-3/count").write_text("x" * len(saves))
        if saves[1:]:
            again.set()

    with hooked(lambda _, path: "checkpoint-3" in path and again.wait(60)) as through:
        callbacks = (
            Hooks(on_step_end=on_step_end, on_save=on_save),
            Checkpoints(through(memory_root)),
        )
        trainer(tmp_path, *callbacks, steps=3, save_strategy="epoch").train()
    assert saves == [3, 3] and steps_in(memory_root) == ["3"]
    assert held(Checkpoints(memory_root).latest()) == held(tmp_path / "checkpoint-3")


@pytest.mark.parametrize("name", ["optimizer.pt", "extra"])
def test_a_later_callback_that_writes_to_the_checkpoint_is_noticed(memory_root, tmp_path, name):
    written = threading.Event()

    def on_save(args, state, control):
        (tmp_path / "checkpoint-1" / name).write_text("late")
        written.set()

    noticed = (
        pytest.warns(match="extra came too late")
        if name == "extra"
        else pytest.raises(errors.AbortedError, match="written to during its upload")
    )
    with hooked(lambda _, path: "checkpoint-1" in path and written.wait(60)) as through, noticed:
        trainer(
            tmp_path, Checkpoints(through(memory_root)), Hooks(on_save=on_save), steps=1
        ).train()
    assert bool(Checkpoints(memory_root).latest()) == (name == "extra")


@pytest.mark.parametrize("step", [2, 3], ids=["the same step", "the next step"])
@pytest.mark.slow
def test_a_kill_at_any_operation_leaves_a_whole_latest_step(memory_root, tmp_path, step):
    trainer(tmp_path / "old", steps=2).train()
    (job := trainer(tmp_path / "new", steps=4, save_total_limit=9, learning_rate=0.1)).train()
    job.args.save_total_limit = 1
    old, new = held(tmp_path / "old/checkpoint-2"), held(tmp_path / f"new/checkpoint-{step}")

    def save(run, step):
        job.state.global_step, callback = step, Checkpoints(run)
        for event in (callback.on_train_begin, callback.on_save, callback.on_train_end):
            event(job.args, job.state, job.control)

    with faulty(memory_root) as (injector, through):
        make(f"{memory_root}/all/checkpoint-2", old)
        save(through(f"{memory_root}/all"), step)
        outcomes = []
        for number in [n for n, each in enumerate(injector.operations) if is_change(each)]:
            make(f"{(run := f'{memory_root}/{number}')}/checkpoint-2", old)
            injector.recover()
            injector.crash(number, after=True)
            with suppress(Crash):
                save(through(run), step)
            outcomes.append([old, new].index(held(Checkpoints(run).latest())))
            with warnings.catch_warnings(action="ignore"):
                assert held(tv.local_copy(tv.latest_checkpoint(run))) in (old, new), number
            save(run, 4)
            assert steps_in(run) == ["4"]
    assert {*outcomes} == {0, 1}


@pytest.mark.filterwarnings("ignore:.*passed over what is unfinished")
def test_a_first_upload_is_no_checkpoint_until_it_is_whole(memory_root, tmp_path):
    seen = set()

    def hook(operation, path):
        if operation == "close":
            seen.add(tv.latest_checkpoint(memory_root))

    with hooked(hook) as through:
        resume(through(memory_root), tmp_path, steps=1)
    assert seen == {None} and tv.latest_checkpoint(memory_root)


def test_a_save_at_sigterm_is_uploaded(memory_root, tmp_path):
    def preempt(args, state, control):
        if state.global_step == 1:
            signal.raise_signal(signal.SIGTERM)
        time.sleep(0.1)

    options = {"steps": 10**9, "save_strategy": "no", "enable_jit_checkpoint": True}
    trainer(tmp_path, Hooks(on_step_end=preempt), Checkpoints(memory_root), **options).train()
    (saved,) = tmp_path.glob("checkpoint-*")
    assert held(Checkpoints(memory_root).latest()) == held(saved)


def test_a_run_does_not_start_over_another(memory_root, tmp_path):
    resume(memory_root, tmp_path, steps=2)
    with pytest.raises(errors.FailedPreconditionError, match=r"checkpoint-2.*latest\(\)"):
        trainer(tmp_path, Checkpoints(memory_root), save_total_limit=1).train()
    with pytest.raises(errors.InvalidArgumentError, match="own output_dir"):
        resume(tmp_path, tmp_path)
    assert steps_in(memory_root) == steps_in(tmp_path) == ["1", "2"]


@pytest.mark.parametrize("name", ["optimizer.pt", "scheduler.pt", "rng_state.pth"])
@pytest.mark.sweep(1)
def test_a_step_that_has_lost_some_of_its_state_is_not_resumed(memory_root, tmp_path, name):
    resume(memory_root, tmp_path, steps=1)
    tv.gfile.remove(f"{memory_root}/checkpoint-1/{name}")
    with pytest.raises(errors.DataLossError, match=rf"checkpoint-1.* no {name.partition('.')[0]}"):
        resume(memory_root, tmp_path, steps=2)
    resume(memory_root, tmp_path, steps=2, save_only_model=True)
    assert steps_in(memory_root) == ["1", "2"]


def test_a_step_that_has_lost_its_state_file_is_no_new_run(memory_root, tmp_path):
    resume(memory_root, tmp_path, steps=1)
    tv.gfile.remove(f"{memory_root}/checkpoint-1/{STATE}")
    with pytest.raises(errors.DataLossError, match=rf"checkpoint-1.* no {STATE}"):
        Checkpoints(memory_root).latest()
    with pytest.raises(errors.DataLossError, match="checkpoint-1"):
        trainer(tmp_path / "afresh", Checkpoints(memory_root)).train()


@pytest.mark.parametrize(
    "lost", ["", "/model.safetensors", "shards"], ids=["folder", "weights", "index"]
)
def test_a_lost_best_model_is_not_passed_over(memory_root, tmp_path, lost):
    options = {"best": 1, "load_best_model_at_end": True}
    resume(memory_root, tmp_path / "disk", steps=2, **options)
    shutil.rmtree(tmp_path / "disk")
    best = f"{memory_root}/checkpoint-1"
    if lost == "shards":
        tv.gfile.rename(f"{best}/model.safetensors", f"{best}/model-00001-of-00001.safetensors")
    else:
        tv.transfer.remove(best + lost, recursive=True)
    with pytest.raises(errors.DataLossError, match=r"checkpoint-1.*load_best_model_at_end"):
        resume(memory_root, tmp_path / "disk", steps=3, **options)
    resume(memory_root, tmp_path / "disk", steps=3)


def test_the_best_step_is_not_pruned_for_lack_of_its_state_file(memory_root, tmp_path):
    resume(memory_root, tmp_path, steps=2, best=1, save_total_limit=2)
    tv.gfile.remove(f"{memory_root}/checkpoint-1/{STATE}")
    resume(memory_root, tmp_path, steps=3, best=1, save_total_limit=2)
    assert steps_in(memory_root) == ["1", "3"]


def test_a_missing_bucket_is_no_new_run(s3_server):
    with pytest.raises(errors.NotFoundError, match="bucket"):
        Checkpoints("s3://mistyped/run").latest()


@pytest.mark.slow
def test_a_job_that_dies_of_an_exception_finishes_its_upload(s3_root, tmp_path):
    code = """
import sys, tensorvfs as tv
from tests.runtime.trainer_job import Hooks, trainer
checkpoints = tv.runtime.huggingface.Checkpoints(sys.argv[1])
trainer(sys.argv[2], checkpoints, Hooks(on_save=lambda *_: 1 / 0)).train()
"""
    command = [sys.executable, "-c", code, s3_root, tmp_path / "job"]
    assert b"ZeroDivisionError" in subprocess.run(command, cwd=PROJECT, capture_output=True).stderr
    assert held(Checkpoints(s3_root).latest()) == held(tmp_path / "job/checkpoint-1")


@pytest.mark.slow
@pytest.mark.parametrize("disks", [1, 2], ids=["one disk", "two nodes"])
def test_two_ranks(s3_root, tmp_path, disks):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    failing = disks - 1  # From one disk, the first rank uploads everything.

    def start(rank):
        output = tmp_path / str(rank % disks)
        env = {"RANK": rank, "LOCAL_RANK": rank if disks == 1 else 0, "WORLD_SIZE": 2}
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        env |= {"OMP_NUM_THREADS": 1, "TENSORVFS_COPIES_DIR": output / "cache"}
        command = [sys.executable, "-m", "tests.runtime.trainer_job", s3_root, output, str(failing)]
        env = os.environ | {name: str(value) for name, value in env.items()}
        return subprocess.Popen(command, cwd=PROJECT, env=env, stdout=subprocess.PIPE, text=True)

    with start(0) as first, start(1) as second:
        try:
            said = [rank.communicate(timeout=280)[0].splitlines()[-1] for rank in (first, second)]
        finally:
            first.kill(), second.kill()
    assert (first.returncode, second.returncode) == (0, 0)
    assert f"rank {failing} reports" in said[1 - failing]
    assert said[failing].startswith("PermissionDeniedError")
    assert steps_in(f"{s3_root}/resumed") == ["3", "4"]
    assert {"rng_state_0.pth", "rng_state_1.pth"} < {
        *tv.gfile.listdir(f"{s3_root}/resumed/checkpoint-4")
    }
    assert Checkpoints(f"{s3_root}/failed").latest() is None


def tiny_gpt2(folder):
    config = transformers.GPT2Config(vocab_size=64, n_positions=16, n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder, max_shard_size="8KB")
    return folder


def test_a_model_and_its_tokenizer_load_from_a_local_copy(s3_root, tmp_path):
    vocabulary = {"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}
    transformers.GPT2Tokenizer(vocabulary, [("a", "b")]).save_pretrained(tiny_gpt2(tmp_path / "m"))
    upload(tmp_path / "m", s3_root)
    tokens = transformers.AutoTokenizer.from_pretrained(tv.local_copy(s3_root))("aba").input_ids
    ours, theirs = (
        transformers.AutoModel.from_pretrained(folder)(torch.tensor([tokens])).last_hidden_state
        for folder in (tv.local_copy(s3_root), tmp_path / "m")
    )
    assert tokens == [2, 0] and torch.equal(ours, theirs)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("model", ["tiny", "distilgpt2"])
def test_the_example_is_killed_at_random_and_ends_bit_for_bit(model, minio_root, tmp_path):
    if model == "distilgpt2" and not os.environ.get("STRESS"):
        pytest.skip("`make stress` runs this")
    steps, seed = 6 if model == "distilgpt2" else 60, int(os.environ.get("SEED", 0))
    chance, disk = random.Random(seed), tmp_path / "disk"
    upload(DISTILGPT2 if model == "distilgpt2" else tiny_gpt2(tmp_path / "m"), f"{minio_root}/m")

    def start(run):
        shutil.rmtree(disk, ignore_errors=True)
        disk.mkdir()
        env = dict.fromkeys(("HOME", "TMPDIR", "TENSORVFS_COPIES_DIR"), str(disk))
        script = PROJECT / "examples/train_huggingface.py"
        return subprocess.Popen(
            [sys.executable, script, f"{minio_root}/m", run, "--steps", str(steps)],
            env=os.environ | env | {"OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            text=True,
        )

    def wait_for(job, run, step, seconds=math.inf):
        """Return the time at which the upload of a step, or of a later one, has begun."""
        deadline = time.monotonic() + seconds
        while last_step_in(run) < step:
            assert job.poll() is None
            if time.monotonic() > deadline:
                break
            time.sleep(0.02)
        return time.monotonic()

    whole, run = f"{minio_root}/whole", f"{minio_root}/killed"
    with start(whole) as job:
        interval = -wait_for(job, whole, 2) + wait_for(job, whole, 4)
        expected = job.communicate()[0].splitlines()[-1]
    for step in sorted(chance.sample(range(2, steps * 2 // 3 + 1, 2), 2)):
        with start(run) as doomed:
            wait_for(doomed, run, step)
            # Resumed from its very last step, Trainer would take one more.
            wait_for(doomed, run, steps, chance.uniform(0, interval))
            doomed.kill()
        assert doomed.returncode == -signal.SIGKILL
    with start(run) as job:
        said = job.communicate()[0].splitlines()
    assert "checkpoint-" in said[0] and said[-1] == expected and expected.startswith("weights")
    assert job.returncode == 0 and steps_in(run) == steps_in(whole)
    ours, theirs = (f"{each}/checkpoint-{steps}" for each in (run, whole))
    assert json.loads(read(f"{ours}/{STATE}"))["global_step"] == steps
    assert tv.transfer.diff(ours, theirs, include=["*.safetensors", "*.pt"], checksum=True).ok
    tv.gfile.rmtree(minio_root)
    shutil.rmtree(disk)
