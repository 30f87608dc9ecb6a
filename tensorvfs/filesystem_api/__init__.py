"""The contract between the host and its plugins. It imports only the standard library."""

from tensorvfs.filesystem_api.declarations import (
    CopyDetails,
    FileStatistics,
    FileVersion,
    Guarantees,
    ReadHints,
    UnfinishedWrite,
)
from tensorvfs.filesystem_api.files import RandomAccessFile, ReadOnlyMemoryRegion, WritableFile
from tensorvfs.filesystem_api.filesystem import Filesystem
from tensorvfs.filesystem_api.options import (
    ByteSize,
    EnvironmentVariable,
    Option,
    Options,
    OptionValue,
)
from tensorvfs.filesystem_api.remote import RemoteFilesystem, refuse_paths_through_files
from tensorvfs.filesystem_api.transactions import Transaction
from tensorvfs.filesystem_api.wrapper import WRITING_OPERATIONS, FilesystemWrapper

__all__ = [
    "WRITING_OPERATIONS",
    "ByteSize",
    "CopyDetails",
    "EnvironmentVariable",
    "FileStatistics",
    "FileVersion",
    "Filesystem",
    "FilesystemWrapper",
    "Guarantees",
    "Option",
    "OptionValue",
    "Options",
    "RandomAccessFile",
    "ReadHints",
    "ReadOnlyMemoryRegion",
    "RemoteFilesystem",
    "Transaction",
    "UnfinishedWrite",
    "WritableFile",
    "refuse_paths_through_files",
]
