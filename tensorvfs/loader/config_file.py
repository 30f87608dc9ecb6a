"""The user's TOML configuration file."""

from __future__ import annotations

import os
from functools import lru_cache
from typing import Any

from tensorvfs.filesystem_api.errors import InvalidArgumentError, translate

VARIABLE = "TENSORVFS_CONFIG"


def config_path() -> str:
    """Give the file that ``TENSORVFS_CONFIG`` names, or the one in the user's config folder."""
    if named := os.environ.get(VARIABLE):
        return os.path.expanduser(named)
    import platformdirs

    return os.path.join(platformdirs.user_config_dir("tensorvfs", appauthor=False), "config.toml")


def read_config() -> tuple[str, dict[str, Any]]:
    """Give the file's path and content, parsing it again only when it has changed."""
    path = config_path()
    try:
        found = os.stat(path)
        return path, _parse(path, (found.st_ino, found.st_size, found.st_mtime_ns))
    except OSError as error:
        # A service account often cannot enter the home folder that it inherited.
        if not os.environ.get(VARIABLE) and not os.path.exists(path):
            return path, {}
        raise translate(error).locate("read the config file", path) from error


@lru_cache(maxsize=1)
def _parse(path: str, identity: tuple[int, int, int]) -> dict[str, Any]:
    import tomllib

    try:
        with open(path, encoding="utf-8-sig") as file:
            return tomllib.loads(file.read())
    except UnicodeDecodeError as error:
        raise InvalidArgumentError("the config file must be saved as UTF-8", uri=path) from error
    except tomllib.TOMLDecodeError as error:
        raise InvalidArgumentError(
            f"the config file is not valid TOML: {error}", uri=path
        ) from error
