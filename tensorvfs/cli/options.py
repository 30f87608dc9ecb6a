"""``tvfs options``."""

from __future__ import annotations

import json
import math
import re
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, get_args

import click

from tensorvfs.cli.arguments import json_option
from tensorvfs.cli.output import print_json, print_table
from tensorvfs.cli.reporting import looking
from tensorvfs.errors import UnimplementedError
from tensorvfs.filesystem_api import ByteSize, Options
from tensorvfs.loader.configuration import OptionScope
from tensorvfs.loader.registry import default_registry

_HEADER = ("OPTION", "VALUE", "FROM", "DESCRIPTION")
_NARROWEST_DESCRIPTION = 24


@click.command()
@click.argument("scopes", nargs=-1, metavar="[SCHEME_OR_BUCKET]...")
@click.option("--changed", is_flag=True, help="Show only the options that have been set.")
@json_option
def options(scopes: tuple[str, ...], changed: bool, as_json: bool) -> None:
    """Show each option's value, and where it comes from.

    Name a scheme or a bucket to see only its options. Secrets are hidden, and no server is
    contacted.

    \b
    Examples:
      tvfs options s3
      tvfs options s3://bucket --changed
    """
    records = []
    with looking() as journal:
        if not scopes:
            records += _describe("", default_registry.configuration().process_options())
        for text in scopes or default_registry.schemes():
            with journal.attempt(text):
                try:
                    scope = OptionScope.parse(text)
                    records += _describe(str(scope), default_registry.options(scope))
                except UnimplementedError:
                    if scopes:  # Otherwise it is a plugin that nobody asked about.
                        raise
        if changed:
            records = [record for record in records if record["source"] != "default"]
        rows = [
            (
                f"{each['scope']}.{each['name']}".removeprefix("."),
                each.pop("text"),
                each["source"],
                each["description"],
            )
            for each in records
        ]
        if as_json:
            print_json(records)
        elif rows:
            print_table(_HEADER, _wrapped(rows) if sys.stdout.isatty() else rows)
        elif not journal.failures:
            click.echo("No options are set." if changed else "There are no options.")


def _wrapped(rows: Sequence[Sequence[str]]) -> Iterator[Sequence[str]]:
    """Fold the descriptions to fit the terminal."""
    taken = sum(max(len(row[column]) for row in [_HEADER, *rows]) + 2 for column in range(3))
    room = max(shutil.get_terminal_size().columns - taken, _NARROWEST_DESCRIPTION)
    for *cells, description in rows:
        first, *rest = textwrap.wrap(description, room) or [""]
        yield [*cells, first]
        yield from (["", "", "", line] for line in rest)


def _describe(scope: str, values: Options) -> list[dict[str, Any]]:
    records = []
    for name, option in values.declared.items():
        described = values.describe(name)
        value = described.value
        records.append(
            {
                "scope": scope,
                "name": name,
                "value": _as_json(value),
                "text": as_typed(option.type, value),
                "type": _type_name(option.type),
                "source": described.source,
                "description": described.description,
            }
        )
    return records


def _type_name(kind: type) -> str:
    items = "".join(f"[{_type_name(item)}]" for item in get_args(kind))
    return "size" if kind is ByteSize else kind.__name__ + items


def _as_json(value: object) -> object:
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    is_number = isinstance(value, float) and math.isfinite(value)
    return value if is_number or isinstance(value, str | int | None) else str(value)


def as_typed(kind: type, value: object) -> str:
    """Return a value as ``-o`` would take it."""
    if value is None:
        return "-"
    if isinstance(value, list):
        items = [as_typed((*get_args(kind), str)[0], item) for item in value]
        is_plain = items and all(re.fullmatch(r"[^\s,[][^\s,]*", item) for item in items)
        return ",".join(items) if is_plain else json.dumps(_as_json(value), ensure_ascii=False)
    if kind is ByteSize and isinstance(value, int) and value:
        for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
            if not value % (1 << shift):
                return f"{value >> shift}{unit}"
    return str(value).lower() if isinstance(value, bool) else str(value)
