"""Merges a filesystem's options from all their sources."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tensorvfs.filesystem_api import EnvironmentVariable, Option, Options, paths
from tensorvfs.filesystem_api.errors import InvalidArgumentError
from tensorvfs.loader.config_file import read_config
from tensorvfs.loader.discovery import ALIASES


class Scope(NamedTuple):
    """What a setting applies to: a scheme, or one bucket or host of it."""

    scheme: str
    authority: str = ""

    @classmethod
    def parse(cls, text: str) -> Scope:
        """Read ``s3``, ``s3://`` or ``s3://bucket``."""
        scheme, rest = paths.split_uri(text) if "://" in text else (text, "")
        if "/" in rest.rstrip("/"):
            raise InvalidArgumentError(
                f"options apply to a scheme or a bucket, such as 's3://bucket', not to {text!r}"
            )
        return cls(ALIASES.get(scheme, scheme), rest.rstrip("/"))

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}" if self.authority else self.scheme

    def widest_first(self) -> list[Scope]:
        """Give the scopes whose settings apply to this one."""
        return [Scope(self.scheme), self] if self.authority else [self]


def merge_options(
    scope: Scope,
    declared: Iterable[Option],
    configured: Mapping[Scope, Mapping[str, Any]],
    known_schemes: Callable[[], Iterable[str]],
) -> Options:
    """Give a scope's options. The strongest source wins; within one, a bucket beats its scheme."""
    options = Options(declared)
    sources = [
        *_customary_variables(options.declared.values()),
        *_file_tables(scope),
        *_own_variables(scope.scheme, options, known_schemes),
        *(("configure", configured[each]) for each in scope.widest_first() if each in configured),
    ]
    # Only a winning value is parsed, so a stronger source can always cure a bad weaker one.
    winners = {
        name: (source, value) for source, values in sources for name, value in values.items()
    }
    for name, (source, value) in winners.items():
        try:
            options = options.updated({name: value() if callable(value) else value}, source)
        except (InvalidArgumentError, ValueError) as error:
            raise InvalidArgumentError(f"{scope}, from {source}: {error}") from None
    return options


def _customary_variables(declared: Iterable[Option]) -> Iterator[tuple[str, dict[str, Any]]]:
    for option in declared:
        for each in reversed(option.environment):
            name, convert = EnvironmentVariable(each) if isinstance(each, str) else each
            if text := os.environ.get(name):
                yield name, {option.name: lambda convert=convert, text=text: convert(text)}


def _file_tables(scope: Scope) -> Iterator[tuple[str, dict[str, Any]]]:
    path, content = read_config()
    for wanted in scope.widest_first():
        for heading, table in content.items():
            if isinstance(table, dict) and Scope.parse(heading) == wanted:
                yield path, table


def _variable_prefixes(scheme: str) -> list[str]:
    names = [alias for alias, target in ALIASES.items() if alias and target == scheme] + [scheme]
    return [f"TENSORVFS_{name.upper().translate(str.maketrans('+-.', '___'))}_" for name in names]


def _own_variables(
    scheme: str, options: Options, known_schemes: Callable[[], Iterable[str]]
) -> Iterator[tuple[str, dict[str, Any]]]:
    def belongs_to_longer_scheme(variable: str, prefix: str) -> bool:
        others = (each for other in known_schemes() for each in _variable_prefixes(other))
        return any(len(each) > len(prefix) and variable.startswith(each) for each in others)

    for prefix in _variable_prefixes(scheme):
        for variable in os.environ:
            if variable.startswith(prefix) and (text := os.environ[variable]):
                name = variable.removeprefix(prefix).lower()
                if name in options or not belongs_to_longer_scheme(variable, prefix):
                    yield variable, {name: text}
