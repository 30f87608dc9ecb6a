"""What plain ``make test`` leaves out."""

import subprocess
import sys

from tests.support.shared import PROJECT

TESTS = """
from pytest import mark

@mark.parametrize("size", "12")
@mark.parametrize("root", ["local", "memory", "s3", "gcs", "azure"])
def test_everywhere(root, size): ...

@mark.parametrize("fault", "abc")
@mark.parametrize("store", ["s3", "gcs"])
def test_stores(store, fault): ...

@mark.parametrize("size", "123")
@mark.parametrize("kind", "abc")
@mark.sweep(2)
def test_sweep(kind, size): ...
"""


def test_each_test_keeps_a_sample_of_unlike_cases(tmp_path):
    (tmp_path / "test_cases.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.slow", "-m", "not slow"]
    command += ["--collect-only", "-q", "-p", "no:cacheprovider", "-c", "pyproject.toml", tmp_path]
    lines = subprocess.check_output(command, cwd=PROJECT, text=True).splitlines()

    def quick(name):
        ids = [line.partition(f"::test_{name}[")[2].rstrip("]") for line in lines]
        return zip(*(each.split("-") for each in ids if each), strict=True)

    roots, _ = quick("everywhere")
    assert (roots.count("local"), roots.count("memory"), len(roots)) == (2, 2, 5)
    assert "azure" not in roots
    stores, faults = quick("stores")
    assert set(stores) == {"s3", "gcs"} and sorted(faults) == ["a", "b", "c"]
    kinds, sizes = quick("sweep")
    assert len(kinds) == len(set(kinds)) == len(set(sizes)) == 2
