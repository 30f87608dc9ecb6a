"""The optional folder of real and edge-case files that lies beside the project."""

import json
from pathlib import Path

import pytest

PROJECT = Path(__file__).resolve().parents[2]
SHARED = PROJECT.parent / "shared"


def cases(*kinds):
    """Give pytest parameters ``(folder, expected)`` for the cases of these kinds."""
    found = [
        pytest.param(path.parent, expected, id=path.parent.name)
        for path in sorted(SHARED.glob("*/*/expected.json"))
        if (expected := json.loads(path.read_text()))["kind"] in kinds
    ]
    absent = pytest.mark.skip(reason="the public corpus (../shared) is not beside the project")
    return found or [pytest.param(None, None, marks=absent)]
