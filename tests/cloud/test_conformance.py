import pytest

import tensorvfs as tv
from tensorvfs.testing import FilesystemConformance, check_filesystem
from tests.cloud.conftest import LARGE, on
from tests.servers import gcs_emulator
from tests.support.stores import read, write


class TestConformance(FilesystemConformance):
    @pytest.fixture(params=["s3", "minio", "seaweedfs", "gcs"])
    def uri(self, request):
        return request.getfixturevalue(f"{request.param}_root")


@on("gcs")
@pytest.mark.slow
def test_the_whole_table_is_offered_over_tls_and_with_the_caches_on(cloud):
    cloud.configure(stat_cache_seconds=60, block_cache_size="64MiB", block_size="1MiB")
    report = check_filesystem(cloud.uri)
    report.assert_passed()
    assert "unsupported" not in report.operations.values()


def test_an_emulator_that_we_did_not_write():
    pytest.importorskip("gcp_storage_emulator")
    with gcs_emulator():
        filesystem, folder = tv.resolve("gs://bucket/folder")
        contents = {"empty": b"", "a b+%?#é": b"ends in\r", "deep/large": LARGE}
        for name, content in contents.items():
            write(f"gs://{folder}/{name}", content)
            with filesystem.new_appendable_file(f"{folder}/{name}") as file:
                file.append(b"more")
            filesystem.rename_file(f"{folder}/{name}", f"{folder}/{name}.2")
            assert read(f"gs://{folder}/{name}.2") == content + b"more"
        assert filesystem.get_children(folder) == ["a b+%?#é.2", "deep", "empty.2"]
        # It ignores preconditions, so this is the plugin's own look before it writes.
        with pytest.raises(FileExistsError):
            filesystem.new_atomic_file(f"{folder}/empty.2", if_absent=True).close()
        filesystem.delete_recursively(folder)
        assert filesystem.get_children("bucket") == []
