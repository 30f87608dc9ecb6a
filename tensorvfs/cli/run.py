"""``tvfs run``: a program that we do not own, with our schemes inside its TensorFlow."""

from __future__ import annotations

import json
import os
import signal
import sys

import click

from tensorvfs.cli.global_options import given_global_options
from tensorvfs.cli.output import print_error
from tensorvfs.cli.startup import sitecustomize
from tensorvfs.loader.unpackaged import is_module_name

# As in a shell.
_CANNOT_RUN_STATUS = 126
_NOT_FOUND_STATUS = 127


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="COMMAND [ARGUMENT]...")
@click.pass_context
def run(context: click.Context, command: tuple[str, ...]) -> None:
    """Run a program so that its TensorFlow can use s3:// and every other scheme.

    The program needs no change. The schemes, and the options that you give here, also apply to the
    Python processes that it starts. Nothing is loaded until one imports TensorFlow or tensorvfs.

    \b
    Examples:
      tvfs run -- tensorboard --logdir s3://bucket/logs
      tvfs run -o s3.profile=lab --plugin my_store.py -- python train.py
    """
    startup = os.path.dirname(sitecustomize.__file__)
    options = _inherited_options() + [_anchored(each) for each in given_global_options(context)]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")])),
        sitecustomize.OPTIONS_VARIABLE: json.dumps(options) if options else "",
    }
    try:
        _become(command, environment)
    except (OSError, ValueError) as error:
        is_missing = isinstance(error, FileNotFoundError | ValueError)  # Or the name is empty.
        print_error(f"run {command[0]}: {'command not found' if is_missing else error}")
        context.exit(_NOT_FOUND_STATUS if is_missing else _CANNOT_RUN_STATUS)


def _inherited_options() -> list[str]:
    return list(json.loads(os.environ.get(sitecustomize.OPTIONS_VARIABLE) or "[]"))


def _anchored(option: str) -> str:
    """Make a plugin's path absolute, since the program may change its directory."""
    flag, _, name = option.partition("=")
    if flag != "--plugin" or (is_module_name(name) and not os.path.isfile(name)):
        return option
    return f"{flag}={os.path.abspath(os.path.expanduser(name))}"


def _become(command: tuple[str, ...], environment: dict[str, str]) -> None:
    """Replace this process, so that signals, the terminal and the exit status are the program's."""
    sys.stdout.flush()
    if os.name == "posix":
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Or it would inherit Python's SIG_IGN.
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(command[0], command, environment)
    import subprocess

    signal.signal(signal.SIGINT, lambda *_: None)  # The console gives Ctrl-C to the program too.
    sys.exit(subprocess.call(command, env=environment))
