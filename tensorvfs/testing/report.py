"""The outcome of a run of the conformance suite."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Status: TypeAlias = Literal["native", "default", "unsupported", "failing", "unchecked"]


@dataclass(frozen=True)
class Result:
    """The outcome of checking one rule."""

    operations: tuple[str, ...]
    rule: str
    outcome: Literal["passed", "failed", "warned", "unsupported", "skipped"]
    detail: str = ""
    error: Exception | None = field(default=None, repr=False, compare=False)
    name: str = ""
    """What to pass as one of the ``rules``, to try this one alone."""

    def __str__(self) -> str:
        return f"{', '.join(self.operations)}: {self.rule} {self.detail}".rstrip()


@dataclass(frozen=True)
class Report:
    """What ``check_filesystem`` found."""

    uri: str
    read_only: bool
    results: list[Result]
    _native: frozenset[str] = field(repr=False)
    """The operations that the plugin has its own version of."""

    @property
    def failures(self) -> list[Result]:
        """The rules that were broken."""
        return [result for result in self.results if result.outcome == "failed"]

    @property
    def warnings(self) -> list[Result]:
        """The rules that seem to be broken, which only the plugin's author can decide."""
        return [result for result in self.results if result.outcome == "warned"]

    @property
    def operations(self) -> dict[str, Status]:
        """The verdict on each operation. ``unchecked`` means that there was no way to try it."""
        outcomes: dict[str, set[str]] = {}
        for result in self.results:
            for operation in result.operations:
                outcomes.setdefault(operation, set()).add(result.outcome)
        return {name: self._status(name, outcomes[name]) for name in outcomes}

    def _status(self, operation: str, outcomes: set[str]) -> Status:
        if "failed" in outcomes:
            return "failing"
        if outcomes & {"passed", "warned"}:
            return "native" if operation in self._native else "default"
        return "unsupported" if "unsupported" in outcomes else "unchecked"

    def assert_passed(self) -> None:
        """Raise ``AssertionError`` with every broken rule, if there is one."""
        if failures := self.failures:
            lines = "".join(f"\n- {failure}" for failure in failures)
            raise AssertionError(f"{self.uri} breaks the contract:{lines}") from failures[0].error
