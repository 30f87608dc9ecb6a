"""Writes a new plugin package."""

from __future__ import annotations

import re
from importlib import resources
from pathlib import Path
from string import Template

from tensorvfs.errors import AlreadyExistsError, InvalidArgumentError
from tensorvfs.loader import discovery

_NAME = re.compile(r"[a-z][a-z0-9]*(?:-[a-z0-9]+)*")
_FILES = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "plugin.py": "tensorvfs_$identifier.py",
    "test_conformance.py": "tests/test_conformance.py",
}


def write_package(scheme: str, parent: Path) -> Path:
    """Create the folder ``tensorvfs-SCHEME`` with a plugin that works, and give it."""
    if not _NAME.fullmatch(scheme):
        raise InvalidArgumentError(
            f"{scheme!r} cannot name a scheme and a package: start with a letter, "
            "and use lower-case letters, digits and single hyphens"
        )
    if scheme in {*discovery.built_in(), *discovery.ALIASES}:
        raise InvalidArgumentError(f"{scheme}:// is built in; choose another name")
    folder = parent / f"tensorvfs-{scheme}"
    if folder.exists():
        raise AlreadyExistsError("it exists, and is left as it is", uri=str(folder))
    words = {
        "scheme": scheme,
        "identifier": scheme.replace("-", "_"),
        "title": scheme.title().replace("-", ""),
    }
    templates = resources.files(__package__) / "template"
    for template, name in _FILES.items():
        text = (templates / f"{template}.in").read_text(encoding="utf-8")
        target = folder / Template(name).substitute(words)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(Template(text).substitute(words), encoding="utf-8")
    return folder
