"""The ways in which stored bytes can be wrong."""

from collections.abc import Iterator
from contextlib import contextmanager

from tensorvfs.errors import DataLossError, NotFoundError

CHECKSUM_FAILS = "fails its checksum"


class Malformed(Exception):
    """Raised by a format when a file's bytes break its rules.

    The user gets a ``DataLossError`` with this message, and with the file's and the tensor's name.
    """


class CutShort(Malformed):
    """The file ends too early."""


class Altered(Malformed):
    """Bytes are not those that their checksum was made of."""


class Foreign(Malformed):
    """The file does not belong to the index that names it."""


class UnknownFormat(Malformed):
    """The file bears the marks of no format, so it may be sound."""


class MissingShardError(NotFoundError):
    """The checkpoint is there, but not this file of it."""


@contextmanager
def prefixing(text: str) -> Iterator[None]:
    """Put some words before those of a fault, unless the file is only of another format."""
    try:
        yield
    except UnknownFormat:
        raise
    except Malformed as fault:
        raise type(fault)(f"{text}{fault}") from fault


def data_loss(message: str, fault: Malformed, operation: str, uri: str) -> DataLossError:
    """Return the error for a fault. Its ``__cause__`` tells the kinds of damage apart."""
    error = DataLossError(message, operation=operation, uri=uri)
    error.__cause__ = fault
    return error
