"""The ``tvfs`` command: argument parsing and printing, nothing else."""
