"""``s3://``: Amazon S3 and its imitations. Its options take the variables of AWS and TensorFlow."""

from __future__ import annotations

import os
from dataclasses import replace

from tensorvfs.filesystem_api import ByteSize, Option
from tensorvfs.filesystem_api import EnvironmentVariable as Variable
from tensorvfs.plugins.object_store.attributes import attribute_options
from tensorvfs.plugins.object_store.filesystem import ObjectStoreFilesystem
from tensorvfs.plugins.object_store.options import MIB, common_options, scaled
from tensorvfs.plugins.object_store.store import LARGEST_PART, SMALLEST_PART
from tensorvfs.plugins.s3.store import S3Store


def _tensorflow_endpoint(text: str) -> str:
    is_plain = os.environ.get("S3_USE_HTTPS", "").startswith("0")
    return text if "://" in text else f"{'http' if is_plain else 'https'}://{text}"


OPTIONS = (
    Option(
        "endpoint",
        str,
        None,
        "The URL of a store other than Amazon's.",
        environment=(
            "AWS_ENDPOINT_URL_S3",
            Variable("S3_ENDPOINT", _tensorflow_endpoint),
            "AWS_ENDPOINT_URL",
        ),
    ),
    Option(
        "region",
        str,
        None,
        "The region to try first. A bucket in another is followed there.",
        environment=("AWS_REGION", "S3_REGION"),
    ),
    Option("profile", str, None, "A profile of the AWS config files."),
    Option("access_key_id", str, None, "With secret_access_key, an account.", secret=True),
    Option("secret_access_key", str, None, "The secret of access_key_id.", secret=True),
    Option("session_token", str, None, "The token of temporary keys.", secret=True),
    Option("anonymous", bool, False, "Send no credentials, for public buckets."),
    Option("requester_pays", bool, False, "Agree to pay for requests to others' buckets."),
    Option(
        "addressing",
        str,
        None,
        "Whether the bucket goes in the host name (virtual, as on Amazon) or in the path.",
        choices=("path", "virtual"),
    ),
    Option(
        "checksum",
        str,
        None,
        "What the server checks uploads against. By default crc32, or md5 if the store refuses it.",
        choices=("crc32", "md5", "none"),
    ),
    Option(
        "copy_part_size",
        ByteSize,
        256 * MIB,
        "Larger objects are copied in parallel parts of about this size.",
        minimum=SMALLEST_PART,
        maximum=LARGEST_PART,
    ),
    *attribute_options(
        server_side_encryption="How new objects are encrypted: AES256, aws:kms or aws:kms:dsse.",
        kms_key_id="The KMS key for new objects. It implies aws:kms.",
        storage_class="The class of new objects, such as STANDARD_IA.",
        acl="A canned ACL for new objects, such as bucket-owner-full-control.",
    ),
    *common_options(
        verify_tls=("S3_VERIFY_SSL",),
        ca_bundle=("S3_CA_FILE", "S3_CA_PATH"),
        connect_timeout=(Variable("S3_CONNECT_TIMEOUT_MSEC", scaled(0.001)),),
        request_timeout=(Variable("S3_REQUEST_TIMEOUT_MSEC", scaled(0.001)),),
        max_attempts=("AWS_MAX_ATTEMPTS",),
        parallelism=("S3_EXECUTOR_POOL_SIZE",),
        read_size=("S3_MULTI_PART_DOWNLOAD_CHUNK_SIZE",),
        part_size=("S3_MULTI_PART_UPLOAD_CHUNK_SIZE",),
    ),
)


class S3Filesystem(ObjectStoreFilesystem):
    """Amazon S3 and compatible stores. Credentials are found as the AWS tools find them."""

    declared_options = OPTIONS
    store_class = S3Store
    guarantees = replace(ObjectStoreFilesystem.guarantees, recurring_versions=True)
