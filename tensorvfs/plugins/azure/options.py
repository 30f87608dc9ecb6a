"""The options of ``az://``, with the variables of Azure's command line and of adlfs."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from tensorvfs.filesystem_api import ByteSize, Option, Options
from tensorvfs.plugins.object_store.attributes import attribute_options
from tensorvfs.plugins.object_store.options import MIB, common_options
from tensorvfs.plugins.object_store.store import PartLimits

LIMITS = PartLimits(largest_part=4000 * MIB, most_parts=50_000, most_base_parts=40_000)

_SAME = "account_name account_key connection_string sas_token tenant_id client_id client_secret"
_BY_ADLFS_NAME = {name: name for name in _SAME.split()} | {
    "account_host": "endpoint",
    "connection_timeout": "connect_timeout",
    "read_timeout": "request_timeout",
}
_ADLFS_ONLY = """anon assume_container_exists asynchronous blocksize credential default_cache_type
    default_fill_cache listings_expiry_time location_mode loop max_concurrency max_paths
    request_session skip_instance_cache socket_timeout timeout use_listings_cache version_aware"""


def _text(name: str, description: str, *variables: str, secret: bool = False) -> Option:
    environment = tuple(f"AZURE_STORAGE_{each}" for each in variables)
    return Option(name, str, None, description, environment=environment, secret=secret)


OPTIONS = (
    _text("account_name", "The storage account.", "ACCOUNT_NAME", "ACCOUNT"),
    _text("endpoint", "The account's URL, if it is not in the public cloud.", "SERVICE_ENDPOINT"),
    _text("connection_string", "An account with its key or SAS.", "CONNECTION_STRING", secret=True),
    _text("account_key", "A key of the account.", "ACCOUNT_KEY", "KEY", secret=True),
    _text("sas_token", "A shared access signature.", "SAS_TOKEN", secret=True),
    _text("tenant_id", "The tenant of a service principal.", "TENANT_ID"),
    _text("client_id", "The id of a service principal.", "CLIENT_ID"),
    _text("client_secret", "The secret of a service principal.", "CLIENT_SECRET", secret=True),
    Option("anonymous", bool, False, "Send no credentials, for public containers."),
    Option("storage_options", dict, None, "The same settings as adlfs names them.", secret=True),
    Option(
        "atomic_put",
        bool,
        False,
        "Always so here. Config files from when adlfs served az:// set it.",
    ),
    *attribute_options(
        kms_key_id="The encryption scope of new blobs.",
        storage_class="The access tier of new blobs: Hot, Cool, Cold or Archive.",
    ),
    Option(
        "copy_part_size",
        ByteSize,
        256 * MIB,
        "Larger blobs are copied in parallel blocks of this size.",
        minimum=MIB,
        maximum=256 * MIB,
    ),
    *(
        replace(each, maximum=LIMITS.largest_part) if each.name == "part_size" else each
        for each in common_options()
    ),
)


def is_chosen(options: Options, name: str) -> bool:
    """Tell a value that was set for tensorvfs from a default, or another tool's variable."""
    return options[name] is not None and options.describe(name).source not in (
        "default",
        *options.declared[name].environment,
    )


# Settings in the words of adlfs, fsspec's backend for these schemes


def with_storage_options(options: Options) -> Options:
    """Fill the options that were not set from ``storage_options`` and fsspec's configuration."""
    from fsspec.config import conf

    given: dict[str, Any] = {}
    for source in (*map(conf.get, ("abfs", "az", "abfss")), options["storage_options"]):
        given |= {name: value for name, value in (source or {}).items() if value is not None}
    values = {
        option: given[name]
        for name, option in _BY_ADLFS_NAME.items()
        if name in given and not is_chosen(options, option)
    }
    if isinstance(given.get("credential"), str) and not is_chosen(options, "sas_token"):
        text = given.pop("credential")
        values["sas_token" if "sig=" in text else "account_key"] = text
    return options.updated({**values, "storage_options": given}, "storage_options")


def falls_back_to_anonymous(options: Options) -> bool:
    """Tell whether ``anon`` is on. Unlike the option ``anonymous``, it yields to credentials."""
    value = options["storage_options"].get("anon", os.environ.get("AZURE_STORAGE_ANON", ""))
    return str(value).lower() not in ("", "0", "f", "false")


def default_credential_arguments(options: Options) -> dict[str, Any]:
    """Return what adlfs does not know itself, and so passes to ``DefaultAzureCredential``."""
    known = {*_BY_ADLFS_NAME, *_ADLFS_ONLY.split()}
    return {name: each for name, each in options["storage_options"].items() if name not in known}
