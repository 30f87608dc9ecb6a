"""Checks of a plugin against the contract, made before any user relies on it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence

from tensorvfs.filesystem_api import Filesystem, Guarantees, Option, ReadHints, paths
from tensorvfs.filesystem_api.errors import InvalidArgumentError
from tensorvfs.filesystem_api.filesystem import CONTRACT_VERSION, OPERATIONS, REQUIRED_OPERATIONS
from tensorvfs.loader.layered import Layered

_NEEDED_FOR = {"atomic_rename": "rename_file", "conditional_writes": "new_atomic_file"}


def plugin_name(factory: object) -> str:
    """Return the name that messages call a factory by."""
    if isinstance(factory, Layered):
        return str(factory)
    named = factory if hasattr(factory, "__qualname__") else type(factory)
    return f"{named.__module__}.{named.__qualname__}"


def check_scheme(scheme: str) -> None:
    """Check that a name can start a URI."""
    if not paths.SCHEME.fullmatch(scheme):
        raise InvalidArgumentError(
            f"{scheme!r} is not a scheme: use a letter, then letters, digits and + - . _"
        )


def check_factory(scheme: str, factory: object) -> None:
    """Check all that can be known without calling the factory."""
    faults: list[str] = []
    if isinstance(factory, Layered):
        faults += (fault for layer in factory.classes for fault in _class_faults(layer))
    elif not callable(factory):
        faults.append("it must be a Filesystem subclass, or a function that makes a filesystem")
    elif not _accepts(factory, ("options",), {}):
        faults.append("it must take one argument, the options")
    if isinstance(factory, type):
        faults += _class_faults(factory)
    else:
        faults += _version_faults(factory)
    declared = getattr(factory, "declared_options", ())
    if not isinstance(declared, Sequence) or not all(isinstance(each, Option) for each in declared):
        faults.append("declared_options must be a list of Option objects")
    _refuse(scheme, factory, faults)


def check_filesystem(scheme: str, factory: object, filesystem: object) -> None:
    """Check what a factory made."""
    faults = [] if type(filesystem) is factory else _class_faults(type(filesystem))
    if isinstance(filesystem, Filesystem):
        faults += _declaration_faults(filesystem)
    _refuse(scheme, factory, faults)


def _refuse(scheme: str, factory: object, faults: list[str]) -> None:
    if faults:
        raise InvalidArgumentError(
            f"plugin {plugin_name(factory)} cannot serve {scheme}://: {'; '.join(faults)}"
        )


def _version_faults(plugin: object) -> list[str]:
    version = getattr(plugin, "contract_version", 1)
    if type(version) is int and 1 <= version <= CONTRACT_VERSION:
        return []
    return [f"its contract_version is {version!r}, and this tensorvfs serves {CONTRACT_VERSION}"]


def _class_faults(plugin: type) -> list[str]:
    if not issubclass(plugin, Filesystem):
        return [f"{plugin.__name__} is not a subclass of tensorvfs.filesystem_api.Filesystem"]
    faults = _version_faults(plugin)
    for name in OPERATIONS:
        method, default = inspect.getattr_static(plugin, name), getattr(Filesystem, name)
        if method is default:
            if name in REQUIRED_OPERATIONS:
                faults.append(f"it lacks the required operation {name}")
        elif not callable(getattr(plugin, name)):
            faults.append(f"{name} is not callable")
        elif inspect.iscoroutinefunction(method):
            faults.append(f"{name} is async, and operations are plain functions")
        elif inspect.isfunction(method):
            expected = inspect.signature(default).parameters.values()
            positional = tuple(each.name for each in expected if each.kind != each.KEYWORD_ONLY)
            keywords = {each.name: None for each in expected if each.kind == each.KEYWORD_ONLY}
            if not _accepts(method, positional, keywords):
                arguments = ", ".join([*positional, *(f"{each}=..." for each in keywords)])
                faults.append(f"{name} must take ({arguments})")
    return faults


def _declaration_faults(filesystem: Filesystem) -> list[str]:
    guarantees: object = filesystem.guarantees
    hints: object = filesystem.read_hints
    if not isinstance(guarantees, Guarantees) or not isinstance(hints, ReadHints):
        return ["guarantees must be a Guarantees, and read_hints a ReadHints"]
    faults = [
        f"it declares {guarantee} but lacks {operation}"
        for guarantee, operation in _NEEDED_FOR.items()
        if getattr(guarantees, guarantee)
        and getattr(type(filesystem), operation) is getattr(Filesystem, operation)
    ]
    if hints.piece_size < 1 or hints.parallelism < 1 or hints.max_gap < 0:
        faults.append(f"{hints} is out of range")
    return faults


def _accepts(
    function: Callable[..., object], positional: tuple[str, ...], keywords: dict[str, None]
) -> bool:
    try:
        inspect.signature(function).bind(*positional, **keywords)
    except TypeError:
        return False
    except ValueError:  # Native code may have no signature to check.
        pass
    return True
