"""Plugins that no package installs: a Python file, a module by name, or a native library."""

from __future__ import annotations

import os
import re
import sys
import warnings
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pkgutil import resolve_name
from types import ModuleType
from typing import Protocol

from tensorvfs.filesystem_api import paths
from tensorvfs.filesystem_api.errors import (
    TRANSLATED,
    AlreadyExistsError,
    InvalidArgumentError,
    translate,
)
from tensorvfs.loader import validation
from tensorvfs.loader.discovery import ALIASES, Factory

_LIBRARY_NAME = re.compile(r"\.(so(\.\d+)*|dylib|dll)$")
_LOAD = "tensorvfs.plugins.native:load"
_PAIR = rf"(?:{paths.SCHEME.pattern})?=[^=,/]*"
_WITH_NAMES = re.compile(rf"(.+?):({_PAIR}(?:,\s*{_PAIR})*)", re.DOTALL)
_LARGEST_TO_TRAVEL = 4 << 20
"""A library goes along with each task for a worker. A larger one has to be there already."""


class Schemes(Protocol):
    """The part of the registry that a plugin adds its schemes to."""

    def origin(self, scheme: str) -> str | None: ...
    def factory(self, scheme: str) -> Factory: ...
    def register(self, scheme: str, factory: Factory) -> None: ...


def is_module_name(name: str) -> bool:
    """Tell ``package.module`` from a file, by the name alone."""
    is_file = name.endswith(".py") or _LIBRARY_NAME.search(name)
    return not is_file and all(part.isidentifier() for part in name.split("."))


@dataclass(frozen=True)
class UnpackagedPlugin:
    """A file travels with its text, so that a worker on another machine can run it too."""

    name: str
    code: bytes | None = field(default=None, repr=False)

    @classmethod
    def find(cls, name: str) -> UnpackagedPlugin:
        """Read a file, or just note a module's name."""
        if is_module_name(name):
            return cls(name)
        path = os.path.abspath(os.path.expanduser(name))
        try:
            with open(path, "rb") as file:
                return cls(path, file.read())
        except OSError as error:
            raise translate(error).locate("load the plugin", path) from error

    @property
    def origin(self) -> str:
        return f"plugin {self.name}"

    @property
    def must_serve(self) -> bool:
        """Whether running it registers a scheme. A module may have run before we asked."""
        return self.code is not None

    def run(self, registry: Schemes) -> None:
        """Import it, which is when it registers its schemes."""
        try:
            if self.code is None:
                import_module(self.name)
            else:
                self._run_file(self.code)
        except (Exception, SystemExit) as error:
            raise self.failure(self._describe(error)) from error

    def failure(self, reason: str) -> InvalidArgumentError:
        return InvalidArgumentError(reason, operation="load the plugin", uri=self.name)

    def _run_file(self, code: bytes) -> None:
        # The name is the same in every process, so that its classes pickle, and hides no module.
        module = ModuleType(f"tensorvfs_plugin_{zlib.crc32(os.fsencode(self.name)):08x}")
        module.__file__ = self.name
        sys.modules[module.__name__] = module
        exec(compile(code, self.name, "exec", dont_inherit=True), vars(module))

    def _describe(self, error: BaseException) -> str:
        if isinstance(error, ModuleNotFoundError) and error.name == self.name:
            return f"no such module; to load a file, give its path, such as ./{self.name}.py"
        import traceback

        frames = traceback.walk_tb(error.__traceback__)
        lines = [f"line {n}: " for frame, n in frames if frame.f_code.co_filename == self.name]
        return f"{''.join(lines[-1:])}{type(error).__name__}: {error}"


@dataclass(frozen=True, kw_only=True)
class NativePlugin(UnpackagedPlugin):
    """A shared library that exports ``TF_InitPlugin``."""

    path: str
    new_names: tuple[tuple[str, str], ...]

    @property
    def origin(self) -> str:
        return f"native plugin {self.path}"

    @property
    def must_serve(self) -> bool:
        return False

    def run(self, registry: Schemes) -> None:
        """Serve each scheme whose name is free. Whoever gives new names knows of the others."""
        factories, new_names = self._factories(), dict(self.new_names)
        for scheme, name in new_names.items():
            if scheme not in factories:
                raise self.failure(f"it has no scheme {scheme!r}, only {', '.join(factories)}")
            validation.check_scheme(name)
            if rival := self._rival(registry, name):
                raise AlreadyExistsError(f"{name}:// is taken by {rival}", uri=self.path)
        names = {scheme: new_names.get(scheme, scheme) for scheme in factories}
        if len(set(names.values())) < len(names):
            raise self.failure("two of its schemes would have the same name")
        skipped = self.skipped(registry)
        serving = {name: factories[s] for s, name in names.items() if s not in skipped}
        for name, factory in serving.items():
            if registry.origin(name) != self.origin or registry.factory(name) is not factory:
                registry.register(name, factory)
        if not new_names and (report := self.describe_skipped(registry)):
            warnings.warn(report, stacklevel=1)

    def skipped(self, registry: Schemes) -> dict[str, str]:
        """Return the schemes that it does not serve, each with the reason."""
        reasons = {}
        for scheme in self._factories().keys() - dict(self.new_names):
            if rival := self._rival(registry, scheme):
                reasons[scheme] = rival
            elif not paths.SCHEME.fullmatch(scheme):
                reasons[scheme] = "no valid name"
        return reasons

    def describe_skipped(self, registry: Schemes) -> str | None:
        if not (skipped := sorted(self.skipped(registry).items())):
            return None
        listed = ", ".join(f"{scheme}:// ({reason})" for scheme, reason in skipped)
        advice = f"for another name, add :{skipped[-1][0]}=NAME to its path"
        return f"{self.origin} does not serve {listed}; {advice}"

    def _rival(self, registry: Schemes, scheme: str) -> str | None:
        origin = registry.origin(ALIASES.get(scheme, scheme))
        return origin if origin != self.origin else None

    def _factories(self) -> dict[str, Factory]:
        try:
            return dict(resolve_name(_LOAD)(self.path, self.code))
        except TRANSLATED as error:
            failure = translate(error).locate("load the plugin", self.path)
            raise failure from failure.__cause__


def find_plugin(name: str, schemes: Mapping[str, str] | None = None) -> UnpackagedPlugin:
    """Tell what a name is: a module, a Python file, or a library, as in ``io.so:s3=tfs3``."""
    new_names = {}
    if match := _WITH_NAMES.fullmatch(name):
        name = match[1]
        new_names = dict(pair.strip().split("=") for pair in match[2].split(","))
    new_names |= schemes or {}
    if not _LIBRARY_NAME.search(name):
        plugin = UnpackagedPlugin.find(name)
        if not (plugin.code or b"").startswith(b"\x7fELF"):
            if new_names:
                raise plugin.failure("only a native plugin's schemes can be given other names")
            return plugin
    path = os.path.abspath(os.path.expanduser(name))
    code = None
    if not os.path.isfile(path) or os.path.getsize(path) <= _LARGEST_TO_TRAVEL:
        code = UnpackagedPlugin.find(path).code
    pairs = tuple(sorted(new_names.items()))
    suffix = ",".join(map("=".join, pairs))
    return NativePlugin(f"{path}:{suffix}" if pairs else path, code, path=path, new_names=pairs)
