"""gpt2 from two ranks, beside PyTorch's distributed checkpoint and Orbax; and 1,024 ranks."""

import itertools
import multiprocessing
import sys
import tempfile
import time

import numpy as np

import tensorvfs as tv
from benchmarks import workloads
from benchmarks.far_link import far_link
from benchmarks.harness import MIB, Row, faster, memory, within

ROUNDS = 5
_TENSORS = 1000
_LINEAR = 9.6
"""Eight times the ranks may take this many times as long, which is a fifth more."""


def _scratch():
    workloads.DATA.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=workloads.DATA)


def _best_times(barrier, contenders, between=None):
    """Time each ``contender(round)`` from barrier to barrier, in turns."""
    best = [float("inf")] * len(contenders)
    for turn, (number, contender) in itertools.product(range(ROUNDS), enumerate(contenders)):
        barrier()
        start = time.perf_counter()
        result = contender(turn)
        barrier()
        best[number] = min(best[number], time.perf_counter() - start)
        if between:
            between(result)
        del result
    return best


def _against_dcp(state, root):
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp

    from benchmarks.bench_dcp import connector

    def storage(turn, *, writes):
        uri = f"{root}/dcp-{turn}"
        if not uri.startswith("s3://"):
            return {"checkpoint_id": uri}
        return {"storage_writer" if writes else "storage_reader": connector(uri, writes=writes)}

    def their_load(turn):
        dcp.load(state, **storage(turn, writes=False))
        return state

    def check(loaded):
        assert all(torch.equal(loaded[name].to_local(), expected[name]) for name in expected)
        for each in state.values():
            each.to_local().zero_()

    expected = {name: each.to_local().clone() for name, each in state.items()}
    savers = (
        lambda turn: tv.save_state(f"{root}/ours-{turn}/state", state),
        lambda turn: dcp.save(state, **storage(turn, writes=True)),
    )
    loaders = (lambda turn: tv.load_state(f"{root}/ours-{turn}/state", state), their_load)
    return _best_times(dist.barrier, savers), _best_times(dist.barrier, loaders, check)


def _pauses(state, root):
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp

    group, folder = dist.new_group(), tv.CheckpointDirectory(f"{root}/run", 1)

    def ours(turn):
        folder.save_state(state, turn + 1, background=True)
        return folder.wait

    def theirs(turn):
        return dcp.async_save(state, checkpoint_id=f"{root}/{turn}", process_group=group).result

    ours(-1)()  # The first has to get its memory.
    return _best_times(dist.barrier, (ours, theirs), lambda wait: wait())


def with_pytorch():
    from benchmarks.bench_dcp import on_two_ranks

    with far_link() as link:
        saves, loads = on_two_ranks(_against_dcp, f"s3://{link.bucket}/ranks")
    peer = "DCP on s3torchconnector"
    yield faster("Load gpt2 on two ranks, far link", loads[0], peer, loads[1], 1.5)
    yield faster("Save gpt2 from two ranks, far link", saves[0], peer, saves[1], 1)
    with _scratch() as folder:
        saves, loads = on_two_ranks(_against_dcp, folder)
    yield faster("Load gpt2 on two ranks, disk", loads[0], "DCP", loads[1], 1.5)
    yield faster("Save gpt2 from two ranks, disk", saves[0], "DCP", saves[1], 1.2)
    with _scratch() as folder:
        ours, theirs = on_two_ranks(_pauses, folder)
    yield within("Pause of a background save, two ranks", ours, "dcp.async_save", theirs, 1)


def _against_orbax(number, address, root, barrier, results):
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_collectives_implementation", None)
    sys.argv[1:] = ["--experimental_orbax_use_distributed_barrier"]  # It then needs no collectives.
    settings = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, 2, number, **settings)
    import orbax.checkpoint as ocp
    from absl import flags

    flags.FLAGS(sys.argv)

    def spread(array):  # JAX cuts only evenly, so the embedding is cut by its columns.
        axes = [None] * (len(array) % 2) + ["x"]
        sharding = NamedSharding(Mesh(jax.devices(), ("x",)), PartitionSpec(*axes))
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    def check(loaded):
        for name, array in state.items():
            assert np.array_equal(loaded[name].addressable_data(0), array.addressable_data(0))

    def their_save(turn):
        peer.save(f"{root}/orbax-{turn}", state)
        peer.wait_until_finished()

    state = jax.tree.map(spread, workloads.gpt2_tensors())
    peer = ocp.StandardCheckpointer()
    savers = (lambda turn: tv.save_state(f"{root}/ours-{turn}", state), their_save)
    loaders = (
        lambda turn: jax.block_until_ready(tv.load_state(f"{root}/ours-{turn}", state)),
        lambda turn: jax.block_until_ready(peer.restore(f"{root}/orbax-{turn}", state)),
    )
    times = _best_times(barrier.wait, savers), _best_times(barrier.wait, loaders, check)
    if not number:
        results.put(times)


def with_jax():
    import torch.multiprocessing

    from tests.servers.programs import free_port

    context = multiprocessing.get_context("spawn")
    barrier, results = context.Barrier(2), context.SimpleQueue()
    with _scratch() as folder:
        arguments = f"127.0.0.1:{free_port()}", folder, barrier, results
        torch.multiprocessing.spawn(_against_orbax, arguments, 2)  # It ends both if one fails.
    saves, loads = results.get()
    yield faster("Load gpt2 in two JAX processes, disk", loads[0], "Orbax", loads[1], 1.5)
    yield faster("Save gpt2 from two JAX processes, disk", saves[0], "Orbax", saves[1], 1.2)


def _simulate(size, folder, results):
    """Play each rank in turn. Only rank 0's planning and commit are timed, with its unpickling."""
    import pickle
    import resource

    from tensorvfs.checkpoint.commit.protocol import Commit
    from tensorvfs.checkpoint.engine.slicing import read_boxes
    from tensorvfs.checkpoint.formats.tensorflow.layout import V2_LAYOUT
    from tensorvfs.checkpoint.formats.tensorflow.v2_writer import V2Writer
    from tensorvfs.checkpoint.frameworks.holdings import Holding, Part
    from tensorvfs.checkpoint.model.boxes import Box
    from tensorvfs.checkpoint.model.chunks import Spec
    from tensorvfs.checkpoint.model.dtypes import BY_NAME
    from tensorvfs.checkpoint.training.saving import Destination, Leader, Member
    from tensorvfs.checkpoint.training.shares import take_share
    from tensorvfs.files.location import Location

    names = [f"layers.{n}.weight" for n in range(_TENSORS)]
    place, spec = Location.of(folder), Spec(BY_NAME["float32"], (size, 4))
    to = Destination(place.child("s"), V2Writer(), None, lambda: Commit(place, "s", V2_LAYOUT))

    def member(rank):
        part = Part(Box((rank, 0), (1, 4)), np.full((1, 4), rank, np.float32), (rank,))
        share = take_share(dict.fromkeys(names, Holding(spec, [part])), rank, None)
        joined = Member(rank, share, to, lambda: None)
        return joined, joined.offers()

    def timed(step, messages):
        start = time.perf_counter()
        return step(list(map(pickle.loads, messages))), time.perf_counter() - start

    leader, reports, operations = Leader(to, names), [], 0
    orders, planning = timed(leader.plan, [pickle.dumps(member(r)[1]) for r in range(size)])
    for rank in range(size):
        tv.metrics.reset()
        reports.append(pickle.dumps(member(rank)[0].write(orders[rank])))
        operations = max(operations, tv.metrics.get("operations"))
    _, committing = timed(leader.commit, reports)

    tv.metrics.reset()
    start, box = time.perf_counter(), Box((size - 1, 0), (1, 4))
    source = tv.load_checkpoint(to.prefix.uri)._handle.source
    assert np.all(np.array(read_boxes(source, [(name, box) for name in names])) == size - 1)
    opening, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    operations += tv.metrics.get("operations")
    results.put((planning + committing, opening, peak << 10, operations))


def with_many_ranks():
    def measure(size):
        context = multiprocessing.get_context("spawn")
        with _scratch() as folder:
            process = context.Process(
                target=_simulate, args=(size, folder, queue := context.Queue())
            )
            process.start()
            process.join()
            return queue.get(timeout=1)

    few, many, peer = measure(128), measure(1024), "128 ranks"
    yield within("Commit 1,000 tensors of 1,024 ranks", many[0], peer, few[0], _LINEAR)
    yield within("Open them, and read one rank's slices", many[1], peer, few[1], _LINEAR)
    yield memory("The same, peak memory", many[2], 8 * few[2], f"{peer} {few[2] // MIB} MiB")
    ratio, is_met = f"{many[3] / few[3]:.2f}x", many[3] <= few[3]
    yield Row("One rank's file operations", str(many[3]), f"{peer} {few[3]}", ratio, "1x", is_met)


def incremental():
    tensors = workloads.gpt2_tensors()
    total, tuned = sum(each.nbytes for each in tensors.values()), []
    for name in sorted(tensors, reverse=True):
        if sum(tensors[each].nbytes for each in [*tuned, name]) <= total / 10:
            tuned.append(name)
    changed, sent, seconds = sum(tensors[name].nbytes for name in tuned), [], []
    with far_link() as link:
        for _ in range(5):
            tensors |= {name: tensors[name] + 1 for name in tuned}
            tv.metrics.reset()
            start = time.perf_counter()
            tv.CheckpointDirectory(f"s3://{link.bucket}/run", 2, incremental=True).save(tensors)
            seconds.append(time.perf_counter() - start)
            sent.append(tv.metrics.get("bytes_written"))
        back = tv.load_checkpoint(f"s3://{link.bucket}/run").read()
    assert all(np.array_equal(back[name], tensors[name]) for name in tensors)
    basis = f"{changed / MIB:.1f} MiB changed"
    yield memory("Sent by an incremental save, 9/10 frozen", max(sent[2:]), 1.1 * changed, basis)
    yield faster("The same, far link", min(seconds[2:]), "a full save", min(seconds[:2]))


def run():
    for part in (with_pytorch, with_jax, with_many_ranks, incremental):
        yield from part()
