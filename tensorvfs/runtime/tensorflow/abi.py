"""The layouts of TensorFlow's ``filesystem_interface.h``, at ABI 0."""

from __future__ import annotations

from ctypes import (
    Structure,
    c_bool,
    c_int,
    c_int64,
    c_size_t,
    c_void_p,
)

# Each table lists the methods of ``Operations`` in TensorFlow's order. None is an empty slot.
FILESYSTEM_TABLE = (
    "init",
    "cleanup",
    "new_random_access_file",
    "new_writable_file",
    "new_appendable_file",
    "new_read_only_memory_region_from_file",
    "create_dir",
    "recursively_create_dir",
    "delete_file",
    "delete_dir",
    "delete_recursively",
    "rename_file",
    "copy_file",
    "path_exists",
    None,  # paths_exist: TensorFlow then calls path_exists for each.
    "stat",
    "is_directory",
    "get_file_size",
    "translate_name",
    "get_children",
    "get_matching_paths",
    "flush_caches",
    # Versions differ from here on: 2.16 has six slots for transactions before the five for options.
    # None of them calls these, and each fills the rest of a short table with empty slots.
)
READER_TABLE = ("cleanup", "read")
WRITER_TABLE = ("cleanup", "append", "tell", "flush", "sync", "close")
REGION_TABLE = ("cleanup", "region_data", "region_length")
TABLES = (FILESYSTEM_TABLE, READER_TABLE, WRITER_TABLE, REGION_TABLE)

WITHOUT_STATUS = {"init_plugin", "cleanup", "flush_caches", "region_data", "region_length"}
"""Every other operation has a ``TF_Status`` as its last argument."""


class Table(Structure):
    _fields_ = (("abi", c_int), ("api", c_int), ("size", c_size_t), ("slots", c_void_p))


class PluginOps(Structure):
    _fields_ = (("scheme", c_void_p), ("tables", Table * len(TABLES)))


class PluginInfo(Structure):
    _fields_ = (
        ("num_schemes", c_size_t),
        ("ops", c_void_p),
        ("allocate", c_void_p),
        ("free", c_void_p),
    )


class FileStatistics(Structure):
    _fields_ = (("length", c_int64), ("mtime_nsec", c_int64), ("is_directory", c_bool))
