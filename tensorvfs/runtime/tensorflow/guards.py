"""Turns into errors the steps by which TensorFlow and Keras would lose a model and say nothing.

Two of Keras's saves do not pass the model through TensorFlow's filesystems, so we cannot carry them
out. Keras is not patched: each guard knows the save by a step that we do see, and by its caller.
"""

from __future__ import annotations

import os
import re
import sys
import traceback
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import paths
from tensorvfs.filesystem_api.errors import (
    FailedPreconditionError,
    IsADirectory,
    NotADirectory,
    NotFoundError,
    UnimplementedError,
)

_ADVICE = "save as .keras or as one .weights.h5, or save locally and copy the result"
_with_local_folder: set[str] = set()
"""The schemes that a local folder is known to be named after. Only then is each ``id`` watched."""


class UnreadStateFiles:
    """The folders whose ``checkpoint`` file TensorFlow has failed to read.

    It takes any such failure for a new run, trains from step 0, and saves over ``ckpt-1``.
    """

    def __init__(self) -> None:
        self._failures: dict[str, str] = {}

    @contextmanager
    def watching(self, uri: str, *, is_read: bool = False) -> Iterator[None]:
        """Note how a step on a file ends. Only a restore, or an absent state, clears a failure."""
        if not uri.endswith("/checkpoint"):
            yield
            if is_read and self._failures and _caller("tensorflow", "restore"):
                self._failures.pop(_folder(uri), None)
            return
        try:
            yield
        except (NotFoundError, IsADirectory, NotADirectory):
            self._failures.pop(_folder(uri), None)
            raise
        except Exception as error:
            self._failures[_folder(uri)] = getattr(error, "message", None) or repr(error)
            raise

    def refuse_change(self, uri: str) -> None:
        """Raise if a file lies in such a folder, or in the one that a save makes there."""
        if self._failures:
            folder = _folder(uri)
            home = _folder(folder) if re.search(r"_temp(_[0-9a-f]+)?$", folder) else folder
            if failure := self._failures.get(folder) or self._failures.get(home):
                raise FailedPreconditionError(
                    f"TensorFlow could not read this folder's state file ({failure}), so it may "
                    "have started afresh, and would now overwrite the checkpoints there; restart "
                    "the job, or restore with a new CheckpointManager",
                    uri=uri,
                )


def _folder(uri: str) -> str:
    return paths.split(paths.clean(uri))[0]


def guard_against_local_folders(schemes: Collection[str]) -> None:
    """Notice a URI being taken for a local path, whose first folder is then named ``s3:``."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.mkdir":
            scheme, colon, rest = os.fsdecode(arguments[0]).partition(":")
            if colon and rest[:2] in ("", "//") and scheme in schemes:
                _refuse_legacy_h5(schemes)
                _with_local_folder.add(scheme)
                _warn_of_new_folder(scheme)
        elif _with_local_folder and event == "builtins.id":
            # HDF5 opens files unseen, but h5py first files the handle of their settings by its id.
            caller = sys._getframe().f_back
            if caller and caller.f_globals.get("__name__") == "h5py._hl.files":
                _refuse_legacy_h5(schemes)

    sys.addaudithook(audit)


def warn_of_local_folder(scheme: str) -> None:
    """A folder that is there already is not made again, so the audit hook has to be told."""
    if os.path.isdir(f"{scheme}:"):
        _with_local_folder.add(scheme)
        warnings.warn(
            f"there is a local folder named '{scheme}:'; what a program writes to {scheme}:// "
            "without TensorFlow lands there, so move it away",
            stacklevel=1,
        )


def _refuse_legacy_h5(schemes: Collection[str]) -> None:
    saver = _caller("keras", "save_model_to_hdf5")
    target = str(saver.f_locals.get("filepath")) if saver else ""
    scheme, is_uri, _ = target.partition(":/")  # A pathlib.Path has dropped the second slash.
    if is_uri and scheme in schemes:
        raise UnimplementedError(
            f"Keras would write this .h5 file to a local folder named '{scheme}:', and not to "
            f"{scheme}://; {_ADVICE}"
        )


def _warn_of_new_folder(scheme: str) -> None:
    # Many programs make such a folder, and then write through TensorFlow all the same.
    warnings.warn(
        f"a local folder named '{scheme}:' is being made: only TensorFlow's own functions, such as "
        f"tf.io.gfile, reach {scheme}://",
        stacklevel=1,
    )


def refuse_shard_map(location: Location) -> None:
    """Stop ``save_weights(max_shard_size=...)``, which uploads its JSON and deletes its shards."""
    if location.name.endswith("weights.json") and _caller("keras", "save_weights_only"):
        raise UnimplementedError(
            f"Keras would upload this list of shards, but not the shards; {_ADVICE}",
            uri=location.uri,
        )


def _caller(package: str, function: str) -> FrameType | None:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == function and module.startswith(f"{package}."):
            return frame
    return None
