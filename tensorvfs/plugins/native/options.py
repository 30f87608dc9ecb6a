"""A native plugin's options as ours, and the started filesystem that has them.

``HOST_OPTIONS`` are those by which the user speaks for the plugin.
"""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from types import GenericAlias
from typing import Any

from tensorvfs.base import filesystem_abi as abi
from tensorvfs.base.forks import ForkSafeLock
from tensorvfs.filesystem_api import (
    ByteSize,
    Filesystem,
    Option,
    Options,
    ReadHints,
    RemoteFilesystem,
    paths,
)
from tensorvfs.filesystem_api.errors import InternalError, InvalidArgumentError, UnimplementedError
from tensorvfs.filesystem_api.options import looks_secret
from tensorvfs.plugins.native.handles import Handle
from tensorvfs.plugins.native.tables import Allocator, Table, Tables

GUARANTEES = {
    "atomic_rename": "The plugin's rename replaces its target in one step.",
    "atomic_put": "The plugin stores a file whole, when it is synced or closed.",
    "real_directories": "The plugin refuses a missing parent, and a path through a file.",
    "pinned_reads": "A file that is replaced while it is open keeps its old bytes.",
}
HOST_OPTIONS = (
    *(Option(name, bool, False, description) for name, description in GUARANTEES.items()),
    Option("has_hosts", bool, True, "The first name in a URI is a host or a bucket."),
    Option("read_size", ByteSize, ReadHints().piece_size, "The most to read at once.", minimum=1),
    Option("parallelism", int, ReadHints().parallelism, "Reads in flight.", minimum=1),
    Option(
        "unused_operations",
        list[str],
        [],
        "Operations of the plugin to treat as null.",
        choices=tuple(name for name in abi.FILESYSTEM_TABLE if name not in ("init", "cleanup")),
    ),
)
_TYPES = (int, float, str)
"""By ``type_tag``. A buffer is text, which can hold any bytes in the way that a path can."""
_INTEGER_BOUND = 1 << 63


@dataclass(frozen=True, kw_only=True)
class PluginOption(Option):
    """An option that the plugin lists. Its ``default`` is the value that it had then."""

    key: str
    """The plugin's own name for it, which need not be fit for a variable or a keyword."""
    type_tag: int

    def _parse(self, value: Any) -> Any:
        # Each option is an array in the table, so one that has a single value may take several.
        is_array = isinstance(value, list | tuple)
        option = replace(self, type=_list_of(self.type_tag)) if is_array else self
        return Option._parse(option, value)


def read_options(filesystem: Handle, allocator: Allocator) -> list[PluginOption]:
    """Ask a plugin for its options as they are now."""
    if "get_filesystem_configuration" not in filesystem.table:
        return []
    array, count = ctypes.c_void_p(), ctypes.c_int()
    filesystem.call("get_filesystem_configuration", ctypes.byref(array), ctypes.byref(count))
    if not array.value:
        return []
    listed = (abi.Option * max(count.value, 0)).from_address(array.value)
    options = [_take_option(each, allocator) for each in listed]
    allocator.free(array.value)
    return options


def write_options(
    filesystem: Handle, allocator: Allocator, values: list[tuple[PluginOption, Any]]
) -> None:
    """Set some options: together, if the plugin can do that."""
    with ExitStack() as loans:
        structs = [_lend_option(option, value, allocator, loans) for option, value in values]
        if structs and "set_filesystem_configuration" in filesystem.table:
            array = allocator.lend(b"".join(structs), loans)
            filesystem.call("set_filesystem_configuration", array, len(structs))
        else:
            for each in structs:
                filesystem.call("set_filesystem_configuration_option", allocator.lend(each, loans))


def _list_of(type_tag: int) -> Any:
    return GenericAlias(list, _TYPES[type_tag])


def _take_option(option: abi.Option, allocator: Allocator) -> PluginOption:
    key = allocator.take_text(option.name)
    value = abi.OptionValue.from_address(option.value) if option.value else None
    if not key or value is None or value.count < 0 or value.type_tag not in range(len(_TYPES)):
        raise InternalError(f"the plugin lists an option, {key!r}, that lacks a name or a type")
    tag = value.type_tag
    items = (abi.OptionItem * value.count).from_address(value.items) if value.items else ()
    values = [_take_item(item, _TYPES[tag], allocator) for item in items]
    allocator.free(value.items)
    allocator.free(option.value)
    name = re.sub(r"\W", "_", key).lower()
    if any(name == taken.name for taken in HOST_OPTIONS):
        name = f"plugin_{name}"
    kind = _list_of(tag) if len(values) > 1 else _TYPES[tag]
    return PluginOption(
        name,
        kind,
        values if len(values) > 1 else next(iter(values), None),
        allocator.take_text(option.description),
        minimum=-_INTEGER_BOUND if _TYPES[tag] is int else None,
        maximum=_INTEGER_BOUND - 1 if _TYPES[tag] is int else None,
        secret=looks_secret(Option(name, kind)),  # The table has no way to say so.
        per_file=bool(option.per_file),
        key=key,
        type_tag=tag,
    )


def _take_item(item: abi.OptionItem, kind: type, allocator: Allocator) -> Any:
    if kind is str:  # Some count the closing null.
        return allocator.take_text(item.buffer.start, max(item.buffer.length, 0)).removesuffix("\0")
    return item.integer if kind is int else item.real


def _lend_option(option: PluginOption, value: Any, allocator: Allocator, loans: ExitStack) -> bytes:
    def lend_text(text: str) -> int:
        return allocator.lend(os.fsencode(text) + b"\0", loans)

    def as_item(each: Any) -> abi.OptionItem:
        if isinstance(each, str):
            return abi.OptionItem(buffer=abi.Buffer(lend_text(each), len(os.fsencode(each))))
        return abi.OptionItem(real=each) if isinstance(each, float) else abi.OptionItem(each)

    values = value if isinstance(value, list) else [] if value is None else [value]
    items = allocator.lend(b"".join(bytes(as_item(each)) for each in values), loans)
    held = allocator.lend(bytes(abi.OptionValue(option.type_tag, len(values), items)), loans)
    return bytes(
        abi.Option(lend_text(option.key), lend_text(option.description), option.per_file, held)
    )


class Session:
    """A started ``TF_Filesystem`` with its options: the one way from a path to the plugin's code.

    A forked child starts the plugin again, since its threads did not come along.
    """

    def __init__(self, tables: Tables, start: Callable[[], Handle], options: Options) -> None:
        self._tables = tables
        self._start_plugin = start
        self._lock = ForkSafeLock()
        self._take(options)
        self._handle = self._start()

    def close(self) -> None:
        self._handle.release()

    def configure(self, options: Options) -> None:
        old = self._options
        handle = self.handle()
        try:
            self._take(options)
            self._send(handle, options, instead_of=old)
        except BaseException:
            self._take(old)
            raise

    def listed_options(self) -> list[PluginOption]:
        return read_options(self.handle(), self._tables.allocator)

    def handle(self) -> Handle:
        with self._lock:
            if not self._handle.origin.is_here():
                self._handle = self._start()
            return self._handle

    def translate(self, path: str, suffix: str = "") -> bytes:
        """Return the plugin's own name for one of our paths."""
        uri = self.naming.format_uri(self._tables.scheme, path) + suffix
        if "translate_name" not in self.slots:  # TensorFlow's default drops the host.
            return os.fsencode("/" + paths.split_uri(uri)[1].partition("/")[2])
        address = self.handle().call("translate_name", os.fsencode(uri))
        if not address:
            raise InternalError("the plugin's translate_name gave a null pointer")
        return os.fsencode(self._tables.allocator.take_text(address))

    def call(self, operation: str, path: str, *arguments: Any) -> Any:
        handle = self._offering(operation)
        try:
            return handle.call(operation, self.translate(path), *arguments)
        except InvalidArgumentError:
            if "/" in path or not self.naming.is_root(path):
                raise
        # Some plugins know a bucket only by the slash after it.
        return handle.call(operation, self.translate(path, "/"), *arguments)

    def open(self, operation: str, path: str, table: Table) -> Handle:
        is_file = table is not self._tables.region
        return self._offering(operation).open(
            operation, self.translate(path), table, is_file=is_file
        )

    def _offering(self, operation: str) -> Handle:
        if operation not in self.slots:
            raise UnimplementedError(f"the plugin does not offer {operation}")
        return self.handle()

    def _take(self, options: Options) -> None:
        self._options = options
        self.slots = self._tables.filesystem.keys() - options["unused_operations"]
        if options["atomic_rename"] and "rename_file" not in self.slots:
            raise InvalidArgumentError("atomic_rename is set, and the plugin has no rename_file")
        self.naming = RemoteFilesystem() if options["has_hosts"] else Filesystem()

    def _start(self) -> Handle:
        handle = self._start_plugin()
        try:
            self._send(handle, self._options, instead_of=Options(self._options.declared.values()))
        except BaseException:
            handle.release()
            raise
        return handle

    def _send(self, handle: Handle, options: Options, instead_of: Options) -> None:
        changes = [
            (option, options[name])
            for name, option in options.declared.items()
            if isinstance(option, PluginOption) and options[name] != instead_of[name]
        ]
        write_options(handle, self._tables.allocator, changes)
