"""Drives PyTorch's own planners and writers for several ranks, one after another in one process."""

import itertools
from types import SimpleNamespace

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint import planner as plan
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat

WRITERS = {
    "plain": dcp.FileSystemWriter,
    "file per item": lambda path: dcp.FileSystemWriter(path, single_file_per_rank=False),
    "threads": lambda path: dcp.FileSystemWriter(path, thread_count=2),
    "zstd": lambda path: dcp.FileSystemWriter(path, _extensions=[ZStandard()]),
    "safetensors": lambda path: dcp.FileSystemWriter(
        path, serialization_format=SerializationFormat.SAFETENSORS
    ),
    "no collectives": dcp.FileSystemWriter,
    "hugging face": lambda path: dcp.HuggingFaceStorageWriter(str(path), save_distributed=True),
}


class Piece(torch.Tensor):
    """One rank's box of a tensor, by the protocol that ``DTensor`` follows."""

    @staticmethod
    def __new__(cls, whole, slices):
        piece = torch.Tensor._make_wrapper_subclass(cls, whole.shape, dtype=whole.dtype)
        piece.local = whole[slices].clone()
        starts = torch.Size(each.start for each in slices)
        piece.box = meta.ChunkStorageMetadata(starts, piece.local.shape)
        piece.slices = slices
        return piece

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError

    def __create_write_items__(self, name, _):
        data = plan.TensorWriteData(self.box, meta.TensorProperties(self.dtype), self.shape)
        index = meta.MetadataIndex(name, self.box.offsets)
        return [plan.WriteItem(index, plan.WriteItemType.SHARD, tensor_data=data)]

    def __create_chunk_list__(self):
        return [self.box]

    def __get_tensor_shard__(self, index):
        return self.local


def cut(whole, chance, ranks):
    """Return up to so many pieces that tile a tensor: uneven, and along any axes."""
    boxes = [tuple(slice(0, size) for size in whole.shape)]
    for _ in range(ranks - 1):
        box = boxes[place := chance.randrange(len(boxes))]
        if axes := [axis for axis, each in enumerate(box) if each.stop - each.start > 1]:
            axis = chance.choice(axes)
            edges = box[axis].start, chance.randrange(box[axis].start + 1, box[axis].stop)
            halves = itertools.pairwise((*edges, box[axis].stop))
            boxes[place : place + 1] = [(*box[:axis], slice(*h), *box[axis + 1 :]) for h in halves]
    return [Piece(whole, box) for box in boxes]


def rows(whole, ranks=2):
    step, rest = len(whole) // ranks, [slice(0, size) for size in whole.shape[1:]]
    return [Piece(whole, (slice(n * step, n * step + step), *rest)) for n in range(ranks)]


def save(folder, states, variant="plain"):
    """Do what ``dcp.save`` does when each of these states is a rank's."""
    together = variant != "no collectives"
    ranks = []
    for number, state in enumerate(states):
        rank = SimpleNamespace(planner=dcp.DefaultSavePlanner(), writer=WRITERS[variant](folder))
        rank.writer.sync_files = False
        rank.planner.set_up_planner(state, None, is_coordinator=not number)
        rank.writer.set_up_storage_writer(not number, rank=number, use_collectives=together)
        rank.plan = rank.writer.prepare_local_plan(rank.planner.create_local_plan())
        ranks.append(rank)
    for group in [ranks] if together else [[rank] for rank in ranks]:
        first, plans = group[0], [rank.plan for rank in group]
        if together:
            plans, metadata = first.planner.create_global_plan(plans)
        else:  # As PyTorch does, less its check that one rank's chunks fill the tensors.
            plans, metadata = dcp.default_planner.create_default_global_save_plan(plans)
            metadata.planner_data = first.planner.mappings
        results = [
            rank.writer.write_data(rank.planner.finish_plan(each), rank.planner).wait()
            for rank, each in zip(group, first.writer.prepare_global_plan(plans), strict=True)
        ]
        first.writer.finish(metadata, results)
    return folder
