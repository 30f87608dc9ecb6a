"""What is known of each scheme, found without letting one plugin's failure hide the others."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field

from tensorvfs.filesystem_api.errors import OpError
from tensorvfs.loader import discovery
from tensorvfs.loader.configuration import OptionScope
from tensorvfs.loader.registry import Registry
from tensorvfs.loader.unpackaged import NativePlugin


@dataclass
class SchemeSummary:
    """A row of ``tvfs plugins``."""

    scheme: str
    source: str
    version: str | None
    writable: bool | None = None
    guarantees: list[str] = field(default_factory=list)
    error: str | None = None


def summarize(registry: Registry, scheme: str) -> SchemeSummary:
    """Start a scheme's filesystem, to see what it declares or why it cannot start."""
    provider = registry.provider(scheme)
    summary = SchemeSummary(scheme, provider.origin, provider.version)
    try:
        filesystem = registry.filesystem(OptionScope(scheme))
    except OpError as error:
        summary.error = str(error)
    else:
        summary.writable = filesystem.implements("new_writable_file")
        summary.guarantees = [name for name, held in asdict(filesystem.guarantees).items() if held]
    return summary


def problems(registry: Registry) -> list[str]:
    """Return the faults that belong to no working scheme, and so would pass unnoticed."""
    found = [str(failure) for failure in registry.load_configured_plugins()]
    for plugin in registry.settings().unpackaged:
        if isinstance(plugin, NativePlugin) and (report := plugin.describe_skipped(registry)):
            found.append(report)
    for scheme, provider in discovery.installed().items():
        winner = registry.provider(discovery.ALIASES.get(scheme, scheme))
        if winner != provider:
            found.append(f"{provider.origin} is not used: {scheme}:// is taken by {winner.origin}")
    config, known = registry.configuration().file, registry.schemes()
    found += (
        f"{config.path} has a table for {scope}, but no plugin serves that scheme"
        for scope in config.options
        if scope.scheme not in known and not discovery.fsspec_backend(scope.scheme)
    )
    return found
