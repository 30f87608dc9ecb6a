"""An empty folder on each built-in backend."""

import shutil
import uuid

import pytest

import tensorvfs as tv
from tests import servers
from tests.servers.programs import BUCKET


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


@pytest.fixture(scope="session")
def s3_server():
    """moto, which ``s3://`` points at from now on, in subprocesses too."""
    with servers.moto() as server:
        yield server


@pytest.fixture(scope="session")
def gcs_server():
    """The strict fake, which ``gs://`` points at from now on, in subprocesses too."""
    with servers.fake_gcs() as server:
        yield server


@pytest.fixture(scope="session")
def azure_server():
    """Azurite, which ``az://`` points at from now on, in subprocesses too."""
    if not shutil.which("azurite-blob"):
        pytest.skip("azurite-blob is not on PATH; `make tools` installs it")
    with servers.azurite() as server:
        yield server


@pytest.fixture(scope="session")
def minio_server():
    if not shutil.which("minio"):
        pytest.skip("minio is not on PATH")
    with servers.minio(is_default=False) as server:
        yield server


@pytest.fixture(scope="session")
def seaweedfs_server():
    if not shutil.which("weed"):
        pytest.skip("weed is not on PATH; `make tools` installs it")
    with servers.seaweedfs() as server:
        yield server


def _folder_in(scheme, server):
    name = uuid.uuid4().hex
    server.put(BUCKET, f"{name}/", b"")
    return f"{scheme}://{BUCKET}/{name}"


@pytest.fixture
def s3_root(s3_server):
    return _folder_in("s3", s3_server)


@pytest.fixture
def gcs_root(gcs_server):
    return _folder_in("gs", gcs_server)


@pytest.fixture
def azure_root(azure_server):
    name = uuid.uuid4().hex
    azure_server.put(BUCKET, name, b"", metadata={"hdi_isfolder": "true"})
    return f"az://{BUCKET}/{name}"


@pytest.fixture
def minio_root(minio_server, monkeypatch):
    """For this test ``s3://`` points at MinIO, so it cannot use ``s3_root`` too."""
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", minio_server.endpoint)
    return _folder_in("s3", minio_server)


@pytest.fixture
def seaweedfs_root(seaweedfs_server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", seaweedfs_server.endpoint)
    return _folder_in("s3", seaweedfs_server)


@pytest.fixture(params=["local", "memory", "s3", "gcs", "azure"])
def root(request):
    """The URI of an empty folder, on each backend in turn."""
    return request.getfixturevalue(f"{request.param}_root")


@pytest.fixture(params=["local", "s3", "gcs", "azure"])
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
