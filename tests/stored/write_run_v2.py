"""Wrote ``run_v2``: a run with two branches, and the notes that undo its rollbacks.

It was run once, and its output must never be written again.
"""

from pathlib import Path

import tensorvfs as tv

FOLDER = Path(__file__).with_name("run_v2")


def main():
    folder = tv.CheckpointDirectory(FOLDER)
    for steps, target in (((10, 20, 40), 10), ((15, 30), 40)):
        for step in steps:
            folder.save({"step": step}, step)
        folder.roll_back(target)


if __name__ == "__main__":
    main()
