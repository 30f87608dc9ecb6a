"""Wrote ``state_v2``: the second layout of nested state, saved incrementally by two ranks.

It is not to be run again.
"""

import argparse
import dataclasses
import enum
import types
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np

import tensorvfs as tv

FOLDER = Path(__file__).with_name("state_v2")


class Phase(enum.Enum):
    WARM = object()
    MAIN = "main"


class Parts(enum.IntFlag):
    BODY = 1
    HEAD = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Schedule:
    phase: Phase
    rates: dict


def shared_tree():
    keys = [0.5, 4.0, float("inf"), True, None, (1, ("a", 2.5)), b"\xff", Phase.WARM, 1 << 70]
    return {
        "frozen": np.arange(6, dtype=np.float32),
        "schedule": Schedule(Phase.MAIN, {key: np.int8(n) for n, key in enumerate(keys)}),
        "arguments": argparse.Namespace(out=Path("runs/a"), parts=Parts.BODY | Parts.HEAD),
        "paths": types.SimpleNamespace(a=PurePosixPath("/a"), b=PureWindowsPath("C:/b")),
        "sets": [{3, 1}, frozenset({("x", None)}), set(), Parts(0)],
    }


def save(rank, step, folder=FOLDER):
    own = tv.PerRank({"order": np.arange(rank + step), "rank": rank})
    run = tv.CheckpointDirectory(folder, 1, incremental=True)
    return run.save_state(shared_tree() | {"loader": own}, step)


if __name__ == "__main__":
    from tests.ranks.simulated import Job
    from tests.stored import write_state_v2 as importable  # The name that classes are stored by.

    Job(2).run(lambda rank: [importable.save(rank, step) for step in (1, 2, 3)])
    for leftover in (
        "ckpt-4.tvfs-unfinished",
        "ckpt-4.data-00000-of-00002",
    ):  # As a kill leaves them.
        (FOLDER / leftover).touch()
