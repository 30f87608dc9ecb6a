"""Results in words, the same on a page and in a terminal."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tensorvfs.checkpoint.model.names import STRUCTURE_NAME

if TYPE_CHECKING:
    from tensorvfs.checkpoint.tools.comparing import Difference


def number(value: float | None) -> str:
    return "" if value is None else str(value) if isinstance(value, int) else f"{value:.4g}"


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Drop the ending that every TensorFlow 2 variable has, unless two names would be the same."""
    short = {name: name.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE") for name in names}
    return {name: brief if brief and brief not in short else name for name, brief in short.items()}


def describe_difference(difference: Difference) -> str:
    (first_type, second_type), (first_shape, second_shape) = difference.dtypes, difference.shapes
    if first_shape is None or second_shape is None:
        return difference.status
    if difference.name == STRUCTURE_NAME and difference.status != "same":
        return "the containers, or the types of their items"
    if difference.status == "not examined":
        return f"not examined: {first_type} cannot be read"
    if first_shape != second_shape:
        return f"shape {first_shape} vs {second_shape}"
    facts = [f"dtype {first_type} vs {second_type}"] if difference.status == "dtype" else []
    if difference.differing:
        facts.append(f"{difference.differing:,} of {math.prod(first_shape):,} values")
    return ", ".join(facts) or ("within tolerance" if difference.max_error else "same")
