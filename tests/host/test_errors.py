import errno
import os
import pickle

import pytest

import tensorvfs as tv
from tensorvfs import errors
from tensorvfs.filesystem_api.errors import IsADirectory, NotADirectory, translate

KINDS = [getattr(errors, name) for name in errors.__all__ if name != "OpError"]
BUILT_IN = {
    errors.NotFoundError: FileNotFoundError,
    errors.AlreadyExistsError: FileExistsError,
    errors.PermissionDeniedError: PermissionError,
    errors.FailedPreconditionError: OSError,
}


def test_names_and_codes_are_tensorflows(tf):
    for kind in KINDS:
        assert getattr(tf.errors, kind.__name__)(None, None, "").error_code == kind.error_code
    assert sorted(kind.error_code for kind in KINDS) == list(range(1, 17))


@pytest.mark.parametrize("kind", KINDS)
def test_just_four_kinds_are_os_errors(kind):
    error = kind("why", operation="stat", uri="s3://b/k")
    assert str(error) == "stat s3://b/k: why"
    assert isinstance(error, OSError) == (kind in BUILT_IN)
    if kind in BUILT_IN:
        assert isinstance(error, BUILT_IN[kind])
        assert error.errno and error.filename == "s3://b/k"


@pytest.mark.parametrize("kind", [*KINDS, IsADirectory, NotADirectory])
def test_errors_pickle_whole(kind):
    error = kind("why", operation="stat", uri="s3://b/k")
    error.published = ("a",)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.published) == (kind, str(error), ("a",))
    for name in ("errno", "filename"):
        assert getattr(copy, name, None) == getattr(error, name, None)


@pytest.mark.parametrize(
    ("number", "kind"),
    [
        (errno.ENOENT, errors.NotFoundError),
        (errno.EEXIST, errors.AlreadyExistsError),
        (errno.EPERM, errors.PermissionDeniedError),
        (errno.EROFS, errors.PermissionDeniedError),
        (errno.EISDIR, errors.FailedPreconditionError),
        (errno.ENOTEMPTY, errors.FailedPreconditionError),
        (errno.ENOSPC, errors.ResourceExhaustedError),
        (errno.EMFILE, errors.ResourceExhaustedError),
        (errno.ENAMETOOLONG, errors.InvalidArgumentError),
        (errno.ECONNRESET, errors.UnavailableError),
        (errno.ETIMEDOUT, errors.DeadlineExceededError),
        (errno.EIO, errors.UnknownError),
    ],
)
def test_built_in_errors_are_mapped_and_kept_as_the_cause(number, kind):
    original = OSError(number, os.strerror(number))
    error = translate(original)
    assert isinstance(error, kind)
    assert (error.message, error.__cause__) == (os.strerror(number), original)
    assert getattr(error, "errno", number) == number


def test_an_error_names_the_operation_and_both_ends_of_a_copy(memory_root):
    filesystem, top = tv.resolve(memory_root)
    with pytest.raises(errors.NotFoundError) as caught:
        filesystem.copy_file(f"{top}/a", f"{top}/b")
    assert str(caught.value).startswith(f"copy_file {memory_root}/a: to {memory_root}/b: ")
