"""Writable files, and copying, renaming and deleting files."""

from __future__ import annotations

import random
import time
from dataclasses import replace

from tensorvfs.errors import AlreadyExistsError, NotFoundError
from tensorvfs.filesystem_api import CopyDetails, paths
from tensorvfs.testing.threads import together
from tensorvfs.testing.trial import Topic, Trial, raises, require, same

topic = Topic(writes=True)

_CLOCK_TICK_SECONDS = 0.02  # Many disks stamp files with a clock this coarse.


@topic.check("new_writable_file")
def appends_in_order(trial: Trial) -> None:
    """A file holds what was appended, tell counts it, and the caller may reuse its buffer."""
    path, buffer = trial.new_file(), bytearray(b"second")
    with trial.filesystem.new_writable_file(path) as file:
        same(file.tell(), 0, "tell at the start")
        file.append(b"first ")
        file.flush()
        file.append(buffer)
        buffer[:] = b"XXXXXX"
        file.append(b"")
        same(file.tell(), 12, "tell after 12 bytes")
    file.close()
    file.abort()
    file.cleanup()
    same(trial.read(path), b"first second", "the content")


@topic.check("new_writable_file")
def truncates(trial: Trial) -> None:
    """Writing replaces all the old content, even with nothing."""
    path = trial.new_file(b"a long old content")
    trial.write(path, b"new")
    same(trial.read(path), b"new", "the content")
    trial.filesystem.new_writable_file(path).close()
    same(trial.read(path), b"", "the content after writing nothing")


@topic.check("new_writable_file")
def syncs(trial: Trial) -> None:
    """sync makes the bytes so far visible, and the file goes on after it."""
    path = trial.new_file()
    with trial.filesystem.new_writable_file(path) as file:
        file.append(b"so far")
        file.sync()
        same(trial.read(path), b"so far", "the content after sync")
        file.append(b", and more")
    same(trial.read(path), b"so far, and more", "the content after close")


@topic.check("new_writable_file")
def writes_from_many_threads(trial: Trial) -> None:
    """Threads can write different files at once."""
    files = [(trial.new_file(), random.Random(number).randbytes(3000)) for number in range(4)]

    def write(thread: int) -> None:
        path, content = files[thread]
        with trial.filesystem.new_writable_file(path) as file:
            for start in range(0, len(content), 100):
                file.append(content[start : start + 100])

    together(len(files), write)
    for path, content in files:
        same(trial.read(path), content, "a thread's file")


@topic.check("stat")
def stat_is_fresh(trial: Trial) -> None:
    """Statistics are never stale, and the version differs whenever the content does."""
    path = trial.new_file()
    same(trial.filesystem.path_exists(path), False, "path_exists before the write")
    trial.write(path, b"one")
    first = trial.filesystem.stat(path)
    time.sleep(_CLOCK_TICK_SECONDS)
    trial.write(path, b"two")
    second = trial.filesystem.stat(path)
    require(first.version is None or first.version != second.version, "the version stayed the same")
    trial.write(path, b"three")
    same(trial.filesystem.stat(path).length, 5, "the length after a rewrite")


@topic.check("new_random_access_file")
def reads_are_fresh(trial: Trial) -> None:
    """A newly opened file is never stale, even if its length has not changed."""
    path = trial.new_file()
    for content in (b"one", b"two"):
        trial.write(path, content)
        same(trial.read(path), content, "the content just written")


@topic.check("get_children")
def listings_are_fresh(trial: Trial) -> None:
    """A listing is never stale."""
    top = trial.folder({"a": b"1"})
    same(trial.filesystem.get_children(top), ["a"], "the first listing")
    trial.write(paths.join(top, "b"), b"2")
    same(sorted(trial.filesystem.get_children(top)), ["a", "b"], "the listing after a write")


@topic.check("new_appendable_file")
def appends_to_files(trial: Trial) -> None:
    """It creates a missing file, and goes on from the end of one that exists."""
    path = trial.new_file()
    with trial.filesystem.new_appendable_file(path) as file:
        file.append(b"old ")
    with trial.filesystem.new_appendable_file(path) as file:
        file.append(b"new")
        same(file.tell(), 7, "tell after 4 old bytes and 3 new")
    trial.filesystem.new_appendable_file(path).close()
    same(trial.read(path), b"old new", "the content")


@topic.check("copy_file")
def copies(trial: Trial) -> None:
    """A copy replaces its target, and is independent of its source."""
    source, target = trial.new_file(b"content"), trial.new_file(b"a longer old target")
    trial.filesystem.copy_file(source, target)
    same(trial.read(source), b"content", "the source")
    trial.write(source, b"")
    same(trial.read(target), b"content", "the target")
    fresh = trial.new_file()
    trial.filesystem.copy_file(source, fresh)
    same(trial.read(fresh), b"", "the copy of an empty file")


@topic.check("copy_file")
def copies_safely(trial: Trial) -> None:
    """Copying a file onto itself, or a missing file onto it, leaves it as it was."""
    path = trial.new_file(b"precious")
    trial.filesystem.copy_file(path, path)
    with raises(NotFoundError, "copying a missing file"):
        trial.filesystem.copy_file(trial.new_file(), path)
    same(trial.read(path), b"precious", "the file")


@topic.check("start_copy", "discard_copy")
def resumes_a_copy(trial: Trial) -> None:
    """An aborted copy shows nothing. Its token resumes it, and discards it without a trace."""
    filesystem, top, long_ago = trial.filesystem, trial.folder({}), 1_000_000_000 * 10**9
    size = 9 << 20 if filesystem.implements("start_copy") else 9
    content, path = random.Random(0).randbytes(size), paths.join(top, "file")
    tokens: list[str] = []
    details = CopyDetails(original_mtime_nsec=long_ago, on_token=tokens.append)
    for is_resumed in (False, True):
        file = filesystem.start_copy(path, details)
        file.append(content[:-1])
        file.abort()
        same(filesystem.path_exists(path), False, "path_exists after an abort")
        if tokens and not is_resumed:
            filesystem.discard_copy(path, tokens.pop())
    with filesystem.start_copy(
        path, replace(details, token=tokens[-1] if tokens else None)
    ) as file:
        file.append(content[file.tell() :])
    with filesystem.new_random_access_file(path) as reader:
        require(reader.read(0, reader.stat().length) == content, "the content is wrong")
    original = filesystem.stat(path).original_mtime_nsec
    require(original in (None, long_ago), f"original_mtime_nsec is {original}")
    same(filesystem.list_unfinished_writes(top), [], "what is left unfinished")


@topic.check("new_atomic_file", guarantee="atomic_writes")
def tells_what_it_published(trial: Trial) -> None:
    """If a closed file tells what it published, stat gives the same length and version."""
    path = trial.new_file()
    with trial.filesystem.new_atomic_file(path) as file:
        file.append(b"content")
    if told := file.published:
        found = trial.filesystem.stat(path)
        same((told.length, told.version), (found.length, found.version), "its length and version")


@topic.check("link_file")
def links(trial: Trial) -> None:
    """A second name replaces nothing, and keeps the content when the first is deleted."""
    source, taken, fresh = trial.new_file(b"content"), trial.new_file(b"other"), trial.new_file()
    trial.filesystem.link_file(source, fresh)
    with raises(AlreadyExistsError, "linking to a name that is taken"):
        trial.filesystem.link_file(source, taken)
    trial.filesystem.delete_file(source)
    same((trial.read(fresh), trial.read(taken)), (b"content", b"other"), "the content")


@topic.check("set_mtime")
def sets_the_time(trial: Trial) -> None:
    """A time that was set shows in stat, beside a later ctime, and the content stays."""
    path, long_ago = trial.new_file(b"content"), 1_000_000_000 * 10**9
    trial.filesystem.set_mtime(path, long_ago)
    same(trial.read(path), b"content", "the content")
    if trial.filesystem.implements("set_mtime"):
        found = trial.filesystem.stat(path)
        same(found.mtime_nsec, long_ago, "mtime_nsec")
        require((found.ctime_nsec or 0) > long_ago, f"ctime_nsec is {found.ctime_nsec}")


@topic.check("rename_file")
def renames(trial: Trial) -> None:
    """A rename removes its source and replaces its target."""
    first, second, third = trial.new_file(b"content"), trial.new_file(), trial.new_file(b"old" * 9)
    trial.filesystem.rename_file(first, second)
    trial.filesystem.rename_file(second, third)
    same(
        [trial.read(path) for path in (first, second, third)], [None, None, b"content"], "the trio"
    )


@topic.check("rename_file")
def renames_safely(trial: Trial) -> None:
    """Renaming a file onto itself, or a missing file onto it, leaves it as it was."""
    path = trial.new_file(b"precious")
    trial.filesystem.rename_file(path, path)
    with raises(NotFoundError, "renaming a missing file"):
        trial.filesystem.rename_file(trial.new_file(), path)
    same(trial.read(path), b"precious", "the file")


@topic.check("delete_file")
def deletes(trial: Trial) -> None:
    """A deleted file is gone at once, and its neighbours stay."""
    top = trial.folder({"a": b"1", "ab": b"2"})
    path = paths.join(top, "a")
    trial.filesystem.stat(path)
    trial.filesystem.delete_file(path)
    same(trial.filesystem.path_exists(path), False, "path_exists after the delete")
    same(trial.tree(top), {"ab": b"2"}, "what is left")


@topic.check("delete_files")
def deletes_many(trial: Trial) -> None:
    """It deletes just the files named. A missing one is no failure."""
    top = trial.folder({"a": b"1", "b": b"2", "c": b"3"})
    failures = trial.filesystem.delete_files(paths.join(top, name) for name in ("a", "gone", "c"))
    for error in failures.values():
        raise error
    same(trial.filesystem.delete_files([]), {}, "the answer for no paths")
    same(trial.tree(top), {"b": b"2"}, "what is left")
