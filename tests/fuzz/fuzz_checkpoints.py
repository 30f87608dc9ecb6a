"""Coverage-guided fuzzing: ``python -m tests.fuzz.fuzz_checkpoints -max_total_time=120``."""

import sys
import warnings

import atheris

with atheris.instrument_imports(include=["tensorvfs.checkpoint"]):
    from tests.fuzz import checkpoint_targets

NAMES = list(checkpoint_targets.TARGETS)
CAPS = ["-rss_limit_mb=1024", "-timeout=10", "-max_len=61", "-len_control=0"]


def one_input(data):
    if data:
        checkpoint_targets.run(NAMES[data[0] % len(NAMES)], data[1:])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    atheris.Setup([sys.argv[0], *CAPS, *sys.argv[1:]], one_input)
    atheris.Fuzz()
