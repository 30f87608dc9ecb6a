"""The user's TOML file, and the merging of a filesystem's options from all their sources."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

from tensorvfs.filesystem_api import ByteSize, EnvironmentVariable, Option, Options, paths
from tensorvfs.filesystem_api.errors import InvalidArgumentError, translate
from tensorvfs.loader.discovery import ALIASES, built_in
from tensorvfs.loader.layered import Layered
from tensorvfs.loader.unpackaged import is_module_name

VARIABLE = "TENSORVFS_CONFIG"
_LARGEST_FILE = 1 << 20
_BACKSLASH_ADVICE = r"a path with backslashes needs single quotes, as in 'C:\models'"
_HINTS = {
    "\\": _BACKSLASH_ADVICE,
    "\N{NO-BREAK SPACE}": "it has a no-break space, which only looks like a space",
    "\N{LEFT DOUBLE QUOTATION MARK}": "it has curly quotes, and TOML needs straight ones",
}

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


class OptionScope(NamedTuple):
    """What a setting applies to: a scheme, or one bucket or host of it."""

    scheme: str
    authority: str = ""

    @classmethod
    def parse(cls, text: str) -> OptionScope:
        """Read ``s3``, ``s3://`` or ``s3://bucket``."""
        scheme, rest = paths.split_uri(text) if "://" in text else (text, "")
        if "/" in rest.rstrip("/") or (text and not paths.SCHEME.fullmatch(scheme)):
            raise InvalidArgumentError(
                f"options apply to a scheme or a bucket, such as 's3://bucket', not to {text!r}"
            )
        if {"*", "?"} & set(rest.rpartition("@")[2]):
            raise InvalidArgumentError(f"options apply to one bucket, not to the pattern {text!r}")
        return cls(ALIASES.get(scheme, scheme), rest.rstrip("/"))

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}" if self.authority else self.scheme

    def widest_first(self) -> list[OptionScope]:
        """Return the scopes whose settings apply to this one."""
        return [OptionScope(self.scheme), self] if self.authority else [self]


PROCESS = OptionScope("*")
"""The scope of the options that belong to no scheme. A config file has them above its tables."""


@dataclass(frozen=True)
class ConfigFile:
    """What a config file says. Its relative paths are already taken from its own folder."""

    path: str
    plugins: tuple[str, ...] = ()
    schemes: dict[str, Layered] = field(default_factory=dict)
    options: dict[OptionScope, dict[str, Any]] = field(default_factory=dict, repr=False)
    layers: dict[OptionScope, tuple[str, ...]] = field(default_factory=dict)
    """Those that stand in front of a scheme that a plugin serves, or of one of its buckets."""

    def over(self, weaker: ConfigFile) -> ConfigFile:
        """Fill in what this one does not speak of from another process's."""
        return ConfigFile(
            self.path if self.options else weaker.path,
            weaker.plugins,  # Ours travel as code, since their paths mean nothing there.
            weaker.schemes | self.schemes,
            weaker.options | self.options,
            weaker.layers | self.layers,
        )


def config_path() -> str:
    """Return the file that ``TENSORVFS_CONFIG`` names, or the one in the user's config folder."""
    if named := os.environ.get(VARIABLE):
        return os.path.abspath(os.path.expanduser(named))
    import platformdirs

    return os.path.join(platformdirs.user_config_dir("tensorvfs", appauthor=False), "config.toml")


def read_config() -> ConfigFile:
    """Return the file's content, parsing it again only when it has changed."""
    path = config_path()
    try:
        found = os.stat(path)
        return _read(path, (found.st_ino, found.st_size, found.st_mtime_ns))
    except InvalidArgumentError as error:
        raise error.locate("read the config file", path) from error.__cause__
    except OSError as error:
        # A service account often cannot enter the home folder that it inherited.
        if not os.environ.get(VARIABLE) and not os.path.exists(path):
            return ConfigFile(path)
        raise translate(error).locate("read the config file", path) from error


@lru_cache(maxsize=1)
def _read(path: str, identity: tuple[int, int, int]) -> ConfigFile:
    content = _parse(path)
    _refuse_mangled_paths(content)
    folder = os.path.dirname(path)
    plugins = _texts(content.pop("plugins", []), "plugins")
    config = ConfigFile(
        path, tuple(each if is_module_name(each) else _beside(folder, each) for each in plugins)
    )
    if "bwlimit" in content:
        config.options[PROCESS] = {"bwlimit": content.pop("bwlimit")}
    for heading, table in content.items():
        if not isinstance(table, dict):
            raise InvalidArgumentError(
                f"{heading!r} stands outside any table; put it under a heading such as [s3]"
            )
        scope = OptionScope.parse(heading)
        if scope in config.options:
            raise InvalidArgumentError(f"[{heading}] is the second table for {scope}")
        for name in sorted(table.keys() & {"plugins", "bwlimit"}):
            raise InvalidArgumentError(f"{name!r} must come before [{heading}] and any other table")
        if scope.scheme not in built_in() and scope.scheme.lower() in built_in():
            raise InvalidArgumentError(
                f"[{heading}] would apply to nothing; schemes are lower case"
            )
        _take_layers(scope, table, config)
        config.options[scope] = table
    return config


def _parse(path: str) -> dict[str, Any]:
    import tomllib

    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_LARGEST_FILE + 1)
        if len(text) > _LARGEST_FILE:
            raise InvalidArgumentError("it is larger than 1 MiB, the limit")
        return tomllib.loads(text)
    except UnicodeDecodeError as error:
        raise InvalidArgumentError("it must be saved as UTF-8") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hints = "".join(f"; {hint}" for suspect, hint in _HINTS.items() if suspect in text)
        raise InvalidArgumentError(f"it is not valid TOML: {error}{hints}") from error


def _refuse_mangled_paths(value: object) -> None:
    r"""Catch ``"C:\temp"``, which is valid TOML for a text with a tab in it."""
    if isinstance(value, str) and re.match(r"[A-Za-z]:.*[\b\t\n\f\r]", value):
        raise InvalidArgumentError(f"{value!r} holds a control character; {_BACKSLASH_ADVICE}")
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            _refuse_mangled_paths(each)


def _take_layers(scope: OptionScope, table: dict[str, Any], config: ConfigFile) -> None:
    """Move ``wraps`` and ``layers`` out of a table, which leaves its options."""
    has_layers, wraps = "layers" in table, table.pop("wraps", None)
    layers = tuple(_texts(table.pop("layers", []), f"layers of [{scope}]"))
    is_whole_scheme = isinstance(wraps, str) and wraps.endswith("://")
    if wraps is None or (is_whole_scheme and OptionScope.parse(wraps).scheme == scope.scheme):
        if has_layers:
            config.layers[scope] = layers
    elif scope.authority or not wraps or not isinstance(wraps, str):
        raise InvalidArgumentError(
            f'[{scope}] must be a bare scheme with a line such as wraps = "s3://bucket/models"'
        )
    elif scope.scheme in built_in():
        raise InvalidArgumentError(
            f"{scope}:// is built in, so it cannot wrap {wraps!r}; give the table another name"
        )
    else:
        wraps = wraps if paths.is_uri(wraps) else _beside(os.path.dirname(config.path), wraps)
        config.schemes[scope.scheme] = Layered(wraps, layers)


def _texts(value: Any, what: str) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(each, str) for each in values):
        raise InvalidArgumentError(f"{what} must be a list of names in quotes")
    return values


def _beside(folder: str, path: str) -> str:
    return os.path.join(folder, os.path.expanduser(path))


# Merging the sources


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
        return Configuration(
            weaker.configured | self.configured,
            weaker.variables | self.variables,
            self.file.over(weaker.file),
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
