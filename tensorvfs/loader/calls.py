"""Calls into a plugin: each is counted, and its error becomes ours and says where it happened."""

from __future__ import annotations

from tensorvfs.base.secrets import hide_secrets
from tensorvfs.filesystem_api import Filesystem, counters
from tensorvfs.filesystem_api.errors import TRANSLATED, OpError, translate
from tensorvfs.filesystem_api.paths import is_uri

_BLAME = "raised by the plugin "


class PluginCalls:
    def __init__(self, scheme: str, plugin: Filesystem) -> None:
        self.scheme = self._uri_scheme = scheme
        self.plugin = plugin

    def around(self, operation: str, *paths: str) -> Call:
        counters.add("operations", self.scheme)
        return Call(self, operation, paths)

    def locate(self, error: Exception, operation: str, *paths: str) -> OpError:
        """Give a plugin's error as ours, saying where it happened."""
        paths = paths[:2]
        uris = [
            p if self._uri_scheme == "file" else self.plugin.format_uri(self._uri_scheme, p)
            for p in paths
        ]
        failure = translate(error).locate(operation, uris[0] if uris else None)
        if operation.startswith(("copy", "rename")) and not failure.message.startswith("to "):
            failure.message = f"to {hide_secrets(uris[1])}: {failure.message}"
        for path, uri in zip(paths, uris, strict=True):
            if hide_secrets(uri) != uri:
                _hide_in_chain(failure, path.partition("/")[0])
        return failure

    def blame(self, error: Exception, operation: str, *paths: str) -> None:
        """Note on an error that the contract does not know which plugin raised it, and where."""
        if describe_plugin_bug(error) is None:  # A layer passes on what is not its own.
            uri = paths[0] if paths and is_uri(paths[0]) else None
            uri = uri or (self.plugin.format_uri(self._uri_scheme, paths[0]) if paths else "")
            error.add_note(
                hide_secrets(f"{_BLAME}{type(self.plugin).__name__} in {operation} {uri}".rstrip())
            )


def describe_plugin_bug(error: BaseException) -> str | None:
    """Give one line for an exception that came out of a plugin, and None for any other."""
    notes = [note for note in getattr(error, "__notes__", ()) if note.startswith(_BLAME)]
    if not notes:
        return None
    from traceback import walk_tb

    places = [f", at {f.f_code.co_filename}:{line}" for f, line in walk_tb(error.__traceback__)]
    return hide_secrets(f"{type(error).__name__}: {error} ({notes[0]}{''.join(places[-1:])})")


def _hide_in_chain(error: BaseException | None, authority: str) -> None:
    """A plugin quotes its path, which has no scheme, and a traceback shows each cause's text."""
    shown = hide_secrets(f"https://{authority.replace('%3F', '?')}").removeprefix("https://")

    def hide(value: object) -> object:
        return hide_secrets(value.replace(authority, shown)) if isinstance(value, str) else value

    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        error.args = tuple(map(hide, error.args))
        texts = ("message", "strerror") if isinstance(error, OpError) else ("strerror", "filename")
        for name in texts:
            if text := getattr(error, name, None) if isinstance(error, OpError | OSError) else None:
                setattr(error, name, hide(text))
        error = error.__cause__ or error.__context__


class Call:
    """The context of one call into a plugin."""

    def __init__(self, calls: PluginCalls, name: str, paths: tuple[str, ...]) -> None:
        self._calls = calls
        self._name = name
        self._paths = paths

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OpError) and error.uri and not self._paths:
            return  # A step of a transaction, which knows its place better than the whole does.
        if isinstance(error, TRANSLATED):
            failure = self._calls.locate(error, self._name, *self._paths)
            if failure is not error:
                raise failure from error
        elif isinstance(error, Exception):
            self._calls.blame(error, self._name, *self._paths)
