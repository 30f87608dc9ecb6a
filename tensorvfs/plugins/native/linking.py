"""Loads a library and finds TensorFlow's functions for it, making no symbol global.

The system's loader lets the dependencies of one library see each other. So a plugin that lacks
symbols is loaded as a dependency of an empty library, beside those that have them.
"""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from ctypes import CDLL
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tensorvfs.filesystem_api.errors import FailedPreconditionError, UnimplementedError

_FRAMEWORK = "libtensorflow_framework.so.2"
_MISSING_SYMBOL = re.compile(r"undefined symbol: (\w+)")
_linked_paths: set[str] = set()

_MAGIC = b"\x7fELF"
_HEADER = struct.Struct("=24sQQQIHHHHHH")
_SEGMENT = struct.Struct("=IIQQQQQQ")
_ENTRY = struct.Struct("=qQ")
_LOAD, _DYNAMIC, _STACK = 1, 2, 0x6474E551
_NEEDED, _HASH, _STRINGS, _SYMBOLS, _STRINGS_SIZE, _SYMBOL_SIZE, _SONAME = 1, 4, 5, 6, 10, 11, 14
_READ_WRITE = 6
_NULL_SYMBOL = bytes(24)
_EMPTY_HASH = struct.pack("=4I", 1, 1, 0, 0)


class Linked(NamedTuple):
    plugin: CDLL
    status_library: CDLL
    """The one whose ``TF_SetStatus`` the plugin calls, and which must make its statuses."""


def link(path: str, content: bytes | None) -> Linked:
    """Load a library for good: from its file, if that gives ``content``, or else from memory."""
    if content is not None and not _would_give(path, content):
        path = _as_file(content)
    if is_cut_short(path):
        raise FailedPreconditionError("the library is cut short")
    try:
        plugin = _open(path)
        _linked_paths.add(path)
    except OSError as error:
        raise FailedPreconditionError(_explain(str(error).removeprefix(f"{path}: "))) from error
    # The loader looks among the global symbols first.
    libraries = (each for each in (CDLL(None), plugin) if hasattr(each, "TF_SetStatus"))
    return Linked(plugin, next(libraries, None) or CDLL(_stand_ins()))


def _would_give(path: str, content: bytes) -> bool:
    """A file that was rebuilt since it was loaded would give its old code again."""
    return path not in _linked_paths and os.path.isfile(path) and Path(path).read_bytes() == content


def _as_file(content: bytes) -> str:
    """Return a path to bytes in memory. It stays open, since the loader knows a library by name."""
    with open(os.memfd_create("tensorvfs"), "wb", closefd=False) as file:
        file.write(content)
        return f"/proc/self/fd/{file.fileno()}"


def _open(path: str) -> CDLL:
    try:
        return CDLL(path)
    except OSError as error:
        if str(error).startswith(_FRAMEWORK) and not _is_loaded(_FRAMEWORK):
            CDLL(_installed_framework() or _gathering([_stand_ins()], soname=_FRAMEWORK))
            return _open(path)
        if "TF_" not in str(error):
            raise
    # The stand-ins come last. The newest TensorFlow needs them too: it has no logging functions.
    framework = [_FRAMEWORK] if _is_loaded(_FRAMEWORK) else []
    return CDLL(_gathering([path, *framework, _stand_ins()]))


def _gathering(libraries: list[str], soname: str | None = None) -> str:
    return _as_file(empty_library(_stand_ins(), libraries, soname))


def _is_loaded(name: str) -> bool:
    with suppress(OSError):
        return bool(CDLL(name, os.RTLD_NOLOAD))
    return False


def _installed_framework() -> str | None:
    """Find TensorFlow's library without importing its package."""
    spec = find_spec("tensorflow")
    folders = spec.submodule_search_locations or () if spec else ()
    found = (Path(folder, _FRAMEWORK) for folder in folders)
    return next((str(path) for path in found if path.exists()), None)


def _stand_ins() -> str:
    spec = find_spec(f"{__package__}._stand_ins")
    if not (spec and spec.origin):
        raise UnimplementedError(
            "this plugin needs tensorvfs's small C library, which was not built: install a C "
            "compiler, then install tensorvfs again (pip install --force-reinstall --no-cache-dir)"
        )
    return spec.origin


def _explain(problem: str) -> str:
    missing = _MISSING_SYMBOL.search(problem)
    if not (missing and re.search(r"^TF_|tensorflow|tsl|absl", missing[1])):
        return problem
    framework = _installed_framework()
    if framework is None:
        advice = "install the TensorFlow that it was built for"
    elif _is_loaded(_FRAMEWORK):
        advice = f"it was not built for the TensorFlow in {os.path.dirname(framework)}"
    else:
        advice = f"link it with -l:{_FRAMEWORK}"
    return f"it needs TensorFlow's symbol {missing[1]}; {advice}"


# The little of the ELF format that loading a plugin takes


def is_cut_short(path: str) -> bool:
    """Tell a partial download, which the system's loader would map and then crash on."""
    with open(path, "rb") as file:
        header = file.read(_HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(_MAGIC + b"\2"):
        return False  # The loader says what it is instead.
    _, _, _, sections_start, *_, section_size, sections, _ = _HEADER.unpack(header)
    return bool(os.path.getsize(path) < sections_start + sections * section_size)


def empty_library(like: str, needs: Sequence[str], soname: str | None = None) -> bytes:
    """Make a library that only depends on others, for the machine that ``like`` was built for."""
    with open(like, "rb") as file:
        identity, _, _, _, flags, *_ = _HEADER.unpack(file.read(_HEADER.size))
    named = [(_NEEDED, name) for name in needs] + ([(_SONAME, soname)] if soname else [])
    strings, entries = b"\0", []
    for tag, name in named:
        entries.append((tag, len(strings)))
        strings += os.fsencode(name) + b"\0"

    symbols_start = _HEADER.size + 3 * _SEGMENT.size
    hash_start = symbols_start + len(_NULL_SYMBOL)
    entries_start = hash_start + len(_EMPTY_HASH)
    entries += [(_SYMBOLS, symbols_start), (_SYMBOL_SIZE, len(_NULL_SYMBOL)), (_HASH, hash_start)]
    strings_start = entries_start + (len(entries) + 3) * _ENTRY.size
    entries += [(_STRINGS, strings_start), (_STRINGS_SIZE, len(strings)), (0, 0)]

    def segment(kind: int, start: int, end: int, alignment: int) -> bytes:
        size = end - start
        return _SEGMENT.pack(kind, _READ_WRITE, start, start, start, size, size, alignment)

    return b"".join(
        [
            _HEADER.pack(
                identity, 0, _HEADER.size, 0, flags, _HEADER.size, _SEGMENT.size, 3, 0, 0, 0
            ),
            segment(_LOAD, 0, strings_start + len(strings), os.sysconf("SC_PAGE_SIZE")),
            segment(_DYNAMIC, entries_start, strings_start, 8),
            segment(_STACK, 0, 0, 16),  # Without this one it would ask for an executable stack.
            _NULL_SYMBOL,
            _EMPTY_HASH,
            *(_ENTRY.pack(*entry) for entry in entries),
            strings,
        ]
    )
