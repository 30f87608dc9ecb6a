"""TensorFlow's own restore over the far link, and the cost of handing tensors to frameworks."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import tensorvfs as tv
from benchmarks import harness, workloads
from benchmarks.far_link import far_link

_RESTORE = """
import os, sys, time
import tensorflow as tf

plugin, remote, local, rounds = sys.argv[1:]
if plugin == "tensorflow-io":
    import tensorflow_io
else:
    import tensorvfs
    tensorvfs.runtime.tensorflow.install()
names = [name for name, _ in tf.train.list_variables(local)]

def restore(prefix):
    return tf.raw_ops.RestoreV2(
        prefix=prefix, tensor_names=names, shape_and_slices=[""] * len(names),
        dtypes=[tf.float32] * len(names),
    )

tf.io.gfile.stat(remote + ".index")  # Starting the client is not part of the job.
seconds = []
for _ in range(int(rounds)):
    start = time.perf_counter()
    tensors = restore(remote)
    seconds.append(time.perf_counter() - start)
assert all(tf.reduce_all(a == b) for a, b in zip(tensors, restore(local)))
print(min(seconds), flush=True)
os._exit(0)  # tensorflow-io aborts at a normal exit.
"""


def restore_seconds(python, plugin, link, local, rounds=2):
    remote = f"s3://{link.bucket}/gpt2/model"
    settings = {"S3_ENDPOINT": link.endpoint, "S3_USE_HTTPS": "0", "AWS_REGION": "us-east-1"}
    result = subprocess.run(
        [python, "-c", _RESTORE, plugin, remote, local, str(rounds)],
        capture_output=True,
        text=True,
        env=os.environ | settings,
        cwd=harness.PROJECT,
    )
    if result.returncode:
        raise RuntimeError(f"the restore through {plugin} failed:\n{result.stderr[-2000:]}")
    return float(result.stdout)


def restore_rows(prefix):
    old_python = os.environ.get("TF216_PYTHON")
    if not old_python:
        print("skipped: TF216_PYTHON names no interpreter with TensorFlow 2.16 and tensorflow-io")
        return
    with far_link(harness.DATA) as link:
        for file in Path(prefix).parent.iterdir():
            link.upload(file, f"gpt2/{file.name}")
        peer = restore_seconds(old_python, "tensorflow-io", link, prefix)
        for version, python in [("newest", sys.executable), ("2.16", old_python)]:
            ours = restore_seconds(python, "tensorvfs", link, prefix)
            job = f"RestoreV2 of gpt2, far link, TensorFlow {version}"
            yield harness.faster(job, ours, "TensorFlow 2.16 + tensorflow-io", peer, 4)


def framework_rows(prefix):
    """With no copy, a framework's tensors take no more memory than numpy's do."""
    size = sum(tensor.nbytes for tensor in tv.load_checkpoint(prefix).values())
    for name, warm_up in [("torch", "torch.zeros(1)"), ("jax", "jax.numpy.zeros(1)")]:
        if not importlib.util.find_spec(name):
            print(f"skipped: {name} is not installed")
            continue
        start = f"import sys, {name}; from tensorvfs.runtime.{name} import read; {warm_up}\n"
        _, idle = harness.run_python(start)
        _, peak = harness.run_python(start + "tensors = read(sys.argv[1])", prefix)
        basis = f"1.1x the {size / harness.MIB:.0f} MiB of tensors"
        yield harness.memory(f"Memory to read gpt2 into {name}", peak - idle, 1.1 * size, basis)


def run():
    prefix = workloads.gpt2()
    yield from restore_rows(prefix)
    yield from framework_rows(prefix)
