"""``tvfs cat``, ``checksum`` and ``presign``."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from contextlib import closing

import click

from tensorvfs.base.threads import Cancellation, run_all
from tensorvfs.cli.arguments import URI, age, json_option, recursive_option, size, version_option
from tensorvfs.cli.outcome import raw_stdout
from tensorvfs.cli.output import byte_progress, print_json, printable
from tensorvfs.cli.reporting import looking
from tensorvfs.errors import FailedPreconditionError
from tensorvfs.files.allowances import StreamingMemory, files_at_once
from tensorvfs.files.copying import checked
from tensorvfs.files.listing import Entry
from tensorvfs.files.matching import files_named
from tensorvfs.files.ranges.streaming import stream


@click.command()
@click.argument("uris", nargs=-1, required=True, type=URI)
@click.option(
    "--offset",
    type=size,
    default="0",
    metavar="SIZE",
    help="Start at this byte. A negative offset counts from the end of the file.",
)
@click.option("--length", "--count", type=size, metavar="SIZE", help="Stop after this many bytes.")
@version_option
def cat(uris: tuple[str, ...], offset: int, length: int | None, version_id: str | None) -> None:
    """Print files, or a byte range of each.

    \b
    Examples:
      tvfs cat 's3://bucket/logs/*.txt' | grep loss
      tvfs cat gs://bucket/data.bin --offset 1GiB --length 64 | xxd
      tvfs cat s3://bucket/train.log --offset -2KiB
    """
    if length is not None and length < 0:
        raise click.BadParameter("it cannot be negative", param_hint="'--length'")
    write_to_stdout(uris, offset, length, version_id)


def write_to_stdout(
    uris: Iterable[str], offset: int = 0, length: int | None = None, version_id: str | None = None
) -> None:
    """Send files to standard output, one after another."""
    output = raw_stdout().buffer
    with looking() as journal:
        for entry in files_named(uris, journal, version_id=version_id):
            filesystem = entry.location.filesystem
            with journal.attempt(entry.location), entry.open() as file:
                if offset < 0 and entry.statistics.is_special:
                    raise FailedPreconditionError("a pipe has no end to count from")
                start = offset if offset >= 0 else max(0, file.stat().length + offset)
                stop = None if length is None else start + length
                with closing(stream(file, filesystem.read_hints, start, stop)) as pieces:
                    is_whole = not offset and length is None
                    for piece in (
                        checked(pieces, entry.location, file.stat()) if is_whole else pieces
                    ):
                        while piece:  # Under python -u this is a raw stream, which may take less.
                            piece = piece[output.write(piece) :]
            output.flush()


@click.command()
@click.argument("uris", nargs=-1, required=True, type=URI)
@click.option(
    "-a",
    "--algorithm",
    type=click.Choice(["crc32c", "md5", "sha1", "sha256"]),
    default="crc32c",
    show_default=True,
    help="The kind of checksum to compute.",
)
@recursive_option("Include every file in the named folders and their subfolders.")
@json_option
def checksum(uris: tuple[str, ...], algorithm: str, recursive: bool, as_json: bool) -> None:
    """Read files and print their checksums.

    Each line holds a checksum, two spaces and a URI. The default is CRC-32C. To get lines that
    `sha256sum -c` can check, give -a sha256 and local paths.

    \b
    Examples:
      tvfs checksum model.bin s3://bucket/model.bin
      tvfs checksum -r -a sha256 gs://bucket/release
    """
    from tensorvfs.transfer import proofs

    with looking() as journal:
        entries = list(files_named(uris, journal, recursive=recursive))
        total = sum(entry.statistics.length for entry in entries)
        filesystems = {entry.location.filesystem for entry in entries}
        cancellation, memory = Cancellation(), StreamingMemory()
        sums: dict[Entry, str] = {}
        lock, done = threading.Lock(), 0

        def advance(count: int) -> None:
            nonlocal done
            cancellation.check()
            with lock:
                done += count
                report(done, total)

        def take(entry: Entry) -> None:
            with journal.attempt(entry.location), memory.held_for(entry.statistics.length):
                sums[entry] = proofs.checksum(entry, algorithm, advance)

        with byte_progress("Reading") as report:
            run_all(take, entries, files_at_once(*filesystems), cancellation)
        rows = [(entry.location.uri, sums[entry]) for entry in entries if entry in sums]
        if as_json:
            print_json(
                [{"uri": uri, "algorithm": algorithm, "checksum": each} for uri, each in rows]
            )
        else:
            for uri, each in rows:
                print(f"{each}  {printable(uri)}")


def _seconds(text: str) -> int:
    return int(text) if text.isdecimal() else round(age(text))


@click.command()
@click.argument("uris", nargs=-1, required=True, type=URI)
@click.option(
    "--expires",
    "--expires-in",
    "seconds",
    type=_seconds,
    default="1h",
    show_default=True,
    metavar="DURATION",
    help="How long the URL works, as in 15m, 2d or 3600 (seconds). The stores allow up to 7d.",
)
@json_option
def presign(uris: tuple[str, ...], seconds: int, as_json: bool) -> None:
    """Print URLs from which anyone can download files.

    Each file gets one line. A URL stops working early if the credentials that signed it expire or
    are withdrawn.

    \b
    Examples:
      tvfs presign s3://bucket/model.safetensors
      tvfs presign 'gs://bucket/release/*' --expires 2d
    """
    with looking() as journal:
        records = []
        for file in (entry.location for entry in files_named(uris, journal)):
            with journal.attempt(file):
                records.append(
                    {"uri": str(file), "url": file.filesystem.presign(file.path, seconds)}
                )
                if not as_json:
                    print(printable(records[-1]["url"]))
        if as_json:
            print_json(records)
