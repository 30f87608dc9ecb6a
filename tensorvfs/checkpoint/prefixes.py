"""Which checkpoint stands at a saver's prefix, and which ones a folder's listing shows."""

from __future__ import annotations

from collections.abc import Mapping

from tensorvfs.base.threads import run_all
from tensorvfs.checkpoint.formats import probe as probes
from tensorvfs.checkpoint.formats import registry
from tensorvfs.checkpoint.formats.contract import Match
from tensorvfs.checkpoint.formats.registry import V1, V2, Found
from tensorvfs.checkpoint.formats.tensorflow import layout, table, v1
from tensorvfs.checkpoint.formats.tensorflow.layout import INDEX_SUFFIX, STATE_NAME
from tensorvfs.errors import InvalidArgumentError, PermissionDeniedError
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileStatistics

ABSENT, look, listing = probes.ABSENT, probes.look, probes.listing

_MOST_FILES_PROBED = 256
_MOST_NAMES_SHOWN = 20
_OTHER_SUFFIXES = (".meta", ".pb", ".pbtxt", ".json", ".txt", ".py", ".md", ".csv", ".png", ".jpg")


def find_at_prefix(prefix: Location) -> Found | None:
    """Find what a saver would have called by this name, sound or not.

    A path that ends in a slash is the empty prefix of that folder.
    """
    probe = probes.probe_at(prefix)
    if match := V2.at_prefix(probe):
        return Found(V2, match)
    if probe.is_file and not v1.parse_pattern(probe.name):
        if found := registry.detect(probe):
            return found
        # A prefix may be called "checkpoint", like the state file beside it.
        if probe.name != STATE_NAME:
            return Found(V1, Match(probe))
    match = V1.shards_at(probe) if probe.name else None
    return Found(V1, match) if match else None


def checkpoints_among(folder: Location, entries: Mapping[str, FileStatistics]) -> list[str]:
    """Give the name of each checkpoint among a folder's entries."""
    names: set[str] = set()
    unknown: dict[str, str] = {}
    for name, statistics in entries.items():
        if statistics.is_directory or layout.parse_shard(name) or name.startswith("._"):
            continue  # macOS leaves a ._ twin beside each file that it archives.
        if name.endswith(INDEX_SUFFIX):
            names.add(name.removesuffix(INDEX_SUFFIX))
        elif shard := layout.parse_v1_shard(name):
            unknown.setdefault(v1.pattern(shard.prefix, shard.shard_count), name)
        elif name != STATE_NAME and not name.endswith(_OTHER_SUFFIXES):
            unknown[name] = name

    def probe(name: str) -> None:
        if _is_table(folder.child(unknown[name]), entries[unknown[name]]):
            names.add(name)

    # A V1 file can have any name, and only its last bytes tell.
    likeliest_first = sorted(unknown, key=lambda name: ("ckpt" not in name, name))
    run_all(probe, likeliest_first[:_MOST_FILES_PROBED], folder.filesystem.read_hints.parallelism)
    return sorted(names)


def several(where: Location, names: list[str]) -> InvalidArgumentError:
    message = f"it could mean {len(names)} checkpoints; name one of: {name_list(names)}"
    return InvalidArgumentError(message, operation="load_checkpoint", uri=where.uri)


def name_list(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES_SHOWN
    return ", ".join(name or INDEX_SUFFIX for name in names[:_MOST_NAMES_SHOWN]) + (
        f" and {more:,} more" if more > 0 else ""
    )


def _is_table(file: Location, statistics: FileStatistics) -> bool:
    """Tell whether a file ends as an index or a V1 file does."""
    if statistics.is_directory or statistics.length < table.FOOTER_SIZE:
        return False
    try:
        with file.filesystem.open_listed_file(file.path, statistics) as opened:
            return (
                opened.read(statistics.length - len(table.MAGIC), len(table.MAGIC)) == table.MAGIC
            )
    except (*ABSENT, PermissionDeniedError):
        return False  # An unrelated file must not keep the folder's checkpoint from opening.
