import pytest

from tensorvfs.testing import FilesystemConformance, check_filesystem


class TestConformance(FilesystemConformance):
    @pytest.fixture
    def uri(self, azure_root):
        return azure_root


def test_the_whole_table_is_offered_with_a_key_and_a_data_lake_uri(cloud):
    container, folder = cloud.folder.split("/")
    report = check_filesystem(f"abfss://{container}@testing.dfs.core.windows.net/{folder}")
    report.assert_passed()
    assert "unsupported" not in report.operations.values()
