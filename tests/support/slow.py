"""Marks as slow the cases that plain ``make test`` can do without. CI runs them all.

- A case is slow if it needs MinIO, SeaweedFS or Azurite.
- A test that also runs on disk or in memory keeps one quick case on S3 or GCS. One that runs only
  on those keeps enough to try each value of each parameter once.
- A test with the mark ``sweep(n)`` keeps at most ``n`` quick cases, as unlike as can be.
"""

import zlib
from collections import defaultdict

import pytest

_COSTLY_SERVERS = {"minio", "azure", "seaweedfs", "minio_server", "azure_server"}
_STORES = {"s3", "gcs", "gcs-plain", "s3_server", "gcs_server"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    tests = defaultdict(list)
    for item in items:
        if _needs(item) & _COSTLY_SERVERS:
            item.add_marker(pytest.mark.slow)
        elif hasattr(item, "callspec") and not item.get_closest_marker("slow"):
            tests[item.parent, item.originalname].append(item)
    for cases in tests.values():
        for case in set(cases) - set(_quick(cases)):
            case.add_marker(pytest.mark.slow)


def _quick(cases):
    """Return those of one test's cases that stay quick."""
    if sweep := cases[0].get_closest_marker("sweep"):
        return _sample(cases, *sweep.args)
    nearby = [case for case in cases if not _is_on_a_store(case)]
    on_stores = [case for case in cases if _is_on_a_store(case)]
    return nearby + _sample(on_stores, 1 if nearby else len(on_stores))


def _sample(cases, most):
    """Pick cases for as long as one has a parameter's value that none before it had."""

    def order(case):  # The cheap ones come first. The shuffle is the same in every worker.
        return _is_on_a_store(case), zlib.crc32(case.name.encode())

    untried = {
        case: set(enumerate(case.callspec.id.split("-"))) for case in sorted(cases, key=order)
    }
    picked = []
    while len(picked) < most and any(untried.values()):
        picked.append(max(untried, key=lambda case: len(untried[case])))
        untried = {case: values - untried[picked[-1]] for case, values in untried.items()}
    return picked


def _is_on_a_store(case):
    return bool(_needs(case) & _STORES)


def _needs(item):
    """Return the names of a case's fixtures, and those of its parameters' values that are text."""
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return {*item.fixturenames, *(each for each in values if isinstance(each, str))}
