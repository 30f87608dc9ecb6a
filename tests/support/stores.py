"""An empty folder on each built-in backend."""

import uuid

import pytest

import tensorvfs as tv


@pytest.fixture
def local_root(tmp_path):
    (tmp_path / "root").mkdir()
    return str(tmp_path / "root")


@pytest.fixture
def memory_root():
    uri = f"memory://{uuid.uuid4().hex}"
    filesystem, path = tv.resolve(uri)
    filesystem.create_dir(path)
    yield uri
    if filesystem.path_exists(path):
        filesystem.delete_recursively(path)


@pytest.fixture(params=["local", "memory"])
def root(request):
    """The URI of an empty folder, on each backend in turn."""
    return request.getfixturevalue(f"{request.param}_root")


@pytest.fixture(params=["local"])
def shared_root(request):
    """As ``root``, on the backends that a subprocess can reach too."""
    return request.getfixturevalue(f"{request.param}_root")


def write(uri, content):
    """Store bytes, making the folders above them."""
    filesystem, path = tv.resolve(uri)
    filesystem.recursively_create_dir(path.rpartition("/")[0])
    with filesystem.new_writable_file(path) as file:
        file.append(content)


def read(uri):
    filesystem, path = tv.resolve(uri)
    with filesystem.new_random_access_file(path) as file:
        return file.read(0, file.stat().length)


def upload(folder, uri):
    """Copy the files under a local ``Path`` to below a URI."""
    for file in folder.rglob("*"):
        if file.is_file():
            write(f"{uri}/{file.relative_to(folder).as_posix()}", file.read_bytes())
