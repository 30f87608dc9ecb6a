"""The life of one scheme's plugin: loaded once, started for each configuration, released."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TypeAlias
from weakref import WeakValueDictionary, finalize

from tensorvfs.base.exits import after_exit_handlers
from tensorvfs.base.forks import ForkSafeLock, Origin
from tensorvfs.filesystem_api import Filesystem, Options, RemoteFilesystem
from tensorvfs.filesystem_api.errors import (
    TRANSLATED,
    InternalError,
    OpError,
    UnimplementedError,
    translate,
)
from tensorvfs.loader import validation
from tensorvfs.loader.discovery import EXTRAS, Factory, Provider
from tensorvfs.loader.hosted import HostedFilesystem, PluginCalls
from tensorvfs.loader.layered import Layered, Resolver

_Key: TypeAlias = tuple[tuple[str, ...], Filesystem | None, str | None]
"""The options' values, the filesystem that a layered scheme stands on, and a remote's host."""
_started: dict[PluginCalls, Origin] = {}
"""The filesystems that are still to be cleaned up, in the order of their start."""


class Plugin:
    """A scheme's factory, and the filesystems made with it so far."""

    def __init__(self, scheme: str, provider: Provider) -> None:
        self.scheme = scheme
        self.provider = provider
        self.instances: dict[_Key, HostedFilesystem] = {}
        self._retired: WeakValueDictionary[_Key, HostedFilesystem] = WeakValueDictionary()
        """Only open files and checkpoints keep these. The old options bring one back till then."""
        self.has_layers = False
        """The config file has layers, which may stand in front of one of its filesystems."""
        self._factory: Factory | None = None
        self._has_hosts = False
        """Each host then has its own filesystem, since two names may be one machine, or two."""
        self._lock = ForkSafeLock()  # Its own, so that a stuck plugin holds up no other scheme.

    @property
    def factory(self) -> Factory:
        """The checked factory, imported on first use."""
        if self._factory is None:
            try:
                factory = self.provider.load()
            except (Exception, SystemExit) as error:
                raise self._load_failure(error) from error
            validation.check_factory(self.scheme, factory)
            self._factory = factory
        return self._factory

    @property
    def is_loaded(self) -> bool:
        return self._factory is not None

    @property
    def sole_instance(self) -> HostedFilesystem | None:
        """The filesystem, if it is started and has no options, so that nothing can change it."""
        return None if self.has_layers else self.instances.get(((), None, None))

    def filesystem(
        self,
        options: Options,
        authority: str,
        resolve: Resolver,
        on_start: Callable[[], None] | None,
    ) -> HostedFilesystem:
        """Return the filesystem for some options, starting it if it is the first time.

        Without ``on_start`` the options are one caller's own, and only that caller keeps it alive.
        """
        factory, inner = self.factory, None
        if isinstance(factory, Layered):
            inner, root = factory.find_inner(authority, options, resolve)
            make = partial(factory.build, inner, root, options)
        else:
            make = partial(factory, options)
        with self._lock:
            key = self._key(options, inner, authority)
            if filesystem := self.instances.get(key):
                return filesystem
            filesystem = self._retired.pop(key, None) or self._start(make, options)
            filesystem.is_retired = False
            self._has_hosts = isinstance(filesystem.inner, RemoteFilesystem)
            kept = self.instances if on_start else self._retired
            kept[self._key(options, inner, authority)] = filesystem
        if on_start:
            on_start()
        return filesystem

    def _key(self, options: Options, inner: Filesystem | None, authority: str) -> _Key:
        return _values(options), inner, authority if self._has_hosts else None

    def retire_all_but(self, in_force: Iterable[Options]) -> bool:
        """Let go of the filesystems that these options do not lead to. Tell if there were any."""
        wanted = set(map(_values, in_force))
        with self._lock:
            keys = [
                (values, inner, host)
                for values, inner, host in self.instances
                if values not in wanted or getattr(inner, "is_retired", False)
            ]
            retired = {key: self.instances.pop(key) for key in keys}
            for filesystem in retired.values():
                filesystem.is_retired = True
            self._retired.update(retired)
        return bool(retired)

    def release(self) -> None:
        """Clean up every filesystem. The next use starts a new one."""
        with self._lock:
            filesystems = [*self._retired.values(), *self.instances.values()]
            self.instances = {}
            self._retired.clear()
        for filesystem in filesystems:
            _clean_up(filesystem.calls)

    def _start(self, make: Callable[[], Filesystem], options: Options) -> HostedFilesystem:
        try:
            plugin = make()
            validation.check_filesystem(self.scheme, self.factory, plugin)
            if options and not plugin.options:
                plugin.options = options  # Its __init__ need not have called ours.
            plugin.init()
        except TRANSLATED as error:
            failure = translate(error)
            raise failure from failure.__cause__
        except Exception as error:
            name = validation.plugin_name(self.factory)
            raise InternalError(
                f"plugin {name} failed to start: {type(error).__name__}: {error}"
            ) from error
        filesystem = HostedFilesystem(self.scheme, plugin)
        _started[filesystem.calls] = Origin()
        finalize(filesystem, _clean_up, filesystem.calls).atexit = False
        return filesystem

    def _load_failure(self, error: BaseException) -> OpError:
        extra = EXTRAS.get(self.scheme) if self.provider.origin == "built-in" else None
        if extra and isinstance(error, ImportError):
            return UnimplementedError(
                f"{self.scheme}:// needs the extra tensorvfs[{extra}] ({error})"
            )
        return UnimplementedError(
            f"the plugin for {self.scheme}://, {self.provider.origin}, failed to load: "
            f"{type(error).__name__}: {error}"
        )


def _values(options: Options) -> tuple[str, ...]:
    return tuple(map(repr, options.values()))


def _clean_up(calls: PluginCalls) -> None:
    """Run a filesystem's ``cleanup`` once: on request, when nothing uses it, or at exit."""
    origin = _started.pop(calls, None)
    # A factory may give one object for all options, and a forked child's are its parent's.
    is_shared = any(other.plugin is calls.plugin for other in list(_started))
    if origin and origin.is_here() and not is_shared:
        with suppress(Exception):  # One failure must not keep the others from cleaning up.
            calls.plugin.cleanup()


def _clean_up_all() -> None:
    for calls in reversed(list(_started)):  # A layer before what it stands on.
        _clean_up(calls)


after_exit_handlers(_clean_up_all)
