"""A save's metrics, and the reasons to keep a checkpoint beside the latest ones."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from tensorvfs.base.threads import map_all
from tensorvfs.checkpoint.formats.tensorflow.layout import INDEX_SUFFIX, V2_LAYOUT
from tensorvfs.checkpoint.formats.tensorflow.remarks import Remarks, read_remarks
from tensorvfs.checkpoint.model.faults import Malformed
from tensorvfs.checkpoint.model.finiteness import Finiteness
from tensorvfs.checkpoint.survey import Survey, read_manifest
from tensorvfs.errors import InvalidArgumentError
from tensorvfs.filesystem_api import FileStatistics

PERIODIC, ROLLBACK = "periodic", "rollback"
"""Reasons as the state file has them. A ``Best`` has its own, such as ``best:min:loss``."""


@dataclass(frozen=True)
class Best:
    """Asks a ``CheckpointDirectory`` to keep the ``count`` checkpoints that are best by a metric.

    ``mode`` tells whether the lowest or the highest value is best. A save that lacks the metric,
    or for which it is NaN or infinite, is never the best. Of equal ones, the earlier is better.
    """

    metric: str
    mode: Literal["min", "max"] = "min"
    count: int = 1

    def __post_init__(self) -> None:
        _check_name(self.metric)
        if self.mode not in ("min", "max"):
            raise InvalidArgumentError(f"mode must be 'min' or 'max', not {self.mode!r}")
        object.__setattr__(self, "count", whole("count", self.count, least=1))


def reason_of(best: Best) -> str:
    return f"best:{best.mode}:{best.metric}"


def rules_among(reasons: Iterable[str]) -> list[Best]:
    """Return the rules that these reasons stand for."""
    modes: tuple[Literal["min", "max"], ...] = ("min", "max")
    return [
        Best(metric, mode)
        for reason in sorted(set(reasons))
        for mode in modes
        if (metric := reason.removeprefix(f"best:{mode}:")) not in (reason, "")
    ]


def ranking(best: Best, saves: Mapping[str, Remarks | None]) -> list[str]:
    """Return the names of the best of some checkpoints, which are given oldest first.

    A loss is often measured before the update that ruins the weights. So one whose tensors hold
    NaN comes after all others. It still counts, since some models always hold NaN.
    """
    sign = 1 if best.mode == "min" else -1
    scores = {
        name: (Finiteness.NAN in (remarks.non_finite or {}).values(), sign * value)
        for name, remarks in saves.items()
        if remarks and math.isfinite(value := remarks.metrics.get(best.metric, math.nan))
    }
    return sorted(scores, key=scores.__getitem__)[: best.count]


def best_among(
    best: Best, saves: Mapping[str, Remarks | None], kept: Mapping[str, Collection[str]]
) -> list[str]:
    """As ``ranking``, but one that was kept as the best and cannot be read still comes first.

    Loading that should fail, and not quietly give the second best.
    """
    unread = [name for name in saves if not saves[name] and reason_of(best) in kept.get(name, ())]
    return [*unread, *ranking(best, saves)][: best.count]


def as_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """Check a save's metrics, and copy them. A value may be any framework's one-element tensor."""
    if metrics is not None and not hasattr(metrics, "items"):
        kind = type(metrics).__name__
        raise InvalidArgumentError(f"metrics must be a mapping from names to numbers, not a {kind}")
    return {_check_name(name): _number(name, value) for name, value in (metrics or {}).items()}


def whole(what: str, value: Any, *, least: int) -> int:
    with suppress(TypeError, ValueError, OverflowError):
        if int(value) == value and value >= least:
            return int(value)
    raise InvalidArgumentError(f"{what} must be a whole number from {least} up, not {value!r}")


def _check_name(name: object) -> str:
    with suppress(UnicodeEncodeError):
        if isinstance(name, str) and name.encode():
            return name
    raise InvalidArgumentError(f"a metric's name must be text that is not empty, not {name!r}")


def _number(name: str, value: Any) -> float:
    with suppress(TypeError, ValueError, RuntimeError, OverflowError):
        # TensorFlow's tensors have no item(), and float() alone would take text too.
        plain = value if hasattr(value, "item") or not hasattr(value, "numpy") else value.numpy()
        plain = plain.item() if hasattr(plain, "item") else plain
        if isinstance(plain, Real):
            return float(plain)
    raise InvalidArgumentError(f"the metric {name!r} must be one real number, not {value!r:.80}")


class RemarksCache:
    """Reads each version of an index once, since every save has to rank all that are kept."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[FileStatistics, Remarks]] = {}

    def read(self, listing: Survey, names: Iterable[str]) -> Mapping[str, Remarks | None]:
        """Return each checkpoint's remarks, or None if its index is damaged, archived or gone."""
        indexes = {name: listing.files[name + INDEX_SUFFIX] for name in names}
        known = {name: each for name, each in self._known.items() if indexes.get(name) == each[0]}

        def fetch(name: str) -> None:
            manifest = read_manifest(listing.folder.child(name + INDEX_SUFFIX), V2_LAYOUT)
            with suppress(Malformed):
                known[name] = indexes[name], read_remarks(manifest.content if manifest else b"")

        unknown = [name for name in indexes if name not in known]
        map_all(fetch, unknown, listing.folder.filesystem.read_hints.parallelism)
        self._known = known
        return {name: known[name][1] if name in known else None for name in indexes}
