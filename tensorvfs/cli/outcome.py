"""What holds for every command: its exit status, its JSON after a failure, and no secret shown."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TextIO

import click

from tensorvfs.base.secrets import hide_secrets
from tensorvfs.cli.output import print_error, print_json
from tensorvfs.filesystem_api.errors import (
    DataLossError,
    NoSuchBucket,
    NotADirectory,
    NotFoundError,
    OpError,
)

FAILED = NO = 1
UNKNOWN = 3
"""The exit status of a command that could not find out the answer to its question."""

_QUESTIONS: dict[str, tuple[type[Exception], ...]] = {
    "stat": (NotFoundError, NotADirectory),
    "diff": (),
    "ckpt latest": (NotFoundError,),
    "ckpt verify": (DataLossError,),
    "ckpt stats": (),
    "ckpt diff": (),
    "records verify": (DataLossError,),
    "plugins check": (),
}
"""The commands that answer a question, each with the errors that mean "no"."""

_VERBATIM = {"find", "presign", "ckpt latest", "ckpt show", "records cat"}
"""The commands that print an address for the next program, or stored data, and not a report."""


@contextmanager
def command_outcome(context: click.Context, *, can_answer: bool = True) -> Iterator[None]:
    """Run a command. Its report hides secrets, and a failure is one line and an exit status.

    Without ``can_answer`` the block only prepares for the command, so no error in it means "no".
    """
    report = _Report(sys.stdout)
    try:
        with redirect_stdout(sys.stdout if _name(context) in _VERBATIM else report):
            if not can_answer and _name(context) in _QUESTIONS:
                from tensorvfs.loader.configuration import read_config

                read_config()  # If it is missing, that must not pass for the answer.
            yield
    except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
        raise
    except Exception as error:
        message = describe(error)
        if message is not None:
            print_error(message)
        elif _name(context) in _QUESTIONS:  # Python's own status for a crash would mean "no".
            import traceback

            click.echo(hide_secrets(traceback.format_exc()), err=True, nl=False)
        else:
            raise
        if context.params.get("as_json") and report.is_empty:
            print_failure_as_json(error, message or str(error))
        raise click.exceptions.Exit(exit_status([error if can_answer else OpError()])) from None


def print_failure_as_json(error: Exception, message: str) -> None:
    print_json({"ok": False, "error": type(error).__name__, "message": hide_secrets(message)})


def exit_status(errors: Iterable[Exception]) -> int:
    """Return the status with which the running command ends after these failures."""
    meaning_no = _QUESTIONS.get(_name(click.get_current_context()))
    if meaning_no is None:
        return FAILED
    are_no = (
        isinstance(each, meaning_no) and not isinstance(each, NoSuchBucket) for each in errors
    )
    return NO if all(are_no) else UNKNOWN


def describe(error: Exception) -> str | None:
    """Return the line for a failure. A bug of our own has none, and keeps its traceback."""
    if isinstance(error, OpError):  # The operation's name means nothing at the command line.
        return f"{error.uri}: {error.message}" if error.uri else error.message
    if isinstance(error, OSError | MemoryError):
        return str(error) or "out of memory"
    from tensorvfs.loader.hosted import describe_plugin_bug

    return describe_plugin_bug(error)


def raw_stdout() -> TextIO:
    """Return standard output itself, for the content of a file, in which nothing is hidden."""
    return sys.stdout.stream if isinstance(sys.stdout, _Report) else sys.stdout


def _name(context: click.Context) -> str:
    return f"{_name(context.parent)} {context.command.name}".lstrip() if context.parent else ""


class _Report(io.TextIOBase):
    """Standard output without passwords and signatures. Each write must hold its URIs whole.

    It has no ``buffer``, through which click would bypass it on some terminals.
    """

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.is_empty = True

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self.stream.encoding

    def write(self, text: str) -> int:
        shown = hide_secrets(text)
        try:
            self.stream.write(shown)
        except UnicodeEncodeError:
            self.stream.write(shown.encode(self.encoding, "backslashreplace").decode(self.encoding))
        self.is_empty &= not text
        return len(text)

    def flush(self) -> None:
        self.stream.flush()

    def close(self) -> None:
        """Leave the stream as it is: only the process closes standard output."""

    def isatty(self) -> bool:
        return self.stream.isatty()

    def fileno(self) -> int:
        return self.stream.fileno()
