"""What people do with TensorFlow. Each ``check_`` gets the URI of an empty folder."""

import uuid
from contextlib import suppress

import keras
import numpy as np
import pytest
import tensorflow as tf

import tensorvfs as tv
from tensorvfs.records import RecordWriter, read_records, serialize_example
from tests.runtime.in_tensorflow.plugins import read, write

gfile = tf.io.gfile


def check_gfile_reads_and_writes(root):
    name = f"{root}/café [1] #?%.txt"
    with gfile.GFile(name, "w") as file:
        file.write("one\n")
        assert file.tell() == 4
        file.flush()
    with gfile.GFile(name, "a") as file:
        file.write("two\n")
    assert read(name) == b"one\ntwo\n"
    with gfile.GFile(name) as file:
        assert list(file) == ["one\n", "two\n"]
        file.seek(5)
        assert file.read(100) == "wo\n"
    found = gfile.stat(name)
    assert (found.length, found.is_directory) == (8, False)
    filesystem, path = tv.resolve(name)
    assert found.mtime_nsec == filesystem.stat(path).mtime_nsec

    content = np.random.default_rng(0).bytes(9 << 20)
    with gfile.GFile(name, "wb") as file:
        for start, stop in [(0, 10), (10, 1 << 20), (1 << 20, None)]:
            file.write(content[start:stop])
    assert gfile.GFile(name, "rb").read() == content
    assert tf.io.read_file(name).numpy() == content

    gfile.GFile(name, "w").write("never closed")
    assert read(name) == b"never closed"


def check_gfile_manages_trees(root):
    elsewhere = f"ram://{uuid.uuid4()}"
    gfile.makedirs(f"{root}/a/b")
    gfile.mkdir(f"{root}/a/c")
    tf.io.write_file(f"{root}/a/b/x.txt", "x")
    gfile.copy(f"{root}/a/b/x.txt", f"{root}/a/y.txt")
    gfile.copy(f"{root}/a/y.txt", elsewhere)
    gfile.copy(elsewhere, f"{root}/a/c/z")
    gfile.rename(f"{root}/a/c/z", f"{root}/a/c/z.txt")
    gfile.rename(f"{root}/a", f"{root}/d")
    assert gfile.listdir(root) == ["d"]
    walked = {top: (sorted(folders), files) for top, folders, files in gfile.walk(f"{root}/d")}
    assert walked == {
        f"{root}/d": (["b", "c"], ["y.txt"]),
        f"{root}/d/b": ([], ["x.txt"]),
        f"{root}/d/c": ([], ["z.txt"]),
    }
    matches = [f"{root}/d/b/x.txt", f"{root}/d/c/z.txt"]
    assert gfile.glob(f"{root}/*/[a-c]/?.txt") == matches
    assert tf.io.matching_files(f"{root}/d/*/*").numpy().tolist() == [m.encode() for m in matches]
    assert gfile.glob(f"{root}/nothing*") == []
    assert [gfile.isdir(f"{root}/{name}") for name in ("d", "d/y.txt", "e")] == [True, False, False]
    assert read(matches[1]) == b"x"
    gfile.remove(matches[1])
    assert [gfile.exists(match) for match in matches] == [True, False]
    gfile.rmtree(f"{root}/d")
    assert gfile.listdir(root) == []


def check_gfile_errors_are_tensorflows(root):
    tf.io.write_file(f"{root}/folder/file", b"x")
    missing, file, folder = f"{root}/missing", f"{root}/folder/file", f"{root}/folder"
    for call in (gfile.stat, gfile.listdir, gfile.remove, gfile.rmtree, tf.io.read_file):
        with pytest.raises(tf.errors.NotFoundError, match="missing"):
            call(missing)
    for call in (gfile.copy, gfile.rename):
        with pytest.raises(tf.errors.NotFoundError):
            call(missing, f"{root}/other")
        with pytest.raises(tf.errors.AlreadyExistsError):
            call(file, file)
        call(file, file, overwrite=True)
    for call in (gfile.remove, tf.io.read_file):
        with pytest.raises(tf.errors.FailedPreconditionError):
            call(folder)
    assert read(file) == b"x"


def check_an_event_file_is_followed_as_it_grows(root):
    writer = tf.summary.create_file_writer(root)
    (name,) = gfile.glob(f"{root}/events*")
    events = tf.compat.v1.train.summary_iterator(name)
    assert [event.file_version for event in events] == ["brain.Event:2"]
    for step in range(3):
        with writer.as_default():
            tf.summary.write("loss", 1.0, step=step)
        writer.flush()
        assert [event.step for event in events] == [step]
    writer.close()


def check_a_replaced_file_is_not_mixed_with_the_old(root):
    with RecordWriter(f"{root}/file") as writer:
        writer.write(b"old")
    records = tf.compat.v1.io.tf_record_iterator(f"{root}/file")
    assert list(records) == [b"old"]
    with RecordWriter(f"{root}/file") as writer:
        writer.write(b"new")
        writer.write(b"newer")
    with suppress(tf.errors.AbortedError):
        assert list(records) == []


def check_a_restore_reads_ahead_and_fetches_each_byte_once(root):
    sizes = [10, 300_000, 10, 2_500_000] * 2
    tensors = {f"t{n}": np.arange(size, dtype=np.float32) + n for n, size in enumerate(sizes)}
    tv.save_checkpoint(f"{root}/model", tensors)
    before = tv.metrics.get("bytes_read")
    restored = tf.raw_ops.RestoreV2(
        prefix=f"{root}/model",
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        dtypes=[tf.float32] * len(tensors),
    )
    assert tv.metrics.get("bytes_read") - before < 4 * sum(sizes) + 10_000
    assert all(map(np.array_equal, restored, tensors.values()))


def write_dataset(root):
    """Three files, in which y is 3x + 1."""
    for number, xs in enumerate(np.linspace(-1, 1, 96).reshape(32, 3).T):
        with RecordWriter(f"{root}/train-{number}", "GZIP") as writer:
            for x in xs:
                writer.write(serialize_example({"x": x, "y": 3 * x + 1}))


def train(root, folder, strategy, *, until, jit_compile):
    """Resume from the folder's latest checkpoint, and give the step it began at and the weights."""
    spec = {name: tf.io.FixedLenFeature([], tf.float32) for name in "xy"}
    files = tf.data.Dataset.list_files(f"{root}/train-*", shuffle=False)
    dataset = tf.data.TFRecordDataset(files, "GZIP", num_parallel_reads=3).batch(24)
    dataset = dataset.map(lambda batch: tf.io.parse_example(batch, spec)).repeat().prefetch(2)
    with strategy.scope():
        weights = tf.Variable([0.0, 0.0], aggregation=tf.VariableAggregation.SUM)
    step = tf.Variable(0, dtype=tf.int64)
    checkpoint = tf.train.Checkpoint(weights=weights, step=step)
    manager = tf.train.CheckpointManager(checkpoint, f"{root}/{folder}", max_to_keep=1)
    manager.restore_or_initialize()
    first = int(step)
    summaries = tf.summary.create_file_writer(f"{root}/{folder}-logs", filename_suffix=f".{first}")

    @tf.function(jit_compile=jit_compile)
    def gradient(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((weights[0] * batch["x"] + weights[1] - batch["y"]) ** 2) / 24
        return loss, tape.gradient(loss, weights)

    def update(batch):
        loss, slope = gradient(batch)
        weights.assign_sub(0.4 * slope)
        return loss

    @tf.function
    def train_step(batches):
        loss = strategy.reduce("sum", strategy.run(update, (next(batches),)), axis=None)
        with summaries.as_default():
            tf.summary.write("loss", loss, step=step)
        step.assign_add(1)

    batches = iter(strategy.experimental_distribute_dataset(dataset.skip(first)))
    while int(step) < until:
        train_step(batches)
        if int(step) % 20 == 0:
            manager.save()
    summaries.close()
    return first, weights.numpy()


def train_and_resume(root, strategy, jit_compile=False):
    write_dataset(root)
    assert train(root, "run", strategy, until=20, jit_compile=jit_compile)[0] == 0
    first, weights = train(root, "run", strategy, until=60, jit_compile=jit_compile)
    assert first == 20
    np.testing.assert_allclose(weights, [3, 1], atol=0.01)
    kept = ["checkpoint", "ckpt-3.data-00000-of-00001", "ckpt-3.index"]
    assert sorted(gfile.listdir(f"{root}/run")) == kept
    saved = tv.load_variable(f"{root}/run", "weights/.ATTRIBUTES/VARIABLE_VALUE")
    np.testing.assert_array_equal(saved, weights)
    events = map(tf.compat.v1.Event.FromString, read_records(f"{root}/run-logs/events*"))
    assert sorted(event.step for event in events if event.summary.value) == list(range(60))


def check_training_resumes(root):
    train_and_resume(root, tf.distribute.get_strategy())


def check_training_resumes_under_xla(root):
    train_and_resume(root, tf.distribute.get_strategy(), jit_compile=True)


def check_training_resumes_mirrored_on_two_devices(root):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    assert strategy.num_replicas_in_sync == 2
    train_and_resume(root, strategy)


def check_saved_model(root):
    write(f"{root}/vocabulary.txt", b"an asset")
    model = tf.Module()
    model.scale = tf.Variable([2.0, 3.0])
    model.asset = tf.saved_model.Asset(f"{root}/vocabulary.txt")
    model.apply = tf.function(lambda x: x * model.scale, [tf.TensorSpec([2])])
    tf.saved_model.save(model, f"{root}/model")
    loaded = tf.saved_model.load(f"{root}/model")
    assert loaded.apply([1.0, 2.0]).numpy().tolist() == [2, 6]
    assert loaded.asset.asset_path.numpy().decode() == f"{root}/model/assets/vocabulary.txt"
    assert tf.io.read_file(loaded.asset).numpy() == b"an asset"


def check_v1_session_with_saver_and_meta_graph(root):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        weights = v1.get_variable("w", initializer=[1.0, 2.0])
        tf.multiply(weights, 10, name="output")
        session.run(weights.initializer)
        session.run(weights.assign_add([1, 1]))
        prefix = v1.train.Saver(sharded=True).save(session, f"{root}/model", global_step=7)
    assert tf.train.latest_checkpoint(root) == prefix == f"{root}/model-7"
    with tf.Graph().as_default(), v1.Session() as session:
        v1.train.import_meta_graph(f"{prefix}.meta").restore(session, prefix)
        assert session.run("output:0").tolist() == [20, 30]
    assert tf.train.load_variable(root, "w").tolist() == [2, 3]


def check_keras_saves_and_loads(root):
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
    inputs = np.ones((1, 3), np.float32)
    model.save(f"{root}/model.keras")
    assert read(f"{root}/model.keras").startswith(b"PK")
    np.testing.assert_array_equal(
        keras.models.load_model(f"{root}/model.keras")(inputs), model(inputs)
    )


def check_a_file_serves_as_a_constant(root):
    values = np.arange(1000, dtype=np.float32)
    write(f"{root}/values", values.tobytes())
    constant = tf.raw_ops.ImmutableConst(
        dtype=tf.float32, shape=[1000], memory_region_name=f"{root}/values"
    )
    np.testing.assert_array_equal(constant, values)


def check_every_flush_is_stored_when_it_returns(root):
    with gfile.GFile(f"{root}/log", "w") as file:
        for count in range(1, 30):
            file.write("x")
            file.flush()
            assert read(f"{root}/log") == b"x" * count


def check_a_loop_over_tensors_fetches_each_byte_once(root):
    sizes = [10, 2_000_000, 300_000] * 6
    tensors = {f"t{n}": np.arange(size, dtype=np.float32) + n for n, size in enumerate(sizes)}
    tv.save_checkpoint(f"{root}/model", tensors)
    reader, before = tf.train.load_checkpoint(f"{root}/model"), tv.metrics.get("bytes_read")
    for name in np.random.default_rng(0).permutation(list(tensors)):
        assert np.array_equal(reader.get_tensor(name), tensors[name])
    assert tv.metrics.get("bytes_read") - before < 1.1 * 4 * sum(sizes)
