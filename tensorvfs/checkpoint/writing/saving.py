"""Saves a set of tensors whose sizes are known, as one task for each run of shards."""

from __future__ import annotations

from dataclasses import dataclass

from tensorvfs.checkpoint.model.arrays import Cursor
from tensorvfs.checkpoint.tasks import Advance, Runner
from tensorvfs.checkpoint.tensor_sets import TensorSet, counting
from tensorvfs.checkpoint.writing import layout
from tensorvfs.checkpoint.writing.claim import Claim
from tensorvfs.checkpoint.writing.layout import Portion
from tensorvfs.checkpoint.writing.shard_file import FirstShard, ShardTarget
from tensorvfs.checkpoint.writing.shard_writer import ShardRecord, ShardWriter, write_box
from tensorvfs.files.location import Location


@dataclass
class _WriteShards:
    tensors: TensorSet
    shards: list[tuple[ShardTarget, list[Portion]]]
    first: FirstShard | None
    """If no placeholder holds the names: shard 0, which the others then appear after."""

    @property
    def size(self) -> int:
        return sum(portion.size for _, portions in self.shards for portion in portions)

    def run(self, advance: Advance) -> list[ShardRecord]:
        stream = self.tensors.stream(_names(self.shards))
        records = []
        for target, portions in self.shards:
            with ShardWriter(target) as writer:
                for name, box, _ in portions:
                    spec = self.tensors.specs[name]
                    if not any(box.start):
                        chunks = counting(next(stream), advance)
                        cursor = Cursor(chunks)
                    is_whole = box.shape == spec.shape
                    write_box(
                        writer, name, spec, box, chunks if is_whole else cursor.pieces(box.size)
                    )
                if target.number and self.first:
                    self.first.wait(advance)
            records.append(writer.close())
        return records


def _names(shards: list[tuple[ShardTarget, list[Portion]]]) -> list[str]:
    return list(dict.fromkeys(portion.name for _, portions in shards for portion in portions))


def save(
    prefix: Location,
    tensors: TensorSet,
    runner: Runner,
    *,
    limit: int | None = None,
    may_cut: bool = True,
    least_shards: int = 1,
    overwrite: bool = True,
) -> int:
    """Write a V2 checkpoint, and give its number of shards."""
    shards = layout.lay_out(tensors, limit, may_cut=may_cut)
    is_remote = runner.executor is not None
    claim = Claim(prefix, max(len(shards), least_shards), overwrite=overwrite, reserve=is_remote)
    first = None if is_remote else claim.first_shard
    try:
        shards = layout.spread(shards, claim.count)
        tasks = []
        for numbers in layout.independent_runs(shards):
            work = [(claim.target(number), shards[number]) for number in numbers]
            tasks.append(_WriteShards(tensors.subset(_names(work)), work, first))
        records = [record for result in runner.run(tasks) for record in result]
    except BaseException:
        claim.abort()
        raise
    claim.commit(records)
    return claim.count
