"""A command group that imports only the command that is run."""

from __future__ import annotations

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

import click

from tensorvfs.cli.global_options import add_global_options


class LazyGroup(click.Group):
    """Takes ``lazy={"name": "module:attribute"}`` beside its ordinary commands."""

    def __init__(self, *args: Any, lazy: Mapping[str, str], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._lazy = lazy

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*self.commands, *self._lazy]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._lazy:
            return super().get_command(ctx, cmd_name)
        return add_global_options(resolve_name(self._lazy[cmd_name]))
