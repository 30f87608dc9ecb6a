"""The conformance suite for filesystem plugins, and a filesystem that fails on purpose."""

from tensorvfs.testing.conformance import FilesystemConformance, Report, check_filesystem
from tensorvfs.testing.faults import Crash, FaultyFilesystem

__all__ = ["Crash", "FaultyFilesystem", "FilesystemConformance", "Report", "check_filesystem"]
