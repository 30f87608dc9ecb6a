"""Saving gpt2 durably, to local disk and over the far link."""

import itertools
import os
import shutil
import tempfile
from unittest import mock

from click.testing import CliRunner

import tensorvfs as tv
from benchmarks import workloads
from benchmarks.far_link import far_link
from benchmarks.harness import DATA, best_times, faster, within
from tensorvfs.checkpoint.formats.tensorflow import v2_writer
from tensorvfs.checkpoint.model.finiteness import Finiteness, finiteness
from tensorvfs.cli.main import tvfs


def sync(*paths):
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def run():
    import tensorflow as tf

    source = workloads.gpt2()
    tensors = tv.load_checkpoint(source).read()
    names, values = list(tensors), [tf.constant(array) for array in tensors.values()]
    folder = tempfile.mkdtemp(dir=DATA)

    def empty():
        shutil.rmtree(folder)
        os.mkdir(folder)
        os.sync()

    def save_v2():
        prefix = f"{folder}/model"
        tf.raw_ops.SaveV2(
            prefix=prefix, tensor_names=names, shape_and_slices=[""] * len(names), tensors=values
        )
        sync(f"{prefix}.data-00000-of-00001", f"{prefix}.index", folder)

    def plain():
        with open(f"{folder}/plain", "wb") as file:
            file.writelines(tensors.values())
        sync(f"{folder}/plain", folder)

    def save_step(records):
        with mock.patch.object(
            v2_writer, "finiteness", finiteness if records else lambda *_: Finiteness.FINITE
        ):
            tv.CheckpointDirectory(folder).save(tensors, metrics={"loss": 1})

    ours, theirs, raw = best_times(
        lambda: tv.save_checkpoint(f"{folder}/model", tensors), save_v2, plain, before=empty
    )
    recorded, unrecorded = best_times(
        lambda: save_step(True), lambda: save_step(False), rounds=9, before=empty
    )
    shutil.rmtree(folder)
    rows = [
        faster("save gpt2", ours, "SaveV2 and fsync", theirs, 1.5),
        within("save gpt2", ours, "plain write and fsync", raw, 1.15),
    ]
    for row in rows:  # Either will do.
        row.target += " or" if row is rows[0] else ""
        row.met = row.met if row.met or not any(each.met for each in rows) else None
    yield from rows
    yield within("save gpt2, recording NaN and Inf", recorded, "without", unrecorded, 1.05)

    with far_link() as link:
        fresh = (f"s3://{link.bucket}/{number}/model" for number in itertools.count())

        def copy():
            # In this process, like the save, so that neither pays for starting Python.
            arguments = ["cp", f"{source}.data-00000-of-00001", next(fresh)]
            assert CliRunner().invoke(tvfs, arguments).exit_code == 0

        ours, copying = best_times(lambda: tv.save_checkpoint(next(fresh), tensors), copy, rounds=4)
    yield within("save gpt2, far link", ours, "tvfs cp", copying, 1.3)
