"""What the tools' results share. They know nothing of how they are shown."""

from __future__ import annotations

from dataclasses import fields
from functools import singledispatch
from typing import Any

from tensorvfs.base.secrets import hide_secrets


@singledispatch
def as_page(result: object) -> str:
    """Return a result as HTML. ``checkpoint.report.pages`` registers a page for each kind."""
    raise NotImplementedError(f"{type(result).__name__} has no page")


def repr_without_secrets(result: Any) -> str:
    """As a dataclass's ``repr``, with the passwords and signatures in its URIs hidden."""
    shown = (f"{each.name}={_hidden(getattr(result, each.name))!r}" for each in fields(result))
    return f"{type(result).__name__}({', '.join(shown)})"


def _hidden(value: object) -> object:
    if isinstance(value, list):
        return list(map(_hidden, value))
    return hide_secrets(value) if isinstance(value, str) else value
