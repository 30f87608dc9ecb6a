"""``s3a://`` is s3fs, with the endpoint and the credentials of ``s3://``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fsspec.config import conf

from tensorvfs.filesystem_api import Options
from tensorvfs.plugins.object_store.options import checked_endpoint

_CREDENTIALS = {
    "anon": "anonymous",
    "profile": "profile",
    "key": "access_key_id",
    "secret": "secret_access_key",
    "token": "session_token",
}
_OTHER_CREDENTIALS = {"username", "password", "session", "aws_access_key_id"}


def with_s3_settings(options: Options, s3: Options) -> Options:
    """Return the options of ``s3a://``, with what they leave open filled from those of ``s3://``.

    Its own endpoint takes none of them, and its own credentials take only the endpoint.
    """
    for name in options.keys() & s3.keys():  # Those of the layers, which it shares.
        if options.describe(name).source == "default" != s3.describe(name).source:
            options = options.updated({name: s3[name]}, "s3")
    given = {**conf.get("s3", {}), **conf.get("s3a", {}), **(options["storage_options"] or {})}
    named = {*given, *(given.get("client_kwargs") or ())}
    if "endpoint_url" in named:
        return options
    shared = {
        "endpoint_url": checked_endpoint(s3["endpoint"]),
        "requester_pays": s3["requester_pays"],
    }
    if named.isdisjoint({*_CREDENTIALS, *_OTHER_CREDENTIALS}):
        shared |= {theirs: s3[ours] for theirs, ours in _CREDENTIALS.items()}
    merged = _set(shared) | given
    nested = {
        "client_kwargs": _set({"region_name": s3["region"], "verify": s3["ca_bundle"]}),
        "config_kwargs": _set({"s3": s3["addressing"] and {"addressing_style": s3["addressing"]}}),
    }
    if not s3["verify_tls"]:
        nested["client_kwargs"]["verify"] = False
    merged |= {name: each | (given.get(name) or {}) for name, each in nested.items() if each}
    return options.updated({"storage_options": merged}, "s3") if merged != given else options


def _set(values: Mapping[str, Any]) -> dict[str, Any]:
    stripped = {k: v.strip() if isinstance(v, str) else v for k, v in values.items()}
    return {name: value for name, value in stripped.items() if value}
