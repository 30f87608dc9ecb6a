"""The entry point of ``tvfs``."""

from __future__ import annotations

import sys
import warnings

import click

import tensorvfs
from tensorvfs.cli.lazy_group import LazyGroup
from tensorvfs.cli.output import print_error
from tensorvfs.errors import OpError

_COMMANDS = {
    "ckpt": "tensorvfs.cli.ckpt:ckpt",
}


@click.group(
    cls=LazyGroup, lazy=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(tensorvfs.__version__, prog_name="tvfs")
def tvfs() -> None:
    """Files, checkpoints and records on local disk, S3, GCS and your own filesystems."""


def main() -> None:
    """Run the command. A failure is one line on standard error and exit status 1."""
    warnings.showwarning = lambda message, *_, **__: print_error(message, "warning")
    try:
        tvfs(prog_name="tvfs")
    except OpError as error:
        print_error(error)
        sys.exit(1)
