"""A scheme that is made of layers over a place in another filesystem."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pkgutil import resolve_name
from typing import Any, TypeAlias

from tensorvfs.filesystem_api import Filesystem, FilesystemWrapper, Option, Options, paths
from tensorvfs.filesystem_api.errors import InvalidArgumentError

Layer: TypeAlias = str | type[FilesystemWrapper]
Resolver: TypeAlias = Callable[[str, Mapping[str, Any]], tuple[Filesystem, str]]
"""Takes a URI, and options that override those of its scheme."""

_BUILT_IN = {
    "cache": "tensorvfs.plugins.layers.cache:CacheLayer",
    "read_only": "tensorvfs.plugins.layers.views:ReadOnlyLayer",
}
_ROOTED = "tensorvfs.plugins.layers.views:RootedLayer"
_NAMES_AN_ACCOUNT = re.compile("profile|anonymous|credential|role")


@dataclass(frozen=True)
class Layered:
    """Stands in for a factory. The layers are listed from the inside out, and share options.

    Any other option of the scheme is one of the wrapped scheme's, which makes it a remote of its
    own: it stands on a filesystem with that endpoint or account.
    """

    wraps: str
    layers: tuple[Layer, ...] = ()

    def __str__(self) -> str:
        names = [getattr(layer, "__name__", str(layer)) for layer in self.layers]
        return f"{', '.join(names) or 'view'} of {self.wraps}"

    @cached_property
    def classes(self) -> list[type[FilesystemWrapper]]:
        return [_layer_class(layer) for layer in self.layers]

    @property
    def declared_options(self) -> list[Option]:
        return [option for layer in self.classes for option in layer.declared_options]

    def wrapped_uri(self, authority: str) -> str:
        return self.wraps + (authority or "/") if self._wraps_a_scheme else self.wraps

    @property
    def _wraps_a_scheme(self) -> bool:
        return paths.is_uri(self.wraps) and self.wraps.endswith("://")

    def overrides(self, options: Options) -> dict[str, Any]:
        """Return the values that are set for the wrapped filesystem."""
        own = {option.name for option in self.declared_options}
        return {
            name: value
            for name, value in options.items()
            if name not in own and options.describe(name).source != "default"
        }

    def without_inherited(self, options: Options) -> Options:
        """Leave out the options that the wrapped scheme decides."""
        names = [*(option.name for option in self.declared_options), *self.overrides(options)]
        kept = Options(options.declared[name] for name in names)
        for name in names:
            if (source := options.describe(name).source) != "default":
                kept = kept.updated({name: options[name]}, source)
        return kept

    def find_inner(
        self, authority: str, options: Options, resolve: Resolver
    ) -> tuple[Filesystem, str | None]:
        """Return the wrapped filesystem, and the root in it unless a whole scheme is wrapped."""
        inner, root = resolve(self.wrapped_uri(authority), self.overrides(options))
        return inner, None if self._wraps_a_scheme else root

    def build(self, inner: Filesystem, root: str | None, options: Options) -> Filesystem:
        """Stack the layers on ``inner``."""
        for layer in self.classes:
            inner = layer(inner, options)
        if root is None:
            return FilesystemWrapper(inner, options)
        rooted: Filesystem = resolve_name(_ROOTED)(inner, options, root=root)
        return rooted


def overridden(options: Options, overrides: Mapping[str, Any]) -> Options:
    """Apply a remote's values. If it names an account, no part of another is left to win."""
    account = {
        name
        for name, option in options.declared.items()
        if option.secret or _NAMES_AN_ACCOUNT.search(name)
    }
    unset = {} if account.isdisjoint(overrides) else dict.fromkeys(account)
    return options.updated({**unset, **overrides})


def _layer_class(layer: Layer) -> type[FilesystemWrapper]:
    found: object = layer
    if isinstance(layer, str) and (layer in _BUILT_IN or ":" in layer):
        try:
            found = resolve_name(_BUILT_IN.get(layer, layer))
        except Exception as error:
            raise InvalidArgumentError(
                f"layer {layer!r} failed to load: {type(error).__name__}: {error}"
            ) from error
    if isinstance(found, type) and issubclass(found, FilesystemWrapper):
        return found
    raise InvalidArgumentError(
        f"{layer!r} is not a layer; use {', '.join(_BUILT_IN)}, "
        "or 'module:Class' for a subclass of FilesystemWrapper"
    )
