"""Keeps the checkpoints of a Hugging Face ``Trainer`` on any scheme.

The store holds ordinary ``checkpoint-N`` folders, and one counts only while it has its
``trainer_state.json``. That file is written last and deleted first, so a kill at any moment leaves
the last finished step whole.
"""

from __future__ import annotations

import filecmp
import json
import os
import re
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from tensorvfs.base.exits import fail_at_exit
from tensorvfs.base.threads import Cancellation, Job, run_all
from tensorvfs.checkpoint.finding import TRAINER_ARGUMENTS, TRAINER_STATE
from tensorvfs.checkpoint.formats.weight_map import is_numbered_shard
from tensorvfs.checkpoint.training.ranks import ALONE, Meeting, current_world
from tensorvfs.checkpoint.training.roster import write_durably
from tensorvfs.files.allowances import StreamingMemory, files_at_once
from tensorvfs.files.copying import ATTEMPTS, CopyOptions, copy_file, is_same
from tensorvfs.files.listing import Walker
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api import FileStatistics
from tensorvfs.filesystem_api.errors import (
    AbortedError,
    CancelledError,
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    NoSuchBucket,
    NotFoundError,
    OpError,
    UnimplementedError,
)
from tensorvfs.filesystem_api.paths import PathLike
from tensorvfs.filesystem_api.versions import is_same_content
from tensorvfs.transfer.destinations import make_room
from tensorvfs.transfer.local_copies.fetching import local_copy
from tensorvfs.transfer.roles import is_weights

__all__ = ["Checkpoints"]

_STEP = re.compile(r"checkpoint-0?(0|[1-9][0-9]*)")
"""With a zero before its number, a folder stands in for a step that is being replaced."""
_ENDS = {TRAINER_ARGUMENTS, TRAINER_STATE}
"""By the first, ``tvfs ckpt latest`` knows a Trainer's folder, so it comes first and goes last."""
_SIGN = re.compile(r"\.uploading-([0-9]+)")
"""An empty file beside a step's folder. It tells an upload's leftovers from a damaged step."""
_STAGING = "_tensorvfs-upload-"
"""Trainer neither rotates such a name nor pushes it to the Hub."""


class Checkpoints(TrainerCallback):  # type: ignore[misc]
    """A callback that uploads each checkpoint to a folder, while training goes on.

    A checkpoint appears there whole or not at all, and old ones are pruned as ``save_total_limit``
    asks, but never the latest or the best. A failed upload is raised from ``train``. Give the
    callback to every rank, and list it after any other that adds files to a checkpoint.
    """

    def __init__(self, uri: PathLike) -> None:
        self._run = _Run(Location.of(uri).canonical())
        self._upload: _Upload | None = None
        self._fetched_best: tuple[int, str] | None = None
        """The best step of the run that was resumed, and its local copy."""
        self._seen: set[tuple[int, int]] = set()
        """The local steps that need no upload, each with the time of its save."""

    def latest(self) -> str | None:
        """Return a local folder for ``resume_from_checkpoint``, or None on a new run.

        If the last step has lost its state file, this raises ``DataLossError``.
        """
        self._wait()
        for _ in range(ATTEMPTS):
            if (step := self._run.last()) is None:
                return None
            if folder := self._run.download(step):
                return folder
        raise AbortedError("its latest step kept being pruned", uri=self._run.folder.uri)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Refuse a folder that is ahead of the run, and fetch a resumed run's best checkpoint."""
        self._wait()
        if state.is_hyper_param_search:
            raise UnimplementedError("the trials of a search cannot share a folder of checkpoints")
        with _meeting(args, f"train from step {state.global_step}") as meeting:
            best = meeting.from_leader(lambda: self._begin(args, state))
            # The state names its best checkpoint by a path on the disk that saved it.
            self._fetched_best = None
            if best is not None and (path := self._run.download(best)):
                state.best_model_checkpoint, self._fetched_best = path, (best, path)
            for litter in Path(args.output_dir).glob(f"{_STAGING}*"):
                shutil.rmtree(litter, ignore_errors=True)
            self._seen = _local_marks(args)
            meeting.from_leader(lambda: None)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Raise the failure of an upload that has ended."""
        # A run that is stopping may have saved its step again, which ``on_train_end`` sorts out.
        if self._upload and not (self._upload.job.is_running or control.should_training_stop):
            self._wait()

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Wait for the previous upload, and start this checkpoint's."""
        if self._fetched_best and _best_step(vars(state)) == self._fetched_best[0]:
            # Trainer takes any folder of that name in its output_dir, even one of another run.
            found, fetched = Path(state.best_model_checkpoint), Path(self._fetched_best[1])
            marks = (found / TRAINER_STATE, fetched / TRAINER_STATE)
            if not (marks[0].exists() and filecmp.cmp(*marks, shallow=False)):
                state.best_model_checkpoint = str(fetched)
        self._start(args, state, state.global_step)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Wait for the last upload. That may be of a save at SIGTERM, which no callback hears."""
        with _meeting(args, "end the training") as meeting:
            unseen = meeting.from_leader(lambda: _local_marks(args) - self._seen)
        if unseen:
            self._start(args, state, max(unseen)[0])
        self._wait()

    def _begin(self, args: TrainingArguments, state: TrainerState) -> int | None:
        """Check that the run may write to the folder, and return its best step so far."""
        folder, last = self._run.folder, self._run.last() or 0
        if is_same(folder, _output(args)):
            raise InvalidArgumentError("it is Trainer's own output_dir", uri=folder.uri)
        if last > state.global_step:
            raise FailedPreconditionError(
                f"it holds {_name(last)}, and this run starts at step "
                f"{state.global_step}; pass resume_from_checkpoint=checkpoints.latest(), "
                "delete the later steps, or use another folder",
                uri=folder.uri,
            )
        if not (resumed := self._run.find(state.global_step)):
            return None
        if not (args.save_only_model or args.deepspeed):
            _require_training_state(resumed)
        saved = json.loads(resumed.child(TRAINER_STATE).read_bytes())
        if (best := _best_step(saved)) is not None and args.load_best_model_at_end:
            found = self._run.find(best) or Location.of(saved["best_model_checkpoint"])
            if not _has_weights(found):  # Trainer would only warn, and end with the last weights.
                raise DataLossError(
                    "this is the best step, and it is missing or not whole; put it back, or turn "
                    "off load_best_model_at_end",
                    uri=folder.child(_name(best)).uri,
                )
        return best

    def _start(self, args: TrainingArguments, state: TrainerState, step: int) -> None:
        if self._upload and self._upload.step == step:  # Trainer has overwritten its files.
            self._upload.cancellation.cancel(CancelledError("the step has been saved again"))
            with suppress(OpError):
                self._wait()
        self._wait()
        best = _best_step(vars(state))
        self._upload = _Upload(self._run, args, step, best)
        self._seen = _local_marks(args)

    def _wait(self) -> None:
        if upload := self._upload:
            upload.job.wait()
            self._upload = None
            upload.raise_failure()


class _Upload:
    """One checkpoint on its way. Each file is sent by the first rank whose disk has it."""

    def __init__(self, run: _Run, args: TrainingArguments, step: int, best: int | None) -> None:
        self.step, self.cancellation = step, Cancellation()
        self._run, self._limit, self._best = run, args.save_total_limit, best
        self._meeting = meeting = _meeting(args, f"upload {_name(step)}")
        self._saved = _output(args).child(_name(step))
        self._staging = _output(args).child(f"{_STAGING}{meeting.rank}")
        self._withdraw_report: Callable[[], object] = lambda: None
        with ExitStack() as stack:
            stack.enter_context(meeting)
            meeting.from_leader(lambda: None)  # Every rank has written its files.
            self._visible = _names_in(self._saved)
            self._own = self._stage(meeting.ask(self._visible, self._share_out))
            meeting.from_leader(lambda: None)  # None goes on to rotate what another has to link.
            stack.pop_all()
        self.job = Job(self._send, holds_exit=True)

    def raise_failure(self) -> None:
        self._withdraw_report()
        if self.job.failure:
            raise self.job.failure

    def _share_out(self, visible: list[set[str]]) -> list[set[str]]:
        if TRAINER_STATE not in visible[0]:
            raise NotFoundError(
                f"it has no {TRAINER_STATE}; if output_dir holds later steps of another run, "
                "Trainer may have deleted this one as the oldest",
                uri=self._saved.uri,
            )
        shares, taken = [], set[str]()
        for names in visible:
            shares.append(names - taken)
            taken |= names
        return shares

    def _stage(self, names: set[str]) -> dict[str, FileStatistics]:
        """Link the files, so that Trainer can delete its folder during the upload.

        A second save of the step would show through the links, so they are checked once they are
        sent. The state file is sent after that check, and has to be a copy.
        """
        filesystem = self._saved.filesystem
        for name in names:
            make_room(staged := self._staging.child(name))
            keep = filesystem.copy_file if name == TRAINER_STATE else filesystem.link_file
            keep(self._saved.child(name).path, staged.path)
        return {name: self._staging.child(name).stat() for name in names}

    def _send(self) -> None:
        meeting, run, name = self._meeting, self._run, _name(self.step)
        target = run.folder.child(name)

        def begin() -> None:
            run.vacate(self.step, meeting.beat)
            _copy(self._own.keys() & {TRAINER_ARGUMENTS}, self._staging, target, meeting.beat)

        def publish() -> None:
            _copy([TRAINER_STATE], self._staging, target, meeting.beat)
            run.prune(self.step, self._limit, self._best)

        try:
            with meeting:
                meeting.from_leader(begin)
                self._send_own(target)
                meeting.from_leader(publish)
        except Exception as error:
            error.add_note(f"This happened in the background upload of {name} to {run.folder}.")
            self._withdraw_report = fail_at_exit(f"the upload of {name} has failed: {error}")
            raise
        finally:
            shutil.rmtree(self._staging.path, ignore_errors=True)

    def _send_own(self, target: Location) -> None:
        names = self._own.keys() - _ENDS
        _copy(names, self._staging, target, self._meeting.beat, self.cancellation)
        advice = "list Checkpoints after the callbacks that write there"
        for name, staged in self._own.items():
            if not is_same_content(self._staging.child(name).stat(), staged):
                message = f"it was written to during its upload; {advice}"
                raise AbortedError(message, uri=self._saved.child(name).uri)
        with suppress(OpError):  # It is being rotated.
            if self._own and (late := _names_in(self._saved) - self._visible):
                message = f"{self._saved.child(min(late))} came too late for the upload; {advice}"
                warnings.warn(message, stacklevel=1)


class _Run:
    """The folder of steps in the store. One job writes to it at a time."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder

    def find(self, step: int) -> Location | None:
        """Return the folder that holds a step whole."""
        return next(filter(_is_finished, self._places(step)), None)

    def finished(self) -> Iterator[int]:
        """Yield the finished steps, the last first."""
        steps = sorted(set(self._folders().values()), reverse=True)
        return (step for step in steps if self.find(step))

    def last(self) -> int | None:
        """Return the last finished step. Raise if a later one was finished once, and is no more."""
        folders, last = self._folders(), next(self.finished(), None)
        for folder, step in folders.items():
            if (last is not None and step <= last) or self._sign(step).stat_if_exists():
                continue
            # An upload may have ended since the listing.
            if _names_in(folder) and next(self.finished(), None) == last:
                message = f"it has no {TRAINER_STATE}; put that back, or delete this step"
                raise DataLossError(message, uri=folder.uri)
        return last

    def download(self, step: int) -> str | None:
        """Return a local copy of a step, or None if its job has pruned it."""
        if folder := self.find(step):
            try:
                if ((copy := local_copy(folder.uri)) / TRAINER_STATE).exists():
                    return str(copy)
            except (NotFoundError, AbortedError):
                if _is_finished(folder):
                    raise
        return None

    def vacate(self, step: int, beat: Callable[[], None]) -> None:
        """Empty a step's folder. If it is finished, a copy stands in until it is so again."""
        folder, stand_in = self._places(step)
        make_room(sign := self._sign(step))
        write_durably(sign, b"")
        if _is_finished(folder):
            _delete(stand_in)
            names = _names_in(folder)
            for turn in (names & {TRAINER_ARGUMENTS}, names - _ENDS, {TRAINER_STATE}):
                _copy(turn, folder, stand_in, beat)
        _delete(folder)

    def prune(self, latest: int, limit: int | None, best: int | None) -> None:
        """Delete the oldest steps beyond the limit, and what killed jobs have left of others."""
        folders = {folder: step for folder, step in self._folders().items() if step <= latest}
        if limit and limit > 0:
            kept = {latest, best}.intersection(folders.values())
            others = (step for step in self.finished() if step < latest and step not in kept)
            kept |= set(islice(others, max(0, limit - len(kept))))
        else:
            kept = set(folders.values())
        for folder, step in folders.items():
            is_needless = folder.name != _name(step) and self.find(step) != folder
            if is_needless or step not in kept:
                _delete(folder)
        signed = (int(each[1]) for each in map(_SIGN.fullmatch, self._entries()) if each)
        passed = [self._sign(step).path for step in signed if step <= latest]
        self.folder.filesystem.delete_files(passed)

    def _sign(self, step: int) -> Location:
        return self.folder.child(f".uploading-{step}")

    def _places(self, step: int) -> tuple[Location, Location]:
        return self.folder.child(_name(step)), self.folder.child(_name(f"0{step}"))

    def _entries(self) -> dict[str, FileStatistics]:
        try:
            return dict(self.folder.filesystem.scan(self.folder.path))
        except NoSuchBucket:
            raise
        except NotFoundError:
            return {}

    def _folders(self) -> dict[Location, int]:
        matches = (_STEP.fullmatch(n) for n, each in self._entries().items() if each.is_directory)
        return {self.folder.child(match[0]): int(match[1]) for match in matches if match}


def _meeting(args: TrainingArguments, subject: str) -> Meeting:
    world = current_world() if args.world_size > 1 else ALONE
    if world.size != args.world_size:
        raise UnimplementedError("with several processes, Checkpoints needs torch.distributed")
    return Meeting(world, subject, args.ddp_timeout)


def _name(step: int | str) -> str:
    return f"checkpoint-{step}"


def _output(args: TrainingArguments) -> Location:
    return Location.of(os.path.abspath(args.output_dir))


def _best_step(state: Mapping[str, Any]) -> int | None:
    path = state.get("best_model_checkpoint") or ""
    match = _STEP.fullmatch(re.split(r"[/\\]", path)[-1])
    return int(match[1]) if match else None


def _names_in(folder: Location) -> set[str]:
    entries = Walker().walk(folder) if folder.stat_if_exists() else ()
    return {each.name for each in entries if not each.is_directory}


def _local_marks(args: TrainingArguments) -> set[tuple[int, int]]:
    """Return each step in ``output_dir`` with the time of its state file."""
    marks = set()
    for file in Path(args.output_dir).glob(f"{_name('*')}/{TRAINER_STATE}"):
        if match := _STEP.fullmatch(file.parent.name):
            with suppress(FileNotFoundError):  # Another rank has rotated it.
                marks.add((int(match[1]), file.stat().st_mtime_ns))
    return marks


def _require_training_state(step: Location) -> None:
    """Trainer would start any of these afresh, and say nothing."""
    names = _names_in(step)
    for part in ("optimizer", "scheduler", "rng_state"):
        if not any(part in name for name in names):
            raise DataLossError(
                f"it has no {part} file, so the run would not go on as it was; put that back, "
                "delete this step, or start a new run from its weights",
                uri=step.uri,
            )


def _has_weights(step: Location) -> bool:
    return any(is_weights(name) and not is_numbered_shard(name) for name in _names_in(step))


def _is_finished(folder: Location) -> bool:
    return folder.child(TRAINER_STATE).stat_if_exists() is not None


def _copy(
    names: Iterable[str],
    source: Location,
    target: Location,
    beat: Callable[[], None],
    cancellation: Cancellation | None = None,
) -> None:
    """Copy files durably, since the steps before theirs will be deleted on the strength of it."""
    heeded, memory = cancellation or Cancellation(), StreamingMemory()

    def report(done: int, total: int) -> None:
        heeded.check()
        beat()

    def copy(name: str) -> None:
        found, options = source.child(name).stat(), CopyOptions(durable=True, report=report)
        make_room(target.child(name))
        with memory.held_for(found.length):
            copy_file(source.child(name), target.child(name), options, found)

    run_all(copy, names, files_at_once(source.filesystem, target.filesystem), heeded)


def _delete(step: Location) -> None:
    """Delete a step's folder, with the parts of files that a killed upload has left in it."""
    filesystem = step.filesystem
    with suppress(OpError):  # They are only litter, and listing them takes further rights.
        for write in filesystem.list_unfinished_writes(step.path):
            filesystem.discard_unfinished_write(write)
    names = _names_in(step)
    for turn in (names & {TRAINER_STATE}, names - _ENDS):
        for error in filesystem.delete_files([step.child(name).path for name in turn]).values():
            raise error
    with suppress(NotFoundError):
        filesystem.delete_recursively(step.path)
