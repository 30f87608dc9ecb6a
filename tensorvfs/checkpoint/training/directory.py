"""A training folder: numbered checkpoints, the oldest deleted, and a state file for TensorFlow."""

from __future__ import annotations

import ntpath
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Self

from tensorvfs.base.exits import fail_at_exit, is_past_waiting, is_pool_worker
from tensorvfs.base.forks import Origin
from tensorvfs.base.threads import Job
from tensorvfs.checkpoint import latest, runs
from tensorvfs.checkpoint.checkpoint import load_checkpoint
from tensorvfs.checkpoint.commit.protocol import Commit
from tensorvfs.checkpoint.formats.tensorflow.layout import V2_LAYOUT
from tensorvfs.checkpoint.formats.tensorflow.remarks import Remarks, read_remarks
from tensorvfs.checkpoint.formats.tensorflow.v2_writer import V2Writer
from tensorvfs.checkpoint.training.gc import clear_killed, marked
from tensorvfs.checkpoint.training.nested.state import load_together, take_state, world_for
from tensorvfs.checkpoint.training.ranks import (
    ALONE,
    DEFAULT_TIMEOUT,
    Meeting,
    World,
    checked_timeout,
)
from tensorvfs.checkpoint.training.retention import Best, RemarksCache, as_metrics, whole
from tensorvfs.checkpoint.training.roster import Roster
from tensorvfs.checkpoint.training.rotation import Rotation
from tensorvfs.checkpoint.training.saving import Destination, save_together
from tensorvfs.checkpoint.training.shares import EarlierShard, Share, earlier_shards
from tensorvfs.checkpoint.writing.inputs import Snapshot, as_tensor_set
from tensorvfs.checkpoint.writing.targets import require_replaceable, shard_size_limit
from tensorvfs.errors import (
    AbortedError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
)
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api.paths import PathLike
from tensorvfs.loader.uris import uri_text


@dataclass(frozen=True)
class Save:
    """One checkpoint of a ``CheckpointDirectory``."""

    number: int
    prefix: str
    time: float
    """When it was saved, in seconds since 1970."""
    metrics: dict[str, float]
    is_finite: bool | None
    """Whether its tensors are free of NaN and Inf; None if its writer did not record that."""


def _checked(number: Any) -> int:
    return whole("a checkpoint's number", number, least=0)


def _spelt(number: Any) -> object:
    """Return a number in a form that is the same on every rank, whatever device it is on."""
    with suppress(InvalidArgumentError):
        return _checked(number)
    return number


class _BackgroundSave:
    """A save on a thread of its own. If nobody waits for its failure, that fails the program."""

    def __init__(self, save: Callable[[], None], prefix: Location) -> None:
        self._origin = Origin()
        self._withdraw: Callable[[], object] = lambda: None
        self._job = Job(partial(self._run, save, prefix), holds_exit=True)
        if is_past_waiting():
            self._job.wait()

    def _run(self, save: Callable[[], None], prefix: Location) -> None:
        try:
            save()
        except BaseException as error:
            self._withdraw = fail_at_exit(f"the background save of {prefix} failed: {error}")
            raise

    def wait(self) -> BaseException | None:
        if not self._origin.is_here():
            return None  # The save, and its outcome, are the parent's.
        self._job.wait()
        self._withdraw()
        return self._job.failure


class CheckpointDirectory:
    """Saves ``ckpt-1``, ``ckpt-2``, ... and keeps the last ``max_to_keep``; None keeps all.

    Beside those it keeps the ones that ``keep_best`` names, and each whose number is a multiple of
    ``keep_every``. A later job with other settings does not delete what these have kept.

    With ``incremental=True``, tensors that have not changed since the last save are not sent
    again. If a rank makes no progress for ``timeout`` seconds, a save from many ranks fails.

    Numbering goes on from what the folder holds. Checkpoints of another ``checkpoint_name`` are
    never deleted. As a context manager, it waits for a background save at the end.
    """

    def __init__(
        self,
        directory: PathLike,
        max_to_keep: int | None = None,
        *,
        keep_best: Best | None = None,
        keep_every: int | None = None,
        checkpoint_name: str = "ckpt",
        max_shard_size: int | str | None = None,
        incremental: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        if max_to_keep is not None:
            max_to_keep = whole("max_to_keep", max_to_keep, least=1)
        if keep_every is not None:
            keep_every = whole("keep_every", keep_every, least=1)
        if not isinstance(keep_best, Best | None):
            raise InvalidArgumentError(
                f"keep_best takes a rule such as tensorvfs.Best('loss', 'min'), not {keep_best!r}"
            )
        if not checkpoint_name or ntpath.basename(checkpoint_name) != checkpoint_name:
            raise InvalidArgumentError(
                f"checkpoint_name must be a bare name, not {checkpoint_name!r}"
            )
        self.directory = uri_text(directory)
        self._folder = Location.of(directory).canonical()
        self._rotation = Rotation(self._folder, checkpoint_name, max_to_keep, keep_best, keep_every)
        self._limit = shard_size_limit(max_shard_size)
        self._is_incremental, self._timeout = incremental, checked_timeout(timeout)
        self._pending: _BackgroundSave | None = None
        self._snapshot = Snapshot()

    @property
    def latest_checkpoint(self) -> str | None:
        """The prefix of the last finished save, or None. Its own name comes before others."""
        run = self._rotation.roster()
        if not (name := run.resumable()):
            return runs.latest_checkpoint(self._folder.uri) if run.state else None
        if not (found := latest.locate(self._folder, name)):
            if self._rotation.roster().resumable() != name:  # A trainer has just pruned it.
                return self.latest_checkpoint
            message = "the state file names this checkpoint, which is not there"
            raise NotFoundError(message, uri=self._folder.child(name).uri)
        return found.uri

    @property
    def checkpoints(self) -> list[str]:
        """The prefixes that are kept, oldest first: those of its own name, if there are any.

        Those that a rollback has set aside are left out.
        """
        run = self._rotation.roster()
        others = (name for name in run.saved_at if name not in run.aside)
        return [self._folder.child(name).uri for name in run.current() or others]

    @property
    def best_checkpoint(self) -> str | None:
        """The prefix of the best finished save, or None if there is none.

        Without ``keep_best``, it goes by the rule of the job that wrote the folder.
        """
        name = self._rotation.best()
        return name and self._folder.child(name).uri

    def history(self) -> list[Save]:
        """Return the kept saves of this ``checkpoint_name``, oldest first, reading no weights.

        Each has ``number``, ``prefix``, ``time``, ``metrics`` and ``is_finite``. Those that a
        rollback has set aside are left out.
        """
        self.wait()
        run = self._rotation.roster()
        return [
            Save(
                run.number(name),
                self._folder.child(name).uri,
                run.saved_at.get(name) or run.modified_at(name),
                dict(remarks.metrics) if remarks else {},
                not remarks.non_finite if remarks and remarks.non_finite is not None else None,
            )
            for name, remarks in self._rotation.remarks.read(run.listing, run.current()).items()
        ]

    def save(
        self,
        tensors: Mapping[str, Any],
        number: int | None = None,
        *,
        metrics: Mapping[str, Any] | None = None,
        background: bool = False,
    ) -> str:
        """Save under the next number, or the one given, and return the prefix.

        ``metrics`` are named numbers, such as the loss, which are committed with the checkpoint.
        If you save the latest step again, having saved or loaded it, it keeps those not given.

        In the background, arrays are copied first, so training may change them at once. Its
        failure is raised by ``wait`` or by the next ``save``; without either, it fails the
        program at its exit. A pool's worker saves in the foreground, since a pool may end it.
        """

        def take(_: Meeting, snapshot: Snapshot | None) -> Callable[[], Share]:
            return partial(Share, as_tensor_set(tensors, snapshot=snapshot))

        return self._start(ALONE, take, number, metrics, background)

    def save_state(
        self,
        tree: Any,
        number: int | None = None,
        *,
        metrics: Mapping[str, Any] | None = None,
        background: bool = False,
        collective: bool | None = None,
    ) -> str:
        """As ``save``, for nested state such as ``tensorvfs.save_state`` takes.

        In a save from many ranks, the metrics are those of rank 0.
        """
        world = world_for(tree, collective)
        return self._start(world, partial(take_state, tree), number, metrics, background)

    def load_state(
        self,
        like: Any = None,
        *,
        number: int | None = None,
        partial: bool = False,
        collective: bool | None = None,
    ) -> Any:
        """Return the state last saved under this ``checkpoint_name``, or None on a new run.

        With ``number``, it returns the state of that save, or raises ``NotFoundError``.
        A damaged checkpoint or state file raises, so that no job starts from scratch unawares.
        The other arguments are those of ``tensorvfs.load_state``.
        """

        def choose() -> str | None:
            run = self._rotation.roster()
            name = run.resumable() if number is None else run.find(_checked(number))
            # A job that is under way may load a step by its number only to look at it.
            if name == run.resumable() and (number is None or not self._rotation.head):
                self._rotation.head = run.head(name or "")
            return name

        which = "the latest checkpoint" if number is None else f"checkpoint {_spelt(number)}"
        with self._meeting(world_for(like, collective), f"load {which}") as meeting:
            self.wait()
            if (name := meeting.from_leader(choose)) is None:
                return None
            with self._noticing_pruning(name) if number is None else nullcontext():
                checkpoint = load_checkpoint(self._folder.child(name).uri)
            return load_together(meeting, checkpoint, like, partial)

    def roll_back(self, number: int) -> str:
        """Make an earlier save the latest, keep it from being pruned, and return its prefix.

        The later ones are set aside: they no longer count as part of the run, and pruning takes
        them first. Nothing is deleted until the next save, so rolling back to one undoes this.
        """
        self.wait()
        return self._folder.child(self._rotation.roll_back(_checked(number))).uri

    def wait(self) -> None:
        """Wait for the background save, and raise its failure if it had one."""
        if pending := self._pending:
            failure = pending.wait()
            self._pending = None
            if failure:
                raise failure

    def _start(
        self,
        world: World,
        take: Callable[[Meeting, Snapshot | None], Callable[[], Share]],
        number: int | None,
        metrics: Mapping[str, Any] | None,
        background: bool,
    ) -> str:
        which = "the next checkpoint" if number is None else f"checkpoint {_spelt(number)}"
        with ExitStack() as stack:
            meeting = stack.enter_context(self._meeting(world, f"save {which}"))
            self.wait()
            writer = V2Writer(as_metrics(metrics))
            background = background and not is_pool_worker()
            chosen = None if number is None else _checked(number)
            # The folder is read during the copy. Only the next number has to wait for it.
            is_early = background and not meeting.rank
            before = Job(self._rotation.roster).result if is_early else cache(self._rotation.roster)
            share = take(meeting, self._snapshot if background else None)
            if chosen is None:
                chosen = meeting.from_leader(lambda: before().next_number())
            destination = self._destination(chosen, writer, before, is_numbered=number is not None)
            stack.pop_all()

        def save() -> None:
            with meeting:
                save_together(meeting, share(), destination)

        if background:
            self._pending = _BackgroundSave(save, destination.prefix)
        else:
            save()
        return destination.prefix.uri

    def _destination(
        self, number: int, writer: V2Writer, before: Callable[[], Roster], *, is_numbered: bool
    ) -> Destination:
        rotation, name = self._rotation, f"{self._rotation.checkpoint_name}-{number}"

        old: Remarks | None = None

        def begin() -> Commit:
            nonlocal old
            run = before()  # A damaged state file is better found before the save than after.
            commit = Commit(self._folder, name, V2_LAYOUT)
            require_replaceable(commit, overwrite=is_numbered)
            rotation.admit(name, run, is_repeat := rotation.repeats(name, run), is_numbered)
            commit.is_name_reused |= number <= run.highest()
            # A last save before the job ends often has no metrics, and its step may be the best.
            if is_repeat and (old := RemarksCache().read(run.listing, [name])[name]):
                writer.metrics = {**old.metrics, **(writer.metrics or {})}
            return commit

        def publish(commit: Commit, index: bytes) -> None:
            if old and old.non_finite is not None and (old.metrics or before().kept.get(name)):
                for tensor in sorted({*(read_remarks(index).non_finite or ())} - {*old.non_finite}):
                    raise FailedPreconditionError(
                        f"{tensor!r} now holds NaN or Inf, so the earlier save of this step stays; "
                        "save it under another number",
                        uri=prefix.uri,
                    )
            rotation.publish(commit, index, before())

        def finish() -> None:
            rotation.add(name, run := before())
            clear_killed(run.listing, set(run.own(marked(run.listing))) - {name})

        def earlier(commit: Commit) -> list[EarlierShard]:
            return earlier_shards(before(), commit)

        prefix, limit = self._folder.child(name), self._limit
        return Destination(
            prefix, writer, limit, begin, finish, earlier if self._is_incremental else None, publish
        )

    @contextmanager
    def _noticing_pruning(self, name: str) -> Iterator[None]:
        try:
            yield
        except NotFoundError as error:
            if self._rotation.roster().resumable() == name:
                raise
            message = "another job has saved a later step and pruned this one; load again"
            raise AbortedError(message, uri=self._folder.child(name).uri) from error

    def _meeting(self, world: World, job: str) -> Meeting:
        place = self._folder.child(self._rotation.checkpoint_name)
        return Meeting(world, f"{job} of {place.uri}", self._timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._snapshot = Snapshot()  # Its memory goes once the save is done with it.
        self.wait()
