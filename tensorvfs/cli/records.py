"""``tvfs records``: count, print and verify TFRecord files."""

from __future__ import annotations

import base64
import json
import math
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import asdict
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any

import click

from tensorvfs.cli.arguments import json_option
from tensorvfs.cli.outcome import NO, UNKNOWN
from tensorvfs.cli.output import byte_progress, counted, print_json, printable
from tensorvfs.errors import InvalidArgumentError
from tensorvfs.records import parse_example, parse_sequence_example
from tensorvfs.records.opening import open_in_turn
from tensorvfs.records.reader import Survey, read_runs, survey
from tensorvfs.records.scanning import OtherKind

_files = click.argument("uris", nargs=-1, required=True, metavar="FILE_OR_PATTERN...")
_salvage = click.option(
    "--salvage", is_flag=True, help="Skip damaged records with a warning, instead of stopping."
)


@click.group()
def records() -> None:
    """Count, print and verify TFRecord files, plain or compressed."""


def _surveys(uris: tuple[str, ...], **options: bool) -> Iterator[Survey]:
    with closing(open_in_turn(uris)) as files:
        for location, file in files:
            with byte_progress(location.name) as report:
                found = survey(location, file, report, **options)
            yield found


@records.command()
@_files
@_salvage
@json_option
def count(uris: tuple[str, ...], salvage: bool, as_json: bool) -> None:
    """Count the records in TFRecord files.

    Every record's checksum is verified. With several files, it prints a line for each and a total.
    """
    counts = [(each.uri, each.records) for each in _surveys(uris, salvage=salvage)]
    total = sum(number for _, number in counts)
    if as_json:
        files = [{"uri": uri, "records": number} for uri, number in counts]
        print_json({"records": total, "files": files})
    elif len(counts) == 1:
        click.echo(total)
    else:
        for name, number in [*counts, ("total", total)]:
            click.echo(f"{number:>{len(str(total))}}  {printable(name)}")


@records.command()
@_files
@click.option("-n", "--limit", type=click.IntRange(0), metavar="N", help="Stop after N records.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["example", "base64", "raw"]),
    default="example",
    show_default=True,
    help="`example` prints each Example or SequenceExample as a line of JSON. `base64` prints "
    "each record as a line of base64. `raw` writes the records' bytes with nothing between them.",
)
@_salvage
def cat(uris: tuple[str, ...], limit: int | None, form: str, salvage: bool) -> None:
    """Print the records in TFRecord files.

    In JSON, a bytes value that is not valid UTF-8 appears as {"base64": ...}.
    """
    if form == "raw" and sys.stdout.isatty():
        raise click.UsageError("raw bytes would garble the terminal; send them to a file or a pipe")
    for uri, number, record in islice(_numbered(uris, salvage), limit):
        try:
            sys.stdout.buffer.write(_formatted(record, form))
        except InvalidArgumentError as error:
            advice = f"record {number}: {error.message}; try --format base64"
            raise InvalidArgumentError(advice, uri=uri) from None


def _numbered(uris: tuple[str, ...], salvage: bool) -> Iterator[tuple[str, int, bytes]]:
    with closing(read_runs(uris, salvage)) as runs:
        for location, own in groupby(runs, itemgetter(0)):
            each = chain.from_iterable(records for _, records in own)
            yield from ((location.uri, number, record) for number, record in enumerate(each))


def _formatted(record: bytes, form: str) -> bytes:
    if form == "raw":
        return record
    if form == "base64":
        return base64.b64encode(record) + b"\n"
    features = _json_object(record)
    line = json.dumps(features, ensure_ascii=False)
    # JSON lets some control characters through, such as those that reverse the line.
    return (line if line.isprintable() else json.dumps(features)).encode() + b"\n"


def _json_object(record: bytes) -> dict[str, Any]:
    with suppress(InvalidArgumentError):
        return _json_features(parse_example(record))
    try:
        context, lists = parse_sequence_example(record)
    except InvalidArgumentError as error:
        message = error.message.replace("tf.train.Sequence", "tf.train.Example or Sequence")
        raise InvalidArgumentError(message) from None
    steps = {name: list(map(_json_list, lists[name])) for name in sorted(lists)}
    return {"context": _json_features(context), "feature_lists": steps}


def _json_features(features: dict[str, Any]) -> dict[str, Any]:
    return {name: _json_list(features[name]) for name in sorted(features)}


def _json_list(array: Any) -> list[Any]:
    if array.dtype == object:
        return list(map(_json_bytes, array))
    if array.dtype.kind == "f":  # By way of text, so that 0.1 does not become 0.10000000149.
        return [float(text) if math.isfinite(float(text)) else text for text in map(str, array)]
    return list(array.tolist())


def _json_bytes(value: bytes) -> str | dict[str, str]:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(value).decode()}


@records.command()
@_files
@json_option
def verify(uris: tuple[str, ...], as_json: bool) -> None:
    """Check every record in TFRecord files, and list any damage.

    The exit status is 1 if a file is damaged. It is 3 if a file is not a TFRecord file, or if there
    are no records at all.
    """
    results = []
    for found in _surveys(uris, collect=True):
        results.append(found)
        if not as_json:
            _print_verdict(found)
    if as_json:
        print_json([asdict(found) for found in results])
    if any(found.faults and not _is_other_kind(found) for found in results):
        sys.exit(NO)
    if any(map(_is_other_kind, results)) or not any(found.records for found in results):
        sys.exit(UNKNOWN)


def _is_other_kind(found: Survey) -> bool:
    return bool(found.damage) and isinstance(found.damage[0], OtherKind)


def _print_verdict(found: Survey) -> None:
    if _is_other_kind(found) or not (found.records or found.faults):
        remark = str(found.damage[0]) if found.faults else "empty"
        return click.echo(f"{printable(found.uri)}: {click.style(remark, fg='yellow')}")
    facts = [counted(found.records, "good record" if found.faults else "record")]
    facts += [found.compression] if found.compression else []
    facts += [counted(found.faults, "fault")] if found.faults else []
    verdict = click.style("DAMAGED", fg="red") if found.faults else click.style("ok", fg="green")
    click.echo(f"{printable(found.uri)}: {verdict}, {', '.join(facts)}")
    for damage in found.damage:
        click.echo(f"  {damage}")
    if unlisted := found.faults - len(found.damage):
        click.echo(f"  and {unlisted:,} more")
