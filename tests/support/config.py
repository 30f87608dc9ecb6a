"""A config file that lasts for one test."""

import os

import pytest


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Call it with text or bytes to make that the config file. It gives the file's path."""
    path = tmp_path / "settings" / "config.toml"
    path.parent.mkdir()
    saves = 0

    def save(content):
        nonlocal saves
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        saves += 1
        os.utime(path, (saves, saves))  # Two saves may fall within one tick of the disk's clock.
        monkeypatch.setenv("TENSORVFS_CONFIG", str(path))
        return path

    return save
