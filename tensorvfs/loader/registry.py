"""The registry: which factory serves a scheme, and the filesystems made so far."""

from __future__ import annotations

import os
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tensorvfs.filesystem_api import Filesystem, Options, paths
from tensorvfs.filesystem_api.errors import (
    TRANSLATED,
    AlreadyExistsError,
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    UnimplementedError,
    translate,
)
from tensorvfs.filesystem_api.locks import ForkSafeLock
from tensorvfs.loader import discovery, validation
from tensorvfs.loader.configuration import Scope, merge_options
from tensorvfs.loader.discovery import ALIASES, Factory, Source
from tensorvfs.loader.hosted import HostedFilesystem


@dataclass
class _Plugin:
    source: Source
    factory: Factory | None = None
    instances: dict[Hashable, HostedFilesystem] = field(default_factory=dict)
    lock: ForkSafeLock = field(default_factory=ForkSafeLock)
    """Its own, so that a slow or stuck plugin holds up no other scheme."""


@dataclass(frozen=True)
class Settings:
    """What a program registered and configured, to repeat in another process."""

    factories: dict[str, Factory]
    configured: dict[Scope, dict[str, Any]] = field(repr=False)


class Registry:
    """Maps schemes to filesystems. The package uses ``default_registry``; tests make their own."""

    def __init__(self) -> None:
        self._lock = ForkSafeLock()
        self._plugins = {scheme: _Plugin(each) for scheme, each in discovery.built_in().items()}
        self._registered: dict[str, Factory] = {}
        self._configured: dict[Scope, dict[str, Any]] = {}
        self._has_discovered = False

    def register(self, scheme: str, factory: Factory, *, replace: bool = False) -> None:
        """Serve ``scheme://`` with the filesystems that ``factory(options)`` makes."""
        scheme = ALIASES.get(scheme, scheme)
        if not paths.SCHEME.fullmatch(scheme):
            raise InvalidArgumentError(
                f"{scheme!r} is not a scheme: use a letter, then letters, digits and + - . _"
            )
        validation.check_factory(scheme, factory)
        source = Source(f"registered ({validation.plugin_name(factory)})", lambda: factory)
        with self._lock:
            old = self._plugins.get(scheme)
            if old and not replace:
                raise AlreadyExistsError(
                    f"scheme {scheme!r} is taken: {old.source.origin}; pass replace=True to take it"
                )
            self._plugins[scheme] = _Plugin(source, factory)
            self._registered[scheme] = factory
        if old:
            _release(old)

    def unregister(self, scheme: str) -> None:
        """Forget a scheme and its settings. A built-in one goes back to how it started."""
        scheme = ALIASES.get(scheme, scheme)
        with self._lock:
            if scheme not in self._plugins:
                raise NotFoundError(f"scheme {scheme!r} is not registered")
            old = self._plugins.pop(scheme)
            self._registered.pop(scheme, None)
            self._configured = {
                scope: values
                for scope, values in self._configured.items()
                if scope.scheme != scheme
            }
            if source := discovery.built_in().get(scheme):
                self._plugins[scheme] = _Plugin(source)
            self._has_discovered = False
        _release(old)

    def configure(self, target: str, /, **options: Any) -> None:
        """Set options for a scheme (``"s3"``) or a bucket (``"s3://bucket"``). None unsets one."""
        scope = Scope.parse(target)
        declared = getattr(self.factory(scope.scheme), "declared_options", ())
        try:
            Options(declared).updated(options)
        except InvalidArgumentError as error:
            raise error.locate("configure", str(scope)) from None
        with self._lock:
            values = self._configured.get(scope, {}) | options
            kept = {name: value for name, value in values.items() if value is not None}
            self._configured = self._configured | {scope: kept}

    def resolve(self, uri: paths.PathLike) -> tuple[Filesystem, str]:
        """Give the filesystem that serves a URI or local path, and the path within it."""
        uri = os.fsdecode(uri)
        if "\0" in uri:
            raise InvalidArgumentError(f"{uri!r} holds a null character")
        scheme, rest = paths.split_uri(uri)
        scope = Scope(ALIASES.get(scheme, scheme), rest.partition("/")[0] if scheme else "")
        try:
            filesystem = self.filesystem(scope)
        except OpError as error:
            raise error if error.uri else error.locate("resolve", uri) from error.__cause__
        return filesystem, filesystem.translate_name(uri)

    def filesystem(self, scope: Scope) -> HostedFilesystem:
        """Give a scope's filesystem. Scopes with equal options share one."""
        plugin = self._plugin(scope.scheme)
        factory = self._load(scope.scheme, plugin)
        if () in plugin.instances:  # It has no options, so nothing can have changed.
            return plugin.instances[()]
        options = self.options(scope)
        key = tuple(options.values())
        with plugin.lock:
            if key not in plugin.instances:
                plugin.instances[key] = _start(scope.scheme, factory, options)
            return plugin.instances[key]

    def options(self, scope: Scope) -> Options:
        """Give a scope's options as all the sources have them now."""
        declared = getattr(self.factory(scope.scheme), "declared_options", ())
        return merge_options(scope, declared, self._configured, self.schemes)

    def factory(self, scheme: str) -> Factory:
        """Give a scheme's factory, importing it if needed."""
        return self._load(scheme, self._plugin(scheme))

    def source(self, scheme: str) -> Source:
        """Tell where a scheme comes from, without loading it."""
        return self._plugin(scheme).source

    def schemes(self) -> list[str]:
        """Give every known scheme, loaded or not, without the aliases."""
        self._discover()
        return sorted(self._plugins)

    def flush_caches(self) -> None:
        """Empty the caches of every filesystem made so far."""
        for plugin in list(self._plugins.values()):
            for filesystem in list(plugin.instances.values()):
                filesystem.flush_caches()

    def close(self) -> None:
        """Clean up every filesystem made so far. The next use makes a new one."""
        for plugin in list(self._plugins.values()):
            _release(plugin)

    def settings(self) -> Settings:
        """Give what ``register`` and ``configure`` have set."""
        return Settings(dict(self._registered), self._configured)

    def adopt(self, settings: Settings) -> None:
        """Repeat another registry's ``register`` and ``configure`` calls."""
        with self._lock:
            for scheme, factory in settings.factories.items():
                if self._registered.get(scheme) is not factory:
                    self.register(scheme, factory, replace=True)
            self._configured = self._configured | settings.configured

    def _plugin(self, scheme: str) -> _Plugin:
        if scheme not in self._plugins:
            self._discover()
        if plugin := self._plugins.get(scheme):
            return plugin
        known = ", ".join(sorted({*self._plugins, *ALIASES} - {""}))
        raise UnimplementedError(
            f"no filesystem serves the scheme {scheme!r}; the known ones are {known}. S3 and GCS "
            "need the extras tensorvfs[s3] and tensorvfs[gcs]; for another, install its plugin or "
            "call tensorvfs.register_filesystem"
        )

    def _discover(self) -> None:
        with self._lock:
            if not self._has_discovered:
                for scheme, source in discovery.installed().items():
                    self._plugins.setdefault(scheme, _Plugin(source))
                self._has_discovered = True

    def _load(self, scheme: str, plugin: _Plugin) -> Factory:
        if plugin.factory is None:
            try:
                factory = plugin.source.load()
            except Exception as error:
                raise _load_failure(scheme, plugin.source, error) from error
            validation.check_factory(scheme, factory)
            plugin.factory = factory
        return plugin.factory


def _load_failure(scheme: str, source: Source, error: Exception) -> OpError:
    if (
        isinstance(error, ImportError)
        and source.origin == "built-in"
        and scheme in discovery.EXTRAS
    ):
        extra = discovery.EXTRAS[scheme]
        return UnimplementedError(f"{scheme}:// needs the extra tensorvfs[{extra}] ({error})")
    return UnimplementedError(
        f"the plugin for {scheme}://, {source.origin}, failed to load: "
        f"{type(error).__name__}: {error}"
    )


def _start(scheme: str, factory: Factory, options: Options) -> HostedFilesystem:
    try:
        plugin = factory(options)
    except TRANSLATED as error:
        failure = translate(error)
        raise failure from failure.__cause__
    except Exception as error:
        name = validation.plugin_name(factory)
        raise InternalError(
            f"plugin {name} failed to start: {type(error).__name__}: {error}"
        ) from error
    validation.check_filesystem(scheme, factory, plugin)
    if options and not plugin.options:
        plugin.options = options  # Its __init__ need not have called ours.
    filesystem = HostedFilesystem(scheme, plugin)
    filesystem.init()
    return filesystem


def _release(plugin: _Plugin) -> None:
    with plugin.lock:
        instances, plugin.instances = plugin.instances, {}
    for filesystem in instances.values():
        with suppress(OpError):  # One plugin's failure must not keep the others from cleaning up.
            filesystem.cleanup()


default_registry = Registry()
