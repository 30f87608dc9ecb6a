"""Calls ``TF_InitPlugin``, checks the tables that it gives, and makes them callable from Python."""

from __future__ import annotations

import ctypes
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from ctypes import CDLL, CFUNCTYPE, PYFUNCTYPE, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from tensorvfs.base import filesystem_abi as abi
from tensorvfs.filesystem_api import errors
from tensorvfs.filesystem_api.errors import FailedPreconditionError, OpError, UnknownError
from tensorvfs.plugins.native.linking import Linked

Outcome: TypeAlias = tuple[Any, OpError | None]
"""What an operation returned, and its error. A short read has both."""

_BY_CODE = {
    kind.error_code: kind
    for name, kind in vars(errors).items()
    if name.endswith("Error") and "error_code" in vars(kind) and kind is not OpError
}

Table: TypeAlias = Mapping[str, Callable[..., Outcome]]
"""The slots that are not null. Each takes a handle's address first, and lets go of the GIL."""

_WORD = ctypes.sizeof(c_void_p)
_MOST_SCHEMES = 1024
_TITLES = ("filesystem", "random-access file", "writable file", "memory region")
_REQUIRED = (("init", "cleanup"), ("cleanup",), ("cleanup",), tuple(abi.REGION_TABLE))
_TABLE_OPENED_BY = {
    "new_random_access_file": 1,
    "new_writable_file": 2,
    "new_appendable_file": 2,
    "new_read_only_memory_region_from_file": 3,
}


class Allocator:
    """A plugin's ``plugin_memory_allocate`` and ``plugin_memory_free``."""

    def __init__(self, allocate: int, free: int) -> None:
        self._allocate = CFUNCTYPE(c_void_p, c_size_t)(allocate)
        self._free = CFUNCTYPE(None, c_void_p)(free)

    def free(self, address: int | None) -> None:
        if address:
            self._free(address)

    def take_text(self, address: int | None, length: int = -1) -> str:
        """Copy a string, and free it. Without a length, a null character ends it."""
        text = os.fsdecode(ctypes.string_at(address, length)) if address else ""
        self.free(address)
        return text

    def take_texts(self, address: int | None, count: int) -> list[str]:
        """Copy an array of strings, and free them and it."""
        strings = (c_void_p * count).from_address(address) if address else ()
        texts = [self.take_text(each) for each in strings]
        self.free(address)
        return texts

    def lend(self, content: bytes, until: ExitStack) -> int:
        """Copy bytes to the plugin's memory for the length of a block."""
        address: int | None = self._allocate(len(content) or 1)
        if not address:
            raise MemoryError
        until.callback(self.free, address)
        ctypes.memmove(address, content, len(content))
        return address


class Statuses:
    """The status functions of one library. They are quick, so they keep the GIL."""

    def __init__(self, library: CDLL) -> None:
        self._new = PYFUNCTYPE(c_void_p)(("TF_NewStatus", library))
        self._delete = PYFUNCTYPE(None, c_void_p)(("TF_DeleteStatus", library))
        self._code = PYFUNCTYPE(c_int, c_void_p)(("TF_GetCode", library))
        self._message = PYFUNCTYPE(c_char_p, c_void_p)(("TF_Message", library))

    def call(self, operation: Callable[..., Any], *arguments: Any) -> Outcome:
        """Call an operation with a fresh status as its last argument."""
        status = self._new()
        try:
            result = operation(*arguments, status)
            if not (code := self._code(status)):
                return result, None
            message = self._message(status).decode(errors="replace").strip()
            return result, _BY_CODE.get(code, UnknownError)(message or f"TF_Code {code}")
        finally:
            self._delete(status)


@dataclass(frozen=True)
class Tables:
    """All that a plugin gives for one scheme."""

    scheme: str
    allocator: Allocator
    filesystem: Table
    reader: Table
    writer: Table
    region: Table


def read_tables(library: Linked) -> list[Tables]:
    """Return each scheme's tables, or refuse the whole plugin."""
    if not hasattr(library.plugin, "TF_InitPlugin"):
        raise FailedPreconditionError("it does not export TF_InitPlugin")
    info = abi.PluginInfo()
    CFUNCTYPE(None, c_void_p)(("TF_InitPlugin", library.plugin))(ctypes.addressof(info))
    for name in ("allocate", "free"):
        if not _is_code(getattr(info, name)):
            raise FailedPreconditionError(f"it gives no plugin_memory_{name}")
    if not (info.ops and 0 < info.num_schemes <= _MOST_SCHEMES):
        raise FailedPreconditionError(
            f"it must give an array of 1 to {_MOST_SCHEMES} schemes, "
            f"and gives {info.num_schemes if info.ops else 'none'}"
        )
    allocator, statuses = Allocator(info.allocate, info.free), Statuses(library.status_library)
    schemes = (abi.PluginOps * info.num_schemes).from_address(info.ops)
    copies = [_copy_scheme(each, allocator, statuses) for each in schemes]
    # A refused plugin keeps its memory: pointers that are wrong may be fatal to free.
    tables = {table.slots for each in schemes for table in each.tables}
    for address in (*tables, *{each.scheme for each in schemes}, info.ops):
        allocator.free(address)
    return copies


def _copy_scheme(ops: abi.PluginOps, allocator: Allocator, statuses: Statuses) -> Tables:
    if not ops.scheme:
        raise FailedPreconditionError("one of its schemes has no name")
    scheme = os.fsdecode(ctypes.string_at(ops.scheme))
    titles = [f"the {title} table of {scheme}://" for title in _TITLES]
    if not ops.tables[0].slots:
        raise FailedPreconditionError(f"{titles[0]} is missing")
    layouts = [_filesystem_layout(ops.tables[0].size // _WORD), *abi.TABLES[1:]]
    tables = [
        _copy_table(table, title, layout, required, statuses) if table.slots else {}
        for table, title, layout, required in zip(
            ops.tables, titles, layouts, _REQUIRED, strict=True
        )
    ]
    for operation, number in _TABLE_OPENED_BY.items():
        if operation in tables[0] and not tables[number]:
            raise FailedPreconditionError(f"it offers {operation}, but {titles[number]} is missing")
    return Tables(scheme, allocator, *tables)


def _filesystem_layout(slots: int) -> Mapping[str, abi.Signature | None]:
    """Return the layout of a table of this size. Sizes in between leave the options' place open."""
    transactions = dict.fromkeys(f"transactions {n}" for n in range(abi.TRANSACTION_SLOTS))
    newer = {**abi.FILESYSTEM_TABLE, **abi.OPTION_SLOTS}
    older = {**abi.FILESYSTEM_TABLE, **transactions, **abi.OPTION_SLOTS}
    if slots >= len(older):
        return older
    return newer if slots == len(newer) else abi.FILESYSTEM_TABLE


def _copy_table(
    table: abi.Table,
    title: str,
    layout: Mapping[str, abi.Signature | None],
    required: tuple[str, ...],
    statuses: Statuses,
) -> Table:
    if table.abi != abi.ABI:
        raise FailedPreconditionError(f"{title} has ABI {table.abi}, and only {abi.ABI} is known")
    if table.size % _WORD or not table.size:
        raise FailedPreconditionError(f"{title} cannot have a size of {table.size} bytes")
    if table.api != abi.API:
        warnings.warn(
            f"{title} has API {table.api}, not {abi.API}, so some operations may go unused",
            stacklevel=1,
        )
    addresses = (c_void_p * min(table.size // _WORD, len(layout))).from_address(table.slots)
    operations = {}
    for (name, slot), address in zip(layout.items(), addresses, strict=False):
        if slot and address:
            if not _is_code(address):
                raise FailedPreconditionError(
                    f"{name} in {title} is neither null nor a function; was the table zeroed?"
                )
            operations[name] = _bind(slot, address, statuses)
    if missing := [name.removeprefix("region_") for name in required if name not in operations]:
        raise FailedPreconditionError(f"{title} lacks {' and '.join(missing)}")
    return operations


def _bind(slot: abi.Signature, address: int, statuses: Statuses) -> Callable[..., Outcome]:
    status = [c_void_p] if slot.has_status else []
    function = CFUNCTYPE(slot.result, c_void_p, *slot.arguments, *status)(address)

    def call_plainly(*arguments: Any) -> Outcome:
        return function(*arguments), None

    return partial(statuses.call, function) if slot.has_status else call_plainly


def _is_code(address: int | None) -> bool:
    """Tell whether an address lies in a loaded library, as garbage hardly ever does."""
    return bool(address and CDLL(None).dladdr(c_void_p(address), (c_void_p * 4)()))
