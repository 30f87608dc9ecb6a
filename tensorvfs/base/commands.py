"""Whether the work is a ``tvfs`` command or a program's call."""

from __future__ import annotations

from contextvars import ContextVar

is_command: ContextVar[bool] = ContextVar("is_command", default=False)
"""A command may give up early on a server that has never answered, since its address is probably
mistyped and the command can be run again. A program, which may swallow the error, must not."""
