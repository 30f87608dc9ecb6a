"""Settings in the words of adlfs, fsspec's backend for these schemes."""

from __future__ import annotations

import os
from typing import Any

from tensorvfs.filesystem_api import Options
from tensorvfs.plugins.azure.options import is_chosen

_SAME = "account_name account_key connection_string sas_token tenant_id client_id client_secret"
_OPTIONS = {name: name for name in _SAME.split()} | {
    "account_host": "endpoint",
    "connection_timeout": "connect_timeout",
    "read_timeout": "request_timeout",
}
_OTHERS = """anon assume_container_exists asynchronous blocksize credential default_cache_type
    default_fill_cache listings_expiry_time location_mode loop max_concurrency max_paths
    request_session skip_instance_cache socket_timeout timeout use_listings_cache version_aware"""


def with_storage_options(options: Options) -> Options:
    """Fill the options that were not set from ``storage_options`` and fsspec's configuration."""
    from fsspec.config import conf

    given: dict[str, Any] = {}
    for source in (*map(conf.get, ("abfs", "az", "abfss")), options["storage_options"]):
        given |= {name: value for name, value in (source or {}).items() if value is not None}
    values = {
        option: given[name]
        for name, option in _OPTIONS.items()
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
    known = {*_OPTIONS, *_OTHERS.split()}
    return {name: each for name, each in options["storage_options"].items() if name not in known}
