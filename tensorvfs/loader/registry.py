"""The registry: which plugin serves a scheme."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

from tensorvfs.base.forks import ForkSafeLock, Origin
from tensorvfs.filesystem_api import Filesystem, Option, Options, bandwidth, paths
from tensorvfs.filesystem_api.errors import (
    AlreadyExistsError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    UnimplementedError,
)
from tensorvfs.loader import discovery, validation
from tensorvfs.loader.configuration import (
    PROCESS,
    PROCESS_OPTIONS,
    ConfigFile,
    Configuration,
    OptionScope,
    read_config,
)
from tensorvfs.loader.discovery import ALIASES, SYNONYMS, Factory, Provider
from tensorvfs.loader.hosted import HostedFilesystem
from tensorvfs.loader.layered import Layered, overridden
from tensorvfs.loader.plugin import Plugin
from tensorvfs.loader.unpackaged import UnpackagedPlugin, find_plugin, is_module_name
from tensorvfs.loader.uris import refuse_mangled_uri, uri_text

loading: ContextVar[tuple[Registry, UnpackagedPlugin] | None] = ContextVar("loading", default=None)
"""While an unpackaged plugin runs: the registry that it is for, and the plugin."""
_Overrides: TypeAlias = Mapping[str, Any] | None


@dataclass(frozen=True)
class Registration:
    """One call of ``register``. Its ``id`` survives pickling, as a factory's identity may not."""

    factory: Factory = field(compare=False)
    id: bytes = field(default_factory=partial(os.urandom, 8))


@dataclass(frozen=True)
class Settings:
    """What a program loaded, registered and was configured with, to repeat in another process."""

    owner: tuple[bytes, Origin]
    unpackaged: tuple[UnpackagedPlugin, ...]
    registrations: dict[str, Registration]
    configuration: Configuration


class Registry:
    """Maps schemes to filesystems. The package uses ``default_registry``; tests make their own.

    A scheme is looked for among the built-in and registered ones, then in the config file, then
    in entry points, then in fsspec's registry.
    """

    def __init__(self) -> None:
        self._id = os.urandom(8)
        self._lock = ForkSafeLock()
        self._loading_lock = ForkSafeLock()
        self._own = {scheme: Plugin(scheme, each) for scheme, each in discovery.built_in().items()}
        self._found: dict[str, Plugin] = {}
        self._fronts: dict[Layered, Plugin] = {}
        """The layers that the config file has put in front of those."""
        self._installed: dict[str, Provider] | None = None
        self._registrations: dict[str, Registration] = {}
        self._unpackaged: dict[str, UnpackagedPlugin] = {}
        self._configured_plugins: dict[str, OpError | None] = {}
        self._configured: dict[OptionScope, dict[str, Any]] = {}
        self._adopted: Settings | None = None
        self._extending: set[str] = set()
        self._flush_callbacks: list[Callable[[], object]] = []

    def register(self, scheme: str, factory: Factory, *, replace: bool = False) -> None:
        """Serve ``scheme://`` with the filesystems that ``factory(options)`` makes."""
        self._register(ALIASES.get(scheme, scheme), Registration(factory), replace)

    def unregister(self, scheme: str) -> None:
        """Forget a scheme and its settings. One that is built in or installed starts afresh."""
        scheme = ALIASES.get(scheme, scheme)
        with self._lock:
            old = self._own.pop(scheme, None) or self._found.pop(scheme, None)
            if old is None:
                raise NotFoundError(f"scheme {scheme!r} is not registered")
            self._registrations.pop(scheme, None)
            self._fronts = {
                key: each for key, each in self._fronts.items() if each.scheme != scheme
            }
            self._unpackaged = {
                name: plugin
                for name, plugin in self._unpackaged.items()
                if is_module_name(name) or self._serves(plugin)
            }
            self._configured = {
                scope: values
                for scope, values in self._configured.items()
                if scope.scheme != scheme
            }
            if provider := discovery.built_in().get(scheme):
                self._own[scheme] = Plugin(scheme, provider)
        old.release()

    def load_plugin(
        self, file_or_module: paths.PathLike, schemes: Mapping[str, str] | None = None
    ) -> None:
        """Load a file, a module or a library that has schemes, unless that was done before."""
        name = (
            file_or_module if isinstance(file_or_module, str) else os.path.abspath(file_or_module)
        )
        self._run(find_plugin(os.fsdecode(name), schemes))

    def configure(self, target: str | None = None, /, **options: Any) -> None:
        """Set options for a scheme, a bucket or, with no target, the process. None unsets one."""
        scope = PROCESS if target is None else OptionScope.parse(target)
        declared = PROCESS_OPTIONS if target is None else self._declared_options(scope.scheme)
        try:
            parsed = Options(declared).updated(options)
        except InvalidArgumentError as error:
            raise error.locate("configure", target and str(scope)) from None
        with self._lock:
            old = self._configured.get(scope, {})
            values = {name: value for name, value in old.items() if name not in options}
            values |= {name: parsed[name] for name in options if options[name] is not None}
            self._configured = self._configured | {scope: values}
        if target is None:
            _limit_bandwidth(self.configuration())
        self._retire_unused()

    def resolve(
        self, uri: paths.PathLike, overrides: _Overrides = None, via: tuple[str, ...] = ()
    ) -> tuple[Filesystem, str]:
        """Return the filesystem that serves a URI or local path, and the path within it."""
        uri = uri_text(uri)
        if "\0" in uri:
            raise InvalidArgumentError(f"{uri!r} holds a null character")
        if not paths.is_uri(uri):
            refuse_mangled_uri(uri, self._is_scheme)
        try:
            filesystem = self.filesystem(_scope_of(uri), overrides, via)
        except OpError as error:
            raise error if error.uri else error.locate("resolve", uri) from error.__cause__
        return filesystem, filesystem.translate_name(uri)

    def filesystem(
        self, scope: OptionScope, overrides: _Overrides = None, via: tuple[str, ...] = ()
    ) -> HostedFilesystem:
        """Return a scope's filesystem, for the layered schemes ``via``. Equal options share one."""
        if scope.scheme in via:
            raise InvalidArgumentError(f"a scheme wraps itself: {' > '.join([*via, scope.scheme])}")
        plugin = self._plugin(self._served_as(scope.scheme))
        if not overrides and (sole := plugin.sole_instance):
            return sole
        _limit_bandwidth(configuration := self.configuration())
        options, config = self.options(scope, overrides, configuration), configuration.file
        on_start = None if overrides and not via else self._retire_unused
        resolve = partial(self.resolve, via=(*via, scope.scheme))
        plugin.has_layers |= bool(config.layers)
        filesystem = plugin.filesystem(options, scope.authority, resolve, on_start)
        if layers := self._layers(scope, config):
            with self._lock:
                front = self._fronts.setdefault(layers, Plugin(scope.scheme, _configured(layers)))
            inner = filesystem, ""
            filesystem = front.filesystem(options, "", lambda *_: inner, on_start)
            filesystem.calls.scheme = f"{scope.scheme} layers"  # Or each byte would count twice.
        return filesystem

    def _layers(self, scope: OptionScope, config: ConfigFile) -> Layered | None:
        """Return the layers that the config file puts in front of a scheme's own filesystem."""
        for each in reversed(scope.widest_first()):
            for scheme in (scope.scheme, self._layered_as(scope.scheme)):
                if (layers := config.layers.get(each._replace(scheme=scheme))) is not None:
                    return Layered(f"{scope.scheme}://", layers) if layers else None
        return None

    def options(
        self,
        scope: OptionScope,
        overrides: _Overrides = None,
        configuration: Configuration | None = None,
    ) -> Options:
        """Give a scope's options as all the sources, and a remote that wraps it, have them now."""
        if overrides and "endpoint" in overrides:  # A bucket's settings are another server's.
            scope = OptionScope(scope.scheme)
        factory, declared = self.factory(scope.scheme), self._declared_options(scope.scheme)
        family = [self._served_as(scope.scheme), scope.scheme]
        configuration = configuration or self.configuration()
        options = configuration.options(scope, declared, self.schemes, family)
        if overrides:
            options = overridden(options, overrides)
        if self._is_s3_through_s3fs(scope.scheme):
            s3 = self.options(scope._replace(scheme="s3"), None, configuration)
            options = discovery.with_s3_settings(options, s3)
        return factory.without_inherited(options) if isinstance(factory, Layered) else options

    def _served_as(self, scheme: str) -> str:
        """Give the scheme whose settings and filesystems a synonym shares, while both are ours."""
        main = SYNONYMS.get(scheme)
        is_ours = main and self.origin(scheme) == self.origin(main) == "built-in"
        return main if main and is_ours else scheme

    def _is_s3_through_s3fs(self, scheme: str) -> bool:
        return scheme == "s3a" and not self.origin("s3a") and self.origin("s3") == "built-in"

    def _layered_as(self, scheme: str) -> str:
        """Return the scheme whose layers apply too, since it reaches the same files."""
        return "s3" if self._is_s3_through_s3fs(scheme) else self._served_as(scheme)

    def _declared_options(self, scheme: str, via: tuple[str, ...] = ()) -> list[Option]:
        """A scheme also takes the options of its layers, and of the scheme that it wraps."""
        factory = self.factory(scheme)
        declared = {option.name: option for option in getattr(factory, "declared_options", ())}
        for scope, layers in self._config_file().layers.items():
            if self._served_as(scope.scheme) in (scheme, self._layered_as(scheme)):
                declared |= {each.name: each for each in Layered("", layers).declared_options}
        if isinstance(factory, Layered) and scheme not in via:
            with suppress(UnimplementedError):  # It is reported when the scheme is used.
                wrapped = _scope_of(factory.wraps).scheme
                for option in self._declared_options(wrapped, (*via, scheme)):
                    declared.setdefault(option.name, replace(option, environment=()))
        return list(declared.values())

    def configuration(self) -> Configuration:
        """Return all the sources of options as they are now."""
        own = Configuration.of_this_process(self._configured)
        return self._adopted.configuration.over(own) if self._adopted else own

    def _config_file(self) -> ConfigFile:
        """As ``configuration().file``, without going through all of the environment."""
        return (
            self._adopted.configuration.file.over(read_config()) if self._adopted else read_config()
        )

    def factory(self, scheme: str) -> Factory:
        """Return a scheme's factory, importing it if needed."""
        return self._plugin(scheme).factory

    def provider(self, scheme: str) -> Provider:
        """Tell where a scheme comes from, without loading it."""
        return self._plugin(scheme).provider

    def origin(self, scheme: str) -> str | None:
        """Tell what has a scheme now, if anything has. fsspec only fills gaps, so it has none."""
        own = self._own.get(scheme)
        provider = own.provider if own else self._offered().get(scheme)
        return provider.origin if provider else None

    def schemes(self) -> list[str]:
        """Return every scheme, loaded or not, but for the aliases and fsspec's."""
        self.load_configured_plugins()
        return sorted({*self._own, *self._offered()})

    def load_configured_plugins(self) -> list[OpError]:
        """Load each plugin that the config file lists, once, and give the failures."""
        names = self._config_file().plugins
        with self._loading_lock:
            for name in names:
                if name not in self._configured_plugins:
                    self._configured_plugins[name] = None
                    try:
                        self.load_plugin(name)
                    except OpError as error:
                        self._configured_plugins[name] = error
            return [failure for name in names if (failure := self._configured_plugins[name])]

    def keep(self, plugin: UnpackagedPlugin) -> None:
        """Count a running plugin as loaded for what it added above the loader, such as a format."""
        self._extending.add(plugin.origin)

    def on_flush(self, callback: Callable[[], object]) -> None:
        """Have ``flush_caches`` call this too, for a cache that is kept above the loader."""
        self._flush_callbacks.append(callback)

    def flush_caches(self) -> None:
        """Empty the caches of every filesystem made so far."""
        for callback in self._flush_callbacks:
            callback()
        for plugin in self._plugins():
            for filesystem in list(plugin.instances.values()):
                filesystem.flush_caches()

    def close(self) -> None:
        """Clean up every filesystem made so far. The next use makes a new one."""
        for plugin in self._plugins():
            plugin.release()

    def settings(self) -> Settings:
        """Return what another process needs to see the same schemes, with the same options."""
        self.load_configured_plugins()
        unpackaged = tuple(self._unpackaged.values())
        in_use = {
            plugin.scheme: getattr(plugin.factory, "declared_options", ())
            for plugin in self._plugins()
            if plugin.instances
        }
        configuration = self.configuration().with_customary(in_use)
        return Settings(self._owner, unpackaged, dict(self._registrations), configuration)

    def adopt(self, settings: Settings) -> None:
        """Take on another registry's settings. Doing it again costs only a comparison."""
        if settings == self._adopted or settings.owner == self._owner:
            return
        with self._loading_lock:
            for plugin in settings.unpackaged:
                self._run(plugin)
            for scheme, registration in settings.registrations.items():
                if self._registrations.get(scheme) != registration:
                    self._register(scheme, registration, replace=True)
            self._adopted = settings

    @property
    def _owner(self) -> tuple[bytes, Origin]:
        return self._id, Origin()  # A forked copy goes its own way.

    def _retire_unused(self) -> None:
        """Let go of the filesystems that the options, from any source, no longer lead to."""

        plugins = [each for each in self._plugins() if each.instances and not each.sole_instance]
        if not plugins:
            return
        configuration = self.configuration()
        # A remote is loaded, but not yet started, when the filesystem under it starts.
        loaded = [each for each in self._plugins() if each.is_loaded and not each.sole_instance]
        in_force: dict[str, list[Options]] = {each.scheme: [] for each in (*plugins, *loaded)}
        for scope in {
            *map(OptionScope, in_force),
            *configuration.configured,
            *configuration.file.options,
        }:
            if self._served_as(scope.scheme) in in_force:
                with suppress(OpError):  # It is reported when the scope is used.
                    for scheme, options in self._stack(scope, configuration):
                        in_force.setdefault(scheme, []).append(options)
        # Each round frees the layers that stand on what the last one retired.
        while sum(plugin.retire_all_but(in_force[plugin.scheme]) for plugin in plugins):
            for callback in self._flush_callbacks:
                callback()

    def _stack(
        self,
        scope: OptionScope,
        configuration: Configuration,
        overrides: _Overrides = None,
        via: tuple[str, ...] = (),
    ) -> Iterator[tuple[str, Options]]:
        """Return the options of a scope, and of every filesystem that it may stand on."""
        factory, options = self.factory(scope.scheme), self.options(scope, overrides, configuration)
        yield self._served_as(scope.scheme), options
        if isinstance(factory, Layered) and scope.scheme not in via:
            wrapped = _scope_of(factory.wrapped_uri(scope.authority))
            scopes = {wrapped, *configuration.configured, *configuration.file.options}
            for each in scopes if (passed := factory.overrides(options)) else ():
                if each.scheme == wrapped.scheme:
                    yield from self._stack(each, configuration, passed, (*via, scope.scheme))

    def _register(self, scheme: str, registration: Registration, replace: bool) -> None:
        factory = registration.factory
        validation.check_scheme(scheme)
        validation.check_factory(scheme, factory)
        running = loading.get()
        origin = running[1].origin if running else f"registered ({validation.plugin_name(factory)})"
        with self._lock:
            old = self._own.get(scheme)
            if old and not replace and not (running and old.provider.origin == origin):
                owner = old.provider.origin
                raise AlreadyExistsError(
                    f"scheme {scheme!r} is taken: {owner}; pass replace=True to take it"
                )
            self._own[scheme] = Plugin(scheme, Provider(origin, lambda: factory))
            if running:
                self._registrations.pop(scheme, None)  # Running the plugin repeats it.
            else:
                self._registrations[scheme] = registration
        if old:
            old.release()

    def _run(self, plugin: UnpackagedPlugin) -> None:
        with self._loading_lock:
            if self._unpackaged.get(plugin.name) != plugin:
                token = loading.set((self, plugin))
                try:
                    plugin.run(self)
                finally:
                    loading.reset(token)
                if plugin.must_serve and not self._serves(plugin):
                    raise plugin.failure(
                        "it never calls tensorvfs.register_filesystem or register_format"
                    )
                self._unpackaged[plugin.name] = plugin

    def _serves(self, plugin: UnpackagedPlugin) -> bool:
        """Tell whether a scheme still comes from a plugin, or something else did."""
        origins = [each.provider.origin for each in list(self._own.values())]
        return plugin.origin in origins or plugin.origin in self._extending

    def _plugins(self) -> list[Plugin]:
        with self._lock:
            return [*self._fronts.values(), *self._found.values(), *self._own.values()]

    def _plugin(self, scheme: str) -> Plugin:
        own = self._own.get(scheme)
        if own is None or not (scheme == "file" or own.instances):  # One of them may replace it.
            self.load_configured_plugins()
        if plugin := self._own.get(scheme):
            return plugin
        provider = self._offered().get(scheme) or discovery.fsspec_backend(scheme)
        if provider is None:
            self._installed = None  # It may have been installed since we last looked.
            provider = self._offered().get(scheme)
        if provider is None:
            raise self._unknown(scheme)
        with self._lock:
            if scheme not in self._found or self._found[scheme].provider != provider:
                self._found[scheme] = Plugin(scheme, provider)
            return self._found[scheme]

    def _offered(self) -> dict[str, Provider]:
        installed = self._installed
        if installed is None:
            installed = self._installed = discovery.replaceable() | discovery.installed()
        defined = self._config_file().schemes
        return installed | {scheme: _configured(layered) for scheme, layered in defined.items()}

    def _is_scheme(self, name: str) -> bool:
        return name in ALIASES or name in self.schemes() or bool(discovery.fsspec_backend(name))

    def _unknown(self, scheme: str) -> OpError:
        if OptionScope(scheme) in (config := self._config_file()).layers:
            return UnimplementedError(
                f'[{scheme}] in {config.path} needs a line such as wraps = "s3://bucket/models"'
            )
        known = ", ".join(sorted({*self.schemes(), *ALIASES} - {""}))
        failures = "".join(f". Also, {failure}" for failure in self.load_configured_plugins())
        return UnimplementedError(
            f"no filesystem serves the scheme {scheme!r}; the known ones are {known}, and "
            "fsspec's. S3, GCS and Azure need the extras tensorvfs[s3], [gcs] and [azure]; for "
            f"another, install its plugin or call tensorvfs.register_filesystem{failures}"
        )


default_registry = Registry()


def _limit_bandwidth(configuration: Configuration) -> None:
    bandwidth.limit = configuration.process_options()["bwlimit"]


def _configured(layered: Layered) -> Provider:
    return Provider(f"config file ({layered})", lambda: layered)


def _scope_of(uri: str) -> OptionScope:
    scheme, rest = paths.split_uri(uri)
    return OptionScope(ALIASES.get(scheme, scheme), rest.partition("/")[0] if scheme else "")
