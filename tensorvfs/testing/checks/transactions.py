"""The transaction operations."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tensorvfs.errors import AbortedError, FailedPreconditionError, NotFoundError, OpError
from tensorvfs.filesystem_api import Transaction, paths
from tensorvfs.testing.threads import together, while_watching
from tensorvfs.testing.trial import NotApplicable, Topic, Trial, raises, require, same

topic = Topic(writes=True)

_ATOMIC = "atomic_writes"
_FOREIGN = "tvfs-other-scheme://some/path"
_BEFORE = {"kept": b"old", "moved": b"moving", "removed": b"doomed"}


@topic.check("start_transaction", "end_transaction", guarantee=_ATOMIC)
def publishes_at_the_end(trial: Trial) -> None:
    """Writes, copies, renames and removals stay invisible until the end, and then all appear."""
    top = trial.folder(_BEFORE)
    with _started(trial) as token:
        _stage_everything(token, top)
        same(trial.tree(top), _BEFORE, "the folder before the end")
        trial.filesystem.end_transaction(token)
    after = {"kept": b"new", "fresh": b"", "copy": b"new", "arrived": b"moving"}
    same(trial.tree(top), after, "the folder after the end")
    same(trial.filesystem.list_unfinished_writes(top), [], "what is left unfinished")


@topic.check("abort_transaction", guarantee=_ATOMIC)
def aborts(trial: Trial) -> None:
    """Aborting changes nothing and leaves nothing."""
    top = trial.folder(_BEFORE)
    with _started(trial) as token:
        _stage_everything(token, top)
        trial.filesystem.abort_transaction(token)
    same(trial.tree(top), _BEFORE, "the folder")
    same(trial.filesystem.list_unfinished_writes(top), [], "what is left unfinished")


@topic.check("end_transaction", guarantee=_ATOMIC)
def publishes_in_order(trial: Trial) -> None:
    """Steps take effect in the order staged, and plain calls never join the transaction."""
    path = trial.new_file()
    with _started(trial) as token:
        _stage(token, path, b"first")
        _stage(token, path, b"second")
        trial.write(path, b"plain")
        same(trial.read(path), b"plain", "a plain write during the transaction")
        trial.filesystem.end_transaction(token)
    same(trial.read(path), b"second", "the content")


@topic.check("end_transaction", guarantee=_ATOMIC)
def tells_what_was_published(trial: Trial) -> None:
    """If the end fails midway, its error names what was published, and the rest is dropped."""
    first, source, last = trial.new_file(), trial.new_file(b"vanishes"), trial.new_file()
    with _started(trial) as token:
        _stage(token, first, b"1")
        token.rename_file(source, trial.new_file())
        _stage(token, last, b"3")
        trial.filesystem.delete_file(source)
        with raises(OpError, "an end whose rename has lost its source") as caught:
            trial.filesystem.end_transaction(token)
    visible = tuple(path for path in (first, last) if trial.filesystem.path_exists(path))
    same(caught[0].published, visible, "the error's published")
    all_or_nothing = trial.filesystem.guarantees.atomic_transactions
    require(visible in ([()] if all_or_nothing else [(), (first,)]), f"{visible} appeared")


@topic.check("end_transaction", "abort_transaction", "add_to_transaction", guarantee=_ATOMIC)
def frees_the_token(trial: Trial) -> None:
    """A token that was ended or aborted gives NotFoundError."""
    filesystem = trial.filesystem
    for finish in (filesystem.end_transaction, filesystem.abort_transaction):
        token = filesystem.start_transaction()
        finish(token)
        with raises(NotFoundError, "ending it"):
            filesystem.end_transaction(token)
        with raises(NotFoundError, "aborting it"):
            filesystem.abort_transaction(token)
        with raises(NotFoundError, "adding to it"):
            filesystem.add_to_transaction(trial.new_file(), token)


@topic.check("add_to_transaction", "get_transaction_for_path", guarantee=_ATOMIC)
def reserves_paths(trial: Trial) -> None:
    """A path that was added, a directory or a missing one too, is the token's until its end."""
    filesystem, directory, missing = trial.filesystem, trial.folder(), trial.new_file()
    with _started(trial) as token:
        for path in (directory, missing):
            filesystem.add_to_transaction(path, token)
            same(filesystem.get_transaction_for_path(path), token, f"the transaction of {path}")
        with raises(NotFoundError, "asking for a path in no transaction"):
            filesystem.get_transaction_for_path(f"{missing}-other")
        with raises(FailedPreconditionError, "asking for another filesystem's path"):
            filesystem.get_transaction_for_path(_FOREIGN)
        filesystem.end_transaction(token)
    with raises(NotFoundError, "asking after the end"):
        filesystem.get_transaction_for_path(missing)


@topic.check("add_to_transaction", guarantee=_ATOMIC)
def keeps_others_out(trial: Trial) -> None:
    """A path in another transaction gives FailedPreconditionError."""
    path = trial.new_file()
    with _started(trial) as first, _started(trial, is_second=True) as second:
        trial.filesystem.add_to_transaction(path, first)
        with raises(FailedPreconditionError, "adding it to a second transaction"):
            trial.filesystem.add_to_transaction(path, second)


@topic.check("get_or_start_transaction_for_path", guarantee=_ATOMIC)
def starts_when_needed(trial: Trial) -> None:
    """It starts one transaction for a path, and gives NotFoundError for another filesystem's."""
    path, get = trial.new_file(), trial.filesystem.get_or_start_transaction_for_path
    token = get(path)
    try:
        same(get(path), token, "the second answer")
    finally:
        trial.filesystem.abort_transaction(token)
    with raises(NotFoundError, "asking for another filesystem's path"):
        get(_FOREIGN)


@topic.check("decode_transaction_token", guarantee=_ATOMIC)
def describes_tokens(trial: Trial) -> None:
    """It gives some text."""
    with _started(trial) as token:
        text: object = trial.filesystem.decode_transaction_token(token)
    require(isinstance(text, str) and text, f"it gave {text!r}")


@topic.check("start_transaction", guarantee=_ATOMIC)
def keeps_threads_apart(trial: Trial) -> None:
    """Transactions in different threads are independent: one's abort spares the other's files."""
    files = [trial.new_file(), trial.new_file()]
    with _started(trial) as first, _started(trial, is_second=True) as second:
        tokens = [first, second]
        finish = [trial.filesystem.abort_transaction, trial.filesystem.end_transaction]
        together(2, lambda thread: _stage(tokens[thread], files[thread], b"content"))
        together(2, lambda thread: finish[thread](tokens[thread]))
    same([trial.read(path) for path in files], [None, b"content"], "the pair of files")


@topic.check("end_transaction", guarantee="atomic_transactions")
def publishes_in_one_step(trial: Trial) -> None:
    """With atomic_transactions, whoever sees the first file of a transaction sees the last."""
    first, last = trial.new_file(b"old"), trial.new_file(b"old")

    def look() -> None:
        with suppress(AbortedError):
            seen = trial.read(first), trial.read(last)
            require(seen != (b"new", b"old"), "the first was new while the last was old")

    with _started(trial) as token:
        for path in (first, last):
            _stage(token, path, b"new")
        while_watching(look, lambda: trial.filesystem.end_transaction(token))


@contextmanager
def _started(trial: Trial, *, is_second: bool = False) -> Iterator[Transaction]:
    """Return a token, and see to it that a failed check leaves none open."""
    try:
        token = trial.filesystem.start_transaction()
    except FailedPreconditionError:
        if is_second:
            raise NotApplicable("one transaction is open at a time") from None
        raise
    try:
        yield token
    finally:
        with suppress(NotFoundError):
            trial.filesystem.abort_transaction(token)


def _stage(token: Transaction, path: str, content: bytes) -> None:
    with token.new_writable_file(path) as file:
        file.append(content)
        file.sync()


def _stage_everything(token: Transaction, top: str) -> None:
    def at(name: str) -> str:
        return paths.join(top, name)

    _stage(token, at("kept"), b"new")
    _stage(token, at("fresh"), b"")
    token.copy_file(at("kept"), at("copy"))
    token.rename_file(at("moved"), at("arrived"))
    token.delete_file(at("removed"))
