"""``gs://``: Google Cloud Storage. Its options take the variables of Google and of TensorFlow."""

from __future__ import annotations

from tensorvfs.filesystem_api import EnvironmentVariable as Variable
from tensorvfs.filesystem_api import Option
from tensorvfs.plugins.gcs.store import GCSStore
from tensorvfs.plugins.object_store.attributes import attribute_options
from tensorvfs.plugins.object_store.filesystem import ObjectStoreFilesystem
from tensorvfs.plugins.object_store.options import MIB, common_options, scaled


def _emulator(text: str) -> str:
    return text if "://" in text else f"http://{text}"


OPTIONS = (
    Option(
        "endpoint",
        str,
        None,
        "The URL of a service other than Google's. Over plain http, only credentials set here go.",
        environment=(Variable("STORAGE_EMULATOR_HOST", _emulator),),
    ),
    Option(
        "project",
        str,
        None,
        "The project whose buckets are listed, and which pays with requester_pays.",
        environment=("GOOGLE_CLOUD_PROJECT",),
    ),
    Option(
        "credentials_file",
        str,
        None,
        "A key, workload-identity or impersonation file, instead of the default credentials.",
    ),
    Option(
        "token",
        str,
        None,
        "An OAuth access token, instead of the default credentials.",
        environment=("GOOGLE_AUTH_TOKEN_FOR_TESTING",),
        secret=True,
    ),
    Option("anonymous", bool, False, "Send no credentials, for public buckets."),
    Option("requester_pays", bool, False, "Bill the project for requests to others' buckets."),
    *attribute_options(
        kms_key_id="The Cloud KMS key for new objects, as projects/.../cryptoKeys/NAME.",
        storage_class="The class of new objects, such as NEARLINE.",
        acl="A predefined ACL for new objects, such as bucketOwnerFullControl.",
    ),
    *common_options(
        connect_timeout=("GCS_REQUEST_CONNECTION_TIMEOUT_SECS",),
        request_timeout=("GCS_REQUEST_IDLE_TIMEOUT_SECS",),
        stat_cache_seconds=("GCS_STAT_CACHE_MAX_AGE",),
        stat_cache_entries=("GCS_STAT_CACHE_MAX_ENTRIES",),
        block_cache_size=(Variable("GCS_READ_CACHE_MAX_SIZE_MB", scaled(MIB, int)),),
        block_size=(Variable("GCS_READ_CACHE_BLOCK_SIZE_MB", scaled(MIB, int)),),
    ),
)


class GCSFilesystem(ObjectStoreFilesystem):
    """Google Cloud Storage. Credentials are found as Google's own libraries find them."""

    declared_options = OPTIONS
    store_class = GCSStore
