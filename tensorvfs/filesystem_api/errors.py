"""TensorFlow's error names, and the mapping of built-in errors onto them."""

from __future__ import annotations

import errno as errnos
from typing import Any, ClassVar, Self

from tensorvfs.base.secrets import hide_secrets


class OpError(Exception):
    """The base class of every tensorvfs error.

    Its message names the operation and the URI where they are known, and hides passwords and
    signatures. The attribute ``uri`` has the whole URI, so that you can use it again.
    """

    error_code: ClassVar[int] = 2
    """The number of the matching ``TF_Code``."""

    undeleted_files: int = 0
    """After ``delete_recursively``: how many files are left."""
    undeleted_dirs: int = 0
    """After ``delete_recursively``: how many directories are left."""
    published: tuple[str, ...] = ()
    """After ``end_transaction``: the paths that had changed before the failure."""

    def __init__(
        self, message: str = "", *, operation: str | None = None, uri: str | None = None
    ) -> None:
        self.message = hide_secrets(message)
        super().__init__(self.message)
        self.locate(operation, uri)

    def locate(self, operation: str | None, uri: str | None) -> Self:
        """Record where the error happened."""
        self.operation = operation
        self.uri = uri
        return self

    def __str__(self) -> str:
        place = " ".join(part for part in (self.operation, self.uri) if part)
        return hide_secrets(f"{place}: {self.message}" if place else self.message)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message,), self.__dict__


class _OSOpError(OpError, OSError):
    """An error that ``except OSError`` catches too, with ``errno`` and ``filename`` set."""

    _errno: ClassVar[int]

    def __init__(
        self,
        message: str = "",
        *,
        operation: str | None = None,
        uri: str | None = None,
        errno: int | None = None,
    ) -> None:
        super().__init__(message, operation=operation, uri=uri)
        self.errno = errno or self._errno
        self.strerror = self.message

    def locate(self, operation: str | None, uri: str | None) -> Self:
        self.filename = uri
        return super().locate(operation, uri)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {**self.__dict__, "errno": self.errno, "filename": self.filename}
        return type(self), (self.message,), state


class CancelledError(OpError):
    """The operation was cancelled."""

    error_code = 1


class UnknownError(OpError):
    """A failure that fits no other kind."""

    error_code = 2


class InvalidArgumentError(OpError):
    """The request is wrong whatever the state of the filesystem."""

    error_code = 3


class DeadlineExceededError(OpError):
    """The operation ran out of time."""

    error_code = 4


class NotFoundError(_OSOpError, FileNotFoundError):
    """The file, directory, bucket, tensor or key does not exist."""

    error_code = 5
    _errno = errnos.ENOENT


class AlreadyExistsError(_OSOpError, FileExistsError):
    """What was to be created exists."""

    error_code = 6
    _errno = errnos.EEXIST


class PermissionDeniedError(_OSOpError, PermissionError):
    """The caller may not do this."""

    error_code = 7
    _errno = errnos.EACCES


class ResourceExhaustedError(OpError):
    """Space, quota or descriptors ran out, or a stated limit was passed."""

    error_code = 8


class FailedPreconditionError(_OSOpError):
    """The filesystem is not in the state needed, such as a directory where a file should be."""

    error_code = 9
    _errno = errnos.EINVAL


class AbortedError(OpError):
    """Someone else changed the file meanwhile. Starting again may succeed."""

    error_code = 10


class OutOfRangeError(OpError):
    """A read went past the end of the file."""

    error_code = 11


class UnimplementedError(OpError):
    """The filesystem does not offer this operation, or no plugin serves the scheme."""

    error_code = 12


class InternalError(OpError):
    """A plugin or a server broke its contract."""

    error_code = 13


class UnavailableError(OpError):
    """The service cannot be reached now."""

    error_code = 14


class DataLossError(OpError):
    """Stored data is damaged or cut short."""

    error_code = 15


class UnauthenticatedError(OpError):
    """Credentials are missing or were refused."""

    error_code = 16


class IsADirectory(FailedPreconditionError, IsADirectoryError):
    """A failed precondition that code written for the built-in ``open`` also catches."""

    _errno = errnos.EISDIR


class NotADirectory(FailedPreconditionError, NotADirectoryError):
    """A failed precondition that code written for ``os.listdir`` also catches."""

    _errno = errnos.ENOTDIR


class NoSuchBucket(NotFoundError):
    """The bucket or container is missing, which is more likely a mistake than a missing file."""


# Callers that tell errors apart by name see TensorFlow's.
NoSuchBucket.__name__ = NotFoundError.__name__
IsADirectory.__name__ = NotADirectory.__name__ = FailedPreconditionError.__name__

_BY_CLASS: dict[type[Exception], type[OpError]] = {
    FileNotFoundError: NotFoundError,
    FileExistsError: AlreadyExistsError,
    PermissionError: PermissionDeniedError,
    IsADirectoryError: IsADirectory,
    NotADirectoryError: NotADirectory,
    TimeoutError: DeadlineExceededError,
    ConnectionError: UnavailableError,
    NotImplementedError: UnimplementedError,
}
_ERRNO_NAMES: dict[type[OpError], str] = {
    FailedPreconditionError: "ENOTEMPTY EBUSY ETXTBSY ELOOP EBADF",
    PermissionDeniedError: "EROFS",
    ResourceExhaustedError: "ENOSPC EDQUOT EMFILE ENFILE ENOMEM EFBIG EMLINK",
    InvalidArgumentError: "EINVAL ENAMETOOLONG ESPIPE EILSEQ",
    UnimplementedError: "ENOSYS ENOTSUP EXDEV",
    UnavailableError: "EAGAIN ENETDOWN ENETUNREACH EHOSTUNREACH ENOLCK",
    AbortedError: "ESTALE EDEADLK",
}
_BY_ERRNO = {
    getattr(errnos, name): kind
    for kind, names in _ERRNO_NAMES.items()
    for name in names.split()
    if hasattr(errnos, name)
}

TRANSLATED = (OpError, OSError, NotImplementedError)
"""What a plugin may raise to report a failure. Anything else is a bug and passes through."""


def translate(error: Exception) -> OpError:
    """Return the ``OpError`` that stands for a built-in error, or the error itself if it is one."""
    if isinstance(error, OpError):
        return error
    number = getattr(error, "errno", None)
    by_class = (ours for builtin, ours in _BY_CLASS.items() if isinstance(error, builtin))
    kind = next(by_class, None) or _BY_ERRNO.get(number, UnknownError)
    translated = kind(getattr(error, "strerror", None) or str(error) or type(error).__name__)
    if number and isinstance(translated, OSError):
        translated.errno = number
    translated.__cause__ = error
    return translated
