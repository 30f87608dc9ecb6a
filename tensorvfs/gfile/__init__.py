"""``tf.io.gfile`` on every tensorvfs filesystem: ``from tensorvfs import gfile``.

Names, arguments and error names are TensorFlow's, and the errors are in ``tensorvfs.errors``.
docs/design/files.md lists the deliberate differences.
"""

from tensorvfs.gfile._file import GFile
from tensorvfs.gfile._functions import (
    copy,
    exists,
    get_registered_schemes,
    glob,
    isdir,
    join,
    listdir,
    makedirs,
    mkdir,
    remove,
    rename,
    rmtree,
    stat,
    walk,
)

__all__ = [
    "GFile",
    "copy",
    "exists",
    "get_registered_schemes",
    "glob",
    "isdir",
    "join",
    "listdir",
    "makedirs",
    "mkdir",
    "remove",
    "rename",
    "rmtree",
    "stat",
    "walk",
]
