import pytest

from tensorvfs.loader.registry import Registry
from tests.support.config import config  # noqa: F401


@pytest.fixture
def registry():
    registry = Registry()
    yield registry
    registry.close()
