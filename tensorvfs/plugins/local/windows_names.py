"""The names that Windows refuses, or takes for another file. A store's keys can hold any."""

from __future__ import annotations

import inspect
import ntpath
import re
from collections.abc import Callable
from functools import wraps
from typing import Any

from tensorvfs.filesystem_api import WRITING_OPERATIONS, Filesystem
from tensorvfs.filesystem_api.errors import InvalidArgumentError, NotFoundError
from tensorvfs.filesystem_api.filesystem import OPERATIONS

_DEVICE = re.compile(r"(CON|PRN|AUX|NUL|(COM|LPT)[1-9¹²³]|CONIN\$|CONOUT\$) *(\..*)?", re.I | re.S)
_FORBIDDEN = re.compile(r'[\0-\x1f<>:"\\|?*]')
_DRIVE = re.compile("[A-Za-z]:")
_NAMING_OPERATIONS = ("format_uri", "canonical_path", "is_root")


def unusable_name(path: str) -> str | None:
    """Return why Windows would refuse a path, or take it for another, if it would."""
    drive, rest = ntpath.splitdrive(path)
    if drive.endswith(":") and rest[:1] not in ("", "/"):
        return f"Windows would take {path!r} for a name on the drive {drive}"
    for name in rest.split("/"):
        if found := _FORBIDDEN.search(name):
            return f"Windows allows no {found[0]!r} in a name such as {name!r}"
        if name.endswith((".", " ")) and name not in (".", ".."):
            return f"Windows would drop the last character of the name {name!r}"
        if _DEVICE.fullmatch(name):
            return f"Windows would take the name {name!r} for a device"
    return None


def check_names(plugin: type[Filesystem]) -> None:
    """Make each operation check its paths. Such a name is never found, and cannot be created."""
    for name in OPERATIONS:
        if name in vars(plugin):
            setattr(plugin, name, _checking(name, getattr(plugin, name)))


def _checking(name: str, operation: Callable[..., Any]) -> Callable[..., Any]:
    parameters = list(inspect.signature(operation).parameters)
    creates = name in WRITING_OPERATIONS and not name.startswith("delete")

    def checked(parameter: str, value: Any) -> Any:
        if parameter not in ("path", "source", "target"):
            return value
        if name not in _NAMING_OPERATIONS and (reason := unusable_name(value)):
            is_new = creates and parameter != "source"
            raise (InvalidArgumentError if is_new else NotFoundError)(reason)
        # The host finds "C:" above "C:/file". Windows would take it for a working directory.
        return f"{value}/" if _DRIVE.fullmatch(value) else value

    @wraps(operation)
    def call(*arguments: Any, **keywords: Any) -> Any:
        keywords = {parameter: checked(parameter, value) for parameter, value in keywords.items()}
        return operation(*map(checked, parameters, arguments), **keywords)

    return call
