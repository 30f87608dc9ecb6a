"""``diff``: which files of two trees differ, by the proof that ``sync`` goes by."""

from __future__ import annotations

import threading
from contextlib import closing
from dataclasses import dataclass, field

from tensorvfs.base.threads import Cancellation, run_all
from tensorvfs.files.allowances import StreamingMemory, files_at_once
from tensorvfs.files.copying import OnProgress
from tensorvfs.files.journal import Journal
from tensorvfs.files.listing import Entry, Walker
from tensorvfs.files.location import Location
from tensorvfs.files.patterns import Exclusions
from tensorvfs.filesystem_api.errors import InvalidArgumentError
from tensorvfs.transfer import proofs


@dataclass
class Differences:
    """The result of ``diff``. Names are relative to the two folders, and sorted."""

    different: list[str] = field(default_factory=list)
    only_in_first: list[str] = field(default_factory=list)
    only_in_second: list[str] = field(default_factory=list)
    equal: int = 0
    """How many files are equal."""

    @property
    def ok(self) -> bool:
        """Whether the two hold the same files, with the same content."""
        return not (self.different or self.only_in_first or self.only_in_second)


def compare(
    first: Location,
    second: Location,
    journal: Journal,
    *,
    filters: Exclusions,
    trusts_record: bool,
    jobs: int | None,
    on_progress: OnProgress,
) -> Differences:
    """Compare two folders, or two files. A file that cannot be compared is a failure."""
    tops = [Entry(each, each.stat(), first.name, is_named=True) for each in (first, second)]
    if tops[0].is_directory != tops[1].is_directory:
        raise InvalidArgumentError(f"one is a file and the other a folder: {second}", uri=first.uri)
    ours, theirs = (_files(top, filters, journal) for top in tops)
    result = Differences(
        [], sorted(ours.keys() - theirs.keys()), sorted(theirs.keys() - ours.keys())
    )
    names = [name for name in ours if name in theirs]
    done, total = 0, sum(ours[name].statistics.length for name in names)
    lock, cancellation, memory = threading.Lock(), Cancellation(), StreamingMemory()

    def compare_one(name: str) -> None:
        nonlocal done
        pair, length = (ours[name], theirs[name]), ours[name].statistics.length
        with journal.attempt(pair[0].location), memory.held_for(length):
            is_equal = record.compare(*pair, lambda _: cancellation.check(), trusts_record)
            with lock:
                result.equal += is_equal
                result.different += [] if is_equal else [name]
                on_progress(done := done + length, total)

    with closing(proofs.Record()) as record:
        threads = jobs or files_at_once(first.filesystem, second.filesystem)
        run_all(compare_one, names, threads, cancellation)
    result.different.sort()
    return result


def _files(top: Entry, filters: Exclusions, journal: Journal) -> dict[str, Entry]:
    if not top.is_directory:
        return {top.name: top}
    walker = Walker(journal.fail, exclude=filters, follows=lambda name: True)
    return {
        each.name: each
        for each in walker.walk(top.location)
        if not each.is_directory and filters.includes(each.name, is_directory=False)
    }
