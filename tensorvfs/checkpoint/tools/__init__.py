"""Jobs on whole checkpoints, on any scheme and in bounded memory.

They choose tensors with ``include`` and ``exclude``, call ``progress(done, total)`` with bytes,
and run on threads unless ``executor`` is a ``distributed.Client`` or another executor.
"""

from tensorvfs.checkpoint.report import pages as _pages  # noqa: F401 (registers them for to_html)
from tensorvfs.checkpoint.tools.averaging import Average, average
from tensorvfs.checkpoint.tools.comparing import Comparison, Difference, ValueDifference, diff
from tensorvfs.checkpoint.tools.copying import copy_checkpoint
from tensorvfs.checkpoint.tools.editing import convert, edit
from tensorvfs.checkpoint.tools.measuring import Histogram, Statistics, TensorStatistics, stats
from tensorvfs.checkpoint.tools.output import Rewrite
from tensorvfs.checkpoint.tools.scopes import Scope, tree
from tensorvfs.checkpoint.tools.verifying import Damage, Verification, verify
from tensorvfs.checkpoint.training.gc import Leftover, collect_garbage

__all__ = [
    "Average",
    "Comparison",
    "Damage",
    "Difference",
    "Histogram",
    "Leftover",
    "Rewrite",
    "Scope",
    "Statistics",
    "TensorStatistics",
    "ValueDifference",
    "Verification",
    "average",
    "collect_garbage",
    "convert",
    "copy_checkpoint",
    "diff",
    "edit",
    "stats",
    "tree",
    "verify",
]
