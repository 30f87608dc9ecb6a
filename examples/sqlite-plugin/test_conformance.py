import pytest

import tensorvfs
from tensorvfs.testing import FilesystemConformance


class TestSQLite(FilesystemConformance):
    @pytest.fixture
    def uri(self, tmp_path):
        tensorvfs.configure("sqlite", database=tmp_path / "test.sqlite")
        return "sqlite://"
