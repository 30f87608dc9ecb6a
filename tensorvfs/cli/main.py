"""The entry point of ``tvfs``."""

from __future__ import annotations

import gc
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

import tensorvfs
from tensorvfs.base.exits import is_command
from tensorvfs.base.secrets import hide_secrets
from tensorvfs.cli.global_options import LazyGroup, add_global_options
from tensorvfs.cli.outcome import print_failure_as_json
from tensorvfs.cli.output import prepare_streams, print_error

_FILE_COMMANDS = {
    "listing": "ls tree stat",
    "searching": "du find",
    "content": "cat checksum presign",
    "copying": "cp mv sync diff",
    "folders": "rm mkdir",
    "versions": "restore",
}
_COMMANDS = {
    **{
        name: f"tensorvfs.cli.{module}:{name}"
        for module, names in _FILE_COMMANDS.items()
        for name in names.split()
    },
    "ckpt": "tensorvfs.cli.ckpt:ckpt",
    "records": "tensorvfs.cli.records:records",
    "run": "tensorvfs.cli.run:run",
    "plugins": "tensorvfs.cli.plugins:plugins",
    "options": "tensorvfs.cli.options:options",
}
_WANTS_JSON = "tensorvfs.json"
_CLOSED_PIPE_STATUS = 141  # What a shell shows for a program that SIGPIPE ended.
_STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]


@contextmanager
def _one_line_errors(context: click.Context) -> Iterator[None]:
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        _drop_output()
        raise click.exceptions.Exit(_CLOSED_PIPE_STATUS) from None
    except click.UsageError as error:  # It quotes what was typed.
        if context.meta[_WANTS_JSON]:
            print_failure_as_json(error, error.format_message())
        if (shown := hide_secrets(error.format_message())) == error.format_message():
            raise
        raise click.UsageError(shown, error.ctx) from None
    except OSError as error:  # Of the output: ``command_outcome`` has reported any other.
        print_error(error)
        _drop_output()
        raise click.exceptions.Exit(1) from None


def _drop_output() -> None:
    """Keep Python from failing on the same output again when it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _Root(LazyGroup):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_WANTS_JSON] = "--json" in args
        with _one_line_errors(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        token = is_command.set(True)
        try:
            with _one_line_errors(ctx):
                return super().invoke(ctx)
        finally:
            is_command.reset(token)


@add_global_options
@click.group(
    cls=_Root,
    lazy=_COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(tensorvfs.__version__, prog_name="tvfs")
def tvfs() -> None:
    """Work with files, checkpoints and TFRecord files on local disk, S3, GCS, Azure and more.

    Every command takes local paths and URIs such as s3://bucket/key. Quote a pattern, so that your
    shell does not expand it. Run `tvfs COMMAND --help` to learn about one command.

    \b
    Examples:
      tvfs ls -l s3://bucket/runs
      tvfs sync runs gs://bucket/runs
      tvfs ckpt ls s3://bucket/runs/7
      eval "$(_TVFS_COMPLETE=bash_source tvfs)"    # completion; or zsh_source, fish_source
    """


class _Stopped(BaseException):
    """A signal asked the process to end. Unwinding discards every half-written file."""


def _stop(number: int, frame: object) -> None:
    raise _Stopped(number)


def _repeat_lost_signal(unraisable: sys.UnraisableHookArgs) -> None:
    """Python drops what a finalizer raises, so a signal that landed in one is sent again."""
    if isinstance(unraisable.exc_value, _Stopped):
        timer = threading.Timer(0.05, signal.raise_signal, unraisable.exc_value.args)
        timer.daemon = True
        timer.start()
    else:
        sys.__unraisablehook__(unraisable)


def main() -> None:
    """Run the command. A failure is one line on standard error and exit status 1."""
    # A cloud client is some 100,000 lasting objects, which collections would only walk again.
    gc.set_threshold(100_000)
    prepare_streams()
    warnings.showwarning = lambda message, *_, **__: print_error(message, "warning")
    sys.unraisablehook = _repeat_lost_signal
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _stop)
    try:
        tvfs(prog_name="tvfs", windows_expand_args=False)
    except _Stopped as stopped:
        (number,) = stopped.args
        if os.name == "posix":  # A shell's loop stops only if its child died of the signal.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        sys.exit(128 + number)
    finally:
        gc.freeze()  # Nor need the last one, at exit.
