import itertools
from contextlib import ExitStack

import pytest

import tensorvfs as tv
from tests.plugins.file_servers import ftp, sftp  # noqa: F401
from tests.support.config import config  # noqa: F401
from tests.support.minimal_plugins import registered


@pytest.fixture
def serve():
    """Call it with a factory and options to get the root URI of a scheme that lasts one test."""
    with ExitStack() as stack:
        numbers = itertools.count(1)

        def serve(factory, **options):
            root = stack.enter_context(registered(f"served{next(numbers)}", factory))
            tv.configure(root, **options)
            return root

        yield serve
