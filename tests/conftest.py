import gc

import pytest
from hypothesis import HealthCheck, settings

from tests.support import isolation

isolation.isolate()

pytest_plugins = ["tests.support.skips", "tests.support.slow", "tests.support.stores"]

settings.register_profile(
    "default",
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("default")


@pytest.fixture(scope="module", autouse=True)
def forgets_old_objects():
    """Or every garbage collection would walk all that the frameworks have imported so far."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def stays_on_loopback():
    """Fails a test even if the client that it used swallowed the refusal."""
    yield
    escapes, isolation.escapes[:] = list(isolation.escapes), []
    assert not escapes, f"tried to reach {escapes}"


@pytest.fixture(scope="session")
def tf():
    return pytest.importorskip("tensorflow", reason="TensorFlow, the oracle, is not installed")
