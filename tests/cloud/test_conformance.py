import pytest

from tensorvfs.testing import FilesystemConformance


class TestConformance(FilesystemConformance):
    @pytest.fixture(params=["s3", "minio", "gcs"])
    def uri(self, request):
        return request.getfixturevalue(f"{request.param}_root")
