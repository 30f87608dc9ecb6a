"""What a check is, and the assertions that checks are written with."""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from tensorvfs.errors import OpError, UnimplementedError

if TYPE_CHECKING:
    from tensorvfs.testing.trial import Trial

CheckFunction: TypeAlias = Callable[["Trial"], None]

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 120
_brief.maxlist = _brief.maxdict = _brief.maxset = 16


class Violation(AssertionError):
    """The filesystem broke a rule."""


class Doubt(Exception):
    """The filesystem may have broken a rule. Only its author can tell."""


class NotApplicable(Exception):
    """There is nothing here to try the rule on."""


@dataclass(frozen=True)
class Check:
    """One rule of the contract, and the function that tries it."""

    name: str
    """What selects it."""
    operations: tuple[str, ...]
    rule: str
    run: CheckFunction
    writes: bool = False
    guarantee: str | None = None
    """The rule binds only a filesystem that declares this."""
    needs: str | None = None
    """The rule binds only a filesystem that has this optional operation."""


class Topic(list[Check]):
    """The checks of one part of the contract."""

    def __init__(self, *, writes: bool = False, needs: str | None = None) -> None:
        super().__init__()
        self._writes, self._needs = writes, needs

    def check(
        self, *operations: str, guarantee: str | None = None, writes: bool | None = None
    ) -> Callable[[CheckFunction], CheckFunction]:
        """Add a function as a check of some operations. Its docstring is the rule."""

        def add(function: CheckFunction) -> CheckFunction:
            rule = " ".join((inspect.getdoc(function) or function.__name__).split())
            changes_files = self._writes if writes is None else writes
            conditions = changes_files, guarantee, self._needs
            self.append(Check(function.__name__, operations, rule, function, *conditions))
            return function

        return add


def require(condition: object, otherwise: str) -> None:
    """Assert in a way that ``python -O`` does not remove."""
    if not condition:
        raise Violation(otherwise)


def same(found: object, expected: object, what: str) -> None:
    """Require that ``what`` turned out as expected."""
    if found != expected:
        raise Violation(f"{what} is {_brief.repr(found)}, not {_brief.repr(expected)}")


@contextmanager
def raises(kind: type[OpError], what: str) -> Iterator[list[OpError]]:
    """Require that the block raises ``kind``. The list then holds the error."""
    caught: list[OpError] = []
    try:
        yield caught
    except kind as error:
        caught.append(error)
    except (UnimplementedError, Violation, NotApplicable):
        raise
    except Exception as error:
        raise Violation(
            f"{what} raised {type(error).__name__} ({error}), not {kind.__name__}"
        ) from error
    else:
        raise Violation(f"{what} succeeded, where {kind.__name__} is due")
