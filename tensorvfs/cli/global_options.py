"""The options that every command takes, before or after its name."""

from __future__ import annotations

import atexit
import re
from collections.abc import Callable, Mapping
from functools import partial, wraps
from pkgutil import resolve_name
from typing import Any

import click

from tensorvfs.cli.outcome import command_outcome
from tensorvfs.cli.output import human_size, printable
from tensorvfs.filesystem_api import counters
from tensorvfs.filesystem_api.errors import InvalidArgumentError

_SETTING = re.compile(
    r"([\w+.-]+(?:://(?:[^=]*@)?(?:\[[^=]*]|[^=:\s]*)(?::\d+)?/*)?)\.([\w-]+)=(.*)", re.DOTALL
)
"""A scheme or a bucket, whose name may hold dots, then the option's name and its value."""
_Action = Callable[[click.Context, Any], None]
_DECLARED: list[tuple[tuple[str, ...], _Action, dict[str, Any]]] = []
_GIVEN = "tensorvfs.given"
_PLUGINS = "tensorvfs.plugins"
_SETTINGS = "tensorvfs.settings"
_WANTS_STATS = "tensorvfs.stats"
_IS_LOGGING = "tensorvfs.debug"


class _GlobalOption(click.Option):
    """Acts as it is parsed, ahead of a command's own parameters, and is not passed to it."""

    def __init__(self, *names: str, action: _Action, **settings: Any) -> None:
        super().__init__(names, callback=self._act, is_eager=True, expose_value=False, **settings)
        self._action = action

    def _act(self, context: click.Context, _: click.Parameter, value: Any) -> None:
        flag, given = self.opts[-1], context.meta.setdefault(_GIVEN, [])
        if value:
            values = value if self.multiple else [value]
            given += [flag] if self.is_flag else [f"{flag}={each}" for each in values]
        self._action(context, value)


def given_global_options(context: click.Context) -> list[str]:
    """Return the global options of this command line, as words that parse to the same."""
    return list(context.meta.get(_GIVEN, ()))


def apply_inherited_options(words: list[str]) -> None:
    """In a program under ``tvfs run``, act on the global options as any of our commands would."""
    context = add_global_options(click.Command("run")).make_context("tvfs run", words)
    atexit.register(context.close)
    apply_global_options(context)


def add_global_options(command: click.Command) -> click.Command:
    """Give a command, and all below it, the global options. Its own flags keep their meaning."""
    if any(isinstance(parameter, _GlobalOption) for parameter in command.params):
        return command
    taken = {name for parameter in command.params for name in parameter.opts}

    for flags, action, settings in _DECLARED:
        if free := [flag for flag in flags if flag not in taken]:
            name = "global_" + flags[-1].strip("-").replace("-", "_")
            command.params.append(_GlobalOption(*free, name, action=action, **settings))
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            add_global_options(subcommand)
    if command.callback:
        command.callback = _with_global_options(command.callback)
    return command


def _with_global_options(callback: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(callback)
    def run(**arguments: Any) -> Any:
        context = click.get_current_context()
        if context.invoked_subcommand:
            return callback(**arguments)
        with command_outcome(context, can_answer=False):
            apply_global_options(context)
        with command_outcome(context):
            return callback(**arguments)

    return run


def _flag(*flags: str, **settings: Any) -> Callable[[_Action], None]:
    """Declare a global option, by decorating what it does."""
    return lambda action: _DECLARED.append((flags, action, settings))


@_flag(
    "-o",
    "--option",
    multiple=True,
    metavar="SCHEME.NAME=VALUE",
    help="Set an option for a scheme, as in s3.region=eu-west-1, or for one bucket, as in "
    "s3://bucket.profile=lab. `tvfs options` lists them. Repeatable.",
)
def _note_settings(context: click.Context, settings: tuple[str, ...]) -> None:
    for setting in settings:
        if not (match := _SETTING.fullmatch(setting)):  # Any part of it may be a secret.
            raise click.BadParameter("it does not have the form SCHEME.NAME=VALUE")
        target, name, value = match.groups()
        _note(context, "-o", target, **{name.replace("-", "_"): value})


@_flag(
    "--plugin",
    multiple=True,
    metavar="FILE_OR_MODULE",
    help="Load a plugin from a Python file, a module or a shared library. To serve a library's "
    "scheme s3 under another name, write lib.so:s3=NAME.",
)
def _note_plugins(context: click.Context, names: tuple[str, ...]) -> None:
    context.meta.setdefault(_PLUGINS, []).extend(names)


@_flag("--profile", metavar="NAME", help="Sign in to S3 as this AWS profile.")
def _note_profile(context: click.Context, name: str | None) -> None:
    if name is not None:  # As in the AWS tools, it beats keys from anywhere else.
        keys = dict.fromkeys(("access_key_id", "secret_access_key", "session_token"), "")
        _note(context, "--profile", "s3", profile=_given(name), **keys)
        context.meta[_SETTINGS].insert(0, ("--profile", "s3", {"anonymous": False}))


@_flag("--endpoint-url", metavar="URL", help="Send S3 requests to this server, such as MinIO.")
def _note_endpoint(context: click.Context, url: str | None) -> None:
    if url is not None:
        _note(context, "--endpoint-url", "s3", endpoint=_given(url))


@_flag("--no-sign-request", is_flag=True, help="Send no credentials to S3, for a public bucket.")
def _note_anonymous(context: click.Context, wanted: bool) -> None:
    if wanted:
        _note(context, "--no-sign-request", "s3", anonymous=True)


@_flag(
    "--bwlimit",
    metavar="RATE",
    help="Send at most this many bytes a second, as in 20M, and receive at most as many.",
)
def _note_limit(context: click.Context, rate: str | None) -> None:
    if rate is not None:
        if rate.isdecimal() and int(rate):  # It would be KiB in rsync and rclone.
            raise click.BadParameter(f"give it a unit, as in {rate}K or {rate}M")
        _note(context, "--bwlimit", None, bwlimit=rate.removesuffix("/s"))


@_flag("--stats", is_flag=True, help="At the end, print the number of requests and bytes.")
def _note_stats(context: click.Context, wanted: bool) -> None:
    if wanted and not context.resilient_parsing and _WANTS_STATS not in context.meta:
        context.meta[_WANTS_STATS] = True
        counters.reset()
        context.find_root().call_on_close(_print_stats)


@_flag("--debug", is_flag=True, help="Print a line for each HTTP request.")
def _start_log(context: click.Context, wanted: bool) -> None:
    if wanted and not context.resilient_parsing and _IS_LOGGING not in context.meta:
        import logging

        context.meta[_IS_LOGGING] = True
        log, handler = logging.getLogger("tensorvfs"), logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s.%(msecs)03d %(message)s", "%H:%M:%S"))
        context.find_root().call_on_close(partial(log.removeHandler, handler))
        context.find_root().call_on_close(partial(log.setLevel, log.level))
        log.addHandler(handler)
        log.setLevel(logging.DEBUG)


def _print_stats() -> None:
    for scheme, counts in counters.snapshot().items():
        parts = (
            f"{name}={count}" + (f" ({human_size(count)})" if name.startswith("bytes") else "")
            for name, count in counts.items()
        )
        click.echo(f"{scheme}: {' '.join(parts)}", err=True)


def _given(text: str) -> str:
    if not text.strip():  # An unset variable must not lead to another account or server.
        raise click.BadParameter("it is empty")
    return text


def _note(context: click.Context, flag: str, target: str | None, /, **options: Any) -> None:
    context.meta.setdefault(_SETTINGS, []).append((flag, target, options))


def apply_global_options(context: click.Context) -> None:
    """Load the plugins that the command line names, and then set its options."""
    for name in context.meta.pop(_PLUGINS, ()):
        from tensorvfs.loader.default import load_plugin

        load_plugin(name)
    for flag, target, options in context.meta.pop(_SETTINGS, ()):
        from tensorvfs.loader.default import configure

        try:
            configure(target, **options)
        except InvalidArgumentError as error:
            message = printable(f"{target}: {error.message}" if flag == "-o" else error.message)
            raise click.BadParameter(message, param_hint=f"'{flag}'") from None


class LazyGroup(click.Group):
    """Imports only the command that is run, of those in ``lazy={"name": "module:attribute"}``."""

    def __init__(self, *args: Any, lazy: Mapping[str, str], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._lazy = lazy

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*self.commands, *self._lazy]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._lazy:
            return super().get_command(ctx, cmd_name)
        return add_global_options(resolve_name(self._lazy[cmd_name]))
