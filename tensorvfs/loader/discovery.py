"""Where plugins come from. They are known by name, and imported only when used."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pkgutil import resolve_name
from typing import Any, NoReturn, TypeAlias

from tensorvfs.filesystem_api import Filesystem, Options
from tensorvfs.filesystem_api.errors import AlreadyExistsError
from tensorvfs.loader.layered import Layered

Factory: TypeAlias = Callable[[Options], Filesystem] | Layered

ENTRY_POINT_GROUP = "tensorvfs.filesystems"
ALIASES = {"": "file", "gcs": "gs"}
SYNONYMS = {"abfs": "az", "abfss": "az"}
"""Unlike an alias, each of these can have settings, or a plugin, of its own."""
EXTRAS = {"s3": "s3", "gs": "gcs"}
"""The extra of this package that a built-in scheme needs."""

_BUILT_IN = {
    "file": "tensorvfs.plugins.local:LocalFilesystem",
    "memory": "tensorvfs.plugins.memory:MemoryFilesystem",
    "s3": "tensorvfs.plugins.s3:S3Filesystem",
    "gs": "tensorvfs.plugins.gcs:GCSFilesystem",
}
_REPLACEABLE = {
    "http": "tensorvfs.plugins.web:HTTPFilesystem",
    "https": "tensorvfs.plugins.web:HTTPSFilesystem",
    **dict.fromkeys(("az", *SYNONYMS), "tensorvfs.plugins.azure:AzureFilesystem"),
}
_FSSPEC = "tensorvfs.plugins.fsspec"


@dataclass(frozen=True)
class Provider:
    """A way to get a scheme's factory."""

    origin: str
    load: Callable[[], Any] = field(compare=False)
    version: str | None = None


def built_in() -> dict[str, Provider]:
    """Return the schemes that ship with the package, and that only ``replace=True`` can take."""
    return _shipped(_BUILT_IN)


def replaceable() -> dict[str, Provider]:
    """Return the schemes that ship with the package, but yield to any other plugin."""
    return _shipped(_REPLACEABLE)


def installed() -> dict[str, Provider]:
    """Return the schemes that installed packages offer through entry points."""
    from importlib.metadata import entry_points

    providers: dict[str, Provider] = {}
    for point in entry_points(group=ENTRY_POINT_GROUP):
        package, version = (point.dist.name, point.dist.version) if point.dist else ("?", None)
        provider = Provider(f"package {package} ({point.value})", point.load, version)
        if rival := providers.get(point.name):
            provider = Provider(f"{rival.origin} and {provider.origin}", _refuse_to_choose)
        providers[point.name] = provider
    return providers


def fsspec_backend(scheme: str) -> Provider | None:
    """Return the provider of a scheme that fsspec's registry knows."""
    bridge = resolve_name(_FSSPEC)
    if scheme not in bridge.protocols():
        return None
    return Provider("fsspec", partial(bridge.filesystem_class, scheme), bridge.FSSPEC_VERSION)


def with_s3_settings(options: Options, s3: Options) -> Options:
    """Return the options of fsspec's ``s3a://``, which shares the account of ``s3://``."""
    merged: Options = resolve_name(f"{_FSSPEC}.s3a:with_s3_settings")(options, s3)
    return merged


def _shipped(names: dict[str, str]) -> dict[str, Provider]:
    return {
        scheme: Provider("built-in", partial(resolve_name, name)) for scheme, name in names.items()
    }


def _refuse_to_choose() -> NoReturn:
    raise AlreadyExistsError("each claims the scheme; uninstall all but one")
