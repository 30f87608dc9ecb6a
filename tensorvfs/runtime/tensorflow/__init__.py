"""Our schemes inside real TensorFlow, through its own filesystem plugin interface."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, wraps
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from tensorvfs.base.forks import ForkSafeLock
from tensorvfs.filesystem_api.errors import UnimplementedError
from tensorvfs.loader.discovery import ALIASES
from tensorvfs.loader.registry import default_registry
from tensorvfs.runtime.tensorflow.bridge import Bridge

__all__ = ["Installation", "install"]

_TENSORFLOW_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9.]*")
_SHIM = "tensorvfs.runtime.tensorflow._shim"
_ROOT = Path(__file__).resolve().parents[3]
"""The folder that this copy of the package was imported from."""
_LIBRARIES = {
    "arrow": "pyarrow",
    "dask": "distributed",
    "git": "pygit2",
    "libarchive": "libarchive",
    "sftp": "paramiko",
    "smb": "smbclient",
    **dict.fromkeys(["dbfs", "gist", "github", "jupyter", "webhdfs"], "requests"),
}
"""What each module of ``fsspec.implementations`` needs, which fsspec says only in prose."""
_lock = ForkSafeLock()
_bridge = cache(Bridge)


@dataclass(frozen=True)
class Installation:
    """The result of ``install``: the schemes that are now served, and those that were skipped."""

    served: tuple[str, ...]
    """The schemes that TensorFlow now reaches through tensorvfs."""
    skipped: Mapping[str, str]
    """The schemes that were left alone, each with the reason."""


def install(*schemes: str) -> Installation:
    """Make every scheme that tensorvfs knows, or just those named, work throughout TensorFlow.

    Schemes that TensorFlow has already are left alone, as are fsspec's whose packages are missing.
    Calling this again is harmless, and picks up the schemes registered since.
    """
    for scheme in schemes:
        default_registry.provider(ALIASES.get(scheme, scheme))  # Raises for an unknown one.
    skipped = {}
    # Under ``tvfs run`` this import calls us too, so it has to end before the bridge is made.
    modules = _import_shim(), _import_tensorflow()
    missing_packages = _known_schemes()
    with _lock:
        bridge = _bridge(*modules)
        for scheme in sorted(set(schemes or missing_packages)):
            if scheme in bridge.served():
                continue
            if scheme in bridge.taken():
                skipped[scheme] = "TensorFlow has its own filesystem for it"
            elif not _TENSORFLOW_SCHEME.fullmatch(scheme):
                skipped[scheme] = "TensorFlow takes only letters, digits and dots in a scheme"
            elif package := missing_packages.get(scheme):
                skipped[scheme] = f"fsspec's backend for it needs {package}, which is not installed"
            else:
                bridge.register(scheme)
        return Installation(bridge.served(), skipped)


def tolerate_taken_schemes(tensorflow: Any) -> None:
    """Keep ``import tensorflow_io`` from failing because ``s3`` is served already.

    TensorFlow registers a plugin's free schemes before it complains of the others.
    """
    register = tensorflow.experimental.register_filesystem_plugin

    @wraps(register)
    def register_what_is_free(plugin_location: str) -> None:
        with suppress(tensorflow.errors.AlreadyExistsError):
            register(plugin_location)

    tensorflow.experimental.register_filesystem_plugin = register_what_is_free


def _known_schemes() -> dict[str, str | None]:
    """Give each scheme, with the package that has to be installed first if there is one."""
    import fsspec
    from fsspec.registry import known_implementations

    offered = {name: _missing_for(each["class"]) for name, each in known_implementations.items()}
    ready = [*fsspec.registry, *default_registry.schemes(), *filter(None, ALIASES)]
    return offered | dict.fromkeys(ready)


def _missing_for(class_name: str) -> str | None:
    module = class_name.removeprefix("fsspec.implementations.").replace(":", ".").split(".")[0]
    package = _LIBRARIES.get(module) if class_name.startswith("fsspec.") else module
    return package if package and not find_spec(package) else None


def _import_shim() -> ModuleType:
    try:
        return import_module(_SHIM)
    except ModuleNotFoundError as error:
        problem = f"install() needs tensorvfs's small C extension, {_why_no_shim()}"
        raise UnimplementedError(problem) from error
    except ImportError as error:
        problem = f"install() needs tensorvfs's small C extension, which does not load: {error}"
        raise UnimplementedError(problem) from error


def _import_tensorflow() -> ModuleType:
    try:
        return import_module("tensorflow")
    except ImportError as error:
        raise UnimplementedError(f"install() needs TensorFlow ({error})") from error


def _why_no_shim() -> str:
    names = [_SHIM.replace(".", "/") + suffix for suffix in EXTENSION_SUFFIXES]
    for folder in map(Path, sys.path):
        if folder.resolve() != _ROOT and any((folder / name).is_file() for name in names):
            return (
                f"which is in the installed copy, in {folder}, but Python imported the source tree "
                f"in {_ROOT}, which hides that copy: run from another folder, or install with "
                "pip install -e ."
            )
    if (_ROOT / "setup.py").is_file():
        return (
            f"which the source tree in {_ROOT} lacks: build it there with pip install -e ., for "
            "which you may have to install a C compiler and Python's headers"
        )
    return (
        "which was not built: install a C compiler and Python's headers, then install tensorvfs "
        "again (pip install --force-reinstall --no-cache-dir ...)"
    )
