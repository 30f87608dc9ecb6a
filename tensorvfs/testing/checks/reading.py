"""Statistics, random-access files and memory regions."""

from __future__ import annotations

from collections.abc import Mapping

from tensorvfs.base import checksums
from tensorvfs.errors import InvalidArgumentError, NotFoundError, OutOfRangeError
from tensorvfs.testing.threads import together, while_watching
from tensorvfs.testing.trial import (
    HEAD_BYTES,
    Doubt,
    NotApplicable,
    Topic,
    Trial,
    Violation,
    raises,
    read_head,
    require,
    same,
)

topic = Topic()


@topic.check("stat")
def describes_files(trial: Trial) -> None:
    """A file's statistics give its length, a whole mtime_nsec, and a version that holds still."""
    for file in trial.sample.files[:8]:
        found = trial.filesystem.stat(file.path)
        same(
            (found.length, found.is_directory), (file.length, False), f"{file.path}'s length, kind"
        )
        require(type(found.mtime_nsec) is int, f"mtime_nsec is {found.mtime_nsec!r}")
        require(isinstance(found.version, str | None), f"version is {found.version!r}")
        same(trial.filesystem.stat(file.path).version, found.version, "the version, asked again,")


@topic.check("stat")
def describes_directories(trial: Trial) -> None:
    """A directory's statistics say that it is one."""
    require(trial.filesystem.stat(trial.sample.directory).is_directory, "is_directory is False")


@topic.check("get_attributes")
def gives_attributes(trial: Trial) -> None:
    """Each of a file's attributes is a text or a table of texts. A missing file has none."""
    for name, value in trial.filesystem.get_attributes(trial.sample.file.path).items():
        texts = [*value, *value.values()] if isinstance(value, Mapping) else [value]
        require(all(isinstance(each, str) for each in texts), f"{name} is {value!r}")
    with raises(NotFoundError, "asking for a missing file's attributes"):
        trial.filesystem.get_attributes(trial.sample.missing)


@topic.check("get_checksums")
def gives_true_checksums(trial: Trial) -> None:
    """Each checksum of a file, in its statistics or from get_checksums, is that of its bytes."""
    filesystem = trial.filesystem
    for file in (each for each in trial.sample.files[:8] if each.length <= HEAD_BYTES):
        found = filesystem.stat(file.path)
        stored = *found.checksums.items(), *filesystem.get_checksums(file.path, found).items()
        for algorithm, digest in stored:
            require(algorithm in checksums.DIGEST_SIZES, f"{algorithm!r} is no known algorithm")
            with filesystem.new_random_access_file(file.path) as reader:
                content = read_head(reader)
            same(digest, checksums.compute(algorithm, content), f"{file.path}'s {algorithm}")


@topic.check("path_exists")
def tells_what_exists(trial: Trial) -> None:
    """Files and directories exist. A free name does not, even if a file's name starts with it."""
    sample, exists = trial.sample, trial.filesystem.path_exists
    for path in [sample.file.path, *list(sample.listings)[:1]]:
        same(exists(path), True, f"the answer for {path}")
    same(exists(sample.missing), False, "the answer for a free name")
    if not trial.read_only:
        same(exists(sample.file.path[:-1]), False, "the answer for the start of a name")


@topic.check("paths_exist")
def answers_for_each_path(trial: Trial) -> None:
    """There is one answer for each path, in order."""
    there, missing = trial.sample.file.path, trial.sample.missing
    answers = trial.filesystem.paths_exist(iter([there, missing, there]))
    same(answers, [True, False, True], "the answer")
    same(trial.filesystem.paths_exist([]), [], "the answer for no paths")


@topic.check("is_directory")
def tells_directories_from_files(trial: Trial) -> None:
    """It is true for a directory and false for a file."""
    same(trial.filesystem.is_directory(trial.sample.file.path), False, "the answer for a file")
    for directory in list(trial.sample.listings)[:1]:
        same(trial.filesystem.is_directory(directory), True, "the answer for a directory")


@topic.check("get_file_size")
def gives_sizes(trial: Trial) -> None:
    """It gives the file's length."""
    file = trial.sample.file
    same(trial.filesystem.get_file_size(file.path), file.length, "the size")


@topic.check("new_random_access_file")
def reads_content(trial: Trial) -> None:
    """A file reads back as its content."""
    for file in trial.sample.files[:8]:
        content = trial.read(file.path)
        same(len(content or b""), min(file.length, HEAD_BYTES), f"the length read of {file.path}")
        same(content, file.head, f"the content of {file.path}")


@topic.check("new_random_access_file")
def fills_the_buffer(trial: Trial) -> None:
    """read_into fills the buffer from any offset, and is short only at the end of the file."""
    sample = trial.sample.file
    size = len(sample.head)
    with trial.filesystem.new_random_access_file(sample.path) as file:
        for start, end in ((size // 2, size), (0, size), (size // 3, size // 3 + 1), (0, 0)):
            buffer = bytearray(end - start)
            what = f"a read of {end - start} bytes at offset {start}"
            same(file.read_into(start, memoryview(buffer)), end - start, f"the count of {what}")
            same(bytes(buffer), sample.head[start:end], what)


@topic.check("new_random_access_file")
def stops_at_the_end(trial: Trial) -> None:
    """read_into gives what is left across the end of the file, and 0 at or past it."""
    sample = trial.sample.file
    with trial.filesystem.new_random_access_file(sample.path) as file:
        for offset, left in ((sample.length - 1, 1), (sample.length, 0), (sample.length + 999, 0)):
            count = file.read_into(offset, memoryview(bytearray(16)))
            same(count, left, f"the count at offset {offset} of {sample.length} bytes")


@topic.check("new_random_access_file")
def reads_exactly(trial: Trial) -> None:
    """read gives exactly the bytes asked for, or OutOfRangeError if the file ends first."""
    sample = trial.sample.file
    with trial.filesystem.new_random_access_file(sample.path) as file:
        same(file.read(0, 1), sample.head[:1], "the first byte")
        with raises(OutOfRangeError, "a read across the end"):
            file.read(sample.length - 1, 2)
        same(file.stat().length, sample.length, "the open file's length")
    file.close()
    file.cleanup()


@topic.check("new_random_access_file")
def reads_from_many_threads(trial: Trial) -> None:
    """Threads can share one open file, and each gets the bytes that it asked for."""
    sample = trial.sample.file

    def read_part(number: int) -> None:
        start = number * len(sample.head) // 8
        expected = sample.head[start : start + 64]
        buffer = bytearray(len(expected))
        file.read_into(start, memoryview(buffer))
        same(bytes(buffer), expected, f"a thread's read at offset {start}")

    with trial.filesystem.new_random_access_file(sample.path) as file:
        together(8, read_part)
        while_watching(lambda: read_part(3), lambda: read_part(6))


@topic.check("stat", "new_random_access_file")
def opens_from_many_threads(trial: Trial) -> None:
    """Any thread can describe and open files, while others do."""
    files = trial.sample.files

    def look(thread: int) -> None:
        file = files[thread % len(files)]
        same(trial.filesystem.stat(file.path).length, file.length, "a thread's length")
        same(trial.read(file.path), file.head, f"a thread's read of {file.path}")

    together(4, look)


@topic.check("open_listed_file")
def opens_what_was_described(trial: Trial) -> None:
    """A file that is opened from its statistics reads like any other."""
    sample = trial.sample.file
    statistics = trial.filesystem.stat(sample.path)
    with trial.filesystem.open_listed_file(sample.path, statistics) as file:
        same(read_head(file), sample.head, "the content")
        same(file.stat().length, sample.length, "the open file's length")


@topic.check("new_read_only_memory_region_from_file")
def gives_regions(trial: Trial) -> None:
    """A region holds the whole file, and cannot be written."""
    small = [file for file in trial.sample.files if 0 < file.length <= HEAD_BYTES]
    if not small:
        raise NotApplicable("there is no small file")
    with trial.filesystem.new_read_only_memory_region_from_file(small[0].path) as region:
        same(region.length(), small[0].length, "the length")
        same(bytes(region.data()), small[0].head, "the data")
        require(region.data().readonly, "the data is writable")
    region.cleanup()


@topic.check("new_read_only_memory_region_from_file")
def refuses_empty_regions(trial: Trial) -> None:
    """An empty file gives InvalidArgumentError."""
    empty = [file for file in trial.sample.files if not file.length]
    if not empty:
        raise NotApplicable("there is no empty file")
    with raises(InvalidArgumentError, "the region of an empty file"):
        trial.filesystem.new_read_only_memory_region_from_file(empty[0].path)


@topic.check("flush_caches")
def survives_a_flush(trial: Trial) -> None:
    """Flushing changes no content, and an open file stays usable."""
    sample = trial.sample.file
    with trial.filesystem.new_random_access_file(sample.path) as file:
        trial.filesystem.flush_caches()
        same(read_head(file), sample.head, "the content after a flush")


@topic.check("presign")
def presigns_a_url_that_needs_no_credentials(trial: Trial) -> None:
    """A presigned URL gives the bytes that a read gives, to a client with no credentials."""
    from urllib.error import HTTPError, URLError
    from urllib.request import urlopen

    file = trial.sample.file
    url = trial.filesystem.presign(file.path, 60)
    try:
        with urlopen(url, timeout=60) as response:
            same(response.read(len(file.head)), file.head, "the download")
    except HTTPError as error:
        error.close()
        raise Violation(f"the server answered {error.code} {error.reason}") from None
    except URLError as error:  # Its certificate may be one that only the plugin trusts.
        raise Doubt(f"the URL could not be reached: {error.reason}") from None
    with raises(NotFoundError, "presigning a missing file"):
        trial.filesystem.presign(trial.sample.missing, 60)
