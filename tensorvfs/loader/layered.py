"""A scheme that is made of layers over a place in another filesystem."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pkgutil import resolve_name
from typing import TypeAlias

from tensorvfs.filesystem_api import Filesystem, FilesystemWrapper, Option, Options, paths
from tensorvfs.filesystem_api.errors import InvalidArgumentError

Layer: TypeAlias = str | type[FilesystemWrapper]
Resolver: TypeAlias = Callable[[str], tuple[Filesystem, str]]

_BUILT_IN = {
    "cache": "tensorvfs.plugins.layers.cache:CacheLayer",
    "read_only": "tensorvfs.plugins.layers.read_only:ReadOnlyLayer",
}
_ROOTED = "tensorvfs.plugins.layers.rooted:RootedLayer"


@dataclass(frozen=True)
class Layered:
    """Stands in for a factory. The layers are listed from the inside out, and share options."""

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

    def find_inner(self, authority: str, resolve: Resolver) -> tuple[Filesystem, str | None]:
        """Give the wrapped filesystem, and the root in it unless a whole scheme is wrapped."""
        if paths.is_uri(self.wraps) and self.wraps.endswith("://"):
            return resolve(self.wraps + (authority or "/"))[0], None
        return resolve(self.wraps)

    def build(self, inner: Filesystem, root: str | None, options: Options) -> Filesystem:
        """Stack the layers on ``inner``."""
        for layer in self.classes:
            inner = layer(inner, options)
        if root is None:
            return FilesystemWrapper(inner, options)
        rooted: Filesystem = resolve_name(_ROOTED)(inner, options, root=root)
        return rooted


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
