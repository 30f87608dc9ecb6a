"""Each step of a run, whoever wrote it, as far as its indexes and listings tell."""

from __future__ import annotations

import json
import math
import ntpath
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint import latest, prefixes
from tensorvfs.checkpoint.engine.handle import open_source
from tensorvfs.checkpoint.finding import TRAINER_STATE, finished_steps
from tensorvfs.checkpoint.formats.tensorflow.remarks import Remarks, read_remarks
from tensorvfs.checkpoint.formats.tensorflow.v2 import V2Index
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.checkpoint.model.finiteness import Finiteness
from tensorvfs.checkpoint.model.names import natural_order
from tensorvfs.checkpoint.training.retention import best_among, reason_of, rules_among
from tensorvfs.checkpoint.training.roster import Roster
from tensorvfs.errors import FailedPreconditionError, NotFoundError, OpError
from tensorvfs.files.listing import Walker, raise_error
from tensorvfs.files.location import Location
from tensorvfs.filesystem_api.paths import PathLike

_NUMBERED = re.compile(r"(.*?)([0-9]{1,18})(?:-\?{5}-of-[0-9]{5})?", re.DOTALL)
_NO_METRICS = ("step", "epoch")
_DAMAGED_JSON = ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError


@dataclass
class Step:
    """One checkpoint of a run."""

    name: str
    prefix: str
    number: int | None
    series: str
    """Its name up to the number."""
    time: float | None = None
    nbytes: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    is_finite: bool | None = None
    """Whether its tensors are free of NaN and Inf; None if its writer did not record that."""
    nan: list[str] = field(default_factory=list)
    inf: list[str] = field(default_factory=list)
    """The tensors that hold Inf, but no NaN."""
    usual_inf: list[str] = field(default_factory=list)
    """Those of ``inf`` that hold it in each of several steps, as an attention mask does."""
    is_latest: bool = False
    is_set_aside: bool = False
    is_unlisted: bool = False
    """Whether the folder has a state file that leaves it out."""
    kept: list[str] = field(default_factory=list)
    """Why pruning spares it."""
    fault: str | None = None
    """Why it cannot be opened."""

    @classmethod
    def at(cls, location: Location) -> Step:
        match = _NUMBERED.fullmatch(name := location.name)
        return cls(name, location.uri, *((int(match[2]), match[1]) if match else (None, name)))

    @property
    def is_bad(self) -> bool:
        """Whether a metric or a tensor is NaN or infinite, other than a tensor that always is."""
        return bool(self.nan or self.new_inf) or not all(map(math.isfinite, self.metrics.values()))

    @property
    def new_inf(self) -> list[str]:
        return [name for name in self.inf if name not in self.usual_inf]


@dataclass
class RunLog:
    uri: str
    steps: list[Step]
    """In the order of their numbers."""

    @property
    def first_bad(self) -> Step | None:
        """The first bad step of the run as it stands, or else of those that were set aside."""
        bad = [step for step in self.steps if step.is_bad] or [s for s in self.steps if s.inf]
        return min(bad, key=lambda step: step.is_set_aside, default=None)

    @property
    def metric_names(self) -> list[str]:
        return list(dict.fromkeys(name for step in self.steps for name in step.metrics))


def read_log(run: PathLike) -> RunLog:
    """Describe the checkpoints of a training folder, or else its finished step folders."""
    folder = Location.of(run).canonical()
    if (found := prefixes.look(folder)) and not found.is_directory:
        raise FailedPreconditionError("this is a file; give the run's folder", uri=folder.uri)
    roster, threads = Roster(folder), folder.filesystem.read_hints.parallelism
    listed = {ntpath.basename(path): path for path in roster.paths}
    unlisted = (
        name
        for name in prefixes.checkpoints_among(folder, roster.listing.files)
        if _NUMBERED.fullmatch(name) and name not in listed and name not in roster.pruning
    )
    paths = [*listed.values(), *unlisted]
    steps = map_all(partial(_checkpoint_step, roster), paths, threads)
    for series in {step.series for step in steps if step.kept}:
        _rank_again(roster, {step.name: step for step in steps if step.series == series})
    if not steps:
        places = list(finished_steps(folder, prefixes.listing(folder)))
        steps = map_all(_folder_step, places, threads)
    if not steps:
        latest.require_store(folder)
        message = "there is no state file, numbered checkpoint or finished step"
        raise NotFoundError(message + ("" if found else "; give a run's folder"), uri=folder.uri)
    steps.sort(key=lambda step: (step.number or 0, natural_order(step.name)))
    steps[-1].is_latest |= not listed
    examined = [step for step in steps if step.is_finite is not None]
    usual = set.intersection(*(set(step.inf) for step in examined)) if examined[1:] else set()
    for step in examined:
        step.usual_inf = sorted(usual)
    return RunLog(folder.uri, steps)


def _checkpoint_step(roster: Roster, written: str) -> Step:
    folder, name = roster.folder, ntpath.basename(written)
    step, state = Step.at(folder.child(name)), roster.state
    step.time, step.kept = roster.saved_at.get(name), sorted(roster.kept.get(name, ()))
    step.is_set_aside = name in roster.aside
    if state:
        step.is_latest = name == ntpath.basename(state.model_checkpoint_path)
        step.is_unlisted = written not in state.all_model_checkpoint_paths and not step.is_latest
    try:
        if not (found := latest.find_written(folder, written)):
            raise NotFoundError("it is not there")
        step.prefix, source = found.location.uri, open_source(found)
        with closing(source.files):
            _measure(step, roster, list(map(source.files.locate, source.index.files)))
        if isinstance(source.index, V2Index) and source.index.listing:
            metrics, non_finite = read_remarks(source.index.listing)
            step.metrics = dict(metrics)
            if non_finite is not None:
                step.is_finite = not non_finite
                for tensor, worst in non_finite.items():
                    (step.nan if worst is Finiteness.NAN else step.inf).append(tensor)
    except (OpError, Malformed) as error:
        step.fault = error.message if isinstance(error, OpError) else str(error)
    return step


def _rank_again(roster: Roster, steps: Mapping[str, Step]) -> None:
    """Mark the best of a series as ``best_checkpoint`` would, since files change after a note."""
    current = [steps[n] for n in roster.saved_at if n in steps and n not in roster.aside]
    remarks = {
        step.name: Remarks(step.metrics, dict.fromkeys(step.nan, Finiteness.NAN))
        if step.metrics or not step.fault
        else None
        for step in current
    }
    noted = Counter(reason for step in steps.values() for reason in step.kept)
    for rule in rules_among(noted):
        reason = reason_of(rule)
        best = best_among(replace(rule, count=noted[reason]), remarks, roster.kept)
        for step in current:
            step.kept = sorted(
                {*step.kept, reason} if step.name in best else {*step.kept} - {reason}
            )


def _measure(step: Step, roster: Roster, files: list[Location]) -> None:
    step.nbytes = 0
    for file in files:
        listed = roster.listing.files.get(file.name) if file.parent == roster.folder else None
        if found := listed or file.stat_if_exists():
            step.nbytes += found.length
            step.time = step.time or found.mtime_nsec / 1e9 or None
        else:
            step.fault = step.fault or f"{file.name} is missing"


def _folder_step(folder: Location) -> Step:
    step = Step.at(folder)
    with suppress(NotFoundError):  # A trainer may be deleting it.
        entries = [each for each in Walker(raise_error).walk(folder) if not each.is_directory]
        step.nbytes = sum(each.statistics.length for each in entries)
        step.time = max((each.statistics.mtime_nsec / 1e9 for each in entries), default=0) or None
        if any(each.name == TRAINER_STATE for each in entries):
            try:
                step.metrics = _trainer_metrics(folder.child(TRAINER_STATE).read_bytes())
            except _DAMAGED_JSON:
                step.fault = f"{TRAINER_STATE} is damaged"
    return step


def _trainer_metrics(content: bytes) -> dict[str, float]:
    """Return what Hugging Face's Trainer logged at the very step that it saved."""
    state = json.loads(content)
    return {
        name: float(value)
        for logged in state.get("log_history", ())
        if logged.get("step") == state["global_step"]
        for name, value in logged.items()
        if name not in _NO_METRICS and isinstance(value, int | float)
    }
