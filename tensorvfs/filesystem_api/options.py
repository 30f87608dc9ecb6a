"""Typed, described and validated settings of a filesystem."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, get_args, get_origin

from tensorvfs.base.secrets import HIDDEN, hide_secrets
from tensorvfs.filesystem_api.errors import InvalidArgumentError

_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?(b?)", re.IGNORECASE)
_SECRET_NAME = re.compile(
    r"(pass(word|wd|phrase)|secret|token|(api|secret|private|account|secret.?access).?key)s?$"
    r"|(^|[^a-z])(pass|pwd)$",
    re.IGNORECASE,
)

_DIRECT = "set directly"


class ByteSize(int):
    """An option type for byte counts, given as a number or as ``8MiB``, ``8M`` or ``1.5 GB``."""


def parse_size(text: str) -> int:
    """Read a byte count. As in coreutils, ``M`` and ``MiB`` are binary and ``MB`` is decimal."""
    match = _SIZE.fullmatch(text.strip())
    if not match or (not match[2] and "." in match[1]):
        raise ValueError(f"{text!r} is not a size such as 1048576, 8MiB or 1.5GB")
    number, prefix, binary, unit = match.groups()
    if not prefix:
        return int(number)
    base = 1000 if unit and not binary else 1024
    return int(float(number) * base ** (1 + "kmgt".index(prefix.lower())))


def _parse_json(text: str) -> Any:
    import json

    return json.loads(text)


def _parse_list(text: str) -> Any:
    if text.lstrip().startswith("["):
        return _parse_json(text)
    return [item.strip() for item in text.split(",") if item.strip()]


_LIST_FROM_TEXT = _parse_list, 'a list, as in a,b or ["a", "b"]'
_FROM_TEXT: dict[type, tuple[Callable[[str], Any], str]] = {
    str: (str, "text"),
    bool: (lambda text: _TRUTH[text.strip().lower()], "true or false"),
    int: (int, "a whole number"),
    float: (float, "a number"),
    ByteSize: (parse_size, "a size such as 8MiB"),
    bytes: (str.encode, "bytes"),
    dict: (_parse_json, 'a table, or JSON such as {"key": "value"}'),
}
_NATIVE: dict[type, tuple[type, ...]] = {float: (int, float), ByteSize: (int, ByteSize)}


class EnvironmentVariable(NamedTuple):
    """Another tool's variable that sets an option, with a function to convert its value."""

    name: str
    convert: Callable[[str], Any] = str


@dataclass(frozen=True)
class Option:
    """One setting.

    ``type`` is str, bool, int, float, bytes, dict or ``ByteSize``, or a list of one of them, as in
    ``list[str]``. The choices and bounds of a list apply to each item.
    """

    name: str
    type: type
    default: Any = None
    description: str = ""
    _: KW_ONLY
    environment: tuple[str | EnvironmentVariable, ...] = ()
    """Variables to fall back on, strongest first."""
    choices: tuple[Any, ...] = ()
    minimum: float | None = None
    maximum: float | None = None
    secret: bool = False
    """Keep the value out of every message, repr and listing."""
    per_file: bool = False

    def __post_init__(self) -> None:
        if self._item_type not in _FROM_TEXT:
            raise InvalidArgumentError(f"option {self.name!r} has unsupported type {self.type!r}")

    @property
    def _is_list(self) -> bool:
        return (get_origin(self.type) or self.type) is list

    @property
    def _item_type(self) -> Any:
        return (*get_args(self.type), str)[0] if self._is_list else self.type

    def _parse(self, value: Any) -> Any:
        """Check a value, or text that stands for one, and give it in the option's type."""
        if value is None:
            return self.default
        if not self._is_list:
            return self._parse_item(value)
        if isinstance(value, str):
            value = self._from_text(value, *_LIST_FROM_TEXT)
        items = value if isinstance(value, list | tuple) else [value]
        return [self._parse_item(item) for item in items]

    def _parse_item(self, value: Any) -> Any:
        kind = self._item_type
        from_text, expected = _FROM_TEXT[kind]
        if hasattr(value, "__fspath__"):
            value = value.__fspath__()
        if isinstance(value, str):
            value = self._from_text(value, from_text, expected)
        if type(value) not in _NATIVE.get(kind, (kind,)):
            raise self._refusal(value, expected)
        if isinstance(value, float) and math.isnan(value):
            raise self._refusal(value, expected)
        if self.choices and value not in self.choices:
            raise self._refusal(value, "one of " + ", ".join(map(str, self.choices)))
        if self.minimum is not None and value < self.minimum:
            raise self._refusal(value, f"at least {self.minimum}")
        if self.maximum is not None and value > self.maximum:
            raise self._refusal(value, f"at most {self.maximum}")
        return float(value) if kind is float else value

    def _from_text(self, text: str, parse: Callable[[str], Any], expected: str) -> Any:
        try:
            return parse(text)
        except (ValueError, KeyError, OverflowError, RecursionError):
            raise self._refusal(text, expected) from None

    def _shown(self, value: Any) -> Any:
        """Return the value as it may be printed."""
        if value is not None and (self.secret or looks_secret(self)):
            return HIDDEN
        if isinstance(value, list | tuple):
            return [self._shown(item) for item in value]
        return hide_secrets(value) if isinstance(value, str) else value

    def _refusal(self, value: Any, expected: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"option {self.name!r} must be {expected}, not {self._shown(value)!r}"
        )


def looks_secret(option: Option) -> bool:
    """Tell whether an option holds free text under a name such as ``password`` or ``api_key``."""
    is_free_text = option._item_type in (str, bytes, dict) and not option.choices
    return is_free_text and _SECRET_NAME.search(option.name) is not None


@dataclass(frozen=True)
class OptionValue:
    """An option with its current value, as listings give it: a secret is hidden."""

    name: str
    value: Any
    description: str
    per_file: bool = False
    source: str = field(default="default", compare=False)


class Options(Mapping[str, Any]):
    """The validated value of every declared option. A plugin is constructed with one of these."""

    def __init__(self, declared: Iterable[Option] = ()) -> None:
        self.declared = {option.name: option for option in declared}
        self._values = {name: option.default for name, option in self.declared.items()}
        self._sources = dict.fromkeys(self.declared, "default")

    def updated(self, values: Mapping[str, Any], source: str = _DIRECT) -> Options:
        """Return a copy with some values replaced. An unknown name is an error.

        Setting an option directly to the value that it has changes nothing, not even its source.
        """
        copy = Options(self.declared.values())
        copy._values |= self._values
        copy._sources |= self._sources
        for name, value in values.items():
            if name not in self.declared:
                raise InvalidArgumentError(describe_unknown(name, self))
            copy._values[name] = self.declared[name]._parse(value)
            if source != _DIRECT or copy[name] != self[name]:
                copy._sources[name] = source
        return copy

    def describe(self, name: str) -> OptionValue:
        """Return one option for a listing."""
        option = self.declared[name]
        value = option._shown(self[name])
        return OptionValue(name, value, option.description, option.per_file, self._sources[name])

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Options({', '.join(f'{name}={self.describe(name).value!r}' for name in self)})"


def describe_unknown(name: str, options: Options) -> str:
    """Say that there is no such option, and what there is."""
    import difflib

    close = difflib.get_close_matches(name, options, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    return f"unknown option {name!r}{hint}; the options are: {', '.join(options) or 'none'}"
