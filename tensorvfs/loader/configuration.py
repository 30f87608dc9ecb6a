"""Merges a filesystem's options from all their sources."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

from tensorvfs.filesystem_api import ByteSize, EnvironmentVariable, Option, Options
from tensorvfs.filesystem_api.errors import InvalidArgumentError
from tensorvfs.loader.config_file import PROCESS, VARIABLE, ConfigFile, OptionScope, read_config
from tensorvfs.loader.discovery import ALIASES

__all__ = ["Configuration", "OptionScope"]

PROCESS_OPTIONS = (
    Option(
        "bwlimit",
        ByteSize,
        0,
        "Bytes per second that the whole process may send, and as many that it may receive; "
        "0 is no limit.",
        minimum=0,
    ),
)

_PREFIX = "TENSORVFS_"
_Values: TypeAlias = tuple[str, Mapping[str, Any]]
"""The name of a source, and what it sets."""


@dataclass(frozen=True)
class Configuration:
    """What one process is told by ``configure``, by its own variables and by its config file."""

    configured: dict[OptionScope, dict[str, Any]] = field(repr=False)
    variables: dict[str, str] = field(repr=False)
    file: ConfigFile
    customary: dict[str, list[_Values]] = field(default_factory=dict, repr=False)
    """By scheme, what variables such as ``AWS_ENDPOINT_URL`` set in the process that sent this."""

    @classmethod
    def of_this_process(cls, configured: dict[OptionScope, dict[str, Any]]) -> Configuration:
        """Read the variables and the file as they are now."""
        names = [name for name in os.environ if name.startswith(_PREFIX) and name != VARIABLE]
        return cls(configured, {name: os.environ[name] for name in names}, read_config())

    def over(self, weaker: Configuration) -> Configuration:
        """Fill in what this one does not speak of from another."""
        file = ConfigFile(
            self.file.path if self.file.options else weaker.file.path,
            weaker.file.plugins,  # Ours travel as code, since their paths mean nothing there.
            weaker.file.schemes | self.file.schemes,
            weaker.file.options | self.file.options,
            weaker.file.layers | self.file.layers,
        )
        return Configuration(
            weaker.configured | self.configured,
            weaker.variables | self.variables,
            file,
            weaker.customary | self.customary,
        )

    def with_customary(self, declared: Mapping[str, Iterable[Option]]) -> Configuration:
        """Take along what other tools' variables set for these schemes. A worker may lack them."""
        customary = dict(self.customary)
        for scheme, options in declared.items():
            found: list[_Values] = []
            for source, values in _customary_variables(options):
                with suppress(ValueError):  # It is reported here, if it wins.
                    found.append((source, {name: read() for name, read in values.items()}))
            customary.setdefault(scheme, found)
        return replace(self, customary=customary)

    def options(
        self,
        scope: OptionScope,
        declared: Iterable[Option],
        schemes: Callable[[], Iterable[str]],
        family: Iterable[str],
    ) -> Options:
        """Merge a scope's options. The strongest source wins; within one, a bucket's value does.

        ``family`` has the schemes whose settings apply, weakest first.
        """
        options = Options(declared)
        names = dict.fromkeys(family)
        scopes = [each._replace(scheme=name) for each in scope.widest_first() for name in names]
        sources = [
            *_customary_variables(options.declared.values()),
            *(each for name in names for each in self.customary.get(name, ())),
            *((self.file.path, self.file.options.get(each, {})) for each in scopes),
            *(each for name in names for each in self._own_variables(name, options, schemes)),
            *(("configure", self.configured.get(each, {})) for each in scopes),
        ]
        return _merged(options, sources, str(scope))

    def process_options(self) -> Options:
        """Merge the options that belong to no scheme."""
        options = Options(PROCESS_OPTIONS)
        variables = {name: _PREFIX + name.upper() for name in options}
        sources = [
            (self.file.path, self.file.options.get(PROCESS, {})),
            *(
                (v, {name: text})
                for name, v in variables.items()
                if (text := self.variables.get(v))
            ),
            ("configure", self.configured.get(PROCESS, {})),
        ]
        return _merged(options, sources, "the process")

    def _own_variables(
        self, scheme: str, options: Options, schemes: Callable[[], Iterable[str]]
    ) -> Iterator[_Values]:
        def belongs_to_longer_scheme(variable: str, prefix: str) -> bool:
            others = (each for other in schemes() for each in _variable_prefixes(other))
            return any(len(each) > len(prefix) and variable.startswith(each) for each in others)

        for prefix in _variable_prefixes(scheme):
            for variable, text in self.variables.items():
                if text and variable.startswith(prefix):
                    name = variable.removeprefix(prefix).lower()
                    if name in options or not belongs_to_longer_scheme(variable, prefix):
                        yield variable, {name: text}


def _merged(options: Options, sources: Iterable[_Values], owner: str) -> Options:
    """Only a winning value is parsed, so a stronger source can always cure a bad weaker one."""
    winners = {
        name: (source, value) for source, values in sources for name, value in values.items()
    }
    for name, (source, value) in winners.items():
        try:
            options = options.updated({name: value() if callable(value) else value}, source)
        except (InvalidArgumentError, ValueError) as error:
            raise InvalidArgumentError(f"{owner}, from {source}: {error}") from None
    return options


def _customary_variables(declared: Iterable[Option]) -> Iterator[_Values]:
    for option in declared:
        for each in reversed(option.environment):
            name, convert = EnvironmentVariable(each) if isinstance(each, str) else each
            if text := os.environ.get(name):
                yield name, {option.name: partial(convert, text)}


def _variable_prefixes(scheme: str) -> list[str]:
    names = [alias for alias, target in ALIASES.items() if alias and target == scheme] + [scheme]
    return [f"{_PREFIX}{name.upper().translate(str.maketrans('+-.', '___'))}_" for name in names]
